"""An array as a grid of nodes: small axes are unrolled, and long ones are a formula's indices."""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from jaxrig._compile.kernel.graph import Graph, Node, Unsupported

Cells: TypeAlias = np.ndarray[Any, Any]
"""An array of nodes, in which each long axis has length 1."""
Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = int | Node
"""A place along one axis. A node is of type int32."""

LONGEST_UNROLLED = 16
LONGEST_VECTOR = 2**30  # so that every index is an int32
_MOST_CELLS = 4096

longest_unrolled = contextvars.ContextVar("longest_unrolled", default=LONGEST_UNROLLED)
"""The longest small axis, in the program that is being made."""


class Unrolled:
    """A cell for each place along the small axes: a vector along the long ones, or a scalar.

    An input also has a `table` of all its elements in row-major order, in which any of them can be
    looked up.
    """

    def __init__(self, shape: Shape, cells: Any = None, table: Node | None = None) -> None:
        self.shape, self.table = tuple(shape), table
        self.long_axes = long_axes(self.shape)
        if cells is not None:
            self.cells, sizes = np.asarray(cells, object), short(self.shape)
            if self.cells.shape != sizes:
                self.cells = np.broadcast_to(self.cells, sizes)

    @classmethod
    def of_constant(cls, graph: Graph, value: np.ndarray[Any, Any]) -> Self:
        if not value.size:
            return cls(value.shape, np.empty(short(value.shape), object))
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
        """How many elements a cell stands for; 0 if there is no long axis."""
        return math.prod(self.extents) if self.long_axes else 0

    @property
    def scalar(self) -> Node:
        node: Node = self.cells.item()
        return node

    def at(self, index: Sequence[Index]) -> Node:
        """The element at an index. Out of range, it may have any value."""
        if self.table is not None:
            graph = self.table.graph
            return graph.take(self.table, graph.index(ravel(index, self.shape)))
        along = [index[axis] for axis in self.long_axes]
        return _pick(
            self.cells, [0 if a in self.long_axes else i for a, i in enumerate(index)], along
        )


def long_axes(shape: Shape) -> Shape:
    longest = longest_unrolled.get()
    return tuple([axis for axis, size in enumerate(shape) if size > longest])


def short(shape: Shape) -> Shape:
    """The shape of an array's cells."""
    longest = longest_unrolled.get()
    sizes = tuple([1 if size > longest else size for size in shape])
    if math.prod(sizes) > _MOST_CELLS:
        raise Unsupported(f"an array of shape {shape}, which is too large to unroll")
    return sizes


def strides(shape: Shape) -> Shape:
    """In elements, for row-major order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(index: Sequence[Index], shape: Shape) -> Index:
    """An element's number in row-major order."""
    terms = [i * stride for i, stride in zip(index, strides(shape), strict=True)]
    nodes = [term for term in terms if isinstance(term, Node)]
    number: Index = sum(term for term in terms if not isinstance(term, Node))
    return sum(nodes[1:], nodes[0]) + number if nodes else number


def unravel(number: Index, shape: Shape) -> list[Index]:
    pairs = zip(strides(shape), shape, strict=True)
    return [0 if size == 1 else number // stride % size for stride, size in pairs]


def cellwise(fn: Callable[..., Node], count: int) -> Any:
    """A function of `count` nodes as a ufunc, which takes cells and broadcasts them."""
    return np.frompyfunc(fn, count, 1)


def each(fn: Callable[..., Node], shape: Shape, *arrays: Unrolled) -> Unrolled:
    """`fn` of corresponding cells. A long axis must come at the same count in all that have it."""
    return Unrolled(shape, cellwise(fn, len(arrays))(*(x.cells for x in arrays)))


def by_word(fn: Callable[[Node], Node], x: Unrolled) -> Unrolled:
    """`fn` of each cell, or of both words of a cell that is a random key."""

    def on_cell(node: Node) -> Node:
        return node.graph.apply("key", *map(fn, node.operands)) if node.op == "key" else fn(node)

    return each(on_cell, x.shape, x)


def tabulate(graph: Graph, fn: Callable[[list[Index]], Node], shape: Shape) -> Unrolled:
    """`fn` of each cell's index, which is a vector along the long axes."""
    cells = np.empty(short(shape), object)
    iotas = {axis: graph.iota(shape[axis], k) for k, axis in enumerate(long_axes(shape))}
    for place in np.ndindex(cells.shape):
        cells[place] = fn([iotas.get(axis, i) for axis, i in enumerate(place)])
    return Unrolled(shape, cells)


def broadcast(x: Unrolled, shape: Shape, targets: Sequence[int]) -> Unrolled:
    """Move each axis to its target, and repeat the array along the other axes."""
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
    """The cell at `places`, and its element at the index `along` the long axes."""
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
