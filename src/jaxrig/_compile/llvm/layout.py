"""Which way a kernel's vectors run and how wide they are, by rules, and what that will cost.

Times are in *ticks*: one is an instruction on a register, of which a core does about two a cycle.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Sequence

from jaxrig._compile.kernel.costs import weight
from jaxrig._compile.kernel.functions import FUNCTIONS
from jaxrig._compile.kernel.graph import Loop, Node
from jaxrig._compile.kernel.program import GUESSED_STEPS, KernelProgram, repeats
from jaxrig._compile.llvm.liveness import Liveness

_CACHE_BYTES = 2**19  # what a core has to itself
_MOST_LANES = 32
_MOST_INLINED = 12
_LARGE_PROGRAM, _HUGE_PROGRAM = 700, 1500  # in the weights of its operations
_BRIEF = 30_000  # ticks for each operation to compile: a twentieth of what that takes
_BUSY = 10  # independent operations that a core can have under way
_UNEVEN = 1.3  # how much longer lanes take if their loops differ in length
_MOST_BYTES_ACROSS = 2**26
_LONGEST_GROUP = 2e9  # ticks, for which Ctrl-C may have to wait
_SHORTEST_VECTOR_LOOP = 8
_MOST_WIDE_SUMS = 8
_HEAVIEST_PRODUCT = 10  # in the weights of one step of its inner loop
_TICKS_OF_A_COPY = 4  # of one element into a lane or out of it
_TICKS_OF_A_GATHER = 3  # for each lane
_TICKS_OF_A_STOP = 150  # to refill lanes: mostly mispredicted branches
_TICKS_OF_A_SCALAR = 2.5  # a lone chain of operations waits for each result


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a kernel uses its vectors.

    Attributes:
        width: how many lanes the widest vector has.
        items: how many items are computed at once: `width`, or 1 along the data.
        vector_loops: along the data, the loops that take several steps at once, with how many.
        refilled: the while loop in which a lane that has finished takes the next item.
        patience: how many steps its idle lanes may lose in all, before it stops for that.
        called: the elementary functions that are calls, since too many others are written out.
        ticks: the estimated time of one item.
    """

    width: int
    items: int
    vector_loops: tuple[tuple[Loop, int], ...] = ()
    refilled: Loop | None = None
    patience: int = 0
    called: frozenset[Node] = dataclasses.field(default=frozenset(), compare=False)
    ticks: float = dataclasses.field(default=0, compare=False)


