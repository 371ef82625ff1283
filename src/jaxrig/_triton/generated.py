"""Loads a Triton kernel from generated source, which is in no file."""

import functools
import hashlib
import linecache
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from jaxrig._triton.launches import TRITON_LOCK

_COMPOSED: dict[str, Callable[..., Any]] = {
    "fma": lambda x, y, z: x * y + z,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x)),  # as C's is
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@functools.lru_cache(128)
def load(source: str, *, is_interpreted: bool) -> Any:
    """Execute the source as a module, and return the kernel `fused` that it defines."""
    name = f"jaxrig_fused_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    file, module = f"<{name}>", types.ModuleType(name)
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # Triton reads it
    with TRITON_LOCK:
        exec(compile(source, file, "exec"), vars(module))
    if is_interpreted:
        vars(module)["libdevice"] = _InterpretedLibdevice()
    return module.fused


class _InterpretedLibdevice:
    """A `libdevice` made of NumPy's and SciPy's functions, since the interpreter has none."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        fn = _COMPOSED.get(name) or getattr(scipy.special if name.startswith("erf") else np, name)

        def on_tensors(*tensors: Any) -> Any:
            result, element = fn(*(x.handle.data for x in tensors)), tensors[0].dtype
            handle = TensorHandle(result.astype(tensors[0].handle.data.dtype), element)
            return tl.tensor(handle, tl.block_type(element, list(result.shape)))

        vars(on_tensors)["__triton_builtin__"] = True  # a kernel may name no other function
        return on_tensors
