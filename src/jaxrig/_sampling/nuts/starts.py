"""Finds where each chain starts, and a unit for each coordinate there, whatever the model's units.

It is NumPy, for all chains at once. No chain depends on the others.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._parallel.inputs import Array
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
_STEEP, _GENTLE, _SHARP, _FAINT = 10.0, 0.3, 100.0, 1e-5
_GROWTH, _SHRINKAGE = 1.6, 0.3
_MOST_MOVES, _MOST_PROBES, _MOST_ROUNDS = 1000, 40, 4
_ORDINARY_DECADES = 4.5  # by which a unit may differ from 1
_VALUES_SEEN = 1000
_MOST_CHANGE = 100.0  # of a unit, after one probe


def at_random(seeds: np.ndarray, size: int, dtype: np.dtype) -> Propose:
    def propose(rows: np.ndarray, tries: np.ndarray) -> np.ndarray:
        # Negative numbers keep these apart from the chain's draws.
        key = hashing.fold_in((seeds[rows, :1], seeds[rows, 1:]), -1 - tries[:, None])
        return _RADIUS * (2 * hashing.uniform(key, np.arange(size), dtype) - 1)  # type: ignore[no-any-return]

    return propose


class Start(NamedTuple):
    """Each array has a row for each chain. A point is not finite if its chain cannot start."""

    point: Point
    units: np.ndarray
    """Over which each coordinate changes the potential noticeably."""

    @property
    def free_energy(self) -> np.ndarray:
        """Minus the logarithm of the probability near each point: its density times its volume.

        A funnel's neck has a high density, but little volume. The result is infinite where the
        point is not finite, or the volume is lost in rounding.
        """
        rounding = np.finfo(self.units.dtype).eps ** 0.8 * abs(self.point.position)
        is_known = is_finite(self.point) & (self.units > rounding).all(axis=1)
        energy = self.point.potential - np.log(self.units).sum(axis=1)
        return np.asarray(np.where(is_known, energy, np.inf))


@np.errstate(all="ignore")
def find(
    chains: np.ndarray, size: int, propose: Propose, given: Evaluate, steep: float = _STEEP
) -> Start:
    """For the chains in these rows: a good proposal, moved down any slope that is this steep."""

    def evaluate(rows: np.ndarray, positions: np.ndarray) -> Point:
        return given(chains[rows], positions)

    tries = _best_tries(chains, size, propose, given)
    point = Point._make(map(np.array, given(chains, propose(chains, tries))))
    is_free = point.position != propose(chains, tries + 1)  # and not given by the user
    start, rows = Start(point, np.ones_like(point.position)), np.flatnonzero(is_finite(point))
    for _ in range(_MOST_ROUNDS):
        _descend(rows, start, np.where(is_free, steep, np.inf), evaluate)
        rows = _equilibrate(rows, start, evaluate)
    return start


@np.errstate(all="ignore")
def mend_far_units(
    start: Start, data: list[Array], from_prior: Propose, evaluate: Evaluate
) -> None:
    """Start anew from the prior where the model's units are far from 1. That is slow to compile.

    Such units show in the data or in the start. But heavy tails hide a narrow peak from the
    descent, so this also looks for one at 0.
    """
    (count, size), sizes = start.units.shape, list(map(_typical_size, data))
    rows = np.arange(count)
    near, nearer = (evaluate(rows, start.point.position * x).potential for x in (1e-7, 1e-30))
    if not len(rows := rows[_is_far(sizes) | _is_far(start.units) | (nearer < near - _STEEP)]):
        return
    # With flat priors, only a descent to the mode itself finds a scatter that is far below 1.
    doubt = _FAR_BETTER + _STEEP * size
    for steep, allowance in ((_STEEP, doubt), (_GENTLE, -doubt)):
        other = find(rows, size, from_prior, evaluate, steep)
        is_taken = other.free_energy < start.free_energy[rows] + allowance
        for whole, part in zip(*map(jax.tree.leaves, (start, other)), strict=True):
            whole[rows[is_taken]] = part[is_taken]


def _typical_size(x: Array) -> float:
    """Of an array's first real numbers, or 0 if it has none or lies on several devices."""
    is_sharded = isinstance(x, jax.Array) and len(x.sharding.device_set) > 1
    if is_sharded or not (np.size(x) and jnp.issubdtype(jnp.result_type(x), np.floating)):
        return 0
    return float(np.median(np.nan_to_num(abs(np.asarray(x).flat[:_VALUES_SEEN]))))


