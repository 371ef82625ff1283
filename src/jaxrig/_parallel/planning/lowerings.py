"""Chooses how one device computes a batch: by "vmap", as "lanes", or as a "triton" kernel.

A lowering that the caller names is checked and used. Otherwise the candidate is the device's
generated kernel, and "vmap" is the fallback. Each `_why_...` function returns a reason to reject
that kernel, as a phrase for `explain`, or `None`.
"""

import math
from typing import NamedTuple

import jax

from jaxrig._compile import backends, executables
from jaxrig._compile.kernel.graph import Unsupported
from jaxrig._compile.llvm.backend import Llvm, rough_compile_seconds
from jaxrig._compile.program import Program
from jaxrig._compile.target import CompileTarget, gpu_for_kernels
from jaxrig._compile.triton import check
from jaxrig._compile.triton.backend import Triton
from jaxrig._compile.xla.backend import Xla
from jaxrig._config import state
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._jaxpr.cost import HIDDEN_LOOPS
from jaxrig._parallel import debugging, meshes, traces
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.options import Options
from jaxrig._parallel.planning import memory
from jaxrig._parallel.traces import Trace
from jaxrig._support import jax_internals
from jaxrig._support.errors import ConfigError, warn
from jaxrig._triton import gpus

_MIN_BATCH_SIZE = 16  # whoever asks for less wants vmap's batches
_MESH_BACKENDS = ("shard_map", "pmap")
_ASSUMED_CALLS = 10  # repeats of a job, when its run time is weighed against its compile time

_MAX_TRITON_COMPILE_SECONDS = 12
_SIZE_THAT_ONE_RUN_REPAYS = 10
_THREAD_WORK_PER_LAUNCH = 1000

_REASONS = {
    "lanes": "fn is one native kernel, loops included, which is quick to compile.",
    "triton": "fn is one generated Triton kernel, loops included.",
}


class Choice(NamedTuple):
    """A lowering's name, and the sentence with which `explain` justifies it."""

    lowering: str
    reason: str


def choose(job: Job, options: Options, trace: Trace, device: Device) -> Choice:
    """Choose a job's lowering by rules and cost models, and never by timing."""
    if options.lowering:
        _require(options.lowering, job, options, trace, device)
        return Choice(options.lowering, "lowering was given.")
    is_traced = jax_internals.is_transforming()
    is_for_gpu = (is_traced and gpus.target.get()) or hardware.is_accelerator(device)
    # Where XLA compiles a program in any case, a kernel can only save time in running.
    is_in_xla = is_traced or options.reduce or options.backend in _MESH_BACKENDS
    if (is_in_xla or is_for_gpu) and not _has_loop_or_factorisation(trace.program):
        return Choice("vmap", "fn has no loop or factorisation, so vmap suits it.")
    name, why_slower = (
        ("triton", _why_slower_on_gpu) if is_for_gpu else ("lanes", _why_slower_on_cpu)
    )
    reason = _why_ruled_out(name, job, options, trace, device) or why_slower(job, trace.program)
    if not reason and is_for_gpu and (reason := _why_check_fails(job, options, trace, device)):
        warn(f"The Triton kernel that was generated for fn is not used: {reason}.")
    return rejected(name, reason) if reason else Choice(name, _REASONS[name])


def rejected(name: str, reason: str) -> Choice:
    """Return the choice that falls back on "vmap" from the lowering `name`."""
    return Choice("vmap", f"lowering={name!r} is not used: {reason}.")


def _has_loop_or_factorisation(program: Program) -> bool:
    cost = program.cost
    return bool(cost.launches or cost.lapack_work or cost.primitives & HIDDEN_LOOPS.keys())


def _require(name: str, job: Job, options: Options, trace: Trace, device: Device) -> None:
    """Raise an error if the lowering that the caller named cannot run the job."""
    if name == "vmap":
        return
    refusal, hint = f"lowering={name!r} cannot be met", "Pass lowering='auto' to fall back on vmap."
    if name == "triton" and (reason := _why_no_triton(job, options, device)):
        raise ConfigError(f"{refusal}: {reason}. {hint}")
    if _is_under_mesh(trace.program):
        raise ValueError(f"{refusal} under a mesh, or with sharded data in args. {hint}")
    keeps_order = options.reduce and state.current("deterministic")  # as in `traced.computation`
    program = trace.program.unhoisted() if keeps_order else trace.program
    reason = _why_unsupported(program, name)
    if reason or (name == "triton" and (reason := _why_check_fails(job, options, trace, device))):
        raise ValueError(f"{refusal}: {reason}. {hint}")


