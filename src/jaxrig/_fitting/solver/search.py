"""The state of a search for the least deviance, which the solver's parts share."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting.solver.quadratics import Quadratic
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import arrays
from jaxrig._parallel.inputs import Array

T = TypeVar("T")
Bounds = tuple[jax.Array, jax.Array] | None

RUNNING = -1
# In units of deviance: a change too small to trust, and a minimum found to a hundredth of a sigma.
SLIGHT, NEAR = 1e-6, 1e-4
MISSCALED = 10  # a parameter that must grow by this factor was started at the wrong magnitude


class Hessian(NamedTuple):
    """The Hessian `H` of half the deviance, in a basis in which rounding spares all of it."""

    matrix: Array
    """`basis' H basis`."""
    basis: Array
    inverse_basis: Array
    scale: Array
    """The size against which each row and column of `matrix` is large or small."""


class Refinement(NamedTuple):
    """How Newton's method is to compute its next Hessian. `hessians` says why it may take two."""

    basis: Array
    inverse_basis: Array
    has_effect: Array
    """Which parameters had any in the first pass."""
    is_second_pass: Array
    first_deviance: Array
    """Its size at the start of the fit."""


class Expansion(NamedTuple):
    """The deviance near a point."""

    deviance: Array
    quadratic: Quadratic
    unit: Array
    """The rise of the deviance over one standard error."""
    rounding: Array
    """The error of the deviance."""
    hessian: Hessian | None = None
    is_floored: Array = np.False_
    """Whether a point that is all but certain may have been given less than its information."""

    def last_place(self, point: Array) -> jax.Array:
        """How far the deviance rises if these parameters change in their last digit."""
        return jnp.sum((jnp.finfo(point.dtype).eps * point * self.quadratic.lengths) ** 2)

    def cancellation(self, point: Array) -> jax.Array:
        """The noise in the deviance of a model whose large terms cancel."""
        return jnp.minimum(8 * jnp.sqrt(self.last_place(point) * self.unit), self.unit)


class Search(NamedTuple):
    start: Array
    point: Array
    here: Expansion
    trial: Array
    """The point to try next, or once the search has ended, its end."""
    status: Array
    steps: Array
    damping: Array
    growth: Array
    """The damping's factor at the next rejection."""
    steepest: Array
    """The greatest length that each column of the Jacobian has had, relative to the residuals."""
    first_lengths: Array
    """Those at the start."""
    least_predicted_reduction: Array
    idle_steps: Array
    is_fading: Array
    """Whether the curvature vanishes as the slope does, so that there is no proper minimum."""
    is_misscaled: Array
    """Whether the search has stopped at its start, which `restarts` is to rescale."""
    needs_review: Array
    """Whether it has reached an end that `restarts` must examine."""
    restarts: Array
    refinement: Refinement | None

    @property
    def is_running(self) -> Array:
        return self.status == RUNNING

    @property
    def end(self) -> Array:
        return self.trial

    def with_quadratic(self, quadratic: Quadratic) -> "Search":
        return self._replace(here=self.here._replace(quadratic=quadratic))


def begin(start: Array, form: type[Quadratic], *, has_hessian: bool = False) -> Search:
    """The start is the first trial, so that the function is compiled once. It runs no JAX."""
    size, number = start.shape[-1], start.dtype.type
    hessian = refinement = None
    if has_hessian:
        square, identity = np.zeros((size, size), number), np.eye(size, dtype=number)
        hessian = Hessian(square, square, square, square[0])
        refinement = Refinement(identity, identity, np.ones(size, bool), np.False_, number(0))
    return Search(
        start=start,
        point=start,
        here=Expansion(number(np.inf), form.zeros(size, number), number(0), number(0), hessian),
        trial=start,
        status=np.int32(RUNNING),
        steps=np.int32(-1),
        damping=number(0),
        growth=number(2),
        steepest=np.zeros(size, number),
        first_lengths=np.zeros(size, number),
        least_predicted_reduction=number(np.inf),
        idle_steps=np.int32(0),
        is_fading=np.False_,
        is_misscaled=np.False_,
        needs_review=np.False_,
        restarts=np.int32(0),
        refinement=refinement,
    )


def relative_error(dtype: Any, noise: Array | None) -> Array:
    """Of the user's function: the rounding of its type, or the noise of a black box."""
    eps = jnp.finfo(dtype).eps
    return eps if noise is None else jnp.maximum(eps, noise)


def choose(condition: Array, a: T, b: T) -> T:
    """`a` if the condition holds and `b` if not, for two pytrees of one structure."""
    chosen: T = jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), a, b)
    return chosen


def on_bound(point: jax.Array, bounds: Bounds) -> jax.Array:
    if bounds is None:
        return jnp.zeros(point.shape, bool)
    return (point <= bounds[0]) | (point >= bounds[1])


def held(point: jax.Array, descent: jax.Array, bounds: Bounds) -> jax.Array:
    """Which parameters are on a bound and pressed against it."""
    if bounds is None:
        return jnp.zeros(point.shape, bool)
    return ((point <= bounds[0]) & (descent <= 0)) | ((point >= bounds[1]) & (descent >= 0))


def room_along(
    point: jax.Array, direction: jax.Array, bounds: Bounds
) -> tuple[jax.Array, jax.Array]:
    """The least and the greatest multiple of a direction that the bounds allow as a step."""
    ends = (jnp.stack(bounds or (point - jnp.inf, point + jnp.inf)) - point) / direction
    is_moved = direction != 0
    least = jnp.max(ends.min(axis=0), where=is_moved, initial=-jnp.inf)
    return least, jnp.min(ends.max(axis=0), where=is_moved, initial=jnp.inf)


def first_that_holds(cases: dict[FitStatus, Array], otherwise: Array) -> Array:
    xp = arrays.library(list(cases.values()), otherwise)
    for status, holds in reversed(cases.items()):
        otherwise = xp.where(holds, status.value, otherwise)
    return otherwise
