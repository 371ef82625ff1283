"""Turns a call into one `Plan`: its route, its devices, its backend and its sizes.

Nothing else chooses among these. Planning compiles, since memory is known from XLA's analysis, but
it computes no item.
"""

import dataclasses
import logging
import math

import jax

from jaxrig import _jax_internals, _peers
from jaxrig._compile.program import Program
from jaxrig._config import state
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._parallel import debugging, memory, meshes, sizes, traces
from jaxrig._parallel.cluster import division
from jaxrig._parallel.host import buffers, direct, workers
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.options import Options
from jaxrig._parallel.plan import Plan, Route, Task
from jaxrig._parallel.traced import computation
from jaxrig._parallel.traces import Trace

# As the work that one core does meanwhile: an H100 takes about 2.4 us to launch a kernel in a loop,
# and 0.8 ns to give a byte to the host.
_LAUNCH_WORK = 12_000
_BYTE_WORK = 4
_TINY_ACCELERATOR_WORK = 10_000_000_000  # about what it costs to set a second one going
# XLA may copy traced items to every device. They stay on one if the copies would pass this.
_MOST_COPIED_BYTES = 2**29

_SHRUNK = "Sizes were lowered to fit max_memory."

logger = logging.getLogger(__name__)


def untraced_plan() -> Plan | None:
    """The plan if the user's function is to be called as it is, with none of the machinery."""
    route: Route
    if debugging.is_replaying() and _jax_internals.is_transforming():
        route, reason = "replay", "find_nan follows the items one by one."
    elif _jax_internals.option("jax_disable_jit"):
        route, reason = "eager", "Under the eager setting, a Python loop calls fn on each item."
    else:
        return None
    return Plan("queue", hardware.default_devices()[:1], 1, 1, 1, (reason,), route=route)


def plan_traced(job: Job, options: Options, reduce: str | None) -> Task:
    """For a sum, or a map under a transformation. Each derivative narrows its batches to fit."""
    trace = traces.trace(job)
    devices = computation.cluster_devices(job, options, trace, reduce)
    if job.layout:
        devices = job.layout.devices
        if options.devices not in (None, meshes.local(devices)):
            raise ValueError(
                f"devices names {len(options.devices)} devices, but xs was sharded over "
                f"{len(devices)} others. Leave it out here, and give it to jaxrig.shard."
            )
    devices = devices or _devices_to_trace_for(job, options, trace.program, reduce)
    on_accelerator = hardware.is_accelerator(devices[0])
    batch, reason = sizes.batch_size(trace.program.cost, options, on_accelerator)
    backend = "pmap" if options.backend == "pmap" else "shard_map"
    plan = Plan(backend, devices, len(devices), batch, batch, (reason,), route="traced")
    return Task(job, options, trace, plan)


def plan_concrete(job: Job, options: Options, trace: Trace, slice_size: int | None = None) -> Task:
    """For a map of concrete values. `imap` asks for its results `slice_size` at a time."""
    devices = options.devices or hardware.default_devices()
    plan = None
    if reason := _reason_for_cpu(job, options, trace.program, devices):
        try:
            plan = _plan_on(hardware.host_devices(), job, options, trace, slice_size)
            plan = dataclasses.replace(plan, reasons=(reason, *plan.reasons))
        except Exception as error:  # a kernel that only a GPU can run fails in its own way
            logger.info("The CPU would suit this job, but cannot run it: %s", error)
    plan = plan or _plan_on(devices, job, options, trace, slice_size)
    logger.debug("%d items:\n%s", job.length, plan)
    return Task(job, options, trace, plan)


def _plan_on(
    devices: tuple[Device, ...], job: Job, options: Options, trace: Trace, slice_size: int | None
) -> Plan:
    count = min(slice_size or job.length, job.length)
    memory.check_results(count, trace.program.result_bytes, hardware.default_devices()[0])
    plan = None if slice_size else _direct(devices, job, options, trace.program)
    return plan or _fit_in_memory(
        _in_chunks(devices, job, options, trace.program, count), job, options, trace
    )


