"""Rules for elementwise primitives, in terms of the operations that the back ends have."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.lax import RoundingMethod

from jaxrig._compile.kernel.graph import Node, Unsupported

# The Bernoulli numbers B(2), B(4), ...
_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]
_BERNOULLI += [43867 / 798, -174611 / 330, 854513 / 138, -236364091 / 2730]
_TERMS_BEFORE_SERIES = 10
_LARGEST_EXPANDED_POWER = 4


def _select_n(which: Node, *cases: Node, **_: Any) -> Node:
    if which.dtype == bool:
        return which.select(cases[-1], cases[0])
    chosen = cases[0]
    for k, case in enumerate(cases[1:], 1):
        chosen = (which >= k).select(case, chosen)
    return chosen


def _integer_pow(x: Node, *, y: int) -> Node:
    """Raise `x` to a constant integer power, by repeated squaring."""
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else x.graph.constant(1, x.dtype)
    return _integer_pow(x * x, y=y // 2) * _integer_pow(x, y=y % 2)


def _pow(x: Node, y: Node) -> Node:
    """Expand a small constant power, such as `r ** -1.5`, to avoid the costly general `pow`."""
    if y.known is None or not abs(y.known) <= _LARGEST_EXPANDED_POWER:
        return x.then("pow", y.astype(x.dtype))
    whole, fraction = divmod(abs(float(y.known)), 1)
    if y.known < 0 and not whole and fraction != 0.5:  # saves a division
        return x.equals(-math.inf).select(0, _fractional_power(x, -fraction))
    power = _integer_pow(x, y=int(whole))
    if fraction:
        root = x.then("sqrt") if fraction == 0.5 else _fractional_power(x, fraction)
        power = x.equals(-math.inf).select(math.inf, abs(power * root))
    return 1 / power if y.known < 0 else power


def _fractional_power(x: Node, y: float) -> Node:
    """Return `exp(y * log(x))` for -1 < y < 1, with the exponent of `x` split off for accuracy."""
    info, bits = np.finfo(x.dtype), x.view(f"i{x.dtype.itemsize}")
    bias, is_normal = info.maxexp - 1, (x >= info.tiny) & (x < math.inf)
    exponent = is_normal.select((bits >> info.nmant) - bias, 0)
    mantissa = (bits - (exponent << info.nmant)).view(x.dtype)
    head = math.ldexp(math.floor(math.ldexp(y, info.nmant - info.nexp)), info.nexp - info.nmant)
    twos = exponent.astype(np.int32).astype(x.dtype)  # its product with `head` is exact
    whole = (twos * head).then("rint")
    rest: Node = y * mantissa.then("log") + (twos * head - whole + twos * (y - head)) * math.log(2)
    scale: Node = (whole.astype(np.int32).astype(bits.dtype) + bias) << info.nmant
    return rest.then("exp") * scale.view(x.dtype)


def _sign(x: Node) -> Node:
    if x.dtype.kind == "u":
        return x.minimum(1)
    return (x > 0).select(1, (x < 0).select(-1, x))


def _round(x: Node, *, rounding_method: RoundingMethod) -> Node:
    nearest = x.then("rint")
    if rounding_method == RoundingMethod.TO_NEAREST_EVEN:
        return nearest
    return abs(x - nearest).equals(0.5).select(x + _sign(x) * 0.5, nearest)


def _bitcast(x: Node, *, new_dtype: Any) -> Node:
    if x.dtype.itemsize != np.dtype(new_dtype).itemsize:
        raise Unsupported("a view of another width")
    return x.view(new_dtype)


def _reduce_precision(x: Node, *, exponent_bits: int, mantissa_bits: int) -> Node:
    """Accept a `reduce_precision` that changes nothing, as those from `jax.checkpoint` do."""
    if exponent_bits < np.finfo(x.dtype).nexp or mantissa_bits < np.finfo(x.dtype).nmant:
        raise Unsupported("rounding to fewer bits")
    return x


def total_order(x: Node) -> Node:
    """Map a float to an integer in IEEE 754's total order, where -0.0 < 0.0 and inf < NaN."""
    if x.dtype.kind != "f":
        return x
    bits = x.view(f"i{x.dtype.itemsize}")
    return (bits < 0).select(bits ^ np.iinfo(bits.dtype).max, bits)


def _negated_if_odd(whole: Node, value: Node) -> Node:
    half = whole * 0.5
    return half.equals(half.then("floor")).select(value, -value)


def _sinpi(x: Node, **_: Any) -> Node:
    whole = x.then("rint")
    return _negated_if_odd(whole, ((x - whole) * math.pi).then("sin"))


def _cospi(x: Node, **_: Any) -> Node:
    whole = x.then("rint")
    return _negated_if_odd(whole, ((0.5 - abs(x - whole)) * math.pi).then("sin"))


def _is_pole(x: Node) -> Node:
    return (x <= 0) & x.equals(x.then("floor"))


