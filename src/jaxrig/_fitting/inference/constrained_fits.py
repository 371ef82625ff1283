"""Refits in which one quantity is held at a given value. Each is a point of a profile likelihood.

A parameter is held by closing its bounds on the value, and a function of the parameters by the
augmented Lagrangian method.

A *path* follows the profile of one quantity away from one best fit, upward or downward. Many paths
are refitted together, so every array has a leading axis of paths. The *rise* is the increase in
deviance that defines the interval (see `levels`).
"""

import abc
import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile.runners import OnHost
from jaxrig._fitting.inference.levels import Optimum
from jaxrig._fitting.inference.predictions import Quantity
from jaxrig._fitting.inputs.spec import Fields
from jaxrig._fitting.problems.batch import batched, on_host
from jaxrig._fitting.problems.problem import Penalty, Problem
from jaxrig._fitting.solver.levenberg_marquardt import generic_direction
from jaxrig._fitting.solver.quadratics import QRForm
from jaxrig._fitting.solver.state import Expansion, SearchState
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._support.type_aliases import Array

_PENALTY_WIDTH = 0.1  # the violation, as a fraction of the step, whose penalty equals the rise
_MIN_PENALTY_STEP = 1e-3  # in units of `Point.scale`; a shorter step gets no stiffer a penalty
_PERTURBATION = 0.01  # a fraction of the last move, to start a refit off a saddle or a plateau
_MIN_SLOPE = 1e-6  # a smaller slope counts as flat, in units of the rise per `Point.scale`


class Paths(NamedTuple):
    """A batch of paths: the problem, the best fit and the direction of each."""

    own: Fields
    """The fields of each path's problem that are not shared. These always include the bounds."""
    optimum: Optimum
    side: np.ndarray
    """-1 for a path toward the lower endpoint, and 1 for one toward the upper."""
    place: np.ndarray
    """The index of the profiled parameter. It is unused when a function is profiled."""


class Point(NamedTuple):
    """A point of a profile: the best fit in which the quantity has a given value."""

    position: np.ndarray
    """The quantity's value times the path's side, so that it grows along the path."""
    scale: np.ndarray
    """The change of position over which the deviance is expected to climb by the whole rise."""
    values: np.ndarray
    """The vector of all parameters."""
    deviance: np.ndarray
    has_converged: np.ndarray
    is_falling: np.ndarray
    """Whether the profile slopes down along the path."""
    direction: np.ndarray
    """The offset from `values` to the next refit's start.

    For a parameter it is per unit of position. For a function it is a small perturbation.
    """
    multiplier: np.ndarray
    """The current estimate of the Lagrange multiplier, in units of the rise."""

    @classmethod
    def first(
        cls, position: np.ndarray, scale: np.ndarray, optimum: Optimum, direction: np.ndarray
    ) -> Self:
        """Return the point at which each path begins."""
        true, zeros = np.ones(len(position), bool), np.zeros(len(position))
        return cls(position, scale, optimum.values, optimum.deviance, true, ~true, direction, zeros)


@dataclasses.dataclass(frozen=True)
class Constraint(abc.ABC):
    """A way to hold the profiled quantity at a value while the deviance is minimised."""

    shared: Problem

    @abc.abstractmethod
    def at_optimum(self, paths: Paths) -> Point:
        """Return the first point of each path, at its best fit."""

    @abc.abstractmethod
    def refit(self, paths: Paths, last: Point, position: np.ndarray) -> Point:
        """Return the point at `position`, or the nearest one that can be reached from `last`."""

    def limit(self, paths: Paths) -> np.ndarray:
        """Return the farthest position that the bounds allow, or infinity if that is unknown."""
        return np.full(len(paths.side), np.inf)

    def final_position(self, paths: Paths, last: Point) -> np.ndarray:
        """Return the position to report for a path that cannot advance beyond `last`."""
        return last.position

    def _deviance(self, own: Fields, values: np.ndarray) -> np.ndarray:
        run, problem = on_host(self.shared, {**own, "start": values}, len(values))
        return np.asarray(problem.at_start(run).deviance)

    def solve(
        self, own: Fields, start: np.ndarray, penalty: Penalty | None = None
    ) -> tuple[SearchState, np.ndarray]:
        """Refit from `start`, and return the solver's final state and all the parameters."""
        run, problem = on_host(self.shared, {**own, "start": start}, len(start))
        search = jax.tree.map(np.asarray, problem.solve(run, penalty=penalty)[0])
        return search, problem.whole(search.end, start)


