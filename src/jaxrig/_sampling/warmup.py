"""Gives chains of `WhitenedNuts` a new metric at the end of each window of their warm-up."""

import contextlib
from pathlib import Path

import jax
import numpy as np

from jaxrig import _peers
from jaxrig._errors import CheckpointError, LoadError
from jaxrig._fitting import archive
from jaxrig._hardware import blas
from jaxrig._jaxpr import digest
from jaxrig._parallel import options
from jaxrig._parallel.cluster import division
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._parallel.options import Devices
from jaxrig._sampling import metric as metrics
from jaxrig._sampling.metric import Metric
from jaxrig._sampling.nuts import State, Tuning

LEAST_STEPS = 20  # as for NumPyro's mass matrix

# Stored checkpoints are cut at the windows' ends.
_FIRST_END, _GROWTH = 6, 1.5
_LAST_END = 0.55  # of the warm-up. The step size needs the rest, to meet every part of a funnel

_EARLY_STEPS, _EARLY_STEP_SIZES = 200, (0.05, 2.0)
# Of the rejections that the target allows, this share is given up where the misfit is this large.
_MOST_CAUTION, _CAUTIOUS_MISFIT = 0.55, 0.25
_REACH_MISFIT = 0.02

_BLOCK_VALUES = 2**17  # of the windows that are worked on at once


class Warmup:
    """A window is the later half of the steps so far, which forgets the way in from the start."""

    def __init__(self, steps: int, dimensions: int, devices: Devices, folder: Path | None) -> None:
        self._devices, self._folder = devices, folder
        self._windows: dict[int, list[int]] = {}
        end = int(_LAST_END * steps)
        while end >= _FIRST_END:
            thinned = np.linspace(end // 2, end - 1, metrics.most_rows(dimensions))
            self._windows[end] = np.unique(thinned.round().astype(int)).tolist()
            end = int(end / _GROWTH)
        self._rows: dict[int, np.ndarray] = {}

    @property
    def next_end(self) -> int | None:
        return min(self._windows, default=None)

    def after(self, steps: range, state: State, draws: np.ndarray, whitened: np.ndarray) -> State:
        """Take in a segment's positions and whitened gradients, shaped (chains, steps, ...)."""
        if wanted := sorted({x for window in self._windows.values() for x in window if x in steps}):
            places = np.array(wanted) - steps.start
            metric = jax.tree.map(lambda x: np.asarray(x, float), state.metric)
            # Row by row, since a product's last bits can depend on where the segments were cut.
            each = Metric._make(x[:, None] for x in metric)
            with np.errstate(all="ignore"):
                gradients = each.restore_gradients(whitened[:, places, None])[:, :, 0]
            rows = np.stack([draws[:, places], gradients])
            self._rows |= {step: rows[:, :, i] for i, step in enumerate(wanted)}
        if steps.stop not in self._windows:
            return state
        window = np.stack([self._rows[step] for step in self._windows.pop(steps.stop)], axis=2)
        self._rows = {k: x for k, x in self._rows.items() if self._windows and k >= steps.stop // 2}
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
            return jax.tree.leaves(_retune_all(state, window, not self._windows))
        path = self._folder / f"metric-{state.i[0]}.npz"
        origin = digest.join(map(digest.of_array, jax.tree.leaves(state)))
        try:
            with contextlib.suppress(FileNotFoundError, LoadError):
                if (stored := archive.read(path)[1])["origin"] == origin:
                    return stored["state"]  # type: ignore[no-any-return]
            leaves = jax.tree.leaves(_retune_all(state, window, not self._windows))
            archive.write(path, "Metric", {"origin": origin, "state": leaves}, {})
        except OSError as error:
            raise CheckpointError(
                f"checkpoint={str(self._folder)!r} cannot be used: {error}. What it holds is safe. "
                "Mend that and run again, to go on from there."
            ) from error
        return leaves


def _retune_all(state: State, window: np.ndarray, is_last: bool) -> State:
    size = max(1, _BLOCK_VALUES // max(1, window[:, 0].size))

    def block(first: int) -> State:
        chains = slice(first, first + size)
        return _retune(jax.tree.map(lambda x: x[chains], state), *window[:, chains], is_last)

    def join(old: Array, *parts: Array) -> PyTree:
        return np.ascontiguousarray(np.concatenate(parts), old.dtype)

    with np.errstate(all="ignore"), blas.single_threaded(if_=True):
        return jax.tree.map(join, state, *map(block, range(0, len(state.i), size)))  # type: ignore[no-any-return]


def _retune(state: State, draws: np.ndarray, gradients: np.ndarray, is_last: bool) -> State:
    # That of the old metric, which these draws have not shaped. The new one's would flatter it.
    misfit = metrics.misfit(state.metric, draws, gradients)
    mean_misfit = misfit.mean(axis=2, keepdims=True)
    metric = metrics.estimate(draws, gradients, mean_misfit)
    log_step, target = state.tuning.average, state.tuning.target
    if (
        state.i[0] < _EARLY_STEPS
    ):  # the step that made up for a bad metric would hold a good one back
        log_step = log_step.clip(*np.log(_EARLY_STEP_SIZES))
    if is_last:  # where the curvature varies, a step that suits the average diverges in places
        caution = _MOST_CAUTION * np.minimum(1, misfit.max(axis=(1, 2)) / _CAUTIOUS_MISFIT)
        target = target + caution * (1 - target)
    return state._replace(
        z_grad=metric.whiten_gradients(gradients[:, -1:])[:, 0],
        tuning=Tuning(log_step, log_step, np.zeros_like(log_step), target),
        metric=metric,
        # On a standard normal every coordinate turns at pi. If a doubling falls just short of that,
        # the next completes the orbit, and NUTS misses the U-turn again and again.
        reach=0.9 * np.pi * np.exp(mean_misfit.ravel() / _REACH_MISFIT),
    )
