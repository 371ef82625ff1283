"""The functions of NumPy and SciPy that have a counterpart in JAX with the same meaning.

A model that calls any other becomes a black box. That is slower but right, so these lists leave out
whatever JAX computes by another convention (`piecewise`, `eigh`) or cannot differentiate
(`betainc`).
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names(
    """atleast_1d atleast_2d broadcast_arrays broadcast_to diag diagonal einsum expand_dims flip
    imag moveaxis ravel real reshape split squeeze swapaxes transpose"""
)
"""The functions whose results may share memory with their arguments."""
OF_SEQUENCES = _names("column_stack concatenate dstack hstack select stack vstack")
"""The functions that take lists of arrays. For the rest, a list is one array."""
REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
"""The function that is equivalent to each ufunc's `reduce`."""

_UFUNCS = _names(
    """absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or
    bitwise_xor cbrt ceil conjugate copysign cos cosh deg2rad degrees divide equal exp exp2 expm1
    fabs float_power floor floor_divide fmax fmin fmod greater greater_equal heaviside hypot invert
    isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp logaddexp2 logical_and
    logical_not logical_or logical_xor matmul maximum minimum multiply negative not_equal positive
    power rad2deg radians reciprocal remainder rint sign sin sinh sqrt square subtract tan tanh
    trunc vecdot"""
)
_FUNCTIONS = _names(
    """all amax amin angle any append argmax argmin argsort around average clip convolve copy
    correlate cross cumprod cumsum diff digitize dot full_like gradient inner interp isclose kron
    linspace logspace max mean median meshgrid min nan_to_num nanmax nanmean nanmin nansum ndim
    ones_like outer pad polyval prod ptp repeat roll round searchsorted shape sinc size sort std sum
    take tensordot tile trace trapezoid vander var where zeros_like"""
)
_BY_MODULE = {
    "numpy": _UFUNCS | _FUNCTIONS | VIEWS | OF_SEQUENCES,
    "numpy.fft": _names("fft fft2 fftshift ifft ifft2 ifftshift irfft irfft2 rfft rfft2"),
    "numpy.linalg": _names("cholesky det inv norm solve"),
    "scipy.special": _names(
        """digamma erf erfc erfinv expit gamma gammainc gammaincc gammaln i0e i1e log_ndtr logit
        ndtr ndtri xlog1py xlogy"""
    ),
}


def counterpart(fn: Callable[..., Any]) -> Callable[..., Any] | None:
    """Return JAX's form of a function or a ufunc, or `None` if it has none that can be trusted."""
    name = {"psi": "digamma"}.get(fn.__name__, fn.__name__)
    if fn is np.empty_like:
        return jnp.zeros_like
    for module, names in _BY_MODULE.items():
        # Never import SciPy for this: if `fn` is one of its ufuncs, it is already imported.
        if name in names and getattr(sys.modules.get(module), name, None) is fn:
            package, _, part = module.partition(".")
            in_jax = getattr(jax, package)
            return getattr(getattr(in_jax, part) if part else in_jax, name)  # type: ignore[no-any-return]
    return None
