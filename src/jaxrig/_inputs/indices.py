"""Finds where a function looks up parameters by an index in the data, as in `level[group]`.

JAX clamps such an index if it runs past the end. To see whether that matters, the function is
evaluated with some other value in the place of each clamped one.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from jaxrig._jaxpr import traversal
from jaxrig._jaxpr.source import frames_of, line_of
from jaxrig._jaxpr.traversal import CALLS, Array
from jaxrig._tracebacks import is_frameworks

PRIMITIVES = frozenset(("dynamic_slice", "gather"))


def lookups(jaxpr: Jaxpr, varies: Sequence[bool]) -> list[JaxprEqn]:
    """The user's subscripts of an array that varies, by an index that does not.

    `varies` says which inputs are parameters. Random draws count as parameters too.
    """
    found: dict[int, JaxprEqn] = {}

    def follow(callee: Any, inputs: Sequence[bool]) -> list[bool]:
        return traversal.walk(callee, inputs, step, constant=_is_fixed, literal=_is_fixed)

    def loop(body: Any, before: list[bool], carry: list[bool], after: list[bool]) -> list[bool]:
        while True:
            results = follow(body, [*before, *carry, *after])
            if carry == (carry := [a or b for a, b in zip(carry, results, strict=False)]):
                return [*carry, *results[len(carry) :]]

    def step(eqn: JaxprEqn, operands: list[bool]) -> list[bool]:
        name, params = eqn.primitive.name, eqn.params
        if name in PRIMITIVES and _is_plain_subscript(eqn):
            found.pop(id(eqn), None)  # a later pass over a loop knows better
            if operands[0] and not any(operands[1:]):
                found[id(eqn)] = eqn
        if call := CALLS.get(name):
            return follow(params[call.callee], operands)
        if name == "scan":
            return loop(params["jaxpr"], *traversal.split_scan_operands(eqn, operands))
        if name == "while":
            return loop(params["body_jaxpr"], *traversal.split_loop_operands(eqn, operands)[1:], [])
        if name in ("cond", "shard_map"):
            for inner in params.get("branches") or jaxprs_in_params(params):
                follow(inner, operands[name == "cond" :])
        return [any(operands) or name.startswith("random_")] * len(eqn.outvars)

    follow(jaxpr, varies)
    return list(found.values())


def _is_fixed(*_: Any) -> bool:
    return False


def _is_plain_subscript(eqn: JaxprEqn) -> bool:
    """Whether the user wrote `x[i]`, or `x.at[i].get()` with no mode, of an array of floats."""
    if not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact) or not line_of(eqn):  # type: ignore[attr-defined]
        return False
    frames = list(frames_of(eqn))
    place = next(i for i, frame in enumerate(frames) if not is_frameworks(frame.file))
    names = [frame.function.rpartition(".")[2] for frame in frames[max(0, place - 2) : place]]
    is_unchecked = eqn.params.get("mode") == lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return "_getitem" in names or "__getitem__" in names or ("get" in names and is_unchecked)


def filled(jaxpr: Jaxpr, chosen: Collection[JaxprEqn], fill: float) -> Jaxpr:
    """Return a jaxpr in which the chosen lookups give `fill` for an index that is out of range."""
    places = set(map(id, chosen))

    def rule(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
        return [_filling(eqn, fill) if id(eqn) in places else eqn for eqn in eqns]

    rewritten: Jaxpr = traversal.rewrite(jaxpr, rule, everywhere=True)
    return rewritten


def _filling(eqn: JaxprEqn, fill: float) -> JaxprEqn:
    if eqn.primitive.name == "gather":
        mode = lax.GatherScatterMode.FILL_OR_DROP
        return eqn.replace(params=eqn.params | {"mode": mode, "fill_value": fill})  # type: ignore[no-any-return]
    checked = jax.jit(functools.partial(_slice_or_fill, eqn.params["slice_sizes"], fill))
    traced: ClosedJaxpr = jax.make_jaxpr(checked)(*(x.aval for x in eqn.invars))
    return traced.eqns[-1].replace(invars=eqn.invars, outvars=eqn.outvars)  # type: ignore[no-any-return]


def _slice_or_fill(sizes: tuple[int, ...], fill: float, x: Array, *starts: Array) -> Array:
    found = lax.dynamic_slice(x, starts, sizes)
    for start, size, length in zip(starts, sizes, x.shape, strict=True):
        found = jnp.where((start < 0) | (start + size > length), fill, found)
    return found


def refusal(lookup: JaxprEqn, function: str) -> ValueError:
    shape = lookup.invars[0].aval.shape  # type: ignore[attr-defined]
    return ValueError(
        f"{function}, at {line_of(lookup)}, has an index that is out of range for an array of "
        f"shape {shape}. JAX would read the nearest element instead. Number groups from 0, as "
        'np.unique(labels, return_inverse=True) does, or if that is meant, write x.at[i].get(mode="'
        'clip").'
    )
