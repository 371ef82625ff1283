"""Turns a call into one `Plan`: its route, its devices, its backend, its lowering and its sizes.

Nothing else chooses among these. Planning compiles the function, since XLA's analysis of the
executable gives its memory, but it computes no item, except to check a new Triton kernel.
"""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxrig._compile.program import Program
from jaxrig._config import state
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._parallel import debugging, meshes, traces
from jaxrig._parallel.cluster import division
from jaxrig._parallel.host import buffers, direct, native, workers
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.options import Options
from jaxrig._parallel.planning import lowerings, memory, sizes
from jaxrig._parallel.planning.plan import Plan, Route, Task
from jaxrig._parallel.traced import callers_mesh, computation
from jaxrig._parallel.traces import Trace
from jaxrig._support import jax_internals, peers
from jaxrig._triton.gpus import describe_error

# An H100 takes about 2.4 us to launch a kernel in a loop, and 0.8 ns to send a byte to the host.
# These are the same times, as the work that one CPU core does in them.
_LAUNCH_WORK = 12_000
_BYTE_WORK = 4
_TINY_ACCELERATOR_WORK = 10_000_000_000  # about the cost of starting a second accelerator
_MIN_ITEMS_FOR_GPU_KERNEL = 64  # on one item, a CPU core is several times as fast as a GPU
# XLA may copy traced items to every device. They stay on one if the copies would exceed this.
_MAX_COPIED_BYTES = 2**29

_MOVED_TO_CPU = (
    "The CPU is used: fn is loops of small steps, which the accelerator would launch one by one. "
    "Name a platform or devices to overrule this."
)
_SHRUNK = "Sizes were lowered to fit max_memory."

logger = logging.getLogger(__name__)


def untraced_plan() -> Plan | None:
    """Return the plan for the `eager` setting or for `find_nan`, or `None` if neither is active."""
    route: Route
    if debugging.is_replaying() and jax_internals.is_transforming():
        route, reason = "replay", "find_nan follows the items one by one."
    elif jax_internals.option("jax_disable_jit"):
        route, reason = "eager", "Under the eager setting, a Python loop calls fn on each item."
    else:
        return None
    return Plan("queue", hardware.default_devices()[:1], 1, 1, 1, (reason,), route=route)


def plan(job: Job, options: Options) -> Task:
    """Trace and plan a job for which there is no `untraced_plan`."""
    trace = traces.trace(job)
    if options.reduce or jax_internals.is_transforming():
        return Task(job, options, trace, _plan_traced(job, options, trace), job.length)
    slice_size = options.slice_size or job.length
    if slice_size == "auto":
        slice_size = sizes.slice_size(trace.program, options.max_memory)
    chosen = _plan_concrete(job, options, trace, min(slice_size, job.length))
    logger.debug("%d items:\n%s", job.length, chosen)
    return Task(job, options, trace, chosen, slice_size)


def _plan_concrete(job: Job, options: Options, trace: Trace, at_once: int) -> Plan:
    """Plan a map of concrete values, `at_once` items at a time, on the CPU if that is faster."""
    devices = options.devices or hardware.default_devices()
    planner = None
    if hardware.is_accelerator(devices[0]) and _is_faster_on_cpu(job, options, trace.program):
        if job.length >= _MIN_ITEMS_FOR_GPU_KERNEL:
            planner = _Planner(job, options, trace, at_once, devices)
        if planner is None or planner.lowering != "triton":
            try:
                on_cpu = _Planner(job, options, trace, at_once, hardware.host_devices()).plan()
                return dataclasses.replace(on_cpu, reasons=(_MOVED_TO_CPU, *on_cpu.reasons))
            except Exception as error:  # a GPU-only kernel can raise any type of error here
                logger.info("The CPU would suit this job, but cannot run it: %s", error)
    return (planner or _Planner(job, options, trace, at_once, devices)).plan()


def _is_faster_on_cpu(job: Job, options: Options, program: Program) -> bool:
    """Return whether the CPU would beat XLA on the accelerator, if the user left the choice open.

    XLA launches kernels for every step of a loop, so the launches are weighed against the CPU's
    work and the transfers that it would need.
    """
    cost = program.cost
    if not cost.launches or cost.mesh_devices or options.devices or options.backend:
        return False
    is_named = options.lowering == "triton" or jax_internals.option("jax_default_device")
    if is_named or not hardware.host_devices():
        return False
    batch, _ = sizes.batch_size(program, options._replace(lowering="vmap"), on_accelerator=True)
    batches = math.ceil(job.length / batch)
    launches = cost.launches * batches + cost.launches_per_item * job.length
    cores = sizes.NOMINAL_WORKERS if state.current("deterministic") else state.current("cores")
    arrays = filter(hardware.is_on_accelerator, (*job.items, *job.broadcast_args))
    moved = sum(x.nbytes for x in arrays) + job.length * program.result_bytes
    on_cpu: float = cost.work * math.ceil(job.length / cores) + _BYTE_WORK * moved
    # The setting is tested last, since reading it afresh can take milliseconds.
    return on_cpu < _LAUNCH_WORK * launches and state.unapplied()["platform"].value == "auto"


