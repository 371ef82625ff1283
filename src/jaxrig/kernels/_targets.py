"""`target`: a GPU to lower or compile for, which need not be here."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxrig._config import state
from jaxrig._support.type_aliases import PyTree
from jaxrig._triton import gpus
from jaxrig._triton.launches import GpuType
from jaxrig.kernels import _primitive


@dataclasses.dataclass(frozen=True)
class Target(GpuType):
    """A GPU's `platform` and `architecture`, as `target` yields them."""

    def compile(self, fn: Callable[..., PyTree], *args: PyTree) -> list[dict[str, Any]]:
        """Compile each Triton launch in `fn(*args)`. This needs Triton, but no GPU and no plugin.

        Args:
            fn: a function that calls kernels.
            *args: its arguments. A `jax.ShapeDtypeStruct` may stand for an array.

        Returns:
            For each launch, its code by stage: "ttir", "ttgir", and "ptx" or "amdgcn" among others.

        Examples:
            >>> with jaxrig.kernels.target("cuda", 90) as gpu:
            ...     (code,) = gpu.compile(jaxrig.kernels.cstat, jnp.ones(100), jnp.ones(100))
            >>> "sm_90" in code["ptx"]
            True
        """
        with _target_scope(self), state.scope({"kernels": "triton"}):
            return _primitive.compile_all(jax.make_jaxpr(fn)(*args).jaxpr, self)


def target(platform: str, architecture: int | str) -> contextlib.AbstractContextManager[Target]:
    """Take the Triton path for a GPU that need not be here, unchecked and untuned.

    Args:
        platform: "cuda" or "rocm".
        architecture: a compute capability such as 90, or an architecture such as "gfx942".

    Returns:
        A context manager that yields the `Target`. It applies to what is traced inside it.

    Examples:
        >>> with jaxrig.kernels.target("cuda", "sm_90") as gpu:
        ...     print(gpu.platform, gpu.architecture)
        cuda 90
    """
    text = str(architecture).strip().lower()
    if platform == "cuda" and (found := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", text)):
        return _target_scope(Target(platform, int(found[1] + found[2])))
    if platform == "rocm" and re.fullmatch(r"gfx[0-9a-f]+", text):
        return _target_scope(Target(platform, text))
    raise ValueError(
        f"target({platform!r}, {architecture!r}) names no GPU. Give 'cuda' and a compute "
        "capability such as 90, or 'rocm' and an architecture such as 'gfx942'."
    )


@contextlib.contextmanager
def _target_scope(gpu: Target) -> Iterator[Target]:
    """Set the GPU to lower for, and make it part of jit's cache keys."""
    token = gpus.target.set(gpu)
    try:
        with _jit_key()(gpu):
            yield gpu
    finally:
        gpus.target.reset(token)


# Making a user context in effect empties jit's caches, so it is made only once `target` is used.
_jit_key = functools.cache(jax.make_user_context)
