"""Exponentials and hyperbolic functions.

Cody-Waite reduction writes x = k log(2) + r, with an integer k and |r| <= log(2) / 2. Then
exp(x) = 2**k exp(r), where exp(r) is a polynomial and k is added to the float's exponent field.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxrig._compile.kernel.functions import coefficients
from jaxrig._compile.kernel.functions.arithmetic import (
    at_least,
    at_most,
    exponent_bias,
    fma,
    for_dtype,
    from_bits,
    horner,
    polynomial,
    round_shifter,
    times_sign,
    to_bits,
    to_exponent,
)
from jaxrig._compile.kernel.graph import Node

_LOG_2 = math.log(2)
_TANH_SERIES_END = 0.625
# The least and greatest floats whose exponentials are normal numbers, by size in bytes.
_EXP_RANGE = {4: (-87.33654, 88.72283), 8: (-708.3964185322641, 709.782712893384)}


class _Reduced(NamedTuple):
    """An argument as k log(2) + r, where r = head + tail."""

    bits: Node
    """An integer whose lowest bits hold k plus an offset."""
    head: Node
    """The exact leading part of r."""
    tail: Node
    r: Node


def _reduce(x: Node, offset: int = 0, x_tail: Node | None = None) -> _Reduced:
    high, low = for_dtype(coefficients.LOG_2, x)
    shifted = fma(x, 1 / _LOG_2, round_shifter(x) + offset)
    k = shifted - (round_shifter(x) + offset)
    head = fma(k, -high, x)
    if x_tail is None:
        return _Reduced(to_bits(shifted), head, k * -low, fma(k, -low, head))
    tail = fma(k, -low, x_tail)
    return _Reduced(to_bits(shifted), head, tail, head + tail)


def _scaled(value: Node, bits: Node) -> Node:
    """Return `value * 2**k`, which must be a normal number. `bits` holds k in its lowest bits."""
    return from_bits(to_bits(value) + to_exponent(bits))


def _saturated(value: Node, x: Node, low: float, high: float) -> Node:
    """Replace `value` by zero for `x < low`, by infinity for `x > high`, and by NaN for NaN."""
    return (x < low).select(0, (x <= high).select(value, x + math.inf))


def exp_in_range(x: Node) -> Node:
    """Compute exp(x), for an `x` whose result is a normal number."""
    bits, _, _, r = _reduce(x)
    return _scaled(horner(r, (1, 1, *for_dtype(coefficients.EXP, x))), bits)


def exp(x: Node) -> Node:
    return _saturated(exp_in_range(x), x, *_EXP_RANGE[x.dtype.itemsize])


def exp2(x: Node) -> Node:
    shifted = x + round_shifter(x)
    r = x - (shifted - round_shifter(x))
    value = horner(r, (1, *for_dtype(coefficients.EXP2, x)))
    info = np.finfo(x.dtype)
    return _saturated(_scaled(value, to_bits(shifted)), x, info.minexp, info.maxexp)


def exp_of_sum(x: Node, x_tail: Node) -> Node:
    """Compute exp(x + x_tail) for a small tail. A representable result comes out exactly."""
    bits, head, tail, r = _reduce(x, 2 * exponent_bias(x), x_tail)
    leading = 1 + head
    value = leading + fma(r * r, polynomial(r, coefficients.EXP), (1 - leading) + head + tail)
    # The tail can decide an overflow, so multiply, by two factors that are both in range.
    half = bits >> 1
    value = value * from_bits(to_exponent(half)) * from_bits(to_exponent(bits - half))
    return (abs(x) < exponent_bias(x)).select(value, (x < 0).select(0, x + math.inf))


def _x_if_tiny(value: Node, x: Node) -> Node:
    """Replace `value` by a tiny `x`, to keep -0.0 and numbers that halving would flush to zero."""
    return (abs(x) < float(np.finfo(x.dtype).eps) ** 2).select(x, value)


def expm1(x: Node) -> Node:
    info = np.finfo(x.dtype)
    bounded = at_most(at_least(x, -info.nmant), (info.maxexp + 0.25) * _LOG_2)
    bits, head, tail, r = _reduce(bounded, exponent_bias(x) - 1)
    scale = from_bits(to_exponent(bits))  # 2**(k - 1), since 2**k can overflow
    rest = fma(r * r, polynomial(r, coefficients.EXP), tail)
    return _x_if_tiny(2 * fma(scale, rest, fma(scale, head, scale - 0.5)), x)


def _hyperbolic(size: Node, sign: int) -> Node:
    """Compute (exp(size) + sign * exp(-size)) / 2, by the addition formula for k log(2) and r."""
    bounded = at_most(size, (np.finfo(size.dtype).maxexp + 1.25) * _LOG_2)
    bits, head, tail, r = _reduce(bounded, exponent_bias(size) - 2)
    rising = from_bits(to_exponent(bits))  # 2**(k - 2), since 2**(k - 1) can overflow
    falling = (sign / 16) / rising
    value, slope = rising + falling, rising - falling
    series, z = for_dtype(coefficients.EXP, size), r * r
    even, odd = z * horner(z, series[::2]), fma(r * z, horner(z, series[1::2]), tail)
    if sign > 0:
        return 2 * (rising + fma(slope, head, fma(value, even, fma(slope, odd, falling))))
    return 2 * (fma(slope, head, value) + fma(value, even, slope * odd))


def sinh(x: Node) -> Node:
    return _x_if_tiny(times_sign(_hyperbolic(abs(x), -1), x), x)


def cosh(x: Node) -> Node:
    return _hyperbolic(abs(x), 1)


def tanh(x: Node) -> Node:
    size, z = abs(x), x * x
    near = fma(size * z, polynomial(z, coefficients.TANH), size)
    far = 1 - 2 / (exp_in_range(at_most(size + size, np.finfo(x.dtype).nmant)) + 1)
    return times_sign((size >= _TANH_SERIES_END).select(far, near), x)
