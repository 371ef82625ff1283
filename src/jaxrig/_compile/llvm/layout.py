"""The vectoriser's cost model: which axis a kernel's SIMD vectors run along, and their width.

*Across items*, each lane of a vector computes a different item, and loops that differ between items
are masked. *Along the data*, one item is computed at a time, and a loop over a long axis takes a
vector of steps at once. A vector may span several registers, to hide latency.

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

_CACHE_BYTES = 2**19  # a core's private cache
_MAX_LANES = 32
_MAX_INLINED = 12  # elementary functions; the rest are called
_LARGE_PROGRAM, _HUGE_PROGRAM = 700, 1500  # in the weights of its operations
_BRIEF_TICKS_PER_OPERATION = 30_000  # a twentieth of the time that an operation takes to compile
_SATURATING_PARALLELISM = 10  # the independent operations that a core can have in flight
_DIVERGENCE_PENALTY = 1.3  # how much longer lanes take if their loops differ in length
_MAX_BYTES_ACROSS = 2**26
_LONGEST_GROUP = 2e9  # in ticks; Ctrl-C waits for one vector of items
_SHORTEST_VECTOR_LOOP = 8
_MAX_WIDE_SUMS = 8
_HEAVIEST_PRODUCT = 10  # in the weights of one step of its inner loop
_TICKS_OF_A_COPY = 4  # of one element into a lane or out of it
_TICKS_OF_A_GATHER = 3  # for each lane
_TICKS_OF_A_REFILL = 150  # mostly mispredicted branches
_TICKS_OF_A_SCALAR = 2.5  # a lone chain of operations waits for each result


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a kernel uses its vectors.

    Attributes:
        width: the number of lanes in the widest vector.
        items: the number of items computed at once: `width` across items, or 1 along the data.
        vector_loops: along the data, the vectorised loops, each with its width.
        refilled_loop: the while loop, if any, in which a finished lane takes the next item.
        max_idle_steps: how many steps that loop's idle lanes may lose in all before a refill.
        outlined: the elementary functions that are called, since too many others are inlined.
        ticks: the estimated time of one item.
    """

    width: int
    items: int
    vector_loops: tuple[tuple[Loop, int], ...] = ()
    refilled_loop: Loop | None = None
    max_idle_steps: int = 0
    outlined: frozenset[Node] = dataclasses.field(default=frozenset(), compare=False)
    ticks: float = dataclasses.field(default=0, compare=False)