class Layouts:
    """The two ways to lay out a program, on a processor whose registers have this many bytes."""

    def __init__(
        self, program: KernelProgram, register_bytes: int, guessed_steps: int = GUESSED_STEPS
    ) -> None:
        self._program = program
        self._per_register = register_bytes // program.float_bytes
        self._ticks = {x: repeats(x.scope, guessed_steps) * weight(x) for x in program.nodes}
        self._bytes = _live_bytes(program)
        functions = [x for x in program.nodes if x.op in FUNCTIONS]
        functions.sort(key=self._ticks.__getitem__, reverse=True)
        self._called = frozenset(functions[_MOST_INLINED:])
        self.size = program.size + sum(map(weight, functions[:_MOST_INLINED]))
        """How many operations there are to compile, with those of the functions."""

    def for_whole_job(self, count: int) -> Layout:
        """As `choose`. A brief job gets vectors of one register, which compile sooner."""
        layout = self.choose(count)
        if count * layout.ticks > _BRIEF * self.size or layout.width <= self._per_register:
            return layout
        return self._narrow_along if layout.items == 1 else self._narrow_across

    @functools.cached_property
    def _narrow_along(self) -> Layout:
        return self._along_data(self._per_register)

    @functools.cached_property
    def _narrow_across(self) -> Layout:
        return self._across_items(self._per_register)

    def choose(self, count: int) -> Layout:
        """The faster for a worker with this many items."""
        if not self._program.varying:
            return self.along_data
        across, along = self.across_items, self.along_data
        if self._bytes * across.width > _MOST_BYTES_ACROSS:
            return along
        if across.ticks * across.width > _LONGEST_GROUP and along.ticks < 2 * across.ticks:
            return along
        # A few items still take a whole vector's time.
        padding = max(1, across.width / max(count, 1))
        return across if across.ticks * padding < along.ticks else along

    @functools.cached_property
    def across_items(self) -> Layout:
        return self._across_items(_MOST_LANES)

    def _across_items(self, most_lanes: int) -> Layout:
        program = self._program
        width = min(self._width(program.nodes), most_lanes)
        while width > 2 * self._per_register and self._bytes * width > _CACHE_BYTES:
            width //= 2
        ticks = self._time(program.nodes, program.varying, width) / width
        moved = sum(x.length for x in program.varying if x.op == "input")
        ticks += _TICKS_OF_A_COPY * (moved + sum(length or 1 for _, length in program.outputs))
        ticks += self._copies(is_across=True)
        ticks *= _slowing(self._bytes * width)
        ticks *= _UNEVEN if any(x.goes_on in program.varying for x in program.loops) else 1
        uneven = [
            x for x in program.loops if x.parent is program.root and x.goes_on in program.varying
        ]
        if not uneven:
            return Layout(width, width, called=self._called, ticks=ticks)
        times = {x: self._time(program.within(x), program.varying, width) for x in uneven}
        loop = max(times, key=times.__getitem__)
        stop = self._time(program.nodes, program.varying, width) - times[loop] + _TICKS_OF_A_STOP
        patience = math.ceil(width * stop / (1 + times[loop] / repeats(loop)))
        return Layout(
            width, width, refilled=loop, patience=patience, called=self._called, ticks=ticks
        )

    @functools.cached_property
    def along_data(self) -> Layout:
        return self._along_data(_MOST_LANES)

    def _along_data(self, most_lanes: int) -> Layout:
        program = self._program
        found = [
            x
            for loop in program.steps(program.root)
            if isinstance(loop, Loop)
            for x in self._best(loop)
        ]
        inside = [x for loop in found for x in program.within(loop)]
        widest = min(self._width(inside), most_lanes)
        widths = {loop: self._width_along(loop, widest) for loop in found}
        ticks = self._time(set(program.nodes).difference(inside), (), 1) * _TICKS_OF_A_SCALAR
        for loop, width in widths.items():
            nodes, counter = program.within(loop), program.counter(loop)
            vectors = math.ceil((loop.steps or 0) / width) / (loop.steps or 1)
            ticks += vectors * self._time(nodes, program.dependents([counter]), width, counter)
            ticks += repeats(loop.parent or loop) * len(program.carries(loop)) * 20  # to sum lanes
        ticks += sum(length or 1 for _, length in program.outputs) + self._copies(is_across=False)
        width, ticks = (
            max(widths.values(), default=self._per_register),
            ticks * _slowing(self._bytes),
        )
        return Layout(width, 1, tuple(widths.items()), called=self._called, ticks=ticks)

    def _width_along(self, loop: Loop, width: int) -> int:
        """Narrower for a loop that is short, or whose many sums would not stay in registers.

        A matrix product waits for each step of its inner sum, so there idle lanes cost nothing.
        """
        steps, sums = loop.steps or 0, len(self._program.carries(loop))
        inner = [x for x in self._program.within(loop) if x.scope is not loop]
        is_product = 0 < sum(map(weight, inner)) <= _HEAVIEST_PRODUCT
        while width > steps:
            width //= 2
        while width > self._per_register and 4 * width > steps and not is_product:
            width //= 2
        while width > 2 * self._per_register and sums > _MOST_WIDE_SUMS:
            width //= 2
        return width

    def _width(self, nodes: Sequence[Node]) -> int:
        """A chain of operations is bound by latency, and wants several registers of items.

        Independent operations keep a core busy with fewer, which compile sooner.
        """
        depths: dict[Node, int] = {}
        sizes, ticks, longest = (collections.Counter[Loop]() for _ in range(3))
        for x in nodes:
            before = (depths.get(y, 0) for y in x.operands if y.scope is x.scope)
            depths[x] = weight(x) + max(before, default=0)
            longest[x.scope] = max(longest[x.scope], depths[x], 1)
            sizes[x.scope] += weight(x)
            ticks[x.scope] += self._ticks[x]
        at_once = sum(ticks[x] * sizes[x] / longest[x] for x in sizes) / (ticks.total() or 1)
        is_large = sizes.total() > _LARGE_PROGRAM
        is_huge = sizes.total() > _HUGE_PROGRAM and 2 * at_once >= _BUSY
        registers = (
            1 if at_once >= _BUSY or is_huge else 2 if 2 * at_once >= _BUSY or is_large else 4
        )
        return min(registers * self._per_register, _MOST_LANES)

    def _time(
        self, nodes: Iterable[Node], wide: Collection[Node], width: int, counter: Node | None = None
    ) -> float:
        """Of these nodes in all, where some are vectors of this width."""
        registers, total = max(1, width / self._per_register), 0.0
        for x in nodes:
            is_gather = (
                x.op == "take" and x.operands[1] in wide and _stride(x.operands[1], counter) != 1
            )
            total += self._ticks[x] * (
                width * _TICKS_OF_A_GATHER if is_gather else registers if x in wide else 1
            )
        return total

    def _copies(self, is_across: bool) -> float:
        """The time that an item takes to fill its vector carries, at first and at each step."""
        program, liveness, count = self._program, Liveness(self._program), 0

        def is_masked(loop: Loop | None) -> bool:
            return is_across and loop is not None and loop.goes_on in program.varying

        vectors = [x for x in program.state if x.length]
        lenders = set()
        for x in vectors:
            if liveness.borrows_buffer(x, is_masked(x.scope.parent)):
                lenders.add(x.scope.starts[x])
            else:
                count += x.length * repeats(x.scope.parent or x.scope)
        for x in vectors:
            is_in_place = x.scope.nexts[x] is x or x in lenders
            if not (is_in_place or liveness.trades_buffers(x, is_masked(x.scope))):
                count += x.length * repeats(x.scope)
        return 2 * count / self._per_register

    def _best(self, loop: Loop) -> list[Loop]:
        """The loops of a nest to take in vectors: the outermost, unless its gathers cost more."""
        program = self._program
        inner = [x for y in program.steps(loop) if isinstance(y, Loop) for x in self._best(y)]
        if loop.reductions is None or (loop.steps or 0) < _SHORTEST_VECTOR_LOOP:
            return inner
        if any(x.length for x in program.within(loop)) or any(
            y.operands[0].length for y in program.after(loop, "stacked")
        ):
            return inner
        gathers = self._gathers(loop) - sum(map(self._gathers, inner))
        left_scalar = set(program.within(loop)).difference(*map(program.within, inner))
        is_worse = _TICKS_OF_A_GATHER * gathers > sum(map(self._ticks.__getitem__, left_scalar))
        return inner if inner and is_worse else [loop]

    def _gathers(self, loop: Loop) -> float:
        counter = self._program.counter(loop)
        wide = self._program.dependents([counter])
        takes = (x for x in self._program.within(loop) if x.op == "take" and x.operands[1] in wide)
        return sum(self._ticks[x] for x in takes if _stride(x.operands[1], counter) != 1)


