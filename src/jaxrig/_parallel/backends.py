"""The backends. Each compiles for a `Work` and a `Plan`, and returns a `Run` that does the work."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Sharding

from jaxrig._config import state
from jaxrig._hardware.devices import Device
from jaxrig._parallel import compiling
from jaxrig._parallel.inputs import Array
from jaxrig._parallel.planning import Plan
from jaxrig._parallel.program import Program

# XLA runs this many calls side by side on one CPU device.
_CALLS_PER_CPU_DEVICE = 32
# A worker takes this part of its share of what is left, so chunks shrink toward the end.
_CHUNKS_PER_SHARE = 4
# Up to this size, sending an array with every chunk is quicker than placing it first.
_SMALL_BYTES = 2**14


Advance = Callable[[int], object]
"""Is told how many more items have finished."""
Run = Callable[[Advance], None]
Call = Callable[[Array, list[np.ndarray]], list[Array]]


@dataclasses.dataclass(frozen=True)
class Work:
    program: Program
    items: list[np.ndarray]
    common: list[Array]
    results: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.items[0])

    def take(self, start: int, stop: int, capacity: int) -> list[np.ndarray]:
        """`capacity` rows, those from `start` to `stop` first.

        The rest are real items too, since the last batch may compute some of them.
        """
        if start + capacity <= len(self):
            return [x[start : start + capacity] for x in self.items]
        chunks = [np.empty((capacity, *x.shape[1:]), x.dtype) for x in self.items]
        for chunk, x in zip(chunks, self.items, strict=True):
            chunk[: stop - start], chunk[stop - start :] = x[start:stop], x[-1]
        return chunks

    def put(self, start: int, stop: int, chunks: list[Array]) -> None:
        for result, chunk in zip(self.results, jax.block_until_ready(chunks), strict=True):
            result[start:stop] = np.asarray(chunk)[: stop - start]


def place(arrays: list[Array], sharding: Sharding) -> list[Array]:
    def is_ready(x: Array) -> bool:
        return x.sharding == sharding if isinstance(x, jax.Array) else x.nbytes <= _SMALL_BYTES

    return [x if is_ready(x) else jax.device_put(x, sharding) for x in arrays]


def _load(work: Work, plan: Plan, devices: tuple[Device, ...]) -> Call:
    """Compile for these devices, and give them the common values."""
    options = compiling.options_for(work.program, devices[0])
    executable = compiling.chunk(
        work.program, plan.backend, devices, plan.batch_size, plan.capacity, options
    )
    common = place(work.common, compiling.shardings(plan.backend, devices)[1])
    return lambda count, items: executable((count, items), common)


def waves(work: Work, plan: Plan) -> Run:
    """`shard_map` and `pmap`: in each wave, every device takes an equal chunk."""
    return functools.partial(_run_waves, work, plan, _load(work, plan, plan.devices))


def _run_waves(work: Work, plan: Plan, call: Call, advance: Advance) -> None:
    for first in range(0, len(work), plan.workers * plan.capacity):
        size = min(plan.capacity, math.ceil((len(work) - first) / plan.workers))
        edges = np.minimum(first + size * np.arange(plan.workers + 1), len(work))
        spans = list(zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True))
        chunks = [work.take(start, stop, plan.capacity) for start, stop in spans]
        items = [np.stack(leaves) for leaves in zip(*chunks, strict=True)]
        results = [np.asarray(y) for y in call(np.diff(edges).astype(np.int32), items)]
        for row, (start, stop) in enumerate(spans):
            work.put(start, stop, [y[row] for y in results])
            advance(stop - start)


def queue(work: Work, plan: Plan) -> Run:
    """`queue`: each worker takes the next chunk as soon as it is free."""
    homes = plan.devices
    if homes[0].platform == "cpu":
        # Workers share a device, and so an executable: each further one is compiled anew.
        homes = homes[
            : math.ceil(min(plan.workers, state.current("cores")) / _CALLS_PER_CPU_DEVICE)
        ]
    calls = [_load(work, plan, (device,)) for device in homes]
    return functools.partial(_run_queue, work, plan, calls)


def _run_queue(work: Work, plan: Plan, calls: list[Call], advance: Advance) -> None:
    spans, lock, stopped = _spans(len(work), plan), threading.Lock(), threading.Event()

    def serve(worker: int) -> None:
        call = calls[worker % len(calls)]
        try:
            while not stopped.is_set():
                with lock:
                    start, stop = next(spans, (0, 0))
                if start == stop:
                    return
                items = work.take(start, stop, plan.capacity)
                work.put(start, stop, call(np.int32(stop - start), items))
                advance(stop - start)
        finally:
            stopped.set()

    if plan.workers == 1:
        serve(0)
        return
    with ThreadPoolExecutor(plan.workers - 1, thread_name_prefix="jaxrig") as pool:
        try:
            helpers = [pool.submit(state.carry_scope(serve), i) for i in range(1, plan.workers)]
            serve(0)
        finally:
            stopped.set()
    for helper in helpers:
        helper.result()


def _spans(length: int, plan: Plan) -> Iterator[tuple[int, int]]:
    """Chunks of whole batches. They do not depend on timing, so neither do the results."""
    start, share = 0, math.ceil(length / plan.workers)
    while start < length:
        size = (length - start) / (plan.workers * _CHUNKS_PER_SHARE)
        size = max(size, min(plan.least_chunk, share))
        stop = start + min(math.ceil(size / plan.batch_size) * plan.batch_size, plan.capacity)
        yield start, min(stop, length)
        start = stop


BACKENDS = {"shard_map": waves, "pmap": waves, "queue": queue}