class ParameterConstraint(Constraint):
    """Holds the parameter at each path's `place`, by setting both of its bounds to the value."""

    def at_optimum(self, paths: Paths) -> Point:
        """Start along the tangent that the covariance gives.

        An undetermined parameter has no standard error, so its scale is a tenth of its value.
        """
        values, root = paths.optimum.values, paths.optimum.covariance_root
        best, row = _at(values, paths.place), _at(root, paths.place)
        error = np.linalg.norm(row, axis=1, keepdims=True)
        tangent = paths.side[:, None] * np.einsum("nij,nj->ni", root, row / error) / error
        scale, direction = _first_positive(error[:, 0], abs(best) / 10), _finite(tangent)
        return Point.first(paths.side * best, scale, paths.optimum, direction)

    def limit(self, paths: Paths) -> np.ndarray:
        lower, upper = (_at(x, paths.place) for x in paths.own["bounds"])
        return np.where(paths.side > 0, upper, -lower)

    def refit(self, paths: Paths, last: Point, position: np.ndarray) -> Point:
        value = (paths.side * position).astype(last.values.dtype)
        own = hold_parameter(paths.own, paths.place, value)
        step = paths.side * value - last.position
        # Where parameters are almost collinear, the others must move too for a start to be valid.
        extrapolated = (last.values + step[:, None] * last.direction).astype(value.dtype)
        extrapolated, previous = (np.clip(x, *own["bounds"]) for x in (extrapolated, last.values))
        first, second = (self._deviance(own, x) for x in (extrapolated, previous))
        extrapolates = (first <= second) | np.isnan(second)
        search, values = self.solve(own, np.where(extrapolates[:, None], extrapolated, previous))

        # The profile's slope is the deviance's partial derivative by the held parameter.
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
            direction=_finite((values - last.values) / step[:, None]),
        )


