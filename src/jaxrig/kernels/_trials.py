"""Runs a problem on made-up data, to check Triton against the reference and to time both."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig.kernels._launching import Runner
from jaxrig.kernels._problem import Implementation, Problem, of_some
from jaxrig.kernels._tuning import Candidate

_ROUND_SECONDS = 0.005
_ROUNDS = 5


class DisagreementError(Exception):
    """Triton's results are not the reference's."""


class Trial:
    def __init__(self, problem: Problem, runner: Runner) -> None:
        self._problem, self._runner = problem, runner
        self.arrays = jax.jit(functools.partial(_example, problem))(jax.random.key(0))
        self.reference = jax.jit(problem.reference)
        with jax.default_matmul_precision("highest"):
            self._expected = jax.block_until_ready(self.reference(*self.arrays))

    def checked(self, candidate: Candidate) -> Implementation:
        """The candidate's jitted implementation, once it has run and agreed."""
        function = jax.jit(self._problem.in_triton(candidate, self._runner))
        results = function(*self.arrays)
        for i, pair in enumerate(zip(results, self._expected, strict=True)):
            _compare(f"result {i}", *pair)
        if self._problem.has_slopes and results[0].ndim > self._problem.depth:
            _compare("derivative", *jax.jit(self._tangents)(self.arrays, results))
        return function

    def _tangents(self, arrays: list[jax.Array], results: list[jax.Array]) -> tuple[Any, Any]:
        """Slopes hold a derivative only if each element of the value has inputs of its own."""
        places = self._problem.kernel.slopes
        function, free = of_some(self._problem.reference, arrays, places)
        with jax.default_matmul_precision("highest"):
            _, dots = jax.jvp(function, free, free)
        return self._problem.tangent(results, dict(zip(places, free, strict=True))), dots[0]

    def seconds(self, function: Implementation) -> float:
        return seconds_per_call(lambda: function(*self.arrays))


def seconds_per_call(call: Callable[[], Any]) -> float:
    """The median of several rounds, in each of which calls are queued without waiting."""

    def one_round(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - started) / calls

    one_round(1)  # it may compile
    calls = max(1, round(_ROUND_SECONDS / one_round(1)))
    return float(np.median([one_round(calls) for _ in range(_ROUNDS)]))


def uniform_example(key: jax.Array, *types: Any, **_: Any) -> Sequence[jax.Array]:
    keys = jax.random.split(key, len(types))
    return [
        jax.random.uniform(k, x.shape, jnp.result_type(x.dtype, float), 1, 3)
        for k, x in zip(keys, types, strict=True)
    ]


def _example(problem: Problem, key: jax.Array) -> list[jax.Array]:
    def draw(place: int, key: jax.Array) -> jax.Array:
        arrays = problem.kernel.example(key, *problem.item_types, **dict(problem.options))
        return jnp.asarray(arrays[place], problem.types[place].dtype)

    batch = []
    for place, like in enumerate(problem.types):
        keys = jax.random.split(key, like.shape[: problem.depth]).ravel()
        batch.append(jax.vmap(functools.partial(draw, place))(keys).reshape(like.shape))
    return batch


def _compare(what: str, found: jax.Array, expected: jax.Array) -> None:
    """To half the digits, on the scale of the largest element."""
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
