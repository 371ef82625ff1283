"""Refuses a fit whose data hold an index past the end of a parameter, which JAX would clamp."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile import routines
from jaxrig._fitting.options import inherited
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.problem import Problem
from jaxrig._fitting.problems.regression import Regression
from jaxrig._parallel import frozen, overruns, traces
from jaxrig._parallel.frozen import Frozen
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array

_SETS_CHECKED = 8  # this many are enough if all sets have the same indices


def checked(batch: Batch) -> Batch:
    """Refuse an overrun in a fit. Under `jit`, return a problem that then fails with a status."""
    if not (batch.size and overruns.may_look_up(batch.shared)):
        return batch
    if jax_internals.is_transforming():
        return batch if batch.shape else Batch(_failing_on_overrun(batch.shared))
    some = batch
    if batch.shape:
        some = dataclasses.replace(batch.flat(), options=inherited(batch.options))
        some = some if {"x", "weights", "data"} & batch.own.keys() else some[:_SETS_CHECKED]
    with traces.nested(bool(batch.shape)):
        deviance = _frozen_deviance(some[0].shared)
    name = "model" if isinstance(batch.shared, Regression) else "nll"
    overruns.refuse(deviance, 1, functools.partial(some.map, _deviance_near_start, ()), name)
    return batch


def _failing_on_overrun(problem: Problem) -> Problem:
    """Put NaN into a traced problem if shifting its clamped look-ups changes the deviance."""
    deviance = _frozen_deviance(problem)
    if not (lookups := overruns.lookups_in(deviance.computation, 1)):
        return problem
    with routines.own_settings():
        plain, other = (
            _deviance_near_start(problem, overruns.shifted(deviance, lookups, x))
            for x in (0, overruns.SHIFTS[0])
        )
        has_overrun = jnp.abs(other - plain) > jnp.finfo(plain.dtype).eps ** 0.5 * jnp.abs(plain)
        field = "y" if isinstance(problem, Regression) else "start"
        poisoned = jnp.where(has_overrun, np.nan, getattr(problem, field))
    return dataclasses.replace(problem, **{field: poisoned})  # type: ignore[arg-type]


def _frozen_deviance(problem: Problem) -> Frozen:
    with routines.own_settings():
        return frozen.freeze(_deviance, problem, problem.layout.vector_type)


def _deviance(problem: Problem, values: jax.Array) -> jax.Array:
    return dataclasses.replace(problem, start=values).deviance(problem.free(values))


def _deviance_near_start(problem: Problem, deviance: Frozen) -> Array:
    """Return the deviance just off the start, where no amplitude of 0 hides part of the model."""
    start = jnp.asarray(problem.start)
    moved = start + 0.01 * jnp.where(start == 0, 1, start)
    moved = moved if problem.bounds is None else jnp.clip(moved, *problem.bounds)
    return deviance(problem, problem.whole(problem.free(moved), start))