class Layouts:
    """The candidate layouts of a program, for a processor with registers of `register_bytes`."""

    def __init__(
        self, program: KernelProgram, register_bytes: int, guessed_steps: int = GUESSED_STEPS
    ) -> None:
        self._program = program
        self._per_register = register_bytes // program.float_bytes
        self._ticks = {x: repeats(x.scope, guessed_steps) * weight(x) for x in program.nodes}
        self._item_bytes = _live_bytes(program)
        self._result_elements = sum(length or 1 for _, length in program.outputs)
        functions = [x for x in program.nodes if x.op in FUNCTIONS]
        functions.sort(key=self._ticks.__getitem__, reverse=True)
        self._outlined = frozenset(functions[_MAX_INLINED:])
        self.size = program.size + sum(map(weight, functions[:_MAX_INLINED]))
        """The number of operations to compile, including those of the inlined functions."""

    def for_whole_job(self, count: int) -> Layout:
        """Choose as `choose` does, but give a brief job narrow vectors, which compile sooner."""
        layout = self.choose(count)
        is_long = count * layout.ticks > _BRIEF_TICKS_PER_OPERATION * self.size
        if is_long or layout.width <= self._per_register:
            return layout
        return self._narrow_along if layout.items == 1 else self._narrow_across

    @functools.cached_property
    def _narrow_along(self) -> Layout:
        return self._along_data(self._per_register)

    @functools.cached_property
    def _narrow_across(self) -> Layout:
        return self._across_items(self._per_register)

    def choose(self, count: int) -> Layout:
        """Return the faster layout for a worker that has `count` items."""
        if not self._program.varying:
            return self.along_data
        across, along = self.across_items, self.along_data
        if self._item_bytes * across.width > _MAX_BYTES_ACROSS:
            return along
        if across.ticks * across.width > _LONGEST_GROUP and along.ticks < 2 * across.ticks:
            return along
        # A few items still take a whole vector's time.
        padding = max(1, across.width / max(count, 1))
        return across if across.ticks * padding < along.ticks else along

    @functools.cached_property
    def across_items(self) -> Layout:
        return self._across_items(_MAX_LANES)

    def _across_items(self, most_lanes: int) -> Layout:
        """Lay out one item to a lane, and refill the lanes in the costliest divergent loop."""
        program = self._program
        width = min(self._preferred_width(program.nodes), most_lanes)
        while width > 2 * self._per_register and self._item_bytes * width > _CACHE_BYTES:
            width //= 2
        total = self._total_ticks(program.nodes, program.varying, width)
        moved = sum(x.length for x in program.varying if x.op == "input")
        ticks = total / width + _TICKS_OF_A_COPY * (moved + self._result_elements)
        ticks += self._carry_copy_ticks(is_across=True)
        ticks *= _cache_penalty(self._item_bytes * width)
        divergent = [x for x in program.loops if x.continues in program.varying]
        ticks *= _DIVERGENCE_PENALTY if divergent else 1
        layout = Layout(width, width, outlined=self._outlined, ticks=ticks)
        if not (outermost := [x for x in divergent if x.parent is program.root]):
            return layout
        times = {x: self._total_ticks(program.within(x), program.varying, width) for x in outermost}
        loop = max(times, key=times.__getitem__)
        # Refill once the idle lanes have lost as much time as a refill takes.
        refill = total - times[loop] + _TICKS_OF_A_REFILL
        idle_steps = math.ceil(width * refill / (1 + times[loop] / repeats(loop)))
        return dataclasses.replace(layout, refilled_loop=loop, max_idle_steps=idle_steps)

    @functools.cached_property
    def along_data(self) -> Layout:
        return self._along_data(_MAX_LANES)

    def _along_data(self, most_lanes: int) -> Layout:
        """Lay out one item at a time, with its loops over long axes vectorised."""
        program, found = self._program, self._vectorised_within(self._program.root)
        inside = [x for loop in found for x in program.within(loop)]
        widest = min(self._preferred_width(inside), most_lanes)
        widths = {loop: self._width_along(loop, widest) for loop in found}
        ticks = self._total_ticks(set(program.nodes).difference(inside), (), 1) * _TICKS_OF_A_SCALAR
        for loop, width in widths.items():
            nodes, counter = program.within(loop), program.counter(loop)
            vectors = math.ceil((loop.steps or 0) / width) / (loop.steps or 1)
            vectorised = program.dependents([counter])
            ticks += vectors * self._total_ticks(nodes, vectorised, width, counter)
            ticks += repeats(loop.parent or loop) * len(program.carries(loop)) * 20  # to sum lanes
        ticks += self._result_elements + self._carry_copy_ticks(is_across=False)
        ticks *= _cache_penalty(self._item_bytes)
        width = max(widths.values(), default=self._per_register)
        return Layout(width, 1, tuple(widths.items()), outlined=self._outlined, ticks=ticks)

    def _width_along(self, loop: Loop, width: int) -> int:
        """Narrow `width` for a loop that is short, or whose sums would not stay in registers.

        A matrix product waits for each step of its inner sum, so there idle lanes cost nothing.
        """
        steps, sums = loop.steps or 0, len(self._program.carries(loop))
        inner = [x for x in self._program.within(loop) if x.scope is not loop]
        is_product = 0 < sum(map(weight, inner)) <= _HEAVIEST_PRODUCT
        while width > steps:
            width //= 2
        while width > self._per_register and 4 * width > steps and not is_product:
            width //= 2
        while width > 2 * self._per_register and sums > _MAX_WIDE_SUMS:
            width //= 2
        return width

    def _preferred_width(self, nodes: Sequence[Node]) -> int:
        """Return the vector width that keeps a core busy with these nodes.

        A chain of dependent operations is bound by latency, and needs several registers to a
        vector. Independent operations need fewer, which compile sooner. The parallelism of a scope
        is its work over its critical path.
        """
        depths: dict[Node, int] = {}
        sizes, ticks, longest = (collections.Counter[Loop]() for _ in range(3))
        for x in nodes:
            before = (depths.get(y, 0) for y in x.operands if y.scope is x.scope)
            depths[x] = weight(x) + max(before, default=0)
            longest[x.scope] = max(longest[x.scope], depths[x], 1)
            sizes[x.scope] += weight(x)
            ticks[x.scope] += self._ticks[x]
        parallelism = sum(ticks[x] * sizes[x] / longest[x] for x in sizes) / (ticks.total() or 1)
        is_large = sizes.total() > _LARGE_PROGRAM
        if 2 * parallelism < _SATURATING_PARALLELISM:
            registers = 2 if is_large else 4
        else:
            is_huge = sizes.total() > _HUGE_PROGRAM
            registers = 1 if parallelism >= _SATURATING_PARALLELISM or is_huge else 2
        return min(registers * self._per_register, _MAX_LANES)

    def _total_ticks(
        self,
        nodes: Iterable[Node],
        vectorised: Collection[Node],
        width: int,
        counter: Node | None = None,
    ) -> float:
        """Estimate the time of `nodes`, of which the `vectorised` ones have `width` lanes."""
        registers, total = max(1, width / self._per_register), 0.0
        for x in nodes:
            if _is_gather(x, vectorised, counter):
                total += self._ticks[x] * (width * _TICKS_OF_A_GATHER)
            else:
                total += self._ticks[x] * (registers if x in vectorised else 1)
        return total

    def _carry_copy_ticks(self, is_across: bool) -> float:
        """Estimate an item's time to copy its vector carries, before each loop and at each step."""
        program, liveness, count = self._program, Liveness(self._program), 0

        def is_masked(loop: Loop | None) -> bool:
            return is_across and loop is not None and loop.continues in program.varying

        vectors = [x for x in program.state if x.length]
        aliased = set()
        for x in vectors:
            if liveness.can_alias_outer_carry(x, is_masked(x.scope.parent)):
                aliased.add(x.scope.starts[x])
            else:
                count += x.length * repeats(x.scope.parent or x.scope)
        for x in vectors:
            is_in_place = x.scope.updates[x] is x or x in aliased
            if not (is_in_place or liveness.is_double_buffered(x, is_masked(x.scope))):
                count += x.length * repeats(x.scope)
        return 2 * count / self._per_register

    def _vectorised_within(self, scope: Loop) -> list[Loop]:
        loops = (step for step in self._program.steps(scope) if isinstance(step, Loop))
        return [x for loop in loops for x in self._loops_to_vectorise(loop)]

    def _loops_to_vectorise(self, loop: Loop) -> list[Loop]:
        """Choose the loops of a nest to vectorise: the outermost, unless its gathers cost more."""
        program, inner = self._program, self._vectorised_within(loop)
        if loop.reductions is None or (loop.steps or 0) < _SHORTEST_VECTOR_LOOP:
            return inner
        if any(x.length for x in program.within(loop)) or any(
            y.operands[0].length for y in program.after(loop, "stacked")
        ):
            return inner
        gathers = self._count_gathers(loop) - sum(map(self._count_gathers, inner))
        left_scalar = set(program.within(loop)).difference(*map(program.within, inner))
        is_worse = _TICKS_OF_A_GATHER * gathers > sum(map(self._ticks.__getitem__, left_scalar))
        return inner if inner and is_worse else [loop]

    def _count_gathers(self, loop: Loop) -> float:
        """Count the loads that would be gathers if this loop were vectorised."""
        counter = self._program.counter(loop)
        vectorised = self._program.dependents([counter])
        nodes = self._program.within(loop)
        return sum(self._ticks[x] for x in nodes if _is_gather(x, vectorised, counter))


def _is_gather(x: Node, vectorised: Collection[Node], counter: Node | None) -> bool:
    """Return whether a node loads a vector from addresses that are not consecutive."""
    return x.op == "take" and x.operands[1] in vectorised and _stride(x.operands[1], counter) != 1


def _stride(index: Node, counter: Node | None) -> int | None:
    """Return the stride of an index in a loop's counter if it is known to be 0 or 1, or `None`."""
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
    """Estimate the peak size of one item's buffers. Those of one stage are live together."""
    lasting, by_stage = 0, collections.Counter[tuple[Loop, int]]()
    for x in program.varying:
        if x.op in ("input", "carry"):
            lasting += x.length * x.dtype.itemsize
        elif x.op == "stacked":
            by_stage[x.scope, x.stage] += x.length * x.dtype.itemsize
    return lasting + sum(size for _, size in by_stage.most_common(2))


def _cache_penalty(size: int) -> float:
    """Return the factor by which loops slow down if their buffers take `size` bytes."""
    return 1 if size <= _CACHE_BYTES else 1.5 if size <= 16 * _CACHE_BYTES else 3
