"""Hands chunks to the lanes until none is left, and takes back what a lane has not reached.

A compiled loop sees neither Ctrl-C nor Python. But XLA reads a CPU array in place, so between
batches the loop looks at a *clock* that the host can move, and then returns what it has. That
bounds the wait for an interrupt, a checkpoint or an idle worker, however the items' costs vary.
Where the clock cannot be seen, chunks are sized by the measured speed instead.
"""

import collections
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures

import numpy as np

from jaxrig import _timeline
from jaxrig._config import state
from jaxrig._parallel import buffers
from jaxrig._parallel.backends import Lane
from jaxrig._parallel.buffers import Buffers
from jaxrig._parallel.planning import Plan

TICK_SECONDS = 0.25
_SHORTEST_CHUNK_SECONDS = 0.005
# A worker takes this part of its share of what is left, so chunks shrink toward the end.
_CHUNKS_PER_SHARE = 2
_STOPPED_CLOCK = np.zeros(2, np.int32)


class Schedule:
    def __init__(self, spans: Iterable[range]) -> None:
        self._pending = collections.deque(spans)
        self.unassigned = self.unfinished = sum(map(len, self._pending))
        self._finished: list[range] = []
        self._changed = threading.Condition()
        self._is_paused = False
        self.clock = buffers.aligned((2,), np.int32)
        self.clock[:] = 0

    def take(self, count: int, size: Callable[[int], int]) -> tuple[list[range], int]:
        """`count` spans of up to `size(unassigned)` items, and the time; none if it is over."""
        with self._changed:
            patience = _SHORTEST_CHUNK_SECONDS
            while not self._changed.wait_for(self._is_decided, patience):
                self.tick()  # have the busy lanes share what they hold
                patience = min(2 * patience, TICK_SECONDS)
            if self._is_paused or not self._pending:
                return [], 0
            most = size(self.unassigned)
            return [self._cut(most) for _ in range(count)], int(self.clock[0])

    def _is_decided(self) -> bool:
        return self._is_paused or bool(self._pending) or not self.unfinished

    def _cut(self, most: int) -> range:
        span = self._pending.popleft() if self._pending else range(0)
        if len(span) > most:
            self._pending.appendleft(span[most:])
        self.unassigned -= len(span[:most])
        return span[:most]

    def hand_in(self, span: range, done: int) -> None:
        with self._changed:
            if done:
                self._finished.append(span[:done])
            if done < len(span):
                self._pending.appendleft(span[done:])
            self.unassigned += len(span) - done
            self.unfinished -= done
            self._changed.notify_all()

    def collect(self) -> list[range]:
        """The spans that have finished since the last call."""
        with self._changed:
            finished, self._finished = self._finished, []
        return finished

    def tick(self) -> None:
        with self._changed:
            self.clock += 1

    def pause(self) -> None:
        with self._changed:
            self._is_paused = True
            self.tick()
            self._changed.notify_all()

    def resume(self) -> None:
        self._is_paused = False


def drive(
    schedule: Schedule,
    lanes: list[Lane],
    plan: Plan,
    data: Buffers,
    should_pause: Callable[[], bool] | None,
) -> None:
    """Work until all is done, or until `should_pause`, which is asked at every tick, says so.

    Without it the job is taken to be brief, and the calling thread serves a lane itself.
    """
    schedule.resume()
    is_brief = should_pause is None
    if is_brief and len(lanes) == 1:
        _serve(schedule, lanes[0], plan, data, is_brief)
        return
    helped = lanes[1:] if is_brief else lanes
    # Every tick costs every lane a dispatch, under one interpreter lock.
    interval = TICK_SECONDS * min(max(1, len(lanes) / 16), 3)
    with futures.ThreadPoolExecutor(len(helped), thread_name_prefix="jaxrig") as pool:
        try:
            helpers = [
                pool.submit(state.carry_scope(_serve), schedule, lane, plan, data, is_brief)
                for lane in helped
            ]
            if is_brief:
                _serve(schedule, lanes[0], plan, data, is_brief)
            while futures.wait(helpers, interval).not_done and not (
                should_pause and should_pause()
            ):
                schedule.tick()
        finally:
            schedule.pause()
    for helper in helpers:
        helper.result()


def _serve(schedule: Schedule, lane: Lane, plan: Plan, data: Buffers, is_brief: bool) -> None:
    speed = 0.0  # items a second, in this lane's last chunk
    shares = plan.workers * (
        1 if is_brief or len(lane.workers) == plan.workers else _CHUNKS_PER_SHARE
    )
    least = schedule.unfinished / shares if is_brief else 1

    def size(unassigned: int) -> int:
        items = max(unassigned / shares, least)
        if len(lane.workers) == 1:
            items = max(items, speed * _SHORTEST_CHUNK_SECONDS)
        if not (lane.sees_clock or is_brief):
            items = max(1, min(items, speed * TICK_SECONDS))
        return min(math.ceil(items / plan.batch_size) * plan.batch_size, plan.chunk_size)

    clock = schedule.clock if lane.sees_clock else _STOPPED_CLOCK
    idle_since = dict.fromkeys(lane.workers, time.perf_counter())
    try:
        while True:
            spans, now = schedule.take(len(lane.workers), size)
            if not spans:
                break
            started = time.perf_counter()
            orders = np.array([(len(span), now) for span in spans], np.int32)
            outcomes = lane(orders, [data.take(span, plan.chunk_size) for span in spans], clock)
            for worker, span, outcome in zip(lane.workers, spans, outcomes, strict=True):
                done = span[: outcome.batches * plan.batch_size]
                data.put(done, outcome.results)
                schedule.hand_in(span, len(done))
                if done and _timeline.is_recording():
                    _timeline.record(worker, "wait", idle_since[worker], started)
                    _timeline.record(worker, "compute", started, outcome.ended, done)
                    idle_since[worker] = outcome.ended
            first = min(len(spans[0]), outcomes[0].batches * plan.batch_size)
            speed = first / (time.perf_counter() - started)
    except BaseException:
        schedule.pause()
        raise
    for worker, since in idle_since.items():
        _timeline.record(worker, "wait", since, time.perf_counter())
