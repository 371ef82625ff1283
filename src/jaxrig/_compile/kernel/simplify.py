"""Constant folding and the algebraic identities that hold for every operand, NaN included."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jaxrig._compile.kernel import bounds

Node: TypeAlias = Any  # of `graph`, which calls this module

COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0}
AS_LOGIC = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_NEUTRAL_BOUNDS = {"min": np.inf, "max": -np.inf}

# Where NumPy's result is XLA's. That is enough to resolve every static index.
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
    """A simpler node for an elementwise operation, if there is one."""
    first, last = operands[0], operands[-1]
    if op in AS_LOGIC and dtype.kind == "b":
        return first.then(AS_LOGIC[op], last)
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
    elif last.known is not None and last.known == _NEUTRAL.get(op):
        return first
    elif op in _NEUTRAL_BOUNDS and first.known == _NEUTRAL_BOUNDS[op]:
        return last
    elif op in ("and", "or") and dtype.kind == "b" and last.known is not None:
        return first if last.known == (op == "and") else last
    elif op == "not" and first.op == "not":
        return first.operands[0]
    elif first.dtype.kind in "iu":
        return _of_integers(op, first, last, dtype)
    return None


def _of_integers(op: str, x: Node, y: Node, dtype: Any) -> Node | None:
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
    """`None` for what is left to the back end."""
    if op == "convert" and (values[0].dtype.kind != "f" or dtype.kind == "f"):
        return values[0].astype(dtype)
    if op == "div" and dtype.kind == "f":
        return np.divide(*values)
    if op in ("div", "rem") and dtype.kind in "iu" and np.all(values[1] > 0):
        remainder = np.fmod(*values)
        return remainder if op == "rem" else (values[0] - remainder) // values[1]
    return _FOLDS[op](*values) if op in _FOLDS else None
