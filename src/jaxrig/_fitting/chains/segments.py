"""Runs all chains segment by segment, with progress and checkpoints in between."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrig import _jax_internals
from jaxrig._config import state
from jaxrig._errors import CheckpointError
from jaxrig._fitting.chains import arguments, stepping
from jaxrig._fitting.chains.arguments import Sampler, Static
from jaxrig._fitting.chains.stepping import Chain, Draws
from jaxrig._parallel import api as parallel
from jaxrig._parallel import progress as bars
from jaxrig._parallel.inputs import PyTree
from jaxrig._parallel.options import Devices

_SEGMENT_SECONDS = 0.5
_FIRST_STEPS = 2
_MOST_GROWTH = 4
# Stored checkpoints are cut by these three.
_LEAST_ROOM, _ROOM_FACTOR, _MOST_SEGMENTS = 64, 8, 128


class Run:
    def __init__(self, sampler: Sampler, draws: int, devices: Devices, folder: Path | None) -> None:
        self.sampler, self._devices, self._folder = arguments.freeze(sampler), devices, folder
        self._warmup, self._total = sampler.warmup, sampler.warmup + draws
        self._room = _LEAST_ROOM  # one of a few sizes, so that more draws seldom compile
        while self._room * _MOST_SEGMENTS < self._total:
            self._room *= _ROOM_FACTOR
        # A rerun must cut at the same steps, and so must every process of a cluster.
        self._follows_clock = folder is None and jax.process_count() == 1

    def start(self, numbers: np.ndarray) -> Chain:
        """Meanwhile the segment is compiled, since either takes seconds and little but one core."""
        with ThreadPoolExecutor(1, thread_name_prefix="jaxrig") as pool:
            if not _jax_internals.option("jax_disable_jit"):
                shapes = jax.eval_shape(stepping.start, numbers[0], self.sampler)
                # If this fails, so will the first segment, and more helpfully.
                pool.submit(state.carry_scope(self._compile_segment), shapes, len(numbers))
            chains: Chain = self._map("start", stepping.start, numbers)
        return chains

    def finish(self, chains: Chain, progress: bool | str | None) -> Draws:
        """The draws after the warm-up, in arrays shaped (items, draws, ...)."""
        parts, done = [], 0
        steps = _FIRST_STEPS if self._follows_clock else self._room
        with bars.report(self._total, progress) as report:
            while steps := min(steps, self._total - done):
                started, name = time.monotonic(), f"steps-{done}-{done + steps}"
                chains, draws = self._map(name, stepping.advance, chains, *self._sizes(steps))
                if kept := range(max(self._warmup - done, 0), steps):
                    parts.append(_rows(draws, kept))
                report(steps)
                done += steps
                if self._follows_clock:
                    steps = self._paced(steps, time.monotonic() - started)
        joined: Draws = jax.tree.map(lambda *rows: np.concatenate(rows, axis=1), *parts)
        return joined

    def _paced(self, steps: int, seconds: float) -> int:
        """Ctrl-C waits for a segment, so each should be short. The draws do not depend on it."""
        growth = _SEGMENT_SECONDS / max(seconds, _SEGMENT_SECONDS / _MOST_GROWTH)
        return min(max(1, round(steps * growth)), self._room)

    def _sizes(self, steps: int) -> tuple[int, Static]:
        return steps, Static.of(self._room)

    def _compile_segment(self, shapes: Chain, length: int) -> None:
        chains = jax.tree.map(lambda x: _zeros((length, *x.shape), x.dtype), shapes)
        args = (self.sampler, *self._sizes(0))
        parallel.explain(stepping.advance, chains, args=args, devices=self._devices)

    def _map(self, name: str, fn: Callable[..., PyTree], items: PyTree, *more: Any) -> Any:
        try:
            return parallel.map(
                fn,
                items,
                args=(self.sampler, *more),
                devices=self._devices,
                progress=False,
                checkpoint=self._folder and self._folder / name,
            )
        except CheckpointError as error:
            error.add_note(
                f"It is a part of checkpoint={str(self._folder)!r}, which serves one model, "
                "kernel, data set, key, init, warmup and number of chains."
            )
            raise


def _zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    is_key = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    return jax.numpy.zeros(shape, dtype) if is_key else np.zeros(shape, dtype)


def _rows(draws: Draws, kept: range) -> PyTree:
    """Copies, so that the rest of the segment's room is freed."""
    return jax.tree.map(lambda x: np.asarray(x)[:, kept.start : kept.stop].copy(), draws)
