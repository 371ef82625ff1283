"""Calls a native kernel from inside an XLA program, through JAX's foreign function interface.

One handler serves all kernels, since a handler cannot be unregistered. It finds a kernel in a table
by the kernel's digest, so XLA's program holds no address and can be cached.
"""

import collections
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxrig._compile.kernel.program import KernelProgram
from jaxrig._compile.llvm import handler, machine
from jaxrig._compile.llvm.launch import NativeProgram
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array

_TARGET = "jaxrig_native"
_MAX_KERNELS = 2**16

# XLA may start a call after Python has dropped its executable, so the latest kernels are kept.
_recent_entries: collections.deque["_Entry"] = collections.deque(maxlen=256)
_entries: weakref.WeakValueDictionary[bytes, "_Entry"] = weakref.WeakValueDictionary()
_still_running: list[machine.Code] = []
_lock = threading.RLock()  # the garbage collector can retire an entry at any time


class _Entry:
    """A kernel's row in the handler's table, for as long as this object lives."""

    def __init__(self, code: machine.Code) -> None:
        table = _table()
        self.key = np.int64(int.from_bytes(code.digest[:7]) + handler.RETIRED + 1)
        is_free = (table["key"][:-1] <= handler.RETIRED) & (table["calls"][:-1] == 0)
        row = table[np.flatnonzero(is_free)[0]]
        row["address"] = code.address
        with threading.Lock():  # a memory fence
            row["key"] = self.key
        weakref.finalize(self, _retire, row, code).atexit = False


def _retire(row: Any, code: machine.Code) -> None:
    """Free a row of the table. Its code is never freed if a call is still running it."""
    row["key"] = handler.RETIRED
    with _lock:
        if row["calls"]:
            _still_running.append(code)


@functools.cache
def _table() -> np.ndarray:
    """Create the table of kernels and register the handler, on first use."""
    table = np.zeros(_MAX_KERNELS, handler.ROW)
    _still_running.append(code := machine.load(handler.TEXT, "handler"))
    ctypes.c_void_p.from_address(code.address_of("table")).value = table.ctypes.data
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(code.address)))
    return table


def call(
    native: NativeProgram, reference: Callable[..., list[Array]], *inputs: Array
) -> list[Array]:
    """Trace a call of the kernel. `reference` computes the same in JAX, where it cannot run."""
    results: list[Array] = _native_p.bind(*inputs, native=native, reference=reference)
    return results


def _result_types(*inputs: Any, native: NativeProgram, **_: Any) -> list[Any]:
    types, batch = native.program.result_types, inputs[0]
    replicated = jax.sharding.NamedSharding(batch.sharding.mesh, jax.P())
    return [
        batch.update(
            shape=(batch.shape[0], *y.shape), dtype=y.dtype, weak_type=False, sharding=replicated
        )
        for y in types
    ]


def _with_jax(*inputs: Array, reference: Callable[..., list[Array]], **_: Any) -> list[Array]:
    return reference(*inputs)


def _lower(context: Any, *inputs: Any, native: NativeProgram, **params: Any) -> Any:
    """Lower the primitive for a CPU, to an FFI call whose last result is the scratch space."""
    # An exported program may run in another process, which would have no such kernel.
    is_exported = context.module_context.lowering_parameters.for_export
    if is_exported or not _matches_kernel_types(native.program, context.avals_in):
        return mlir.lower_fun(_with_jax)(context, *inputs, **params)
    kernel = native.kernel(context.avals_in[0].shape[0])
    with _lock:
        entry = _entries.get(kernel.code.digest) or _Entry(kernel.code)
        _entries[kernel.code.digest] = entry
        _recent_entries.append(entry)
    context.module_context.add_keepalive(entry)

    def through_ffi(*inputs: Array) -> Sequence[Array]:
        types = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in context.avals_out]
        tables = (x.view(np.uint8) for x in kernel.tables)
        types.append(jax.ShapeDtypeStruct((kernel.scratch_bytes,), np.uint8))
        return jax.ffi.ffi_call(_TARGET, types)(*inputs, *tables, kernel=entry.key)[:-1]

    return mlir.lower_fun(through_ffi)(context, *inputs)


def _matches_kernel_types(program: KernelProgram, inputs: Sequence[Any]) -> bool:
    """Return whether the inputs and results have the dtypes and sizes that the kernel assumes.

    Without x64, JAX narrows a 64-bit array, and the kernel would run past its end.
    """
    sizes = program.input_sizes(inputs[0].shape[0])
    wanted = [(t.dtype, size) for t, size in zip(program.input_types, sizes, strict=True)]
    dtypes = (t.dtype for t in (*program.input_types, *program.result_types))
    is_canonical = all(dtype == jax.dtypes.canonicalize_dtype(dtype) for dtype in dtypes)
    return is_canonical and wanted == [(x.dtype, x.size) for x in inputs]


def _batch(inputs: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    """Batch the primitive as a sequence of calls, since a constant may be a batched input."""
    if any(any(jax.typeof(x).sharding.spec) for x in inputs):  # XLA cannot divide a kernel's call
        results = jax.vmap(params["reference"], tuple(axes))(*inputs)
        return results, [0] * len(results)
    moved = {k: jnp.moveaxis(inputs[k], axis, 0) for k, axis in enumerate(axes) if axis is not None}

    def one(own: dict[int, Array]) -> Any:
        return _native_p.bind(*(own.get(k, x) for k, x in enumerate(inputs)), **params)

    results = jax.lax.map(one, moved)
    return results, [0] * len(results)


_native_p = Primitive(_TARGET)
_native_p.multiple_results = True
_native_p.def_impl(lambda *xs, **params: jax.jit(functools.partial(_native_p.bind, **params))(*xs))
_native_p.def_abstract_eval(_result_types)
mlir.register_lowering(_native_p, mlir.lower_fun(_with_jax))
mlir.register_lowering(_native_p, _lower, platform="cpu")
batching.primitive_batchers[_native_p] = _batch
jax_internals.checkify_as(_native_p, _with_jax)
