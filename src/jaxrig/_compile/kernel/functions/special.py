"""The error functions, the log-gamma function and the scaled modified Bessel functions.

The docstrings in `coefficients` say what each polynomial approximates.
"""

import math

import numpy as np

from jaxrig._compile.kernel.functions import coefficients
from jaxrig._compile.kernel.functions.arithmetic import (
    at_least,
    at_most,
    constant,
    fma,
    for_dtype,
    polynomial,
    times_sign,
    two_product,
)
from jaxrig._compile.kernel.functions.coefficients import Table
from jaxrig._compile.kernel.functions.exponential import exp_in_range, exp_of_sum
from jaxrig._compile.kernel.functions.logarithmic import log_in_range, split_log
from jaxrig._compile.kernel.graph import Node

_ERF_IS_ONE = {4: 4, 8: 6}
_ERFC_IS_ZERO = {4: 10, 8: 27}
_STIRLING_START = 4


def _rational(x: Node, numerator: Table, denominator: Table) -> Node:
    return polynomial(x, numerator) / polynomial(x, denominator)


def erf(x: Node) -> Node:
    size = abs(x)
    near = fma(size, polynomial(x * x, coefficients.ERF), size)
    beyond_one = at_most(size, _ERF_IS_ONE[x.dtype.itemsize]) - 1
    far = 1 - exp_in_range(polynomial(beyond_one, coefficients.LOG_ERFC))
    return times_sign((size > 1).select(far, near), x)


def erfc(x: Node) -> Node:
    size = at_most(abs(x), _ERFC_IS_ZERO[x.dtype.itemsize])
    gaussian = exp_of_sum(*two_product(size, -size))
    value = gaussian / fma(size, polynomial((size - 3) / (size + 3), coefficients.ERFC), 1)
    return (x < 0).select(2 - value, value)


def erf_inv(x: Node) -> Node:
    """Compute erf_inv(x) / x, which is nearly linear in Giles's w = -log(1 - x**2), times x.

    One rational function corrects the line everywhere, tails included. The correction is small, so
    its rounding errors count for little.
    """
    gap = fma(x, -x, 1)
    w = -log_in_range(gap)
    rest = _rational(w, coefficients.ERF_INV_NUMERATOR, coefficients.ERF_INV_DENOMINATOR)
    at_zero = for_dtype(coefficients.ERF_INV_AT_ZERO, x)[0]
    value = fma(x, fma(w, 3 / 16, fma(w, rest, at_zero)), x)
    value = x.equals(0).select(x, value)  # keeps -0.0
    return (gap > 0).select(value, x * gap.equals(0).select(math.inf, constant(math.nan, x)))


def _lgamma_1p(t: Node, addend: Node) -> Node:
    """Compute lgamma(1 + t) + addend for 0 <= t <= 3, with the zeros at 0 and 1 factored out."""
    high, low = for_dtype(coefficients.ONE_LESS_EULER, t)
    zeros, zeros_tail = two_product(t, t - 1)
    rest = _rational(t, coefficients.LGAMMA_NUMERATOR, coefficients.LGAMMA_DENOMINATOR)
    return fma(zeros, high, fma(zeros, fma(t - 1, rest, low), fma(zeros_tail, high, addend)))


def lgamma(x: Node) -> Node:
    """Compute lgamma by Stirling's series from 4 up, and by a rational function below that.

    Below 1 it is lgamma(1 + x) - log(x). Negative numbers are left to the C library.
    """
    log, log_tail = split_log(x)
    is_small = x < 1
    near = _lgamma_1p(is_small.select(x, x - 1), is_small.select(-log_tail, 0))
    near -= is_small.select(log, 0)
    inverse = 1 / x
    series = polynomial(inverse * inverse, coefficients.STIRLING)
    rest = fma(inverse, series, for_dtype(coefficients.STIRLING_CONSTANT, x)[0])
    far = fma(x - 0.5, log - 1, fma(x - 0.5, log_tail, rest))
    value = (x < _STIRLING_START).select(near, far)
    value = (x.equals(0) | x.equals(math.inf)).select(math.inf, value)
    return (x < 0).then("library_lgamma", value, x)


def _fast_two_sum(size: Node, offset: float) -> tuple[Node, Node]:
    """Return the rounded sum of two positive numbers, and its error (Dekker's Fast2Sum)."""
    total = size + offset
    return total, at_most(size, offset) - (total - at_least(size, offset))


def _bessel_inverse_root(size: Node, offset: float, *tables: Table) -> tuple[Node, Node]:
    """Return 1 / sqrt(offset + size + size * g) / 2 for a rational g, and its relative error."""
    level = 2 / float(np.finfo(size.dtype).eps)  # from here on, g is constant to rounding
    g = 3 / 8 + _rational(at_most(size, level), *tables)
    quarter = fma(size, 0.25, 0)  # so that the sum cannot overflow
    base, base_tail = _fast_two_sum(quarter, offset / 4)
    square = fma(quarter, g, base)
    root = square.then("sqrt")
    excess = fma(root, -root, square) + (fma(quarter, g, base - square) + base_tail)
    inverse = 1 / root
    return inverse * 0.25, fma(excess * inverse, inverse * -0.5, fma(inverse, -root, 1))


def bessel_i0e(x: Node) -> Node:
    tables = coefficients.I0E_NUMERATOR, coefficients.I0E_DENOMINATOR
    value, error = _bessel_inverse_root(abs(x), 0.25, *tables)
    return abs(x).equals(math.inf).select(0, fma(value, error, value))


def bessel_i1e(x: Node) -> Node:
    size = abs(x)
    value, error = _bessel_inverse_root(
        size, 1, coefficients.I1E_NUMERATOR, coefficients.I1E_DENOMINATOR
    )
    total, total_tail = _fast_two_sum(size, 1)
    share = size / total
    share_tail = fma(share, -total_tail, fma(share, -total, size)) / total
    value = fma(share, value, value * fma(share, error, share_tail))
    return times_sign(size.equals(math.inf).select(0, value), x)
