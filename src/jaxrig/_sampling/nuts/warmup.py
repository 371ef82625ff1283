"""Adapts the chains at the end of each window of their warm-up. Each chain adapts alone."""

import sys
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


class Warmup:
    """A window is the later half of the steps so far, which forgets the way in from the start."""

    def __init__(self, steps: int, done: int) -> None:
        self._steps, last = steps, int(_LAST_END * steps)
        ends = (last >> k for k in reversed(range(last.bit_length())))
        self._ends = [end for end in ends if end >= _FIRST_END and end > done]
        self._parts: list[_Window] = []

    def steps_to_go(self, done: int) -> int:
        """Until the window ends, or the warm-up does."""
        stop = self._ends[0] if self._ends else self._steps
        return stop - done if done < stop else sys.maxsize

    def takes_in(self, steps: range, before: np.ndarray, draws: Draw) -> bool:
        """Keep some of the draws that followed a position. Returns whether the window ends."""
        if not self._ends:
            return False
        (positions, _, gradients), stats, end = draws.point, draws.stats, self._ends[0]
        rows = min(metrics.most_rows(positions.shape[2]), end - end // 2)
        wanted = np.linspace(end // 2, end - 1, rows).round().astype(int)
        places = wanted[(steps.start <= wanted) & (wanted < steps.stop)] - steps.start
        jumps = np.diff(positions, axis=1, prepend=before[:, None])
        kept = positions, gradients, jumps, stats.num_steps * stats.step_size, stats.diverging
        self._parts.append(_Window._make(x[:, places] for x in kept))
        return steps.stop >= end

    def adapted(self, state: State) -> State:
        """After the window that has ended."""
        fields = zip(*self._parts, strict=True)
        window = _Window._make(np.concatenate(parts, axis=1, dtype=float) for parts in fields)
        done, self._parts = self._ends.pop(0), []
        size = max(1, _BLOCK_VALUES // window.positions[0].size)

        def block(first: int) -> State:
            some, own = jax.tree.map(lambda x: x[first : first + size], (state, window))
            return _adapted(some, own, done, is_last=not self._ends)

        def join(old: Array, *parts: Array) -> PyTree:
            return np.concatenate(parts, dtype=old.dtype)

        is_large = window.positions.shape[2] > _MOST_WITHOUT_THREADS
        with np.errstate(all="ignore"), blas.single_threaded(if_=is_large):
            return jax.tree.map(join, state, *map(block, range(0, len(window.times), size)))  # type: ignore[no-any-return]


def _adapted(state: State, window: _Window, done: int, *, is_last: bool) -> State:
    old, (draws, gradients) = Metric._make(x.astype(float) for x in state.metric), window[:2]
    # That of the old metric, which these draws have not shaped. The new one's would flatter it.
    whitened = old.whiten_draws(draws - draws[:, -1:]), old.whiten_gradients(gradients)
    mean_misfit = (misfit := metrics.misfit(*whitened)).mean(axis=2, keepdims=True)
    log_step, target = state.tuning.average, state.tuning.target
    # The scale that is guessed for a coordinate that has not moved is then relative to its step.
    units = old.widths * np.exp(log_step.clip(max=0))[:, None, None]
    eps = np.finfo(state.reach.dtype).eps
    metric = metrics.estimate(draws / units, gradients * units, mean_misfit, eps)
    metric = metric._replace(scale=metric.scale * units)
    if done < _EARLY_STEPS:
        # The step that made up for a bad metric would hold a good one back.
        log_step = log_step.clip(*np.log(_EARLY_STEP_SIZES))
    # On a standard normal every coordinate turns at pi. If a doubling falls just short of that, the
    # next completes the orbit, and NUTS misses the U-turn again and again. Before the last window a
    # hop will do, since a Gaussian's dense metric is exact however little the draws have moved.
    time, unit = _SHORT_HOP if metric.is_dense and not is_last else _HALF_ORBIT
    reach = np.stack([np.zeros(len(draws)), time * np.exp(mean_misfit.ravel() / unit)], axis=1)
    if is_last:
        is_slow, duration = _slow_chains(window, metric)
        reach[is_slow] = duration[is_slow, None]
        target = _cautious(target, misfit, window.diverging.sum(axis=1), is_slow)
    tuning = Tuning(log_step, log_step, np.zeros_like(log_step), target)
    return state._replace(tuning=tuning, metric=metric, reach=reach)


def _slow_chains(window: _Window, metric: Metric) -> tuple[np.ndarray, np.ndarray]:
    """Which chains mix slowly, and how long their trajectories must be.

    No linear map whitens a curved or heavy-tailed posterior, so some coordinates stay wide. The
    others turn first, and end the trajectory, which leaves the wide ones to a random walk.
    """
    variances = window.positions.var(axis=1)
    draws = np.fmax.reduce(4 * variances / np.mean(window.jumps**2, axis=1) - 1, axis=1)
    width = np.fmax.reduce(np.sqrt(variances) / metric.widths[:, 0], axis=1)
    to_cross = _TIME_PER_WIDTH * (width - _WIDTH_CROSSED)
    duration = np.maximum(to_cross, _LEAST_SHARE * window.times.mean(axis=1))
    return (draws > _SLOW_DRAWS) & (width > _WIDE), duration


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
