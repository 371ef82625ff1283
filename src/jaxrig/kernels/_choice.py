"""Triton or XLA: what the setting asks for, what is here, and what the trials showed."""

import dataclasses
import logging

import jax

from jaxrig import _timeline
from jaxrig._config import state
from jaxrig._config.logs import logger
from jaxrig._errors import ConfigError
from jaxrig._triton import gpus
from jaxrig._triton.launches import GpuType, Runner
from jaxrig.kernels import _trials, _tuning
from jaxrig.kernels._instance import Implementation, Instance
from jaxrig.kernels._trials import Verdict

REQUIREMENTS = ("triton", "interpret")


@dataclasses.dataclass(frozen=True)
class Request:
    """The settings under which a kernel was traced."""

    mode: str
    target: GpuType | None
    may_tune: bool
    is_timed: bool


def request_for(name: str, mode: str) -> Request | None:
    """`None` if it is plain already that XLA will do the work."""
    if reason := obstacle(mode):
        _fall_back(name, mode, reason)
        return None
    return Request(mode, gpus.target.get(), _no_tuning() is None, _timeline.wants_tiles())


def obstacle(mode: str) -> str | None:
    """What keeps Triton from every instance."""
    if mode == "xla":
        return "the setting asks for it"
    if mode == "interpret" or gpus.target.get():
        return gpus.missing(to_compile=mode != "interpret")
    if gpus.attached() is None:
        return f"JAX runs on {jax.default_backend()} here, and Triton needs a GPU"
    # As it is lowered, a kernel cannot tell which of the GPUs will run it.
    if mode == "auto" and (reason := _no_tuning() or gpus.mismatch(jax.local_devices())):
        return reason
    return gpus.missing(to_compile=True)


def _no_tuning() -> str | None:
    if state.current("deterministic"):
        return "deterministic forbids a timed choice"
    if jax.process_count() > 1:
        return "several processes must compile the same program, which a timed choice may not give"
    return None


def choose(
    instance: Instance, request: Request, platform: str | None, is_split: bool
) -> Implementation | None:
    """The implementation in Triton, or `None` for the reference."""
    verdict, runner = _decide(instance, request, platform, is_split)
    name, reason = instance.kernel.name, f"for {instance.bucket()}, {verdict.reason}"
    if verdict.candidate is None:
        _fall_back(
            name, request.mode, reason, logging.WARNING if verdict.is_fault else logging.INFO
        )
        return None
    logger.info("%s uses Triton: %s.", name, reason)
    return instance.in_triton(verdict.candidate, runner, request.is_timed)


def _decide(
    instance: Instance, request: Request, platform: str | None, is_split: bool
) -> tuple[Verdict, Runner | None]:
    if request.mode == "interpret":
        return _unchecked(instance, "it is interpreted"), gpus.interpreter().runner
    if is_split and request.mode == "auto":
        return Verdict(None, "the program spans devices outside shard_map"), None
    if platform == "cuda" and request.target and request.target.platform == platform:
        return _unchecked(instance, "a target is set"), gpus.runner_for(request.target)
    if (gpu := gpus.attached()) and gpu.platform == platform:
        return _trials.reach(instance, gpu, request.mode == "triton", request.may_tune), gpu.runner
    return Verdict(None, f"Triton has no GPU here of the platform {platform or 'in use'}"), None


def _unchecked(instance: Instance, reason: str) -> Verdict:
    try:
        instance.launches()
    except NotImplementedError as error:
        return Verdict(None, str(error))
    return Verdict(_tuning.default(instance.kernel.space), reason)


def _fall_back(name: str, mode: str, reason: str, level: int = logging.INFO) -> None:
    if mode in REQUIREMENTS:
        raise refusal(name, mode, reason)
    logger.log(level, "%s uses XLA: %s.", name, reason)


def refusal(name: str, mode: str, reason: str) -> ConfigError:
    return ConfigError(
        f"kernels={mode!r} cannot be met for {name}: {reason}. To let it use XLA, set "
        f"kernels='auto', or JAXRIG_KERNEL_{name.upper()}=auto for this kernel alone."
    )
