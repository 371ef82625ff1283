"""The sum of squared standardised residuals."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrig.kernels import _arrays, _elementwise
from jaxrig.kernels._define import define
from jaxrig.kernels._launching import Call
from jaxrig.kernels._tuning import Size


def chi2(predicted: Any, observed: Any, sigma: Any) -> jax.Array:
    """`sum(((predicted - observed) / sigma) ** 2)`, over arrays of any shape."""
    arrays = _arrays.as_operands(predicted=predicted, observed=observed, sigma=sigma)
    predicted, observed, sigma = arrays
    shape = _arrays.common_shape(predicted=predicted, observed=observed, sigma=sigma)
    value: jax.Array = _kernel(jnp.broadcast_to(predicted, shape), observed, sigma)
    return value


def _reference(predicted: jax.Array, observed: jax.Array, sigma: jax.Array) -> jax.Array:
    return jnp.square((predicted - observed) / sigma).sum()


def _launch(call: Call, *arrays: jax.Array, **keywords: Any) -> Any:
    from jaxrig.kernels._triton.chi2 import chi2

    return _elementwise.launch(call, chi2, *arrays, **keywords)


_kernel = define(
    "chi2",
    reference=_reference,
    launch=_launch,
    slopes="predicted",
    key=[Size("predicted"), Size("observed"), Size("sigma")],
    candidates=_elementwise.CANDIDATES,
)
