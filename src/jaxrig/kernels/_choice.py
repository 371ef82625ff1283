"""Chooses between Triton and XLA, from the setting, the hardware and the trials."""

import dataclasses
import logging

import jax

from jaxrig._config import state
from jaxrig._config.logs import logger
from jaxrig._support import timeline
from jaxrig._support.errors import ConfigError
from jaxrig._triton import gpus
from jaxrig._triton.launches import GpuType, Runner
from jaxrig.kernels import _trials, _tuning
from jaxrig.kernels._instance import Implementation, Instance
from jaxrig.kernels._trials import Decision

REQUIRING_MODES = ("triton", "interpret")


@dataclasses.dataclass(frozen=True)
class Request:
    """The settings under which a kernel was traced."""

    mode: str
    target: GpuType | None
    may_tune: bool
    is_timed: bool


def request_for(name: str, mode: str) -> Request | None:
    """Return the current settings for a kernel, or `None` if Triton is already ruled out."""
    if reason := obstacle(mode):
        _fall_back(name, mode, reason)
        return None
    return Request(mode, gpus.target.get(), _why_no_tuning() is None, timeline.wants_tiles())


def obstacle(mode: str) -> str | None:
    """Return why no kernel can use Triton under this mode, or `None` if one may."""
    if mode == "xla":
        return "the setting asks for it"
    if mode == "interpret" or gpus.target.get():
        return gpus.missing(to_compile=mode != "interpret")
    if gpus.attached() is None:
        return f"JAX runs on {jax.default_backend()} here, and Triton needs a GPU"
    # As it is lowered, a kernel cannot tell which of the GPUs will run it.
    if mode == "auto" and (reason := _why_no_tuning() or gpus.mismatch(jax.local_devices())):
        return reason
    return gpus.missing(to_compile=True)


def _why_no_tuning() -> str | None:
    if state.current("deterministic"):
        return "deterministic forbids a timed choice"
    if jax.process_count() > 1:
        return "several processes must compile the same program, which a timed choice may not give"
    return None


def choose(
    instance: Instance, request: Request, platform: str | None, is_partitioned: bool
) -> Implementation | None:
    """Return the implementation in Triton, or `None` to use the reference."""
    decision, runner = _decide(instance, request, platform, is_partitioned)
    name, reason = instance.kernel.name, f"for {instance.bucket()}, {decision.reason}"
    if decision.candidate is None:
        level = logging.WARNING if decision.is_failure else logging.INFO
        _fall_back(name, request.mode, reason, level)
        return None
    logger.info("%s uses Triton: %s.", name, reason)
    return instance.in_triton(decision.candidate, runner, request.is_timed)


def _decide(
    instance: Instance, request: Request, platform: str | None, is_partitioned: bool
) -> tuple[Decision, Runner | None]:
    if request.mode == "interpret":
        return _unchecked(instance, "it is interpreted"), gpus.interpreter().runner
    if is_partitioned and request.mode == "auto":
        return Decision(None, "the program spans devices outside shard_map"), None
    if platform == "cuda" and request.target and request.target.platform == platform:
        return _unchecked(instance, "a target is set"), gpus.runner_for(request.target)
    if (gpu := gpus.attached()) and gpu.platform == platform:
        return _trials.decide(instance, gpu, request.mode == "triton", request.may_tune), gpu.runner
    return Decision(None, f"Triton has no GPU here of the platform {platform or 'in use'}"), None


def _unchecked(instance: Instance, reason: str) -> Decision:
    """Choose the default candidate without a trial, unless its launch refuses the shapes."""
    try:
        instance.launches()
    except NotImplementedError as error:
        return Decision(None, str(error))
    return Decision(_tuning.default(instance.kernel.space), reason)


def _fall_back(name: str, mode: str, reason: str, level: int = logging.INFO) -> None:
    """Log that a kernel uses XLA, or raise if the mode requires Triton."""
    if mode in REQUIRING_MODES:
        raise unmet_requirement(name, mode, reason)
    logger.log(level, "%s uses XLA: %s.", name, reason)


def unmet_requirement(name: str, mode: str, reason: str) -> ConfigError:
    return ConfigError(
        f"kernels={mode!r} cannot be met for {name}: {reason}. To let it use XLA, set "
        f"kernels='auto', or JAXRIG_KERNEL_{name.upper()}=auto for this kernel alone."
    )
