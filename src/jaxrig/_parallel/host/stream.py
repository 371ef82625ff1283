"""Runs a job in chunks, a slice at a time, with its checkpoint, progress bar and cluster."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import jax

from jaxrig._hardware import blas
from jaxrig._hardware import devices as hardware
from jaxrig._parallel import debugging, meshes
from jaxrig._parallel.cluster import agreement, division
from jaxrig._parallel.host import native, progress, workers
from jaxrig._parallel.host.buffers import (
    DeviceResults,
    HostResults,
    Items,
    Results,
    ScatteredResults,
    pass_through_host,
)
from jaxrig._parallel.host.checkpoints.checkpoint import Checkpoint
from jaxrig._parallel.host.checkpoints.chunks import ChunkFiles, merge
from jaxrig._parallel.host.checkpoints.spot_checks import Row, SpotChecks
from jaxrig._parallel.host.schedule import Schedule, Worker, Workload, run_workers
from jaxrig._parallel.planning import sizes
from jaxrig._parallel.planning.plan import Task
from jaxrig._support import peers
from jaxrig._support.type_aliases import PyTree

Advance = Callable[[int], None]
"""A callback that takes the number of items that have just finished."""


class Stream:
    """A planned job that computes nothing until it is opened and asked for a span of items."""

    def __init__(self, task: Task) -> None:
        self._job, self._options, self._trace, self._plan, self._slice_size = task
        self._program = task.trace.program
        self._args = task.trace.concrete_args(task.job)
        self._home = hardware.default_devices()[0]
        self._is_divided = division.is_divided(self._program.cost, task.options)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[range], PyTree]]:
        """Yield a function from a span of items to their results."""
        weights = self._check_cluster() if self._options.spans_cluster else []
        with contextlib.ExitStack() as stack:
            saved = self._open_checkpoint(stack)
            advance = stack.enter_context(progress.report(self._job.length, self._options.progress))
            yield functools.partial(self._evaluate, weights, saved, advance)

    def _check_cluster(self) -> list[int]:
        """Check that all processes are making this call, and return their numbers of workers."""
        options = f"checkpoint={self._options.checkpoint is not None}"
        options += f", chunk_size={self._slice_size}" * (self._slice_size < self._job.length)
        digests = self._trace.cluster_digests(self._job)
        return agreement.check_same_call("map", self._plan.workers, options=options, **digests)

    def _open_checkpoint(self, stack: contextlib.ExitStack) -> ChunkFiles | None:
        """Open the checkpoint, if any. In a cluster, process 0 validates it for the others."""
        if (folder := self._options.checkpoint) is None:
            return None
        if self._is_divided and peers.rank:
            return ChunkFiles(folder, peers.barrier(), self._trace, self._job.length).follow()
        checks = SpotChecks(self._trace, self._job, self._recompute, self._plan.workers)
        checkpoint = Checkpoint(folder, self._trace, self._job, checks, self._options.may_grow)
        saved = stack.enter_context(checkpoint)
        if self._is_divided:
            peers.barrier(decide=lambda _: saved.run)
        return saved

    def _evaluate(
        self, weights: list[int], saved: ChunkFiles | None, advance: Advance, span: range
    ) -> PyTree:
        results: HostResults | DeviceResults
        if pass_through_host(self._program.cost, self._options, self._plan.devices[0]):
            results = self._evaluate_on_host(weights, saved, advance, span)
        else:
            results = DeviceResults(span, self._program.result_types, self._home)
            self._compute(results, [span], lambda finished: advance(_count(finished)))
        debugging.check_results(self._job, span, results.arrays, self._plan.batch_size)
        return self._trace.rebuild([meshes.uncommitted(y, self._home) for y in results.arrays])

    def _evaluate_on_host(
        self, weights: list[int], saved: ChunkFiles | None, advance: Advance, span: range
    ) -> HostResults:
        """Restore a span's saved results, compute this process's share, and gather the rest."""
        results = HostResults(span, self._program.result_types)
        missing = saved.restore(results) if saved else [span] * bool(span)
        if saved and self._is_divided:
            missing = merge(division.missing_anywhere(missing))
        advance(len(span) - _count(missing))
        if not self._is_divided:
            self._compute_and_save(results, missing, saved, advance)
            return results
        shares = division.divide(missing, weights, self._program.cost.is_uneven)
        own = shares[peers.rank]
        with division.scaled_progress(advance, _count(own), _count(missing)) as advance_all:
            self._compute_and_save(results, own, saved, advance_all)
            peers.barrier()
        division.gather([[y for span in share for y in results.view(span)] for share in shares])
        return results

    def _compute_and_save(
        self, results: HostResults, spans: list[range], saved: ChunkFiles | None, advance: Advance
    ) -> None:
        def report(finished: list[range]) -> None:
            if saved:
                saved.add(results, finished)
            advance(_count(finished))

        try:
            self._compute(results, spans, report)
        finally:
            if saved:
                saved.flush(results)

    def _recompute(self, items: list[int]) -> list[Row]:
        results = ScatteredResults()
        self._compute(results, merge([range(i, i + 1) for i in items]), lambda finished: None)
        return [results.rows[item] for item in items]

    def _compute(
        self, results: Results, spans: list[range], report: Callable[[list[range]], None]
    ) -> None:
        """Compute the spans, and `report` finished ones in this thread, even after an error."""
        schedule, plan = Schedule(spans), self._plan
        if not schedule.unfinished:
            return
        is_brief = sizes.is_below(sizes.BRIEF_WORK, self._program.cost, schedule.unfinished)
        shares_cores = plan.workers > 1 and not hardware.is_accelerator(plan.devices[0])
        shares_cores &= not native.is_used(plan)  # a native kernel calls no BLAS
        with debugging.without_jaxs_checks():
            items, loaded = self._loaded
            # This must follow compiling, which may load SciPy's BLAS.
            with blas.single_threaded(if_=shares_cores):
                try:
                    workload = Workload(plan, schedule, items, results, is_brief)
                    run_workers(workload, loaded, lambda: report(schedule.collect()))
                finally:
                    report(schedule.collect())
        if self._program.body.effects:
            jax.effects_barrier()

    @functools.cached_property
    def _loaded(self) -> tuple[Items, Sequence[Worker]]:
        items = Items(self._job, meshes.local(self._plan.devices)[0])
        load = native.load if native.is_used(self._plan) else workers.load
        return items, load(self._program, self._plan, self._args)


def _count(spans: list[range]) -> int:
    return sum(map(len, spans))