def _is_under_mesh(program: Program) -> bool:
    return bool(program.cost.mesh_devices) or not jax.sharding.get_abstract_mesh().empty


def _why_unsupported(program: Program, name: str) -> str | None:
    try:
        backends.of(program, name)
    except Unsupported as error:
        return f"it cannot express {error}"
    return None


def _why_ruled_out(
    name: str, job: Job, options: Options, trace: Trace, device: Device
) -> str | None:
    """Return the setting, option or context that rules out a kernel, however fast it would be."""
    program = trace.program
    if state.current("deterministic"):
        return "deterministic keeps to one order of arithmetic"
    if traces.nested.value or _is_under_mesh(program):
        return "the call is part of another parallel computation"
    if options.batch_size and options.batch_size < _MIN_BATCH_SIZE:
        return "batch_size is too small for it"
    if "jaxrig_kernel" in program.cost.primitives and state.current("kernels") != "auto":
        return "fn calls a kernel that the kernels setting requires"
    if name == "triton":
        if (jax_internals.is_transforming() or job.layout) and not gpus.target.get():
            return "there are no concrete items to check it on"
        return _why_no_triton(job, options, device)
    if not state.current("compiler_tuning"):
        return "compiler_tuning is off"
    return None


def _why_slower_on_cpu(job: Job, program: Program) -> str | None:
    """Compare the estimated compile and run times of a native kernel with XLA's."""
    per_core = math.ceil(job.length / state.current("cores"))
    xla, count = Xla(program).estimate(per_core), _ASSUMED_CALLS * per_core
    too_short = "the job is too short to repay compiling it"
    if _rough_llvm_seconds(program) > xla.total(count):  # even unrolling it would take too long
        return too_short
    if reason := _why_unsupported(program, "lanes"):
        return reason
    llvm = Llvm(program).estimate(per_core)
    if llvm.total(count) <= xla.total(count):
        return None
    return "XLA is likely to run it faster" if llvm.each_item > xla.each_item else too_short


@executables.cached
def _rough_llvm_seconds(program: Program) -> float:
    return rough_compile_seconds(program.body)


def _why_slower_on_gpu(job: Job, program: Program) -> str | None:
    """Check that a Triton kernel compiles soon enough, and is likely to beat XLA."""
    if reason := _why_unsupported(program, "triton"):
        return reason
    backend = Triton(program)
    kernel = backend.kernel
    size, work = kernel.flat.size, kernel.flat.likely_work
    if backend.compile_seconds > _MAX_TRITON_COMPILE_SECONDS:
        return f"its {size:,} operations would take too long to compile"
    # One thread may loop over long vectors, if that takes less time than XLA's launches would.
    is_brief = work < _THREAD_WORK_PER_LAUNCH * program.cost.launches
    if kernel.has_long_vectors and not (kernel.source.widest == 1 and is_brief):
        return "XLA is as fast for vectors of this length"
    if job.length * work < size**3 / _SIZE_THAT_ONE_RUN_REPAYS**2:
        return f"the job is too short to repay compiling {size:,} operations"
    return None


def _why_no_triton(job: Job, options: Options, device: Device) -> str | None:
    """Return the setting, device or missing package that keeps any Triton kernel from running."""
    if state.current("kernels") == "xla":
        return "the kernels setting is 'xla'"
    if (gpu := gpu_for_kernels(device)) is None:
        return f"it needs a GPU, or kernels='interpret', and the device is a {device.platform}"
    if gpu == gpus.attached():
        devices = job.layout.devices if job.layout else options.devices
        if reason := gpus.mismatch(devices or hardware.default_devices()):
            return reason
    return gpus.missing(to_compile=gpu.platform != "cpu")


def _why_check_fails(job: Job, options: Options, trace: Trace, device: Device) -> str | None:
    """Compare the Triton kernel with XLA, if it will run on a GPU and there are concrete items."""
    is_interpreted = state.current("kernels") == "interpret" or not hardware.is_accelerator(device)
    if is_interpreted or jax_internals.is_transforming() or job.layout or not job.length:
        return None
    target, sharding = CompileTarget.of(device, "triton"), meshes.on_all((device,))

    def first_items() -> check.Sample:
        typed = zip(job.items, job.item_types, strict=True)
        items = [meshes.place(x[: check.SAMPLE_SIZE].astype(t.dtype), sharding) for x, t in typed]
        args = [meshes.place(x, sharding) for x in trace.concrete_args(job)]
        return check.Sample(items, args, memory.limit(options.max_memory, device, math.inf))

    with debugging.without_jaxs_checks():
        return check.find_fault(trace.program, target, first_items)
