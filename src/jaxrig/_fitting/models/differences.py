"""Finite differences in NumPy, with steps that adapt to each parameter and stay within its bounds.

A step that is a fixed share of a parameter fails for one that is near 0, or is mostly an offset, as
a date is. So each step is judged by the change that it makes in the function. That must be well
above the function's noise, and small enough for the truncation error. Most first guesses pass.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

Evaluate: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""A function of the vector of all parameters. It gives NaN where it fails."""
Bounds: TypeAlias = tuple[np.ndarray, np.ndarray]

_MAX_TRIES = 5
_LONGEST_STEP = 0.01  # as a share of a parameter's scale
_SHORTEST_STEP_IN_ULPS = 16
_RETRY_FACTOR = 1e4  # a step grows by this if it had no effect, and shrinks if the function failed
_MIN_NOISE, _MAX_NOISE = 1e-15, 1e-4
# The least, the best and the greatest change from a step, as powers of the relative noise.
_POWERS = 0.68, 0.5, 0.3
_RISE_TOLERANCE = 100  # the factor by which a second difference may miss the best size


class Noise(NamedTuple):
    """The precision with which a function is computed. Both fields are powers of ten."""

    relative: float
    unit: float
    """The change of a scalar function that matters: 1, unless the function is far smaller."""

    @property
    def least_accurate_eigenvalue(self) -> float:
        """The least eigenvalue of a scaled Hessian that differences give with enough digits."""
        return float(self.relative**0.2)


def measure_noise(
    evaluate: Evaluate, point: np.ndarray, value: np.ndarray, bounds: Bounds
) -> Noise:
    """Estimate a function's noise from a second difference over steps too short for curvature."""
    sizes, share, noise = np.where(point == 0, 1, np.abs(point)), 1e-7, _MIN_NOISE
    is_counted = np.isfinite(value)
    for _ in range(_MAX_TRIES):
        step = _step_within(point, 2 * share * sizes, *bounds) / 2
        step = (point + step) - point
        near = evaluate(point + step)
        size = _largest(np.maximum(np.abs(value), np.abs(near)), is_counted)
        change = _largest(near - value, is_counted) / size if size else 0
        if change == 0 and share < 1e-3:  # the function rounds its inputs or its results
            share *= 30
        elif not change < 1e-4 and 1e-13 < share <= 1e-7:
            share /= 1000
        else:
            far = evaluate(np.clip(point + 2 * step, *bounds))
            noise = _largest(far - 2 * near + value, is_counted) / size / 2 if size else 0
            noise = max(noise, share / 10 * (share > 1e-7))
            break
    if np.array_equal(value.astype(np.float32), value) and change:
        noise = max(noise, 1e-7 * np.array_equal(near.astype(np.float32), near))
    relative = np.clip(np.nan_to_num(noise), _MIN_NOISE, _MAX_NOISE)
    unit = min(1, _largest(value, is_counted) or 1)
    return Noise(*(10.0 ** round(math.log10(x)) for x in (relative, unit)))


def forward(
    evaluate: Evaluate,
    point: np.ndarray,
    value: np.ndarray,
    places: np.ndarray,
    bounds: Bounds,
    noise: Noise,
) -> np.ndarray:
    """Return an array's forward differences by the parameters at `places`, along a first axis."""
    is_counted = np.isfinite(value)
    size = _largest(value, is_counted)
    error, variation = noise.relative * size, np.ptp(value[is_counted]) if size else 0
    variation = variation if variation > _RETRY_FACTOR * error else size
    least, best, most = (error**power * variation ** (1 - power) for power in _POWERS)

    def by(k: int) -> np.ndarray:
        at, lower, upper = point[k], bounds[0][k], bounds[1][k]
        length, known = noise.relative**0.5 * (abs(at) or 1), None
        slope = np.full_like(value, np.nan)
        scale = _scales(point, size)[k]
        for tries in range(_MAX_TRIES):
            moved = point.copy()
            moved[k] = np.clip(at + _step_within(at, length, lower, upper), lower, upper)
            change, step = evaluate(moved) - value, moved[k] - at
            if not math.isfinite(largest := _largest(change, is_counted)):
                if known is not None:
                    break
                if step > 0 and lower < at:  # the function's domain may end here
                    upper = at
                else:
                    length /= _RETRY_FACTOR
                continue
            if known is None:
                slope = change / step
            else:  # a longer step has more truncation error, so use it only where it agrees
                is_alike = np.abs(change / step - slope) <= 4 * noise.relative * abs(value / known)
                slope = np.where(is_alike | (slope == 0), change / step, slope)
            if largest and (least <= largest <= most or not size):
                break
            wanted = abs(step) * (best / largest if largest else _RETRY_FACTOR**2**tries)
            length = float(_clip_length(wanted, at, min(upper - lower, _LONGEST_STEP * scale)))
            if 0.5 < length / abs(step) < 2 or (known is not None and length < abs(step)):
                break
            known = step if length > abs(step) else None
        return slope

    return np.array([by(k) for k in places])


