"""Finds each chain's initial point, and a scale for each coordinate there, in any model's units.

1. Draw candidates, and take the first that is not far worse than the best.
2. Descend any steep slope of the potential, by Rprop.
3. Adjust each scale by finite differences of the gradient, until a move by it changes the potential
   noticeably but not hugely. Go back to 2 if a scale has grown.

This is NumPy, for all chains at once. No chain depends on the others.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._sampling.nuts import prng
from jaxrig._sampling.nuts.trajectories import Point
from jaxrig._support.type_aliases import Array

Propose = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A function from the indices of some chains, and an attempt's number for each, to positions."""
Evaluate = Callable[[np.ndarray, np.ndarray], Point]
"""A function from the indices of some chains, and a position for each, to their points."""

_RADIUS, _MAX_ATTEMPTS = 2, 100  # as for NumPyro's `init_to_uniform`
_CANDIDATES = 24  # the attempts that every chain makes
_POTENTIAL_MARGIN = 50  # over the best candidate. It keeps the starts spread out, for R-hat's sake
_BLOCK_VALUES = 2**20

# Changes in the potential over one scale of a coordinate.
_STEEP_SLOPE, _GENTLE_SLOPE, _FLAT_SLOPE, _MAX_CURVATURE = 10.0, 0.3, 1e-5, 100.0
_RPROP_GROWTH, _RPROP_SHRINKAGE = 1.6, 0.3
_MAX_RPROP_STEPS, _MAX_PROBES, _MAX_ROUNDS = 1000, 40, 4
_MAX_SCALE_CHANGE = 100.0  # the factor after one probe
_ORDINARY_DECADES = 4.5  # a scale that is further from 1 is extreme
_VALUES_INSPECTED = 1000  # in each array of data


def uniform_proposal(seeds: np.ndarray, size: int, dtype: np.dtype) -> Propose:
    """Return the equivalent of NumPyro's `init_to_uniform`, which needs no compiling."""

    def propose(rows: np.ndarray, attempts: np.ndarray) -> np.ndarray:
        # Negative numbers keep these keys apart from those of the chain's draws.
        key = prng.fold_in((seeds[rows, :1], seeds[rows, 1:]), -1 - attempts[:, None])
        return _RADIUS * (2 * prng.uniform(key, np.arange(size), dtype) - 1)  # type: ignore[no-any-return]

    return propose


class Start(NamedTuple):
    """The initial points, with a row for each chain. A chain that cannot start has a NaN or inf."""

    point: Point
    scales: np.ndarray
    """For each coordinate, a distance over which the potential changes noticeably."""

    @property
    def free_energy(self) -> np.ndarray:
        """Minus the logarithm of the probability near each point: its density times its volume.

        A funnel's neck has a high density, but little volume. The result is infinite where the
        point is not finite, or the volume is lost in rounding.
        """
        rounding = np.finfo(self.scales.dtype).eps ** 0.8 * abs(self.point.position)
        is_known = is_finite(self.point) & (self.scales > rounding).all(axis=1)
        energy = self.point.potential - np.log(self.scales).sum(axis=1)
        return np.asarray(np.where(is_known, energy, np.inf))


@np.errstate(all="ignore")
def find(
    chains: np.ndarray, size: int, propose: Propose, evaluate: Evaluate, slope: float = _STEEP_SLOPE
) -> Start:
    """Find starts for the chains with these indices, descending wherever `slope` is exceeded."""

    def evaluate_rows(rows: np.ndarray, positions: np.ndarray) -> Point:
        return evaluate(chains[rows], positions)

    attempts = _choose_attempts(chains, size, propose, evaluate)
    point = Point._make(map(np.array, evaluate(chains, propose(chains, attempts))))
    # A coordinate that is the same in the next attempt was given by the user, and must stay.
    is_free = point.position != propose(chains, attempts + 1)
    start, rows = Start(point, np.ones_like(point.position)), np.flatnonzero(is_finite(point))
    for _ in range(_MAX_ROUNDS):
        _rprop(rows, start, np.where(is_free, slope, np.inf), evaluate_rows)
        rows = _adjust_scales(rows, start, evaluate_rows)
    return start


@np.errstate(all="ignore")
def retry_extreme_scales(
    start: Start, data: list[Array], from_prior: Propose, evaluate: Evaluate
) -> None:
    """Search again from the prior where the model's units are far from 1, and update `start`.

    Other models are spared this, since sampling the prior is slow to compile. Extreme units show in
    the data or in the scales. But heavy tails hide a narrow peak from the descent, so this also
    looks for one at 0.
    """
    (count, size), magnitudes = start.scales.shape, list(map(_typical_magnitude, data))
    rows = np.arange(count)
    near, nearer = (evaluate(rows, start.point.position * x).potential for x in (1e-7, 1e-30))
    has_peak_at_zero = nearer < near - _STEEP_SLOPE
    if not len(
        rows := rows[_is_extreme(magnitudes) | _is_extreme(start.scales) | has_peak_at_zero]
    ):
        return
    # A start from the prior wins unless it is far worse. With flat priors, only a descent to the
    # mode itself finds a scatter that is far below 1, and that start wins only if it is far better.
    margin = _POTENTIAL_MARGIN + _STEEP_SLOPE * size
    for slope, allowance in ((_STEEP_SLOPE, margin), (_GENTLE_SLOPE, -margin)):
        other = find(rows, size, from_prior, evaluate, slope)
        is_taken = other.free_energy < start.free_energy[rows] + allowance
        for whole, part in zip(*map(jax.tree.leaves, (start, other)), strict=True):
            whole[rows[is_taken]] = part[is_taken]


