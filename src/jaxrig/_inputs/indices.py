"""Finds where a function looks up parameters by an index in the data, as in `level[group]`.

JAX silently clamps such an index if it runs past the end. A forward data-flow analysis finds the
lookups. To see whether the clamping matters, the caller evaluates the function with each clamped
value shifted.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxrig._jaxpr import traversal
from jaxrig._jaxpr.source import frames_of, line_of
from jaxrig._jaxpr.traversal import CALLS
from jaxrig._support.tracebacks import is_frameworks
from jaxrig._support.type_aliases import Array

PRIMITIVES = frozenset(("dynamic_slice", "gather"))


def lookups(jaxpr: Jaxpr, varies: Sequence[bool]) -> list[JaxprEqn]:
    """Return the user's subscripts of an array that varies, by an index that does not.

    `varies` says which inputs are parameters, and random draws vary too. If there are any such
    subscripts, those of tables of integers are included, since they may give the index.
    """
    found: dict[int, JaxprEqn] = {}

    def propagate(callee: Any, inputs: Sequence[bool]) -> list[bool]:
        return traversal.walk(callee, inputs, step, constant=_never_varies, literal=_never_varies)

    def fixpoint(body: Any, before: list[bool], carry: list[bool], after: list[bool]) -> list[bool]:
        while True:
            results = propagate(body, [*before, *carry, *after])
            if carry == (carry := [a or b for a, b in zip(carry, results, strict=False)]):
                return [*carry, *results[len(carry) :]]

    def step(eqn: JaxprEqn, operands: list[bool]) -> list[bool]:
        name, params = eqn.primitive.name, eqn.params
        if name in PRIMITIVES and _is_plain_subscript(eqn):
            found.pop(id(eqn), None)  # a later pass over a loop supersedes an earlier one
            if (operands[0] or _gives_integers(eqn)) and not any(operands[1:]):
                found[id(eqn)] = eqn
        if call := CALLS.get(name):
            return propagate(params[call.callee], operands)
        if name == "scan":
            return fixpoint(params["jaxpr"], *traversal.split_scan_operands(eqn, operands))
        if name == "while":
            _, consts, carry = traversal.split_loop_operands(eqn, operands)
            return fixpoint(params["body_jaxpr"], consts, carry, [])
        if name in ("cond", "shard_map"):
            for inner in params.get("branches") or jaxprs_in_params(params):
                propagate(inner, operands[name == "cond" :])
        return [any(operands) or name.startswith("random_")] * len(eqn.outvars)

    propagate(jaxpr, varies)
    return [] if all(map(_gives_integers, found.values())) else list(found.values())


def _never_varies(*_: Any) -> bool:
    return False


def _gives_integers(eqn: JaxprEqn) -> bool:
    return not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)  # type: ignore[attr-defined]


def _is_plain_subscript(eqn: JaxprEqn) -> bool:
    """Return whether an equation is the user's `x[i]`, or `x.at[i].get()` with no mode."""
    if not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.number) or not line_of(eqn):  # type: ignore[attr-defined]
        return False
    frames = list(frames_of(eqn))
    place = next(i for i, frame in enumerate(frames) if not is_frameworks(frame.file))
    names = [frame.function.rpartition(".")[2] for frame in frames[max(0, place - 2) : place]]
    is_unchecked = eqn.params.get("mode") == lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return "_getitem" in names or "__getitem__" in names or ("get" in names and is_unchecked)


def any_overrun(jaxpr: Jaxpr, chosen: Sequence[JaxprEqn]) -> Jaxpr | None:
    """Return a jaxpr that computes only whether any of the chosen lookups is out of range.

    Returns `None` if a lookup lies inside a loop or another call.
    """
    if not set(map(id, chosen)) <= set(map(id, jaxpr.eqns)):
        return None
    operands = [x for eqn in chosen for x in eqn.invars[1:]]
    eqns, _ = traversal.prune([eqn for eqn in jaxpr.eqns if eqn.outvars], operands)

    def test(*inputs: Array) -> Array:
        values = iter(jax.core.eval_jaxpr(jaxpr.replace(eqns=eqns, outvars=operands), (), *inputs))
        found = [_is_outside(eqn, [next(values) for _ in eqn.invars[1:]]) for eqn in chosen]
        return jnp.array([x.any() for x in found]).any()

    closed = jax.make_jaxpr(test)(*(x.aval for x in jaxpr.invars))
    return None if closed.consts else closed.jaxpr


def shifted(jaxpr: Jaxpr, chosen: Collection[JaxprEqn], shift: float) -> Jaxpr:
    """Return a jaxpr in which the chosen lookups give another value for an index out of range."""
    chosen_ids = set(map(id, chosen))

    def replacement(eqn: JaxprEqn) -> Any:
        with eqn.ctx.manager:
            checked = jax.jit(functools.partial(_shift_if_outside, eqn, shift))
            traced = jax.make_jaxpr(checked)(*(x.aval for x in eqn.invars))
        return traced.eqns[-1].replace(invars=eqn.invars, outvars=eqn.outvars)

    def rule(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
        return [replacement(eqn) if id(eqn) in chosen_ids else eqn for eqn in eqns]

    rewritten: Jaxpr = traversal.rewrite(jaxpr, rule, everywhere=True)
    return rewritten


def _shift_if_outside(eqn: JaxprEqn, shift: float, *operands: Array) -> Array:
    """Apply a lookup, and shift what it reads out of range. An integer becomes a huge index."""
    (found,) = traversal.bind(eqn, operands)
    if _gives_integers(eqn):
        other = jnp.full_like(found, min(jnp.iinfo(found.dtype).max, 2**30))
    else:
        other = found + shift * jnp.where(found == 0, 1, jnp.abs(found))
    return jnp.where(_is_outside(eqn, operands[1:]), other, found)


def _is_outside(eqn: JaxprEqn, index: Sequence[Array]) -> Array:
    """Return whether each element of a lookup's result comes from an index out of range."""
    shape = eqn.invars[0].aval.shape  # type: ignore[attr-defined]
    if eqn.primitive.name == "gather":
        params = eqn.params | {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": True}
        return eqn.primitive.bind(jnp.zeros(shape, bool), *index, **params)
    ends = zip(index, eqn.params["slice_sizes"], shape, strict=True)
    return jnp.array([(start < 0) | (start + size > length) for start, size, length in ends]).any()


def refusal(lookup: JaxprEqn, function: str) -> ValueError:
    shape = lookup.invars[0].aval.shape  # type: ignore[attr-defined]
    return ValueError(
        f"{function}, at {line_of(lookup)}, has an index that is out of range for an array of "
        f"shape {shape}. JAX would read the nearest element instead. Number groups from 0, as "
        'np.unique(labels, return_inverse=True) does, or if that is meant, write x.at[i].get(mode="'
        'clip").'
    )
