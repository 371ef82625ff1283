"""Refits that constrain one quantity: a parameter by its bounds, or a function by a spring.

Every array has a leading axis of paths. A path leads away from a best fit, on one side.
"""

import abc
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile.runners import OnHost
from jaxrig._fitting.inference.levels import Optimum
from jaxrig._fitting.inference.predictions import Quantity
from jaxrig._fitting.inputs.spec import Fields
from jaxrig._fitting.problems.batch import batched, on_host
from jaxrig._fitting.problems.problem import Problem
from jaxrig._fitting.solver.levenberg_marquardt import any_direction
from jaxrig._fitting.solver.quadratics import Orthogonal
from jaxrig._fitting.solver.search import Expansion, Search
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._parallel.inputs import Array

_SLACK = 0.1  # the stretch, as a share of a stride, that costs as much as the whole rise
_STIFFEST_STRIDE = 1e-3
_NUDGE = 0.01  # of the last move, by which a refit starts off a saddle or a flat spot
_LEAST_SLOPE = 1e-6  # of the deviance, as a share of the rise over a standard error


class Paths(NamedTuple):
    own: Fields
    """The fields of each one's problem that are not shared. They include its bounds."""
    optimum: Optimum
    side: np.ndarray
    """-1 or 1."""
    place: np.ndarray
    """Of the parameter that it follows, if it follows one."""


class Point(NamedTuple):
    """A point of a profile: the best fit in which the quantity has some value."""

    position: np.ndarray
    """That value times the side, so that it grows along the path."""
    scale: np.ndarray
    """The change of position that is expected to take the whole rise, from here."""
    values: np.ndarray
    deviance: np.ndarray
    has_converged: np.ndarray
    is_falling: np.ndarray
    """Whether the profile slopes down along the path."""
    heading: np.ndarray
    """What the next refit adds to `values` to start: for each unit of position, or as a nudge."""
    multiplier: np.ndarray
    """The Lagrange multiplier, as a share of the rise."""


@dataclasses.dataclass(frozen=True)
class Constraint(abc.ABC):
    shared: Problem

    @abc.abstractmethod
    def at_optimum(self, paths: Paths) -> Point: ...

    @abc.abstractmethod
    def refit(self, paths: Paths, last: Point, position: np.ndarray) -> Point:
        """The point at a position, or as near to it as can be reached from the last."""

    def limit(self, paths: Paths) -> np.ndarray:
        """The position beyond which the bounds are known to allow none."""
        return np.full(len(paths.side), np.inf)

    def settled(self, paths: Paths, last: Point) -> np.ndarray:
        """The position to which a path tends that can go no farther."""
        return last.position

    def _deviance(self, own: Fields, values: np.ndarray) -> np.ndarray:
        run, problem = on_host(self.shared, {**own, "start": values}, len(values))
        return np.asarray(problem.at_start(run).deviance)

    def solve(
        self, own: Fields, start: np.ndarray, spring: "_Spring | None" = None
    ) -> tuple[Search, np.ndarray]:
        """The search, and all parameters at its end."""
        run, problem = on_host(self.shared, {**own, "start": start}, len(start))
        search = jax.tree.map(np.asarray, problem.solve(run, penalty=spring)[0])
        return search, problem.whole(search.end, start)


class OnParameter(Constraint):
    """Holds the parameter at each path's `place`."""

    def at_optimum(self, paths: Paths) -> Point:
        """If the parameter is undetermined, its scale is a share of its value."""
        values, root, deviance, _ = paths.optimum
        best, row = _at(values, paths.place), _at(root, paths.place)
        error = np.linalg.norm(row, axis=1, keepdims=True)
        drift = paths.side[:, None] * np.einsum("nij,nj->ni", root, row / error) / error
        scale, heading = _first_positive(error[:, 0], abs(best) / 10), _finite(drift)
        return Point(paths.side * best, scale, values, deviance, *_flags(len(best), heading))

    def limit(self, paths: Paths) -> np.ndarray:
        lower, upper = (_at(x, paths.place) for x in paths.own["bounds"])
        return np.where(paths.side > 0, upper, -lower)

    def refit(self, paths: Paths, last: Point, position: np.ndarray) -> Point:
        value = (paths.side * position).astype(last.values.dtype)
        own, stride = holding(paths.own, paths.place, value), paths.side * value - last.position
        # Where parameters are almost collinear, the others must move too for a start to be valid.
        ahead = (last.values + stride[:, None] * last.heading).astype(value.dtype)
        ahead, behind = (np.clip(x, *own["bounds"]) for x in (ahead, last.values))
        first, second = (self._deviance(own, x) for x in (ahead, behind))
        is_ahead = (first <= second) | np.isnan(second)
        search, values = self.solve(own, np.where(is_ahead[:, None], ahead, behind))

        here, k = search.here, np.searchsorted(self.shared.layout.free, paths.place)
        length = np.linalg.norm(_at(here.quadratic.root.swapaxes(1, 2), k), axis=1)  # type: ignore[union-attr]
        noise = length * np.sqrt(here.unit) * np.finfo(values.dtype).eps ** 0.45
        has_converged = search.status == FitStatus.CONVERGED
        return last._replace(
            position=paths.side * value,
            values=values,
            deviance=here.deviance,
            has_converged=has_converged,
            is_falling=has_converged & (paths.side * _at(here.quadratic.descent, k) > noise),
            heading=_finite((values - last.values) / stride[:, None]),
        )


