"""Logarithms, powers and inverse hyperbolic functions.

The argument is reduced to x = 2**k (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). Then
log(x) = k log(2) + 2 atanh(s), where s = f / (2 + f) and atanh is a polynomial.
"""

import math

import numpy as np

from jaxrig._compile.kernel.functions import coefficients
from jaxrig._compile.kernel.functions.arithmetic import (
    constant,
    exponent_bias,
    fma,
    for_dtype,
    from_bits,
    horner,
    polynomial,
    round_shifter,
    times_sign,
    to_bits,
    two_product,
)
from jaxrig._compile.kernel.functions.exponential import exp_of_sum
from jaxrig._compile.kernel.graph import Node


def _bits_of(value: float, like: Node) -> int:
    return int(like.dtype.type(value).view(f"i{like.dtype.itemsize}"))


def _exponent(x: Node) -> tuple[Node, Node]:
    """Return k as a float, and the bits of 2**k."""
    width = np.finfo(x.dtype).nmant
    shifted = to_bits(x) + (_bits_of(1, x) - _bits_of(math.sqrt(0.5), x))
    k = from_bits((shifted >> width) | _bits_of(round_shifter(x), x)) - (
        round_shifter(x) + exponent_bias(x)
    )
    return k, shifted & -(1 << width)


def _reduce(x: Node) -> tuple[Node, Node]:
    """Return k and f such that x = 2**k (1 + f)."""
    k, power = _exponent(x)
    return k, from_bits(to_bits(x) - power + _bits_of(1, x)) - 1


def _reduce_1p(x: Node) -> tuple[Node, Node]:
    """Return k and f such that 1 + x = 2**k (1 + f), without the rounding error of 1 + x."""
    k, power = _exponent(1 + x)
    scale = from_bits(_bits_of(1, x) - power + _bits_of(4, x))  # 4 / 2**k, which stays normal
    return k, fma(x, scale, scale - 4) * 0.25


def _correction_factors(f: Node) -> tuple[Node, Node]:
    """Return two factors of log(1 + f) - f, which is small enough to hide their rounding errors."""
    s = f / (2 + f)
    z = s * s
    return s, fma(z, polynomial(z, coefficients.LOG), -f)


def _log_from_reduced(k: Node, f: Node) -> Node:
    """Compute k log(2) + log(1 + f)."""
    high, low = for_dtype(coefficients.LOG_2, f)
    return fma(k, high, f + fma(*_correction_factors(f), k * low))


def _with_special_cases(value: Node, x: Node, pole: float = 0) -> Node:
    """Give a logarithm its values at infinity, at NaN, at its pole and below the pole."""
    outside = x.equals(pole).select(-math.inf, constant(math.nan, x))
    return (x <= pole).select(outside, (x < math.inf).select(value, x))


def log_in_range(x: Node) -> Node:
    """Compute log(x), for a positive and finite `x`."""
    return _log_from_reduced(*_reduce(x))


def split_log(x: Node) -> tuple[Node, Node]:
    """Compute `log_in_range` as two terms. The second is below 0.08 and holds all the error."""
    k, f = _reduce(x)
    high, low = for_dtype(coefficients.LOG_2, x)
    head = fma(k, high, f)
    return head, fma(*_correction_factors(f), fma(k, low, fma(k, high, -head) + f))


def log(x: Node) -> Node:
    return _with_special_cases(log_in_range(x), x)


def log2(x: Node) -> Node:
    k, f = _reduce(x)
    high, low = for_dtype(coefficients.LOG2_E, x)
    s, factor = _correction_factors(f)
    return _with_special_cases(k + fma(f, high, fma(s * factor, high, f * low)), x)


def log1p(x: Node) -> Node:
    return _with_special_cases(x.equals(0).select(x, _log_from_reduced(*_reduce_1p(x))), x, -1)


def _double_word_log(x: Node) -> tuple[Node, Node]:
    """Compute `log_in_range` as a sum of two floats, with about ten more bits than one has.

    With t = 2 s, the series is t + t**3 (1/12 + ...).
    """
    k, f = _reduce(x)
    inverse = 1 / fma(f, 0.5, 1)
    t = fma(f, inverse, 0)
    t_tail = fma(t, f * -0.5, f - t) * inverse
    z, z_tail = two_product(t, t)
    cube, cube_tail = two_product(z, t)
    twelfth, twelfth_tail = for_dtype(coefficients.TWELFTH, x)
    series = polynomial(z, coefficients.LONG_LOG)
    factor = fma(z, series, twelfth)
    factor_tail = fma(z, series, twelfth - factor) + twelfth_tail
    head = fma(cube, factor, t)
    tail = fma(cube, factor_tail, fma(cube, factor, t - head))
    tail = fma(fma(z_tail, t, cube_tail), factor, tail)
    tail = fma(t_tail, horner(z, (1, 1 / 4, 1 / 16)), tail)  # the derivative is 1 / (1 - z / 4)
    high, low = for_dtype(coefficients.LOG_2, x)
    total = fma(k, high, head)
    return total, fma(k, high, -total) + head + fma(k, low, tail)


def power(x: Node, y: Node) -> Node:
    """Compute exp(y log |x|) in double-word arithmetic, with the special cases of C99's `pow`."""
    size = abs(x)
    head, tail = _double_word_log(size)
    head = size.equals(0).select(-math.inf, (size < math.inf).select(head, size))
    product, error = two_product(y, head)
    value = exp_of_sum(product, fma(y, tail, error))
    is_one = y.equals(0) | x.equals(1) | (size.equals(1) & abs(y).equals(math.inf))
    is_whole, half = y.equals(y.then("floor")), y * 0.5
    is_odd = is_whole & half.differs(half.then("floor"))
    value = is_odd.select(times_sign(value, x), value)
    is_complex = (x < 0) & (x > -math.inf) & ~is_whole
    return is_one.select(1, is_complex.select(math.nan, value))


def _log1p_or_doubled(argument: Node, size: Node) -> Node:
    """Compute log1p(argument), or log(2 size) for a huge `size`, where `argument` may overflow."""
    is_huge = size > 4 / np.finfo(size.dtype).eps
    k, f = _reduce_1p(is_huge.select(size, argument))
    return (size < math.inf).select(_log_from_reduced(is_huge.select(k + 1, k), f), size)


def asinh(x: Node) -> Node:
    size = abs(x)
    argument = fma(size, size / (1 + fma(x, x, 1).then("sqrt")), size)
    return times_sign(_log1p_or_doubled(argument, size), x)


def acosh(x: Node) -> Node:
    t = x - 1
    return (x < 1).select(math.nan, _log1p_or_doubled(t + fma(t, t, t + t).then("sqrt"), x))


def atanh(x: Node) -> Node:
    size = abs(x)
    twice = size + size
    value = 0.5 * _log_from_reduced(*_reduce_1p(fma(twice, size / (1 - size), twice)))
    outside = size.equals(1).select(math.inf, constant(math.nan, x))
    return times_sign((size < 1).select(value, outside), x)
