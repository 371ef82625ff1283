"""Polynomials, exact products and bit manipulation, from which the functions are built."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrig._compile.kernel.functions.coefficients import Table
from jaxrig._compile.kernel.graph import Node


def fma(a: Node, b: Any, c: Any) -> Node:
    return a.then("fma", b, c)


def two_product(a: Node, b: Node) -> tuple[Node, Node]:
    """The rounded product and its rounding error."""
    product = fma(a, b, 0)  # a back end could fuse a plain product into a later sum
    return product, fma(a, b, -product)


def entry(table: Table, like: Node) -> tuple[float, ...]:
    return table[8 * like.dtype.itemsize]


def horner(x: Node, coefficients: Sequence[float]) -> Node:
    """A polynomial, whose constant term comes first."""
    total = constant(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def polynomial(x: Node, table: Table) -> Node:
    return horner(x, entry(table, x))


def constant(value: float, like: Node) -> Node:
    return like.graph.constant(value, like.dtype)


def at_most(x: Node, bound: float) -> Node:
    """Keeps a NaN, and is cheaper than `minimum`."""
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
    """Negates the value where the sign bit of `x`, a float or its bits, is set."""
    return from_bits(to_bits(value) ^ sign_bit(to_bits(x)))


def rounder(like: Node) -> float:
    """Adding this rounds a small float to an integer, and leaves that in the sum's lowest bits."""
    return 1.5 * 2.0 ** int(np.finfo(like.dtype).nmant)


def exponent_bias(like: Node) -> int:
    return int(np.finfo(like.dtype).maxexp) - 1


def to_exponent(bits: Node) -> Node:
    """Moves the lowest bits to a float's exponent field."""
    return bits << np.finfo(f"f{bits.dtype.itemsize}").nmant
