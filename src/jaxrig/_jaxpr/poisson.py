"""Poisson draws that are accurate at any rate.

`jax.random.poisson` works in float32, which distorts its draws at high rates. NumPyro's Poisson and
negative binomial distributions all call it, so it is replaced in the trace.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxrig._jaxpr import traversal

T = TypeVar("T")

LARGEST_EXACT_RATE = 1000

_HIGH_RATE_STREAM = 0x7FFF_FFFF  # far from the small numbers that `split` folds into a key


def draw_at_high_rate(key: jax.Array, rate: jax.Array) -> jax.Array:
    """Draw by the Cornish-Fisher expansion, whose probabilities are within 0.02 / rate."""
    z = jax.random.normal(key, rate.shape, rate.dtype)
    return jnp.round(rate + jnp.sqrt(rate) * z + (z**2 - 1) / 6)


def with_accurate_draws(simulate: Callable[[], T]) -> T:
    """Call a function with its Poisson draws replaced. Draws at low rates do not change."""
    closed, types = jax.make_jaxpr(simulate, return_shape=True)()
    rewritten = traversal.rewrite(closed, _replace_draws)
    results = jax.core.eval_jaxpr(rewritten.jaxpr, rewritten.consts)
    return jax.tree.unflatten(jax.tree.structure(types), results)  # type: ignore[no-any-return]


def _replace_draws(eqns: list[JaxprEqn]) -> Iterator[JaxprEqn]:
    # Before JAX 0.12, the rate is rounded to float32 just ahead of the call.
    unrounded: dict[Any, Any] = {}
    for eqn in eqns:
        if eqn.primitive is jax.lax.convert_element_type_p and eqn.params["new_dtype"] == "f4":
            unrounded[eqn.outvars[0]] = eqn.invars[0]
        if eqn.primitive.name != "jit" or eqn.params["name"] != "_poisson":
            yield eqn
            continue
        (key, rate), counts = eqn.invars, eqn.outvars[0].aval
        rate = unrounded.get(rate, rate) if traversal.variables([rate]) else rate
        draw = jax.jit(_draw, static_argnums=(2, 3))
        traced = draw.trace(key.aval, rate.aval, counts.shape, counts.dtype)  # type: ignore[attr-defined]
        yield eqn.replace(invars=[key, rate], params=eqn.params | {"jaxpr": traced.jaxpr})


def _draw(key: jax.Array, rate: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    rate = jnp.broadcast_to(jnp.asarray(rate, float), shape)
    is_high = rate > LARGEST_EXACT_RATE
    low = jax.random.poisson(key, jnp.where(is_high, 0, rate), dtype=dtype)
    high = draw_at_high_rate(jax.random.fold_in(key, _HIGH_RATE_STREAM), rate)
    return jnp.where(is_high, high.astype(dtype), low)
