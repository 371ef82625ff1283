"""Autotuning: the trial at a kernel's first use on a GPU, which decides what runs it.

Each candidate runs on synthetic data, is checked against the reference, and is timed beside it.
"""

import concurrent.futures
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._config.caching import records
from jaxrig._config.logs import logger
from jaxrig._support import jax_internals
from jaxrig._triton import first_use
from jaxrig._triton.gpus import Gpu, describe_error
from jaxrig._triton.launches import Runner
from jaxrig.kernels import _tuning
from jaxrig.kernels._instance import Implementation, Instance, with_free_arguments
from jaxrig.kernels._tuning import Candidate

_ROUND_SECONDS = 0.005
_ROUNDS = 5

# Triton must win by more than the noise, and XLA loses the chance to fuse with what is around it.
_MIN_SPEED_UP = 1.1


class DisagreementError(Exception):
    """Triton's results differ from the reference's."""


class Trial:
    """Synthetic inputs and the reference's results for them, on which candidates are tried."""

    def __init__(self, instance: Instance, runner: Runner) -> None:
        self._instance, self._runner = instance, runner
        self.arrays = jax.jit(functools.partial(_example, instance))(jax.random.key(0))
        self.reference = jax.jit(instance.reference)
        with jax.default_matmul_precision("highest"):
            self._expected = jax.block_until_ready(self.reference(*self.arrays))

    def checked(self, candidate: Candidate) -> Implementation:
        """Return the candidate's jitted implementation, after checking it against the reference."""
        function = jax.jit(self._instance.in_triton(candidate, self._runner))
        results = function(*self.arrays)
        for i, pair in enumerate(zip(results, self._expected, strict=True)):
            _compare(f"result {i}", *pair)
        if self._instance.has_slopes and results[0].ndim > self._instance.depth:
            _compare("derivative", *jax.jit(self._tangents)(self.arrays, results))
        return function

    def _tangents(self, arrays: list[jax.Array], results: list[jax.Array]) -> tuple[Any, Any]:
        """Return a directional derivative from the slopes, and the same from the reference.

        They agree only if each element of the value depends on inputs of its own.
        """
        places = self._instance.kernel.slopes
        function, free = with_free_arguments(self._instance.reference, arrays, places)
        with jax.default_matmul_precision("highest"):
            _, dots = jax.jvp(function, free, free)
        return self._instance.tangent(results, dict(zip(places, free, strict=True))), dots[0]

    def seconds(self, function: Implementation) -> float:
        return seconds_per_call(lambda: function(*self.arrays))


def seconds_per_call(call: Callable[[], Any]) -> float:
    """Time a call, as the median of several rounds in which calls are queued without waiting."""

    def one_round(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - started) / calls

    one_round(1)  # a warm-up, which may compile
    calls = max(1, round(_ROUND_SECONDS / one_round(1)))
    return float(np.median([one_round(calls) for _ in range(_ROUNDS)]))


def uniform_example(key: jax.Array, *types: Any, **_: Any) -> Sequence[jax.Array]:
    keys = jax.random.split(key, len(types))
    return [
        jax.random.uniform(k, x.shape, jnp.result_type(x.dtype, float), 1, 3)
        for k, x in zip(keys, types, strict=True)
    ]


def _example(instance: Instance, key: jax.Array) -> list[jax.Array]:
    """Draw synthetic inputs for every item of the batch."""

    def draw(place: int, key: jax.Array) -> jax.Array:
        arrays = instance.kernel.example(key, *instance.item_types, **dict(instance.options))
        return jnp.asarray(arrays[place], instance.types[place].dtype)

    batch = []
    for place, like in enumerate(instance.types):
        keys = jax.random.split(key, like.shape[: instance.depth]).ravel()
        batch.append(jax.vmap(functools.partial(draw, place))(keys).reshape(like.shape))
    return batch


def _compare(what: str, found: jax.Array, expected: jax.Array) -> None:
    """Check that two arrays agree to sqrt(eps), relative to the largest expected element."""
    is_rounded = jnp.issubdtype(expected.dtype, jnp.inexact)
    tolerance = float(jnp.finfo(expected.dtype).eps) ** 0.5 if is_rounded else 0.0
    error, scale = map(float, _error_and_scale(found, expected))
    if not np.isfinite(scale):
        raise DisagreementError(f"the reference's {what} is not finite; give define an example")
    if not error <= tolerance * scale:
        raise DisagreementError(f"its {what} is off by {error:.3g}, on a scale of {scale:.3g}")


@jax.jit
def _error_and_scale(found: jax.Array, expected: jax.Array) -> tuple[jax.Array, jax.Array]:
    # XLA's max over many elements need not keep a NaN.
    sizes = jnp.abs(found * 1.0 - expected), jnp.abs(expected * 1.0)
    error, scale = (jnp.where(jnp.isnan(x), jnp.inf, x).max(initial=0) for x in sizes)
    return error, scale