def _stride(index: Node, counter: Node | None) -> int | None:
    """1 if an index is the counter plus terms from other loops, 0 if it is such a term."""
    if index is counter:
        return 1
    if counter is None:
        return None
    if index.scope.depth < counter.scope.depth or index.op == "counter":
        return 0
    if index.op not in ("add", "sub", "mul"):
        return None
    x, y = (_stride(operand, counter) for operand in index.operands)
    if x == y == 0:
        return 0
    return 1 if (index.op, x, y) in (("add", 1, 0), ("add", 0, 1), ("sub", 1, 0)) else None


def _live_bytes(program: KernelProgram) -> int:
    """Roughly the most that one item's buffers take at once. Those of one stage live together."""
    lasting, by_stage = 0, collections.Counter[tuple[Loop, int]]()
    for x in program.varying:
        if x.op in ("input", "carry"):
            lasting += x.length * x.dtype.itemsize
        elif x.op == "stacked":
            by_stage[x.scope, x.stage] += x.length * x.dtype.itemsize
    return lasting + sum(size for _, size in by_stage.most_common(2))


def _slowing(size: int) -> float:
    """How much longer loops take once their buffers leave the cache."""
    return 1 if size <= _CACHE_BYTES else 1.5 if size <= 16 * _CACHE_BYTES else 3
