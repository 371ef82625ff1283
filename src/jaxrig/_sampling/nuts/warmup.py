"""Adapts the chains at the end of each window of their warm-up. Each chain adapts alone."""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxrig._hardware import blas
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._sampling.nuts import metric as metrics
from jaxrig._sampling.nuts.metric import Metric
from jaxrig._sampling.nuts.trajectories import Draw, State, Tuning

LEAST_STEPS = 20  # as for NumPyro's mass matrix

_FIRST_END = 4
_LAST_END = 0.55  # of the warm-up. The step size needs the rest, to meet every part of a funnel

_EARLY_STEPS, _EARLY_STEP_SIZES = 200, (0.05, 2.0)
# Of the rejections that the target allows, this share is given up where the misfit is this large.
_MOST_CAUTION, _CAUTIOUS_MISFIT = 0.55, 0.1
_HIGHEST_TARGET = 0.97
_STRAY_DIVERGENCES = 2  # in a window. So few need no further caution, unless the chain is slow

# The longest trajectory on a Gaussian, and the misfit at which that is e times as long.
_HALF_ORBIT = 0.9 * np.pi, 0.02
_SHORT_HOP = 0.27 * np.pi, 0.12

# A chain is slow if it takes this many draws to forget a coordinate, and finds one this much wider
# than its metric has it.
_SLOW_DRAWS, _WIDE = 2.5, 1.4
# Its trajectories then last this long for each unit of width beyond the second number, and at least
# this share of the window's. Trees end on a power of 2, so even that usually doubles their steps.
_TIME_PER_WIDTH, _WIDTH_CROSSED, _LEAST_SHARE = 4.2, 0.8, 0.95
_LEAST_BFMI = 0.3  # below which they stay as they are
# Its extra window ends at this share of the warm-up, if it then has this many steps.
_EXTRA_END, _LEAST_EXTRA_STEPS = 0.78, 100
_LEAST_EXTRA_SHARE = 0.8  # of the duration that it had in that window
_EXTRA_COUNT = 20  # as if the step size had been tuned so often, since it is nearly right already

# Divergences shrink the final step by a power of their number. But a share of it is kept, and the
# deepest tree must still last for a share of a slow chain's duration.
_DIVERGENCE_POWER, _LEAST_STEP_KEPT, _LEAST_DURATION_KEPT = 0.4, 0.33, 0.7

_MOST_WITHOUT_THREADS = 16  # dimensions, for which BLAS starts none and need not be held back
_BLOCK_VALUES = 2**17  # of the windows that are worked on at once


class _Window(NamedTuple):
    """Each array is shaped (chains, draws, ...)."""

    positions: np.ndarray
    gradients: np.ndarray
    jumps: np.ndarray
    """From the draw just before, which may not be in the window."""
    times: np.ndarray
    """For which the trajectories were integrated."""
    diverging: np.ndarray
    energies: np.ndarray


