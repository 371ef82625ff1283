"""SciPy's robust losses, for `curve_fit`, as transformations of the residuals.

A loss `rho` of `z = (r / scale)**2` asks for the least sum of `scale**2 * rho(z)`. That is the sum
of the squares of `r * sqrt(rho(z) / z)`, which is smooth in `r`, so least squares finds it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrig._inputs import arrays
from jaxrig._support.type_aliases import Array

_MIN_SQUARE = 1e-30  # keeps rho(z) / z from 0 / 0

# For each loss: rho(z) / z with either array library, and the curvature rho'(z) + 2 z rho''(z).
_NAMED: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "soft_l1": (lambda z, xp: 2 / (1 + xp.sqrt(1 + z)), lambda z: (1 + z) ** -1.5),
    "huber": (
        lambda z, xp: xp.where(z <= 1, 1, (2 * xp.sqrt(z) - 1) / z),
        lambda z: 1.0 * (z <= 1),
    ),
    "cauchy": (lambda z, xp: xp.log1p(z) / z, lambda z: (1 - z) / (1 + z) ** 2),
    "arctan": (lambda z, xp: xp.arctan(z) / z, lambda z: (1 - 3 * z**2) / (1 + z**2) ** 2),
}


@dataclasses.dataclass(frozen=True)
class Loss:
    """A robust loss, as given by the `loss` and `f_scale` arguments of SciPy's `least_squares`."""

    rho: str | Callable[[Array], Array]
    """The loss's name, or a function that gives rho and its first two derivatives."""
    scale: float

    def transform(self, residuals: Array) -> Array:
        """Return the transformed residuals, whose sum of squares is the loss."""
        xp = arrays.library(residuals)
        residuals = xp.asarray(residuals)
        z = xp.maximum((residuals / self.scale) ** 2, _MIN_SQUARE)
        if isinstance(self.rho, str):
            return residuals * xp.sqrt(_NAMED[self.rho][0](z, xp))
        return residuals * xp.sqrt(self.rho(z.ravel())[0].reshape(z.shape) / z)

    def covariance(self, residuals: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
        """Return SciPy's covariance, which weighs each point by the loss's positive curvature."""
        z = (residuals / self.scale) ** 2
        if isinstance(self.rho, str):
            curvature = _NAMED[self.rho][1](z)
        else:
            _, first, second = self.rho(z)
            curvature = first + 2 * z * second
        weights = np.sqrt(np.maximum(curvature, np.finfo(float).eps))
        return inverse_of_normal_matrix(jacobian * weights[:, None])


def inverse_of_normal_matrix(jacobian: np.ndarray) -> np.ndarray:
    """Return the inverse of `J'J`. The columns are scaled first, so their units do not matter."""
    inverse = np.linalg.pinv(jacobian / (lengths := np.linalg.norm(jacobian, axis=0)))
    return inverse @ inverse.T / np.outer(lengths, lengths)  # type: ignore[no-any-return]


def of(loss: Any, scale: Any) -> Loss | None:
    """Validate `loss` and `f_scale`, and return the `Loss`, or `None` for plain least squares."""
    if loss == "linear":
        return None
    if not (callable(loss) or loss in _NAMED):
        raise ValueError(f"loss={loss!r} must be one of {['linear', *_NAMED]}, or a function.")
    if not 0 < scale < np.inf:
        raise ValueError(f"f_scale={scale!r} must be positive and finite.")
    return Loss(loss, float(scale))
