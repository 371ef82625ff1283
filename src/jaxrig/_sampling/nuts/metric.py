"""The linear map that makes a posterior look like a standard normal, and its estimate.

The estimate minimises the Fisher divergence between the two (Seyboldt, Carlson and Carpenter, arXiv
2603.18845), which gives the draws and their gradients the same covariance. For a Gaussian that is
exact once the draws span the space, however little they have moved.

It is made in NumPy, for a stack of chains at once: a run needs a dozen, which take less time than
compiling them would, and they are in float64 even if the chains are not.
"""

from typing import NamedTuple, Self

import numpy as np

from jaxrig._parallel.inputs import Array

_MOST_DENSE_DIMENSIONS = 100
_LOW_RANK = 16
_LEAST_LOW_RANK_STRETCH = 1.4  # if all are milder, they do not repay their products
_RIDGE = 1e-5
_FAR_FROM_OVERFLOW = 1e100


class Metric(NamedTuple):
    """Stretches row vectors along some directions, and then scales each coordinate."""

    scale: Array
    """Shaped (..., 1, dimensions)."""
    directions: Array
    """Orthonormal columns, shaped (..., dimensions, rank)."""
    stretch: Array
    """Shaped (..., 1, rank)."""

    @property
    def is_dense(self) -> bool:
        return bool(self.stretch.shape == self.scale.shape)

    @property
    def widths(self) -> Array:
        """The standard deviation of each coordinate, if the whitened ones are standard normals."""
        return self.scale * np.sqrt(1 + (self.stretch**2 - 1) @ (self.directions**2).mT)

    def stretched(self, rows: Array) -> Array:
        return rows + (rows @ self.directions * (self.stretch - 1)) @ self.directions.mT

    def whiten_gradients(self, rows: Array) -> Array:
        return self.stretched(self.scale * rows)

    def whiten_draws(self, rows: Array) -> Array:
        return self._shrinking().stretched(rows / self.scale)

    def restore_gradients(self, whitened: Array) -> Array:
        return self._shrinking().stretched(whitened) / self.scale

    def _shrinking(self) -> Self:
        return self._replace(stretch=1 / self.stretch)


def rank(dimensions: int) -> int:
    return dimensions if dimensions <= _MOST_DENSE_DIMENSIONS else _LOW_RANK


def most_rows(dimensions: int) -> int:
    """How many draws an estimate takes."""
    return 256 if rank(dimensions) == dimensions else 128


def first(units: np.ndarray, gradient: np.ndarray) -> Metric:
    """For chains that have no draws yet. Each argument has a row for each chain.

    All units shrink alike, or those that feel little force would run off into a corner.
    """
    (count, size), dtype = units.shape, units.dtype
    with np.errstate(all="ignore"):
        scale = units * _cautious_scale(units * gradient).min(axis=1, keepdims=True)
    axes = np.tile(np.eye(size, rank(size), dtype=dtype), (count, 1, 1))
    return Metric(scale[:, None], axes, np.ones((count, 1, rank(size)), dtype))


def _cautious_scale(gradient: Array) -> Array:
    """One at which a leapfrog step from rest moves no coordinate by more than about 1."""
    return abs(gradient).clip(1) ** -0.5


