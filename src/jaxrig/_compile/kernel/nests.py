"""Nests of loops over the long axes, which reduce a formula or store it in a buffer."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxrig._compile.kernel import bounds
from jaxrig._compile.kernel.arrays import Cells, Shape, Unrolled, by_word, ravel
from jaxrig._compile.kernel.costs import weight
from jaxrig._compile.kernel.graph import BUFFERS, Graph, Loop, Node, Unsupported, Write
from jaxrig._compile.kernel.simplify import AS_LOGIC

_IN_PARALLEL = ("add", "max", "min")
_MOST_PLAIN_TERMS = {"float32": 128, "float64": 2**14}
# The weights of an element above which storing it beats computing it again: for any number of
# readers, and for a second one.
_WORTH_STORING, _WORTH_KEEPING = 3, 12


class Nests:
    """Reduces vectors: as "reduce" nodes, or if it `is_serial`, in loops over their elements.

    Such a loop computes each element as it needs it, so no vector is left. Loops that do not wait
    for each other are one, and share whatever their elements have in common. If the back end
    `has_buffers`, an array may have several long axes, and one with several readers is stored once.
    A program that `is_lone` has no items to fill its lanes, so only these loops can.
    """

    def __init__(
        self, graph: Graph, *, is_serial: bool, has_buffers: bool, is_lone: bool = False
    ) -> None:
        self.graph, self.is_serial, self.has_buffers = graph, is_serial, has_buffers
        self._is_lone = is_lone
        self._loops: dict[tuple[Loop, int, int], Loop] = {}
        self._totals: dict[tuple[str, Node, Loop], Node] = {}
        self._weights: dict[Node, int] = {}
        self._stored: dict[Node, Node] = {}
        self._computed: dict[Node, tuple[list[Loop], Node]] = {}
        if has_buffers:
            graph.stored = self._find_stored

    def along(self, op: str, x: Unrolled, axes: Collection[int], dtype: Any) -> Cells:
        """The cells of an array that is reduced over these axes."""
        kept = [size for axis, size in enumerate(x.cells.shape) if axis not in axes]
        rows = np.moveaxis(x.cells, list(axes), range(-len(axes), 0))
        summed = [k for k, axis in enumerate(x.long_axes) if axis in axes]
        totals = np.empty(kept, object)
        for place in np.ndindex(totals.shape):
            terms = list(rows[(*place, ...)].flat) or [_identity(self.graph, op, dtype)]
            if op == "add":  # so that a loop does not add up the terms that it never changes
                terms.sort(key=lambda term: term.scope.depth)
            total = functools.reduce(functools.partial(combine, op), terms)
            totals[place] = self._reduce(op, total, x.extents, summed) if summed else total
        return totals

    def accumulate(self, op: str, cell: Node, extents: Shape, is_reversed: bool) -> Node:
        """The running totals along the last long axis."""
        graph, (*outer, length) = self.graph, extents
        loops = self._nest(cell, outer)
        last = Loop(loops[-1] if loops else cell.scope, length, stage=cell.stage)
        position = length - 1 - graph.counter(last) if is_reversed else graph.counter(last)
        total = _running(last, op, graph.take(cell, *map(graph.counter, loops), position))
        row = graph.after(last, "stacked", last.nexts[total], position)
        return self.as_cell(self._stack(loops, row), extents)

    def store(self, cell: Node, extents: Shape) -> Node:
        """A new buffer of a cell's elements."""
        loops = self._nest(cell, extents)
        return self._stack(loops, self._element(cell, loops, range(len(loops))))

    def assemble(self, writes: list[Write], extents: Shape) -> Node:
        """The cell of a new buffer that these writes fill, in a loop of one step."""
        graph, sources = self.graph, [write.source for write in writes]
        scope = max((x.scope for x in sources), key=lambda loop: loop.depth)
        loop = Loop(scope, 1, stage=max(x.stage for x in sources))
        buffer = graph.carry(loop, graph.constant(0, sources[0].dtype), math.prod(extents))
        loop.writes[buffer] = writes
        return self.as_cell(graph.after(loop, "final", buffer), extents)

    def as_buffer(self, cell: Node, extents: Shape) -> Node:
        """A buffer of a cell's elements, which is a new one only if it must be."""
        cell = self._stored.get(cell, cell)
        buffer = cell.operands[0] if cell.op == "take" else cell
        is_whole = buffer.op in BUFFERS and buffer.length == math.prod(extents)
        return (
            buffer
            if is_whole and self.as_cell(buffer, extents) is cell
            else self.store(cell, extents)
        )

    def as_cell(self, buffer: Node, extents: Shape) -> Node:
        """The formula that reads a buffer. It does not vary along an axis whose extent is 0."""
        iotas = [self.graph.iota(size, k) for k, size in enumerate(extents) if size]
        position = ravel(iotas, tuple(filter(None, extents)))
        return self.graph.take(buffer, self.graph.index(position))

    def for_many_readers(self, x: Unrolled) -> Unrolled:
        """The same array, stored unless its elements are cheap to compute."""
        if not (self.has_buffers and x.long_axes and x.table is None):
            return x

        def stored(cell: Node) -> Node:
            if cell not in self._stored and self._weight(cell) > _WORTH_STORING:
                axes = [k for k, size in enumerate(cell.extents) if size]
                loops = self._nest(cell, [cell.extents[k] for k in axes])
                buffer = self._stack(loops, self._element(cell, loops, axes))
                self._stored[cell] = self.as_cell(buffer, cell.extents)
            return self._stored.get(cell, cell)

        return by_word(stored, x)

    def for_serial_reader(self, x: Unrolled) -> Unrolled:
        """The same array, for a loop whose steps wait for each other and so take no vectors."""
        return self.for_many_readers(x) if self._is_lone else x

    def _reduce(self, op: str, cell: Node, extents: Shape, summed: list[int]) -> Node:
        graph = self.graph
        if op == "add" and cell.known == 0:
            return cell
        if not self.is_serial and len(extents) == 1:
            if cell.dtype == bool and op != "xor":
                extreme = "min" if op in ("and", "min") else "max"
                return self._reduce(extreme, cell.astype(np.int32), extents, summed) > 0
            if op in _IN_PARALLEL:
                return graph.shared("reduce", (cell,), cell.dtype, (op, extents[0]))
        kept = [k for k in range(len(extents)) if k not in summed]
        loops = self._nest(cell, [extents[k] for k in (*kept, *summed)])
        total = self._element(cell, loops, [*kept, *summed])
        for loop in reversed(loops[len(kept) :]):
            if (key := (op, total, loop)) not in self._totals:
                self._totals[key] = graph.after(loop, "final", _running(loop, op, total))
            total = self._totals[key]
        buffer = self._stack(loops[: len(kept)], total)
        return self.as_cell(buffer, tuple(extents[k] for k in kept))

    def _nest(self, cell: Node, sizes: Sequence[int]) -> list[Loop]:
        """The loops of these sizes, outermost first, that run as soon as the cell is ready."""
        if len(sizes) > 1 and not self.has_buffers:
            raise Unsupported("two long axes")
        loops, scope = [], cell.scope
        for size in sizes:
            new = Loop(scope, size, stage=cell.stage, reductions={})
            loops.append(scope := self._loops.setdefault((scope, size, cell.stage), new))
        return loops

    def _element(self, cell: Node, loops: list[Loop], axes: Sequence[int]) -> Node:
        """A cell's element within loops that go along these axes."""
        counters = dict(zip(axes, map(self.graph.counter, loops), strict=True))
        index = tuple(counters.get(k, self.graph.index(0)) for k in range(max(axes) + 1))
        taken = self.graph.taken_at(index)
        before, element = len(taken), self.graph.take(cell, *index)
        if self.has_buffers and list(axes) == list(range(len(axes))):
            extents = tuple(loop.steps for loop in loops)
            for x, value in list(taken.items())[before:]:
                if x.extents == extents and x.scope is cell.scope:
                    self._computed.setdefault(x, (loops, value))
        return element

    def _stack(self, loops: list[Loop], value: Node) -> Node:
        for loop in reversed(loops):
            value = self.graph.after(loop, "stacked", value, self.graph.counter(loop))
        return value

    def _find_stored(self, formula: Node, stage: int) -> Node | None:
        """An earlier loop that has computed a costly formula is made to keep it."""
        if formula not in self._stored and formula in self._computed and formula.op != "key":
            loops, value = self._computed[formula]
            if loops[0].stage < stage and self._weight(formula) > _WORTH_KEEPING:
                self._stored[formula] = self.as_cell(self._stack(loops, value), formula.extents)
        stored = self._stored.get(formula)
        return stored if stored is not None and stored.stage <= stage else None

    def _weight(self, formula: Node) -> int:
        """Of computing one element. A read counts as 1, whatever its index."""
        pending = [formula]
        while pending:
            x = pending.pop()
            if not x.length or x.op in (*BUFFERS, "take", "iota") or x in self._stored:
                self._weights[x] = min(x.length, 1)
            elif missing := [p for p in x.operands if p not in self._weights]:
                pending += [x, *missing]
            else:
                total = weight(x) + sum(map(self._weights.__getitem__, set(x.operands)))
                self._weights[x] = min(total, _WORTH_KEEPING + 1)
        return self._weights[formula]