def _reason_for_cpu(
    job: Job, options: Options, program: Program, devices: tuple[Device, ...]
) -> str | None:
    """Why the job should leave the accelerator, if it should and the user has left that open."""
    cost = program.cost
    if not (cost.launches and hardware.is_accelerator(devices[0])) or cost.mesh_devices:
        return None
    is_named = (
        options.devices
        or options.backend
        or _jax_internals.option("jax_default_device") is not None
        or state.unapplied()["platform"].value != "auto"
    )
    if is_named or not hardware.host_devices():
        return None
    batch, _ = sizes.batch_size(cost, options, on_accelerator=True)
    launches = cost.launches * math.ceil(job.length / batch) + cost.launches_per_item * job.length
    cores = sizes.NOMINAL_WORKERS if state.current("deterministic") else state.current("cores")
    moved = sum(
        x.nbytes for x in (*job.items, *job.broadcast_args) if hardware.is_on_accelerator(x)
    )
    moved += job.length * program.result_bytes
    on_cpu = cost.work * math.ceil(job.length / cores) + _BYTE_WORK * moved
    if on_cpu >= _LAUNCH_WORK * launches:
        return None
    return (
        "The CPU is used: fn is loops of small steps, which the accelerator would launch one by "
        "one. Name a platform or devices to overrule this."
    )


def _direct(
    devices: tuple[Device, ...], job: Job, options: Options, program: Program
) -> Plan | None:
    """The whole job as one call of one batch, if it is short and no option asks for more."""
    if options.backend or options.batch_size or options.checkpoint or options.spans_cluster:
        return None
    device = devices[0]
    on_accelerator = hardware.is_accelerator(device)
    rows = sizes.one_batch(program, job.length, on_accelerator) if job.length else None
    if not rows:
        return None
    if on_accelerator:
        if not _suits_one_accelerator(devices, job, options, program):
            return None
        reason = "The job is short, so it is one dispatch, and its results stay on the device."
    elif options.devices or options.max_memory:
        return None
    else:
        reason = "The job is too small to repay a second worker, so it is one batch."
    need = direct.working_memory(program, job, rows, device)
    if need > memory.limit(options.max_memory, device, need):
        return None
    return Plan("queue", (device,), 1, rows, rows, (reason,), need, "direct")


def _suits_one_accelerator(
    devices: tuple[Device, ...], job: Job, options: Options, program: Program
) -> bool:
    cost = program.cost
    if len(devices) > 1 and (options.devices or cost.work * job.length > _TINY_ACCELERATOR_WORK):
        return False
    sent = 0 if job.is_replicate else job.length * buffers.host_bytes_per_item(job)
    # XLA times its matrix routines as it compiles, on arrays of the full size.
    stored = job.length * cost.largest_intermediate * bool(cost.largest_factor or cost.lapack_work)
    return (
        sent <= sizes.PIECE_BYTES
        and stored <= memory.limit(options.max_memory, devices[0], 4 * stored) / 4
        and not state.current("deterministic")  # the bits would depend on the number of devices
    )


def _in_chunks(
    devices: tuple[Device, ...], job: Job, options: Options, program: Program, at_once: int
) -> Plan:
    """`at_once` is how many items' results are wanted at a time."""
    cost = program.cost
    on_accelerator = hardware.is_accelerator((cost.mesh_devices or devices)[0])
    length = max(1, at_once if on_accelerator else job.length)
    # The length sizes batches, and a batch's width can change the last bits.
    if division.is_divided(cost, options) and not state.current("deterministic"):
        length = math.ceil(length / _peers.count)
    backend, devices, count, reason = _backend(devices, options, program, length)
    if on_accelerator:
        sent = buffers.host_bytes_per_item(job)
        batch, chunk, why = sizes.on_accelerator(program, options, length, count, sent)
    else:
        batch, chunk, why = sizes.on_cpu(program, options, length, backend, count)
    reasons = [reason, why]
    if not on_accelerator and count > 1 and sizes.would_deadlock(cost, batch):
        count, devices = 1, devices[:1]
        reasons.append("One worker: this jaxlib can deadlock if several run batched LAPACK calls.")
    if cost.is_foreign and count > 1:
        reasons.append("Host callbacks will be called from several threads at once, in any order.")
    return Plan(backend, devices, count, batch, chunk, tuple(reasons))