class _Planner:
    """The planner of a map whose values are concrete, on given devices."""

    def __init__(
        self, job: Job, options: Options, trace: Trace, at_once: int, devices: tuple[Device, ...]
    ) -> None:
        self._job, self._trace, self._at_once, self._devices = job, trace, at_once, devices
        self._program, self._cost = trace.program, trace.program.cost
        self._options, self._is_lowering_given = options, options.lowering is not None
        self._adopt(lowerings.choose(job, options, trace, devices[0]))

    def plan(self) -> Plan:
        through_host = buffers.pass_through_host(self._cost, self._options, self._devices[0])
        memory.check_results(self._at_once, self._program.result_bytes, through_host)
        try:
            return self._plan_direct() or self._fit_in_memory(self._plan_chunks())
        except (MemoryError, RuntimeError) as error:  # fall back on XLA, which may need less memory
            if self.lowering != "lanes" or self._is_lowering_given:
                raise
            self._adopt(lowerings.rejected("lanes", f"it fails with {describe_error(error)}"))
            return self.plan()

    def _adopt(self, choice: lowerings.Choice) -> None:
        self.lowering, self._lowering_reason = choice
        self._options = self._options._replace(lowering=choice.lowering)

    def _new_plan(self, *fields: Any, reasons: Sequence[str], **more: Any) -> Plan:
        more |= {"lowering": self.lowering, "_program": self._program}
        return Plan(*fields, reasons=(*reasons, self._lowering_reason), **more)  # type: ignore[misc]

    def _plan_direct(self) -> Plan | None:
        """Plan the whole job as one batch, or return `None` if its size or options forbid that."""
        job, options, device = self._job, self._options, self._devices[0]
        needs_stream = options.checkpoint or options.spans_cluster or options.slice_size
        if needs_stream or options.backend or options.batch_size or not job.length:
            return None
        if on_accelerator := hardware.is_accelerator(device):
            is_allowed = self._suits_one_accelerator()
            reason = "The job is short, so it is one dispatch, and its results stay on the device."
        else:
            is_allowed = not (options.devices or options.max_memory)
            reason = "The job is too small to repay a second worker, so it is one batch."
        rows = is_allowed and sizes.one_batch(self._program, options, job.length, on_accelerator)
        if not rows:
            return None
        plan = self._new_plan("queue", (device,), 1, rows, rows, reasons=[reason], route="direct")
        need = direct.working_memory(self._program, job, plan)
        if need > memory.limit(options.max_memory, device, need):
            return None
        return dataclasses.replace(plan, working_memory=need)

    def _suits_one_accelerator(self) -> bool:
        """Return whether the job may run as a single dispatch on a single accelerator."""
        job, options, cost, devices = self._job, self._options, self._cost, self._devices
        if len(devices) > 1 and (
            options.devices or cost.work * job.length > _TINY_ACCELERATOR_WORK
        ):
            return False
        sent = 0 if job.is_replicate else job.length * buffers.host_bytes_per_item(job)
        # XLA autotunes its matrix routines as it compiles, on several arrays of the full size.
        has_matrices = bool(cost.largest_factor or cost.lapack_work)
        autotuning_bytes = 4 * job.length * cost.largest_intermediate * has_matrices
        return (
            sent <= sizes.PIECE_BYTES
            and autotuning_bytes <= memory.limit(None, devices[0], autotuning_bytes)
            and not state.current("deterministic")  # the bits would depend on the number of devices
        )

    def _plan_chunks(self) -> Plan:
        """Plan the job as chunks that workers take in turn, without regard to memory."""
        program, options, cost = self._program, self._options, self._cost
        on_accelerator = hardware.is_accelerator((cost.mesh_devices or self._devices)[0])
        length = max(1, self._at_once if on_accelerator else self._job.length)
        # The length sets the batch size, which can change the last bits of the results.
        if division.is_divided(cost, options) and not state.current("deterministic"):
            length = math.ceil(length / peers.count)
        backend, count, reason = self._choose_workers(length)
        devices = cost.mesh_devices or self._devices[:count]
        if on_accelerator:
            sent = buffers.host_bytes_per_item(self._job)
            batch, chunk, why = sizes.on_accelerator(program, options, length, count, sent)
        else:
            batch, chunk, why = sizes.on_cpu(program, options, length, backend, count)
        reasons = [reason, why]
        calls_lapack = self.lowering == "vmap" and not on_accelerator
        if calls_lapack and count > 1 and sizes.would_deadlock(cost, batch):
            count, devices = 1, devices[:1]
            reasons.append(
                "One worker: this jaxlib can deadlock if several run batched LAPACK calls."
            )
        if cost.is_foreign and count > 1:
            reasons.append(
                "Host callbacks will be called from several threads at once, in any order."
            )
        return self._new_plan(backend, devices, count, batch, chunk, reasons=reasons)

    def _choose_workers(self, length: int) -> tuple[str, int, str]:
        """Choose the backend and the number of workers, and return them with the reason."""
        options, cost, count = self._options, self._cost, len(self._devices)
        if cost.mesh_devices:
            return "queue", 1, "Sharded data keeps the devices; items take turns."
        is_tiny = sizes.is_below(sizes.TINY_WORK, cost, length)
        if is_tiny and not (options.backend or options.devices):
            return "queue", 1, "The job is too small to repay a second worker."

        on_cpu, backend = not hardware.is_accelerator(self._devices[0]), options.backend or "queue"
        if options.backend:
            reason = "backend was given."
        elif cost.is_uneven or cost.is_foreign:
            reason = "Items may differ in cost, so workers take them from a queue."
        elif on_cpu or count == 1:
            reason = "A queue's workers share one executable and one copy of args."
        else:
            backend, reason = "shard_map", "The work is regular, so one program serves all devices."
        if backend == "queue" and on_cpu and options.devices is None:
            count = max(count, state.current("cores"))
        return backend, min(count, length), reason

    def _fit_in_memory(self, plan: Plan) -> Plan:
        """Shrink the sizes, and then the number of workers, until the plan is within the bound."""
        options, args = self._options, [*self._trace.captured, *self._job.broadcast_args]
        min_batch = plan.batch_size if options.batch_size else 1
        device = meshes.local(plan.devices)[0]
        results = self._at_once * self._program.result_bytes * hardware.is_accelerator(device)
        while True:
            if native.is_used(plan):
                need = native.working_memory(self._program, plan)
            else:
                need = workers.working_memory(self._program, plan, args)
            bound = memory.limit(options.max_memory, device, need, reserved=results)
            if need <= bound:
                return dataclasses.replace(plan, working_memory=need)
            if plan.chunk_size > min_batch:
                batch = max(min_batch, sizes.scaled(plan.batch_size, bound / need))
                steps = max(1, sizes.scaled(plan.chunk_size, bound / need) // batch)
                plan = dataclasses.replace(plan, batch_size=batch, chunk_size=steps * batch)
            elif memory.sharing(plan.devices[0], plan.workers) > 1:
                count = max(1, int(plan.workers * bound / need))
                plan = dataclasses.replace(plan, workers=count, devices=plan.devices[:count])
            else:
                raise memory.limit_error(need, bound, plan.batch_size, options.max_memory)
            if _SHRUNK not in plan.reasons:
                plan = dataclasses.replace(plan, reasons=(*plan.reasons, _SHRUNK))


def _plan_traced(job: Job, options: Options, trace: Trace) -> Plan:
    """Plan a sum, or a map under a transformation. `traced.loop` later fits batches to memory."""
    program, partition = trace.program, None
    devices = computation.cluster_devices(job, options, trace)
    is_pinned = bool(devices or job.layout or options.devices or options.backend == "pmap")
    is_worth_spreading = _is_worth_spreading(job, options, program)
    if jax_internals.is_transforming() and callers_mesh.is_needed(program):
        may_widen = is_worth_spreading and not (options.devices and len(options.devices) == 1)
        partition = callers_mesh.Partition.of(job, program, is_worth_spreading=may_widen)
    if job.layout:
        devices = job.layout.devices
        if options.devices not in (None, meshes.local(devices)):
            raise ValueError(
                f"devices names {len(options.devices)} devices, but xs was sharded over "
                f"{len(devices)} others. Leave it out here, and give it to jaxrig.shard."
            )
    elif not devices:
        devices = options.devices or hardware.default_devices()
        if partition or not is_worth_spreading or _copies_too_much(job, options, program, devices):
            devices = devices[:1]
    name, why = lowerings.choose(job, options, trace, meshes.local(devices)[0])
    if partition and partition.axes and name == "lanes" and not options.lowering:
        name, why = lowerings.rejected(name, "XLA cannot divide a kernel over the caller's mesh")
    on_accelerator = hardware.is_accelerator(devices[0])
    batch, reason = sizes.batch_size(program, options._replace(lowering=name), on_accelerator)
    if partition and partition.axes and program.cost.is_uneven and not options.batch_size:
        batch = max(batch, sizes.lockstep_batch_size(program))
    return Plan(
        backend="pmap" if options.backend == "pmap" else "shard_map",
        devices=devices,
        workers=len(devices),
        batch_size=batch,
        chunk_size=batch,
        reasons=(reason, why),
        route="traced",
        lowering=name,
        _is_pinned=is_pinned,
        _partition=partition,
    )


def _is_worth_spreading(job: Job, options: Options, program: Program) -> bool:
    if traces.nested.value or program.cost.mesh_devices:
        return False
    if options.backend or options.devices or options.reduce not in (None, "auto"):
        return True
    return not sizes.is_below(sizes.TINY_WORK, program.cost, job.length)


def _copies_too_much(
    job: Job, options: Options, program: Program, devices: tuple[Device, ...]
) -> bool:
    """Return whether XLA's copies of traced items on every device could take too much memory."""
    if options.backend or options.devices or not job.has_traced_items:
        return False
    shardings = (jax.typeof(x).sharding for x in job.items if isinstance(x, jax.Array))
    if any(map(meshes.is_on_user_mesh, shardings)):
        return False
    copied = job.length * program.item_bytes * len(devices)
    return copied > (options.max_memory or _MAX_COPIED_BYTES)
