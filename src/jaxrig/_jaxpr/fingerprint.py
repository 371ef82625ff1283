"""Tells whether two jaxprs compute the same values.

Their text would not do: it leaves out the contents of captured arrays, and names callbacks alike.
"""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxrig._jaxpr.traversal import CALLS, open_inputs, walk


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

    def _jaxpr(self, callee: Any) -> Hashable:
        steps: list[Hashable] = []

        def note(eqn: JaxprEqn, operands: list[Hashable]) -> list[Hashable]:
            types = tuple(var.aval for var in eqn.outvars)
            steps.append((eqn.primitive, eqn.ctx, self._params(eqn), tuple(operands), types))
            return [(len(steps), place) for place in range(len(types))]

        types = tuple(var.aval for var in open_inputs(callee))
        places: Sequence[Hashable] = range(len(types))
        results = walk(callee, places, note, constant=_constant, literal=_literal)
        return types, tuple(steps), tuple(results)

    def _params(self, eqn: JaxprEqn) -> Hashable:
        if (call := CALLS.get(eqn.primitive.name)) and call.has_rules:
            # By identity, as they are often new objects in every trace, and not all can be hashed.
            # Whoever keeps this keeps the jaxprs alive.
            rules = (value for name, value in eqn.params.items() if name != call.callee)
            self._rules += [rule if isinstance(rule, int | str) else id(rule) for rule in rules]
            return self._jaxpr(eqn.params[call.callee])
        return tuple((name, self._param(value)) for name, value in eqn.params.items())

    def _param(self, param: Any) -> Hashable:
        if isinstance(param, ClosedJaxpr | Jaxpr):
            return self._jaxpr(param)
        if isinstance(param, tuple):
            return tuple(map(self._param, param))
        if isinstance(param, float):
            return param.hex()  # -0.0 == 0.0
        return type(param).__name__, param  # JAX requires that parameters can be hashed


def _literal(atom: Any) -> Hashable:
    return atom.aval, _digest(atom.val)


def _constant(var: Var, value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):  # lineax leaves spent ones in its parameters
        return object()
    # A NumPy array can change under a kept executable, so that must serve no other array.
    return var.aval, _digest(value), isinstance(value, jax.Array) or id(value)


def _digest(value: Any) -> bytes:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).digest()
