"""Finds the GPU that Triton would run on, and whether Triton can be used here."""

import contextvars
import dataclasses
import functools
import importlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend

from jaxrig._hardware import devices, vendors
from jaxrig._hardware.devices import Device
from jaxrig._triton.launches import GpuType, Runner

_LONGEST_MESSAGE = 400


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A place where kernels run: a model of GPU, or the interpreter."""

    platform: str
    model: str
    runner: Runner = dataclasses.field(compare=False, repr=False)  # the repr is in cache keys


target: contextvars.ContextVar[GpuType | None] = contextvars.ContextVar("target", default=None)
"""The GPU that `kernels.target` has named, to lower for in place of the attached one."""


@functools.cache
def attached() -> Gpu | None:
    """Return the first local device as a `Gpu`, or `None` if it is not a GPU."""
    device = jax.local_devices()[0]
    if (platform := devices.platform_name(device)) not in vendors.GPU_PLATFORMS:
        return None
    capability = int(device.compute_capability.replace(".", "")) if platform == "cuda" else None
    return Gpu(platform, device.device_kind, runner_for(GpuType(platform, capability)))


jax.extend.backend.register_backend_cache(attached, "jaxrig's attached GPU")


def mismatch(chosen: Sequence[Device]) -> str | None:
    """Return why a kernel compiled for the first GPU could not run on all of `chosen`, if so."""
    first = jax.local_devices()[0]
    if other := next((d for d in chosen if _architecture(d) != _architecture(first)), None):
        return (
            f"it would be compiled for the first GPU, {first.device_kind}, and could not run on "
            f"{other.device_kind}. Leave GPUs of one kind in CUDA_VISIBLE_DEVICES or "
            "ROCR_VISIBLE_DEVICES"
        )
    return None


def _architecture(device: Device) -> str | None:
    return getattr(device, "compute_capability", None)


def interpreter() -> Gpu:
    """Return the `Gpu` that stands for Triton's interpreter."""

    def run(*args: Any) -> Any:
        from jaxrig._triton import interpreter

        return interpreter.run(*args)

    return Gpu("cpu", "Triton's interpreter", run)


def runner_for(gpu: GpuType) -> Runner:
    """Return the runner that compiles for this GPU. It imports Triton when it is first called."""

    def run(*args: Any) -> Any:
        from jaxrig._triton import compiler

        return compiler.run(gpu, *args)

    return run


@functools.cache
def missing(*, to_compile: bool) -> str | None:
    """Return why Triton cannot compile (or cannot interpret) here, or `None` if it can."""
    name = "compiler" if to_compile else "interpreter"
    try:
        module = importlib.import_module(f"jaxrig._triton.{name}")
    except Exception as error:  # jax-triton leans on JAX's private modules, and can raise anything
        return (
            f"Triton cannot be imported ({type(error).__name__}: {error}). "
            "Add the triton extra, on Linux with Python 3.12: pip install triton jax-triton"
        )
    if to_compile and not module.can_compile():
        return "Triton was imported under TRITON_INTERPRET, and cannot compile. Unset that variable"
    return None


def describe_error(error: BaseException) -> str:
    """Describe an error in one line, without the source code that Triton's errors quote."""
    message = str(error)
    cause: BaseException | None = error
    while cause is not None:  # only one error in the chain has the message
        message = getattr(cause, "error_message", None) or message
        cause = cause.__cause__
    return f"{type(error).__name__}: {' '.join(message.split())[:_LONGEST_MESSAGE].rstrip('.')}"