class Warmup:
    """Collects each window's draws, and adapts the chains at its end.

    A window is the later half of the steps so far, which forgets the way in from the start. Chains
    that are slow in the last of those get one more, in which their trajectories are long.
    """

    def __init__(self, steps: int, done: int, depth: int) -> None:
        self._steps, self._most_leaves = steps, 2**depth - 1
        self._last_end = last = int(_LAST_END * steps)
        ends = (last >> k for k in reversed(range(last.bit_length())))
        windows = [range(end // 2, end) for end in ends if end >= _FIRST_END]
        if len(extra := range(last, int(_EXTRA_END * steps))) >= _LEAST_EXTRA_STEPS:
            windows.append(extra)
        self._windows = [window for window in windows if window.stop > done]
        self._parts: list[_Window] = []
        self._divergences: Array = 0  # of each chain, since `_last_end`

    def steps_to_go(self, done: int, state: State) -> int:
        """The number of steps until the window ends, or the warm-up does.

        It drops the extra window, once that is next, if no chain's trajectories were lengthened.
        """
        if done == self._last_end and not _is_lengthened(state).any():
            self._windows = []
        stop = self._windows[0].stop if self._windows else self._steps
        return stop - done if done < stop else sys.maxsize

    def after(self, steps: range, before: np.ndarray, draws: Draw, state: State) -> State | None:
        """Take in the draws from the position `before` to `state`. Returns any adapted state."""
        if self._last_end <= steps.start < self._steps:
            self._divergences += draws.stats.diverging.sum(axis=1)
        if self._windows:
            self._collect(steps, before, draws)
            if steps.stop >= self._windows[0].stop:
                return self._end_window(state)
        elif steps.stop == self._steps and np.any(self._divergences):
            return _with_smaller_steps(state, self._divergences, self._most_leaves)
        return None

    def _collect(self, steps: range, before: np.ndarray, draws: Draw) -> None:
        (positions, _, gradients), stats, span = draws.point, draws.stats, self._windows[0]
        rows = min(metrics.most_rows(positions.shape[2]), len(span))
        wanted = np.linspace(span[0], span[-1], rows).round().astype(int)
        places = wanted[(steps.start <= wanted) & (wanted < steps.stop)] - steps.start
        jumps = np.diff(positions, axis=1, prepend=before[:, None])
        times = stats.num_steps * stats.step_size
        kept = positions, gradients, jumps, times, stats.diverging, stats.energy
        self._parts.append(_Window._make(x[:, places] for x in kept))

    def _end_window(self, state: State) -> State:
        fields = zip(*self._parts, strict=True)
        window = _Window._make(np.concatenate(parts, axis=1, dtype=float) for parts in fields)
        done, self._parts = self._windows.pop(0).stop, []
        if done > self._last_end:
            return _by_blocks(_refined, state, window)
        adapt = functools.partial(_adapted, done=done, is_last=done == self._last_end)
        return _by_blocks(adapt, state, window)


def _by_blocks(adapt: Callable[[State, _Window], State], state: State, window: _Window) -> State:
    size = max(1, _BLOCK_VALUES // window.positions[0].size)

    def block(first: int) -> State:
        return adapt(*jax.tree.map(lambda x: x[first : first + size], (state, window)))

    def join(old: Array, *parts: Array) -> PyTree:
        return np.concatenate(parts, dtype=old.dtype)

    is_large = window.positions.shape[2] > _MOST_WITHOUT_THREADS
    with np.errstate(all="ignore"), blas.single_threaded(if_=is_large):
        return jax.tree.map(join, state, *map(block, range(0, len(window.times), size)))  # type: ignore[no-any-return]


def _new_metric(state: State, window: _Window) -> tuple[Metric, np.ndarray]:
    """The metric that a window's draws give, and the old metric's misfit on them.

    The new metric's misfit on the same draws would be biased low.
    """
    old, (draws, gradients) = Metric._make(x.astype(float) for x in state.metric), window[:2]
    misfit = metrics.misfit(
        old.whiten_draws(draws - draws[:, -1:]), old.whiten_gradients(gradients)
    )
    # The scale that is guessed for a coordinate that has not moved is then relative to its step.
    units = old.widths * np.exp(state.tuning.average.clip(max=0))[:, None, None]
    mean_misfit, eps = misfit.mean(axis=2, keepdims=True), np.finfo(state.reach.dtype).eps
    metric = metrics.estimate(draws / units, gradients * units, mean_misfit, eps)
    return metric._replace(scale=metric.scale * units), misfit


def _adapted(state: State, window: _Window, *, done: int, is_last: bool) -> State:
    (metric, misfit), (_, log_step, _, target) = _new_metric(state, window), state.tuning
    if done < _EARLY_STEPS:
        # The step that made up for a bad metric would hold a good one back.
        log_step = log_step.clip(*np.log(_EARLY_STEP_SIZES))
    # On a standard normal every coordinate turns at pi. If a doubling falls just short of that, the
    # next completes the orbit, and NUTS misses the U-turn again and again. Before the last window a
    # hop will do, since a Gaussian's dense metric is exact however little the draws have moved.
    time, unit = _SHORT_HOP if metric.is_dense and not is_last else _HALF_ORBIT
    longest = time * np.exp(misfit.mean(axis=(1, 2)) / unit)
    reach = np.stack([np.zeros(len(longest)), longest], axis=1)
    if is_last:
        is_slow = _mixes_slowly(window, metric)
        duration = np.maximum(_time_to_cross(window, metric), _LEAST_SHARE * window.times.mean(1))
        is_lengthened = is_slow & (_energy_bfmi(window) > _LEAST_BFMI)
        reach[is_lengthened] = duration[is_lengthened, None]
        target = _cautious(target, misfit, window.diverging.sum(axis=1), is_slow)
    tuning = Tuning(log_step, log_step, np.zeros_like(log_step), target)
    return state._replace(tuning=tuning, metric=metric, reach=reach)


def _refined(state: State, window: _Window) -> State:
    """Estimate the metric of each lengthened chain again, from the extra window.

    Its short trajectories covered little of the posterior, so the old metric is overfitted.
    """
    metric, (_, log_step, count, target) = _new_metric(state, window)[0], state.tuning
    duration = np.maximum(_time_to_cross(window, metric), _LEAST_EXTRA_SHARE * state.reach[:, 0])
    tuning = Tuning(log_step, log_step, np.full_like(count, _EXTRA_COUNT), target)
    new = state._replace(tuning=tuning, metric=metric, reach=np.stack([duration] * 2, axis=1))
    return jax.tree.map(lambda x, old: np.where(_is_lengthened(state), x.T, old.T).T, new, state)  # type: ignore[no-any-return]


def _is_lengthened(state: State) -> np.ndarray:
    """Whether each chain's trajectories have a fixed, long duration."""
    return np.asarray(state.reach[:, 0] > 0)


def _mixes_slowly(window: _Window, metric: Metric) -> np.ndarray:
    """Which chains take many draws to cross a coordinate that their metric has too narrow.

    No linear map whitens a curved or heavy-tailed posterior, so some coordinates stay wide. The
    others turn first, and end the trajectory, which leaves the wide ones to a random walk.
    """
    mean_square_jumps = np.mean(window.jumps**2, axis=1)
    draws = np.fmax.reduce(4 * window.positions.var(axis=1) / mean_square_jumps - 1, axis=1)
    return np.asarray((draws > _SLOW_DRAWS) & (_greatest_width(window, metric) > _WIDE))


def _energy_bfmi(window: _Window) -> np.ndarray:
    """The Bayesian fraction of missing information of each chain's energy (E-BFMI).

    It is the variance of the energy's change in a draw, which equals the dimension, over that of
    the energy. Where it is low, as in a funnel, long trajectories gain nothing, as they keep
    their energy.
    """
    return np.asarray(window.positions.shape[2] / window.energies.var(axis=1))


def _greatest_width(window: _Window, metric: Metric) -> np.ndarray:
    """Each chain's largest ratio of a coordinate's standard deviation to the metric's."""
    return np.asarray(np.fmax.reduce(window.positions.std(axis=1) / metric.widths[:, 0], axis=1))


def _time_to_cross(window: _Window, metric: Metric) -> np.ndarray:
    return np.asarray(_TIME_PER_WIDTH * (_greatest_width(window, metric) - _WIDTH_CROSSED))


def _with_smaller_steps(state: State, divergences: np.ndarray, most_leaves: int) -> State:
    """Shrink each chain's final step size by its number of divergences since the last window.

    Tuning misses them, as one that ends a long trajectory hardly lowers the acceptance rate.
    """
    log_step = state.tuning.average
    share_of_tree = state.reach[:, 0] / np.exp(log_step) / most_leaves
    least = np.clip(_LEAST_DURATION_KEPT * share_of_tree, _LEAST_STEP_KEPT, 1)
    factor = np.maximum(least, (1 + 2 * divergences) ** -_DIVERGENCE_POWER)
    average = (log_step + np.log(factor)).astype(log_step.dtype)
    return state._replace(tuning=state.tuning._replace(average=average))


def _cautious(
    target: np.ndarray, misfit: np.ndarray, divergences: np.ndarray, is_slow: np.ndarray
) -> np.ndarray:
    """A higher acceptance rate. Where curvature varies, a step that suits its average diverges."""
    root_mean_square = np.mean(misfit**2, axis=(1, 2)) ** 0.5
    caution = _MOST_CAUTION * np.minimum(1, root_mean_square / _CAUTIOUS_MISFIT)
    rejections = (1 - target) * (1 - caution)
    # Longer trajectories will diverge more often than the window's did.
    fewer = rejections / np.maximum(
        1, np.where(is_slow, 2 * divergences, divergences - _STRAY_DIVERGENCES)
    )
    return np.maximum(1 - rejections, np.minimum(1 - fewer, _HIGHEST_TARGET))  # type: ignore[no-any-return]
