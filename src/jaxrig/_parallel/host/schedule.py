"""Schedules chunks of items on the workers, by guided self-scheduling with preemption.

An idle worker takes a chunk in proportion to the items that remain, so chunks shrink toward the end
and the workers finish together.

A compiled loop sees neither Ctrl-C nor Python. But XLA reads a CPU array in place, so between
batches the loop polls a *clock*: a counter that the host can advance. When it has advanced, the
loop returns what it has done, and the rest of its chunk goes back in the queue. That bounds the
wait for an interrupt, a checkpoint or an idle worker, however the items' costs vary. For a worker
that cannot be preempted, as on an accelerator, chunks are sized by the measured speed instead.
"""

import collections
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import NamedTuple

import jax
import numpy as np

from jaxrig._config import state
from jaxrig._hardware import devices as hardware
from jaxrig._hardware import host_arrays
from jaxrig._parallel.host.buffers import Items, Results
from jaxrig._parallel.host.native import NativeWorker
from jaxrig._parallel.host.workers import Outcome, QueueWorker
from jaxrig._parallel.planning.plan import Plan
from jaxrig._support import timeline
from jaxrig._support.type_aliases import Array

Worker = QueueWorker | NativeWorker

_TICK_SECONDS = 0.25
# A worker's share of the remaining items is cut into this many chunks, of which it takes one.
_CHUNKS_PER_SHARE = 2
_STOPPED_CLOCK = np.zeros(2, np.int32)


class Schedule:
    """A thread-safe queue of the spans that remain, with the clock that preempts the workers."""

    def __init__(self, spans: Iterable[range]) -> None:
        self._pending = collections.deque(spans)
        self.unassigned = self.unfinished = sum(map(len, self._pending))
        self._finished: list[range] = []
        self._changed = threading.Condition()
        self.is_stopped = False
        self.clock = host_arrays.aligned((2,), np.int32)
        self.clock[:] = 0

    def take(
        self, count: int, size: Callable[[int], int], timeout: float | None
    ) -> tuple[list[range], int]:
        """Return `count` spans of up to `size(unassigned)` items each, and the clock's value.

        There are no spans once the job is over. With a `timeout`, an empty queue does not end
        the job while other workers are busy: they are preempted after that many seconds.
        """
        with self._changed:
            while timeout and not self._changed.wait_for(self._has_work_or_is_over, timeout):
                self.tick()  # preempt the busy workers, so that they give back their items
                timeout = min(2 * timeout, _TICK_SECONDS)
            if self.is_stopped or not self._pending:
                return [], 0
            limit = size(self.unassigned)
            return [self._cut(limit) for _ in range(count)], int(self.clock[0])

    def _has_work_or_is_over(self) -> bool:
        return self.is_stopped or bool(self._pending) or not self.unfinished

    def _cut(self, limit: int) -> range:
        span = self._pending.popleft() if self._pending else range(0)
        if len(span) > limit:
            self._pending.appendleft(span[limit:])
        self.unassigned -= len(span[:limit])
        return span[:limit]

    def complete(self, span: range, done: int) -> None:
        """Record that the first `done` items of a span have finished, and queue the rest again."""
        with self._changed:
            if done:
                self._finished.append(span[:done])
            if done < len(span):
                self._pending.appendleft(span[done:])
            self.unassigned += len(span) - done
            self.unfinished -= done
            self._changed.notify_all()

    def collect(self) -> list[range]:
        """Return the spans that have finished since the last call."""
        with self._changed:
            finished, self._finished = self._finished, []
        return finished

    def tick(self) -> None:
        """Advance the clock, which ends each running chunk after its current batch."""
        with self._changed:
            self.clock += 1

    def stop(self) -> None:
        with self._changed:
            self.is_stopped = True
            self.tick()
            self._changed.notify_all()


class Workload(NamedTuple):
    """The state that all of a job's workers share."""

    plan: Plan
    schedule: Schedule
    items: Items
    results: Results
    is_brief: bool
    """Whether the job will be over before anyone could want progress or press Ctrl-C."""


def run_workers(workload: Workload, workers: Sequence[Worker], on_tick: Callable[[], None]) -> None:
    """Run the workers to the end. This thread advances the clock, or in a brief run feeds one."""
    feeders = [_Feeder(workload, worker) for worker in workers]
    own = feeders.pop(0) if workload.is_brief else None
    if own and not feeders:
        own.feed()
        return
    # Each tick costs every worker a dispatch under the GIL, so many workers get fewer ticks.
    interval = _TICK_SECONDS * min(max(1, len(workers) / 16), 3)
    with futures.ThreadPoolExecutor(len(feeders), thread_name_prefix="jaxrig") as pool:
        try:
            threads = [pool.submit(state.carry_scope(feeder.feed)) for feeder in feeders]
            if own:
                own.feed()
            while futures.wait(threads, interval).not_done:
                on_tick()
                workload.schedule.tick()
        finally:
            workload.schedule.stop()
    for thread in threads:
        thread.result()


