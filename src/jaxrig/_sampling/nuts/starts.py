"""Finds where each chain starts, and a unit for each coordinate there, whatever the model's units.

It is NumPy, for all chains at once. No chain depends on the others.
"""

from collections.abc import Callable

import numpy as np

from jaxrig._sampling.nuts import hashing
from jaxrig._sampling.nuts.trajectories import Point

Propose = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From some chains' rows, and the number of a try for each, to their positions."""
Evaluate = Callable[[np.ndarray, np.ndarray], Point]
"""From some chains' rows, and a position for each."""

_RADIUS, _TRIES = 2, 100  # those of NumPyro's `init_to_uniform`
_CANDIDATES = 24
_FAR_BETTER = 50  # in potential. Within it the starts stay spread out, for R-hat's sake
_BLOCK_VALUES = 2**20

# In potential, over one unit of a coordinate.
_STEEP, _FAINT = 30.0, 1e-5
_GROWTH, _SHRINKAGE = 1.6, 0.3
_MOST_MOVES, _MOST_PROBES, _MOST_ROUNDS = 1000, 40, 4
_MOST_CHANGE = 100.0  # of a unit, after one probe


def at_random(seeds: np.ndarray, size: int, dtype: np.dtype) -> Propose:
    def propose(rows: np.ndarray, tries: np.ndarray) -> np.ndarray:
        # Draws are numbered from 0 up.
        key = hashing.fold_in((seeds[rows, :1], seeds[rows, 1:]), -1 - tries[:, None])
        return _RADIUS * (2 * hashing.uniform(key, np.arange(size), dtype) - 1)  # type: ignore[no-any-return]

    return propose


def find(count: int, size: int, propose: Propose, evaluate: Evaluate) -> tuple[Point, np.ndarray]:
    """Each chain's point, which is not finite if it cannot start, and the units there."""
    rows = np.arange(count)
    with np.errstate(all="ignore"):
        tries = _best_tries(rows, size, propose, evaluate)
        point = Point._make(map(np.array, evaluate(rows, propose(rows, tries))))
        is_free = point.position != propose(rows, tries + 1)  # and not given by the user
        units, rows = np.ones_like(point.position), rows[is_finite(point)]
        for _ in range(_MOST_ROUNDS):
            _descend(rows, point, units, is_free, evaluate)
            rows = _equilibrate(rows, point, units, evaluate)
    return point, units


def is_finite(point: Point) -> np.ndarray:
    return np.isfinite(point.potential) & np.isfinite(point.gradient).all(axis=-1)  # type: ignore[no-any-return]


def _best_tries(rows: np.ndarray, size: int, propose: Propose, evaluate: Evaluate) -> np.ndarray:
    """The first that is not far worse than the best. From a poor one, chains end in minor modes."""
    potentials = np.full((len(rows), _TRIES), np.inf)
    for tries in np.split(np.arange(_TRIES), [_CANDIDATES]):
        lacking = rows[np.isinf(potentials).all(axis=1)]
        pairs = np.stack([lacking.repeat(len(tries)), np.tile(tries, len(lacking))])
        for first in range(0, pairs.shape[1], step := max(1, _BLOCK_VALUES // size)):
            some, numbers = pairs[:, first : first + step]
            point = evaluate(some, propose(some, numbers))
            potentials[some, numbers] = np.where(is_finite(point), point.potential, np.inf)
    return np.argmax(potentials <= potentials.min(axis=1, keepdims=True) + _FAR_BETTER, axis=1)  # type: ignore[no-any-return]


def _descend(
    rows: np.ndarray, point: Point, units: np.ndarray, is_free: np.ndarray, evaluate: Evaluate
) -> None:
    """Move the points down any steep slope, by Rprop (Riedmiller and Braun 1993).

    Each coordinate moves by its unit, which grows until it overshoots. Only the gradient's signs
    steer it, so slopes may differ by any factor. It stops short of the mode, or of a funnel's neck.
    """
    for _ in range(_MOST_MOVES):
        moves = is_free[rows] & (abs(point.gradient[rows]) * units[rows] > _STEEP)
        is_moving = moves.any(axis=1)
        if not len(rows := rows[is_moving]):
            return
        moves, uphill = moves[is_moving], np.sign(point.gradient[rows])
        trial = evaluate(rows, point.position[rows] - moves * uphill * units[rows])
        is_better = is_finite(trial) & (trial.potential <= point.potential[rows])
        overshoots = moves & (np.sign(trial.gradient) == -uphill)
        is_blamed = overshoots | (~is_better & ~overshoots.any(axis=1))[:, None]
        factors = np.where(is_blamed, _SHRINKAGE, np.where(is_better, _GROWTH, 1)[:, None])
        units[rows] *= np.where(moves, factors, 1)
        for whole, part in zip(point, trial, strict=True):
            whole[rows[is_better]] = part[is_better]


def _equilibrate(
    rows: np.ndarray, point: Point, units: np.ndarray, evaluate: Evaluate
) -> np.ndarray:
    """Change each unit over which the potential changes far too much, or too little to notice.

    Returns the rows in which any has grown, since those may now be on a steep slope.
    """
    before, is_faint = units.copy(), np.zeros(units.shape, bool)
    for _ in range(_MOST_PROBES):
        if not len(rows):
            break
        here, own = point.gradient[rows], units[rows]
        trial = evaluate(rows, point.position[rows] - np.copysign(own, here))
        bend = np.nan_to_num(abs(trial.gradient - here) * own, nan=np.inf)
        bend[~np.isfinite(trial.potential) & (bend <= _STEEP**2).all(axis=1)] = np.inf
        slope = np.maximum(abs(here) * own, bend)
        is_faint[rows] = slope < _FAINT
        is_wrong = (bend > _STEEP**2) | is_faint[rows]
        factors = (np.where(bend > 1, bend, slope) ** -0.5).clip(1 / _MOST_CHANGE, _MOST_CHANGE)
        units[rows] *= np.where(is_wrong, factors, 1)
        rows = rows[is_wrong.any(axis=1)]
    units[is_faint] = before[is_faint]  # the potential is flat
    return np.flatnonzero((units > before).any(axis=1))