def _typical_magnitude(x: Array) -> float:
    """Return the median magnitude of an array's first floats, or 0 if it has none or is sharded."""
    is_sharded = isinstance(x, jax.Array) and len(x.sharding.device_set) > 1
    if is_sharded or not (np.size(x) and jnp.issubdtype(jnp.result_type(x), np.floating)):
        return 0
    return float(np.median(np.nan_to_num(abs(np.asarray(x).flat[:_VALUES_INSPECTED]))))


def _is_extreme(magnitudes: Any) -> Any:
    """Return whether any finite, nonzero magnitude along the last axis is very far from 1."""
    decades = abs(np.log10(magnitudes))
    return ((decades > _ORDINARY_DECADES) & (decades < np.inf)).any(axis=-1)


def is_finite(point: Point) -> np.ndarray:
    return np.isfinite(point.potential) & np.isfinite(point.gradient).all(axis=-1)  # type: ignore[no-any-return]


def _choose_attempts(
    chains: np.ndarray, size: int, propose: Propose, evaluate: Evaluate
) -> np.ndarray:
    """Return the number of each chain's first attempt that is not far worse than its best.

    From a poor start, chains end in minor modes. Only a chain that has no finite point among its
    first `_CANDIDATES` attempts makes the others.
    """
    potentials = np.full((len(chains), _MAX_ATTEMPTS), np.inf)
    for attempts in np.split(np.arange(_MAX_ATTEMPTS), [_CANDIDATES]):
        lacking = np.flatnonzero(np.isinf(potentials).all(axis=1))
        pairs = np.stack([lacking.repeat(len(attempts)), np.tile(attempts, len(lacking))])
        for first in range(0, pairs.shape[1], step := max(1, _BLOCK_VALUES // size)):
            rows, numbers = pairs[:, first : first + step]
            point = evaluate(chains[rows], propose(chains[rows], numbers))
            potentials[rows, numbers] = np.where(is_finite(point), point.potential, np.inf)
    best = potentials.min(axis=1, keepdims=True)
    return np.argmax(potentials <= best + _POTENTIAL_MARGIN, axis=1)  # type: ignore[no-any-return]


def _rprop(rows: np.ndarray, start: Start, max_slopes: np.ndarray, evaluate: Evaluate) -> None:
    """Move the points down any steep slope in place, by Rprop (Riedmiller and Braun 1993).

    Each coordinate moves by its scale, which grows until it overshoots. Only the gradient's signs
    steer it, so slopes may differ by any factor. It stops short of the mode, or of a funnel's neck.
    """
    (point, scales), is_descending = start, np.zeros(max_slopes.shape, bool)
    for _ in range(_MAX_RPROP_STEPS):
        slopes = abs(point.gradient[rows]) * scales[rows]
        moves = slopes > max_slopes[rows] * np.where(is_descending[rows], 0.1, 1)
        is_moving = moves.any(axis=1)
        if not len(rows := rows[is_moving]):
            return
        moves, uphill = moves[is_moving], np.sign(point.gradient[rows])
        trial = evaluate(rows, point.position[rows] - moves * uphill * scales[rows])
        is_better = is_finite(trial) & (trial.potential <= point.potential[rows])
        overshoots = moves & (np.sign(trial.gradient) == -uphill)
        # If a step fails although no coordinate overshoots, all of them shrink.
        shrinks = overshoots | (~is_better & ~overshoots.any(axis=1))[:, None]
        growth = np.where(is_better, _RPROP_GROWTH, 1)[:, None]
        scales[rows] *= np.where(moves, np.where(shrinks, _RPROP_SHRINKAGE, growth), 1)
        is_descending[rows] = moves & ~overshoots
        for whole, part in zip(point, trial, strict=True):
            whole[rows[is_better]] = part[is_better]


def _adjust_scales(rows: np.ndarray, start: Start, evaluate: Evaluate) -> np.ndarray:
    """Change each scale over which the potential changes far too much, or too little to notice.

    Return the rows in which a scale has grown, since those may then be on a steep slope.
    """
    point, scales = start
    before, is_flat = scales.copy(), np.zeros(scales.shape, bool)
    for _ in range(_MAX_PROBES):
        if not len(rows):
            break
        gradient, step = point.gradient[rows], scales[rows]
        trial = evaluate(rows, point.position[rows] - np.copysign(step, gradient))
        curvature = np.nan_to_num(abs(trial.gradient - gradient) * step, nan=np.inf)
        # If the potential is not finite and no coordinate stands out, all of them shrink.
        curvature[~np.isfinite(trial.potential) & (curvature <= _MAX_CURVATURE).all(axis=1)] = (
            np.inf
        )
        slope = np.maximum(abs(gradient) * step, curvature)
        is_flat[rows] = slope < np.where(is_flat[rows], _GENTLE_SLOPE, _FLAT_SLOPE)
        is_wrong = (curvature > _MAX_CURVATURE) | is_flat[rows]
        factors = np.where(curvature > 1, curvature, slope) ** -0.5
        scales[rows] *= np.where(
            is_wrong, factors.clip(1 / _MAX_SCALE_CHANGE, _MAX_SCALE_CHANGE), 1
        )
        rows = rows[is_wrong.any(axis=1)]
    scales[is_flat] = before[is_flat]  # the potential is flat at every scale
    return np.flatnonzero((scales > before).any(axis=1))
