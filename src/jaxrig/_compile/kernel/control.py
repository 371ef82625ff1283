"""Rules for branches and loops. Both sides of a branch are computed, unless no item takes one."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._compile.kernel import formulas, keys
from jaxrig._compile.kernel.arrays import (
    Unrolled,
    broadcast,
    by_word,
    each,
    long_axes,
    longest_unrolled,
    short,
    tabulate,
)
from jaxrig._compile.kernel.graph import Loop, Node
from jaxrig._compile.kernel.loops import Loops, words_of
from jaxrig._compile.kernel.program import count_steps
from jaxrig._jaxpr import cost
from jaxrig._jaxpr.traversal import equations, split_loop_operands, split_scan_operands

# A short loop is unrolled up to this many equations in all its steps. Far more are allowed if it
# indexes, as a Runge-Kutta step does its stages, since each index then becomes a constant.
_MOST_UNROLLED_EQUATIONS = 200
_MOST_UNROLLED_IF_INDEXING = 4000
_INDEXING = frozenset(("dynamic_slice", "dynamic_update_slice", "gather", "scatter"))
_LEAST_SKIPPED_WORK = 60  # for less, asking whether any item takes a branch does not pay


class ControlFlow:
    """`run` unrolls a jaxpr."""

    def __init__(
        self, loops: Loops, run: Callable[[Any, Sequence[Unrolled]], list[Unrolled]]
    ) -> None:
        self._graph, self._nests, self._loops, self._run = loops.graph, loops.nests, loops, run

    def cond(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        index, branches = operands[0].scalar, eqn.params["branches"]
        if index.known is not None:
            return self._run(branches[index.known], operands[1:])
        if len(branches) == 2 and not branches[0].eqns and self._is_costly(branches[1]):
            return self._change_if(index, branches, operands[1:])
        outcomes = []
        for k, branch in enumerate(branches):
            with self._loops.within(None, index.equals(k)):
                run = self._run_if_taken if self._repays_skipping(branch) else self._run
                outcomes.append(run(branch, operands[1:]))
        choose = functools.partial(formulas.FORMULAS["select_n"], index)
        return [each(choose, cases[0].shape, *cases) for cases in zip(*outcomes, strict=True)]

    def while_loop(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        test_consts, body_consts, start = split_loop_operands(eqn, operands)
        test_consts, body_consts = (
            self._for_all_steps(test_consts),
            self._for_all_steps(body_consts),
        )

        def test(state: list[Unrolled]) -> Node:
            (answer,) = self._run(eqn.params["cond_jaxpr"], [*test_consts, *state])
            if answer.shape:  # a `vmap` inside the function made it
                answers = self._nests.along("or", answer, range(len(answer.shape)), bool)
                return answers.item()  # type: ignore[no-any-return]
            return answer.scalar

        loop = self._loops.new(None)
        goes_on = loop.goes_on = self._graph.carry(loop, test(start))
        # All that it reads is ready before it begins. So sums inside it can share a loop, whether
        # or not they read the result of an earlier one.
        read = words_of(x for x in (*test_consts, *body_consts, *start) if x.table is None)
        state = self._loops.enter(loop, start, max((x.stage for x in read), default=0))
        with self._loops.within(loop, goes_on):
            nexts = self._step_of_while(eqn, test_consts, body_consts, state)
            loop.nexts[goes_on] = test(nexts)
        finals = self._loops.leave(loop, state, nexts)
        steps = count_steps(loop, longest_unrolled.get())
        if steps is None or not self._repays_unrolling(eqn.params["body_jaxpr"], steps):
            return finals
        for _ in range(steps):
            start = self._step_of_while(eqn, test_consts, body_consts, start)
        return start

    def scan(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        graph, body, steps = self._graph, eqn.params["jaxpr"], eqn.params["length"]
        consts, start, xs = split_scan_operands(eqn, operands)
        consts = self._for_all_steps(consts)
        results: list[Any] = [var.aval for var in eqn.outvars[len(start) :]]
        stacked = [np.empty(short(y.shape), object) for y in results]

        def step(state: list[Unrolled], i: Node) -> tuple[list[Unrolled], list[Unrolled]]:
            found = self._run(body, [*consts, *state, *(_row(x, i) for x in xs)])
            return found[: len(state)], found[len(state) :]

        must_unroll = not self._nests.has_buffers and any(long_axes(y.shape[1:]) for y in results)
        if must_unroll or self._repays_unrolling(body, steps):
            for i in range(steps)[:: -1 if eqn.params["reverse"] else 1]:
                start, rows = step(start, graph.index(i))
                for cells, row in zip(stacked, rows, strict=True):
                    cells[i, ...] = row.cells
            return [*start, *map(Unrolled, (y.shape for y in results), stacked)]

        loop, xs = self._loops.new(steps), list(map(self._nests.for_serial_reader, xs))
        position = steps - 1 - graph.counter(loop) if eqn.params["reverse"] else graph.counter(loop)
        state = self._loops.enter(loop, start)
        with self._loops.within(loop):
            nexts, rows = step(state, position)
        rows = [
            by_word(functools.partial(self._nests.as_buffer, extents=y.extents), y)
            if y.length
            else y
            for y in rows
        ]
        finals = self._loops.leave(loop, state, nexts, words_of(rows))

        def stack(row: Unrolled) -> Unrolled:
            buffers = by_word(lambda node: graph.after(loop, "stacked", node, position), row)

            def at_step(i: Any, buffer: Node) -> Node:
                if steps > longest_unrolled.get():
                    return self._nests.as_cell(buffer, (steps, *row.extents))
                iotas = [graph.iota(size, k) for k, size in enumerate(row.extents)]
                whole = self._nests.as_cell(buffer, (steps, *row.extents))
                return graph.take(whole, graph.index(i), *iotas)

            places = range(short((steps,))[0])
            cells = [by_word(functools.partial(at_step, i), buffers).cells for i in places]
            return Unrolled((steps, *row.shape), np.stack(cells))

        return [*finals, *map(stack, rows)]

    def _for_all_steps(self, consts: list[Unrolled]) -> list[Unrolled]:
        return list(map(self._nests.for_many_readers, consts))

    def _change_if(self, index: Node, branches: Any, operands: list[Unrolled]) -> list[Unrolled]:
        """The second of two branches, where the first only passes on its operands."""
        otherwise = self._run(branches[0], operands)
        choose = functools.partial(formulas.FORMULAS["select_n"], index)
        with self._loops.within(None, index.equals(1)):
            with self._skippable(operands) as (loop, inside):
                state = self._loops.enter(loop, otherwise)
                pairs = zip(self._run(branches[1], inside), state, strict=True)
                results = [each(choose, old.shape, old, new) for new, old in pairs]
            return self._loops.leave(loop, state, results)

    def _run_if_taken(self, branch: Any, operands: list[Unrolled]) -> list[Unrolled]:
        with self._skippable(operands) as (loop, inside):
            state = self._loops.enter(loop, [keys.zeros(self._graph, y) for y in branch.out_avals])
            results = self._run(branch, inside)
        return self._loops.leave(loop, state, results)

    @contextlib.contextmanager
    def _skippable(self, operands: list[Unrolled]) -> Iterator[tuple[Loop, list[Unrolled]]]:
        """A loop of one step, since one that no item reaches is skipped, and the operands in it."""
        loop = self._loops.new(1)
        graph, zero = self._graph, self._graph.counter(loop)

        def pinned(x: Unrolled, cell: Node) -> Node:
            """What reads a loop's counter or its carries stays inside it."""
            if cell.length:
                iotas = (graph.iota(size, k) + zero for k, size in enumerate(x.extents))
                return graph.take(cell, *iotas)
            if cell.op == "constant":
                return cell
            carry = graph.carry(loop, cell)
            carry.stage = cell.stage
            return carry

        def enter(x: Unrolled) -> Unrolled:
            if x.table is None or x.table.op == "constant":
                return by_word(functools.partial(pinned, x), x) if x.table is None else x
            return Unrolled(x.shape, table=graph.take(x.table, graph.iota(x.table.length) + zero))

        inside = list(map(enter, operands))
        with self._loops.within(loop):
            yield loop, inside

    def _repays_skipping(self, branch: Any) -> bool:
        """Copying a long result out of the branch could cost more than computing it."""
        return self._is_costly(branch) and not any(long_axes(y.shape) for y in branch.out_avals)

    def _is_costly(self, branch: Any) -> bool:
        return self._nests.has_buffers and cost.estimate(branch.jaxpr).work > _LEAST_SKIPPED_WORK

    def _repays_unrolling(self, body: Any, steps: int) -> bool:
        if not 2 <= steps <= longest_unrolled.get():
            return steps < 2
        if self._nests.has_buffers and any(long_axes(y.shape) for y in body.out_avals):
            return False
        names = [eqn.primitive.name for eqn in equations(body.jaxpr)]
        is_indexing = not _INDEXING.isdisjoint(names)
        most = _MOST_UNROLLED_IF_INDEXING if is_indexing else _MOST_UNROLLED_EQUATIONS
        return "while" not in names and "scan" not in names and steps * len(names) <= most

    def _step_of_while(
        self,
        eqn: JaxprEqn,
        test_consts: list[Unrolled],
        body_consts: list[Unrolled],
        state: list[Unrolled],
    ) -> list[Unrolled]:
        """A test with several answers keeps each part of the state that has finished."""
        nexts = self._run(eqn.params["body_jaxpr"], [*body_consts, *state])
        if not eqn.params["cond_jaxpr"].out_avals[0].shape:
            return nexts
        (running,) = self._run(eqn.params["cond_jaxpr"], [*test_consts, *state])

        def advance(new: Unrolled, old: Unrolled) -> Unrolled:
            mask = broadcast(running, new.shape, range(len(running.shape)))
            return each(Node.select, new.shape, mask, new, old)

        return list(map(advance, nexts, state))


def _row(x: Unrolled, i: Node) -> Unrolled:
    return tabulate(i.graph, lambda index: x.at([i, *index]), x.shape[1:])
