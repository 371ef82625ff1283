"""`KernelProgram`: dead code elimination, scheduling, and the analyses that back ends need."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxrig._compile.kernel.arrays import Unrolled
from jaxrig._compile.kernel.graph import Graph, Loop, Node

GUESSED_STEPS, _PESSIMISTIC_STEPS = 32, 1024  # guesses at the trip count of a while loop


class KernelProgram:
    """The nodes that a graph's results need, in an order in which they can run.

    Attributes:
        results: the arrays that the program returns.
        outputs: the results' cells, each with its number of elements along the long axes, or 0.
        nodes: all live nodes, in topological order.
        varying: the nodes that can differ from item to item. The others are uniform.
        stages: the schedule of the root and of each loop. Each stage has the nodes that are ready
            at that point, and then the loops that are.
    """

    def __init__(
        self,
        graph: Graph,
        num_item_leaves: int,
        input_types: list[Any],
        results: list[Unrolled],
        result_types: list[Any],
    ) -> None:
        self.root, self.counter = graph.root, graph.counter
        self.num_item_leaves, self.input_types = num_item_leaves, input_types
        self.results, self.result_types = results, result_types
        self.outputs = [(node, y.length) for y in results for node in y.cells.flat]
        needed = _reachable((node for node, _ in self.outputs), _dependencies_and_mask)
        self._users = collections.defaultdict(list)
        for node in needed:
            for operand in _dependencies(node):
                self._users[operand].append(node)
        self.varying = self.dependents(
            x for x in needed if x.op == "input" and x.detail < num_item_leaves
        )
        self.nodes = sorted(needed, key=lambda x: x.number)

        self._results_of: dict[Loop, list[Node]] = collections.defaultdict(list)
        self._carries: dict[Loop, list[Node]] = collections.defaultdict(list)
        self._within: dict[Loop, list[Node]] = {}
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

    def steps(self, scope: Loop) -> list[Node | Loop]:
        """Return the nodes and inner loops of the root or of a loop, in the order that they run."""
        return [step for stage in self.stages[scope] for part in stage for step in part]

    def input_sizes(self, count: int) -> list[int]:
        """Return the number of elements in each input, for a batch of `count` items."""
        leaves = self.num_item_leaves
        return [x.size * (count if k < leaves else 1) for k, x in enumerate(self.input_types)]

    def carries(self, loop: Loop) -> list[Node]:
        return self._carries[loop]

    def after(self, loop: Loop, op: str) -> list[Node]:
        """Return a loop's "final" nodes or its "stacked" nodes, as `op` says."""
        return [node for node in self._results_of[loop] if node.op == op]

    def dependents(self, nodes: Iterable[Node]) -> set[Node]:
        """Return these nodes and all that depend on them, directly or not."""
        return _reachable(nodes, self._users.__getitem__)

    def users(self, node: Node) -> list[Node]:
        return self._users[node]

    def within(self, loop: Loop) -> list[Node]:
        """Return the nodes of a loop, including those of its inner loops."""
        if loop not in self._within:
            nodes = [*self.carries(loop)]
            for step in self.steps(loop):
                if isinstance(step, Node):
                    nodes.append(step)
                else:
                    nodes += [*self.within(step), *self._results_of[step]]
            self._within[loop] = nodes
        return self._within[loop]

    @functools.cached_property
    def size(self) -> int:
        """The number of operations to compile."""
        return sum(node.op not in ("constant", "input", "final") for node in self.nodes)

    @functools.cached_property
    def float_bytes(self) -> int:
        """The size of the program's widest float type, or of a float64 if it has no floats."""
        return max((x.dtype.itemsize for x in self.nodes if x.dtype.kind == "f"), default=8)

    @functools.cached_property
    def state(self) -> list[Node]:
        """The carries of all loops."""
        return [node for node in self.nodes if node.op == "carry"]

    def work(self, nodes: Iterable[Node], guessed_steps: int = GUESSED_STEPS) -> float:
        """Count the elements that these nodes compute for an item, guessing while loops' steps."""
        return sum(repeats(node.scope, guessed_steps) * width(node) for node in nodes)

    @functools.cached_property
    def likely_work(self) -> float:
        """The work of one item, if each while loop takes `GUESSED_STEPS` steps."""
        return self.work(self.nodes)

    @functools.cached_property
    def work_of_long_loops(self) -> float:
        """The work of one item if its while loops are long, to size a batch that must end soon."""
        return self.work(self.nodes, _PESSIMISTIC_STEPS)

    def listing(self) -> str:
        """Return the program as text, for `Plan.source`."""
        results = (" ".join(map(_name, y.cells.flat)) for y in self.results)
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
                if loop.continues is None:
                    yield f"for step{loop.depth} in range({loop.steps}){mask}:"
                else:
                    yield f"while {_name(loop.continues)}{mask}:"
                updates = (line for x in self.carries(loop) for line in _update_lines(x))
                yield from (f"    {line}" for line in (*self._lines(loop), *updates))
                yield from map(call, self._results_of[loop])