@dataclasses.dataclass(frozen=True)
class FunctionConstraint(Constraint):
    """Pulls a function `g` of the parameters toward a target, by the augmented Lagrangian method.

    Each refit minimises `deviance + rise * ((centre - g) / width)**2`. The centre is the target
    shifted by `multiplier * width**2`, and the refit then updates the multiplier. The target need
    not be met exactly: wherever the refit ends, its deviance is the least that this value of `g`
    allows. The scale is measured again at each point, since a function may span many decades.
    """

    quantity: Quantity

    def at_optimum(self, paths: Paths) -> Point:
        values = paths.optimum.values
        scale, offset, perturbed = self._perturb(paths, values, np.ones(len(values)))
        best = self._position_and_error(paths, values)[0]
        position = np.where(best == -np.inf, perturbed, best)  # as for log(p) at a bound of 0
        return Point.first(position, scale, paths.optimum, offset)

    def refit(self, paths: Paths, last: Point, position: np.ndarray) -> Point:
        step = np.maximum(position - last.position, _MIN_PENALTY_STEP * last.scale)
        width = _PENALTY_WIDTH * step
        centre, start = position + last.multiplier * width * width, last.values + last.direction
        fields = start, paths.side * centre, width / np.sqrt(paths.optimum.rise)
        penalty = _Penalty(self.quantity, *batched([x.astype(start.dtype) for x in fields]))
        search, values = self.solve(paths.own, start, penalty)

        reached, errors = self._position_and_error(paths, values)[0], _errors(paths)
        move = np.max(abs(values - last.values) / np.where(errors, errors, np.inf), axis=1)
        scale, offset, _ = self._perturb(paths, values, np.minimum(move, 1))
        multiplier = (centre - reached) / width / width
        return Point(
            position=reached,
            scale=scale,
            values=values,
            deviance=self._deviance(paths.own, values),
            has_converged=search.status == FitStatus.CONVERGED,
            is_falling=multiplier * last.scale < -_MIN_SLOPE,
            direction=offset,
            multiplier=multiplier,
        )

    def final_position(self, paths: Paths, last: Point) -> np.ndarray:
        """Return the position after moving parameters that are almost on a bound onto it."""
        (lower, upper), values = paths.own["bounds"], last.values
        near = np.finfo(values.dtype).eps ** 0.4 * _errors(paths)
        values = np.select([values - lower < near, upper - values < near], [lower, upper], values)
        return np.fmax(self._position_and_error(paths, values)[0], last.position)

    def _position_and_error(self, paths: Paths, values: Array) -> tuple[np.ndarray, np.ndarray]:
        """Return the position at `values`, and its error from the determined parameters."""
        given = batched((values, _finite(paths.optimum.covariance_root)))
        value, error = self.quantity.value_and_error(OnHost(len(values)), *given)
        return paths.side * np.asarray(value).ravel(), np.asarray(error).ravel()

    def _perturb(
        self, paths: Paths, values: np.ndarray, move: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Perturb `values` within the bounds, and return the scale, the offset and the position.

        `move` is the size of the last move in standard errors, and at most 1.
        """
        (lower, upper), root = paths.own["bounds"], _finite(paths.optimum.covariance_root)
        offset = _PERTURBATION * move[:, None] * (root @ generic_direction(values.shape[1]))
        is_inside = (lower < values + offset) & (values + offset < upper)
        start = np.clip(values + np.where(is_inside, offset, -offset), lower, upper)
        position, error = self._position_and_error(paths, start := start.astype(values.dtype))
        return _first_positive(error, abs(position) / 10), start - values, position


class _Penalty(NamedTuple):
    """The quadratic penalty `((centre - quantity) / width) ** 2`, added as one more residual."""

    quantity: Quantity
    start: Array
    """The vector of all parameters, which supplies the fixed ones."""
    centre: Array
    width: Array

    def value(self, free: jax.Array) -> jax.Array:
        found = self.quantity.value(self.quantity.layout.put_free(free, self.start)).ravel()[0]
        return ((self.centre - found) / self.width) ** 2  # type: ignore[no-any-return]

    def added_to(self, expansion: Expansion, free: jax.Array) -> Expansion:
        value, slopes = self.quantity.linearise(self.quantity.layout.put_free(free, self.start))
        violation = (self.centre - value.ravel()[0]) / self.width
        slopes = slopes.ravel() / self.width
        own = expansion.quadratic
        assert isinstance(own, QRForm)
        rows = jnp.vstack([jnp.c_[own.root, own.residual], jnp.r_[slopes, violation]])
        terms = abs(violation) * (abs(violation) + abs(self.centre) / self.width)
        return expansion._replace(
            deviance=expansion.deviance + violation**2,
            quadratic=QRForm.of(rows.T)._replace(descent=own.descent + slopes * violation),
            rounding=expansion.rounding + 8 * jnp.finfo(free.dtype).eps * terms,
        )


def hold_parameter(own: Fields, place: np.ndarray, value: np.ndarray) -> Fields:
    """Return the fields with both bounds of each path's parameter `place` set to `value`."""
    is_held = np.arange(own["bounds"][0].shape[1]) == place[:, None]
    return {**own, "bounds": tuple(np.where(is_held, value[:, None], x) for x in own["bounds"])}


def _at(x: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return `x[i, places[i]]` for each path `i`."""
    return x[np.arange(len(x)), places]


def _errors(paths: Paths) -> np.ndarray:
    """Return the parameters' errors at the interval's level, with 0 for undetermined ones."""
    return np.linalg.norm(_finite(paths.optimum.covariance_root), axis=2)  # type: ignore[no-any-return]


def _finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0)


def _first_positive(*choices: np.ndarray) -> np.ndarray:
    """Return, elementwise, the first choice that is finite and positive, or else 1."""
    return np.select([(x > 0) & (x < np.inf) for x in choices], choices, 1)