class _Assignment(NamedTuple):
    """The work that a worker takes at once: a span and a chunk for each of its `names`."""

    spans: list[range]
    chunks: list[list[Array]]
    now: int
    """The clock's value when the spans were taken."""
    taken_at: float


class _Feeder:
    """The loop of one thread, which keeps one worker supplied with chunks."""

    def __init__(self, workload: Workload, worker: Worker) -> None:
        self._workload, self._worker = workload, worker
        takes_all = workload.is_brief or len(worker.names) == workload.plan.workers
        self._shares = workload.plan.workers * (1 if takes_all else _CHUNKS_PER_SHARE)
        self._min_items = workload.schedule.unfinished / self._shares if workload.is_brief else 1
        self._speed = 0.0  # in items a second, over the last chunk
        self._free_since = time.perf_counter()
        self._idle_since = dict.fromkeys(worker.names, self._free_since)

    def feed(self) -> None:
        try:
            if hardware.is_accelerator(self._worker.devices[0]):
                self._feed_pipelined()
            else:
                while assignment := self._take():
                    self._finish(assignment, self._start(assignment))
        except BaseException:
            self._workload.schedule.stop()
            raise
        for name, since in self._idle_since.items():
            timeline.record(name, "wait", since, time.perf_counter())

    def _feed_pipelined(self) -> None:
        """Feed an accelerator in a pipeline: upload chunk n + 1, dispatch n, and wait for n - 1.

        The upload is started first, because dispatching a `while_loop` blocks the thread.
        """
        running, upcoming = None, self._take()
        while upcoming and not self._workload.schedule.is_stopped:
            current, upcoming = upcoming, self._take()
            last, running = running, (current, self._start(current))
            if last:
                self._finish(*last)
        if running:
            self._finish(*running)

    def _take(self) -> _Assignment | None:
        workload, worker = self._workload, self._worker
        timeout = worker.shortest_chunk_seconds if worker.is_preemptible else None
        spans, now = workload.schedule.take(len(worker.names), self._size, timeout)
        if not spans:
            return None
        taken_at = time.perf_counter()
        return _Assignment(spans, worker.cut(workload.items, spans), now, taken_at)

    def _size(self, unassigned: int) -> int:
        """Return the size of the next chunk, in whole batches."""
        plan, items = self._workload.plan, max(unassigned / self._shares, self._min_items)
        if len(self._worker.names) == 1:
            items = max(items, self._speed * self._worker.shortest_chunk_seconds)
        if not (self._worker.is_preemptible or self._workload.is_brief):
            items = max(1, min(items, self._speed * _TICK_SECONDS))
        return min(math.ceil(items / plan.batch_size) * plan.batch_size, plan.chunk_size)

    def _start(self, assignment: _Assignment) -> list[Outcome]:
        spans, chunks, now, _ = assignment
        clock = self._workload.schedule.clock if self._worker.is_preemptible else _STOPPED_CLOCK
        return self._worker.start(spans, chunks, now, clock, self._workload.results)

    def _finish(self, assignment: _Assignment, outcomes: list[Outcome]) -> None:
        """Wait for an assignment, store its results, and update the schedule and the speed."""
        workload, started, counts = self._workload, max(assignment.taken_at, self._free_since), []
        parts = zip(self._worker.names, assignment.spans, assignment.chunks, outcomes, strict=True)
        for name, span, chunk, outcome in parts:
            if self._worker.is_preemptible:
                done = span[: int(np.asarray(outcome.count))]
                workload.items.keep_unfinished(span, chunk, len(done))
            else:
                done = span
                jax.block_until_ready(outcome[:2])
            ended = outcome.ended or time.perf_counter()
            if outcome.results is not None:
                workload.results.put(done, outcome.results)
            workload.schedule.complete(span, len(done))
            counts.append(len(done))
            if done and timeline.is_recording():
                timeline.record(name, "wait", self._idle_since[name], started)
                timeline.record(name, "compute", started, ended, done)
                self._idle_since[name] = ended
        self._free_since = time.perf_counter()
        self._speed = counts[0] / (self._free_since - started)
