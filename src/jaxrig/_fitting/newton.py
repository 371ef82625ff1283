"""Problems whose curvature is the Hessian, with the checks that a minimum of one is real.

Forming a Hessian squares the condition number, so that of a line through Julian dates has no digit
left in its weak direction. Such a Hessian is computed a second time, along a basis in which the
first is the identity. The large terms then cancel point by point, before they are squared.
"""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._fitting import derivatives
from jaxrig._fitting.problems import Problem
from jaxrig._fitting.solver import linear_algebra
from jaxrig._fitting.solver.quadratics import Orthogonal
from jaxrig._fitting.solver.search import Expansion, Hessian, Search, begin, choose, held
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._parallel.inputs import Array, PyTree

# Distances in standard errors at which the Hessian is checked, and the relative error allowed.
# Rounding spoils the nearer, and a function that is far from quadratic the farther.
# They come in pairs, since a dip in the noise gives one rise at any distance, which may match one.
_PROBES = np.outer([0.3, 0.03, 0.003], [1, 0.5]).ravel()
_PROBE_TOLERANCES = np.repeat([0.5, 0.1, 0.02], 2)
_MOST_CANCELLATION = 100  # beyond which a direction of the basis is one of near collinearity


class NewtonProblem(Problem):
    @abc.abstractmethod
    def _derivatives(self, free: jax.Array, basis: jax.Array) -> PyTree:
        """Half the deviance, its gradient, and its Hessian times `basis` or `None`."""

    def begin(self) -> Search:
        return begin(self.free(self.start), Orthogonal, has_hessian=True)

    def expansion(self) -> Callable[[jax.Array], Expansion]:
        at_start = jnp.abs(self.deviance(self.free(self.start)))

        def expand(free: jax.Array) -> Expansion:
            def again(state: tuple[Expansion, Hessian, jax.Array]) -> PyTree:
                _, last, passes = state
                found, better, is_repeated = self._expand(free, at_start, last, passes == 0)
                return found, better, jnp.where(is_repeated, passes + 1, 2)

            blank, identity = self.begin().here, jnp.eye(len(free), dtype=free.dtype)
            first = blank, Hessian(identity, identity, identity, identity[0]), jnp.int32(0)
            return lax.while_loop(lambda state: state[2] < 2, again, first)[0]

        return expand

    def _expand(
        self, free: jax.Array, at_start: jax.Array, last: Hessian, is_first: jax.Array
    ) -> tuple[Expansion, Hessian, jax.Array]:
        """The expansion in the basis of `last`, that for a second pass, and whether one is due."""
        value, gradient, product = self._derivatives(free, last.basis)
        deviance, descent, eps = 2 * value, -gradient, jnp.finfo(free.dtype).eps
        # A function that is tiny throughout is no log-likelihood, and sets its own scale.
        unit = jnp.minimum(1, jnp.maximum(at_start, jnp.abs(deviance)))
        least_accurate = eps**0.4
        if product is None:
            least_accurate = eps**0.25
            product = derivatives.hessian_by_differences(
                lambda free: self._derivatives(free, last.basis)[1],
                *(free, last.basis, self.free_bounds, unit),
            )
        matrix, along = _dot(last.basis.T, product), _dot(descent, last.basis)
        matrix = (matrix + matrix.T) / 2
        scale = jnp.sqrt(jnp.abs(jnp.diag(matrix)))
        scale = jnp.where(is_first, jnp.where(scale == 0, jnp.abs(along), scale), last.scale > 0)
        hessian = last._replace(matrix=matrix, scale=scale)

        is_apart = held(free, descent, self.free_bounds) | (scale == 0)
        is_zeroed = (is_apart | is_apart[:, None]) & ~jnp.eye(len(free), dtype=bool)
        uncoupled = jnp.where(is_zeroed, 0, matrix) + jnp.diag(scale == 0)
        values, vectors = _spectrum(uncoupled, scale)
        # With every curvature made positive, a step leads away from a saddle.
        sizes = jnp.sqrt(jnp.maximum(jnp.abs(values), linear_algebra.negligible(free.dtype)))
        root = _dot(sizes[:, None] * vectors.T * scale, last.inverse_basis)
        residual = _dot(jnp.where(scale > 0, along / scale, along), vectors) / sizes
        rounding = 16 * eps * jnp.abs(deviance)
        found = Expansion(deviance, Orthogonal(root, residual, descent), unit, rounding, hessian)

        def in_better_basis() -> Hessian:
            definite = _dot(vectors * jnp.maximum(jnp.abs(values), eps**0.7), vectors.T)
            upper = jnp.linalg.cholesky(jnp.where(is_zeroed, 0, definite)).T
            upper *= jnp.where(scale > 0, scale, 1)
            basis = jax.scipy.linalg.solve_triangular(upper, jnp.eye(len(free), dtype=free.dtype))
            return hessian._replace(basis=basis, inverse_basis=upper)

        is_repeated = is_first & (jnp.abs(values).min() < least_accurate)
        return found, lax.cond(is_repeated, in_better_basis, lambda: hessian), is_repeated

    def uncertainty(self, search: Search) -> tuple[jax.Array, dict[FitStatus, jax.Array]]:
        hessian, descent = search.here.hessian, search.here.quadratic.descent
        assert hessian is not None
        is_held = held(search.point, descent, self.free_bounds) & (descent != 0)
        is_contradicted = self._is_contradicted(search) & ~is_held
        # Along a level valley that bends, the Hessian is only what is left of the last step.
        lengths = linear_algebra.lengths(hessian.inverse_basis)
        is_weak = linear_algebra.lengths(lengths[:, None] * hessian.basis) > _MOST_CANCELLATION
        matrix = _without(hessian.matrix, is_contradicted & is_weak)
        values, vectors = _spectrum(matrix, hessian.scale)
        least = linear_algebra.negligible(matrix.dtype)
        if self.bounds is not None:
            # Beyond a bound the function may curve downward. Then the rest are taken alone.
            alone = _spectrum(_without(matrix, is_held), hessian.scale)
            values, vectors = choose(values[0] < -least, alone, (values, vectors))
        root = jnp.sqrt(jnp.where(values > least, values, 0))[:, None] * vectors.T * hessian.scale
        root = _dot(root, hessian.inverse_basis)
        root = linear_algebra.triangle(jnp.vstack([root.T, jnp.zeros_like(descent)]))[:, :-1]
        is_saddle = values[0] < -(least**0.5)
        is_noise = jnp.any(is_contradicted & ~is_weak) & ~search.is_fading
        flaws = {FitStatus.NOT_A_MINIMUM: is_saddle, FitStatus.STALLED: is_noise}
        return linear_algebra.covariance_root(root), flaws

    def _is_contradicted(self, search: Search) -> Array:
        """Whether nearby values contradict the Hessian, along each direction of its basis."""
        here, point, count = search.here, search.point, len(search.point)
        assert here.hessian is not None
        basis, curvature = jnp.asarray(here.hessian.basis), jnp.diag(here.hessian.matrix)
        errors = jnp.sqrt(here.unit / jnp.where(curvature != 0, jnp.abs(curvature), jnp.inf))
        room = jax.vmap(derivatives.room_along, (None, 1, None))(point, basis, self.free_bounds)
        steps = jnp.clip(np.r_[_PROBES, -_PROBES][:, None] * errors, *room).astype(point.dtype)
        lower, upper = self.free_bounds or (None, None)

        def rise_at(i: jax.Array) -> PyTree:
            end = jnp.clip(point + steps.ravel()[i] * basis[:, i % count], lower, upper)
            taken = _dot(jnp.asarray(here.hessian.inverse_basis)[i % count], end - point)  # type: ignore[union-attr]
            slope = _dot(here.quadratic.descent, end - point)
            return self.deviance(end) - here.deviance + 2 * slope, taken

        rises, steps = (x.reshape(steps.shape) for x in lax.map(rise_at, jnp.arange(steps.size)))
        expected = curvature * steps**2
        allowed = np.tile(_PROBE_TOLERANCES, 2)[:, None] * jnp.abs(expected) + here.rounding
        agrees = jnp.abs(rises - expected) <= allowed
        agrees = agrees[::2] & agrees[1::2]
        is_probed = (jnp.abs(expected) > here.rounding)[::2]
        return is_probed.any(0) & ~(is_probed & agrees).any(0)


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def _without(matrix: jax.Array, is_left_out: jax.Array) -> jax.Array:
    return jnp.where(is_left_out | is_left_out[:, None], 0, matrix)


def _spectrum(matrix: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The eigenvalues and eigenvectors of a matrix in units of `scale`."""
    divisor = jnp.where(scale == 0, 1, scale)
    values, vectors = jnp.linalg.eigh(matrix / divisor / divisor[:, None])
    return values, vectors
