"""Constant folding and algebraic simplification.

Each identity also holds for NaNs and infinities, so `0 * x` is folded only for integers.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jaxrig._compile.kernel import bounds

Node: TypeAlias = Any  # `graph.Node`, whose import would be circular

COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))

_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0}
_LEFT_IDENTITIES = {"min": np.inf, "max": -np.inf}
ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}

# The operations for which NumPy gives XLA's result. They suffice to resolve every static index.
_FOLDS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{op: getattr(operator, op) for op in COMPARISONS},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "max": np.maximum,
    "min": np.minimum,
    "select": np.where,
}


def simplify(op: str, operands: tuple[Node, ...], dtype: Any) -> Node | None:
    """Return a simpler node for an elementwise operation, or `None` if there is none."""
    first, last = operands[0], operands[-1]
    if op in ON_BOOLEANS and dtype.kind == "b":
        return first.then(ON_BOOLEANS[op], last)
    if all(x.op == "constant" for x in operands):
        with np.errstate(all="ignore"):
            if (value := _fold(op, [x.detail for x in operands], dtype)) is not None:
                return first.graph.constant(value, dtype)
    if op == "select":
        if first.known is not None or operands[1] is last:
            return operands[1 if first.known else 2]
        if last.op == "key":
            words = zip(operands[1].operands, last.operands, strict=True)
            return first.graph.apply("key", *(first.select(*pair) for pair in words))
    elif last.known is not None and last.known == _RIGHT_IDENTITIES.get(op):
        return first
    elif op in _LEFT_IDENTITIES and first.known == _LEFT_IDENTITIES[op]:
        return last
    elif op in ("and", "or") and dtype.kind == "b" and last.known is not None:
        return first if last.known == (op == "and") else last
    elif op == "not" and first.op == "not":
        return first.operands[0]
    elif first.dtype.kind in "iu":
        return _simplify_integers(op, first, last, dtype)
    return None


def _simplify_integers(op: str, x: Node, y: Node, dtype: Any) -> Node | None:
    """Simplify an operation on integers, by their ranges and by reassociating constants."""
    assert x.bounds is not None
    assert y.bounds is not None
    if op in COMPARISONS:
        outcome = op in ("eq", "le", "ge") if x is y else bounds.compare(op, x.bounds, y.bounds)
        return None if outcome is None else x.graph.constant(outcome)
    if op in ("max", "min") and (x.bounds[1] <= y.bounds[0] or y.bounds[1] <= x.bounds[0]):
        return x if (x.bounds[1] <= y.bounds[0]) == (op == "min") else y
    if op == "convert" and x.op == "convert" and x.operands[0].dtype == dtype:
        is_lossless = dtype.kind in "iu" and dtype.itemsize <= x.dtype.itemsize
        return x.operands[0] if is_lossless else None
    if y.known is None:
        return None
    if op == "mul" and y.known == 0:
        return y
    if op == "rem" and x.bounds[0] >= 0 and x.bounds[1] < y.known:
        return x
    if op == "sub":
        return x + -y
    if op == "add" and x.op == "add" and x.operands[1].known is not None:
        return x.operands[0] + (x.operands[1] + y)
    return None


def _fold(op: str, values: list[Any], dtype: Any) -> Any:
    """Evaluate an operation on constants, or return `None` if NumPy might differ from XLA."""
    if op == "convert" and (values[0].dtype.kind != "f" or dtype.kind == "f"):
        return values[0].astype(dtype)
    if op == "div" and dtype.kind == "f":
        return np.divide(*values)
    if op in ("div", "rem") and dtype.kind in "iu" and np.all(values[1] > 0):
        remainder = np.fmod(*values)
        return remainder if op == "rem" else (values[0] - remainder) // values[1]
    return _FOLDS[op](*values) if op in _FOLDS else None
