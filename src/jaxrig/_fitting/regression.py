"""The problem of `fit`: a model of the mean, with the expected information as its curvature."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting import arrays
from jaxrig._fitting.arrays import BadValues
from jaxrig._fitting.likelihoods import LIKELIHOODS
from jaxrig._fitting.problems import Problem, as_result
from jaxrig._fitting.solver import linear_algebra
from jaxrig._fitting.solver.levenberg_marquardt import Quadratic, Search
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._parallel.inputs import Array, PyTree, is_numeric

# The information of an empty bin grows without limit as its rate falls, and would halt the search.
# So steps take a mean to be at least this share of the average away from certainty.
_MARGIN = 1e-3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Regression(Problem):
    likelihood: str = dataclasses.field(metadata={"static": True})
    model: Callable[[PyTree, PyTree], Array]
    x: PyTree
    y: Array
    sigma: Array | None
    weights: Array | None
    """How many times each point counts: the mask, or a resample's multiplicities."""

    @property
    def estimates_sigma(self) -> bool:
        return self.likelihood == "gaussian" and self.sigma is None

    @property
    def count(self) -> jax.Array:
        return self.total(jnp.ones(self.y.shape, jnp.int32)).astype(jnp.int32)

    @property
    def dof(self) -> jax.Array:
        return self.count - len(self.layout.free)

    def total(self, values: Array) -> jax.Array:
        """The sum over the points that count."""
        if self.weights is not None:
            values = jnp.where(self.weights, values * self.weights, 0)
        return jnp.sum(values)

    def faults(self) -> Iterator[BadValues]:
        """Only of those among `x`, `y` and `sigma` that are not `None`."""
        xp = arrays.library(self)
        counts = xp.asarray(True if self.weights is None else self.weights, bool)
        mend = "Correct it, or leave it out with mask."
        if self.y is not None:
            kind = LIKELIHOODS[self.likelihood]
            rule = f"With likelihood={self.likelihood!r}, each y must be {kind.allowed}."
            yield BadValues("y", self.y, ~kind.allows(self.y) & counts, f"{rule} {mend}")
        if self.sigma is not None:
            is_bad = ~((self.sigma > 0) & (self.sigma < np.inf)) & counts
            yield BadValues("sigma", self.sigma, is_bad, f"It must be positive and finite. {mend}")
        for path, leaf in jax.tree.leaves_with_path(self.x):
            if is_numeric(leaf):
                # Where a leaf does not line up with y, any masked point may excuse its NaN.
                lines_up = np.shape(leaf)[: counts.ndim] == counts.shape
                is_bad = (xp.isnan(leaf).T & (counts.T if lines_up else counts.all())).T
                yield BadValues(f"x{jax.tree_util.keystr(path)}", leaf, is_bad, mend)

    def refusals(self) -> dict[FitStatus, jax.Array]:
        is_bad = functools.reduce(jnp.logical_or, (jnp.any(f.is_bad) for f in self.faults()))
        ours = {FitStatus.BAD_DATA: is_bad, FitStatus.TOO_FEW_POINTS: self.dof < 0}
        return ours | super().refusals()

    def mean(self, free: jax.Array) -> jax.Array:
        params = self.params(free)
        mean = as_result(self.model(params, self._x(params)), "model", free.dtype)
        if mean.shape != self.y.shape[self.y.ndim - mean.ndim :]:
            raise ValueError(
                f"model returned shape {mean.shape}, but y has shape {self.y.shape}. "
                "It must return the mean of each y. In fit_many, name in per_set whatever has a "
                "row for each set."
            )
        return jnp.broadcast_to(mean, self.y.shape)

    def _x(self, params: PyTree) -> PyTree:
        """In floats, since integers overflow; unless the model needs them, as for indices."""

        def widened(integer: type) -> PyTree:
            types = {"f": float, "i": integer, "u": integer}
            return arrays.map_arrays(lambda x, _: jnp.asarray(x, types.get(_kind(x))), self.x, "x")

        if any(is_numeric(x) and _kind(x) in "iu" for x in jax.tree.leaves(self.x)):
            try:
                jax.eval_shape(lambda: self.model(params, widened(float)))
            except (TypeError, ValueError, IndexError):
                return widened(int)
        return widened(float)

    @property
    def data(self) -> tuple[jax.Array, jax.Array]:
        """`y` and `sigma`, as floats."""
        sigma = 1 if self.sigma is None else self.sigma
        return jnp.asarray(self.y, float), jnp.asarray(sigma, float)

    def expansion(self) -> Callable[[jax.Array], Quadratic]:
        y, sigma = self.data
        count, eps = self.count, jnp.finfo(y.dtype).eps
        if self.likelihood == "gaussian":
            size = jnp.sqrt(self.total((y / sigma) ** 2))
        else:
            size = jnp.maximum(self.total(y), 1)

        def expand(free: jax.Array) -> Quadratic:
            mean, rows = self._linearise(free, _MARGIN * jnp.minimum(size / count, 1))
            deviance = self.total(LIKELIHOODS[self.likelihood].deviance(y, mean, sigma))
            root, residual = rows[:, :-1], rows[:, -1]
            unit, terms = jnp.ones_like(deviance), size
            if self.likelihood == "gaussian":  # so that the overall size of sigma does not matter
                unit, terms = deviance / count, size * jnp.sqrt(deviance)
            descent = linear_algebra.times(root.T, residual)
            return Quadratic(deviance, root, residual, descent, unit, 8 * eps * (terms + deviance))

        return expand

    def _linearise(self, free: jax.Array, margin: Array) -> tuple[jax.Array, jax.Array]:
        """Forward derivatives keep points apart, so the NaN of a masked one reaches no other."""
        y, sigma = self.data
        along, axes = functools.partial(jax.jvp, self.mean, (free,)), np.eye(len(free))
        mean, slopes = jax.vmap(along, out_axes=(None, 0))((axes,))
        scale, residual = LIKELIHOODS[self.likelihood].standardise(y, mean, sigma, margin)
        columns = jnp.concatenate([slopes * scale, residual[None]])
        if self.weights is not None:
            weights = jnp.asarray(self.weights, float)
            columns = jnp.where(weights > 0, columns * jnp.sqrt(weights), 0)
        return mean, linear_algebra.large_triangle(columns.reshape(len(columns), -1))

    def uncertainty(self, search: Search) -> tuple[jax.Array, dict[FitStatus, jax.Array]]:
        (y, sigma), limits = self.data, jnp.finfo(search.point.dtype)
        if self.likelihood != "gaussian":
            rows = self._linearise(search.point, limits.eps**2)[1]
            return linear_algebra.covariance(rows[:, :-1]), {}
        # A deviance of nothing shows an exact fit only if the data's rounding would have shown.
        size, least = self.total(jnp.abs(y / sigma)), 1000 * limits.tiny
        is_lost = (search.here.unit < least) & (size > 0) & (size * limits.eps < least**0.5)
        return linear_algebra.covariance(search.here.root), {FitStatus.UNDERFLOW: is_lost}


def _kind(x: Array) -> str:
    return str(jnp.result_type(x).kind)
