"""The Euclidean metric of NUTS (its inverse mass matrix), and its estimate from draws.

The metric is a linear map that makes the posterior look like a standard normal. Its estimate
minimises the Fisher divergence between the two (Seyboldt, Carlson and Carpenter, arXiv 2603.18845).
The inverse mass matrix M then solves M cov(gradients) M = cov(draws), so that the whitened draws
and gradients have the same covariance. For a Gaussian that is exact once the draws span the space,
however little they have moved.

The estimate is made in NumPy, for a stack of chains at once: a run needs a dozen, which take less
time than compiling them would, and they are in float64 even if the chains are not.
"""

from typing import NamedTuple, Self

import numpy as np

from jaxrig._support.type_aliases import Array

_MAX_DENSE_DIMENSIONS = 100
_LOW_RANK = 16
_MIN_LOW_RANK_STRETCH = 1.4  # if all stretches are milder, they do not repay their products
_RIDGE = 1e-5
_FAR_FROM_OVERFLOW = 1e100


class Metric(NamedTuple):
    """The map D (I + U (S - I) U') from whitened coordinates to the model's.

    The inverse mass matrix is therefore D (I + U (S^2 - I) U') D. The methods take row vectors.
    """

    scale: Array
    """The diagonal of D, shaped (..., 1, dimensions)."""
    directions: Array
    """The orthonormal columns of U, shaped (..., dimensions, rank)."""
    stretch: Array
    """The diagonal of S, shaped (..., 1, rank)."""

    @property
    def is_dense(self) -> bool:
        return bool(self.stretch.shape == self.scale.shape)

    @property
    def widths(self) -> Array:
        """The standard deviation of each coordinate, if the whitened ones are standard normals."""
        return self.scale * np.sqrt(1 + (self.stretch**2 - 1) @ (self.directions**2).mT)

    def stretched(self, rows: Array) -> Array:
        """Apply I + U (S - I) U' to each row."""
        return rows + (rows @ self.directions * (self.stretch - 1)) @ self.directions.mT

    def whiten_gradients(self, rows: Array) -> Array:
        return self.stretched(self.scale * rows)

    def whiten_draws(self, rows: Array) -> Array:
        return self._with_inverse_stretch().stretched(rows / self.scale)

    def unwhiten_gradients(self, whitened: Array) -> Array:
        return self._with_inverse_stretch().stretched(whitened) / self.scale

    def _with_inverse_stretch(self) -> Self:
        return self._replace(stretch=1 / self.stretch)


def rank(dimensions: int) -> int:
    """Return the number of directions in a metric: all of them, or a few in high dimensions."""
    return dimensions if dimensions <= _MAX_DENSE_DIMENSIONS else _LOW_RANK


def max_draws(dimensions: int) -> int:
    """Return the largest number of draws that an estimate should be given."""
    return 256 if rank(dimensions) == dimensions else 128


def initial(scales: np.ndarray, gradient: np.ndarray) -> Metric:
    """Return a diagonal metric for chains that have no draws yet, from a row for each chain.

    All scales shrink alike, or the coordinates that feel little force would run off into a corner.
    """
    (count, size), dtype = scales.shape, scales.dtype
    with np.errstate(all="ignore"):
        scale = scales * _safe_scale(scales * gradient).min(axis=1, keepdims=True)
    axes = np.tile(np.eye(size, rank(size), dtype=dtype), (count, 1, 1))
    return Metric(scale[:, None], axes, np.ones((count, 1, rank(size)), dtype))


def _safe_scale(gradient: Array) -> Array:
    """Return a scale at which a leapfrog step from rest moves a coordinate by about 1 at most."""
    return abs(gradient).clip(1) ** -0.5


