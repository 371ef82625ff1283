"""Digests of arrays and jaxprs that are the same in every process. Stored checkpoints hold them.

A jaxpr is hashed as a Merkle DAG: a value's digest is that of the operation that makes it and of
that operation's inputs. So names, line numbers, dead code, the order of independent steps and `jit`
boundaries do not count.
"""

import functools
import hashlib
import re
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
import xxhash
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxrig._jaxpr.key_arrays import key_bits
from jaxrig._jaxpr.traversal import (
    CALLS,
    open_inputs,
    split_loop_operands,
    split_scan_operands,
    walk,
)
from jaxrig._support.type_aliases import Array

BLOCK_BYTES = 2**22
DEEPEST_CODE = 6

OfCallback = Callable[[Any], str]
"""A function that returns the digest of a host callback."""


def join(parts: Iterable[object]) -> str:
    """Return the digest of a sequence of parts, each taken as a string."""
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()


def of_type(aval: Any) -> str:
    return f"{getattr(aval, 'dtype', '')}{getattr(aval, 'shape', '')}"


def of_array(x: Array, dtype: Any = None, length: int | None = None) -> str:
    """Return the digest of an array, or of its first `length` rows, reading a block at a time."""
    if isinstance(x, jax.core.Tracer):  # lineax leaves leaked tracers in its parameters
        return "tracer"
    x = key_bits(x)
    if dtype is None or isinstance(x, jax.Array):
        x = np.atleast_1d(np.asarray(x))
    length = len(x) if length is None else length
    digest = hashlib.sha256(f"{dtype or x.dtype}{(length, *x.shape[1:])}".encode())
    rows = max(1, BLOCK_BYTES // max(1, x[:1].nbytes))
    for start in range(0, length, rows):
        digest.update(np.asarray(x[start : min(start + rows, length)], dtype).tobytes())
    return digest.hexdigest()


class Number(str):
    """The digest of one number, which also holds that number so that it can be converted."""

    value: np.ndarray

    @classmethod
    def digest_of(cls, x: Array, otherwise: str) -> str:
        """Return an array's digest `otherwise`, as a `Number` if the array is one real number."""
        if x.shape or getattr(x.dtype, "kind", None) not in ("b", "i", "u", "f"):
            return otherwise
        number = cls(otherwise)
        number.value = np.asarray(x)
        return number

    @property
    def untyped_digest(self) -> str:
        """A digest that is the same for equal numbers of any type."""
        value = self.value.item()
        return str(int(value) if float(value).is_integer() else value)

    def converted(self, dtype: Any) -> str | None:
        """Return the digest of the number as `dtype`, or `None` unless that is exact or rounds."""
        with np.errstate(all="ignore"):
            new = self.value.astype(dtype)
        keeps_value = new.dtype.kind == "f" or new == self.value
        return Number.digest_of(new, of_array(new)) if keeps_value else None


def checksum(x: np.ndarray) -> int:
    """Return the xxHash of an array's bytes, which is many times faster than `of_array`."""
    if x.flags.f_contiguous:
        x = x.T
    if x.flags.c_contiguous:
        return xxhash.xxh3_128_intdigest(x.reshape(-1).view(np.uint8).data)
    # Read a broadcast axis only once.
    x = x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]
    found, rows = xxhash.xxh3_128(), max(1, BLOCK_BYTES // max(1, x[:1].nbytes))
    for start in range(0, len(x), rows):
        found.update(x[start : start + rows].tobytes())
    return found.intdigest()


def of_constant(value: Any, depth: int = 0) -> str:
    """Return the digest of a code object, or of one of its constants."""
    if isinstance(value, str | bytes):
        return repr(value)
    if isinstance(value, int | float | complex | np.generic | np.ndarray | jax.Array):
        return of_array(value)
    if isinstance(value, types.CodeType):
        value = (value.co_code, value.co_names, *value.co_consts)
    if isinstance(value, tuple) and value and depth < DEEPEST_CODE:
        return join(of_constant(part, depth + 1) for part in value)
    return str(getattr(value, "__name__", type(value).__name__))


def of_jaxpr(
    callee: Any,
    of_callback: OfCallback,
    inputs: Sequence[str] | None = None,
    *,
    folds_conversions: bool = False,
) -> str:
    """Return the digest of what a jaxpr computes.

    `inputs` gives the digests of its inputs, which by default are their positions. With
    `folds_conversions`, weak types do not count, nor does the type that a `Number` had before it
    was converted.
    """
    of_inner = functools.partial(
        of_jaxpr, of_callback=of_callback, folds_conversions=folds_conversions
    )
    ignored = ("name", "weak_type") if folds_conversions else ("name",)

    def outputs(callee: Any, inputs: Sequence[str]) -> list[str]:
        return walk(
            callee,
            inputs,
            results,
            constant=lambda _, value: of_array(value),
            literal=lambda atom: of_array(np.asarray(atom.val, atom.aval.dtype)),
        )

    def results(eqn: JaxprEqn, operands: list[str]) -> list[str]:
        name = eqn.primitive.name
        if (call := CALLS.get(name)) and call.is_digested_inline:
            return outputs(eqn.params[call.callee], operands)
        if folds_conversions and (folded := _folded_conversion(eqn, operands)):
            return [folded]
        if folds_conversions and name in ("cond", "scan", "while"):
            step = join([name, *_control_flow_parts(eqn, operands, outputs)])
        else:
            params = [
                f"{key}={_of_param(value, of_inner, of_callback)}"
                for key, value in sorted(eqn.params.items())
                if key not in ignored
            ]
            step = join(
                [name, *params, *(sorted(operands) if name in ("add", "mul") else operands)]
            )
        return [join([step, i, of_type(var.aval)]) for i, var in enumerate(eqn.outvars)]

    return join(outputs(callee, inputs or list(map(str, range(len(open_inputs(callee)))))))


def _control_flow_parts(
    eqn: JaxprEqn, operands: list[str], outputs: Callable[[Any, Sequence[str]], list[str]]
) -> list[object]:
    """Return the parts of a branch's or loop's digest, whatever the order of its constants."""
    params = eqn.params
    if eqn.primitive is jax.lax.cond_p:
        return [operands[0], *(outputs(branch, operands[1:]) for branch in params["branches"])]
    # The carry's names hold the digests of all operands, so they differ from an outer loop's.
    names = [join([i, *sorted(operands)]) for i in range(len(operands))]
    if eqn.primitive is jax.lax.while_p:
        test_consts, body_consts, start = split_loop_operands(eqn, operands)
        state = names[: len(start)]
        test = outputs(params["cond_jaxpr"], [*test_consts, *state])
        return [start, test, outputs(params["body_jaxpr"], [*body_consts, *state])]
    consts, start, xs = split_scan_operands(eqn, operands)
    step = outputs(params["jaxpr"], [*consts, *names[: len(start) + len(xs)]])
    return [start, xs, step, params["length"], params["reverse"]]


def _folded_conversion(eqn: JaxprEqn, operands: list[str]) -> str | None:
    """Return the digest of a cast that does nothing or casts a known number, or else `None`."""
    if eqn.primitive is not jax.lax.convert_element_type_p:
        return None
    (operand,), old, new = operands, eqn.invars[0].aval, eqn.outvars[0].aval
    if of_type(old) == of_type(new):
        return operand
    return operand.converted(eqn.params["new_dtype"]) if isinstance(operand, Number) else None


def _of_param(value: Any, of_inner: Callable[[Any], str], of_callback: OfCallback) -> str:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        return of_inner(value)
    if isinstance(value, tuple | list | set | frozenset):
        parts = [_of_param(part, of_inner, of_callback) for part in value]
        return join(parts if isinstance(value, tuple | list) else sorted(parts))
    if hasattr(value, "callback_func"):
        return of_callback(value.callback_func)
    return re.sub(r"0x[0-9a-f]+", "", repr(value))
