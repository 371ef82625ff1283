"""Each elementwise operation as a Triton expression that matches XLA, in edge cases too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrig._compile.kernel.graph import Node

LIBDEVICE = {
    **{
        name: name
        for name in """acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc exp exp2 expm1
        floor fma lgamma log log1p log2 nextafter pow rint rsqrt sin sinh sqrt tan tanh""".split()  # noqa: SIM905
    },
    "erf_inv": "erfinv",
}
"""The functions that both NVIDIA's and AMD's libraries have in both precisions, by primitive."""

_ANY_TYPE = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "abs": "tl.abs({0})",
    "select": "tl.where({0}, {1}, {2})",
}
_FLOAT = {
    "neg": "{0} * -1.0",  # Triton's own minus takes 0.0 to 0.0
    "div": "{0} / {1}",
    "rem": "libdevice.fmod({0}, {1})",
    "max": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "min": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
}
_INTEGER = {
    "neg": "~{0} + 1",
    "max": "tl.where({0} > {1}, {0}, {1})",
    "min": "tl.where({0} < {1}, {0}, {1})",
}
_BOOLEAN = {
    "max": "{0} | {1}",
    "min": "{0} & {1}",
    "lt": "~{0} & {1}",
    "le": "~{0} | {1}",
    "gt": "{0} & ~{1}",
    "ge": "{0} | ~{1}",
}
_SHIFTS = ("shift_left", "shift_right_arithmetic", "shift_right_logical")

NAMES = frozenset((*LIBDEVICE, *_ANY_TYPE, *_FLOAT, *_SHIFTS))


def type_name(dtype: Any) -> str:
    return "tl.int1" if dtype == np.bool_ else f"tl.{np.dtype(dtype).name}"


def constant(value: Any) -> str:
    """Print a NumPy scalar as a tensor. A bare Python float would be rounded to float32."""
    if value.dtype.kind == "f" and (not np.isfinite(value) or (value == 0 and np.signbit(value))):
        return _bitcast(constant(value.view(f"i{value.itemsize}")), value.dtype)
    return f"tl.full([1, 1], {value.item() + 0!r}, {type_name(value.dtype)})"


def expression(node: Node, operands: Sequence[str]) -> str:
    """Print an elementwise node, given the names of its operands."""
    op, source = node.op, node.operands[-1].dtype
    if op in LIBDEVICE:
        return f"libdevice.{LIBDEVICE[op]}({', '.join(operands)})"
    if op == "convert":
        return convert(operands[0], source, node.dtype)
    if op == "bitcast":
        return _bitcast(operands[0], node.dtype)
    if op in _SHIFTS:
        return _shift(node, *operands)
    if op in ("div", "rem") and source.kind != "f":
        return _divide(node, *operands)
    forms = {"f": _FLOAT, "b": _BOOLEAN}.get(source.kind, _INTEGER)
    return (forms.get(op) or _ANY_TYPE[op]).format(*operands)


def reduction(op: str, vector: str, is_real: str, dtype: Any) -> str:
    """Print a reduction of a vector, whose padding repeats its last element.

    `is_real` is false in the padding. A NaN reaches the result of "max" and "min" too, as in XLA.
    """
    if op == "add":
        total = f"tl.sum(tl.where({is_real}, {vector}, 0), 1, keep_dims=True)"
        return f"{total}.to({type_name(dtype)})"
    extreme = f"tl.{op}({vector}, 1, keep_dims=True).to({type_name(dtype)})"
    nans = f" + tl.sum(tl.where({vector} != {vector}, {vector}, 0), 1, keep_dims=True)"
    return extreme + nans if dtype.kind == "f" else extreme


def _bitcast(x: str, dtype: Any) -> str:
    return f"{x}.to({type_name(dtype)}, bitcast=True)"


def convert(x: str, source: Any, dtype: Any) -> str:
    """Print a conversion. From float to integer it saturates, and NaN gives 0."""
    if dtype.kind == "b":
        return f"{x} != 0"
    text = f"{x}.to({type_name(dtype)})"
    if source.kind == "f" and dtype.kind != "f":
        limits = np.iinfo(dtype)
        for test, limit in ((">=", limits.max), ("<=", limits.min)):
            bound, nearest = constant(source.type(limit)), constant(dtype.type(limit))
            text = f"tl.where({x} {test} {bound}, {nearest}, {text})"
        text = f"tl.where({x} != {x}, {constant(dtype.type(0))}, {text})"
    return text


def _shift(node: Node, x: str, count: str) -> str:
    """Print a shift. A count past the width, or a negative one, shifts every bit out."""
    dtype, bits = node.dtype, 8 * node.dtype.itemsize
    is_arithmetic = node.op == "shift_right_arithmetic"
    shift_type = np.dtype(f"{'i' if is_arithmetic else 'u'}{dtype.itemsize}")
    if shift_type != dtype:
        x, count = _bitcast(x, shift_type), _bitcast(count, shift_type)
    symbol, known = "<<" if node.op == "shift_left" else ">>", node.operands[1].known
    text = f"({x} {symbol} {count})"
    if known is None or not 0 <= known < bits:
        beyond = f"{x} >> {constant(shift_type.type(bits - 1))}" if is_arithmetic else f"{x} ^ {x}"
        text = f"tl.where(({count} >= 0) & ({count} < {bits}), {text}, {beyond})"
    return text if shift_type == dtype else _bitcast(text, dtype)


def _divide(node: Node, x: str, y: str) -> str:
    """Print an integer division or remainder, which truncates towards zero.

    As in XLA, `x / 0` has all bits set, `x % 0` is `x`, and the least integer over -1 is itself.
    """
    symbol, dtype = "//" if node.op == "div" else "%", node.dtype
    if (known := node.operands[1].known) is not None and known > 0:
        return f"{x} {symbol} {y}"
    is_unsafe = f"{y} == 0"
    if dtype.kind == "i":
        least = constant(dtype.type(np.iinfo(dtype).min))
        is_unsafe = f"({is_unsafe}) | (({x} == {least}) & ({y} == -1))"
    safe = f"{x} {symbol} tl.where({is_unsafe}, {constant(dtype.type(1))}, {y})"
    return f"tl.where({y} == 0, {constant(~dtype.type(0)) if node.op == 'div' else x}, {safe})"
