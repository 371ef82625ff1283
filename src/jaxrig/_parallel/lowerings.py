"""Chooses how one device computes a batch: by "vmap", as "lanes", or as a "triton" kernel."""

import math
from typing import NamedTuple

import jax

from jaxrig import _jax_internals
from jaxrig._compile import backends
from jaxrig._compile.program import Program
from jaxrig._compile.target import CompileTarget, kernels_gpu
from jaxrig._compile.triton import check
from jaxrig._config import state
from jaxrig._errors import ConfigError, warn
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._jaxpr.cost import HIDDEN_LOOPS
from jaxrig._parallel import debugging, memory, meshes, traces
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.options import Options
from jaxrig._parallel.traces import Trace
from jaxrig._triton import gpus

_LEAST_BATCH_SIZE = 16  # whoever asks for less wants vmap's batches
_MESHES = ("shard_map", "pmap")
_CALLS = 10  # that a job is taken to be repeated, when its running is weighed against compiling

_LONGEST_TRITON_COMPILE = 12  # seconds
_SIZE_THAT_ONE_RUN_REPAYS = 10
_THREAD_WORK_PER_LAUNCH = 1000

_REASONS = {
    "lanes": "fn is one native kernel, loops included, which is quick to compile.",
    "triton": "fn is one generated Triton kernel, loops included.",
}


class Choice(NamedTuple):
    lowering: str
    reason: str


_STRAIGHT = Choice("vmap", "fn has no loop or factorisation, so vmap suits it.")


def choose(job: Job, options: Options, trace: Trace, device: Device) -> Choice:
    """By rules, and never by timing."""
    if options.lowering:
        _require(options.lowering, job, options, trace, device)
        return Choice(options.lowering, "lowering was given.")
    is_aimed = gpus.target.get() and _jax_internals.is_transforming()
    name = "triton" if is_aimed or hardware.is_accelerator(device) else "lanes"
    # Where XLA compiles a program in any case, a kernel can only save time in running.
    is_in_xla = _jax_internals.is_transforming() or options.reduce or options.backend in _MESHES
    if (is_in_xla or name == "triton") and not _has_steps(trace.program):
        return _STRAIGHT
    slower = _slower_on_gpu if name == "triton" else _slower_on_cpu
    reason = _against(name, job, options, trace, device) or slower(job, trace.program)
    if not reason and name == "triton" and (reason := _fault(job, options, trace, device)):
        warn(f"The Triton kernel that was generated for fn is not used: {reason}.")
    return rejected(name, reason) if reason else Choice(name, _REASONS[name])


def rejected(name: str, reason: str) -> Choice:
    return Choice("vmap", f"lowering={name!r} is not used: {reason}.")


def _has_steps(program: Program) -> bool:
    cost = program.cost
    return bool(cost.launches or cost.lapack_work or cost.primitives & HIDDEN_LOOPS.keys())


def _require(name: str, job: Job, options: Options, trace: Trace, device: Device) -> None:
    if name == "vmap":
        return
    refusal, mend = f"lowering={name!r} cannot be met", "Pass lowering='auto' to fall back on vmap."
    if name == "triton" and (reason := _without_triton(job, options, device)):
        raise ConfigError(f"{refusal}: {reason}. {mend}")
    if not jax.sharding.get_abstract_mesh().empty or trace.program.cost.mesh_devices:
        raise ValueError(f"{refusal} under a mesh, or with sharded data in args. {mend}")
    keeps_order = options.reduce and state.current("deterministic")  # as in `traced.computation`
    program = trace.program.unhoisted() if keeps_order else trace.program
    if found := backends.obstacle(program, name):
        raise ValueError(f"{refusal}: it cannot express {found}. {mend}")
    if name == "triton" and (reason := _fault(job, options, trace, device)):
        raise ValueError(f"{refusal}: {reason}. {mend}")


