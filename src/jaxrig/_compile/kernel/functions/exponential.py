"""Exponentials and hyperbolic functions.

Each writes x = k log(2) + r, with an integer k and |r| <= log(2) / 2 (Cody and Waite's reduction),
and approximates exp(r) by a polynomial.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxrig._compile.kernel.functions import coefficients
from jaxrig._compile.kernel.functions.arithmetic import (
    at_least,
    at_most,
    entry,
    exponent_bias,
    fma,
    from_bits,
    horner,
    polynomial,
    rounder,
    times_sign,
    to_bits,
    to_exponent,
)
from jaxrig._compile.kernel.graph import Node

_LOG_2 = math.log(2)
_TANH_SERIES_END = 0.625
# The first and last floats whose exponentials are normal numbers, by size in bytes.
_EXP_RANGE = {4: (-87.33654, 88.72283), 8: (-708.3964185322641, 709.782712893384)}


class _Reduced(NamedTuple):
    bits: Node
    """An integer whose lowest bits hold k plus an offset."""
    head: Node
    """The exact leading part of r."""
    tail: Node
    r: Node


def _reduce(x: Node, offset: int = 0, x_tail: Node | None = None) -> _Reduced:
    high, low = entry(coefficients.LOG_2, x)
    shifted = fma(x, 1 / _LOG_2, rounder(x) + offset)
    k = shifted - (rounder(x) + offset)
    head = fma(k, -high, x)
    if x_tail is None:
        return _Reduced(to_bits(shifted), head, k * -low, fma(k, -low, head))
    tail = fma(k, -low, x_tail)
    return _Reduced(to_bits(shifted), head, tail, head + tail)


def _scaled(value: Node, bits: Node) -> Node:
    """The value times 2**k, if that is a normal number."""
    return from_bits(to_bits(value) + to_exponent(bits))


def _saturated(value: Node, x: Node, low: float, high: float) -> Node:
    """Zero below `low`, infinity above `high`, and NaN for NaN."""
    return (x < low).select(0, (x <= high).select(value, x + math.inf))


def exp_in_range(x: Node) -> Node:
    """`exp`, if its result is a normal number."""
    bits, _, _, r = _reduce(x)
    return _scaled(horner(r, (1, 1, *entry(coefficients.EXP, x))), bits)


def exp(x: Node) -> Node:
    return _saturated(exp_in_range(x), x, *_EXP_RANGE[x.dtype.itemsize])


def exp2(x: Node) -> Node:
    shifted = x + rounder(x)
    r = x - (shifted - rounder(x))
    value = horner(r, (1, *entry(coefficients.EXP2, x)))
    info = np.finfo(x.dtype)
    return _saturated(_scaled(value, to_bits(shifted)), x, info.minexp, info.maxexp)


def exp_of_sum(x: Node, x_tail: Node) -> Node:
    """exp(x + x_tail), for a small tail. A result that is a float comes out exactly."""
    bits, head, tail, r = _reduce(x, 2 * exponent_bias(x), x_tail)
    leading = 1 + head
    value = leading + fma(r * r, polynomial(r, coefficients.EXP), (1 - leading) + head + tail)
    # The tail can decide an overflow, so multiply, by two factors that are both in range.
    half = bits >> 1
    value = value * from_bits(to_exponent(half)) * from_bits(to_exponent(bits - half))
    return (abs(x) < exponent_bias(x)).select(value, (x < 0).select(0, x + math.inf))


def _unless_tiny(value: Node, x: Node) -> Node:
    """For a function that begins as x, which keeps -0.0 and what halving would flush to zero."""
    return (abs(x) < float(np.finfo(x.dtype).eps) ** 2).select(x, value)


def expm1(x: Node) -> Node:
    info = np.finfo(x.dtype)
    bounded = at_most(at_least(x, -info.nmant), (info.maxexp + 0.25) * _LOG_2)
    bits, head, tail, r = _reduce(bounded, exponent_bias(x) - 1)
    scale = from_bits(to_exponent(bits))  # 2**(k - 1), since 2**k can overflow
    rest = fma(r * r, polynomial(r, coefficients.EXP), tail)
    return _unless_tiny(2 * fma(scale, rest, fma(scale, head, scale - 0.5)), x)


def _hyperbolic(size: Node, sign: int) -> Node:
    """(exp(size) + sign * exp(-size)) / 2, by the addition formula for k log(2) and r."""
    bounded = at_most(size, (np.finfo(size.dtype).maxexp + 1.25) * _LOG_2)
    bits, head, tail, r = _reduce(bounded, exponent_bias(size) - 2)
    rising = from_bits(to_exponent(bits))  # 2**(k - 2), since 2**(k - 1) can overflow
    falling = (sign / 16) / rising
    value, slope = rising + falling, rising - falling
    series, z = entry(coefficients.EXP, size), r * r
    even, odd = z * horner(z, series[::2]), fma(r * z, horner(z, series[1::2]), tail)
    if sign > 0:
        return 2 * (rising + fma(slope, head, fma(value, even, fma(slope, odd, falling))))
    return 2 * (fma(slope, head, value) + fma(value, even, slope * odd))


def sinh(x: Node) -> Node:
    return _unless_tiny(times_sign(_hyperbolic(abs(x), -1), x), x)


def cosh(x: Node) -> Node:
    return _hyperbolic(abs(x), 1)


def tanh(x: Node) -> Node:
    size, z = abs(x), x * x
    near = fma(size * z, polynomial(z, coefficients.TANH), size)
    far = 1 - 2 / (exp_in_range(at_most(size + size, np.finfo(x.dtype).nmant)) + 1)
    return times_sign((size >= _TANH_SERIES_END).select(far, near), x)
