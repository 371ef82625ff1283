"""Rules for branches and loops. Both sides of a branch are computed, and its loops are masked."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._compile.kernel import formulas
from jaxrig._compile.kernel.arrays import (
    LONGEST_UNROLLED,
    LONGEST_VECTOR,
    Unrolled,
    cellwise,
    each,
    short,
    tabulate,
)
from jaxrig._compile.kernel.graph import Loop, Node, Unsupported
from jaxrig._compile.kernel.program import count_steps
from jaxrig._compile.kernel.reductions import Reducer
from jaxrig._jaxpr.traversal import equations, split_loop_operands, split_scan_operands

# A short loop is unrolled up to this many equations in all its steps. Far more are allowed if it
# indexes, as a Runge-Kutta step does its stages, since each index then becomes a constant.
_MOST_UNROLLED_EQUATIONS = 200
_MOST_UNROLLED_IF_INDEXING = 4000
_INDEXING = frozenset(("dynamic_slice", "dynamic_update_slice", "gather", "scatter"))


class ControlFlow:
    """Knows which loop is being built, and which items are active. `run` unrolls a jaxpr."""

    def __init__(
        self, reducer: Reducer, run: Callable[[Any, Sequence[Unrolled]], list[Unrolled]]
    ) -> None:
        self._graph, self._reducer, self._run = reducer.graph, reducer, run
        self._scope, self._active = self._graph.root, self._graph.constant(True)

    def cond(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        index, branches = operands[0].scalar, eqn.params["branches"]
        if index.known is not None:
            return self._run(branches[index.known], operands[1:])
        outcomes = []
        for k, branch in enumerate(branches):
            with self._within(self._scope, index.equals(k)):
                outcomes.append(self._run(branch, operands[1:]))
        choose = functools.partial(formulas.FORMULAS["select_n"], index)
        return [each(choose, cases[0].shape, *cases) for cases in zip(*outcomes, strict=True)]

    def while_loop(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        test_consts, body_consts, start = split_loop_operands(eqn, operands)

        def test(state: list[Unrolled]) -> Node:
            (answer,) = self._run(eqn.params["cond_jaxpr"], [*test_consts, *state])
            if answer.shape:  # a `vmap` inside the function made it
                answers = self._reducer.along("or", answer, tuple(range(len(answer.shape))), bool)
                return answers.item()  # type: ignore[no-any-return]
            return answer.scalar

        loop = self._new_loop(None)
        goes_on = loop.goes_on = self._graph.carry(loop, test(start))
        state = self._enter(loop, start)
        # All that it reads is ready before it begins. So sums inside it can share a loop, whether
        # or not they read the result of an earlier one.
        ready = max(
            (x.stage for x in _words_of([x for x in operands if x.table is None])), default=0
        )
        for carry in _words_of(state):
            carry.stage = ready
        with self._within(loop, goes_on):
            nexts = self._step_of_while(eqn, test_consts, body_consts, state)
            loop.nexts[goes_on] = test(nexts)
        finals = self._leave(loop, state, nexts)
        steps = count_steps(loop, LONGEST_UNROLLED)
        if steps is None or not _repays_unrolling(eqn.params["body_jaxpr"], steps):
            return finals
        for _ in range(steps):
            start = self._step_of_while(eqn, test_consts, body_consts, start)
        return start

    def scan(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        graph, body, steps = self._graph, eqn.params["jaxpr"], eqn.params["length"]
        consts, start, xs = split_scan_operands(eqn, operands)
        stacked_types: list[Any] = [var.aval for var in eqn.outvars[len(start) :]]
        for y in stacked_types:
            short(y.shape)

        def step(state: list[Unrolled], i: Node) -> tuple[list[Unrolled], list[Unrolled]]:
            results = self._run(body, [*consts, *state, *(_row(x, i) for x in xs)])
            return results[: len(state)], results[len(state) :]

        has_long_rows = any(max(y.shape[1:], default=0) > LONGEST_UNROLLED for y in stacked_types)
        if steps <= LONGEST_UNROLLED and (has_long_rows or _repays_unrolling(body, steps)):
            stacked = [np.empty(short(y.shape), object) for y in stacked_types]
            for i in range(steps)[:: -1 if eqn.params["reverse"] else 1]:
                start, rows = step(start, graph.constant(i, np.int32))
                for cells, row in zip(stacked, rows, strict=True):
                    cells[i, ...] = row.cells
            return [*start, *map(Unrolled, (y.shape for y in stacked_types), stacked)]

        if steps > LONGEST_VECTOR:
            raise Unsupported(f"{steps:,} steps")
        loop = self._new_loop(steps)
        position = steps - 1 - graph.counter(loop) if eqn.params["reverse"] else graph.counter(loop)
        state = self._enter(loop, start)
        with self._within(loop):
            nexts, rows = step(state, position)
        finals = self._leave(loop, state, nexts, (node for row in rows for node in row.cells.flat))

        def stack(row: Unrolled) -> Unrolled:
            cells = _by_word(lambda node: graph.after(loop, "stacked", node, position), row).cells
            shape = (steps, *row.shape)
            if steps > LONGEST_UNROLLED:
                return Unrolled(shape, cells[None])
            take = cellwise(graph.take, 2)
            return Unrolled(shape, [take(cells, graph.constant(i, np.int32)) for i in range(steps)])

        return [*finals, *map(stack, rows)]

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
            trailing = tuple(range(len(running.shape), len(new.shape)))
            mask = Unrolled(new.shape, np.expand_dims(running.cells, trailing))
            return each(Node.select, new.shape, mask, new, old)

        return list(map(advance, nexts, state))

    @contextlib.contextmanager
    def _within(self, scope: Loop, is_reached: Node | None = None) -> Iterator[None]:
        before = self._scope, self._active
        self._scope = scope
        self._active = self._active if is_reached is None else self._active & is_reached
        yield
        self._scope, self._active = before

    def _new_loop(self, steps: int | None) -> Loop:
        return Loop(self._scope, steps, None if self._active.known else self._active)

    def _enter(self, loop: Loop, start: list[Unrolled]) -> list[Unrolled]:
        carry = functools.partial(self._graph.carry, loop)
        return [_by_word(functools.partial(carry, length=x.length), x) for x in start]

    def _leave(
        self, loop: Loop, state: list[Unrolled], nexts: list[Unrolled], more: Iterable[Node] = ()
    ) -> list[Unrolled]:
        """`more` is whatever else the loop computes. Returns the final state."""
        loop.nexts.update(zip(_words_of(state), _words_of(nexts), strict=True))
        read = [*loop.starts.values(), *loop.nexts.values(), *more, self._active]
        loop.stage = max(node.stage for node in read)
        return [_by_word(lambda carry: self._graph.after(loop, "final", carry), x) for x in state]


def _row(x: Unrolled, i: Node) -> Unrolled:
    return tabulate(i.graph, lambda index: x.at([i, *index]), x.shape[1:])


def _repays_unrolling(body: Any, steps: int) -> bool:
    names = [eqn.primitive.name for eqn in equations(body.jaxpr)]
    most = _MOST_UNROLLED_EQUATIONS if _INDEXING.isdisjoint(names) else _MOST_UNROLLED_IF_INDEXING
    is_flat = "while" not in names and "scan" not in names
    return steps < 2 or (steps <= LONGEST_UNROLLED and is_flat and steps * len(names) <= most)


def _words_of(arrays: list[Unrolled]) -> Iterator[Node]:
    for node in (node for x in arrays for node in x.cells.flat):
        yield from node.operands if node.op == "key" else (node,)


def _by_word(fn: Callable[[Node], Node], x: Unrolled) -> Unrolled:
    def on_cell(node: Node) -> Node:
        return node.graph.apply("key", *map(fn, node.operands)) if node.op == "key" else fn(node)

    return each(on_cell, x.shape, x)
