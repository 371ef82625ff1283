"""The profile-likelihood contour of two parameters.

It is cut into slices across the first one's interval, and the second is profiled within each. So it
follows a curved valley, and ends at a bound just as an interval does.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting import calls, many, profiles
from jaxrig._fitting.descriptions import About
from jaxrig._fitting.problems import Estimate, Problem
from jaxrig._fitting.profiles import Optimum
from jaxrig._fitting.solver.linear_algebra import times
from jaxrig._hardware import memory
from jaxrig._parallel import api as parallel
from jaxrig._parallel.inputs import Array
from jaxrig._parallel.options import as_count

_TIP = 1e-4  # a slice with less than this share of the rise left is a point


def contour(
    problem: Problem, estimate: Estimate, about: About, names: Any, level: float, points: int
) -> np.ndarray:
    points = as_count("points", points, least=5)
    memory.require(points * (problem.start.nbytes + 64), f"{points:,} points", "Lower points.")
    first, second = (profiles.place_of(about.layout, name, "contour") for name in names)
    if first == second:
        raise ValueError(f"{names[0]!r} and {names[1]!r} are one parameter. A contour needs two.")
    optimum = profiles.optimum_of(estimate, about, level, dimensions=2)
    tips = jax.device_get(calls.once(profiles.interval, problem, optimum, first))
    if not np.isfinite(tips.end).all():
        raise ValueError(
            f"At this level {names[0]!r} runs from {tips.end[0]} to {tips.end[1]}, so the contour "
            "does not close. Give it bounds, or lower the level."
        )
    # A tip on a bound is an edge, and has a corner on each branch.
    is_edge = tips.end == (np.asarray(problem.bounds)[:, first] if problem.bounds else np.nan)
    below = np.linspace(0, np.pi, points // 2, endpoint=is_edge[1])
    above = np.linspace(np.pi, 0, (points - 1) // 2, endpoint=is_edge[0])
    shares = (1 - np.cos(np.r_[below, above])) / 2  # even in angle on an ellipse
    cuts = np.clip((1 - shares) * tips.end[0] + shares * tips.end[1], *tips.end)
    known = np.array([tips.values[0], optimum.values, tips.values[1]])
    starts = np.transpose([np.interp(cuts, known[:, first], column) for column in known.T])
    items = cuts, starts, np.repeat([-1, 1], [len(below), len(above)])
    args, options = (problem, optimum, first, second), many.options_for(problem, {})
    with calls.solving():
        ends, lowest = jax.device_get(parallel.map(_in_slice, items, args=args, **options))
    profiles.warn_of_a_lower_minimum(min(lowest.min(), tips.lowest.min()), optimum, names)
    if not np.isfinite(ends).all():
        raise ValueError(
            f"At {names[0]} = {cuts[~np.isfinite(ends)][0]:.6g} the contour does not close, or its "
            f"refits fail, along {names[1]!r}. Give that bounds, or lower the level."
        )
    found = np.column_stack([cuts, ends]).astype(ends.dtype)
    return np.vstack([found, found[0]])


def _in_slice(
    item: Any, problem: Problem, optimum: Optimum, first: Array, second: Array
) -> tuple[jax.Array, jax.Array]:
    cut, start, side = item
    held = profiles.holding(problem, first, cut, start)
    search = held.solve(problem.max_steps)
    rise = optimum.rise - (search.here.deviance - optimum.deviance)
    root = jnp.asarray(optimum.covariance_root)
    along = root[first] / jnp.linalg.norm(root[first])
    floor = Optimum(
        values=held.whole(search.end, held.start),
        covariance_root=root - jnp.outer(times(root, along), along),
        deviance=search.here.deviance,
        rise=jnp.where(rise < _TIP * optimum.rise, 0, rise),
    )
    found = profiles.end(held, floor, second, side)
    return found.end, found.lowest
