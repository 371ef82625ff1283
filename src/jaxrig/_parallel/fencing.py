"""Keeps XLA from rearranging a kernel's arithmetic, which it does differently for one device."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import mlir

from jaxrig._parallel.rewriting import barrier, rewrite_param


def _divide(x: jax.Array, y: jax.Array) -> jax.Array:
    # XLA may multiply by the reciprocal of a broadcast divisor, and jaxlib 0.10 drops barriers too
    # early to stop that. This divisor gives the same quotient, and is no broadcast.
    return jax.lax.div(x, jnp.where(jnp.isnan(x), x, y))


_divide_p = Primitive("jaxrig_div")
_divide_p.def_abstract_eval(lambda x, y: jax.lax.div_p.abstract_eval(x, y)[0])
mlir.register_lowering(_divide_p, mlir.lower_fun(_divide, multiple_results=False))


def fence(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The result can be compiled, but no longer transformed."""
    fenced: ClosedJaxpr = rewrite_param(closed, _fence_each)
    return fenced


def _fence_each(eqns: list[JaxprEqn]) -> Iterator[JaxprEqn]:
    for eqn in eqns:
        raw = {v: Var(v.aval) for v in eqn.outvars if _is_rounded(v.aval) and not eqn.effects}
        primitive = _divide_p if raw and eqn.primitive is jax.lax.div_p else eqn.primitive
        yield eqn.replace(primitive=primitive, outvars=[raw.get(v, v) for v in eqn.outvars])
        yield from map(barrier, raw.values(), raw.keys())


def _is_rounded(aval: Any) -> bool:
    return hasattr(aval, "dtype") and bool(jnp.issubdtype(aval.dtype, jnp.inexact))
