"""Structural equality of jaxprs within one process, for the keys of caches of executables.

A jaxpr's text would not do: it leaves out the contents of captured arrays, and prints different
callbacks alike.
"""

import hashlib
import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxrig._jaxpr import callbacks
from jaxrig._jaxpr.key_arrays import is_key_array
from jaxrig._jaxpr.reachability import changes
from jaxrig._jaxpr.reachability.walk import Immutable
from jaxrig._jaxpr.traversal import CALLS, open_inputs, walk


class Fingerprint(Immutable):
    """A hashable description of some jaxprs. Equal fingerprints mean equal results.

    If their `rules` are equal too, then so are the derivatives.
    """

    def __init__(self, jaxprs: Sequence[Jaxpr], context: Hashable) -> None:
        self._rules: list[Any] = []
        self._description = (context, *map(self._jaxpr, jaxprs))
        self._hash = hash(self._description)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._description == other._description

    @property
    def rules(self) -> Hashable:
        """The identities of the custom derivative rules, valid while this fingerprint lives."""
        return tuple(rule if isinstance(rule, int | str) else id(rule) for rule in self._rules)

    def _jaxpr(self, callee: Any) -> Hashable:
        """Describe a jaxpr, with each variable numbered by the equation that makes it."""
        steps: list[Hashable] = []

        def record(eqn: JaxprEqn, operands: list[Hashable]) -> list[Hashable]:
            outputs = tuple(var.aval for var in eqn.outvars)
            steps.append((eqn.primitive, eqn.ctx, self._params(eqn), tuple(operands), outputs))
            return [(len(steps), place) for place in range(len(outputs))]

        inputs = tuple(var.aval for var in open_inputs(callee))
        places: Sequence[Hashable] = range(len(inputs))
        results = walk(callee, places, record, constant=_constant, literal=_literal)
        return inputs, tuple(steps), tuple(results)

    def _params(self, eqn: JaxprEqn) -> Hashable:
        if (call := CALLS.get(eqn.primitive.name)) and call.has_rules:
            # Derivative rules are often new objects in every trace, and not all can be hashed.
            self._rules += (value for name, value in eqn.params.items() if name != call.callee)
            return self._jaxpr(eqn.params[call.callee])
        return tuple((name, self._param(value)) for name, value in eqn.params.items())

    def _param(self, param: Any) -> Hashable:
        if isinstance(param, ClosedJaxpr | Jaxpr):
            return self._jaxpr(param)
        if isinstance(param, tuple):
            return tuple(map(self._param, param))
        if isinstance(param, float):
            return param.hex()  # -0.0 == 0.0
        if hasattr(param, "callback_func"):
            return _Callback(param)
        return type(param).__name__, param  # JAX requires that parameters can be hashed


class _Callback:
    """A host callback, which equals any other that runs the same code on the same objects.

    Two are compared as they are now, and not as they were when traced, because a cached executable
    goes on calling the older one.
    """

    def __init__(self, flat: Any) -> None:
        self._signature = type(flat), getattr(flat, "in_tree", None)
        self._fn = fn = flat.callback_func
        if callbacks.raises_for_equinox(fn):  # it captures a new traceback in each trace
            messages = inspect.getclosurevars(fn).nonlocals.get("msgs", ())
            self._fn = fn.__code__, *messages

    def __hash__(self) -> int:
        return hash(self._signature)

    def __eq__(self, other: object) -> bool:
        has_same_signature = isinstance(other, _Callback) and self._signature == other._signature
        return has_same_signature and changes.are_equivalent(self._fn, other._fn)  # type: ignore[attr-defined]


def _literal(atom: Any) -> Hashable:
    return atom.aval, _digest(atom.val)


def _constant(var: Var, value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):  # lineax leaves leaked tracers in its parameters
        return object()
    return var.aval, _digest(value)


def _digest(value: Any) -> bytes:
    if is_key_array(value):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).digest()
