"""Traces and calls the statistic of a bootstrap, or a function applied to its replicates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig._compile import runners
from jaxrig._inputs import key_order
from jaxrig._parallel import traces
from jaxrig._parallel.frozen import Frozen, freeze, without_static_leaves
from jaxrig._parallel.meshes import on_device
from jaxrig._results import settings
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import PyTree


def freeze_statistic(statistic: Callable[..., PyTree], *args: PyTree) -> Callable[..., PyTree]:
    """Trace a statistic for a `map`. Under the `eager` setting, return it untraced."""
    if jax_internals.option("jax_disable_jit"):
        return statistic
    with settings.allowing_nans(), traces.nested(True):
        return freeze(statistic, *args, is_strict=True)


def call(statistic: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Call a statistic from `freeze_statistic` once."""
    if isinstance(statistic, Frozen):
        return on_device(
            runners.call_once(Frozen.__call__, statistic, *without_static_leaves(args))
        )
    with settings.allowing_nans():
        return statistic(*args)


def floats_or_nans(result: PyTree, is_ok: Any = True) -> PyTree:
    """Return a statistic's result as floats, all NaN unless it `is_ok` and wholly finite."""
    floats = key_order.map_leaves(lambda x: jnp.asarray(x, float), result)
    if not (leaves := jax.tree.leaves(floats)):
        raise ValueError(f"The statistic returned {result!r}. It must return numbers.")
    for leaf in leaves:
        is_ok &= jnp.isfinite(leaf).all()
    return key_order.map_leaves(lambda x: jnp.where(is_ok, x, jnp.nan), floats)
