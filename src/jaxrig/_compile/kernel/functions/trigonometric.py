"""Trigonometric functions and their inverses.

Cody-Waite reduction writes an angle as k pi / 2 + r, with an integer k and |r| <= pi / 4, by
subtracting k times each part of pi / 2 in turn. The lowest two bits of k give the quadrant. Huge
angles are left to the C library.
"""

import math
from collections.abc import Sequence

from jaxrig._compile.kernel.functions import coefficients
from jaxrig._compile.kernel.functions.arithmetic import (
    constant,
    fma,
    for_dtype,
    polynomial,
    round_shifter,
    times_sign,
    to_bits,
    two_product,
)
from jaxrig._compile.kernel.graph import Node

# Beyond these, the rounding of x * (2 / pi) could put r outside the range of the polynomials.
_LARGEST_ANGLE = {4: 2.0**16, 8: 2.0**44}


def _quarter_turns(size: Node) -> Node:
    # Not by adding and subtracting `round_shifter`, which XLA would cancel.
    return (size * (2 / math.pi)).then("rint")


def _bit_as_sign(whole: Node, place: int, offset: int = 0) -> Node:
    """Return an integer whose sign bit is bit number `place` of `whole + offset`."""
    return to_bits(whole + (round_shifter(whole) + offset)) << (
        8 * whole.dtype.itemsize - 1 - place
    )


def _library_if_huge(name: str, value: Node, x: Node) -> Node:
    return (abs(x) > _LARGEST_ANGLE[x.dtype.itemsize]).then(f"library_{name}", value, x)


def sinusoid(x: Node, half_pi: Sequence[float], *, is_cosine: bool) -> Node:
    """Compute the sine or cosine of a moderate angle. `half_pi` holds the parts of pi / 2."""
    r = abs(x)
    k = _quarter_turns(r)
    for part in half_pi:
        r = fma(k, -part, r)
    z = r * r
    sine = fma(r * z, polynomial(z, coefficients.SIN), r)
    cosine = fma(z, polynomial(z, coefficients.COS), 1)
    value = (_bit_as_sign(k, 0, is_cosine) < 0).select(cosine, sine)
    sign = _bit_as_sign(k, 1, is_cosine)
    return times_sign(value, sign if is_cosine else sign ^ to_bits(x))


def sin(x: Node) -> Node:
    return _library_if_huge(
        "sin", sinusoid(x, for_dtype(coefficients.HALF_PI, x), is_cosine=False), x
    )


def cos(x: Node) -> Node:
    return _library_if_huge(
        "cos", sinusoid(x, for_dtype(coefficients.HALF_PI, x), is_cosine=True), x
    )


def tan(x: Node) -> Node:
    """Compute tan(r) or -1 / tan(r), in double-word arithmetic as both magnify rounding errors."""
    high, middle, low = for_dtype(coefficients.HALF_PI, x)
    k = _quarter_turns(abs(x))
    exact = fma(k, -high, abs(x))
    step, step_tail = two_product(k, constant(-middle, x))
    r = exact + step
    r_tail = (exact - r) + step + fma(k, -low, step_tail)
    z = r * r
    rest = fma(r * z, polynomial(z, coefficients.TAN), fma(r_tail, z, r_tail))
    tangent = r + rest
    tangent_tail = (r - tangent) + rest
    inverse = -1 / tangent
    inverse = fma(inverse, fma(inverse, tangent_tail, fma(inverse, tangent, 1)), inverse)
    value = (_bit_as_sign(k, 0) < 0).select(inverse, tangent)
    return _library_if_huge("tan", times_sign(value, x), x)


def _arcsine_parts(x: Node) -> tuple[Node, Node, Node]:
    """Reduce the argument of asin to s <= 1/2. Return whether |x| > 1/2, s, and asin(s) - s.

    For |x| > 1/2, s = sqrt((1 - |x|) / 2) and asin |x| = pi / 2 - 2 asin(s). Otherwise s = |x|.
    """
    is_far = abs(x) > 0.5
    z = is_far.select(fma(abs(x), -0.5, 0.5), x * x)
    s = is_far.select(z.then("sqrt"), abs(x))
    return is_far, s, s * z * polynomial(z, coefficients.ASIN)


def asin(x: Node) -> Node:
    high, low, _ = for_dtype(coefficients.HALF_PI, x)
    is_far, s, rest = _arcsine_parts(x)
    head = fma(s, -2, high)
    far = head + fma(rest, -2, fma(s, -2, high - head) + low)
    return times_sign(is_far.select(far, s + rest), x)


def acos(x: Node) -> Node:
    high, low, _ = for_dtype(coefficients.HALF_PI, x)
    is_far, s, rest = _arcsine_parts(x)
    factor = times_sign(is_far.select(2, constant(-1, x)), x)
    turns = is_far.select((x < 0).select(2, constant(0, x)), 1)
    return fma(turns, high, fma(factor, s, fma(factor, rest, turns * low)))


def _offset_arctangent(turns: Node, t: Node) -> Node:
    """Compute turns * pi / 2 + atan(t), for |t| <= 1."""
    high, low, _ = for_dtype(coefficients.HALF_PI, t)
    z = t * t
    return fma(turns, high, t + fma(t * z, polynomial(z, coefficients.ATAN), turns * low))


def atan(x: Node) -> Node:
    is_steep = abs(x) > 1
    turns = is_steep.select(1, constant(0, x))
    return times_sign(_offset_arctangent(turns, is_steep.select(-1 / abs(x), abs(x))), x)


def atan2(y: Node, x: Node) -> Node:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    t = is_steep.select(-run, rise) / is_steep.select(rise, run)
    t = rise.equals(run).select(run.equals(0).select(0, constant(1, x)), t)  # 0 / 0 and inf / inf
    turns = is_steep.select(1, (to_bits(x) < 0).select(2, constant(0, x)))
    return times_sign(_offset_arctangent(turns, times_sign(t, x)), y)