def in_order(results: Iterable[Node]) -> list[Node]:
    """Return these nodes and all that they depend on, in topological order."""
    return sorted(_reachable(results, _dependencies), key=lambda x: x.number)


def repeats(scope: Loop, guessed_steps: int = GUESSED_STEPS) -> int:
    """Return how often a loop's body runs for an item, guessing while loops' steps."""
    count = 1
    while scope.parent:
        count, scope = count * (scope.steps or guessed_steps), scope.parent
    return count


def constant_trip_count(loop: Loop, most: int) -> int | None:
    """Return a while loop's number of steps, if constant folding finds it to be at most `most`."""
    assert loop.continues is not None
    nodes = in_order([loop.continues])
    if any(x.op != "constant" and (x.scope is not loop or x.length) for x in nodes):
        return None
    state = {x: loop.starts[x] for x in nodes if x.op == "carry"}
    for steps in range(most + 1):
        if not state[loop.continues].known:
            return None if state[loop.continues].known is None else steps
        values = dict(state)
        for x in nodes:
            if x.op not in ("carry", "constant"):
                operands = [values.get(operand, operand) for operand in x.operands]
                if x.op == "take":
                    values[x] = x.graph.take(*operands)
                else:
                    values[x] = x.graph.apply(x.op, *operands, dtype=x.dtype)
        state = {x: values.get(loop.updates[x], loop.updates[x]) for x in state}
    return None


def width(node: Node) -> int:
    """Return how many elements a node computes at once: 0 for one that only names memory."""
    if node.op == "reduce":
        return int(node.detail[1])
    return 0 if node.op in ("constant", "input", "stacked") else node.length or 1


def _update_lines(carry: Node) -> Iterator[str]:
    """Yield the lines of the listing that update a carry at the end of a step."""
    if carry.scope.updates[carry] is not carry:
        yield f"{_name(carry)} <- {_name(carry.scope.updates[carry])}"
    for corner, source, mask, sizes, strides in carry.scope.writes.get(carry, ()):
        window = f", sizes={sizes}, strides={strides}" * bool(sizes)
        condition = "" if mask.known else f", if {_name(mask)}"
        yield f"{_name(carry)}[{_name(corner)}{window}] <- {_name(source)}{condition}"


def _name(node: Node) -> str:
    if node.op == "counter":
        return f"step{node.scope.depth}"
    return f"v{node.number}" if node.known is None else str(node.known)


def _dependencies(node: Node) -> list[Node]:
    """Return the nodes that decide a node's value, for an item that reaches it."""
    if node.op != "carry":
        return list(node.operands)
    loop = node.scope
    written = (x for write in loop.writes.get(node, ()) for x in write[:3])
    tests = [] if loop.continues is None else [loop.continues]
    return [loop.starts[node], loop.updates[node], *written, *tests]


def _dependencies_and_mask(node: Node) -> list[Node]:
    """Return the nodes that a live node keeps alive, which include the mask of its loop."""
    is_masked = node.op in ("final", "stacked") and node.detail.active is not None
    return [*_dependencies(node), *([node.detail.active] if is_masked else [])]


def _reachable(starts: Iterable[Node], neighbours: Callable[[Node], list[Node]]) -> set[Node]:
    reached = set(starts)
    pending = list(reached)
    while pending:
        fresh = set(neighbours(pending.pop())) - reached
        reached |= fresh
        pending += fresh
    return reached
