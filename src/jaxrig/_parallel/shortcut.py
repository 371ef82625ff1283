"""A tiny job as one call of one batch, since planning and scheduling would take longer than it."""

from typing import Any

import jax
import numpy as np

from jaxrig import _jax_internals, _timeline
from jaxrig._config import state
from jaxrig._hardware.devices import Device
from jaxrig._parallel import buffers, compiling, debugging, meshes, options, rules
from jaxrig._parallel.inputs import Array, Job, PyTree
from jaxrig._parallel.options import Options
from jaxrig._parallel.program import Program
from jaxrig._parallel.tracing import Trace

_NO_OPTIONS = Options(None, None, None, None, None, None)


def batch_size(trace: Trace, job: Job, chosen: Options) -> int | None:
    """The size of the one batch, or `None` if the job must go the long way."""
    is_observed = _timeline.is_recording() or state.current("progress") is True
    if chosen != _NO_OPTIONS or is_observed or not job.length:
        return None
    rows = next((rows for rows in rules.FEW_SIZES if rows >= job.length), None)
    cost = trace.program.cost_with_prologue
    can_batch = not (cost.mesh_devices or cost.must_go_singly)
    is_tiny = rows and can_batch and rules.is_below(rules.TINY_WORK, cost, rows)
    return rows if is_tiny else None


def evaluate(trace: Trace, job: Job, rows: int) -> PyTree:
    program, device = trace.program, options.default_devices()[0]
    executable, here = _executable(program, rows, device, compiling.options_for(program, device))
    items = buffers.take(job.host_items(), job.item_types, range(job.length), rows)
    shared = [meshes.place(x, here) for x in trace.concrete_shared(job)]
    with debugging.without_jaxs_checks():
        results = [np.asarray(y)[: job.length] for y in executable.call(items, shared)]
    debugging.check(job, range(job.length), results, rows)
    return trace.rebuild([_jax_internals.uncommitted(y, device) for y in results])


@compiling.cached
def _executable(
    program: Program, rows: int, device: Device, compiler_options: compiling.CompilerOptions
) -> tuple[compiling.Executable, Any]:
    def on_batch(items: list[Array], shared: list[Array]) -> list[Array]:
        return program.on_batch(items, program.prepare(shared))

    here = meshes.on_all((device,))
    items = [compiling.struct(x, here, (rows,)) for x in program.item_types]
    shared = [compiling.struct(x, here) for x in program.shared_types]
    jitted = jax.jit(on_batch, out_shardings=here)
    return compiling.build(jitted, (items, shared), compiler_options), here
