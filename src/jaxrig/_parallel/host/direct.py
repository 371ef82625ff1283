"""A short job as one call of one batch, where scheduling it would take longer than it does.

On a CPU the batch is padded to one of a few sizes, since compiling costs far more than the padding.
On an accelerator it has the job's own length, as under `jit(vmap(fn))`, so that nothing else is
dispatched and no array leaves the device.
"""

import time

import jax
import numpy as np

from jaxrig import _timeline
from jaxrig._compile import executables, lowering
from jaxrig._compile.executables import Executable
from jaxrig._compile.lowering import CompileTarget
from jaxrig._compile.program import Program
from jaxrig._hardware import devices as hardware
from jaxrig._hardware import views
from jaxrig._hardware.devices import Device
from jaxrig._parallel import debugging, meshes
from jaxrig._parallel.host import buffers, progress
from jaxrig._parallel.inputs import Array, Job, PyTree
from jaxrig._parallel.plan import Task


def working_memory(program: Program, job: Job, name: str, rows: int, device: Device) -> int:
    sent = rows * buffers.host_bytes_per_item(job)
    return _executable_for(program, job, name, rows, device).working_bytes + sent


def evaluate(task: Task) -> PyTree:
    job, options, trace, plan, _ = task
    (device,), rows, everything = plan.devices, plan.batch_size, range(job.length)
    on_accelerator, here = hardware.is_accelerator(device), meshes.on_all(plan.devices)
    executable = _executable_for(trace.program, job, plan.lowering, rows, device)
    args = [meshes.place(x, here) for x in trace.concrete_args(job)]
    if not on_accelerator:
        typed = zip(job.items, job.item_types, strict=True)
        items = [buffers.cut(buffers.on_host(x), t, everything, rows) for x, t in typed]
    else:
        items = [] if job.is_replicate else [meshes.place(x, here) for x in job.whole_items()]

    started = time.perf_counter()
    with debugging.without_jaxs_checks():
        results = executable.call(items, args)
        if not on_accelerator:
            results = [views.numpy_view(y)[: job.length] for y in results]
    is_watched = _timeline.is_recording() or progress.is_asked_for(options.progress)
    if is_watched or (on_accelerator and _must_wait(task)):
        with progress.report(job.length, options.progress) as advance:
            jax.block_until_ready(results)
            advance(job.length)
        _timeline.record(meshes.name(device), "compute", started, time.perf_counter(), everything)
    debugging.check(job, everything, results, rows)
    home = hardware.default_devices()[0]
    return trace.rebuild([meshes.uncommitted(y, home) for y in results])


def _must_wait(task: Task) -> bool:
    """Whether the caller could change an array that is still being read, or miss an error."""
    arrays = (*task.job.items, *task.job.broadcast_args)
    has_callbacks = task.trace.program.cost_with_prologue.is_foreign
    return has_callbacks or any(isinstance(x, np.ndarray) for x in arrays)


def _executable_for(program: Program, job: Job, name: str, rows: int, device: Device) -> Executable:
    """`name` is the lowering's."""
    makes_items = job.is_replicate and hardware.is_accelerator(device)
    return _compile(program, CompileTarget.of(device, name), device, rows, makes_items)


@executables.cached
def _compile(
    program: Program, target: CompileTarget, device: Device, rows: int, makes_items: bool
) -> Executable:
    """With `makes_items` it counts out the numbers of `replicate` itself, so none is sent."""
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
