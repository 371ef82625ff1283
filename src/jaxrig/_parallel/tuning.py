"""Steers XLA's CPU compiler past its slow spots, under the `compiler_tuning` setting."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, new_jaxpr_eqn, no_effects

from jaxrig._parallel.vector_math import STAND_INS

_LEAST_STORED_ELEMENTS = 256
# Other primitives that hold jaxprs, such as Pallas's, may not know ours.
_CALLERS = frozenset(
    ("cond", "custom_jvp_call", "custom_vjp_call", "jit", "remat2", "scan", "while")
)


def tune(jaxpr: Jaxpr) -> Jaxpr:
    eqns = [_tune_params(_vectorise(eqn)) for eqn in _store_before_symmetrising(jaxpr.eqns)]
    # JAX lowers a jaxpr once if it meets the same object again.
    return jaxpr if eqns == list(jaxpr.eqns) else jaxpr.replace(eqns=eqns)


def _store_before_symmetrising(eqns: list[JaxprEqn]) -> Iterator[JaxprEqn]:
    """`cholesky` and `eigh` begin with `x + x.T`.

    XLA would fuse the whole formula for `x` into that, and so evaluate it twice, once against the
    memory order and without SIMD.
    """
    transposes = {e.outvars[0]: e for e in eqns if e.primitive is jax.lax.transpose_p}
    for eqn in eqns:
        operands: list[Any] = [x for x in eqn.invars if isinstance(x, Var)]
        if eqn.primitive is jax.lax.add_p and len(operands) == 2:
            for matrix, other in (operands, operands[::-1]):
                is_mirror = other in transposes and transposes[other].invars[0] is matrix
                if is_mirror and math.prod(matrix.aval.shape) >= _LEAST_STORED_ELEMENTS:
                    stored, mirrored = Var(matrix.aval), Var(other.aval)
                    barrier = jax.lax.optimization_barrier_p
                    yield new_jaxpr_eqn([matrix], [stored], barrier, {}, no_effects)
                    yield transposes[other].replace(invars=[stored], outvars=[mirrored])
                    eqn = eqn.replace(invars=[stored, mirrored])
        yield eqn


def _vectorise(eqn: JaxprEqn) -> JaxprEqn:
    stand_in = STAND_INS.get(eqn.primitive)
    if stand_in and eqn.outvars[0].aval.dtype == np.float64 and not eqn.params.get("accuracy"):  # type: ignore[attr-defined]
        return eqn.replace(primitive=stand_in, params={})
    return eqn


def _tune_params(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive.name not in _CALLERS:
        return eqn
    params = {name: _tune_param(value) for name, value in eqn.params.items()}
    is_same = all(params[name] is value for name, value in eqn.params.items())
    return eqn if is_same else eqn.replace(params=params)


def _tune_param(param: Any) -> Any:
    if isinstance(param, ClosedJaxpr):
        tuned = tune(param.jaxpr)
        return param if tuned is param.jaxpr else param.replace(jaxpr=tuned)
    if isinstance(param, Jaxpr):
        return tune(param)
    if type(param) is tuple:
        parts = tuple(map(_tune_param, param))
        return param if all(new is old for new, old in zip(parts, param, strict=True)) else parts
    return param
