"""Polynomials, error-free products and bit manipulation, from which the functions are built."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrig._compile.kernel.functions.coefficients import Table
from jaxrig._compile.kernel.graph import Node


def fma(a: Node, b: Any, c: Any) -> Node:
    return a.then("fma", b, c)


def two_product(a: Node, b: Node) -> tuple[Node, Node]:
    """Return the rounded product and its exact rounding error (the TwoProduct algorithm)."""
    product = fma(a, b, 0)  # a back end could fuse a plain product into a later sum
    return product, fma(a, b, -product)


def for_dtype(table: Table, like: Node) -> tuple[float, ...]:
    """Return the row of a table that is for the float type of `like`."""
    return table[8 * like.dtype.itemsize]


def horner(x: Node, coefficients: Sequence[float]) -> Node:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    total = constant(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def polynomial(x: Node, table: Table) -> Node:
    return horner(x, for_dtype(table, x))


def constant(value: float, like: Node) -> Node:
    return like.graph.constant(value, like.dtype)


def at_most(x: Node, bound: float) -> Node:
    """Clamp `x` from above. This keeps a NaN, and is cheaper than `minimum`."""
    return (x > bound).select(bound, x)


def at_least(x: Node, bound: float) -> Node:
    return (x < bound).select(bound, x)


def to_bits(x: Node) -> Node:
    return x.view(f"i{x.dtype.itemsize}")


def from_bits(bits: Node) -> Node:
    return bits.view(f"f{bits.dtype.itemsize}")


def sign_bit(bits: Node) -> Node:
    return bits & np.iinfo(bits.dtype).min


def times_sign(value: Node, x: Node) -> Node:
    """Negate `value` where the sign bit of `x` is set. `x` is a float or a float's bits."""
    return from_bits(to_bits(value) ^ sign_bit(to_bits(x)))


def round_shifter(like: Node) -> float:
    """Return 1.5 * 2**nmant. Adding it to a small `x` leaves `round(x)` in the lowest bits."""
    return 1.5 * 2.0 ** int(np.finfo(like.dtype).nmant)


def exponent_bias(like: Node) -> int:
    return int(np.finfo(like.dtype).maxexp) - 1


def to_exponent(bits: Node) -> Node:
    """Shift an integer's lowest bits into the exponent field of a float."""
    return bits << np.finfo(f"f{bits.dtype.itemsize}").nmant
