"""Window adaptation: the warm-up's updates of the metric, the step size and the time limits.

Each chain adapts alone, on this schedule:

1. Windows double in length, and the last ends at 55% of the warm-up. Each is the later half of the
   steps so far, so it forgets the way in from the start. Each gives a new metric, restarts the step
   size adaptation, and limits the integration time if the posterior looks Gaussian.
2. After the last window, the target acceptance rate is raised by how far the posterior is from a
   Gaussian. A chain that mixes slowly gets a long, fixed integration time, as in static HMC.
3. A chain with a fixed time gets its metric from one extra window, which ends at 78%.
4. The remaining steps tune only the step size, which finally shrinks if there were divergences.
"""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxrig._hardware import blas
from jaxrig._sampling.nuts import metric as metrics
from jaxrig._sampling.nuts.metric import Metric
from jaxrig._sampling.nuts.trajectories import Draw, State, StepSizeTuning
from jaxrig._support.type_aliases import Array, PyTree

MIN_STEPS = 20  # with fewer, NumPyro does not adapt its mass matrix either

_FIRST_WINDOW_END = 4
_LAST_WINDOW_END = 0.55  # of the warm-up. The step size needs the rest, to meet all of a funnel

_EARLY_STEPS, _EARLY_STEP_SIZES = 200, (0.05, 2.0)
# The target rejection rate falls in proportion to the misfit, by this share at this misfit or more.
_MAX_REJECTION_CUT, _MISFIT_FOR_MAX_CUT = 0.55, 0.1
_MAX_TARGET = 0.97
_TOLERATED_DIVERGENCES = 2  # in a window. So few leave the target alone, unless the chain is slow

# The maximum integration time on a Gaussian, and the misfit at which that is e times as long.
_HALF_ORBIT = 0.9 * np.pi, 0.02
_SHORT_ARC = 0.27 * np.pi, 0.12

# A chain is slow if a coordinate's autocorrelation time, and the width ratio, both exceed these.
_SLOW_AUTOCORRELATION_TIME, _SLOW_WIDTH_RATIO = 2.5, 1.4
# Its fixed integration time is linear in the width ratio, but at least this share of the window's
# mean. Trees end on a power of 2, so even that usually doubles their steps.
_TIME_PER_WIDTH, _WIDTH_OFFSET, _MIN_SHARE_OF_MEAN_TIME = 4.2, 0.8, 0.95
_MIN_BFMI = 0.3  # below which a slow chain keeps its U-turns
# The extra window ends at this share of the warm-up, and is left out if it has fewer steps.
_EXTRA_WINDOW_END, _MIN_EXTRA_STEPS = 0.78, 100
_MIN_SHARE_OF_EXTRA_TIME = 0.8  # the fixed time that remains after the extra window
_COUNT_AFTER_EXTRA = 20  # a low gain for the step size adaptation, which is nearly right already

# Divergences shrink the final step size by a power of their number. But a share of it remains, and
# the deepest tree must still last for a share of a slow chain's fixed time.
_DIVERGENCE_POWER, _MIN_SHARE_OF_STEP, _MIN_SHARE_OF_FIXED_TIME = 0.4, 0.33, 0.7

_MAX_UNTHREADED_DIMENSIONS = 16  # up to which BLAS starts no threads, and so needs no limit
_BLOCK_VALUES = 2**17  # in the windows of the chains that are adapted at once


class _Window(NamedTuple):
    """The draws that were collected in a window. Each array is shaped (chains, draws, ...)."""

    positions: np.ndarray
    gradients: np.ndarray
    jumps: np.ndarray
    """The change in position from the previous draw, which may not have been collected."""
    integration_times: np.ndarray
    diverging: np.ndarray
    energies: np.ndarray