def combine(op: str, x: Node, y: Node) -> Node:
    if op == "add":
        return x.graph.add_product(*((y, x) if x.op == "mul" and y.op != "mul" else (x, y)))
    if op != "logaddexp":
        return x.then(op, y)
    gap = x - y  # NaN if they are the same infinity
    return gap.is_nan().select(x + y, x.maximum(y) + (-abs(gap)).then("exp").then("log1p"))


def _running(loop: Loop, op: str, element: Node) -> Node:
    """A carry that takes in the element at each step."""
    graph, dtype = element.graph, element.dtype
    total = graph.carry(loop, _identity(graph, "max" if op == "logaddexp" else op, dtype))
    if loop.reductions is not None:
        loop.reductions[total] = AS_LOGIC.get(op, op) if dtype.kind == "b" else op
    if op != "add" or (loop.steps or 0) <= _MOST_PLAIN_TERMS.get(dtype.name, math.inf):
        loop.nexts[total] = combine(op, total, element)
        return total
    # XLA adds in a tree, and so loses little. Kahan's sum does as well, one term after another.
    lost = graph.carry(loop, graph.constant(0, dtype))
    new = loop.nexts[total] = total + (element + lost)
    loop.nexts[lost] = (abs(new) < math.inf).select((element + lost) - (new - total), 0)
    return total


def _identity(graph: Graph, op: str, dtype: np.dtype[Any]) -> Node:
    if op in ("max", "min"):
        low, high = bounds.of_type(dtype) or (-math.inf, math.inf)
        return graph.constant(low if op == "max" else high, dtype)
    identity = graph.constant(op == "mul", dtype)
    return ~identity if op == "and" else identity
