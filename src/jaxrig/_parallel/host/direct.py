"""Runs a short job as one call of one batch, since scheduling would cost more than the job.

For XLA on a CPU the batch is padded to one of a few sizes, since compiling costs far more than the
padding. On an accelerator it has the job's own length, as under `jit(vmap(fn))`, so that nothing
else is dispatched and no array leaves the device.
"""

import functools
import time
from collections.abc import Callable

import jax
import numpy as np

from jaxrig._compile import executables, lowering
from jaxrig._compile.executables import Executable
from jaxrig._compile.program import Program
from jaxrig._compile.target import CompileTarget
from jaxrig._hardware import devices as hardware
from jaxrig._hardware import views
from jaxrig._hardware.devices import Device
from jaxrig._parallel import debugging, meshes
from jaxrig._parallel.host import buffers, native, progress
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.planning.plan import Plan, Task
from jaxrig._support import timeline
from jaxrig._support.type_aliases import Array, PyTree

_MAX_REPLAY_BATCH = 8192  # the widest batch in which an item is replayed to find a NaN


def working_memory(program: Program, job: Job, plan: Plan) -> int:
    if native.is_used(plan):
        return native.working_memory(program, plan)
    sent = plan.batch_size * buffers.host_bytes_per_item(job)
    return _executable_for(program, job, plan).working_bytes + sent


def evaluate(task: Task) -> PyTree:
    job, options, trace, plan, _ = task
    (device,), everything = plan.devices, range(job.length)
    on_accelerator = hardware.is_accelerator(device)
    compute = _prepare_native(task) if native.is_used(plan) else _prepare_xla(task)
    started = time.perf_counter()
    with debugging.without_jaxs_checks():
        results = compute()
    is_watched = timeline.is_recording() or progress.is_forced(options.progress)
    if is_watched or (on_accelerator and _must_wait(task)):
        with progress.report(job.length, options.progress) as advance:
            jax.block_until_ready(results)
            advance(job.length)
        timeline.record(meshes.name(device), "compute", started, time.perf_counter(), everything)
    debugging.check_results(job, everything, results, min(plan.batch_size, _MAX_REPLAY_BATCH))
    home = hardware.default_devices()[0]
    return trace.rebuild([meshes.uncommitted(y, home) for y in results])


def _prepare_native(task: Task) -> Callable[[], list[Array]]:
    job, _, trace, plan, _ = task
    items = list(map(buffers.on_host, job.items))
    return functools.partial(native.evaluate, trace.program, plan, items, trace.concrete_args(job))


def _prepare_xla(task: Task) -> Callable[[], list[Array]]:
    job, _, trace, plan, _ = task
    executable, here = _executable_for(trace.program, job, plan), meshes.on_all(plan.devices)
    args = [meshes.place(x, here) for x in trace.concrete_args(job)]
    if hardware.is_accelerator(plan.devices[0]):
        items = [] if job.is_replicate else [meshes.place(x, here) for x in job.whole_items()]
        return functools.partial(executable.call, items, args)
    items = buffers.cut_on_host(job, range(job.length), plan.batch_size)
    return lambda: [views.numpy_view(y)[: job.length] for y in executable.call(items, args)]


def _must_wait(task: Task) -> bool:
    """Return whether returning early could hide a callback's error, or expose an input to edits."""
    arrays = (*task.job.items, *task.job.broadcast_args)
    has_callbacks = task.trace.program.cost_with_prologue.is_foreign
    return has_callbacks or any(isinstance(x, np.ndarray) for x in arrays)


def _executable_for(program: Program, job: Job, plan: Plan) -> Executable:
    (device,) = plan.devices
    target = CompileTarget.of(device, plan.lowering)
    makes_items = job.is_replicate and hardware.is_accelerator(device)
    return _compile(program, target, device, plan.batch_size, makes_items)


@executables.cached
def _compile(
    program: Program, target: CompileTarget, device: Device, rows: int, makes_items: bool
) -> Executable:
    """Compile the whole job. With `makes_items`, it generates the indices of `replicate` itself."""
    on_batch = lowering.lower(program, target)

    def whole_job(items: list[Array], args: list[Array]) -> list[Array]:
        return on_batch(items or [jax.lax.iota(np.uint32, rows)], program.body_consts(args))

    here = meshes.on_all((device,))
    items = (
        [] if makes_items else [executables.struct(x, here, (rows,)) for x in program.item_types]
    )
    args = [executables.struct(x, here) for x in program.broadcast_types]
    jitted = jax.jit(whole_job, out_shardings=here)
    return executables.build(jitted, (items, args), lowering.compiler_options(program, target))