class WindowAdaptation:
    """The warm-up of all chains: it collects each window's draws, and adapts at its end."""

    def __init__(self, steps: int, depth: int) -> None:
        self._steps, self._max_tree_steps = steps, 2**depth - 1
        self._last_end = last = int(_LAST_WINDOW_END * steps)
        ends = (last >> k for k in reversed(range(last.bit_length())))
        self._windows = [range(end // 2, end) for end in ends if end >= _FIRST_WINDOW_END]
        if len(extra := range(last, int(_EXTRA_WINDOW_END * steps))) >= _MIN_EXTRA_STEPS:
            self._windows.append(extra)
        self._collected: list[_Window] = []
        self._late_divergences: Array = 0  # of each chain, since `_last_end`

    def steps_to_update(self, done: int, state: State) -> int:
        """Return the number of steps until the next window ends, or else until the warm-up does."""
        window = self._next_window(done, state)
        stop = window.stop if window else self._steps
        return stop - done if done < stop else sys.maxsize

    def update(self, steps: range, before: np.ndarray, draws: Draw, state: State) -> State | None:
        """Record a segment's draws, and return the adapted state if the segment ends a phase.

        `before` has the chains' positions before the segment, and `state` is their state after it.
        """
        if self._last_end <= steps.start < self._steps:
            self._late_divergences += draws.stats.diverging.sum(axis=1)
        if window := self._next_window(steps.start, state):
            self._collected.append(_collect(window, steps, before, draws))
            if steps.stop >= window.stop:
                return self._end_window(window.stop, state)
        elif steps.stop == self._steps and np.any(self._late_divergences):
            return _shrink_step_size(state, self._late_divergences, self._max_tree_steps)
        return None

    def _next_window(self, done: int, state: State) -> range | None:
        """Return the next window to end. The extra one counts only if a chain has a fixed time."""
        if done >= self._last_end and not _has_fixed_time(state).any():
            return None
        return next((window for window in self._windows if window.stop > done), None)

    def _end_window(self, done: int, state: State) -> State:
        fields, self._collected = zip(*self._collected, strict=True), []
        window = _Window._make(np.concatenate(parts, axis=1, dtype=float) for parts in fields)
        if done > self._last_end:
            return _adapt_in_blocks(_adapt_to_extra_window, state, window)
        adapt = functools.partial(_adapt_to_window, done=done, is_last=done == self._last_end)
        return _adapt_in_blocks(adapt, state, window)


def _collect(window: range, steps: range, before: np.ndarray, draws: Draw) -> _Window:
    """Return a segment's share of the evenly spaced draws that a window needs."""
    (positions, _, gradients), stats = draws.point, draws.stats
    count = min(metrics.max_draws(positions.shape[2]), len(window))
    wanted = np.linspace(window[0], window[-1], count).round().astype(int)
    columns = wanted[(steps.start <= wanted) & (wanted < steps.stop)] - steps.start
    jumps = np.diff(positions, axis=1, prepend=before[:, None])
    times = stats.num_steps * stats.step_size
    fields = positions, gradients, jumps, times, stats.diverging, stats.energy
    return _Window._make(x[:, columns] for x in fields)


def _adapt_in_blocks(
    adapt: Callable[[State, _Window], State], state: State, window: _Window
) -> State:
    """Apply `adapt` to a few chains at a time, which bounds the size of its temporary arrays."""
    chains, _, dimensions = window.positions.shape
    size = max(1, _BLOCK_VALUES // window.positions[0].size)

    def block(first: int) -> State:
        return adapt(*jax.tree.map(lambda x: x[first : first + size], (state, window)))

    def join(old: Array, *parts: Array) -> PyTree:
        return np.concatenate(parts, dtype=old.dtype)

    is_large = dimensions > _MAX_UNTHREADED_DIMENSIONS
    with np.errstate(all="ignore"), blas.single_threaded(if_=is_large):
        return jax.tree.map(join, state, *map(block, range(0, chains, size)))  # type: ignore[no-any-return]


def _new_metric(state: State, window: _Window) -> tuple[Metric, np.ndarray]:
    """Return the metric that a window's draws give, and the old metric's misfit on them.

    The new metric's misfit on the same draws would be biased low.
    """
    old, (draws, gradients) = Metric._make(x.astype(float) for x in state.metric), window[:2]
    misfit = metrics.misfit(
        old.whiten_draws(draws - draws[:, -1:]), old.whiten_gradients(gradients)
    )
    # The scale that is guessed for a coordinate that has not moved is then relative to its step.
    units = old.widths * np.exp(state.tuning.average.clip(max=0))[:, None, None]
    mean_misfit, eps = misfit.mean(axis=2, keepdims=True), np.finfo(state.time_limits.dtype).eps
    metric = metrics.estimate(draws / units, gradients * units, mean_misfit, eps)
    return metric._replace(scale=metric.scale * units), misfit


def _adapt_to_window(state: State, window: _Window, *, done: int, is_last: bool) -> State:
    """Return the state with a new metric and time limits, and a restarted step size adaptation."""
    (metric, misfit), (_, log_step, _, target) = _new_metric(state, window), state.tuning
    if done < _EARLY_STEPS:
        # The step size that made up for a bad metric would hold a good one back.
        log_step = log_step.clip(*np.log(_EARLY_STEP_SIZES))
    # On a standard normal every coordinate turns at pi. If a doubling falls just short of that, the
    # next completes the orbit, and NUTS misses the U-turn again and again. Before the last window a
    # short arc will do, since a Gaussian's dense metric is exact however little the draws moved.
    time, misfit_scale = _SHORT_ARC if metric.is_dense and not is_last else _HALF_ORBIT
    max_time = time * np.exp(misfit.mean(axis=(1, 2)) / misfit_scale)
    limits = np.stack([np.zeros(len(max_time)), max_time], axis=1)
    if is_last:
        # No linear map whitens a curved or heavy-tailed posterior, so some coordinates stay wide.
        # The others turn first and end the trajectory, which leaves the wide ones to a random walk.
        width_ratio = _width_ratio(window, metric)
        is_correlated = _autocorrelation_time(window) > _SLOW_AUTOCORRELATION_TIME
        is_slow = is_correlated & (width_ratio > _SLOW_WIDTH_RATIO)
        min_time = _MIN_SHARE_OF_MEAN_TIME * window.integration_times.mean(axis=1)
        is_fixed = is_slow & (_energy_bfmi(window) > _MIN_BFMI)
        limits[is_fixed] = _fixed_time(width_ratio, min_time)[is_fixed, None]
        target = _raise_target(target, misfit, window.diverging.sum(axis=1), is_slow)
    tuning = StepSizeTuning(log_step, log_step, np.zeros_like(log_step), target)
    return state._replace(tuning=tuning, metric=metric, time_limits=limits)


def _adapt_to_extra_window(state: State, window: _Window) -> State:
    """Estimate the metric again for each chain that has a fixed integration time.

    Such a chain's short trajectories covered little of the posterior, so its metric is overfitted.
    """
    metric, (_, log_step, count, target) = _new_metric(state, window)[0], state.tuning
    min_time = _MIN_SHARE_OF_EXTRA_TIME * state.time_limits[:, 0]
    time = _fixed_time(_width_ratio(window, metric), min_time)
    tuning = StepSizeTuning(log_step, log_step, np.full_like(count, _COUNT_AFTER_EXTRA), target)
    new = state._replace(tuning=tuning, metric=metric, time_limits=np.stack([time] * 2, axis=1))
    return jax.tree.map(lambda x, old: np.where(_has_fixed_time(state), x.T, old.T).T, new, state)  # type: ignore[no-any-return]


def _has_fixed_time(state: State) -> np.ndarray:
    return np.asarray(state.time_limits[:, 0] > 0)


def _fixed_time(width_ratio: np.ndarray, min_time: np.ndarray) -> np.ndarray:
    """Return an integration time in which each chain can cross its widest coordinate."""
    return np.asarray(np.maximum(_TIME_PER_WIDTH * (width_ratio - _WIDTH_OFFSET), min_time))


def _width_ratio(window: _Window, metric: Metric) -> np.ndarray:
    """Return each chain's largest ratio of a coordinate's standard deviation to the metric's."""
    return np.asarray(np.fmax.reduce(window.positions.std(axis=1) / metric.widths[:, 0], axis=1))


def _autocorrelation_time(window: _Window) -> np.ndarray:
    """Return each chain's largest integrated autocorrelation time of a coordinate, in draws.

    This is (1 + r) / (1 - r), as in an AR(1) process, whose mean square jump is 2 (1 - r) variance.
    """
    times = 4 * window.positions.var(axis=1) / np.mean(window.jumps**2, axis=1) - 1
    return np.asarray(np.fmax.reduce(times, axis=1))


def _energy_bfmi(window: _Window) -> np.ndarray:
    """Return each chain's energy Bayesian fraction of missing information (E-BFMI).

    It is the variance of the energy's change in a draw, which equals the dimension, over that of
    the energy. Where it is low, as in a funnel, long trajectories gain nothing, as they conserve
    the energy.
    """
    return np.asarray(window.positions.shape[2] / window.energies.var(axis=1))


def _raise_target(
    target: np.ndarray, misfit: np.ndarray, divergences: np.ndarray, is_slow: np.ndarray
) -> np.ndarray:
    """Return a higher target acceptance rate for chains that have a misfit or divergences.

    Where the curvature varies, a step size that suits its average diverges.
    """
    root_mean_square = np.mean(misfit**2, axis=(1, 2)) ** 0.5
    cut = _MAX_REJECTION_CUT * np.minimum(1, root_mean_square / _MISFIT_FOR_MAX_CUT)
    rejections = (1 - target) * (1 - cut)
    # A slow chain's longer trajectories will diverge more often than the window's did.
    expected = np.where(is_slow, 2 * divergences, divergences - _TOLERATED_DIVERGENCES)
    fewer = rejections / np.maximum(1, expected)
    return np.maximum(1 - rejections, np.minimum(1 - fewer, _MAX_TARGET))  # type: ignore[no-any-return]


def _shrink_step_size(state: State, divergences: np.ndarray, max_tree_steps: int) -> State:
    """Shrink each chain's final step size by its number of divergences since the last window.

    The adaptation misses them, as one that ends a long trajectory hardly lowers the acceptance.
    """
    log_step = state.tuning.average
    share_of_tree = state.time_limits[:, 0] / np.exp(log_step) / max_tree_steps
    min_factor = np.clip(_MIN_SHARE_OF_FIXED_TIME * share_of_tree, _MIN_SHARE_OF_STEP, 1)
    factor = np.maximum(min_factor, (1 + 2 * divergences) ** -_DIVERGENCE_POWER)
    average = (log_step + np.log(factor)).astype(log_step.dtype)
    return state._replace(tuning=state.tuning._replace(average=average))
