"""Runs a launch on the CPU, through Triton's interpreter.

Triton chooses between compiling and interpreting when a function is decorated. This module also
interprets functions that were decorated for the compiler, so the order of imports does not matter.
"""

import contextlib
import dataclasses
import functools
import time
import types
from collections.abc import Iterator, Sequence
from typing import Any, Self
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.language import core  # noqa: F401  (see `_interpreting`)
from triton.runtime import interpreter

from jaxrig._triton import frame
from jaxrig._triton.launches import TRITON_LOCK, Launch


def run(launch: Launch, *arrays: jax.Array) -> Sequence[jax.Array]:
    """Interpret a launch in a host callback. This is the interpreter's `Runner`."""
    # Pass bytes, since the callback's thread does not see a scoped x64 and would narrow the arrays.
    outputs = launch.outputs.values()
    sizes = [jax.ShapeDtypeStruct((x.size * x.dtype.itemsize,), np.uint8) for x in outputs]
    raw = [x.ravel().view(jnp.uint8) for x in arrays]
    results = jax.pure_callback(functools.partial(_on_bytes, launch), sizes, *raw)
    return [y.view(x.dtype).reshape(x.shape) for x, y in zip(outputs, results, strict=True)]


def _on_bytes(launch: Launch, *raw: Any) -> list[Any]:
    inputs = [np.asarray(x).view(like.dtype) for x, like in zip(raw, launch.inputs, strict=True)]
    # A float with all bits set is NaN, so any element that the kernel fails to write shows.
    results = [np.full(x.size * x.dtype.itemsize, 255, np.uint8) for x in launch.outputs.values()]
    typed = zip(results, launch.outputs.values(), strict=True)
    on_numpy(launch, inputs, [y.view(like.dtype) for y, like in typed])
    return results


def on_numpy(launch: Launch, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Interpret a launch on NumPy arrays, writing into `outputs`."""
    with _interpreting():
        interpreter.InterpretedFunction(frame.frame.fn)[launch.grid](
            inputs=tuple(map(_Tensor, inputs)),
            **dict(zip(launch.outputs, map(_Tensor, outputs), strict=True)),
            **launch.unused_outputs,
            **launch.frame_constants(lambda: launch.constants, _clock),
        )


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """Patch Triton so that calling any `triton.jit` function interprets it."""

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _rewritten(function.fn)(*args, **kwargs)

    def as_method(function: Any, tensor: Any, owner: Any = None) -> Any:
        return function if tensor is None else types.MethodType(function, tensor)

    patch = mock.patch.multiple(triton.JITFunction, create=True, __call__=call, __get__=as_method)
    # Checking integers for overflow takes a third of the time, and acts only in debug mode.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    unchecked = mock.patch.object(builder, "options", options)
    with TRITON_LOCK, patch, unchecked, np.errstate(all="ignore"):  # masked lanes may divide by 0
        # This patches the language modules among a function's globals. `tl.sum` and its like use
        # `core`, which a kernel's module does not import.
        language = interpreter._patch_lang(call)
        try:
            yield
        finally:
            language.restore()


@functools.cache
def _rewritten(source: Any) -> Any:
    return interpreter.InterpretedFunction(source).rewrite()


def _clock() -> tuple[Any, int]:
    return tl.full((), time.perf_counter_ns(), tl.int64), 0


class _Tensor:
    """A NumPy array with as much of a PyTorch tensor's interface as the interpreter uses."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._array, self.dtype = array, array.dtype.name

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def _itself(self, *_: Any, **__: Any) -> Self:
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _itself
