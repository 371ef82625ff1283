"""Chooses how one device computes a batch: by "vmap", as "lanes", or as a "triton" kernel."""

import math
from typing import NamedTuple

import jax

from jaxrig import _jax_internals
from jaxrig._compile import fusing, lowering
from jaxrig._compile.lowering import CompileTarget
from jaxrig._compile.triton import check
from jaxrig._config import state
from jaxrig._errors import ConfigError, warn
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._parallel import debugging, memory, meshes, sizes, traces
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.options import Options
from jaxrig._parallel.traces import Trace
from jaxrig._triton import gpus

_LEAST_ITEMS_PER_CORE = 16  # with fewer, the cores do better to take the items singly

_SIZE_THAT_ONE_RUN_REPAYS = 10

_REASONS = {
    "lanes": "fn's small axes are unrolled, so that each step is a vector over the items.",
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
    if not fusing.has_steps(trace.program):
        return _STRAIGHT
    is_aimed = gpus.target.get() and _jax_internals.is_transforming()
    name = "triton" if is_aimed or hardware.is_accelerator(device) else "lanes"
    reason = _against(name, job, options, trace, device) or fusing.objection(trace.program, name)
    reason = reason or _too_short(name, job, trace)
    if not reason and name == "triton" and (reason := _fault(job, options, trace, device)):
        warn(f"The Triton kernel that was generated for fn is not used: {reason}.")
    return rejected(name, reason) if reason else Choice(name, _REASONS[name])


def rejected(name: str, reason: str) -> Choice:
    return Choice("vmap", f"lowering={name!r} is not used: {reason}.")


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
    if isinstance(found := fusing.attempt(program, name), str):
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
    if options.batch_size and options.batch_size < _LEAST_ITEMS_PER_CORE:
        return "batch_size is too small for it"
    if "jaxrig_kernel" in program.cost.primitives and state.current("kernels") != "auto":
        return "fn calls a kernel that the kernels setting requires"
    if name == "triton":
        if (is_traced or job.layout) and not gpus.target.get():
            return "there are no concrete items to check it on"
        return _without_triton(job, options, device)
    if not state.current("compiler_tuning"):
        return "compiler_tuning is off"
    if is_traced:
        return "under a transformation, XLA cannot be given the options that it needs"
    if options.backend in ("shard_map", "pmap") and not options.reduce:
        return "with the options that it needs, only the queue backend can be interrupted"
    if job.length < _LEAST_ITEMS_PER_CORE * max(2, state.current("cores")):
        return "there are too few items to fill the lanes"
    if lowering.hurried.get() or sizes.is_below(sizes.TINY_WORK, program.cost, job.length):
        return "the job is too small to repay it"
    return None


def _too_short(name: str, job: Job, trace: Trace) -> str | None:
    """The more operations there are to compile, the more often each must run."""
    flat = fusing.fused(trace.program, name).flat
    if job.length * flat.likely_work < flat.size**3 / _SIZE_THAT_ONE_RUN_REPAYS**2:
        return f"the job is too short to repay compiling {flat.size:,} operations"
    return None


def _without_triton(job: Job, options: Options, device: Device) -> str | None:
    if state.current("kernels") == "xla":
        return "the kernels setting is 'xla'"
    if (gpu := lowering.kernels_gpu(device)) is None:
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