def _backend(
    devices: tuple[Device, ...], options: Options, program: Program, length: int
) -> tuple[str, tuple[Device, ...], int, str]:
    """The backend, its devices, the number of workers, and the reason."""
    cost = program.cost
    if cost.mesh_devices:
        return "queue", cost.mesh_devices, 1, "Sharded data keeps the devices; items take turns."
    if not (options.backend or options.devices) and sizes.is_below(sizes.TINY_WORK, cost, length):
        return "queue", devices[:1], 1, "The job is too small to repay a second worker."

    on_cpu = not hardware.is_accelerator(devices[0])
    if options.backend:
        backend, reason = options.backend, "backend was given."
    elif cost.is_uneven or cost.is_foreign:
        backend, reason = "queue", "Items may differ in cost, so workers take them from a queue."
    elif on_cpu or len(devices) == 1:
        backend, reason = "queue", "A queue's workers share one executable and one copy of args."
    else:
        backend, reason = "shard_map", "The work is regular, so one program serves all devices."
    count = len(devices)
    if backend == "queue" and on_cpu and options.devices is None:
        count = max(count, state.current("cores"))
    count = min(count, length)
    return backend, devices[:count], count, reason


def _fit_in_memory(plan: Plan, job: Job, options: Options, trace: Trace) -> Plan:
    """Shrink the sizes, and then the number of workers, until the plan is within the bound."""
    least_batch = plan.batch_size if options.batch_size else 1
    while True:
        need = workers.working_memory(trace.program, plan, [*trace.captured, *job.broadcast_args])
        bound = memory.limit(options.max_memory, meshes.local(plan.devices)[0], need)
        if need <= bound:
            return dataclasses.replace(plan, working_memory=need)
        if plan.chunk_size > least_batch:
            batch = max(least_batch, sizes.scaled(plan.batch_size, bound / need))
            steps = max(1, sizes.scaled(plan.chunk_size, bound / need) // batch)
            plan = dataclasses.replace(plan, batch_size=batch, chunk_size=steps * batch)
        elif memory.sharing(plan.devices[0], plan.workers) > 1:
            count = max(1, int(plan.workers * bound / need))
            plan = dataclasses.replace(plan, workers=count, devices=plan.devices[:count])
        else:
            raise memory.too_large(need, bound, plan.batch_size, options.max_memory)
        if _SHRUNK not in plan.reasons:
            plan = dataclasses.replace(plan, reasons=(*plan.reasons, _SHRUNK))


def _devices_to_trace_for(
    job: Job, options: Options, program: Program, reduce: str | None
) -> tuple[Device, ...]:
    """All or one: JAX refuses a program that holds meshes over different devices."""
    devices, cost = options.devices or hardware.default_devices(), program.cost
    if traces.nested.value or cost.mesh_devices or not jax.sharding.get_abstract_mesh().empty:
        return devices[:1]
    if options.backend or options.devices:
        return devices
    is_tiny = reduce in (None, "auto") and sizes.is_below(sizes.TINY_WORK, cost, job.length)
    copied = job.has_traced_items * job.length * program.item_bytes * len(devices)
    return (
        devices[:1] if is_tiny or copied > (options.max_memory or _MOST_COPIED_BYTES) else devices
    )
