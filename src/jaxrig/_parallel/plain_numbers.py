"""Finds the numbers in `args` that `fn` must get as they are, and not as tracers.

A number is traced where it can be, so that a new value needs no compiling. It is *plain* if `fn`
would otherwise fail, or would compute something else than it does in a Python loop.
"""

import contextlib
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxrig import _jax_internals
from jaxrig._jaxpr import tracing
from jaxrig._jaxpr.key_arrays import is_key_array
from jaxrig._jaxpr.reachable import Walk
from jaxrig._jaxpr.tracing import Traced
from jaxrig._parallel.inputs import Array, Job

_MOST_TRIED_SINGLY = 12  # each takes a trace
# On Python's ints and bools: `10**-n` is a float, `2**n` never overflows, and `a + b` may be 2.
_UNLIKE_PYTHON = frozenset(("integer_pow", "mul", "or", "pow", "shift_left"))


def candidates(job: Job) -> list[int]:
    """The places in `broadcast_args` of the numbers that could be plain and are not."""

    def is_number(x: Array) -> bool:
        return not (np.ndim(x) or isinstance(x, jax.core.Tracer) or is_key_array(x))

    return [i for i, x in enumerate(job.broadcast_args) if is_number(x) and i not in job.plain]


def needed_to_trace(job: Job, types: tuple[Any, ...]) -> tuple[int, ...]:
    """The fewest numbers that let `fn` be traced. If all are not enough, its error is raised."""
    places = candidates(job)
    _attempt(job, types, needed := set(places))
    groups = [{place} for place in places]
    if len(groups) > _MOST_TRIED_SINGLY:
        floats = set(_of_kinds(job, "fc"))
        groups = [floats, needed - floats]
    for group in groups:
        if group < needed:
            with contextlib.suppress(Exception):
                _attempt(job, types, needed - group)
                needed -= group
    return tuple(needed)


def needed_to_agree(job: Job, types: tuple[Any, ...], traced: Traced) -> tuple[int, ...]:
    """The numbers with which a trace that has succeeded may differ from a Python loop."""
    if traced.tested_kinds is None or not candidates(job):
        return ()
    if places := {*_of_kinds(job, traced.tested_kinds), *_in_integer_arithmetic(job, traced)}:
        try:
            _attempt(job, types, places)
        except OverflowError:  # traced, the integer would wrap around in silence
            raise
        except Exception:  # `fn` may use an array's methods on one
            return ()
    return tuple(places)


def eager_forms(job: Job) -> list[Job]:
    """The job with each choice of plain numbers that is worth trying where there is no trace."""
    places = candidates(job)
    ints = [i for i in places if type(job.broadcast_args[i]) is int]
    likely = {*ints, *_of_kinds(job, Walk(job.fn).tested_kinds)} if places else set()
    return list(map(job.with_plain, dict.fromkeys(map(frozenset, (likely, (), places)))))


def _of_kinds(job: Job, kinds: Collection[str]) -> list[int]:
    """The candidates whose `dtype.kind` is one of these. A JAX array stays what it is."""
    numbers = ((i, job.broadcast_args[i]) for i in candidates(job))
    return [
        i for i, x in numbers if not isinstance(x, jax.Array) and np.asarray(x).dtype.kind in kinds
    ]


def _attempt(job: Job, types: tuple[Any, ...], places: Collection[int]) -> None:
    tracing.attempt(job.with_plain(places).call, types, job.fn)


def _in_integer_arithmetic(job: Job, traced: Traced) -> set[int]:
    """The places of the ints and bools that meet in `_UNLIKE_PYTHON`, or count a loop's steps."""
    inputs = traced.jaxpr.invars[len(traced.captured) + len(job.items) :]
    # For each integer that follows from Python's numbers alone, the places of those.
    sources: dict[Any, set[int]] = {
        inputs[i]: {i} for i in candidates(job) if isinstance(job.broadcast_args[i], int)
    }
    found, inverted = set[int](), set[int]()
    for eqn in traced.jaxpr.eqns if sources else ():
        operands = [x for x in eqn.invars if not isinstance(x, Literal)]
        places: set[int] = set().union(*(sources.get(x, ()) for x in operands))
        if eqn.primitive is jax.lax.while_p and _jax_internals.is_transforming():
            found |= places  # with plain bounds, a `fori_loop` has a reverse derivative
        elif all(x in sources for x in operands) and _gives_integers(eqn):
            sources |= dict.fromkeys(eqn.outvars, places)
            is_scaling = eqn.primitive is jax.lax.mul_p and len(operands) == 1
            found |= places if eqn.primitive.name in _UNLIKE_PYTHON and not is_scaling else set()
            inverted |= places if eqn.primitive is jax.lax.not_p else set()
    return found - inverted  # `~True` is -2 in Python, which nobody means


def _gives_integers(eqn: JaxprEqn) -> bool:
    avals: list[Any] = [y.aval for y in eqn.outvars]
    return all(getattr(y, "shape", None) == () and y.dtype in (bool, "i4", "i8") for y in avals)
