"""The solver's state, and the small functions of it that the solver's modules share."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting.solver.quadratics import Quadratic
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import arrays
from jaxrig._support.type_aliases import Array

T = TypeVar("T")
Bounds = tuple[jax.Array, jax.Array] | None

RUNNING = -1  # the status of a search that has not ended
# These two are multiples of `Expansion.unit`.
NEGLIGIBLE_FALL = 1e-6  # a change of the deviance that is too small to trust
NEAR_MINIMUM = 1e-4  # the rise at a hundredth of a standard error from the minimum
MISSCALED_FACTOR = 10  # a parameter that must grow this much was started at the wrong magnitude


class Setup(NamedTuple):
    """The facts about a problem that the solver needs, and that no step changes."""

    start: Array
    """The starting values of the free parameters. `bounds` leaves out the fixed ones too."""
    bounds: Bounds
    early_status: Array
    """The status of a fit whose inputs are invalid, or else `RUNNING`."""
    allowed_steps: Array
    dof: Array = None
    size: Array = None
    """The scale of the deviance's rounding error, which for counts is their total."""
    estimates_sigma: Array = np.False_
    may_underflow: Array = np.False_
    """Whether Gaussian data are so small that their rounding errors would square to 0."""
    noise: Array = None
    """The relative error of a black box's values, or `None` if the derivatives are exact."""


class Hessian(NamedTuple):
    """The Hessian `H` of half the deviance, in a basis in which it is well conditioned."""

    matrix: Array
    """The product `basis' H basis`."""
    basis: Array
    inverse_basis: Array
    scale: Array
    """The scale of each row and column of `matrix`, by which it is equilibrated."""


class Refinement(NamedTuple):
    """The basis in which Newton's method computes its next Hessian. See `hessians`."""

    basis: Array
    inverse_basis: Array
    has_effect: Array
    """Which parameters had a slope or a curvature in the first pass."""
    is_second_pass: Array
    """Whether the next Hessian is a more accurate repeat, at the same point."""
    first_deviance: Array
    """The absolute value of the deviance at the start of the fit."""


class Expansion(NamedTuple):
    """The deviance at a point, with its quadratic model and its scales."""

    deviance: Array
    quadratic: Quadratic
    unit: Array
    """The rise of the deviance over one standard error."""
    rounding: Array
    """The error of the deviance from rounding, or from a black box's noise."""
    hessian: Hessian | None = None
    is_floored: Array = np.False_
    """Whether `Regression.margin` may have lowered the information of a nearly certain point."""

    def resolution(self, point: Array) -> jax.Array:
        """Return how far the deviance rises if these parameters change in their last digit."""
        return jnp.sum((jnp.finfo(point.dtype).eps * point * self.quadratic.column_norms) ** 2)

    def cancellation(self, point: Array) -> jax.Array:
        """Return the noise in the deviance of a model whose large terms cancel."""
        return jnp.minimum(8 * jnp.sqrt(self.resolution(point) * self.unit), self.unit)


class SearchState(NamedTuple):
    """The state of the solver's loop. Its vectors hold only the free parameters."""

    start: Array
    point: Array
    """The last accepted point."""
    here: Expansion
    """The expansion at `point`. Its deviance is infinite until the start has been evaluated."""
    trial: Array
    """The point to try next, or once the search has ended, its result."""
    status: Array
    steps: Array
    """The number of trials so far, not counting the start."""
    damping: Array
    damping_growth: Array
    """The factor by which the next rejection raises the damping."""
    peak_norms: Array
    """The largest norm that each column of `J` has had, shrunk along with the residuals."""
    first_norms: Array
    """The norms of the Jacobian's columns at the start."""
    min_decrement: Array
    """The least decrement since the deviance last fell by more than its noise."""
    idle_steps: Array
    """The number of steps in a row that have not lowered `min_decrement`."""
    is_degenerate: Array
    """Whether the curvature vanishes along with the slope, so that there is no proper minimum."""
    is_misscaled: Array
    """Whether the search has stopped at its start, which `restarts` is to rescale."""
    needs_review: Array
    """Whether the search has reached an end that `restarts.review` must check."""
    restarts: Array
    refinement: Refinement | None

    @property
    def is_running(self) -> Array:
        return self.status == RUNNING

    @property
    def end(self) -> Array:
        return self.trial


def initial_state(start: Array, form: type[Quadratic], *, has_hessian: bool = False) -> SearchState:
    """Return the state before the first step, without running any JAX operation.

    The start is the first trial, so that the model appears only once in the compiled loop.
    """
    size, number = start.shape[-1], start.dtype.type
    hessian = refinement = None
    if has_hessian:
        square, identity = np.zeros((size, size), number), np.eye(size, dtype=number)
        hessian = Hessian(square, square, square, square[0])
        refinement = Refinement(identity, identity, np.ones(size, bool), np.False_, number(0))
    return SearchState(
        start=start,
        point=start,
        here=Expansion(number(np.inf), form.zeros(size, number), number(0), number(0), hessian),
        trial=start,
        status=np.int32(RUNNING),
        steps=np.int32(-1),
        damping=number(0),
        damping_growth=number(2),
        peak_norms=np.zeros(size, number),
        first_norms=np.zeros(size, number),
        min_decrement=number(np.inf),
        idle_steps=np.int32(0),
        is_degenerate=np.False_,
        is_misscaled=np.False_,
        needs_review=np.False_,
        restarts=np.int32(0),
        refinement=refinement,
    )


def relative_error(dtype: Any, noise: Array | None) -> Array:
    """Return the relative error of the user's function: epsilon, or a black box's noise."""
    eps = jnp.finfo(dtype).eps
    return eps if noise is None else jnp.maximum(eps, noise)


def tree_where(condition: Array, a: T, b: T) -> T:
    """Return `a` if the condition holds and `b` if not, for two pytrees of one structure."""
    chosen: T = jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), a, b)
    return chosen


def on_bound(point: jax.Array, bounds: Bounds) -> jax.Array:
    if bounds is None:
        return jnp.zeros(point.shape, bool)
    return (point <= bounds[0]) | (point >= bounds[1])


def active_bounds(point: jax.Array, descent: jax.Array, bounds: Bounds) -> jax.Array:
    """Return which parameters are on a bound, and would have to cross it to go downhill."""
    if bounds is None:
        return jnp.zeros(point.shape, bool)
    return ((point <= bounds[0]) & (descent <= 0)) | ((point >= bounds[1]) & (descent >= 0))


def step_range(
    point: jax.Array, direction: jax.Array, bounds: Bounds
) -> tuple[jax.Array, jax.Array]:
    """Return the least and the greatest multiple of a direction that the bounds allow as a step."""
    ends = (jnp.stack(bounds or (point - jnp.inf, point + jnp.inf)) - point) / direction
    is_moved = direction != 0
    least = jnp.max(ends.min(axis=0), where=is_moved, initial=-jnp.inf)
    return least, jnp.min(ends.max(axis=0), where=is_moved, initial=jnp.inf)


def first_status(cases: dict[FitStatus, Array], otherwise: Array) -> Array:
    """Return the first status whose condition holds, for NumPy's arrays or JAX's."""
    xp = arrays.library(list(cases.values()), otherwise)
    for status, holds in reversed(cases.items()):
        otherwise = xp.where(holds, status.value, otherwise)
    return otherwise
