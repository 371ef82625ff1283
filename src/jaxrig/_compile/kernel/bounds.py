"""Range analysis of integers by interval arithmetic, which removes most checks of an index."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

Bounds = tuple[int, int]
"""The least and the greatest value that an integer can have."""


@functools.cache
def of_type(dtype: np.dtype[Any]) -> Bounds | None:
    """Return the range of an integer or boolean type, or `None` for a float type."""
    if dtype.kind == "f":
        return None
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def of_result(op: str, operands: Sequence[Any], dtype: np.dtype[Any]) -> Bounds | None:
    """Return the range of a result, given its operands' ranges. Overflow gives the type's range."""
    if (whole := of_type(dtype)) is None or not operands or None in operands:
        return whole
    (a, b), (c, d) = operands[1 if op == "select" else 0], operands[-1]
    match op:
        case "add":
            low, high = a + c, b + d
        case "sub":
            low, high = a - d, b - c
        case "mul":
            low, *_, high = sorted((a * c, a * d, b * c, b * d))
        case "div" if a >= 0 and c > 0:
            low, high = a // d, b // c
        case "rem" if a >= 0 and c > 0:
            low, high = 0, min(b, d - 1)
        case "max":
            low, high = max(a, c), max(b, d)
        case "min":
            low, high = min(a, c), min(b, d)
        case "select" | "convert":
            low, high = min(a, c), max(b, d)
        case _:
            return whole
    return (low, high) if whole[0] <= low and high <= whole[1] else whole


def compare(op: str, x: Bounds, y: Bounds) -> bool | None:
    """Return the outcome of a comparison if the ranges decide it, and otherwise `None`."""
    if op in ("eq", "ne"):
        return op == "ne" if x[1] < y[0] or y[1] < x[0] else None
    if op in ("gt", "le"):
        x, y = y, x
    if x[1] < y[0] or x[0] >= y[1]:
        return (x[1] < y[0]) == (op in ("lt", "gt"))
    return None
