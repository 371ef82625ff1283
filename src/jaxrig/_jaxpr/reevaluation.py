"""Evaluates a jaxpr again without its prints, and optionally at reduced precision.

Truncating every intermediate float shows how sensitive a result is to rounding.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxrig._jaxpr import traversal
from jaxrig._jaxpr.cost import EFFECTFUL_CALLBACKS
from jaxrig._jaxpr.traversal import CALLS
from jaxrig._support.type_aliases import Array

# After this many steps a `while` gets full precision, so that it can meet its tolerance and end.
_TRUNCATED_STEPS = 100


def evaluate(callee: Any, inputs: Sequence[Array], lost_bits: Array | None = None) -> list[Array]:
    """Evaluate a jaxpr, zeroing the last `lost_bits` of each float's mantissa.

    Callbacks that have no result are left out.
    """
    return traversal.walk(
        callee,
        _truncated(inputs, lost_bits),
        lambda eqn, operands: _truncated(_apply(eqn, operands, lost_bits), lost_bits),
    )


def _apply(eqn: JaxprEqn, operands: list[Array], lost_bits: Array | None) -> Sequence[Array]:
    name, params = eqn.primitive.name, eqn.params
    inside = functools.partial(evaluate, lost_bits=lost_bits)
    if name in EFFECTFUL_CALLBACKS and not eqn.outvars:
        return []
    if (call := CALLS.get(name)) and call.can_rewrite:
        return inside(params[call.callee], operands)
    if name == "cond" and not params.get("branches_platforms"):
        branches = [functools.partial(inside, branch) for branch in params["branches"]]
        return list(lax.switch(operands[0], branches, operands[1:]))
    if name == "scan":
        consts, carry, xs = traversal.split_scan_operands(eqn, operands)

        def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
            results = inside(params["jaxpr"], [*consts, *carry, *x])
            return results[: len(carry)], results[len(carry) :]

        carry, ys = lax.scan(step, carry, xs, params["length"], params["reverse"])
        return [*carry, *ys]
    if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:  # not batched by `vmap`
        return _while(eqn, operands, lost_bits)
    return traversal.bind(eqn, operands)


def _while(eqn: JaxprEqn, operands: list[Array], lost_bits: Array | None) -> list[Array]:
    test_consts, body_consts, carry = traversal.split_loop_operands(eqn, operands)

    def test(state: tuple[Array, list[Array]]) -> Array:
        return evaluate(eqn.params["cond_jaxpr"], [*test_consts, *state[1]])[0]

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        count, carry = state
        bits = None if lost_bits is None else jnp.where(count < _TRUNCATED_STEPS, lost_bits, 0)
        results = evaluate(eqn.params["body_jaxpr"], [*body_consts, *carry], bits)
        return jnp.minimum(count + 1, _TRUNCATED_STEPS), results

    return lax.while_loop(test, step, (np.int32(0), carry))[1]


def _truncated(values: Sequence[Array], lost_bits: Array | None) -> list[Array]:
    """Zero the last bits of each float, which leaves small whole numbers, such as counts, exact."""

    def truncate(x: Array) -> Array:
        if lost_bits is None or getattr(x, "dtype", None) not in (np.float32, np.float64):
            return x
        bits = lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))
        shift = lost_bits.astype(bits.dtype)
        return lax.bitcast_convert_type(bits >> shift << shift, x.dtype)

    return list(map(truncate, values))
