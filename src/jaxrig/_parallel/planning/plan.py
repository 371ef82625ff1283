"""The `Plan`, which records every decision about a call, for running it and for `explain`."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

from jaxrig._compile import backends
from jaxrig._compile.program import Program
from jaxrig._hardware import memory
from jaxrig._hardware.devices import Device
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.options import Options
from jaxrig._parallel.traced.callers_mesh import Partition
from jaxrig._parallel.traces import Trace
from jaxrig._support import display

Route = Literal["direct", "chunks", "traced", "eager", "replay"]


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What `map` does with a call, and why. It prints as a table.

    Attributes:
        backend: "queue", "shard_map" or "pmap".
        devices: the devices that it may use.
        workers: how many compute at once. That is one per device, or per core in a CPU queue.
        batch_size: how many items a worker vectorises at once.
        chunk_size: the most items that a worker takes at once.
        reasons: a sentence for each choice.
        working_memory: in bytes, as compiled. On accelerators it is each device's.
        route: "direct" if the job is one call of one executable, "chunks" if workers take it a
            chunk at a time, or "eager" for the Python loop of the `eager` setting. The routes that
            `explain` never shows are "traced", for sums and under `jit` or `grad`, and "replay",
            inside `find_nan`.
        lowering: how a device computes a batch: "vmap", "lanes" or "triton".
    """

    backend: str
    devices: tuple[Device, ...]
    workers: int
    batch_size: int
    chunk_size: int
    reasons: tuple[str, ...]
    working_memory: int = 0
    route: Route = "chunks"
    lowering: str = "vmap"
    _program: Program | None = dataclasses.field(default=None, compare=False)
    _is_pinned: bool = False
    """Whether a traced job must use these devices, rather than those of the enclosing program."""
    _partition: Partition | None = None
    """The division of a traced job's items over the caller's mesh, if it must stay on that mesh."""

    @property
    def source(self) -> str | None:
        """The kernel for "triton", a listing of the kernel program for "lanes", or else `None`."""
        return backends.of(self._program, self.lowering).source if self._program else None

    def __repr__(self) -> str:
        rows = [
            ("backend", self.backend),
            ("route", self.route),
            ("lowering", self.lowering),
            ("workers", f"{self.workers} on {self.devices[0].platform}"),
            ("batch_size", self.batch_size),
            ("chunk_size", self.chunk_size),
            ("working_memory", memory.describe(self.working_memory)),
            *(("" if i else "reasons", reason) for i, reason in enumerate(self.reasons)),
        ]
        return display.as_text(rows)


class Task(NamedTuple):
    """A job that has been traced and planned, and is ready to run."""

    job: Job
    options: Options
    trace: Trace
    plan: Plan
    slice_size: int
    """The number of items whose results are wanted at a time: all of them, except in `imap`."""
