"""Decides, at a problem's first use on a GPU, which candidate runs it, if any."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxrig import _jax_internals, _store
from jaxrig._config import cache_folder, state, values
from jaxrig._config.logs import logger
from jaxrig.kernels import _tuning
from jaxrig.kernels._gpus import Gpu
from jaxrig.kernels._problem import Implementation, Problem
from jaxrig.kernels._trials import Trial
from jaxrig.kernels._tuning import Candidate

# Triton must win by more than the noise, and XLA loses the chance to fuse with what is around it.
_LEAST_SPEED_UP = 1.1
_LONGEST_FAULT = 400


class Verdict(NamedTuple):
    candidate: Candidate | None
    reason: str
    is_fault: bool = False


class Result(NamedTuple):
    """Of tuning, as it is stored."""

    winner: Candidate | None
    triton_seconds: float | None = None
    xla_seconds: float | None = None
    fault: str | None = None

    def verdict(self, is_required: bool = False) -> Verdict:
        if self.winner is None or not (self.triton_seconds and self.xla_seconds):
            return Verdict(None, f"no candidate works: {self.fault}", is_fault=True)
        speed_up = self.xla_seconds / self.triton_seconds
        settings = ", ".join(f"{field}={value}" for field, value in self.winner.items())
        reason = f"Triton is {speed_up:.2f} times as fast as XLA{settings and f', with {settings}'}"
        return Verdict(self.winner if is_required or speed_up >= _LEAST_SPEED_UP else None, reason)


def reach(problem: Problem, gpu: Gpu, is_required: bool, may_tune: bool) -> Verdict:
    x64, store = _jax_internals.option("jax_enable_x64"), open_store()

    def apart() -> Verdict:
        with (
            jax.enable_x64(x64),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            return _reach(problem, gpu, is_required, may_tune, store)

    # A new thread is outside the caller's transformations and mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(apart).result()
        except jax.errors.JaxRuntimeError as error:
            if not _is_out_of_memory(error):
                raise
    reason = "the GPU has no room for a trial beside the data"
    if is_required:
        logger.warning("%s runs in Triton unchecked: %s.", problem, reason)
    return Verdict(_tuning.default(problem.kernel.space) if is_required else None, reason)


def open_store() -> _store.Store:
    root = cache_folder.root_for(state.current("cache_dir"))
    if root != "off" and not values.is_url(root):
        try:
            return _store.Store(cache_folder.prepare(root) / _store.FOLDER)
        except OSError as error:
            logger.warning("Tuning results cannot be kept in %s: %s.", root, error)
    return _store.Store(None)


@functools.lru_cache(1024)
def _reach(
    problem: Problem, gpu: Gpu, is_required: bool, may_tune: bool, store: _store.Store
) -> Verdict:
    from jaxrig.kernels._triton import compiled

    try:
        launches = problem.launches()
    except NotImplementedError as error:
        return Verdict(None, str(error))
    except Exception as error:  # as in `_attempt`
        return Result(None, fault=_describe(error)).verdict()
    trial = functools.cache(lambda: Trial(problem, gpu.runner))
    if not may_tune:
        default = _tuning.default(problem.kernel.space)
        if isinstance(fault := _attempt(trial, default), str):
            return Result(None, fault=fault).verdict()
        return Verdict(default, "its first candidate agrees with the reference")

    candidates = _tuning.candidates(problem.kernel.name, problem.kernel.space)
    key = {"kernel": problem.kernel.name, "problem": problem.bucket(), "gpu": gpu.model}
    with store.record(key | compiled.identity(launches) | {"candidates": candidates}) as record:
        if (stored := as_result(record.read())) and stored.winner in candidates:
            # It may have been tuned on a near shape, which was compiled separately.
            verdict = stored.verdict(is_required)
            if verdict.candidate is None or callable(_attempt(trial, verdict.candidate)):
                return verdict
        logger.info("Tuning %s for %s: %d candidates.", problem, key["problem"], len(candidates))
        result = _tune(trial, candidates)
        record.write(result._asdict())
    return result.verdict(is_required)


def as_result(value: Any) -> Result | None:
    is_whole = isinstance(value, dict) and value.keys() == set(Result._fields)
    return Result(**value) if is_whole else None


def _tune(trial: Callable[[], Trial], candidates: list[Candidate]) -> Result:
    attempts = [_attempt(trial, candidate) for candidate in candidates]
    working = {i: attempt for i, attempt in enumerate(attempts) if callable(attempt)}
    if not working:
        return Result(None, fault=str(attempts[0]))
    seconds = trial().seconds
    best = min(working, key=lambda i: seconds(working[i]))
    # Timed anew, since the least of many timings is a lucky one.
    return Result(candidates[best], seconds(working[best]), seconds(trial().reference))


def _attempt(trial: Callable[[], Trial], candidate: Candidate) -> Implementation | str:
    """The implementation if it compiles, runs and agrees, and otherwise what went wrong."""
    try:
        return trial().checked(candidate)
    except Exception as error:  # Triton, its assembler and the driver each have their own
        if _is_out_of_memory(error):  # no fault of the candidate's, and not to be stored
            raise
        logger.info("The candidate %s fails: %s", candidate, _describe(error))
        return _describe(error)


def _is_out_of_memory(error: Exception) -> bool:
    """And not out of shared memory, which XLA reports with the same status."""
    return "RESOURCE_EXHAUSTED" in str(error) and "shared memory" not in str(error).lower()


def _describe(error: BaseException) -> str:
    """In one line. Triton's errors quote source, and only one among their causes has a message."""
    message = str(error)
    cause: BaseException | None = error
    while cause is not None:
        message = getattr(cause, "error_message", None) or message
        cause = cause.__cause__
    return f"{type(error).__name__}: {' '.join(message.split())[:_LONGEST_FAULT].rstrip('.')}"