def _against(name: str, job: Job, options: Options, trace: Trace, device: Device) -> str | None:
    """What speaks against it, whatever the function computes."""
    program, is_traced = trace.program, _jax_internals.is_transforming()
    if state.current("deterministic"):
        return "deterministic keeps to one order of arithmetic"
    if (
        traces.nested.value
        or program.cost.mesh_devices
        or not jax.sharding.get_abstract_mesh().empty
    ):
        return "the call is part of another parallel computation"
    if options.batch_size and options.batch_size < _LEAST_BATCH_SIZE:
        return "batch_size is too small for it"
    if "jaxrig_kernel" in program.cost.primitives and state.current("kernels") != "auto":
        return "fn calls a kernel that the kernels setting requires"
    if name == "triton":
        if (is_traced or job.layout) and not gpus.target.get():
            return "there are no concrete items to check it on"
        return _without_triton(job, options, device)
    if not state.current("compiler_tuning"):
        return "compiler_tuning is off"
    return None


def _slower_on_cpu(job: Job, program: Program) -> str | None:
    share = math.ceil(job.length / state.current("cores"))
    xlas, too_short = (
        backends.Xla(program).estimate(share),
        "the job is too short to repay compiling it",
    )
    if backends.rough_compiling(program) > xlas.total(_CALLS * share):
        return too_short
    if obstacle := backends.obstacle(program, "lanes"):
        return f"it cannot express {obstacle}"
    ours = backends.of(program, "lanes").estimate(share)
    if ours.total(_CALLS * share) <= xlas.total(_CALLS * share):
        return None
    return "XLA is likely to run it faster" if ours.each_item > xlas.each_item else too_short


def _slower_on_gpu(job: Job, program: Program) -> str | None:
    if obstacle := backends.obstacle(program, "triton"):
        return f"it cannot express {obstacle}"
    kernel = (backend := backends.of(program, "triton")).kernel
    size, work = kernel.flat.size, kernel.flat.likely_work
    if backend.estimate(job.length).compiling > _LONGEST_TRITON_COMPILE:
        return f"its {size:,} operations would take too long to compile"
    # One thread may go along long vectors, if that takes less time than XLA's launches would.
    is_brief = work < _THREAD_WORK_PER_LAUNCH * program.cost.launches
    if kernel.has_long_vectors and not (kernel.source.widest == 1 and is_brief):
        return "XLA is as fast for vectors of this length"
    if job.length * work < size**3 / _SIZE_THAT_ONE_RUN_REPAYS**2:
        return f"the job is too short to repay compiling {size:,} operations"
    return None


def _without_triton(job: Job, options: Options, device: Device) -> str | None:
    if state.current("kernels") == "xla":
        return "the kernels setting is 'xla'"
    if (gpu := kernels_gpu(device)) is None:
        return f"it needs a GPU, or kernels='interpret', and the device is a {device.platform}"
    if gpu == gpus.attached():
        devices = job.layout.devices if job.layout else options.devices
        if reason := gpus.mismatch(devices or hardware.default_devices()):
            return reason
    return gpus.missing(to_compile=gpu.platform != "cpu")


def _fault(job: Job, options: Options, trace: Trace, device: Device) -> str | None:
    """`check.fault`, where the kernel will run on a GPU and there are items to try it on."""
    is_interpreted = state.current("kernels") == "interpret" or not hardware.is_accelerator(device)
    if is_interpreted or _jax_internals.is_transforming() or job.layout or not job.length:
        return None
    target, here = CompileTarget.of(device, "triton"), meshes.on_all((device,))

    def first_items() -> check.Sample:
        typed = zip(job.items, job.item_types, strict=True)
        items = [meshes.place(x[: check.ITEMS].astype(t.dtype), here) for x, t in typed]
        args = [meshes.place(x, here) for x in trace.concrete_args(job)]
        return check.Sample(items, args, memory.limit(options.max_memory, device, math.inf))

    with debugging.without_jaxs_checks():
        return check.fault(trace.program, target, first_items)
