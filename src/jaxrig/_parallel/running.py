"""Runs a job with concrete values, and gathers its results on the host."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable

import jax

from jaxrig import _fork
from jaxrig._config import state
from jaxrig._hardware import blas
from jaxrig._parallel import (
    backends,
    buffers,
    compiling,
    debugging,
    memory,
    meshes,
    planning,
    rules,
    scheduling,
    sizing,
    trials,
)
from jaxrig._parallel.buffers import Buffers
from jaxrig._parallel.inputs import Array, Job
from jaxrig._parallel.options import Options
from jaxrig._parallel.planning import Plan
from jaxrig._parallel.scheduling import Schedule
from jaxrig._parallel.tracing import Trace

Report = Callable[[list[range]], None]
"""Is told, in the calling thread and a few times a second, which items have finished."""

# With fewer, a trial says little, and pausing for it leaves workers idle.
_LEAST_BATCHES_PER_TICK = 4

logger = logging.getLogger(__name__)


class Runner:
    """Plans and compiles a job when it is made. It computes nothing until `fill`."""

    def __init__(self, trace: Trace, job: Job, chosen: Options, length: int) -> None:
        """`length` is about how many of the items this process will compute."""
        self._program, self._chosen = trace.program, chosen
        self._shared = trace.concrete_shared(job)
        self._passed = [self._shared[i] for i in self._program.passed]
        self._items = job.host_items()

        plan = planning.plan(self._program, length, chosen)
        self.plan, self._first = sizing.fit(self._program, plan, self._passed, chosen)
        self._kind = (self.plan.workers, rules.round_up(length), chosen.max_memory)
        cost = self._program.cost
        self._is_tunable = not (
            chosen.batch_size
            or cost.is_foreign
            or cost.must_go_singly
            or cost.mesh_devices
            or state.current("deterministic")
        )
        if self._is_tunable and self._kind in self._first.settled:
            self._settle(self._first.settled[self._kind])
        logger.debug("%d items:\n%s", job.length, self.plan)

    def allocate(self, span: range) -> Buffers:
        results = [
            buffers.aligned((len(span), *y.shape), y.dtype) for y in self._program.result_types
        ]
        return Buffers(self._items, self._program.item_types, span, results)

    def fill(self, data: Buffers, spans: list[range], report: Report) -> None:
        """Compute these items. Whatever happens, all that finished is reported."""
        _fork.refuse_if_forked()
        if not spans:
            return
        schedule = Schedule(spans)
        drive = functools.partial(self._drive, schedule, data, report)
        if planning.is_brief(self._program, schedule.unfinished):
            drive(self.plan, None)
        else:
            if self._is_tunable and self._kind not in self._first.settled:
                self._tune(schedule, drive)
            if schedule.unfinished:
                drive(self.plan, lambda speed: False)
        if self._program.body.effects:
            jax.effects_barrier()

    def _drive(
        self,
        schedule: Schedule,
        data: Buffers,
        report: Report,
        plan: Plan,
        should_pause: Callable[[float], bool] | None,
    ) -> float:
        """Returns the speed in items a second, which `should_pause` is given too."""

        def speed() -> float:
            return (unfinished - schedule.unfinished) / (time.perf_counter() - started)

        def on_tick() -> bool:
            report(schedule.collect())
            return should_pause is not None and should_pause(speed())

        with debugging.without_jaxs_checks():
            lanes = backends.load(self._program, plan, self._common)
            shares_cores = plan.workers > 1 and plan.devices[0].platform == "cpu"
            with blas.single_threaded(if_=shares_cores):  # only now: compiling loads SciPy's BLAS
                unfinished, started = schedule.unfinished, time.perf_counter()
                try:
                    scheduling.drive(schedule, lanes, plan, data, should_pause and on_tick)
                    return speed()
                finally:
                    report(schedule.collect())

    @functools.cached_property
    def _common(self) -> list[Array]:
        program, device = self._program, meshes.local(self.plan.devices)[0]
        if not program.prologue.eqns:
            return self._passed
        executable = compiling.prologue(program, device, compiling.options_for(program, device))
        here = meshes.on_all((device,))
        inputs = [meshes.place(self._shared[i], here) for i in program.prologue_inputs]
        return [*self._passed, *executable.call(*inputs)]

    def _tune(self, schedule: Schedule, drive: Callable[..., float]) -> None:
        """Only in the first job of its kind, so that a second call never compiles."""
        plan = self.plan
        self._first.settled[self._kind] = plan.batch_size

        def is_worthwhile(batch_size: int, speed: float) -> bool:
            batches = speed * scheduling.TICK_SECONDS / (plan.workers * batch_size)
            return batches >= _LEAST_BATCHES_PER_TICK and trials.is_worthwhile(
                schedule.unfinished, speed, self._first.compile_seconds
            )

        def may_try(batch_size: int, speed: float) -> bool:
            if not is_worthwhile(batch_size, speed):
                return False
            if plan.workers > 1 and rules.would_deadlock(self._program.cost, batch_size):
                return False
            need = self._resized(batch_size).working_memory
            return need <= memory.limit(self._chosen.max_memory, plan.devices[0], need)

        def measure(batch_size: int) -> float:
            return drive(self._resized(batch_size), lambda speed: True)

        drive(plan, functools.partial(is_worthwhile, plan.batch_size))
        if schedule.unfinished:
            best = self._first.settled[self._kind] = trials.search(
                plan.batch_size, measure, may_try
            )
            self._settle(best)

    def _resized(self, batch_size: int) -> Plan:
        plan = planning.resize(self.plan, batch_size, self.plan.chunk_size)
        return sizing.measure(self._program, plan, self._passed)[0]

    def _settle(self, batch_size: int) -> None:
        if batch_size != self.plan.batch_size:
            reason = (
                f"Timing then found batches of {batch_size} faster than {self.plan.batch_size}."
            )
            plan = self._resized(batch_size)
            self.plan = dataclasses.replace(plan, reasons=(*plan.reasons, reason))
