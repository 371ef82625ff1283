"""A flat program as a JAX function of a batch, in which each variable is a vector over the items.

A variable has the shape (its length or 1, items), so that XLA's CPU compiler gives an item to each
SIMD lane. What is the same for all items has no axis for them.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._compile import cpu_rewrites
from jaxrig._compile.kernel.graph import Loop, Node, as_line
from jaxrig._compile.kernel.program import KernelProgram
from jaxrig._compile.lanes import fusions
from jaxrig._jaxpr.traversal import Array

_SAME_IN_LAX = """abs acos acosh add asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clz
    cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor fma ge gt le lgamma log log1p log2
    lt max min mul ne neg nextafter polygamma population_count pow rem rsqrt select shift_left
    shift_right_arithmetic shift_right_logical sin sinh sqrt sub tan tanh zeta"""

OPERATIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in _SAME_IN_LAX.split() if hasattr(lax, name)},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "not", "or", "xor")},
    "rint": functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
}
_REDUCTIONS = {"add": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}
_index = functools.partial(lax.dynamic_index_in_dim, allow_negative_indices=False)
_update = functools.partial(lax.dynamic_update_index_in_dim, allow_negative_indices=False)

# A step of all the lanes takes as long as a few steps of one item. So the last items that are left
# in a while loop are finished singly, once they have shown themselves to be long.
_LANES_PER_STRAGGLER = 8
_STEPS_OF_A_STRAGGLER = 32
_MOST_COMPILED_TWICE = 120  # operations


def evaluate(
    flat: KernelProgram, inputs: Sequence[Array], *, has_stand_ins: bool, ties: bool
) -> list[Array]:
    """The program's `outputs`, each of the shape (its length or 1, items).

    Args:
        flat: the program.
        inputs: the leaves of a batch, and then the constants. None of them is a key.
        has_stand_ins: whether to use those of `cpu_rewrites`.
        ties: whether to `tie` results together, which needs XLA's simplifier to be turned off.
    """
    evaluator = _Evaluator(flat, inputs, has_stand_ins, ties)
    evaluator.run(flat.root)
    return [evaluator.read(node, length, True) for node, length in flat.outputs]


class _Evaluator:
    def __init__(
        self, flat: KernelProgram, inputs: Sequence[Array], has_stand_ins: bool, ties: bool
    ) -> None:
        self._flat, self._inputs, self._lanes = flat, inputs, len(inputs[0])
        self._has_stand_ins, self._ties = has_stand_ins, ties
        self._values: dict[Node, Array] = {}
        self._partition = fusions.Partition(flat)

    def run(self, scope: Loop, *, is_last_step: bool = True) -> None:
        for nodes, loops in self._flat.stages[scope]:
            for part, results in self._partition.of(nodes):
                for node in part:
                    self._values[node] = self._compute(node)
                if self._ties and is_last_step:
                    tied = fusions.tie([self._values[x] for x in results])
                    self._values.update(zip(results, tied, strict=True))
            for loop in loops:
                self._loop(loop)

    def read(self, node: Node, length: int, varies: bool) -> Array:
        """Its value, broadcast to this length and perhaps over the items."""
        value, shape = self._values[node], self._shape(length, varies)
        if np.shape(value) == shape:
            return value
        return lax.broadcast_in_dim(value, shape, range(np.ndim(value)))

    def _shape(self, length: int, varies: bool) -> tuple[int, ...]:
        return (length or 1, self._lanes) if varies else (length,) * bool(length)

    def _read_as(self, node: Node, like: Node) -> Array:
        return self.read(node, like.length, like in self._flat.varying)

    def _compute(self, node: Node) -> Array:
        op, varies = node.op, node in self._flat.varying
        if op == "constant":
            if line := as_line(node):
                return (lax.iota(np.int32, node.length) * line[1] + line[0]).astype(node.dtype)
            return node.detail
        if op == "input":
            x = self._inputs[node.detail]
            return jnp.reshape(x, (self._lanes, -1)).T if varies else jnp.ravel(x)
        if op == "take":
            return self._take(*node.operands)
        if op == "reduce":
            name, length = node.detail
            total = _REDUCTIONS[name](self.read(node.operands[0], length, varies), (0,))
            return total[None] if varies else total
        # Most of `lax` broadcasts a single number itself, which spares an equation.
        operands = [
            self._read_as(x, node)
            if op == "select" or np.ndim(self._values[x])
            else self._values[x]
            for x in node.operands
        ]
        if op == "convert":
            return lax.convert_element_type(operands[0], node.dtype)
        if op == "bitcast":
            return lax.bitcast_convert_type(operands[0], node.dtype)
        if op == "div" and node.dtype.kind == "f" and varies and not np.ndim(operands[1]):
            return operands[0] * (1 / operands[1])  # as XLA's simplifier would
        if op == "rsqrt" and self._ties:  # XLA's own keeps the whole loop from being vectorised
            return 1 / lax.sqrt(operands[0])
        stand_in = cpu_rewrites.stand_in(op, node.dtype) if self._has_stand_ins else None
        return (stand_in or OPERATIONS[op])(*operands)

    def _take(self, vector: Node, index: Node) -> Array:
        table, at = self._values[vector], self._values[index]
        varies = vector in self._flat.varying
        if index.known is not None:
            return lax.index_in_dim(table, int(index.known), keepdims=varies)
        if (line := as_line(index)) and line[1] > 0:
            return lax.slice_in_dim(table, line[0], int(index.detail[-1]) + 1, line[1])
        if not np.ndim(at):
            return _index(table, at, 0, varies)
        if varies and index in self._flat.varying:
            at = at, lax.broadcasted_iota(np.int32, at.shape, 1)
        return jnp.asarray(table).at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def _loop(self, loop: Loop) -> None:
        flat = self._flat
        carries = flat.carries(loop)
        state, buffers = self._repeat(loop, [self._read_as(loop.starts[x], x) for x in carries])
        if self._leaves_stragglers(loop):
            finish = functools.partial(self._finish_straggler, loop)
            state = lax.while_loop(lambda state: self._running(loop, state).any(), finish, state)
        finals = dict(zip(carries, state, strict=True))
        self._values.update({y: finals[y.operands[0]] for y in flat.after(loop, "final")})
        self._values.update(zip(flat.after(loop, "stacked"), buffers, strict=True))

    def _repeat(self, loop: Loop, start: list[Array]) -> tuple[list[Array], list[Array]]:
        """Returns the last state, and what was stacked."""
        flat, values = self._flat, self._values
        carries, stacked = flat.carries(loop), flat.after(loop, "stacked")
        at_once = fusions.steps_at_once(flat, loop) if self._ties else 1
        left_over = (loop.steps or 0) % at_once
        nexts = flat.nexts if self._lanes > 1 or at_once > 1 else loop.nexts

        def store(buffer: Array, y: Node) -> Array:
            value, position = y.operands
            row = self.read(value, 0, y in flat.varying)
            return _update(buffer, row, values[position], 0)

        def step(loop_state: Any) -> Any:
            count, state, buffers = loop_state
            states = [state]
            for i in range(at_once):
                values.update(zip(carries, states[i], strict=True))
                is_spare = 0 < left_over <= i
                values[flat.counter(loop)] = jnp.minimum(count, steps - 1) if is_spare else count
                self.run(loop, is_last_step=i == at_once - 1 and not left_over)
                states.append([self._read_as(nexts[x], x) for x in carries])
                count += 1
            if not left_over:
                return count, states[-1], list(map(store, buffers, stacked))
            state = [
                jnp.where(count > steps, *pair)
                for pair in zip(states[left_over], states[-1], strict=True)
            ]
            rows = [i for i, x in enumerate(carries) if x in flat.varying and not x.length]
            tied = dict(zip(rows, fusions.tie([state[i] for i in rows]), strict=True))
            return count, [tied.get(i, x) for i, x in enumerate(state)], buffers

        def goes_on(loop_state: Any) -> Array:
            count, state, _ = loop_state
            if loop.goes_on is None:
                return count < steps
            running = self._running(loop, state)
            if not self._leaves_stragglers(loop):
                return running.any()
            few = jnp.where(count < _STEPS_OF_A_STRAGGLER, 0, self._lanes // _LANES_PER_STRAGGLER)
            return running.sum(dtype=np.int32) > few

        steps: Any = loop.steps
        if steps and loop.active is not None:
            steps = jnp.any(values[loop.active]) * np.int32(steps)
        empty = [jnp.zeros(self._shape(y.length, y in flat.varying), y.dtype) for y in stacked]
        return lax.while_loop(goes_on, step, (np.int32(0), start, empty))[1:]

    def _running(self, loop: Loop, state: list[Array]) -> Array:
        """Which items are still in a while loop."""
        assert loop.goes_on is not None
        running = state[self._flat.carries(loop).index(loop.goes_on)]
        return running if loop.active is None else running & self._values[loop.active]

    def _leaves_stragglers(self, loop: Loop) -> bool:
        flat = self._flat
        is_uneven = loop.goes_on in flat.varying and self._lanes >= _LANES_PER_STRAGGLER
        return is_uneven and len(flat.within(loop)) <= _MOST_COMPILED_TWICE

    def _finish_straggler(self, loop: Loop, state: list[Array]) -> list[Array]:
        """Take one of the items that are still in the loop to its end, in a lane of its own."""
        lane = jnp.argmax(self._running(loop, state))

        def of_lane(x: Array) -> Array:
            return _index(x, lane, 1)

        alone = copy.copy(self)
        alone._lanes, alone._ties = 1, False
        alone._values = {
            x: of_lane(self._values[x]) if x in self._flat.varying else self._values[x]
            for x in self._flat.read_by(loop)
        }
        ends, _ = alone._repeat(loop, list(map(of_lane, state)))
        return [_update(x, end, lane, 1) for x, end in zip(state, ends, strict=True)]
