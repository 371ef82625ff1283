"""Gives chains a new metric at the end of each window of their warm-up."""

import sys

import jax
import numpy as np

from jaxrig._hardware import blas
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._sampling.nuts import metric as metrics
from jaxrig._sampling.nuts.metric import Metric
from jaxrig._sampling.nuts.trajectories import Point, State, Tuning

LEAST_STEPS = 20  # as for NumPyro's mass matrix

_FIRST_END = 4
_LAST_END = 0.55  # of the warm-up. The step size needs the rest, to meet every part of a funnel

_EARLY_STEPS, _EARLY_STEP_SIZES = 200, (0.05, 2.0)
# Of the rejections that the target allows, this share is given up where the misfit is this large.
_MOST_CAUTION, _CAUTIOUS_MISFIT = 0.55, 0.1
_REACH_MISFIT = 0.02

_BLOCK_VALUES = 2**17  # of the windows that are worked on at once


class Warmup:
    """A window is the later half of the steps so far, which forgets the way in from the start."""

    def __init__(self, steps: int, done: int) -> None:
        last = int(_LAST_END * steps)
        ends = (last >> k for k in reversed(range(last.bit_length())))
        self._ends = [end for end in ends if end >= _FIRST_END and end > done]
        self._parts: list[np.ndarray] = []

    def steps_to_go(self, done: int) -> int:
        """Until the window ends."""
        return self._ends[0] - done if self._ends else sys.maxsize

    def takes_in(self, steps: range, points: Point) -> bool:
        """Keep some of these points, shaped (chains, steps, ...). Returns whether the window ends."""
        if not self._ends:
            return False
        end, rows = self._ends[0], metrics.most_rows(points.position.shape[2])
        thinned = np.unique(np.linspace(end // 2, end - 1, rows).round().astype(int))
        places = thinned[(steps.start <= thinned) & (thinned < steps.stop)] - steps.start
        self._parts.append(np.stack([points.position[:, places], points.gradient[:, places]]))
        return steps.stop >= end

    def retuned(self, state: State) -> State:
        """With the metric of the window that has ended."""
        window, self._parts = np.concatenate(self._parts, axis=2, dtype=float), []
        done = self._ends.pop(0)
        size = max(1, _BLOCK_VALUES // window[:, 0].size)

        def block(first: int) -> State:
            chains = slice(first, first + size)
            some = jax.tree.map(lambda x: x[chains], state)
            return _retune(some, *window[:, chains], done, is_last=not self._ends)

        def join(old: Array, *parts: Array) -> PyTree:
            return np.concatenate(parts, dtype=old.dtype)

        with np.errstate(all="ignore"), blas.single_threaded(if_=True):
            return jax.tree.map(join, state, *map(block, range(0, window.shape[1], size)))  # type: ignore[no-any-return]


def _retune(
    state: State, draws: np.ndarray, gradients: np.ndarray, done: int, *, is_last: bool
) -> State:
    old = Metric._make(x.astype(float) for x in state.metric)
    # That of the old metric, which these draws have not shaped. The new one's would flatter it.
    misfit = metrics.misfit(
        old.whiten_draws(draws - draws[:, -1:]), old.whiten_gradients(gradients)
    )
    mean_misfit = misfit.mean(axis=2, keepdims=True)
    metric = metrics.estimate(draws, gradients, mean_misfit, np.finfo(state.reach.dtype).eps)
    log_step, target = state.tuning.average, state.tuning.target
    if done < _EARLY_STEPS:
        # The step that made up for a bad metric would hold a good one back.
        log_step = log_step.clip(*np.log(_EARLY_STEP_SIZES))
    if is_last:  # where the curvature varies, a step that suits the average diverges in places
        root_mean_square = np.mean(misfit**2, axis=(1, 2)) ** 0.5
        caution = _MOST_CAUTION * np.minimum(1, root_mean_square / _CAUTIOUS_MISFIT)
        target = target + caution * (1 - target)
    return state._replace(
        tuning=Tuning(log_step, log_step, np.zeros_like(log_step), target),
        metric=metric,
        # On a standard normal every coordinate turns at pi. If a doubling falls just short of that,
        # the next completes the orbit, and NUTS misses the U-turn again and again.
        reach=0.9 * np.pi * np.exp(mean_misfit.ravel() / _REACH_MISFIT),
    )