@dataclasses.dataclass(frozen=True)
class OnFunction(Constraint):
    """Pulls a function toward its position, by the method of the augmented Lagrangian.

    Wherever the spring comes to rest, the deviance is the least that the function's value there
    allows. The scale is measured afresh at each point, since a function may span many decades.
    """

    quantity: Quantity

    def at_optimum(self, paths: Paths) -> Point:
        values, _, deviance, _ = paths.optimum
        scale, nudge, nudged = self._surroundings(paths, values, np.ones(len(values)))
        best = self._measure(paths, values)[0]
        position = np.where(best == -np.inf, nudged, best)  # as of a logarithm on its bound
        return Point(position, scale, values, deviance, *_flags(len(values), nudge))

    def refit(self, paths: Paths, last: Point, position: np.ndarray) -> Point:
        slack = _SLACK * np.maximum(position - last.position, _STIFFEST_STRIDE * last.scale)
        anchor, start = position + last.multiplier * slack * slack, last.values + last.heading
        ends = paths.side * anchor, slack / np.sqrt(paths.optimum.rise)
        spring = _Spring(self.quantity, *batched([x.astype(start.dtype) for x in (start, *ends)]))
        search, values = self.solve(paths.own, start, spring)

        reached, errors = self._measure(paths, values)[0], _errors(paths)
        move = np.max(abs(values - last.values) / np.where(errors, errors, np.inf), axis=1)
        scale, nudge, _ = self._surroundings(paths, values, np.minimum(move, 1))
        multiplier = (anchor - reached) / slack / slack
        return Point(
            position=reached,
            scale=scale,
            values=values,
            deviance=self._deviance(paths.own, values),
            has_converged=search.status == FitStatus.CONVERGED,
            is_falling=multiplier * last.scale < -_LEAST_SLOPE,
            heading=nudge,
            multiplier=multiplier,
        )

    def settled(self, paths: Paths, last: Point) -> np.ndarray:
        """Parameters that have all but reached a bound are put on it."""
        (lower, upper), values = paths.own["bounds"], last.values
        near = np.finfo(values.dtype).eps ** 0.4 * _errors(paths)
        values = np.select([values - lower < near, upper - values < near], [lower, upper], values)
        return np.fmax(self._measure(paths, values)[0], last.position)

    def _measure(self, paths: Paths, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The position at these values, and its error from the parameters that are determined."""
        given = batched((values, _finite(paths.optimum.covariance_root)))
        value, error = self.quantity.spread(OnHost(len(values)), *given)
        return paths.side * np.asarray(value).ravel(), np.asarray(error).ravel()

    def _surroundings(
        self, paths: Paths, values: np.ndarray, move: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scale at the next start, the nudge that leads there, and the position there."""
        (lower, upper), root = paths.own["bounds"], _finite(paths.optimum.covariance_root)
        nudge = _NUDGE * move[:, None] * (root @ any_direction(values.shape[1]))
        is_inside = (lower < values + nudge) & (values + nudge < upper)
        start = np.clip(values + np.where(is_inside, nudge, -nudge), lower, upper)
        position, error = self._measure(paths, start := start.astype(values.dtype))
        return _first_positive(error, abs(position) / 10), start - values, position


class _Spring(NamedTuple):
    """The `Penalty` `((anchor - quantity) / slack) ** 2`."""

    quantity: Quantity
    start: Array
    """Of every parameter, for the fixed ones."""
    anchor: Array
    slack: Array

    def value(self, free: jax.Array) -> jax.Array:
        found = self.quantity.value(self.quantity.layout.put_free(free, self.start)).ravel()[0]
        return ((self.anchor - found) / self.slack) ** 2  # type: ignore[no-any-return]

    def added_to(self, expansion: Expansion, free: jax.Array) -> Expansion:
        value, slopes = self.quantity.linearise(self.quantity.layout.put_free(free, self.start))
        stretch, slopes = (self.anchor - value.ravel()[0]) / self.slack, slopes.ravel() / self.slack
        own = expansion.quadratic
        assert isinstance(own, Orthogonal)
        rows = jnp.vstack([jnp.c_[own.root, own.residual], jnp.r_[slopes, stretch]])
        terms = abs(stretch) * (abs(stretch) + abs(self.anchor) / self.slack)
        return expansion._replace(
            deviance=expansion.deviance + stretch**2,
            quadratic=Orthogonal.of(rows.T)._replace(descent=own.descent + slopes * stretch),
            rounding=expansion.rounding + 8 * jnp.finfo(free.dtype).eps * terms,
        )


def holding(own: Fields, place: np.ndarray, value: np.ndarray) -> Fields:
    """With both bounds of one parameter at a value."""
    is_held = np.arange(own["bounds"][0].shape[1]) == place[:, None]
    return {**own, "bounds": tuple(np.where(is_held, value[:, None], x) for x in own["bounds"])}


def _flags(count: int, heading: np.ndarray) -> tuple[np.ndarray, ...]:
    """The last fields of the `Point` at an optimum."""
    return np.ones(count, bool), np.zeros(count, bool), heading, np.zeros(count)


def _at(x: np.ndarray, places: np.ndarray) -> np.ndarray:
    return x[np.arange(len(x)), places]


def _errors(paths: Paths) -> np.ndarray:
    return np.linalg.norm(_finite(paths.optimum.covariance_root), axis=2)  # type: ignore[no-any-return]


def _finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0)


def _first_positive(*choices: np.ndarray) -> np.ndarray:
    """The first that is finite and above 0, or else 1."""
    return np.select([(x > 0) & (x < np.inf) for x in choices], choices, 1)
