"""Reads the `args` of a user's `nll` or statistic, and keeps untraceable numbers out of traces."""

import functools
import itertools
import reprlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrig._inputs import arrays, key_order, trees, units
from jaxrig._inputs.arrays import is_numeric
from jaxrig._parallel import inputs, traces
from jaxrig._parallel.api import call_plainly
from jaxrig._support.type_aliases import PyTree


def check_callable(fn: Any, name: str) -> None:
    if not callable(fn):
        raise TypeError(f"{name}={reprlib.repr(fn)} is not callable. Pass the function first.")


def as_arguments(args: Any) -> tuple[Any, ...]:
    """Read the `args` of an `nll` or a statistic, and copy their arrays."""

    def read(leaf: Any, name: str) -> Any:
        is_ready = isinstance(leaf, jax.Array | int | float | complex)
        return leaf if is_ready else arrays.as_numbers(leaf, name, may_be_complex=True)

    units.refuse_mixed(args=args)
    named = enumerate(trees.as_args(args))
    return tuple(trees.copied(trees.map_arrays(read, arg, f"args[{i}]")) for i, arg in named)


def with_plain_numbers(fn: Callable[..., PyTree], first: PyTree, args: tuple[Any, ...]) -> Any:
    """Wrap `fn(first, args)` so that its `plain_numbers` reach it as Python numbers."""
    plain = plain_numbers(fn, first, args)
    return functools.partial(_call_with_numbers, fn, plain) if plain else fn


def plain_numbers(
    fn: Callable[..., PyTree], first: PyTree, args: tuple[Any, ...]
) -> dict[int, Any]:
    """Return the numbers in `args` that `map` would not trace for `fn(first, args)`.

    A number that sets a shape is an example. The keys count the numeric leaves of `args`. Only the
    types of `first` matter.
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
    """Return `args` with the numbers from `plain_numbers` put back in their places."""
    places = itertools.count()
    return key_order.map_leaves(lambda x: plain.get(next(places), x) if is_numeric(x) else x, args)


def _call_with_numbers(fn: Any, plain: dict[int, Any], first: PyTree, args: PyTree) -> PyTree:
    return fn(first, with_numbers(args, plain))