def misfit(draws: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """For each whitened coordinate, 0 if it is a standard normal and about 1 if nothing like one.

    The gradient of a standard normal's potential is the position itself.
    """
    x, g = _centred(draws), _centred(gradients)
    ratio: np.ndarray = _mean_square(x - g) / (_mean_square(x) + _mean_square(g))
    ratio[np.isnan(ratio)] = 1
    return ratio


def estimate(
    draws: np.ndarray, gradients: np.ndarray, mean_misfit: np.ndarray, eps: float = 2.0**-52
) -> Metric:
    """Estimate from rows in the chain's order, which were rounded to this `eps`."""
    x, g = _centred(draws), _centred(gradients)
    count, dimensions = x.shape[-2:]
    scale = _balance(x, g, ridge=0)
    is_known = (scale < np.inf) & (_mean_square(x) < _FAR_FROM_OVERFLOW * scale**2)
    scale = np.where(is_known, scale, _guessed_scale(draws, gradients, eps))
    x, g = np.where(is_known, x / scale, 0), np.where(is_known, g * scale, 0)
    # The variance of the logarithm of a stretch: a Gaussian has none, as its estimate is exact.
    noise = mean_misfit / count
    if rank(dimensions) == dimensions:
        directions, stretch = _dense(x, g)
        return Metric(scale, directions, _shrunk(stretch, dimensions * noise))
    directions, stretch = _low_rank(x, g)
    stretch = _shrunk(stretch, 2 * noise)
    pays = np.maximum(stretch, 1 / stretch).max(axis=-1, keepdims=True) > _LEAST_LOW_RANK_STRETCH
    return Metric(scale, directions, np.where(pays, stretch, 1))


def _guessed_scale(draws: np.ndarray, gradients: np.ndarray, eps: float) -> np.ndarray:
    """The scale of a coordinate whose draws or gradients have not changed.

    Its steps may have been lost in rounding. If it moved along a constant slope, the scale is the
    distance over which the potential changes by 1. In any case a step must change its value.
    """
    last, slope = draws[..., -1:, :], abs(gradients[..., -1:, :])
    is_on_gentle_slope = (np.ptp(draws, axis=-2, keepdims=True) > 0) & (slope > 0) & (slope < 1)
    scale = np.where(is_on_gentle_slope, 1 / slope, _cautious_scale(slope))
    return np.maximum(scale, eps**0.75 * abs(last))  # type: ignore[no-any-return]


def _shrunk(stretch: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """One within the noise is dropped, and one far beyond it is kept nearly whole."""
    logarithm = np.log(stretch)
    return np.asarray(np.where(logarithm**2 > noise, np.exp(logarithm - noise / logarithm), 1))


def _dense(x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The axes of the geometric mean of the draws' covariance and the gradients' inverse one."""
    of_x, of_g = (rows.mT @ rows / rows.shape[-2] for rows in (x, g))
    values, vectors = np.linalg.eigh(of_g)
    roots = np.sqrt(values.clip(0) + _RIDGE)[..., None, :]
    of_x += _RIDGE * np.eye(x.shape[-1])
    values, axes = np.linalg.eigh((vectors * roots).mT @ of_x @ (vectors * roots))
    factor = vectors / roots @ axes * values.clip(_RIDGE**2)[..., None, :] ** 0.25
    directions, stretch, _ = np.linalg.svd(factor)
    return directions, stretch[..., None, :]


def _low_rank(x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The directions in which the two covariances differ most, at a cost linear in the dimension.

    With fewer draws than dimensions, many differ by chance. So the older half of the rows finds the
    directions, and the newer half measures them.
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
    stretch = _balance(x, g, _RIDGE)
    padding = [(0, 0)] * (x.ndim - 1) + [(0, _LOW_RANK - directions.shape[-1])]
    return np.pad(directions, padding), np.pad(stretch, padding, constant_values=1)


def _balance(x: np.ndarray, g: np.ndarray, ridge: float) -> np.ndarray:
    """The scale of each column at which its draws and its gradients spread alike."""
    return ((_mean_square(x) + ridge) / (_mean_square(g) + ridge)) ** 0.25  # type: ignore[no-any-return]


def _centred(rows: np.ndarray) -> np.ndarray:
    """Exactly 0 in a column that never changes."""
    offsets: np.ndarray = rows - rows[..., -1:, :]
    offsets -= offsets.mean(axis=-2, keepdims=True)
    return offsets


def _mean_square(rows: np.ndarray) -> np.ndarray:
    return np.einsum("...ij,...ij->...j", rows, rows)[..., None, :] / rows.shape[-2]  # type: ignore[no-any-return]