def central(
    evaluate: Evaluate,
    point: np.ndarray,
    basis: np.ndarray,
    places: np.ndarray,
    bounds: Bounds,
    noise: Noise,
    *,
    has_hessian: bool = True,
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return a scalar function's value, its gradient, and its Hessian times `basis`.

    The derivatives are by the parameters at `places`, from central differences along the columns of
    `basis`. Near a bound the stencil is moved inward, and the gradient is extrapolated back with
    the Hessian. Without `has_hessian`, the mixed differences are left out.
    """
    known: dict[bytes, float] = {}
    at, lower, upper = (x[places] for x in (point, *bounds))

    def value_at(free: np.ndarray) -> float:
        if (key := (free := np.clip(free, lower, upper)).tobytes()) not in known:
            moved = point.copy()
            moved[places] = free
            known[key] = float(evaluate(moved))
        return known[key]

    if not math.isfinite(value := value_at(at)):
        return value, np.full_like(at, np.nan), np.full_like(basis, np.nan)
    best = 10 * math.sqrt(noise.relative * max(abs(value), noise.unit) * noise.unit)
    # Measure each direction in the parameter whose relative change along it is largest.
    sizes = np.where(at == 0, 1, np.abs(at))
    leading = np.argmax(np.abs(basis) / sizes[:, None], axis=0)
    directions = basis / np.abs(basis[leading, np.arange(len(at))])
    longest = np.min((upper - lower)[:, None] / np.abs(directions), axis=0) / 4
    longest = np.minimum(longest, _LONGEST_STEP * _scales(point, 0)[places][leading])
    wanted = noise.relative**0.27 * sizes[leading]
    for _ in range(_MAX_TRIES):
        lengths = _clip_length(wanted, at[leading], longest)
        reach = 2 * np.abs(directions * lengths).max(axis=1)
        centre = np.clip(at, lower + reach, upper - reach)
        steps = (centre + (directions * lengths).T) - centre  # one step a row, after rounding
        ahead, behind = (np.array([value_at(centre + x) for x in s]) for s in (steps, -steps))
        rises = ahead + behind - 2 * value_at(centre)
        misses = np.where(np.isfinite(rises), best / np.abs(rises), _RETRY_FACTOR**-2)
        is_good = (misses > 1 / _RISE_TOLERANCE) & (misses < _RISE_TOLERANCE)
        wanted = lengths * np.where(is_good, 1, np.minimum(np.sqrt(misses), _RETRY_FACTOR))
        if np.array_equal(_clip_length(wanted, at[leading], longest), lengths):
            break

    matrix = np.diag(rises)
    for i, j in itertools.combinations(range(len(at) * has_hessian), 2):
        both = value_at(centre + steps[i] + steps[j]) + value_at(centre - steps[i] - steps[j])
        matrix[i, j] = matrix[j, i] = (both - 2 * value_at(centre) - rises[i] - rises[j]) / 2
    inverse = np.linalg.inv(steps.T)
    slopes = (ahead - behind) / 2 + matrix @ (inverse @ (at - centre))
    return value, inverse.T @ slopes, inverse.T @ (matrix @ (inverse @ basis))


def _largest(values: np.ndarray, is_counted: np.ndarray) -> float:
    return float(np.max(np.abs(values), where=is_counted, initial=0))


def _step_within(
    at: np.ndarray, length: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """Return a step up if the bounds allow it, or else the longest toward the farther bound."""
    goes_up = (at + length <= upper) | (upper - at >= at - lower)
    return np.where(goes_up, np.minimum(length, upper - at), -np.minimum(length, at - lower))  # type: ignore[no-any-return]


def _scales(point: np.ndarray, size: float) -> np.ndarray:
    """Return each parameter's scale. One at 0 may be as large as any other, or as the result."""
    return np.maximum(1, np.where(point == 0, max(size, np.abs(point).max()), np.abs(point)))  # type: ignore[no-any-return]


def _clip_length(length: np.ndarray, at: np.ndarray, longest: np.ndarray) -> np.ndarray:
    shortest = _SHORTEST_STEP_IN_ULPS * np.spacing(np.abs(at))
    return np.minimum(np.maximum(length, shortest), longest)  # type: ignore[no-any-return]
