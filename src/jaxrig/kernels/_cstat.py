"""The Poisson deviance, which X-ray astronomers know as the C statistic."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig.kernels import _arrays, _elementwise
from jaxrig.kernels._define import define
from jaxrig.kernels._launching import Call
from jaxrig.kernels._tuning import Size


def cstat(rate: Any, counts: Any) -> jax.Array:
    """`2 * sum(rate - counts + counts * log(counts / rate))`, where zero counts add `2 * rate`.

    A negative rate or count gives NaN.
    """
    rate, counts = _arrays.as_operands(rate=rate, counts=counts)
    shape = _arrays.common_shape(rate=rate, counts=counts)
    value: jax.Array = _kernel(jnp.broadcast_to(rate, shape), counts)
    return value


def _reference(rate: jax.Array, counts: jax.Array) -> jax.Array:
    counts = counts.astype(rate.dtype)
    is_seen = counts != 0
    log_ratio = _log_ratio(jnp.where(is_seen, rate, 1), jnp.where(is_seen, counts, 1))
    invalid = _arrays.nan_if_negative(jnp.minimum(rate, counts))
    return 2 * (rate - counts - counts * log_ratio + invalid).sum()


@jax.custom_jvp
def _log_ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """`log(a / b)`, to full precision when they are close, as they are in a fit to many counts.

    There it is the series of `2 * arctanh(s)`, which on a CPU is cheaper than `log1p`.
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


def _launch(call: Call, *arrays: jax.Array, **keywords: Any) -> Any:
    from jaxrig.kernels._triton.cstat import cstat

    return _elementwise.launch(call, cstat, *arrays, **keywords)


_kernel = define(
    "cstat",
    reference=_reference,
    launch=_launch,
    slopes="rate",
    key=[Size("rate"), Size("counts")],
    candidates=_elementwise.CANDIDATES,
)
