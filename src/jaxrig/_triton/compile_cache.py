"""Caches compiled kernels in JAX's compile cache, since jax-triton keeps nothing on disk."""

import contextlib
import dataclasses
import json
import sys
from typing import Any

from jaxrig._config.caching import compile_cache


def enabled() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which jax-triton's compiler uses the cache. Hold `TRITON_LOCK` in it."""
    library: Any = sys.modules.get("jax_triton.triton_lib")
    if (compile_anew := getattr(library, "compile_ttir_inplace", None)) is None:
        return contextlib.nullcontext()

    def compile_once(module: Any, backend: Any, options: Any, target: Any) -> Any:
        if target.backend != "cuda":  # AMD's result is the name of a temporary file
            return compile_anew(module, backend, options, target)
        versions = [sys.modules[name].__version__ for name in ("triton", "jax_triton")]
        key = ["kernel", str(module), backend.hash(), options.hash(), *versions]
        if entry := compile_cache.read_entry(key):
            return library.CompilationResult(**json.loads(entry))
        result = compile_anew(module, backend, options, target)
        fields = dataclasses.asdict(result) | {"ttgir": "", "llir": ""}  # those only serve dumps
        compile_cache.write_entry(key, json.dumps(fields).encode())
        return result

    from unittest import mock  # which takes a sixth of jaxrig's time to import

    return mock.patch.object(library, "compile_ttir_inplace", compile_once)
