"""Refuses an index in the data that runs past the end of a parameter, which JAX would clamp.

Only an index that changes the log-likelihood counts, so a masked point may hold any.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig import _jax_internals
from jaxrig._compile import executables
from jaxrig._fitting import calls, many
from jaxrig._fitting.many import Sets, Source
from jaxrig._fitting.problems import Problem
from jaxrig._fitting.regression import Regression
from jaxrig._inputs import indices
from jaxrig._parallel import frozen, traces
from jaxrig._parallel.frozen import Computation, Frozen
from jaxrig._parallel.inputs import Array

Evaluate = Callable[[Frozen], Array]
"""Gives the values of one form of a function. It may be compiled."""

Checked = TypeVar("Checked", Problem, Sets)

# Relative to the clamped value. The large shift passes a threshold that hides the small one.
_SHIFTS = (0.05, 1000.0)
_SETS_CHECKED = 8  # if all have the same indices


def refuse(fn: Frozen, parameters: int, evaluate: Evaluate, name: str) -> None:
    """Raise if a clamped index changes the values of `fn`, whose last inputs are `parameters`."""
    has_lookups, test = _quick_test(fn.computation, parameters)
    if not has_lookups or (test and not np.any(evaluate(Frozen(fn.captured, test)))):
        return

    def matter(lookups: Sequence[Any]) -> bool:
        plain = np.asarray(evaluate(_shifted(fn, lookups, 0)))
        others = (np.asarray(evaluate(_shifted(fn, lookups, shift))) for shift in _SHIFTS)
        return any((np.isfinite(x) & (x != plain)).any() for x in others)

    lookups = _lookups(fn.computation, parameters)
    if matter(lookups):
        culprits = (lookup for lookup in lookups[:-1] if matter([lookup]))
        raise indices.refusal(next(culprits, lookups[-1]), name)


def may_look_up(tree: Any) -> bool:
    """Whether any frozen function in a tree has an operation that takes an index."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, Frozen))
    costs = (node.computation.cost for node in nodes if isinstance(node, Frozen))
    return any(cost.primitives & indices.PRIMITIVES for cost in costs)


def checked(source: Checked) -> Checked:
    """Refuse an overrun in a fit. Under `jit`, return a problem that then fails with a status."""
    shared = many.shared_by(source)
    if not may_look_up(shared) or (isinstance(source, Sets) and not math.prod(source.shape)):
        return source
    if _jax_internals.is_transforming():
        return source if isinstance(source, Sets) else _failing_on_overrun(source)
    some: Source = source
    if isinstance(source, Sets):
        some = dataclasses.replace(source, shape=(math.prod(source.shape),))
        some = dataclasses.replace(some, options=calls.for_later(source.options))
        some = some if {"x", "weights", "data"} & source.own.keys() else some[:_SETS_CHECKED]
    with traces.nested(isinstance(source, Sets)):
        deviance = _frozen_deviance(some[0] if isinstance(some, Sets) else some)  # type: ignore[arg-type]
    name = "model" if isinstance(shared, Regression) else "nll"
    if isinstance(some, Sets):
        refuse(deviance, 1, functools.partial(some.map, _near_the_start, ()), name)
    else:
        refuse(deviance, 1, functools.partial(calls.once_only, _near_the_start, some), name)
    return source


def _failing_on_overrun(problem: Problem) -> Problem:
    deviance = _frozen_deviance(problem)
    if not (lookups := _lookups(deviance.computation, 1)):
        return problem
    with calls.solving():
        plain, other = (
            _near_the_start(problem, _shifted(deviance, lookups, x)) for x in (0, _SHIFTS[0])
        )
        overruns = jnp.abs(other - plain) > jnp.finfo(plain.dtype).eps ** 0.5 * jnp.abs(plain)
        field = "y" if isinstance(problem, Regression) else "start"
        spoilt = jnp.where(overruns, np.nan, getattr(problem, field))
    return dataclasses.replace(problem, **{field: spoilt})  # type: ignore[arg-type]


def _frozen_deviance(problem: Problem) -> Frozen:
    with calls.solving():
        return frozen.freeze(_deviance, problem, problem.layout.vector_type)


def _deviance(problem: Problem, values: jax.Array) -> jax.Array:
    return dataclasses.replace(problem, start=values).deviance(problem.free(values))


def _near_the_start(problem: Problem, deviance: Frozen) -> Array:
    """At the start itself, an amplitude of 0 could hide a part of the model."""
    start = jnp.asarray(problem.start)
    moved = start + 0.01 * jnp.where(start == 0, 1, start)
    moved = moved if problem.bounds is None else jnp.clip(moved, *problem.bounds)
    return deviance(problem, problem.whole(problem.free(moved), start))


def _lookups(computation: Computation, parameters: int) -> list[Any]:
    count = len(computation.jaxpr.invars)
    return indices.lookups(computation.jaxpr, [i >= count - parameters for i in range(count)])


def _shifted(fn: Frozen, lookups: Sequence[Any], shift: float) -> Frozen:
    return fn.rewritten(indices.shifted(fn.computation.jaxpr, lookups, shift))


@executables.cached
def _quick_test(computation: Computation, parameters: int) -> tuple[bool, Computation | None]:
    """Whether it has lookups, and if it can be had, a function that says whether any overruns."""
    lookups = _lookups(computation, parameters)
    test = indices.any_overrun(computation.jaxpr, lookups) if lookups else None
    return bool(lookups), None if test is None else Frozen([], computation).rewritten(
        test
    ).computation