def misfit(draws: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Return a normalised Fisher divergence from a standard normal, for each whitened coordinate.

    It is 0 for a standard normal, whose potential's gradient is the position itself, and about 1
    for a distribution that is nothing like one.
    """
    x, g = _centred(draws), _centred(gradients)
    ratio: np.ndarray = _mean_square(x - g) / (_mean_square(x) + _mean_square(g))
    ratio[np.isnan(ratio)] = 1
    return ratio


def estimate(
    draws: np.ndarray, gradients: np.ndarray, mean_misfit: np.ndarray, eps: float = 2.0**-52
) -> Metric:
    """Estimate a metric from draws in the chain's order, and the potential's gradients there.

    The scales come first, and the stretches are then estimated from the scaled rows. `mean_misfit`
    sets their noise level, and `eps` is the precision to which the draws were rounded.
    """
    x, g = _centred(draws), _centred(gradients)
    count, dimensions = x.shape[-2:]
    scale = _diagonal_estimate(x, g, ridge=0)
    is_known = (scale < np.inf) & (_mean_square(x) < _FAR_FROM_OVERFLOW * scale**2)
    scale = np.where(is_known, scale, _fallback_scale(draws, gradients, eps))
    x, g = np.where(is_known, x / scale, 0), np.where(is_known, g * scale, 0)
    # The variance of the logarithm of a stretch: a Gaussian has none, as its estimate is exact.
    noise = mean_misfit / count
    if rank(dimensions) == dimensions:
        directions, stretch = _dense_estimate(x, g)
        return Metric(scale, directions, _shrink(stretch, dimensions * noise))
    directions, stretch = _low_rank_estimate(x, g)
    stretch = _shrink(stretch, 2 * noise)
    is_worthwhile = (
        np.maximum(stretch, 1 / stretch).max(axis=-1, keepdims=True) > _MIN_LOW_RANK_STRETCH
    )
    return Metric(scale, directions, np.where(is_worthwhile, stretch, 1))


def _fallback_scale(draws: np.ndarray, gradients: np.ndarray, eps: float) -> np.ndarray:
    """Guess the scale of a coordinate whose draws or gradients have not changed.

    Its steps may have been lost in rounding. If it moved along a constant slope, the scale is the
    distance over which the potential changes by 1. In any case a step must change its value.
    """
    last, slope = draws[..., -1:, :], abs(gradients[..., -1:, :])
    is_on_gentle_slope = (np.ptp(draws, axis=-2, keepdims=True) > 0) & (slope > 0) & (slope < 1)
    scale = np.where(is_on_gentle_slope, 1 / slope, _safe_scale(slope))
    return np.maximum(scale, eps**0.75 * abs(last))  # type: ignore[no-any-return]


def _shrink(stretch: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Shrink the logarithms of the stretches by the non-negative garrote, given their variance.

    A stretch within the noise becomes 1, and one far beyond it hardly changes.
    """
    logarithm = np.log(stretch)
    return np.asarray(np.where(logarithm**2 > noise, np.exp(logarithm - noise / logarithm), 1))


def _dense_estimate(x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the directions and the stretches for centred draws `x` and gradients `g`.

    They are the eigenvectors and the roots of the eigenvalues of the geometric mean of cov(x) and
    the inverse of cov(g).
    """
    cov_x, cov_g = (rows.mT @ rows / rows.shape[-2] for rows in (x, g))
    values, vectors = np.linalg.eigh(cov_g)
    roots = np.sqrt(values.clip(0) + _RIDGE)[..., None, :]
    cov_x += _RIDGE * np.eye(x.shape[-1])
    values, axes = np.linalg.eigh((vectors * roots).mT @ cov_x @ (vectors * roots))
    factor = vectors / roots @ axes * values.clip(_RIDGE**2)[..., None, :] ** 0.25
    directions, stretch, _ = np.linalg.svd(factor)
    return directions, stretch[..., None, :]


def _low_rank_estimate(x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the directions in which cov(x) and cov(g) differ most, and the stretches along them.

    The cost is linear in the dimension. With fewer draws than dimensions, many directions differ by
    chance. So the older half of the rows finds the directions, and the newer half measures them.
    """
    half = x.shape[-2] // 2
    rows = np.concatenate([x[..., :half, :], g[..., :half, :]], axis=-2)
    signs = np.repeat([1, -1], half)[:, None]
    values, vectors = np.linalg.eigh(rows @ rows.mT)
    in_span = vectors * np.sqrt(values.clip(0))[..., None, :]  # the rows, in a basis of their own
    differences, axes = np.linalg.eigh(in_span.mT @ (signs * in_span))
    largest = np.argsort(-abs(differences))[..., None, :_LOW_RANK]
    chosen = np.take_along_axis(axes, largest, axis=-1)
    directions = np.linalg.qr(rows.mT @ (signs * (in_span @ chosen))).Q
    x, g = (_centred(y[..., half:, :] @ directions) for y in (x, g))
    stretch = _diagonal_estimate(x, g, _RIDGE)
    padding = [(0, 0)] * (x.ndim - 1) + [(0, _LOW_RANK - directions.shape[-1])]
    return np.pad(directions, padding), np.pad(stretch, padding, constant_values=1)


def _diagonal_estimate(x: np.ndarray, g: np.ndarray, ridge: float) -> np.ndarray:
    """Return the scale of each column at which its draws and gradients have the same variance."""
    return ((_mean_square(x) + ridge) / (_mean_square(g) + ridge)) ** 0.25  # type: ignore[no-any-return]


def _centred(rows: np.ndarray) -> np.ndarray:
    """Subtract each column's mean, giving exactly 0 in a column that never changes."""
    offsets: np.ndarray = rows - rows[..., -1:, :]
    offsets -= offsets.mean(axis=-2, keepdims=True)
    return offsets


def _mean_square(rows: np.ndarray) -> np.ndarray:
    return np.einsum("...ij,...ij->...j", rows, rows)[..., None, :] / rows.shape[-2]  # type: ignore[no-any-return]
