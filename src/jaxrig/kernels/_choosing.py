"""Triton or XLA: what the setting asks for, what is here, and what the trials showed."""

import dataclasses
import logging

import jax

from jaxrig import _timeline
from jaxrig._config import state
from jaxrig._config.logs import logger
from jaxrig._errors import ConfigError
from jaxrig.kernels import _gpus, _targets, _tuning, _verdicts
from jaxrig.kernels._launching import Runner
from jaxrig.kernels._problem import Implementation, Problem
from jaxrig.kernels._targets import Target
from jaxrig.kernels._verdicts import Verdict

REQUIREMENTS = ("triton", "interpret")


@dataclasses.dataclass(frozen=True, repr=False)
class Route:
    """The settings under which a kernel was traced."""

    mode: str
    target: Target | None
    may_tune: bool
    is_timed: bool

    def __repr__(self) -> str:
        # A checkpoint digests this, and the route does not change what is computed.
        return "Route"


def route(name: str, mode: str) -> Route | None:
    """`None` if it is plain already that XLA will do the work."""
    if reason := obstacle(mode):
        _fall_back(name, mode, reason)
        return None
    return Route(mode, _targets.current.get(), _no_tuning() is None, _timeline.wants_tiles())


def obstacle(mode: str) -> str | None:
    """What keeps Triton from every problem."""
    if mode == "xla":
        return "the setting asks for it"
    if mode == "interpret" or _targets.current.get():
        return _gpus.missing(to_compile=mode != "interpret")
    if _gpus.attached() is None:
        return f"JAX runs on {jax.default_backend()} here, and Triton needs a GPU"
    return (_no_tuning() if mode == "auto" else None) or _gpus.missing(to_compile=True)


def _no_tuning() -> str | None:
    if state.current("deterministic"):
        return "deterministic forbids a timed choice"
    if jax.process_count() > 1:
        return "several processes must compile the same program, which a timed choice may not give"
    return None


def choose(
    problem: Problem, route: Route, platform: str | None, is_split: bool
) -> Implementation | None:
    """The implementation in Triton, or `None` for the reference."""
    verdict, runner = _decide(problem, route, platform, is_split)
    name, reason = problem.kernel.name, f"for {problem.bucket()}, {verdict.reason}"
    if verdict.candidate is None:
        _fall_back(name, route.mode, reason, logging.WARNING if verdict.is_fault else logging.INFO)
        return None
    logger.info("%s uses Triton: %s.", name, reason)
    return problem.in_triton(verdict.candidate, runner, route.is_timed)


def _decide(
    problem: Problem, route: Route, platform: str | None, is_split: bool
) -> tuple[Verdict, Runner | None]:
    if route.mode == "interpret":
        from jaxrig.kernels._triton import interpreted

        return _unchecked(problem, "it is interpreted"), interpreted.run
    if is_split and route.mode == "auto":
        return Verdict(None, "the program spans devices outside shard_map"), None
    if platform == "cuda" and route.target and route.target.platform == platform:
        return _unchecked(problem, "a target is set"), _gpus.runner_for(route.target)
    if (gpu := _gpus.attached()) and gpu.platform == platform:
        return _verdicts.reach(problem, gpu, route.mode == "triton", route.may_tune), gpu.runner
    return Verdict(None, f"Triton has no GPU here of the platform {platform or 'in use'}"), None


def _unchecked(problem: Problem, reason: str) -> Verdict:
    try:
        problem.launches()
    except NotImplementedError as error:
        return Verdict(None, str(error))
    return Verdict(_tuning.default(problem.kernel.space), reason)


def _fall_back(name: str, mode: str, reason: str, level: int = logging.INFO) -> None:
    if mode in REQUIREMENTS:
        raise refusal(name, mode, reason)
    logger.log(level, "%s uses XLA: %s.", name, reason)


def refusal(name: str, mode: str, reason: str) -> ConfigError:
    return ConfigError(
        f"kernels={mode!r} cannot be met for {name}: {reason}. To let it use XLA, set "
        f"kernels='auto', or JAXRIG_KERNEL_{name.upper()}=auto for this kernel alone."
    )
