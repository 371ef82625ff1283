"""Decides which operations of a flat program XLA's CPU compiler puts into one loop over the lanes.

Left alone, it gives each result a loop of its own, and computes again in each whatever they have in
common. That is several times slower, to run and to compile. Nothing here changes a value.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxrig._compile.kernel.graph import Loop, Node
from jaxrig._compile.kernel.program import KernelProgram
from jaxrig._jaxpr.traversal import Array

# Each of these would keep the whole loop that holds it from being vectorised.
UNVECTORISED = frozenset(
    """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh digamma erf
    erf_inv erfc lgamma polygamma pow sin sinh tan zeta""".split()  # noqa: SIM905
)
_MOST_OPERATIONS = 600  # the time to compile a fusion grows with their square
_MOST_OPERANDS = 88  # XLA's limit is 96, and past it a fusion falls into many pieces

# XLA loads, stores and copies a loop's state at every step, and tests the lanes one by one. If that
# is much beside the work, several steps are taken at once.
_LEAST_WORK_BETWEEN_TESTS = 100  # operations
_LEAST_LARGE_STATE = 8
_MOST_STEPS_AT_ONCE = 4
_MOST_COUNTED_STEPS_AT_ONCE = 5


class Fusion(NamedTuple):
    nodes: list[Node]
    results: list[Node]
    """The varying scalars among them that are read elsewhere."""


class Partition:
    def __init__(self, flat: KernelProgram) -> None:
        self._varying = flat.varying
        self._outlive_stage = {node for node, _ in flat.outputs}
        self._outlive_stage.update(flat.nexts.values(), (x.scope.starts[x] for x in flat.nexts))
        self._outlive_stage.update(loop.active for loop in flat.loops if loop.active is not None)
        for node in flat.nodes:
            home = node.scope, node.stage
            self._outlive_stage.update(x for x in node.operands if (x.scope, x.stage) != home)

    def of(self, stage: list[Node]) -> list[Fusion]:
        turns: dict[Node, int] = {}  # odd for what goes alone, and even for what lies between
        for node in stage:
            latest = max((turns.get(x, 0) for x in node.operands), default=0)
            is_gather = node.op == "take" and node.operands[1] in self._varying
            goes_alone = is_gather or (node in self._varying and node.op in UNVECTORISED)
            turns[node] = latest + (latest % 2 != goes_alone)
        turn_of = turns.__getitem__
        parts: list[list[Node]] = []
        readers = Counter(x for node in stage for x in node.operands)
        for turn, group in itertools.groupby(sorted(stage, key=turn_of), turn_of):
            nodes = list(group)
            parts += [[x] for x in nodes] if turn % 2 else self._within_limits(nodes, readers)
        homes = {node: i for i, part in enumerate(parts) for node in part}
        crossing = {x for node in stage for x in node.operands if homes.get(x) != homes[node]}

        def is_result(x: Node) -> bool:
            is_read = x in self._outlive_stage or x in crossing
            return is_read and x in self._varying and not x.length

        return [Fusion(part, list(filter(is_result, part))) for part in parts]

    def _within_limits(self, nodes: list[Node], readers: Counter[Node]) -> Iterator[list[Node]]:
        """`readers` counts those of each node that have yet to be placed."""
        part: list[Node] = []
        computed, at_edge = set[Node](), set[Node]()  # what a fusion ending here would read or give
        for node in _depth_first(nodes):
            if len(computed) >= _MOST_OPERATIONS or len(at_edge) >= _MOST_OPERANDS:
                yield part
                part, computed, at_edge = [], set(), set()
            part.append(node)
            if node in self._varying:
                computed.add(node)
                at_edge.update(x for x in (node, *node.operands) if x.known is None)
                readers.subtract(node.operands)
                at_edge -= {
                    x
                    for x in node.operands
                    if x in computed and not readers[x] and x not in self._outlive_stage
                }
        yield part


def _depth_first(nodes: list[Node]) -> Iterator[Node]:
    """Each as late as it can be, so that few values are live wherever the order is cut."""
    read = {x for node in nodes for x in node.operands}
    left, pending = set(nodes), [x for x in reversed(nodes) if x not in read]
    while pending:
        if waiting := [x for x in pending[-1].operands if x in left]:
            pending.append(waiting[0])
        elif (node := pending.pop()) in left:
            left.remove(node)
            yield node


def steps_at_once(flat: KernelProgram, loop: Loop) -> int:
    nodes = [node for nodes, _ in flat.stages[loop] for node in nodes]
    is_plain = not (
        any(inner for _, inner in flat.stages[loop])
        or any(node.op in UNVECTORISED for node in nodes)
        or flat.after(loop, "stacked")
    )
    if is_plain and loop.goes_on in flat.varying:  # an item that has left ignores further steps
        return max(1, min(_LEAST_WORK_BETWEEN_TESTS // len(nodes), _MOST_STEPS_AT_ONCE))
    if not (loop.steps and is_plain and len(flat.carries(loop)) >= _LEAST_LARGE_STATE):
        return 1
    steps, most = loop.steps, _MOST_OPERATIONS // max(len(nodes), 1)

    def cost(at_once: int) -> float:
        """Moving the state is as dear as a step. Those past the last are taken, and dropped."""
        return math.ceil(steps / at_once) * (at_once + 1 + bool(steps % at_once) / 4)

    return min(range(1, min(most, _MOST_COUNTED_STEPS_AT_ONCE) + 1), key=cost, default=1)


def tie(rows: list[Array]) -> list[Array]:
    """The same arrays, in a way that makes XLA compute them all in one loop over the lanes.

    The one operation with several results that it fuses into is a reduction. So they are summed,
    together, over their axis of length 1. XLA's algebraic simplifier would undo that.
    """
    if len(rows) < 2:  # a reduction with one result would itself be fused into its users
        return rows and tie(rows * 2)[:1]

    if len({x.dtype for x in rows if x.dtype.kind == "f"}) > 1:  # XLA allows only one precision
        tied = {t: iter(tie([x for x in rows if (x.dtype == np.float32) == t])) for t in (0, 1)}
        return [next(tied[x.dtype == np.float32]) for x in rows]

    def add(xs: Sequence[Array], ys: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(x | y if x.dtype == bool else x + y for x, y in zip(xs, ys, strict=True))

    zeros = tuple(np.array(-0.0).astype(x.dtype) for x in rows)  # x + -0.0 is x, even for -0.0
    return [lax.expand_dims(x, (0,)) for x in lax.reduce(tuple(rows), zeros, add, (0,))]
