"""Tells whether two jaxprs compute the same values.

Their text would not do: it leaves out the contents of captured arrays, and names callbacks alike.
"""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

# The parameter that gives the value of each of these. The rest are its rules for transformations,
# and are new objects in every trace.
_VALUE_PARAMS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


class Fingerprint:
    def __init__(self, jaxprs: Sequence[Jaxpr], context: Hashable) -> None:
        self._description = (context, *map(_describe_jaxpr, jaxprs))
        self._hash = hash(self._description)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._description == other._description


def _describe_jaxpr(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Var, int] = {}

    def describe(atoms: Sequence[Any]) -> Hashable:
        return tuple(
            (
                x.aval,
                _digest(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers)),
            )
            for x in atoms
        )

    inputs = describe([*jaxpr.constvars, *jaxpr.invars])
    eqns = tuple(
        (eqn.primitive, eqn.ctx, _describe_params(eqn), describe(eqn.invars), describe(eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return inputs, eqns, describe(jaxpr.outvars)


def _describe_params(eqn: JaxprEqn) -> Hashable:
    if eqn.primitive.name in _VALUE_PARAMS:
        return _describe(eqn.params[_VALUE_PARAMS[eqn.primitive.name]])
    return tuple((name, _describe(value)) for name, value in eqn.params.items())


def _describe(param: Any) -> Hashable:
    if isinstance(param, ClosedJaxpr):
        return _describe_jaxpr(param.jaxpr), *map(_describe_constant, param.consts)
    if isinstance(param, Jaxpr):
        return _describe_jaxpr(param)
    if isinstance(param, tuple):
        return tuple(map(_describe, param))
    if isinstance(param, float):
        return param.hex()  # -0.0 == 0.0
    return type(param).__name__, param  # JAX requires that parameters can be hashed


def _describe_constant(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):  # lineax leaves spent ones in its parameters
        return object()
    # A NumPy array can change under a kept executable, so that must serve no other array.
    return _digest(value), isinstance(value, jax.Array) or id(value)


def _digest(value: Any) -> bytes:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).digest()