def _digamma(x: Node) -> Node:
    """Compute digamma by reflection, the upward recurrence, and then the asymptotic series."""
    is_reflected = x < 0
    z = is_reflected.select(1 - x, x)
    leading = sum(1 / (z + k) for k in range(_TERMS_BEFORE_SERIES))
    z += _TERMS_BEFORE_SERIES
    series: Any = 0
    for k in range(8, 0, -1):
        series = (series + _BERNOULLI[k - 1] / (2 * k)) * (1 / (z * z))
    value = z.then("log") - 0.5 / z - series - leading
    value = is_reflected.select(value - math.pi * _cospi(x) / _sinpi(x), value)
    return _is_pole(x).select(x.equals(0).select(-1 / x, math.nan), value)


def _zeta(s: Node, q: Node) -> Node:
    """Compute the Hurwitz zeta function by the Euler-Maclaurin formula."""
    value: Any = sum((q + k).then("pow", -s) for k in range(_TERMS_BEFORE_SERIES))
    z = q + _TERMS_BEFORE_SERIES
    power = z.then("pow", -s)
    factor = power * s / z
    tail = power * (z / (s - 1) + 0.5)
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail += factor * (bernoulli / math.factorial(2 * k))
        factor *= (s + (2 * k - 1)) * (s + 2 * k) / (z * z)
    value = power.equals(0).select(value, value + tail)
    is_whole, is_even = s.equals(s.then("floor")), (s * 0.5).equals((s * 0.5).then("floor"))
    value = ((s < 1) | ((q <= 0) & ~is_whole)).select(math.nan, value)
    value = _is_pole(q).select(is_even.select(math.inf, value * math.nan), value)
    return s.equals(1).select(math.inf, abs(s).equals(math.inf).select(math.nan, value))


def _polygamma(order: Node, x: Node) -> Node:
    """Compute polygamma(n, x) = (-1)**(n + 1) n! zeta(n + 1, x)."""
    value = -_negated_if_odd(order, (order + 1).then("lgamma").then("exp") * _zeta(order + 1, x))
    value = order.equals(0).select(_digamma(x), value)
    return ((order < 0) | order.differs(order.then("floor"))).select(math.nan, value)


def _cbrt(x: Node) -> Node:
    root = _sign(x) * abs(x).then("pow", 1 / 3)  # a Newton step makes up for the rounding of 1/3
    return (x.equals(0) | x.equals(root)).select(x, root - (root - x / (root * root)) / 3)


def _population_count(x: Node) -> Node:
    """Count the set bits, by adding neighbouring groups that double in width each time."""
    bits, width = 8 * x.dtype.itemsize, 1
    while width < bits:
        mask = (2**bits - 1) // (2**width + 1)
        x = (x & mask) + ((x >> width) & mask)
        width *= 2
    return x


def _leading_zeros(x: Node) -> Node:
    """Count the leading zeros, by setting every bit below the highest and counting the rest."""
    for power in range(x.dtype.itemsize.bit_length() + 2):
        x |= x >> 2**power
    return _population_count(~x)


def _over_pi(op: str, *operands: Node, **_: Any) -> Node:
    return operands[0].then(op, *operands[1:]) / math.pi


def _equals(x: Node, y: Node) -> Node:
    if x.op != "key":
        return x.equals(y)
    return x.operands[0].equals(y.operands[0]) & x.operands[1].equals(y.operands[1])


def _mul(x: Node, y: Node, *, out_dtype: Any = None) -> Node:
    return x.astype(out_dtype or x.dtype) * y.astype(out_dtype or y.dtype)


# A rule takes a node for each operand, and the primitive's parameters as keywords.
RULES: dict[str, Callable[..., Node]] = {
    "add_any": Node.__add__,
    "bitcast_convert_type": _bitcast,
    "clamp": lambda low, x, high: x.maximum(low).minimum(high),
    "convert_element_type": lambda x, new_dtype, **_: x.astype(new_dtype),
    "eq": _equals,
    "fmuladd": lambda x, y, z: x * y + z,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < math.inf,
    "mul": _mul,
    "ne": lambda x, y: ~_equals(x, y) if x.op == "key" else x.differs(y),
    "pow": _pow,
    "reduce_precision": _reduce_precision,
    "round": _round,
    "select_n": _select_n,
    "sign": _sign,
    "square": lambda x: x * x,
    "eq_to": lambda x, y: total_order(x).equals(total_order(y)),
    "le_to": lambda x, y: total_order(x) <= total_order(y),
    "lt_to": lambda x, y: total_order(x) < total_order(y),
    "sinpi": _sinpi,
    "cospi": _cospi,
    "tanpi": lambda x, **_: _sinpi(x) / _cospi(x),
    **{f"{op}pi": functools.partial(_over_pi, op) for op in ("acos", "asin", "atan", "atan2")},
}

FALLBACKS: dict[str, Callable[..., Node]] = {
    "cbrt": _cbrt,
    "clz": _leading_zeros,
    "population_count": _population_count,
    "digamma": _digamma,
    "polygamma": _polygamma,
    "zeta": _zeta,
}
"""The rules for primitives that a back end may have natively. They take no parameters."""
