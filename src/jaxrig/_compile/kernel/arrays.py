"""An array as a grid of nodes, and the one rule for all primitives that only move data."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from jaxrig._compile.kernel.graph import Graph, Node, Unsupported

Cells: TypeAlias = np.ndarray[Any, Any]
"""An array of nodes, in which the long axis has length 1."""
Shape: TypeAlias = tuple[int, ...]

LONGEST_UNROLLED = 16
LONGEST_VECTOR = 2**30  # so that every index is an int32
_MOST_CELLS = 4096
_MOST_MOVED = 2**22


class Unrolled:
    """A cell for each place along the small axes: a vector along the long axis, or a scalar.

    An input also has a `table` of all its elements in row-major order, in which any of them can be
    looked up. Only such an array may have several long axes, and it then has no cells.
    """

    def __init__(self, shape: Shape, cells: Any = None, table: Node | None = None) -> None:
        self.shape, self.table = tuple(shape), table
        if cells is not None:
            self.cells = np.broadcast_to(np.asarray(cells, object), short(shape))

    @classmethod
    def of_constant(cls, graph: Graph, value: np.ndarray[Any, Any]) -> Self:
        if not value.size:
            return cls(value.shape, np.empty(short(value.shape), object))
        return cls(value.shape, table=graph.constant(value.ravel()))

    @functools.cached_property
    def cells(self) -> Cells:
        assert self.table is not None
        graph, cells = self.table.graph, np.empty(short(self.shape), object)
        if self.table.length in (0, self.length):
            cells[...] = self.table
        else:
            for place, positions in _fibres(_numbered(self.shape)):
                cells[place] = graph.take(self.table, graph.constant(positions, np.int32))
        return cells

    @property
    def length(self) -> int:
        """Of the long axis; 0 if there is none."""
        axis = long_axis(self.shape)
        return 0 if axis is None else self.shape[axis]

    @property
    def scalar(self) -> Node:
        node: Node = self.cells.item()
        return node

    def at(self, index: Sequence[Node]) -> Node:
        """The element at an index of int32 scalars or vectors, which is in range."""
        if self.table is not None and index:
            strides = (math.prod(self.shape[axis + 1 :]) for axis in range(len(index)))
            terms = [i * stride for i, stride in zip(index, strides, strict=True)]
            return self.table.graph.take(self.table, sum(terms[1:], terms[0]))
        return _pick(self.cells, index, long_axis(self.shape), 0)


def long_axis(shape: Shape) -> int | None:
    axes = [axis for axis, size in enumerate(shape) if size > LONGEST_UNROLLED]
    if len(axes) > 1:
        raise Unsupported(f"an array of shape {shape}, with two axes over {LONGEST_UNROLLED} long")
    return axes[0] if axes else None


def short(shape: Shape) -> Shape:
    """The shape of an array's cells."""
    axis = long_axis(shape)
    sizes = tuple(1 if i == axis else size for i, size in enumerate(shape))
    if math.prod(sizes) > _MOST_CELLS:
        raise Unsupported(f"an array of shape {shape}, which is too large to unroll")
    return sizes


def cellwise(fn: Callable[..., Node], count: int) -> Any:
    """A function of `count` nodes as a ufunc, which takes cells and broadcasts them."""
    return np.frompyfunc(fn, count, 1)


def each(fn: Callable[..., Node], shape: Shape, *arrays: Unrolled) -> Unrolled:
    """`fn` of corresponding cells."""
    return Unrolled(shape, cellwise(fn, len(arrays))(*(x.cells for x in arrays)))


def tabulate(graph: Graph, fn: Callable[[list[Node]], Node], shape: Shape) -> Unrolled:
    """`fn` of each cell's index, which is a vector along the long axis."""
    axis, cells = long_axis(shape), np.empty(short(shape), object)
    for place in np.ndindex(cells.shape):
        index = [graph.constant(i, np.int32) for i in place]
        if axis is not None:
            index[axis] = graph.iota(shape[axis])
        cells[place] = fn(index)
    return Unrolled(shape, cells)


def move(
    graph: Graph, fn: Callable[..., Sequence[Any]], arrays: Sequence[Unrolled]
) -> list[Unrolled]:
    """Apply a NumPy function that only rearranges elements, by running it on their numbers."""
    if any(math.prod(x.shape) > _MOST_MOVED for x in arrays):
        raise Unsupported(f"an array of over {_MOST_MOVED:,} elements")
    nodes: list[Node] = []
    sources, positions = [], []  # of each element: which node holds it, and where
    for x in arrays:
        if x.table is not None:
            sources.append(np.broadcast_to(len(nodes), x.shape))
            positions.append(_numbered(x.shape))
            nodes.append(x.table)
        else:
            sources.append(np.broadcast_to(len(nodes) + _numbered(x.cells.shape), x.shape))
            along = tuple(size if size > LONGEST_UNROLLED else 1 for size in x.shape)
            positions.append(np.broadcast_to(_numbered(along), x.shape))
            nodes += x.cells.flat

    def gather(sources: Any, positions: Any) -> Node:
        parts: list[Node] = []
        for source in np.unique(sources) if np.ndim(sources) else [sources]:
            node, is_here = nodes[source], sources == source
            if node.length:
                node = graph.take(node, graph.constant(positions * is_here, np.int32))
            parts.append(graph.constant(is_here).select(node, parts[-1]) if parts else node)
        return parts[-1]

    results = []
    for moved, moved_positions in zip(fn(*sources), fn(*positions), strict=True):
        cells = np.empty(short(moved.shape), object)
        for (place, fibre), (_, at) in zip(_fibres(moved), _fibres(moved_positions), strict=True):
            cells[place] = gather(fibre, at)
        results.append(Unrolled(moved.shape, cells))
    return results


def _numbered(shape: Shape) -> np.ndarray[Any, Any]:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _fibres(array: Any) -> Iterator[tuple[Shape, Any]]:
    """The place of each cell, and the array's elements in it."""
    axis = long_axis(array.shape)
    for place in np.ndindex(short(array.shape)):
        yield place, array[tuple(slice(None) if i == axis else k for i, k in enumerate(place))]


def _pick(cells: Any, index: Sequence[Node], long: int | None, axis: int) -> Node:
    if axis == len(index):
        node: Node = cells if axis else cells.item()
        return node
    i = index[axis]
    if axis == long:
        return i.graph.take(_pick(cells[0], index, long, axis + 1), i)
    if i.known is not None:
        return _pick(cells[i.known], index, long, axis + 1)
    chosen, *others = (_pick(row, index, long, axis + 1) for row in cells)
    for k, other in enumerate(others, 1):
        chosen = i.equals(k).select(other, chosen)
    return chosen
