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

# `call_jaxpr` gives the value of each of these. The other parameters are its rules for
# transformations, and are often new objects in every trace.
CALLS_WITH_RULES = frozenset(("custom_jvp_call", "custom_vjp_call", "jaxrig_loop"))


class Fingerprint:
    """Equal for jaxprs that give equal values. If `rules` is equal too, so are the derivatives."""

    def __init__(self, jaxprs: Sequence[Jaxpr], context: Hashable) -> None:
        self._rules: list[Hashable] = []
        self._description = (context, *map(self._jaxpr, jaxprs))
        self._hash = hash(self._description)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._description == other._description

    @property
    def rules(self) -> Hashable:
        return tuple(self._rules)

    def _jaxpr(self, jaxpr: Jaxpr) -> Hashable:
        numbers: dict[Var, int] = {}

        def name(x: Any) -> Hashable:
            return _digest(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers))

        def names(atoms: Sequence[Any]) -> Hashable:
            return tuple((x.aval, name(x)) for x in atoms)

        inputs = names([*jaxpr.constvars, *jaxpr.invars])
        eqns = tuple(
            (eqn.primitive, eqn.ctx, self._params(eqn), names(eqn.invars), names(eqn.outvars))
            for eqn in jaxpr.eqns
        )
        return inputs, eqns, names(jaxpr.outvars)

    def _params(self, eqn: JaxprEqn) -> Hashable:
        if eqn.primitive.name in CALLS_WITH_RULES:
            # By identity, as not all can be hashed. Whoever keeps this keeps the jaxprs alive.
            rules = (value for name, value in eqn.params.items() if name != "call_jaxpr")
            self._rules += [rule if isinstance(rule, int | str) else id(rule) for rule in rules]
            return self._param(eqn.params["call_jaxpr"])
        return tuple((name, self._param(value)) for name, value in eqn.params.items())

    def _param(self, param: Any) -> Hashable:
        if isinstance(param, ClosedJaxpr):
            return self._jaxpr(param.jaxpr), *map(_constant, param.consts)
        if isinstance(param, Jaxpr):
            return self._jaxpr(param)
        if isinstance(param, tuple):
            return tuple(map(self._param, param))
        if isinstance(param, float):
            return param.hex()  # -0.0 == 0.0
        return type(param).__name__, param  # JAX requires that parameters can be hashed


def _constant(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):  # lineax leaves spent ones in its parameters
        return object()
    # A NumPy array can change under a kept executable, so that must serve no other array.
    return _digest(value), isinstance(value, jax.Array) or id(value)


def _digest(value: Any) -> bytes:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).digest()
