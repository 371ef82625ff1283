"""Reads the arguments of a user's `nll` or statistic, and freezes a statistic."""

import functools
import itertools
import reprlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrig import _jax_internals
from jaxrig._compile import runners
from jaxrig._inputs import arrays, key_order, trees, units
from jaxrig._inputs.arrays import is_numeric
from jaxrig._parallel import inputs, traces
from jaxrig._parallel.api import call_plainly
from jaxrig._parallel.frozen import Frozen, freeze, without_static_leaves
from jaxrig._parallel.inputs import PyTree
from jaxrig._parallel.meshes import on_device
from jaxrig._results import settings


def check_callable(fn: Any, name: str) -> None:
    if not callable(fn):
        raise TypeError(f"{name}={reprlib.repr(fn)} is not callable. Pass the function first.")


def as_arguments(args: Any) -> tuple[Any, ...]:
    """Read the `args` of an `nll` or a statistic, and copy their arrays."""

    def read(leaf: Any, name: str) -> Any:
        is_ready = isinstance(leaf, jax.Array | int | float | complex)
        return leaf if is_ready else arrays.as_numbers(leaf, name, may_be_complex=True)

    units.warn_if_mixed(args=args)
    named = enumerate(trees.as_args(args))
    return tuple(trees.copied(trees.map_arrays(read, arg, f"args[{i}]")) for i, arg in named)


def with_plain_numbers(fn: Callable[..., PyTree], first: PyTree, args: tuple[Any, ...]) -> Any:
    """`fn(first, args)`, but given its `plain_numbers` as they are."""
    plain = plain_numbers(fn, first, args)
    return functools.partial(_call_with_numbers, fn, plain) if plain else fn


def plain_numbers(
    fn: Callable[..., PyTree], first: PyTree, args: tuple[Any, ...]
) -> dict[int, Any]:
    """Those in `args` that `map` would not trace for `fn(first, args)`, by their places.

    Only the types of `first` matter.
    """
    if not any(map(arrays.is_scalar, jax.tree.leaves(args))):
        return {}
    rows = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), (1, *x.shape)), first)
    try:
        job = inputs.make_job(fn, call_plainly, rows, (args,))
        return job.with_plain(traces.trace(job).plain).plain_values
    except OverflowError:  # traced, the integer would wrap around in silence
        raise
    except Exception:  # the function's own error is raised, and explained, when it is frozen
        return {}


def with_numbers(args: PyTree, plain: dict[int, Any]) -> PyTree:
    """`args`, with `plain_numbers` in their places."""
    places = itertools.count()
    return key_order.map_leaves(lambda x: plain.get(next(places), x) if is_numeric(x) else x, args)


def _call_with_numbers(fn: Any, plain: dict[int, Any], first: PyTree, args: PyTree) -> PyTree:
    return fn(first, with_numbers(args, plain))


def freeze_statistic(statistic: Callable[..., PyTree], *args: PyTree) -> Callable[..., PyTree]:
    """For a `map`. Under the `eager` setting it stays as it is, and need not be traceable."""
    if _jax_internals.option("jax_disable_jit"):
        return statistic
    with settings.allowing_nans(), traces.nested(True):
        return freeze(statistic, *args, refuses_draws=True)


def call(statistic: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """One from `freeze_statistic`."""
    if isinstance(statistic, Frozen):
        return on_device(
            runners.call_once(Frozen.__call__, statistic, *without_static_leaves(args))
        )
    with settings.allowing_nans():
        return statistic(*args)
