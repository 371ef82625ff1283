"""Refuses a function whose trace is wrong because it caught the error that a tracer caused.

An `except Exception` around `math.log(x)` also catches JAX's error for a traced `x`, so the trace
holds only the handler's result. Code that is written for JAX may catch such an error on purpose,
and computes the same either way. The two are told apart by calling the function on a few items.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._jaxpr import tracing, untraceable
from jaxrig._jaxpr.reachability import bytecode
from jaxrig._jaxpr.reachability.walk import users_code
from jaxrig._jaxpr.tracing import Traced
from jaxrig._parallel.inputs import Job, Packing, as_types
from jaxrig._support import jax_internals

_TRACER_ERRORS = jax.errors.JAXTypeError, jax.errors.JAXIndexError
_CHECKED_ITEMS = 8
_TOLERANCE = 1e-3  # NumPy in one branch and JAX in the other may round differently


def refuse(job: Job, types: tuple[Any, ...], traced: Traced) -> None:
    """Raise a `TypeError` if `fn` catches an error when traced, and gives other results if not."""
    if traced.tested_kinds is None or job.layout or jax_internals.is_transforming():
        return
    codes = users_code(job.fn)
    if not any(bytecode.names_in(code).catches_errors for code in codes):
        return
    lines = untraceable.errors_in(
        codes, lambda: tracing.attempt(job.call, types, job.fn), kinds=_TRACER_ERRORS
    )
    rows = np.linspace(0, job.length - 1, min(job.length, _CHECKED_ITEMS), dtype=int)
    if lines and not all(_agrees(job, types, traced, row) for row in rows.tolist()):
        raise TypeError(
            f"fn, at {min(lines)}, catches the error that JAX raises when a traced value goes to "
            "NumPy, math or an if, so every item would get the handler's result. Remove the try, "
            "and write that line with jax.numpy."
        )


def _agrees(job: Job, types: tuple[Any, ...], traced: Traced, row: int) -> bool:
    """Return whether the trace gives what `fn` itself does for one item."""
    item = [jnp.asarray(x[0]) for x in as_types([x[row : row + 1] for x in job.items], types[0])]
    args = list(map(jnp.asarray, as_types(job.broadcast_args, types[1])))
    expected, _ = Packing.pack(job.call(item, args))
    found = jax.core.eval_jaxpr(traced.jaxpr, (), *traced.captured, *item, *args)
    return list(map(np.shape, found)) == list(map(np.shape, expected)) and all(
        np.allclose(a, b, _TOLERANCE, 0, equal_nan=True)
        for a, b in zip(found, expected, strict=True)
    )
