"""What a parallel call does under the `eager`, `debug_nans` and `debug_infs` settings."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig import _jax_internals
from jaxrig._parallel import tracing
from jaxrig._parallel.inputs import Job, PyTree

_CHECKS = {"jax_debug_nans": (np.isnan, "a NaN"), "jax_debug_infs": (np.isinf, "an infinity")}


def _active_checks() -> list[tuple[Callable[[np.ndarray], np.ndarray], str]]:
    return [check for option, check in _CHECKS.items() if _jax_internals.option(option)]


def is_on() -> bool:
    return any(map(_jax_internals.option, _CHECKS))


def loop(job: Job, span: range) -> PyTree:
    """Call the function on one concrete item after another."""
    if not span:
        trace = tracing.trace(job)
        return trace.rebuild(
            [jnp.zeros((0, *y.shape), y.dtype) for y in trace.program.result_types]
        )
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *(_call_on(job, i) for i in span))


@contextlib.contextmanager
def without_jaxs_checks() -> Iterator[None]:
    """They could name no item; `check` reads the results instead."""
    if is_on():
        with jax.debug_nans(False), jax.debug_infs(False):
            yield
    else:
        yield


def first_fault(results: list[np.ndarray]) -> tuple[int, str] | None:
    """The first row that holds a value which the settings forbid, and what that is."""
    faults = [
        (int(np.argmax(rows)), name)
        for test, name in _active_checks()
        for y in results
        if jnp.issubdtype(y.dtype, jnp.inexact)
        and (rows := test(y).any(axis=tuple(range(1, y.ndim)))).any()
    ]
    return min(faults, default=None)


def check(job: Job, span: range, results: list[np.ndarray]) -> None:
    if not (fault := first_fault(results)):
        return
    index, name = span[fault[0]], fault[1]
    message = f"The result for item {index} holds {name}."
    try:
        _call_on(job, index)  # uncompiled, JAX's own check stops at the user's line
    except FloatingPointError as error:
        raise FloatingPointError(message) from error
    raise FloatingPointError(message)


def _call_on(job: Job, index: int) -> PyTree:
    item = [
        jnp.asarray(x[index : index + 1], t.dtype)[0]
        for x, t in zip(job.items, job.item_types, strict=True)
    ]
    return job.call(item, list(map(jnp.asarray, job.shared)))
