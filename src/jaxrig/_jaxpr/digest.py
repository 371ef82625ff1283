"""Digests of arrays and jaxprs that hold from process to process. Stored checkpoints hold them.

A value's digest is that of the operation that makes it and of that operation's inputs. So names,
line numbers, dead code, the order of independent steps and `jit` boundaries do not count.
"""

import functools
import hashlib
import re
import types
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxrig._jaxpr.key_arrays import key_bits
from jaxrig._jaxpr.traversal import CALLS, Array, open_inputs, walk

BLOCK_BYTES = 2**22
_DEEPEST_CLOSURE = 6  # a function can close over itself


def join(parts: Iterable[object]) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()


def of_type(aval: Any) -> str:
    return f"{getattr(aval, 'dtype', '')}{getattr(aval, 'shape', '')}"


def of_array(x: Array, dtype: Any = None) -> str:
    """Read in blocks, since it may be a memory map."""
    if isinstance(x, jax.core.Tracer):  # lineax leaves spent ones in its parameters
        return "tracer"
    x = key_bits(x)
    if dtype is None or isinstance(x, jax.Array):
        x = np.atleast_1d(np.asarray(x))
    digest = hashlib.sha256(f"{dtype or x.dtype}{x.shape}".encode())
    rows = max(1, BLOCK_BYTES // max(1, x[:1].nbytes))
    for start in range(0, len(x), rows):
        digest.update(np.asarray(x[start : start + rows], dtype).tobytes())
    return digest.hexdigest()


def of_jaxpr(callee: Any, inputs: Sequence[str] | None = None) -> str:
    """By default its inputs are known by their places."""
    return join(_outputs(callee, inputs or list(map(str, range(len(open_inputs(callee)))))))


def _outputs(callee: Any, inputs: Sequence[str]) -> list[str]:
    return walk(
        callee,
        inputs,
        _results,
        constant=lambda _, value: of_array(value),
        literal=lambda atom: of_array(np.asarray(atom.val, atom.aval.dtype)),
    )


def _results(eqn: JaxprEqn, operands: list[str]) -> list[str]:
    name = eqn.primitive.name
    if (call := CALLS.get(name)) and call.is_digested_inline:
        return _outputs(eqn.params[call.callee], operands)
    if name in ("add", "mul"):
        operands = sorted(operands)
    params = [
        f"{key}={_param(value)}" for key, value in sorted(eqn.params.items()) if key != "name"
    ]
    step = join([name, *params, *operands])
    return [join([step, i, of_type(var.aval)]) for i, var in enumerate(eqn.outvars)]


def _param(value: Any) -> str:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        return of_jaxpr(value)
    if isinstance(value, tuple | list):
        return join(map(_param, value))
    if isinstance(value, set | frozenset):
        return join(sorted(map(_param, value)))
    if hasattr(value, "callback_func"):
        return of_callback(value.callback_func)
    return re.sub(r"0x[0-9a-f]+", "", repr(value))


def of_callback(value: Any, depth: int = 0) -> str:
    """A host callback's code and the constants that it closes over. The rest is out of sight."""
    parts: Sequence[Any] = ()
    match value:
        case str() | bytes():
            return repr(value)
        case int() | float() | complex() | np.generic() | np.ndarray() | jax.Array():
            return of_array(value)
        case types.CodeType():
            parts = (value.co_code, value.co_names, *value.co_consts)
        case types.FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = (value.__code__, *cells, *(value.__defaults__ or ()))
        case functools.partial():
            parts = (value.func, *value.args, *value.keywords.values())
        case tuple():
            parts = value
    if parts and depth < _DEEPEST_CLOSURE:
        return join(of_callback(part, depth + 1) for part in parts)
    return str(getattr(value, "__name__", type(value).__name__))
