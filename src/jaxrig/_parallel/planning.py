"""Chooses the backend, the workers and the sizes for a job with concrete values."""

import dataclasses
import math

from jaxrig import _tables
from jaxrig._config import state
from jaxrig._hardware.devices import Device
from jaxrig._parallel import memory, options, rules
from jaxrig._parallel.options import Options
from jaxrig._parallel.program import Program

# Work is in the units of `cost`.
_BRIEF_WORK = 30_000_000  # over before anyone could want progress or press Ctrl-C
_CHUNK_WORK = 100_000_000  # hides the dispatch of a chunk
_QUEUE_CHUNK_BYTES = (2**18, 2**22)  # every chunk is copied whole, however few items it holds
_WAVE_BYTES = 2**24
_ACCELERATOR_CHUNK_BYTES = 2**28


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What `map` would do, and why. It prints as a table.

    Attributes:
        backend: "queue", "shard_map" or "pmap".
        devices: the devices that it may use.
        workers: how many compute at once. That is one per device, or per core in a CPU queue.
        batch_size: how many items a worker vectorises at once.
        chunk_size: the most items that a worker takes at once.
        reasons: a sentence for each choice.
        working_memory: in bytes, by XLA's analysis. On accelerators it is each device's.
    """

    backend: str
    devices: tuple[Device, ...]
    workers: int
    batch_size: int
    chunk_size: int
    reasons: tuple[str, ...]
    working_memory: int = 0

    def __repr__(self) -> str:
        rows = [
            ("backend", self.backend),
            ("workers", f"{self.workers} on {self.devices[0].platform}"),
            ("batch_size", self.batch_size),
            ("chunk_size", self.chunk_size),
            ("working_memory", memory.describe(self.working_memory)),
            *(("" if i else "reasons", reason) for i, reason in enumerate(self.reasons)),
        ]
        return _tables.as_text(rows)


def plan(program: Program, length: int, chosen: Options) -> Plan:
    cost = program.cost
    backend, devices, workers, reasons = _choose_workers(program, length, chosen)
    on_cpu = devices[0].platform == "cpu"

    rows = _chunk_rows(
        program, length if backend == "queue" else math.ceil(length / workers), backend, on_cpu
    )
    batch, reason = rules.batch_size(cost, on_cpu)
    if cost.must_go_singly:
        batch, reason = 1, "Items go one by one: a batch would change fn's effects or rbg draws."
    elif chosen.batch_size:
        batch, reason = chosen.batch_size, "batch_size was given."
    elif cost.mesh_devices:
        batch, reason = 1, "Items go one by one, since each uses every device."
    elif on_cpu:
        batch = min(batch, rows)
    if chosen.batch_size or workers > 1 or not rules.is_below(rules.TINY_WORK / 4, cost, batch):
        # A power of two, so that near lengths share an executable. A batch's width can change
        # the last bits, so under `deterministic` it must not depend on the workers.
        shares = 16 if state.current("deterministic") else workers
        if cost.is_uneven and on_cpu and not chosen.batch_size:
            shares *= 32  # a long item holds up its whole batch
        batch = min(batch, rules.round_up(length / shares))
    reasons.append(reason)

    if on_cpu and workers > 1 and rules.would_deadlock(cost, batch):
        workers, devices = 1, devices[:1]
        reasons.append("One worker: this jaxlib can deadlock if several run batched LAPACK calls.")
    if cost.is_foreign and workers > 1:
        reasons.append("Host callbacks will be called from several threads at once, in any order.")
    return Plan(backend, devices, workers, batch, math.ceil(rows / batch) * batch, tuple(reasons))


def resize(plan: Plan, batch_size: int, chunk_size: int) -> Plan:
    chunk_size = max(1, chunk_size // batch_size) * batch_size
    return dataclasses.replace(plan, batch_size=batch_size, chunk_size=chunk_size)


def is_brief(program: Program, length: int) -> bool:
    return rules.is_below(_BRIEF_WORK, program.cost, length)


def _choose_workers(
    program: Program, length: int, chosen: Options
) -> tuple[str, tuple[Device, ...], int, list[str]]:
    cost = program.cost
    if cost.mesh_devices:
        return "queue", cost.mesh_devices, 1, ["Sharded data keeps the devices; items take turns."]
    devices = chosen.devices or options.default_devices()
    on_cpu, is_open = devices[0].platform == "cpu", not (chosen.backend or chosen.devices)
    if is_open and rules.is_below(rules.TINY_WORK, cost, length):
        return "queue", devices[:1], 1, ["The job is too small to repay a second worker."]

    if chosen.backend:
        backend, reason = chosen.backend, "backend was given."
    elif cost.is_uneven or cost.is_foreign:
        backend, reason = "queue", "Items may differ in cost, so workers take them from a queue."
    elif on_cpu or len(devices) == 1:
        backend, reason = "queue", "A queue's workers share one executable and one copy of args."
    else:
        backend, reason = "shard_map", "The work is regular, so one program serves all devices."
    workers = len(devices)
    if backend == "queue" and on_cpu and chosen.devices is None:
        workers = max(workers, state.current("cores"))
    workers = max(1, min(workers, length))
    return backend, devices[:workers], workers, [reason]


def _chunk_rows(program: Program, length: int, backend: str, on_cpu: bool) -> int:
    """One of a few sizes, so that a new length seldom needs a new executable."""
    row_bytes = max(1, program.item_bytes + program.result_bytes)
    if not on_cpu:
        return min(rules.round_down(_ACCELERATOR_CHUNK_BYTES / row_bytes), rules.round_up(length))
    least, most = _QUEUE_CHUNK_BYTES
    worthwhile = _CHUNK_WORK / (program.cost.work + 1) * row_bytes
    size = min(max(worthwhile, least), most) if backend == "queue" else _WAVE_BYTES
    sizes = rules.FEW_SIZES if backend == "queue" else ()  # a wave copies a chunk for every device
    enough = next((rows for rows in sizes if rows >= length), rules.round_up(length))
    return min(rules.round_down(size / row_bytes), enough)
