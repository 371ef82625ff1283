"""`jaxrig demo`: bootstrap a logistic regression on simulated data, on every device."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxrig
from jaxrig import _tables

_TRUTH = {"intercept": -0.5, "dose": 1.2, "age": -0.7}
_OBSERVATIONS = 1000
_REPLICATES = 4000
_MOST_STEPS = 50


def _fit(design: jax.Array, outcome: jax.Array) -> jax.Array:
    """Newton's method, until a step is within the square root of the precision."""
    tolerance = jnp.finfo(design.dtype).eps ** 0.5

    def step(state: tuple[int, jax.Array, jax.Array]) -> tuple[int, jax.Array, jax.Array]:
        count, beta, _ = state
        p = jax.nn.sigmoid(design @ beta)
        information = (design.T * p * (1 - p)) @ design
        change = jnp.linalg.solve(information, design.T @ (outcome - p))
        return count + 1, beta + change, jnp.abs(change).max()

    start = (0, jnp.zeros(design.shape[1]), jnp.asarray(jnp.inf, design.dtype))
    _, beta, _ = jax.lax.while_loop(
        lambda s: (s[2] > tolerance) & (s[0] < _MOST_STEPS), step, start
    )
    return beta


def _refit(key: jax.Array, design: jax.Array, outcome: jax.Array) -> jax.Array:
    rows = jax.random.randint(key, outcome.shape, 0, len(outcome), dtype=jnp.int32)
    return _fit(design[rows], outcome[rows])


def _simulate() -> tuple[jax.Array, jax.Array]:
    random = np.random.default_rng(0)
    design = np.column_stack([np.ones(_OBSERVATIONS), random.normal(size=(_OBSERVATIONS, 2))])
    chance = 1 / (1 + np.exp(-design @ list(_TRUTH.values())))
    return jnp.asarray(design), jnp.asarray(random.random(_OBSERVATIONS) < chance, float)


def _time_twice(run: Callable[[], jax.Array]) -> tuple[np.ndarray, list[str]]:
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        result = np.asarray(run())
        seconds.append(f"{time.perf_counter() - started:.2f} s")
    return result, seconds


def main() -> int:
    print(jaxrig.configure())
    devices = jaxrig.devices()
    print(f"\nFound {len(devices)} x {devices[0].kind}.")
    print(f"Refitting {_REPLICATES:,} resamples of {_OBSERVATIONS:,} simulated observations.\n")

    data, key = _simulate(), jax.random.key(0)
    ours, our_times = _time_twice(lambda: jaxrig.replicate(_refit, _REPLICATES, key=key, args=data))
    by_hand = jax.jit(
        jax.vmap(lambda i, *data: _refit(jax.random.fold_in(key, i), *data), (0, None, None))
    )
    theirs, their_times = _time_twice(lambda: by_hand(np.arange(_REPLICATES), *data))

    columns = (_TRUTH.values(), np.asarray(jax.jit(_fit)(*data)), ours.std(axis=0, ddof=1))
    rows = [
        (name, *(f"{x: .3f}" for x in row)) for name, *row in zip(_TRUTH, *columns, strict=True)
    ]
    print(_tables.as_text([("parameter", " truth", " estimate", " std. error"), *rows]), end="\n\n")
    times = [("jaxrig.replicate", *our_times), ("jit(vmap)", *their_times)]
    print(_tables.as_text([("", "first call", "second call"), *times]))
    print(f"\nThe two sets of refits differ by at most {np.abs(ours - theirs).max():.0e}.")
    return 0
