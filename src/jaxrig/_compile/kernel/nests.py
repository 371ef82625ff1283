"""Loop nests over the long axes, which reduce a formula or store it in a buffer.

A loop computes each element as it needs it, so a formula is fused into its consumer. Loops with the
same scope, length and stage are independent, so they are merged (horizontal loop fusion) and share
their common subexpressions. A formula with several readers is either recomputed for each or stored
once, depending on its weight.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxrig._compile.kernel import bounds
from jaxrig._compile.kernel.arrays import Cells, Shape, Unrolled, map_words, ravel
from jaxrig._compile.kernel.costs import weight
from jaxrig._compile.kernel.graph import BUFFERS, Graph, Loop, Node, Unsupported, Write
from jaxrig._compile.kernel.simplify import ON_BOOLEANS

_TILE_REDUCTIONS = ("add", "max", "min")
_MAX_UNCOMPENSATED_TERMS = {"float32": 128, "float64": 2**14}
# The weights above which storing a formula beats recomputing it.
_WORTH_STORING = 3  # if it has many readers
_WORTH_REUSING = 12  # if a second loop needs it


class Nests:
    """Builds the loop nests of one graph, and decides which formulas to store.

    `is_serial` and `has_buffers` are the options of `unroll`. `is_single_item` says that there is
    no batch of items to fill the SIMD lanes, so that only these loops can be vectorised.
    """

    def __init__(
        self, graph: Graph, *, is_serial: bool, has_buffers: bool, is_single_item: bool = False
    ) -> None:
        self.graph, self.is_serial, self.has_buffers = graph, is_serial, has_buffers
        self._is_single_item = is_single_item
        self._loops: dict[tuple[Loop, int, int], Loop] = {}
        self._totals: dict[tuple[str, Node, Loop], Node] = {}
        self._weights: dict[Node, int] = {}
        self._stored: dict[Node, Node] = {}  # formula -> the cell that reads its buffer
        self._computed: dict[Node, tuple[list[Loop], Node]] = {}  # formula -> nest, element
        if has_buffers:
            graph.find_stored = self._find_stored

    def reduce_axes(self, op: str, x: Unrolled, axes: Collection[int], dtype: Any) -> Cells:
        """Reduce an array over these axes with `op`, and return the cells of the result."""
        kept = [size for axis, size in enumerate(x.cells.shape) if axis not in axes]
        rows = np.moveaxis(x.cells, list(axes), range(-len(axes), 0))
        summed = [k for k, axis in enumerate(x.long_axes) if axis in axes]
        totals = np.empty(kept, object)
        for place in np.ndindex(totals.shape):
            terms = list(rows[(*place, ...)].flat) or [_identity(self.graph, op, dtype)]
            if op == "add":  # loop-invariant terms go first, so that their sum is hoisted
                terms.sort(key=lambda term: term.scope.depth)
            total = functools.reduce(functools.partial(combine, op), terms)
            totals[place] = self._reduce_cell(op, total, x.extents, summed) if summed else total
        return totals

    def accumulate(self, op: str, cell: Node, extents: Shape, is_reversed: bool) -> Node:
        """Return the inclusive prefix scan of a cell along its last long axis."""
        graph, (*outer, length) = self.graph, extents
        loops = self._nest(cell, outer)
        last = Loop(loops[-1] if loops else cell.scope, length, stage=cell.stage)
        position = length - 1 - graph.counter(last) if is_reversed else graph.counter(last)
        total = _accumulator(last, op, graph.take(cell, *map(graph.counter, loops), position))
        row = graph.loop_result(last, "stacked", last.updates[total], position)
        return self.as_cell(self._stack(loops, row), extents)

    def store(self, cell: Node, extents: Shape) -> Node:
        """Store a cell's elements in a new buffer, and return that."""
        loops = self._nest(cell, extents)
        return self._stack(loops, self._element(cell, loops, range(len(loops))))

    def assemble(self, writes: list[Write], extents: Shape) -> Node:
        """Fill a new buffer by these writes, in a loop of one step, and return it as a cell."""
        graph, sources = self.graph, [write.source for write in writes]
        scope = max((x.scope for x in sources), key=lambda loop: loop.depth)
        loop = Loop(scope, 1, stage=max(x.stage for x in sources))
        buffer = graph.carry(loop, graph.constant(0, sources[0].dtype), math.prod(extents))
        loop.writes[buffer] = writes
        return self.as_cell(graph.loop_result(loop, "final", buffer), extents)

    def as_buffer(self, cell: Node, extents: Shape) -> Node:
        """Return a buffer of a cell's elements, reusing one that already holds them if possible."""
        cell = self._stored.get(cell, cell)
        buffer = cell.operands[0] if cell.op == "take" else cell
        is_whole = buffer.op in BUFFERS and buffer.length == math.prod(extents)
        if is_whole and self.as_cell(buffer, extents) is cell:
            return buffer
        return self.store(cell, extents)

    def as_cell(self, buffer: Node, extents: Shape) -> Node:
        """Return the formula that reads a buffer. It is constant along an axis of extent 0."""
        iotas = [self.graph.iota(size, k) for k, size in enumerate(extents) if size]
        position = ravel(iotas, tuple(filter(None, extents)))
        return self.graph.take(buffer, self.graph.index(position))

    def store_if_costly(self, x: Unrolled) -> Unrolled:
        """Prepare an array to be read many times, by storing the cells that are costly."""
        if not (self.has_buffers and x.long_axes and x.table is None):
            return x

        def stored(cell: Node) -> Node:
            if cell not in self._stored and self._weight(cell) > _WORTH_STORING:
                axes = [k for k, size in enumerate(cell.extents) if size]
                loops = self._nest(cell, [cell.extents[k] for k in axes])
                buffer = self._stack(loops, self._element(cell, loops, axes))
                self._stored[cell] = self.as_cell(buffer, cell.extents)
            return self._stored.get(cell, cell)

        return map_words(stored, x)

    def store_for_serial_loop(self, x: Unrolled) -> Unrolled:
        """Prepare an array to be read by a loop whose steps depend on each other.

        With a single item such a loop is scalar code, so a vectorised loop stores the array first.
        """
        return self.store_if_costly(x) if self._is_single_item else x

    def _reduce_cell(self, op: str, cell: Node, extents: Shape, summed: list[int]) -> Node:
        """Reduce a cell over the long axes whose numbers are in `summed`."""
        graph = self.graph
        if op == "add" and cell.known == 0:
            return cell
        if not self.is_serial and len(extents) == 1:
            if cell.dtype == bool and op != "xor":
                extreme = "min" if op in ("and", "min") else "max"
                return self._reduce_cell(extreme, cell.astype(np.int32), extents, summed) > 0
            if op in _TILE_REDUCTIONS:
                return graph.intern("reduce", (cell,), cell.dtype, (op, extents[0]))
        kept = [k for k in range(len(extents)) if k not in summed]
        loops = self._nest(cell, [extents[k] for k in (*kept, *summed)])
        total = self._element(cell, loops, [*kept, *summed])
        for loop in reversed(loops[len(kept) :]):
            if (key := (op, total, loop)) not in self._totals:
                self._totals[key] = graph.loop_result(loop, "final", _accumulator(loop, op, total))
            total = self._totals[key]
        buffer = self._stack(loops[: len(kept)], total)
        return self.as_cell(buffer, tuple(extents[k] for k in kept))

    def _nest(self, cell: Node, sizes: Sequence[int]) -> list[Loop]:
        """Return the nest of loops with these sizes, outermost first, at the cell's stage."""
        if len(sizes) > 1 and not self.has_buffers:
            raise Unsupported("two long axes")
        loops, scope = [], cell.scope
        for size in sizes:
            new = Loop(scope, size, stage=cell.stage, reductions={})
            loops.append(scope := self._loops.setdefault((scope, size, cell.stage), new))
        return loops

    def _element(self, cell: Node, loops: list[Loop], axes: Sequence[int]) -> Node:
        """Return a cell's element inside loops over these axes, and record what they compute."""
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
        """Return the buffer that collects `value` from every step of a nest."""
        for loop in reversed(loops):
            value = self.graph.loop_result(loop, "stacked", value, self.graph.counter(loop))
        return value

    def _find_stored(self, formula: Node, stage: int) -> Node | None:
        """Return a stored copy of a formula that is ready by `stage`, or `None`.

        If an earlier loop computed the formula and it is costly, that loop is made to store it.
        """
        if formula not in self._stored and formula in self._computed and formula.op != "key":
            loops, value = self._computed[formula]
            if loops[0].stage < stage and self._weight(formula) > _WORTH_REUSING:
                self._stored[formula] = self.as_cell(self._stack(loops, value), formula.extents)
        stored = self._stored.get(formula)
        return stored if stored is not None and stored.stage <= stage else None

    def _weight(self, formula: Node) -> int:
        """Return the cost of one element of a formula, capped. A read costs 1 at any index."""
        pending = [formula]
        while pending:
            x = pending.pop()
            if not x.length or x.op in (*BUFFERS, "take", "iota") or x in self._stored:
                self._weights[x] = min(x.length, 1)
            elif missing := [p for p in x.operands if p not in self._weights]:
                pending += [x, *missing]
            else:
                total = weight(x) + sum(map(self._weights.__getitem__, set(x.operands)))
                self._weights[x] = min(total, _WORTH_REUSING + 1)
        return self._weights[formula]


