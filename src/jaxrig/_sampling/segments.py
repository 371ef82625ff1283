"""Runs all chains segment by segment, with progress and checkpoints in between."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrig import _jax_internals, _peers
from jaxrig._compile import lowering
from jaxrig._config import state
from jaxrig._errors import CheckpointError
from jaxrig._parallel import api as parallel
from jaxrig._parallel import inputs, traces
from jaxrig._parallel.host import progress as bars
from jaxrig._parallel.inputs import PyTree
from jaxrig._parallel.options import Devices
from jaxrig._sampling import arguments, chain
from jaxrig._sampling.arguments import Sampler
from jaxrig._sampling.chain import Chain, Draws

_LIGHT_WORK = 100_000_000  # a start that is quicker to run unoptimised than to optimise
_SEGMENT_SECONDS = 0.5
_MOST_GROWTH = 4
_PARTS_AT_RISK = 8  # stored checkpoints are cut by this, and by the sizes in `stepping`


class Run:
    def __init__(self, sampler: Sampler, devices: Devices, folder: Path | None) -> None:
        self.frozen, self._warmup = arguments.freeze(sampler), sampler.warmup
        self._devices, self._folder = devices, folder
        # A rerun must cut at the same steps, and so must every process of a cluster.
        self._follows_clock = folder is None and _peers.count == 1

    def start(self, numbers: np.ndarray) -> Chain:
        """Meanwhile the segment is compiled, since either takes seconds but only one core."""
        with ThreadPoolExecutor(1, thread_name_prefix="jaxrig") as pool, ExitStack() as stack:
            if not _jax_internals.option("jax_disable_jit"):
                job = inputs.make_job(chain.start, parallel.call_plainly, numbers, (self.frozen,))
                trace = traces.trace(job)  # which `map` then reuses
                # If this fails, so will the first segment, in the caller's thread.
                pool.submit(state.carry_scope(self._compile_segment), trace, len(numbers))
                is_light = trace.program.cost_with_prologue.work < _LIGHT_WORK
                stack.callback(lowering.hurried.reset, lowering.hurried.set(is_light))
            chains: Chain = self._map("start", chain.start, numbers)
        return chains

    def finish(self, chains: Chain, draws: int, progress: bool | str | None) -> Draws:
        """The draws after the warm-up, in arrays shaped (items, draws, ...)."""
        parts, done, total = [], 0, self._warmup + draws
        steps = 1 if self._follows_clock else chain.LEAST_ROOM
        with bars.report(total, progress) as report:
            while steps := min(steps, total - done):
                started, name = time.monotonic(), f"steps-{done}-{done + steps}"
                chains, segment = self._map(name, chain.advance, chains, steps)
                if kept := range(max(self._warmup - done, 0), steps):
                    parts.append(_rows(segment, kept))
                report(steps)
                done += steps
                room = jax.tree.leaves(segment)[0].shape[1]
                steps = min(self._next_steps(done, steps, time.monotonic() - started), room)
        joined: Draws = jax.tree.map(lambda *rows: np.concatenate(rows, axis=1), *parts)
        return joined

    def _next_steps(self, done: int, steps: int, seconds: float) -> int:
        """Ctrl-C waits for a segment, so each should be short. The draws do not depend on it."""
        if not self._follows_clock:
            return max(chain.LEAST_ROOM, done // _PARTS_AT_RISK)
        growth = _SEGMENT_SECONDS / max(seconds, _SEGMENT_SECONDS / _MOST_GROWTH)
        return max(1, round(steps * growth))

    def _compile_segment(self, start: traces.Trace, length: int) -> None:
        types = start.program.result_types
        chains = start.rebuild([np.zeros((length, *x.shape), x.dtype) for x in types])
        parallel.explain(chain.advance, chains, args=(self.frozen, 0), devices=self._devices)

    def _map(self, name: str, fn: Callable[..., PyTree], items: PyTree, *more: Any) -> Any:
        try:
            return parallel.map(
                fn,
                items,
                args=(self.frozen, *more),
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


def _rows(draws: Draws, kept: range) -> PyTree:
    """Copies, so that the rest of the segment's room is freed."""
    return jax.tree.map(lambda x: np.asarray(x)[:, kept.start : kept.stop].copy(), draws)
