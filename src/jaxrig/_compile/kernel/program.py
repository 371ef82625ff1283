"""`KernelProgram`: the part of a graph that the results need, in an order in which it can run."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax

from jaxrig._compile.kernel.arrays import Unrolled, long_axis
from jaxrig._compile.kernel.graph import Graph, Loop, Node
from jaxrig._jaxpr.traversal import Array

T = TypeVar("T")

_GUESSED_STEPS, _MANY_STEPS = 32, 1024  # of a while loop, of which nothing is known


class KernelProgram:
    """What the back ends read.

    Attributes:
        outputs: the cells of the results, each with the length of its long axis or 0.
        nodes: all that are needed, in the order of their making.
        varying: those that can differ from item to item.
        nexts: each carry's next value. An item that has left a loop keeps the one that it has.
        stages: for the program and each loop, its operations in stages. A stage is the nodes that
            need no further loop, and then the loops that need nothing more.
    """

    def __init__(
        self, graph: Graph, num_item_leaves: int, results: list[Unrolled], result_types: list[Any]
    ) -> None:
        self.root, self.counter = graph.root, graph.counter
        self._results, self._result_types = results, result_types
        self.outputs = [(node, y.length) for y in results for node in y.cells.flat]
        needed = _reach((node for node, _ in self.outputs), _needs)
        users = collections.defaultdict(list)
        for node in needed:
            for operand in _depends_on(node):
                users[operand].append(node)
        items = [x for x in needed if x.op == "input" and x.detail < num_item_leaves]
        self.varying = _reach(items, users.__getitem__)

        self.nexts = {x: x.scope.nexts[x] for x in needed if x.op == "carry"}
        for carry in sorted(self.nexts, key=lambda x: x.number):
            if (goes_on := carry.scope.goes_on) is not None and goes_on in self.varying:
                kept = self.nexts[carry] = goes_on.select(self.nexts[carry], carry)
                needed.add(kept)
                if kept is not carry:
                    self.varying.add(kept)
        self.nodes = sorted(needed, key=lambda x: x.number)

        self._results_of: dict[Loop, list[Node]] = collections.defaultdict(list)
        self._carries: dict[Loop, list[Node]] = collections.defaultdict(list)
        stages: Any = collections.defaultdict(lambda: collections.defaultdict(lambda: ([], [])))
        for node in self.nodes:
            if node.op in ("final", "stacked"):
                self._results_of[node.detail].append(node)
            elif node.op == "carry":
                self._carries[node.scope].append(node)
            elif node.op != "counter":
                stages[node.scope][node.stage][0].append(node)
        for loop in self._results_of:
            stages[loop.parent][loop.stage][1].append(loop)
        self.stages: dict[Loop, list[tuple[list[Node], list[Loop]]]] = {
            scope: [stages[scope][stage] for stage in sorted(stages[scope])]
            for scope in (self.root, *self._results_of)
        }

    @property
    def loops(self) -> list[Loop]:
        return list(self._results_of)

    def carries(self, loop: Loop) -> list[Node]:
        return self._carries[loop]

    def after(self, loop: Loop, op: str) -> list[Node]:
        """The loop's "final" or "stacked" nodes."""
        return [node for node in self._results_of[loop] if node.op == op]

    def within(self, loop: Loop) -> list[Node]:
        """The nodes of a loop, and of the loops inside it."""
        scopes = _reach([loop], lambda scope: (x for _, loops in self.stages[scope] for x in loops))
        return [node for node in self.nodes if node.scope in scopes]

    def read_by(self, loop: Loop) -> list[Node]:
        """The nodes from outside a loop that it needs."""
        inside = self.within(loop)
        needed = {x for node in (*inside, *self._results_of[loop]) for x in _needs(node)}
        return sorted(needed.difference(inside), key=lambda x: x.number)

    @functools.cached_property
    def size(self) -> int:
        """How many operations there are to compile."""
        return sum(node.op not in ("constant", "input", "final") for node in self.nodes)

    @functools.cached_property
    def vector_bytes(self) -> int:
        """Of all the vectors of one item."""
        return sum(node.length * node.dtype.itemsize for node in self.varying)

    @functools.cached_property
    def has_vector_state(self) -> bool:
        return any(node.length for node in self.nexts)

    def work(self, nodes: Iterable[Node], guessed_steps: int = _GUESSED_STEPS) -> float:
        """How many elements these nodes compute for an item, given a while loop's steps."""

        @functools.cache
        def repeats(scope: Loop) -> int:
            return (scope.steps or guessed_steps) * repeats(scope.parent) if scope.parent else 1

        return sum(repeats(node.scope) * width(node) for node in nodes)

    @functools.cached_property
    def likely_work(self) -> float:
        return self.work(self.nodes)

    @functools.cached_property
    def work_of_long_loops(self) -> float:
        """What to allow for, where a batch should end soon."""
        return self.work(self.nodes, _MANY_STEPS)

    def assemble(self, outputs: Sequence[Array], count: int) -> list[Array]:
        """The results of `count` items, from `outputs` of the shape (length or 1, items)."""
        rows, results = iter(outputs), []
        for result, aval in zip(self._results, self._result_types, strict=True):
            if not aval.size:
                results.append(jnp.zeros((count, *aval.shape), aval.dtype))
                continue
            stacked = lax.concatenate([next(rows) for _ in range(result.cells.size)], 0)
            if (axis := long_axis(aval.shape)) is not None:
                before = math.prod(aval.shape[:axis])
                stacked = stacked.reshape(before, -1, result.length, count).swapaxes(1, 2)
            results.append(stacked.reshape(-1, count).T.reshape(count, *aval.shape))
        return results

    def listing(self) -> str:
        """The program as text, for people to read."""
        results = (" ".join(map(_name, y.cells.flat)) for y in self._results)
        return "\n".join([*self._lines(self.root), f"return {', '.join(results)}"]) + "\n"

    def _lines(self, scope: Loop) -> Iterator[str]:
        def assign(node: Node, value: str) -> str:
            return f"{_name(node)}: {node.dtype}{f'[{node.length}]' * bool(node.length)} = {value}"

        def call(node: Node) -> str:
            detail = [str(node.detail)] * (node.op in ("input", "reduce"))
            return assign(node, f"{node.op}({', '.join([*map(_name, node.operands), *detail])})")

        for nodes, loops in self.stages[scope]:
            yield from (call(node) for node in nodes if node.known is None)
            for loop in loops:
                yield from (assign(x, _name(loop.starts[x])) for x in self.carries(loop))
                mask = "" if loop.active is None else f", if {_name(loop.active)}"
                if loop.goes_on is None:
                    yield f"for step{loop.depth} in range({loop.steps}){mask}:"
                else:
                    yield f"while {_name(loop.goes_on)}{mask}:"
                nexts = [f"{_name(x)} <- {_name(self.nexts[x])}" for x in self.carries(loop)]
                yield from (f"    {line}" for line in (*self._lines(loop), *nexts))
                yield from map(call, self._results_of[loop])