def combine(op: str, x: Node, y: Node) -> Node:
    """Apply the binary operation of a reduction, which may also be "logaddexp"."""
    if op == "add":
        return x.graph.add_product(*((y, x) if x.op == "mul" and y.op != "mul" else (x, y)))
    if op != "logaddexp":
        return x.then(op, y)
    gap = x - y  # NaN if they are the same infinity
    return gap.is_nan().select(x + y, x.maximum(y) + (-abs(gap)).then("exp").then("log1p"))


def _accumulator(loop: Loop, op: str, element: Node) -> Node:
    """Add a carry to the loop that combines `element` from every step, and return it."""
    graph, dtype = element.graph, element.dtype
    total = graph.carry(loop, _identity(graph, "max" if op == "logaddexp" else op, dtype))
    if loop.reductions is not None:
        loop.reductions[total] = ON_BOOLEANS.get(op, op) if dtype.kind == "b" else op
    if op != "add" or (loop.steps or 0) <= _MAX_UNCOMPENSATED_TERMS.get(dtype.name, math.inf):
        loop.updates[total] = combine(op, total, element)
        return total
    # XLA sums pairwise, and so loses few digits. Kahan summation matches that in a serial loop.
    compensation = graph.carry(loop, graph.constant(0, dtype))
    term = element + compensation
    new = loop.updates[total] = total + term
    loop.updates[compensation] = (abs(new) < math.inf).select(term - (new - total), 0)
    return total


def _identity(graph: Graph, op: str, dtype: np.dtype[Any]) -> Node:
    """Return the identity element of a reduction."""
    if op in ("max", "min"):
        low, high = bounds.of_type(dtype) or (-math.inf, math.inf)
        return graph.constant(low if op == "max" else high, dtype)
    identity = graph.constant(op == "mul", dtype)
    return ~identity if op == "and" else identity
