"""The profile-likelihood contour of two parameters.

The first parameter's interval is cut into slices, and the second parameter is profiled within each
slice. So the contour follows a curved valley, and ends at a bound just as an interval does.
"""

from typing import Any

import numpy as np

from jaxrig._fitting.inference import endpoints, profiles
from jaxrig._fitting.inference.constrained_fits import ParameterConstraint, Paths, hold_parameter
from jaxrig._fitting.inference.levels import Optimum
from jaxrig._fitting.problems.batch import Batch
from jaxrig._hardware import memory
from jaxrig._parallel.options import as_count

_TIP = 1e-4  # a slice with less than this fraction of the rise left is a single point


def contour(batch: Batch, optimum: Optimum, names: Any, points: int) -> np.ndarray:
    """Return `points` rows along the closed contour of the two named parameters of a single fit."""
    points, constraint = as_count("points", points, least=5), ParameterConstraint(batch.shared)
    memory.require(points * (optimum.values.nbytes + 64), f"{points:,} points", "Lower points.")
    first, second = (profiles.place_of(batch.shared.layout, name, "contour") for name in names)
    if first == second:
        raise ValueError(f"{names[0]!r} and {names[1]!r} are one parameter. A contour needs two.")

    def paths(sides: np.ndarray) -> Paths:
        sets = np.zeros(len(sides), int)
        return profiles.paths_of(batch, optimum, sets, sets + first, sides)

    tips = endpoints.find(constraint, both := paths(np.array([-1, 1], np.int8)))
    if not np.isfinite(tips.value).all():
        raise ValueError(
            f"At this level {names[0]!r} runs from {tips.value[0]} to {tips.value[1]}, so the "
            "contour does not close. Give it bounds, or lower the level."
        )
    # A tip on a bound is an edge, and has a corner on each branch.
    is_edge = tips.value == both.side * constraint.limit(both)
    below = np.linspace(0, np.pi, points // 2, endpoint=is_edge[1])
    above = np.linspace(np.pi, 0, (points - 1) // 2, endpoint=is_edge[0])
    fractions = (1 - np.cos(np.r_[below, above])) / 2  # even in angle on an ellipse
    cuts = np.clip((1 - fractions) * tips.value[0] + fractions * tips.value[1], *tips.value)
    known = np.array([tips.values[0], optimum.values, tips.values[1]])
    starts = np.transpose([np.interp(cuts, known[:, first], column) for column in known.T])
    cuts, starts = cuts.astype(known.dtype), starts.astype(known.dtype)
    sides = np.repeat(both.side, [len(below), len(above)])

    parts = [
        endpoints.find(
            constraint,
            _paths_within_slices(constraint, paths(sides[k]), cuts[k], starts[k], second),
        )
        for k in profiles.slices(batch, len(cuts))
    ]
    optimum.warn_if_above(min(x.lowest.min() for x in (tips, *parts)), repr(names))
    if not np.isfinite(ends := np.concatenate([x.value for x in parts])).all():
        raise ValueError(
            f"At {names[0]} = {cuts[~np.isfinite(ends)][0]:.6g} the contour does not close, or its "
            f"refits fail, along {names[1]!r}. Give that bounds, or lower the level."
        )
    found = np.column_stack([cuts, ends])
    return np.vstack([found, found[0]])


def _paths_within_slices(
    constraint: ParameterConstraint, paths: Paths, cuts: np.ndarray, starts: np.ndarray, place: int
) -> Paths:
    """Return the paths of the parameter at `place`, each from the minimum of its slice.

    The first parameter is held at `cuts`, which uses up part of the rise.
    """
    own, (_, root, deviance, rise) = hold_parameter(paths.own, paths.place, cuts), paths.optimum
    found, values = constraint.solve(own, np.clip(starts, *own["bounds"]))
    remaining = 1 - (found.here.deviance - deviance) / rise
    remaining = np.where(remaining < _TIP, 0, remaining)
    with np.errstate(all="ignore"):  # condition the covariance on the first parameter
        along = root[0, paths.place[0]] / np.linalg.norm(root[0, paths.place[0]])
        root = (root - np.outer(root[0] @ along, along)) * np.sqrt(remaining)[:, None, None]
    floor = Optimum(values, root, found.here.deviance, remaining * rise)
    return Paths(own, floor, paths.side, np.full_like(paths.place, place))