class Decision(NamedTuple):
    """The candidate to run, or `None` for XLA, and why. `is_failure` means that none worked."""

    candidate: Candidate | None
    reason: str
    is_failure: bool = False


class TuningResult(NamedTuple):
    """The outcome of tuning. Its fields are stored by name."""

    winner: Candidate | None
    triton_seconds: float | None = None
    xla_seconds: float | None = None
    fault: str | None = None

    def decision(self, is_required: bool = False) -> Decision:
        """Choose the winner if it beats XLA clearly, or if Triton is required."""
        if self.winner is None or not (self.triton_seconds and self.xla_seconds):
            return Decision(None, f"no candidate works: {self.fault}", is_failure=True)
        speed_up = self.xla_seconds / self.triton_seconds
        settings = ", ".join(f"{field}={value}" for field, value in self.winner.items())
        reason = f"Triton is {speed_up:.2f} times as fast as XLA{settings and f', with {settings}'}"
        return Decision(self.winner if is_required or speed_up >= _MIN_SPEED_UP else None, reason)


def decide(instance: Instance, gpu: Gpu, is_required: bool, may_tune: bool) -> Decision:
    """Decide what runs an instance on this GPU, by a trial unless the outcome is stored."""
    x64, store = jax_internals.option("jax_enable_x64"), first_use.open_store()

    def in_own_thread() -> Decision:
        with (
            jax.enable_x64(x64),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            return _decide_cached(instance, gpu, is_required, may_tune, store)

    # A new thread is outside the caller's transformations and mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(in_own_thread).result()
        except Exception as error:
            if not first_use.is_out_of_memory(error):
                raise
    reason = "the GPU has no room for a trial beside the data"
    if is_required:
        logger.warning("%s runs in Triton unchecked: %s.", instance, reason)
    return Decision(_tuning.default(instance.kernel.space) if is_required else None, reason)


@functools.lru_cache(1024)
def _decide_cached(
    instance: Instance, gpu: Gpu, is_required: bool, may_tune: bool, store: records.Store
) -> Decision:
    """Use the stored winner if it still works, and otherwise tune and store the result."""
    try:
        launches = instance.launches()
    except NotImplementedError as error:
        return Decision(None, str(error))
    except Exception as error:  # the user's `launch` may raise anything
        return TuningResult(None, fault=describe_error(error)).decision()
    trial = functools.cache(lambda: Trial(instance, gpu.runner))
    if not may_tune:
        default = _tuning.default(instance.kernel.space)
        if isinstance(fault := _attempt(trial, default), str):
            return TuningResult(None, fault=fault).decision()
        return Decision(default, "its first candidate agrees with the reference")

    candidates = _tuning.candidates(instance.kernel.name, instance.kernel.space)
    key = {"kernel": instance.kernel.name, "problem": instance.bucket(), "candidates": candidates}
    with first_use.record(store, gpu, launches, **key) as record:
        if (stored := parse_result(record.read())) and stored.winner in candidates:
            # The winner may have been tuned on another shape in the bucket, so check it again.
            decision = stored.decision(is_required)
            if decision.candidate is None or callable(_attempt(trial, decision.candidate)):
                return decision
        logger.info("Tuning %s for %s: %d candidates.", instance, key["problem"], len(candidates))
        result = _tune(trial, candidates)
        record.write(result._asdict())
    return result.decision(is_required)


def parse_result(value: Any) -> TuningResult | None:
    """Return a stored value as a `TuningResult`, or `None` if it is not one."""
    is_complete = isinstance(value, dict) and value.keys() == set(TuningResult._fields)
    return TuningResult(**value) if is_complete else None


def _tune(trial: Callable[[], Trial], candidates: list[Candidate]) -> TuningResult:
    attempts = [_attempt(trial, candidate) for candidate in candidates]
    working = {i: attempt for i, attempt in enumerate(attempts) if callable(attempt)}
    if not working:
        return TuningResult(None, fault=str(attempts[0]))
    seconds = trial().seconds
    best = min(working, key=lambda i: seconds(working[i]))
    # Time the winner again, since the least of many timings is biased low.
    return TuningResult(candidates[best], seconds(working[best]), seconds(trial().reference))


def _attempt(trial: Callable[[], Trial], candidate: Candidate) -> Implementation | str:
    """Return the implementation if it compiles, runs and agrees, and otherwise its error."""
    if isinstance(found := first_use.attempt(lambda: trial().checked(candidate)), str):
        logger.info("The candidate %s fails: %s", candidate, found)
    return found