def _is_far(sizes: Any) -> Any:
    decades = abs(np.log10(sizes))
    return ((decades > _ORDINARY_DECADES) & (decades < np.inf)).any(axis=-1)


def is_finite(point: Point) -> np.ndarray:
    return np.isfinite(point.potential) & np.isfinite(point.gradient).all(axis=-1)  # type: ignore[no-any-return]


def _best_tries(chains: np.ndarray, size: int, propose: Propose, evaluate: Evaluate) -> np.ndarray:
    """The first that is not far worse than the best. From a poor one, chains end in minor modes."""
    potentials = np.full((len(chains), _TRIES), np.inf)
    for tries in np.split(np.arange(_TRIES), [_CANDIDATES]):
        lacking = np.flatnonzero(np.isinf(potentials).all(axis=1))
        pairs = np.stack([lacking.repeat(len(tries)), np.tile(tries, len(lacking))])
        for first in range(0, pairs.shape[1], step := max(1, _BLOCK_VALUES // size)):
            rows, numbers = pairs[:, first : first + step]
            point = evaluate(chains[rows], propose(chains[rows], numbers))
            potentials[rows, numbers] = np.where(is_finite(point), point.potential, np.inf)
    return np.argmax(potentials <= potentials.min(axis=1, keepdims=True) + _FAR_BETTER, axis=1)  # type: ignore[no-any-return]


def _descend(rows: np.ndarray, start: Start, steep: np.ndarray, evaluate: Evaluate) -> None:
    """Move the points down any steep slope, by Rprop (Riedmiller and Braun 1993).

    Each coordinate moves by its unit, which grows until it overshoots. Only the gradient's signs
    steer it, so slopes may differ by any factor. It stops short of the mode, or of a funnel's neck.
    """
    (point, units), is_under_way = start, np.zeros(steep.shape, bool)
    for _ in range(_MOST_MOVES):
        falls = abs(point.gradient[rows]) * units[rows]
        moves = falls > steep[rows] * np.where(is_under_way[rows], 0.1, 1)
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
        is_under_way[rows] = moves & ~overshoots
        for whole, part in zip(point, trial, strict=True):
            whole[rows[is_better]] = part[is_better]


def _equilibrate(rows: np.ndarray, start: Start, evaluate: Evaluate) -> np.ndarray:
    """Change each unit over which the potential changes far too much, or too little to notice.

    Returns the rows in which any has grown, since those may now be on a steep slope.
    """
    point, units = start
    before, is_faint = units.copy(), np.zeros(units.shape, bool)
    for _ in range(_MOST_PROBES):
        if not len(rows):
            break
        here, own = point.gradient[rows], units[rows]
        trial = evaluate(rows, point.position[rows] - np.copysign(own, here))
        bend = np.nan_to_num(abs(trial.gradient - here) * own, nan=np.inf)
        bend[~np.isfinite(trial.potential) & (bend <= _SHARP).all(axis=1)] = np.inf
        slope = np.maximum(abs(here) * own, bend)
        is_faint[rows] = slope < np.where(is_faint[rows], _GENTLE, _FAINT)
        is_wrong = (bend > _SHARP) | is_faint[rows]
        factors = (np.where(bend > 1, bend, slope) ** -0.5).clip(1 / _MOST_CHANGE, _MOST_CHANGE)
        units[rows] *= np.where(is_wrong, factors, 1)
        rows = rows[is_wrong.any(axis=1)]
    units[is_faint] = before[is_faint]  # the potential is flat
    return np.flatnonzero((units > before).any(axis=1))
