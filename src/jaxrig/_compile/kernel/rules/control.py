"""Rules for `cond`, `while` and `scan`.

A `cond` is if-converted: all branches are computed, and a select picks the result. If the back end
has buffers, a costly branch goes in a masked loop of one step, which is skipped when no item takes
it. A loop with a few steps and a small body is fully unrolled.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._compile.kernel.arrays import (
    Unrolled,
    broadcast,
    cell_shape,
    long_axes,
    longest_unrolled,
    map_cells,
    map_words,
    result_types,
    tabulate,
)
from jaxrig._compile.kernel.graph import Loop, Node
from jaxrig._compile.kernel.loops import LoopBuilder, flat_words
from jaxrig._compile.kernel.program import constant_trip_count
from jaxrig._compile.kernel.rules import elementwise, keys
from jaxrig._jaxpr import cost
from jaxrig._jaxpr.traversal import equations, split_loop_operands, split_scan_operands

# A short loop is unrolled if all its steps together have at most this many equations. Far more are
# allowed if it indexes arrays, as Runge-Kutta stages do, since each index then becomes a constant.
_MAX_UNROLLED_EQUATIONS = 200
_MAX_UNROLLED_IF_INDEXING = 4000
_INDEXING = frozenset(("dynamic_slice", "dynamic_update_slice", "gather", "scatter"))
_MIN_SKIPPED_WORK = 60  # for less, asking whether any item takes a branch does not pay


class ControlFlow:
    """The rules for control flow. They call `run` to translate a branch or a loop's body."""

    def __init__(
        self, loops: LoopBuilder, run: Callable[[Any, Sequence[Unrolled]], list[Unrolled]]
    ) -> None:
        self._graph, self._nests, self._loops, self._run = loops.graph, loops.nests, loops, run

    def cond(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        index, branches = operands[0].scalar, eqn.params["branches"]
        if index.known is not None:
            return self._run(branches[index.known], operands[1:])
        if len(branches) == 2 and not branches[0].eqns and self._is_costly(branches[1]):
            return self._cond_in_place(index, branches, operands[1:])
        outcomes = []
        for k, branch in enumerate(branches):
            with self._loops.within(None, index.equals(k)):
                run = self._run_skippable if self._is_worth_skipping(branch) else self._run
                outcomes.append(run(branch, operands[1:]))
        choose = functools.partial(elementwise.RULES["select_n"], index)
        return [map_cells(choose, cases[0].shape, *cases) for cases in zip(*outcomes, strict=True)]

    def while_loop(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        """Translate a `while`. If its trip count proves small, drop the loop and unroll it."""
        test_consts, body_consts, start = split_loop_operands(eqn, operands)
        test_consts, body_consts = map(self._store_invariants, (test_consts, body_consts))

        def test(state: list[Unrolled]) -> Node:
            (answer,) = self._run(eqn.params["cond_jaxpr"], [*test_consts, *state])
            if answer.shape:  # a `vmap` inside the function has batched the test
                answers = self._nests.reduce_axes("or", answer, range(len(answer.shape)), bool)
                return answers.item()  # type: ignore[no-any-return]
            return answer.scalar

        loop = self._loops.new(None)
        continues = loop.continues = self._graph.carry(loop, test(start))
        # The carries take the latest stage of anything that the loop reads. So the reductions in
        # its body can be fused, whether or not they read the result of an earlier loop.
        read = flat_words(x for x in (*test_consts, *body_consts, *start) if x.table is None)
        state = self._loops.enter(loop, start, max((x.stage for x in read), default=0))
        with self._loops.within(loop, continues):
            updates = self._while_step(eqn, test_consts, body_consts, state)
            loop.updates[continues] = test(updates)
        finals = self._loops.leave(loop, state, updates)
        steps = constant_trip_count(loop, longest_unrolled.get())
        if steps is None or not self._is_worth_unrolling(eqn.params["body_jaxpr"], steps):
            return finals
        for _ in range(steps):
            start = self._while_step(eqn, test_consts, body_consts, start)
        return start

    def scan(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        """Translate a `scan`, unrolled or as a counted loop that stacks its outputs in buffers."""
        graph, body, steps = self._graph, eqn.params["jaxpr"], eqn.params["length"]
        consts, start, xs = split_scan_operands(eqn, operands)
        consts = self._store_invariants(consts)
        results = result_types(eqn)[len(start) :]
        stacked = [np.empty(cell_shape(y.shape), object) for y in results]

        def step(state: list[Unrolled], i: Node) -> tuple[list[Unrolled], list[Unrolled]]:
            found = self._run(body, [*consts, *state, *(_row(x, i) for x in xs)])
            return found[: len(state)], found[len(state) :]

        must_unroll = not self._nests.has_buffers and any(long_axes(y.shape[1:]) for y in results)
        if must_unroll or self._is_worth_unrolling(body, steps):
            for i in range(steps)[:: -1 if eqn.params["reverse"] else 1]:
                start, rows = step(start, graph.index(i))
                for cells, row in zip(stacked, rows, strict=True):
                    cells[i, ...] = row.cells
            return [*start, *map(Unrolled, (y.shape for y in results), stacked)]

        loop, xs = self._loops.new(steps), list(map(self._nests.store_for_serial_loop, xs))
        position = steps - 1 - graph.counter(loop) if eqn.params["reverse"] else graph.counter(loop)
        state = self._loops.enter(loop, start)
        with self._loops.within(loop):
            updates, rows = step(state, position)
        for k, y in enumerate(rows):
            if y.length:
                rows[k] = map_words(functools.partial(self._nests.as_buffer, extents=y.extents), y)
        finals = self._loops.leave(loop, state, updates, flat_words(rows))

        def stack(row: Unrolled) -> Unrolled:
            """Collect one output of the body from all steps, along a new first axis."""
            buffers = map_words(
                lambda node: graph.loop_result(loop, "stacked", node, position), row
            )

            def at_step(i: Any, buffer: Node) -> Node:
                if steps > longest_unrolled.get():
                    return self._nests.as_cell(buffer, (steps, *row.extents))
                iotas = [graph.iota(size, k) for k, size in enumerate(row.extents)]
                whole = self._nests.as_cell(buffer, (steps, *row.extents))
                return graph.take(whole, graph.index(i), *iotas)

            places = range(cell_shape((steps,))[0])
            cells = [map_words(functools.partial(at_step, i), buffers).cells for i in places]
            return Unrolled((steps, *row.shape), np.stack(cells))

        return [*finals, *map(stack, rows)]

    def _store_invariants(self, consts: list[Unrolled]) -> list[Unrolled]:
        """Store a loop's costly constant operands, which every step would otherwise recompute."""
        return list(map(self._nests.store_if_costly, consts))

    def _cond_in_place(
        self, index: Node, branches: Any, operands: list[Unrolled]
    ) -> list[Unrolled]:
        """Translate a `cond` whose first branch is empty, so the second can update in place."""
        otherwise = self._run(branches[0], operands)
        choose = functools.partial(elementwise.RULES["select_n"], index)
        with self._loops.within(None, index.equals(1)):
            with self._skippable_loop(operands) as (loop, inside):
                state = self._loops.enter(loop, otherwise)
                pairs = zip(self._run(branches[1], inside), state, strict=True)
                results = [map_cells(choose, old.shape, old, new) for new, old in pairs]
            return self._loops.leave(loop, state, results)

    def _run_skippable(self, branch: Any, operands: list[Unrolled]) -> list[Unrolled]:
        """Translate a branch that is skipped, and gives zeros, if no item takes it."""
        with self._skippable_loop(operands) as (loop, inside):
            state = self._loops.enter(loop, [keys.zeros(self._graph, y) for y in branch.out_avals])
            results = self._run(branch, inside)
        return self._loops.leave(loop, state, results)

    @contextlib.contextmanager
    def _skippable_loop(self, operands: list[Unrolled]) -> Iterator[tuple[Loop, list[Unrolled]]]:
        """Enter a loop of one step, and yield it with the operands pinned inside it.

        A back end skips a loop that no item reaches. The operands are made to depend on the loop's
        counter or carries, or loop-invariant code motion would hoist the branch out of it.
        """
        loop = self._loops.new(1)
        graph, zero = self._graph, self._graph.counter(loop)

        def pin_cell(x: Unrolled, cell: Node) -> Node:
            if cell.length:
                iotas = (graph.iota(size, k) + zero for k, size in enumerate(x.extents))
                return graph.take(cell, *iotas)
            if cell.op == "constant":
                return cell
            carry = graph.carry(loop, cell)
            carry.stage = cell.stage
            return carry

        def pin(x: Unrolled) -> Unrolled:
            if x.table is None:
                return map_words(functools.partial(pin_cell, x), x)
            if x.table.op == "constant":
                return x
            return Unrolled(x.shape, table=graph.take(x.table, graph.iota(x.table.length) + zero))

        inside = list(map(pin, operands))
        with self._loops.within(loop):
            yield loop, inside

    def _is_worth_skipping(self, branch: Any) -> bool:
        """Return whether a branch is costly and has no long result, whose copy could cost more."""
        return self._is_costly(branch) and not any(long_axes(y.shape) for y in branch.out_avals)

    def _is_costly(self, branch: Any) -> bool:
        return self._nests.has_buffers and cost.estimate(branch.jaxpr).work > _MIN_SKIPPED_WORK

    def _is_worth_unrolling(self, body: Any, steps: int) -> bool:
        if not 2 <= steps <= longest_unrolled.get():
            return steps < 2
        if self._nests.has_buffers and any(long_axes(y.shape) for y in body.out_avals):
            return False
        names = [eqn.primitive.name for eqn in equations(body.jaxpr)]
        is_indexing = not _INDEXING.isdisjoint(names)
        most = _MAX_UNROLLED_IF_INDEXING if is_indexing else _MAX_UNROLLED_EQUATIONS
        return "while" not in names and "scan" not in names and steps * len(names) <= most

    def _while_step(
        self,
        eqn: JaxprEqn,
        test_consts: list[Unrolled],
        body_consts: list[Unrolled],
        state: list[Unrolled],
    ) -> list[Unrolled]:
        """Translate one step of a `while`. Under a batched test, finished rows keep their state."""
        updates = self._run(eqn.params["body_jaxpr"], [*body_consts, *state])
        if not eqn.params["cond_jaxpr"].out_avals[0].shape:
            return updates
        (running,) = self._run(eqn.params["cond_jaxpr"], [*test_consts, *state])

        def advance(new: Unrolled, old: Unrolled) -> Unrolled:
            mask = broadcast(running, new.shape, range(len(running.shape)))
            return map_cells(Node.select, new.shape, mask, new, old)

        return list(map(advance, updates, state))


def _row(x: Unrolled, i: Node) -> Unrolled:
    return tabulate(i.graph, lambda index: x.at([i, *index]), x.shape[1:])