def count_steps(loop: Loop, most: int) -> int | None:
    """How many steps a while loop takes, if its test follows from constants and they are few."""
    assert loop.goes_on is not None
    nodes = sorted(_reach([loop.goes_on], _depends_on), key=lambda x: x.number)
    if any(x.op != "constant" and (x.scope is not loop or x.length) for x in nodes):
        return None
    state = {x: loop.starts[x] for x in nodes if x.op == "carry"}
    for steps in range(most + 1):
        if not state[loop.goes_on].known:
            return None if state[loop.goes_on].known is None else steps
        values = dict(state)
        for x in nodes:
            if x.op not in ("carry", "constant"):
                operands = [values.get(operand, operand) for operand in x.operands]
                graph = x.graph
                is_take = x.op == "take"
                values[x] = (
                    graph.take(*operands)
                    if is_take
                    else graph.apply(x.op, *operands, dtype=x.dtype)
                )
        state = {x: values.get(loop.nexts[x], loop.nexts[x]) for x in state}
    return None


def width(node: Node) -> int:
    """How many elements it computes at once. What is only kept in memory computes none."""
    if node.op == "reduce":
        return int(node.detail[1])
    return 0 if node.op in ("constant", "input", "stacked") else node.length or 1


def _name(node: Node) -> str:
    if node.op == "counter":
        return f"step{node.scope.depth}"
    return f"v{node.number}" if node.known is None else str(node.known)


def _depends_on(node: Node) -> list[Node]:
    """The nodes that decide its value, for an item that reaches it."""
    if node.op != "carry":
        return list(node.operands)
    loop = node.scope
    return [loop.starts[node], loop.nexts[node], *([] if loop.goes_on is None else [loop.goes_on])]


def _needs(node: Node) -> list[Node]:
    is_masked = node.op in ("final", "stacked") and node.detail.active is not None
    return [*_depends_on(node), *([node.detail.active] if is_masked else [])]


def _reach(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    reached = set(starts)
    pending = list(reached)
    while pending:
        fresh = set(neighbours(pending.pop())) - reached
        reached |= fresh
        pending += fresh
    return reached
