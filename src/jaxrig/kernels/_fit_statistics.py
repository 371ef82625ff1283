"""`chi2` and `cstat`, which each sum a term for every element of a model's prediction."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig._parallel.planning.sizes import round_up
from jaxrig._support.type_aliases import ArrayLike
from jaxrig._triton.launches import Launcher
from jaxrig.kernels import _arrays
from jaxrig.kernels._define import define
from jaxrig.kernels._tuning import Size

_CANDIDATES = {"BLOCK": [1024, 512, 2048], "PROGRAMS": [4096], "num_warps": [4, 8]}


def chi2(predicted: ArrayLike, observed: ArrayLike, sigma: ArrayLike) -> jax.Array:
    """Compute chi-squared, in one pass with its gradient by `predicted`.

    Args:
        predicted: the model's values, of any shape.
        observed: the data.
        sigma: their standard deviations, or one for all.

    Returns:
        `sum(((predicted - observed) / sigma) ** 2)`.

    Examples:
        >>> print(jaxrig.kernels.chi2([1.0, 2.0], [2.0, 4.0], 0.5))
        20.0
    """
    arrays = _arrays.as_operands(predicted=predicted, observed=observed, sigma=sigma)
    predicted, observed, sigma = arrays
    shape = _arrays.common_shape(predicted=predicted, observed=observed, sigma=sigma)
    value: jax.Array = _chi2_kernel(jnp.broadcast_to(predicted, shape), observed, sigma)
    return value


def _chi2_reference(predicted: jax.Array, observed: jax.Array, sigma: jax.Array) -> jax.Array:
    return jnp.square((predicted - observed) / sigma).sum()


def cstat(rate: ArrayLike, counts: ArrayLike) -> jax.Array:
    """Compute the Poisson deviance, or C-statistic, in one pass with its gradient by `rate`.

    Args:
        rate: the expected counts, of any shape.
        counts: the observed ones.

    Returns:
        `2 * sum(rate - counts + counts * log(counts / rate))`. A count of zero adds `2 * rate`,
            and a negative rate or count gives NaN.

    Examples:
        >>> print(jaxrig.kernels.cstat([3.0, 0.5], [3, 0]))
        1.0
    """
    rate, counts = _arrays.as_operands(rate=rate, counts=counts)
    shape = _arrays.common_shape(rate=rate, counts=counts)
    value: jax.Array = _cstat_kernel(jnp.broadcast_to(rate, shape), counts)
    return value


def _cstat_reference(rate: jax.Array, counts: jax.Array) -> jax.Array:
    counts = counts.astype(rate.dtype)
    is_seen = counts != 0
    log_ratio = _log_ratio(jnp.where(is_seen, rate, 1), jnp.where(is_seen, counts, 1))
    invalid = _arrays.nan_if_negative(jnp.minimum(rate, counts))
    return 2 * (rate - counts - counts * log_ratio + invalid).sum()


@jax.custom_jvp
def _log_ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """Compute `log(a / b)`, to full precision when `a` is close to `b`, as it is at high counts.

    For close values this sums the series of `2 * arctanh(s)`, where `s = (a - b) / (a + b)`. On a
    CPU that is cheaper than `log1p`.
    """
    s = (a - b) / (a + b)
    series = sum(2 / n * s**n for n in range(15, 0, -2))
    # A ratio out of the type's range is brought into it, which is cheaper than a second log.
    info = jnp.finfo(s.dtype)
    over, under = (x.astype(s.dtype) for x in (a / b > info.max, a / b < info.tiny))
    scale = 4 / info.max
    scaled = a * (1 - over + over * scale) / (b * (1 - under + under * scale))
    return jnp.where(jnp.abs(s) < 0.1, series, jnp.log(scaled) + (under - over) * math.log(scale))


_log_ratio.defjvps(lambda dot, _, a, b: dot / a, lambda dot, _, a, b: -dot / b)


def _launch(
    name: str,
    call: Launcher,
    model: jax.Array,
    *data: jax.Array,
    slopes: bool,
    BLOCK: int,
    PROGRAMS: int,
) -> Any:
    """Launch the kernel `name`, and add up the partial sums of its programs."""
    from jaxrig._triton import handwritten

    block = min(BLOCK, round_up(model.size))
    programs, rounds = _arrays.split_blocks(model.size, block, PROGRAMS)
    arrays, steps = zip(*(_arrays.with_stride(x, model.shape) for x in data), strict=True)
    shapes = [(programs,), model.shape if slopes else (1,)]
    sums, slope = call(
        model,
        *arrays,
        kernel=getattr(handwritten, name),
        out_type=[jax.ShapeDtypeStruct(shape, model.dtype) for shape in shapes],
        grid=programs,
        N=model.size,
        BLOCK=block,
        ROUNDS=rounds,
        SLOPES=slopes,
        **{f"STEP{i}": step for i, step in enumerate(steps)},
    )
    return (sums.sum(), slope) if slopes else sums.sum()


_chi2_kernel = define(
    "chi2",
    reference=_chi2_reference,
    launch=functools.partial(_launch, "chi2"),
    slopes="predicted",
    key=[Size("predicted"), Size("observed"), Size("sigma")],
    candidates=_CANDIDATES,
)

_cstat_kernel = define(
    "cstat",
    reference=_cstat_reference,
    launch=functools.partial(_launch, "cstat"),
    slopes="rate",
    key=[Size("rate"), Size("counts")],
    candidates=_CANDIDATES,
)
