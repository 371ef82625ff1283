"""`CompileTarget`: the device and the settings for which a program is compiled."""

import contextvars
from typing import NamedTuple, Self

from jaxrig._config import state
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._support import jax_internals
from jaxrig._triton import gpus
from jaxrig._triton.gpus import Gpu

skip_optimisation = contextvars.ContextVar("skip_optimisation", default=False)
"""Whether to skip XLA's optimisation, for a job too brief to repay it."""


class CompileTarget(NamedTuple):
    """Everything that an executable depends on, beside its program and shapes."""

    platform: str
    is_tuned: bool
    """Whether jaxrig's rewrites and compiler options for a CPU apply."""
    is_deterministic: bool
    skips_optimisation: bool
    lowering: str = "vmap"
    gpu: Gpu | None = None
    """The GPU or interpreter that runs the kernel of the "triton" lowering."""

    @classmethod
    def of(cls, device: Device, lowering: str = "vmap") -> Self:
        """Return the target for a device, under the settings in effect."""
        is_tuned = device.platform == "cpu" and state.current("compiler_tuning")
        modes = (is_tuned, state.current("deterministic"), skip_optimisation.get())
        gpu = gpu_for_kernels(device) if lowering == "triton" else None
        return cls(device.platform, *modes, lowering, gpu)


def gpu_for_kernels(device: Device) -> Gpu | None:
    """Return the GPU or interpreter that would run a generated kernel for a device, if any.

    While `gpus.target` names a GPU that is not attached, traced calls are lowered for that GPU, and
    concrete calls are interpreted.
    """
    target = gpus.target.get()
    if state.current("kernels") == "interpret":
        return gpus.interpreter()
    if target and jax_internals.is_transforming():
        return Gpu(target.platform, str(target.architecture), gpus.runner_for(target))
    if hardware.is_accelerator(device) and (attached := gpus.attached()):
        return attached
    return gpus.interpreter() if target else None
