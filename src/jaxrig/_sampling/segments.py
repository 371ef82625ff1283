"""Runs all chains segment by segment, with progress, checkpoints and new metrics in between."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrig import _jax_internals, _peers
from jaxrig._compile.target import hurried
from jaxrig._config import state
from jaxrig._errors import CheckpointError
from jaxrig._hardware import memory
from jaxrig._parallel import api as parallel
from jaxrig._parallel import inputs, traces
from jaxrig._parallel.host import progress as bars
from jaxrig._parallel.host import spot_checks
from jaxrig._parallel.inputs import PyTree
from jaxrig._parallel.options import Devices
from jaxrig._sampling import chain, predictions
from jaxrig._sampling.arguments import Sampler
from jaxrig._sampling.chain import Chain, Draws
from jaxrig._sampling.warmup import Warmup

_LIGHT_WORK = 100_000_000  # a start that is quicker to run unoptimised than to optimise
_SEGMENT_SECONDS = 0.5
_CHAINS_TIMED = 16  # the seconds are for this many, as `map` can be interrupted between chains
_MOST_GROWTH = 4
_PARTS_AT_RISK = 8  # stored checkpoints are cut by this, by the room, and by the windows

# The name of a checkpoint's first part says whose warm-up it has.
_STARTS = {False: "start", True: "start-whitened"}


def has_numpyros_warmup(folder: Path | None) -> bool:
    return folder is not None and (folder / _STARTS[False]).exists()


class Run:
    def __init__(self, frozen: Sampler, devices: Devices, folder: Path | None) -> None:
        self._frozen = frozen
        self._warmup, self._is_whitened = frozen.settings.warmup, frozen.settings.is_whitened
        self._devices, self._folder = devices, folder
        # A rerun must cut at the same steps, and so must every process of a cluster.
        self._follows_clock = folder is None and _peers.count == 1
        if folder and (folder / _STARTS[not self._is_whitened]).exists():
            raise CheckpointError(
                f"checkpoint={str(folder)!r} is from a run with another kernel, warmup or "
                "adaptation, and was left untouched. Delete it to start again, or name another "
                "folder."
            )

    def start(self, chains: Chain) -> Chain:
        """Meanwhile the segment is compiled, since either takes seconds but only one core."""
        with ThreadPoolExecutor(1, thread_name_prefix="jaxrig") as pool, ExitStack() as stack:
            if not _jax_internals.option("jax_disable_jit"):
                job = inputs.make_job(chain.start, parallel.call_plainly, chains, (self._frozen,))
                trace = traces.trace(job)  # which `map` then reuses
                # If this fails, so will the first segment, in the caller's thread.
                pool.submit(state.carry_scope(self._compile_segment), trace, job.length)
                is_light = trace.program.cost_with_prologue.work < _LIGHT_WORK
                stack.callback(hurried.reset, hurried.set(is_light))
            started: Chain = self._map(
                _STARTS[self._is_whitened], chain.start, chains, self._frozen
            )
        return started

    def finish(
        self, chains: Chain, ok: np.ndarray, draws: int, progress: bool | str | None
    ) -> tuple[Draws, np.ndarray | None]:
        """Run the chains that are `ok`.

        Returns the draws after the warm-up, in arrays shaped (items, draws, ...), and the leapfrog
        steps of each item if the kernel counts them.
        """
        if not ok.all():
            chains = jax.tree.map(lambda x: x[ok], chains)
        empty = self._empty_segment(chains)
        room = jax.tree.leaves(empty)[0].shape[1]
        kept = _make_room(Draws(empty.samples, empty.stats), ok, draws)
        gradients = np.zeros(len(ok), np.int64) if "num_steps" in empty.stats else None
        warmup = Warmup(self._warmup, self._devices, self._folder) if self._is_whitened else None
        rounds = math.ceil(len(chains.number) / _CHAINS_TIMED)
        done, total = 0, self._warmup + draws
        stride = 1 if self._follows_clock else chain.LEAST_ROOM
        with bars.report(total, progress) as report:
            while steps := min(stride, room, ((warmup and warmup.next_end) or total) - done):
                started, span = time.monotonic(), range(done, done + steps)
                name = f"steps-{span.start}-{span.stop}"
                # To check a segment is to run it again, so the first answers for the rest.
                with spot_checks.waived(if_=done > 0):
                    chains, segment = self._map(name, chain.advance, chains, self._frozen, steps)
                segment = jax.tree.map(lambda x: np.asarray(x)[:, : len(span)], segment)  # noqa: B023
                stride = self._next_stride(span, (time.monotonic() - started) / rounds)
                _keep(kept, ok, segment, first=done - self._warmup)
                if gradients is not None:
                    gradients[ok] += segment.stats["num_steps"].sum(axis=1)
                if warmup:
                    retuned = warmup.after(span, chains.state, *segment.for_warmup)
                    chains = chains._replace(state=retuned)
                done = span.stop
                report(steps)
        return kept, gradients

    def _next_stride(self, span: range, seconds: float) -> int:
        """Ctrl-C waits for a segment, so each should be short. The draws do not depend on it."""
        if not self._follows_clock:
            return max(chain.LEAST_ROOM, span.stop // _PARTS_AT_RISK)
        growth = _SEGMENT_SECONDS / max(seconds, _SEGMENT_SECONDS / _MOST_GROWTH)
        return max(1, round(len(span) * growth))

    def _compile_segment(self, start: traces.Trace, length: int) -> None:
        chains = _blank_results(start, length)
        parallel.explain(chain.advance, chains, args=(self._frozen, 0), devices=self._devices)

    def _empty_segment(self, chains: Chain) -> Draws:
        if _jax_internals.option("jax_disable_jit"):
            return self._map(None, chain.advance, chains, self._frozen, 0)[1]  # type: ignore[no-any-return]
        job = inputs.make_job(chain.advance, parallel.call_plainly, chains, (self._frozen, 0))
        return _blank_results(traces.trace(job), job.length)[1]  # type: ignore[no-any-return]

    def _map(self, name: str | None, fn: Callable[..., PyTree], items: PyTree, *args: Any) -> Any:
        folder = self._folder / name if self._folder and name else None
        try:
            # The warm-up pools the chains, so a further one would change the others.
            options = {"devices": self._devices, "progress": False, "may_grow": False}
            return parallel.map_pytree(fn, items, args, checkpoint=folder, **options)
        except CheckpointError as error:
            error.add_note(
                f"It is a part of checkpoint={str(self._folder)!r}, which serves one model, "
                "kernel, data set, key, init, warmup and number of chains."
            )
            raise


def _blank_results(trace: traces.Trace, length: int) -> PyTree:
    """They take no memory."""
    types = trace.program.result_types
    return trace.rebuild(
        [np.broadcast_to(np.zeros((), x.dtype), (length, *x.shape)) for x in types]
    )


def require_room(shapes: Mapping[str, tuple[int, ...]], draws: int) -> None:
    """Before anything is compiled, refuse so many draws of these sites that they cannot fit."""
    numbers = max(1, sum(map(math.prod, shapes.values())))
    _require_memory(draws, numbers * np.dtype(jax.dtypes.canonicalize_dtype(float)).itemsize)


def _require_memory(draws: int, draw_bytes: int) -> None:
    memory.require(
        draws * draw_bytes,
        f"The draws ({draws:,} of {memory.describe(draw_bytes)})",
        "Take fewer, or leave large deterministic sites out of the model and compute them "
        "afterwards.",
    )


def _make_room(segment: Draws, ok: np.ndarray, draws: int) -> Draws:
    draw_bytes = sum(x.nbytes // (x.shape[0] * x.shape[1]) for x in jax.tree.leaves(segment))
    _require_memory(len(ok) * draws, draw_bytes)
    return jax.tree.map(  # type: ignore[no-any-return]
        lambda x: predictions.blank((len(ok), draws, *x.shape[2:]), x.dtype, ok), segment
    )


def _keep(kept: Draws, ok: np.ndarray, segment: Draws, first: int) -> None:
    """`first` is the number of the segment's first draw, and is negative in the warm-up."""
    leaves = jax.tree.leaves(Draws(segment.samples, segment.stats))
    for whole, part in zip(jax.tree.leaves(kept), leaves, strict=True):
        whole[ok, max(first, 0) : max(first + part.shape[1], 0)] = part[:, max(-first, 0) :]
