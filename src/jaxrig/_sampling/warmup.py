"""Gives chains of `WhitenedNuts` a new metric at the end of each window of their warm-up."""

import contextlib
from pathlib import Path

import jax
import numpy as np

from jaxrig import _peers
from jaxrig._errors import LoadError
from jaxrig._hardware import blas
from jaxrig._jaxpr import digest
from jaxrig._parallel import options
from jaxrig._parallel.cluster import division
from jaxrig._parallel.host import chunks
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._parallel.options import Devices
from jaxrig._results import archive
from jaxrig._sampling import metric as metrics
from jaxrig._sampling.metric import Metric
from jaxrig._sampling.nuts import State, Tuning

LEAST_STEPS = 20  # as for NumPyro's mass matrix

# Stored checkpoints are cut at the windows' ends.
_FIRST_END = 4
_LAST_END = 0.55  # of the warm-up. The step size needs the rest, to meet every part of a funnel

_EARLY_STEPS, _EARLY_STEP_SIZES = 200, (0.05, 2.0)
# Of the rejections that the target allows, this share is given up where the misfit is this large.
_MOST_CAUTION, _CAUTIOUS_MISFIT = 0.55, 0.1
_REACH_MISFIT = 0.02

_BLOCK_VALUES = 2**17  # of the windows that are worked on at once


class Warmup:
    """A window is the later half of the steps so far, which forgets the way in from the start."""

    def __init__(self, steps: int, devices: Devices, folder: Path | None) -> None:
        self._devices, self._folder = devices, folder
        last = int(_LAST_END * steps)
        self._ends = [last >> k for k in range(last.bit_length()) if last >> k >= _FIRST_END][::-1]
        self._parts: list[np.ndarray] = []

    @property
    def next_end(self) -> int | None:
        return min(self._ends, default=None)

    def after(self, steps: range, state: State, draws: np.ndarray, whitened: np.ndarray) -> State:
        """Take in a segment's positions and whitened gradients, shaped (chains, steps, ...)."""
        if (end := self.next_end) is None:
            return state
        thinned = np.linspace(end // 2, end - 1, metrics.most_rows(draws.shape[2]))
        places = np.intersect1d(thinned.round().astype(int), steps) - steps.start
        self._parts.append(np.stack([draws[:, places], whitened[:, places]], dtype=float))
        if steps.stop < end:
            return state
        window, self._parts, self._ends = np.concatenate(self._parts, axis=2), [], self._ends[1:]
        return self._agreed(jax.tree.map(np.asarray, state), window)

    def _agreed(self, state: State, window: np.ndarray) -> State:
        """Another machine rounds otherwise, and a cluster or a checkpoint needs the same bits."""
        with options.cluster_call(self._devices):
            leaves = [np.array(x) for x in jax.tree.leaves(state)]
            spans_cluster = options.spans_cluster(self._devices)
            if not (spans_cluster and _peers.rank):
                leaves = self._stored_or_new(state, window)
            if spans_cluster:
                _peers.barrier()
                division.gather([leaves, *[[]] * (_peers.count - 1)])
        return jax.tree.unflatten(jax.tree.structure(state), leaves)  # type: ignore[no-any-return]

    def _stored_or_new(self, state: State, window: np.ndarray) -> list[np.ndarray]:
        if self._folder is None:
            return jax.tree.leaves(_retune_all(state, window, not self._ends))
        path = self._folder / f"metric-{state.i[0]}.npz"
        origin = digest.join(map(digest.of_array, jax.tree.leaves(state)))
        with chunks.file_errors(self._folder):
            with contextlib.suppress(FileNotFoundError, LoadError):
                if (stored := archive.read(path)[1])["origin"] == origin:
                    return stored["state"]  # type: ignore[no-any-return]
            leaves = jax.tree.leaves(_retune_all(state, window, not self._ends))
            archive.write(path, "Metric", {"origin": origin, "state": leaves}, {})
        return leaves


def _retune_all(state: State, window: np.ndarray, is_last: bool) -> State:
    size = max(1, _BLOCK_VALUES // max(1, window[:, 0].size))

    def block(first: int) -> State:
        chains = slice(first, first + size)
        draws, whitened = window[:, chains]
        return _retune(jax.tree.map(lambda x: x[chains], state), draws, whitened, is_last)

    def join(old: Array, *parts: Array) -> PyTree:
        return np.ascontiguousarray(np.concatenate(parts), old.dtype)

    with np.errstate(all="ignore"), blas.single_threaded(if_=True):
        return jax.tree.map(join, state, *map(block, range(0, len(state.i), size)))  # type: ignore[no-any-return]


def _retune(state: State, draws: np.ndarray, whitened: np.ndarray, is_last: bool) -> State:
    old = Metric._make(x.astype(float) for x in state.metric)
    gradients = old.restore_gradients(whitened)
    # That of the old metric, which these draws have not shaped. The new one's would flatter it.
    misfit = metrics.misfit(old.whiten_draws(draws - draws[:, -1:]), whitened)
    mean_misfit = misfit.mean(axis=2, keepdims=True)
    metric = metrics.estimate(draws, gradients, mean_misfit, np.finfo(state.z_grad.dtype).eps)
    log_step, target = state.tuning.average, state.tuning.target
    if state.i[0] < _EARLY_STEPS:
        # The step that made up for a bad metric would hold a good one back.
        log_step = log_step.clip(*np.log(_EARLY_STEP_SIZES))
    if is_last:  # where the curvature varies, a step that suits the average diverges in places
        root_mean_square = np.mean(misfit**2, axis=(1, 2)) ** 0.5
        caution = _MOST_CAUTION * np.minimum(1, root_mean_square / _CAUTIOUS_MISFIT)
        target = target + caution * (1 - target)
    return state._replace(
        z_grad=metric.whiten_gradients(gradients[:, -1:])[:, 0],
        tuning=Tuning(log_step, log_step, np.zeros_like(log_step), target),
        metric=metric,
        # On a standard normal every coordinate turns at pi. If a doubling falls just short of that,
        # the next completes the orbit, and NUTS misses the U-turn again and again.
        reach=0.9 * np.pi * np.exp(mean_misfit.ravel() / _REACH_MISFIT),
    )
