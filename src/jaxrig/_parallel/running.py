"""Runs a job with concrete values, chunk by chunk, and gathers its results on the host."""

import contextlib
import logging
from typing import Any

import jax
import numpy as np

from jaxrig import _jax_internals
from jaxrig._hardware import blas
from jaxrig._parallel import backends, compiling, progress
from jaxrig._parallel.cost import size_in_bytes
from jaxrig._parallel.inputs import Array, Job
from jaxrig._parallel.planning import Plan
from jaxrig._parallel.tracing import Trace

# XLA adopts a host buffer that is aligned like this, and copies any other.
_ALIGNMENT = 64

logger = logging.getLogger(__name__)


def run(trace: Trace, job: Job, plan: Plan, bar: bool | str | None) -> list[np.ndarray]:
    program = trace.program
    results = [_allocate(job.length, y) for y in program.result_types]
    if job.length == 0:
        return results
    logger.debug("%d items: %s", job.length, plan)
    shares_cores = plan.workers > 1 and plan.devices[0].platform == "cpu"
    with contextlib.ExitStack() as stack:
        if _jax_internals.option("jax_debug_nans") or _jax_internals.option("jax_debug_infs"):
            # JAX's checks could name no item; `debugging.check` reads the results instead.
            stack.enter_context(jax.debug_nans(False))
            stack.enter_context(jax.debug_infs(False))
        items = [np.asarray(x) for x in job.items]
        work = backends.Work(program, items, _prepare(trace, job, plan), results)
        run_all = backends.BACKENDS[plan.backend](work, plan)
        if shares_cores:  # only now: compiling is what loads SciPy's BLAS
            stack.enter_context(blas.single_threaded())
        run_all(stack.enter_context(progress.report(job.length, bar)))
        if program.body.effects:
            jax.effects_barrier()
    return results


def _prepare(trace: Trace, job: Job, plan: Plan) -> list[Array]:
    """The values that all items have in common."""
    prologue, device = trace.program.prologue, plan.devices[0]
    shared = {
        var: x if isinstance(x, jax.Array) else np.asarray(x, var.aval.dtype)  # type: ignore[attr-defined]
        for var, x in zip(prologue.invars, [*trace.captured, *job.shared], strict=True)
    }
    if not prologue.eqns:
        return [shared[var] for var in prologue.outvars]  # type: ignore[index]
    executable = compiling.prologue(
        trace.program, device, compiling.options_for(trace.program, device)
    )
    here = jax.sharding.make_single_device_sharding(device)
    return executable(backends.place(list(shared.values()), here))


def _allocate(length: int, aval: Any) -> np.ndarray:
    size = length * size_in_bytes(aval)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return np.ndarray((length, *aval.shape), aval.dtype, memory, offset)
