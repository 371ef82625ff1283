"""What a parallel call does under the `eager`, `debug_nans` and `debug_infs` settings."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig import _jax_internals
from jaxrig._parallel.inputs import Job, PyTree


def loop(job: Job) -> PyTree:
    """Call the function on one concrete item after another, for a debugger."""
    results = [_call_on(job, index) for index in range(job.length)]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)


def check(job: Job, results: list[np.ndarray]) -> None:
    """Raise for the first item whose results hold a value that the settings forbid."""
    tests = [np.isnan] * _jax_internals.option("jax_debug_nans") + [
        np.isinf
    ] * _jax_internals.option("jax_debug_infs")
    bad = [
        (int(np.argmax(rows)), test)
        for test in tests
        for y in results
        if jnp.issubdtype(y.dtype, jnp.inexact)
        and (rows := test(y).any(axis=tuple(range(1, y.ndim)))).any()
    ]
    if not bad:
        return
    index, test = min(bad, key=lambda found: found[0])
    message = f"The result for item {index} holds {'a NaN' if test is np.isnan else 'an infinity'}."
    try:
        _call_on(job, index)  # uncompiled, JAX's own check stops at the user's line
    except FloatingPointError as error:
        raise FloatingPointError(message) from error
    raise FloatingPointError(message)


def _call_on(job: Job, index: int) -> PyTree:
    return job.call([jnp.asarray(x[index]) for x in job.items], list(map(jnp.asarray, job.shared)))
