"""The error functions, the log-gamma function and the scaled modified Bessel functions.

The docstrings in `coefficients` say what each polynomial approximates.
"""

import math

import numpy as np

from jaxrig._compile.kernel.functions import coefficients
from jaxrig._compile.kernel.functions.arithmetic import (
    at_most,
    entry,
    fma,
    polynomial,
    times_sign,
    two_product,
)
from jaxrig._compile.kernel.functions.exponential import exp_in_range, exp_of_sum
from jaxrig._compile.kernel.functions.logarithmic import log_in_range
from jaxrig._compile.kernel.graph import Node

_ERF_IS_ONE = {4: 4, 8: 6}
_ERFC_IS_ZERO = {4: 10, 8: 27}
_STIRLING_START = 8


def _to_interval(x: Node, centre: float) -> Node:
    """Maps x >= 0 to [-1, 1]."""
    return (x - centre) / (x + centre)


def erf(x: Node) -> Node:
    size = abs(x)
    near = fma(size, polynomial(x * x, coefficients.ERF), size)
    beyond_one = at_most(size, _ERF_IS_ONE[x.dtype.itemsize]) - 1
    far = 1 - exp_in_range(polynomial(beyond_one, coefficients.LOG_ERFC))
    return times_sign((size > 1).select(far, near), x)


def erfc(x: Node) -> Node:
    size = at_most(abs(x), _ERFC_IS_ZERO[x.dtype.itemsize])
    gaussian = exp_of_sum(*two_product(size, -size))
    value = gaussian / fma(size, polynomial(_to_interval(size, 3), coefficients.ERFC), 1)
    return (x < 0).select(2 - value, value)


def erf_inv(x: Node) -> Node:
    """In Giles's variable w = -log(1 - x**2), one rational function covers the tails as well."""
    gap = fma(x, -x, 1)
    w = -log_in_range(gap)
    ratio = polynomial(w, coefficients.ERF_INV_NUMERATOR)
    ratio /= polynomial(w, coefficients.ERF_INV_DENOMINATOR)
    high, low = entry(coefficients.HALF_ROOT_PI, x)
    value = x * (fma(w, ratio, low) + high)
    return (gap > 0).select(value, gap.equals(0).select(x * math.inf, math.nan))


def lgamma(x: Node) -> Node:
    """A rational function with the zeros at 1 and 2 as factors, and then Stirling's series.

    Below 1 it uses lgamma(x) = lgamma(1 + x) - log(x). Negative numbers are left to the C library.
    """
    log = log_in_range(x)
    is_small = x < 1
    t = is_small.select(x, x - 1)
    ratio = polynomial(t, coefficients.LGAMMA_NUMERATOR)
    ratio /= polynomial(t, coefficients.LGAMMA_DENOMINATOR)
    near = fma(fma(t, t, -t), fma(t, ratio, np.euler_gamma), is_small.select(-log, 0))
    inverse = 1 / x
    series = polynomial(inverse * inverse, coefficients.STIRLING)
    far = fma(x - 0.5, log - 1, fma(inverse, series, (math.log(2 * math.pi) - 1) / 2))
    value = x.equals(0).select(math.inf, (x < _STIRLING_START).select(near, far))
    return (x < 0).then("library_lgamma", value, x)


def _bessel_root(size: Node, table: coefficients.Table) -> Node:
    """sqrt(1 + size * g) / 4, where g tends to 2 pi. Without the 4, the product could overflow."""
    return fma(size, polynomial(_to_interval(_finite(size), 5), table), 1 / 16).then("sqrt")


def _finite(size: Node) -> Node:
    return at_most(size, float(np.finfo(size.dtype).max))


def bessel_i0e(x: Node) -> Node:
    return 0.25 / _bessel_root(abs(x), coefficients.I0E)


def bessel_i1e(x: Node) -> Node:
    size = _finite(abs(x))
    return times_sign(size / (size + 2) / (4 * _bessel_root(abs(x), coefficients.I1E)), x)
