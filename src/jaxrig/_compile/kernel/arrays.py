"""`Unrolled`, which represents a JAX array in the IR, and the functions that build one."""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from jaxrig._compile.kernel.graph import Graph, Node, Unsupported

Cells: TypeAlias = np.ndarray[Any, Any]
"""An array of nodes, in which each long axis has length 1."""
Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = int | Node
"""A position along one axis: a Python int, or a node of type int32."""

LONGEST_UNROLLED = 16
LONGEST_VECTOR = 2**30  # so that every index is an int32
_MAX_CELLS = 4096

longest_unrolled = contextvars.ContextVar("longest_unrolled", default=LONGEST_UNROLLED)
"""The greatest length of a small axis, in the program that is being built."""


class Unrolled:
    """An array as a grid of cells, with one for each position along the small axes.

    A cell is a vector along the long axes, or a scalar if it does not vary along them. An input or
    a constant has a `table` of all its elements in row-major order, so a traced index costs only
    one read. Its cells are made when they are first needed.
    """

    def __init__(self, shape: Shape, cells: Any = None, table: Node | None = None) -> None:
        self.shape, self.table = tuple(shape), table
        self.long_axes = long_axes(self.shape)
        if cells is not None:
            self.cells, sizes = np.asarray(cells, object), cell_shape(self.shape)
            if self.cells.shape != sizes:
                self.cells = np.broadcast_to(self.cells, sizes)

    @classmethod
    def of_constant(cls, graph: Graph, value: np.ndarray[Any, Any]) -> Self:
        if not value.size:
            return cls(value.shape, np.empty(cell_shape(value.shape), object))
        return cls(value.shape, table=graph.constant(value.ravel()))

    @functools.cached_property
    def cells(self) -> Cells:
        assert self.table is not None
        return tabulate(self.table.graph, self.at, self.shape).cells

    @property
    def extents(self) -> Shape:
        """The sizes of the long axes."""
        return tuple(self.shape[axis] for axis in self.long_axes)

    @property
    def length(self) -> int:
        """The number of elements that a cell stands for, or 0 if there is no long axis."""
        return math.prod(self.extents) if self.long_axes else 0

    @property
    def scalar(self) -> Node:
        """The only cell of an array that has just one."""
        node: Node = self.cells.item()
        return node

    def at(self, index: Sequence[Index]) -> Node:
        """Return the element at an index. Out of range, the result is unspecified."""
        if self.table is not None:
            graph = self.table.graph
            return graph.take(self.table, graph.index(ravel(index, self.shape)))
        along = [index[axis] for axis in self.long_axes]
        return _pick(
            self.cells, [0 if a in self.long_axes else i for a, i in enumerate(index)], along
        )


def result_types(holder: Jaxpr | JaxprEqn) -> list[Any]:
    return [var.aval for var in holder.outvars]


def long_axes(shape: Shape) -> Shape:
    longest = longest_unrolled.get()
    return tuple([axis for axis, size in enumerate(shape) if size > longest])


def cell_shape(shape: Shape) -> Shape:
    """Return the shape of an array's grid of cells, in which each long axis has length 1."""
    longest = longest_unrolled.get()
    sizes = tuple([1 if size > longest else size for size in shape])
    if math.prod(sizes) > _MAX_CELLS:
        raise Unsupported(f"an array of shape {shape}, which is too large to unroll")
    return sizes


def strides(shape: Shape) -> Shape:
    """Return the row-major strides of a shape, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(index: Sequence[Index], shape: Shape) -> Index:
    """Return the flat, row-major index of an element. The constant terms are added up first."""
    terms = [i * stride for i, stride in zip(index, strides(shape), strict=True)]
    nodes = [term for term in terms if isinstance(term, Node)]
    number: Index = sum(term for term in terms if not isinstance(term, Node))
    return sum(nodes[1:], nodes[0]) + number if nodes else number


def unravel(number: Index, shape: Shape) -> list[Index]:
    pairs = zip(strides(shape), shape, strict=True)
    return [0 if size == 1 else number // stride % size for stride, size in pairs]


def cellwise(fn: Callable[..., Node], count: int) -> Any:
    """Turn a function of `count` nodes into a NumPy ufunc, which broadcasts over cells."""
    return np.frompyfunc(fn, count, 1)


def map_cells(fn: Callable[..., Node], shape: Shape, *arrays: Unrolled) -> Unrolled:
    """Apply `fn` to corresponding cells of the arrays, to give an array of this shape.

    The arrays must number their long axes alike, which `movement.aligned` ensures.
    """
    return Unrolled(shape, cellwise(fn, len(arrays))(*(x.cells for x in arrays)))


def map_words(fn: Callable[[Node], Node], x: Unrolled) -> Unrolled:
    """Apply `fn` to each cell, or to both words of a cell that is a random key."""

    def on_cell(node: Node) -> Node:
        return node.graph.apply("key", *map(fn, node.operands)) if node.op == "key" else fn(node)

    return map_cells(on_cell, x.shape, x)


def tabulate(graph: Graph, fn: Callable[[list[Index]], Node], shape: Shape) -> Unrolled:
    """Build an array whose cells are `fn(index)`. Along a long axis, the index is an iota."""
    cells = np.empty(cell_shape(shape), object)
    iotas = {axis: graph.iota(shape[axis], k) for k, axis in enumerate(long_axes(shape))}
    for place in np.ndindex(cells.shape):
        cells[place] = fn([iotas.get(axis, i) for axis, i in enumerate(place)])
    return Unrolled(shape, cells)


def broadcast(x: Unrolled, shape: Shape, targets: Sequence[int]) -> Unrolled:
    """Move axis `k` to `targets[k]` and repeat along the rest, as `broadcast_in_dim` does."""
    order = sorted((a for a, size in enumerate(x.shape) if size != 1), key=targets.__getitem__)
    sizes = {targets[axis]: x.cells.shape[axis] for axis in order}
    cells = x.cells.transpose([*order, *(a for a, size in enumerate(x.shape) if size == 1)])
    cells = cells.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    counts = [long_axes(shape).index(targets[axis]) for axis in x.long_axes]
    if counts != list(range(len(counts))):

        def renumber(cell: Node) -> Node:
            return cell.graph.take(cell, *map(cell.graph.iota, x.extents, counts))

        cells = cellwise(renumber, 1)(cells)
    return Unrolled(shape, cells)


def _pick(cells: Any, places: Sequence[Index], along: Sequence[Index]) -> Node:
    """Return the element at `along` of the cell at `places`, by selects if a place is traced."""
    if not places:
        cell: Node = cells if isinstance(cells, Node) else cells.item()
        return cell.graph.take(cell, *map(cell.graph.index, along)) if cell.length else cell
    i, rest = places[0], places[1:]
    if not isinstance(i, Node) or i.known is not None:
        known = i.known if isinstance(i, Node) else i
        return _pick(cells[min(max(known, 0), len(cells) - 1)], rest, along)
    chosen, *others = (_pick(row, rest, along) for row in cells)
    for k, other in enumerate(others, 1):
        chosen = i.equals(k).select(other, chosen)
    return chosen
