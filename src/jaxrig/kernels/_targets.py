"""`target`: a GPU to lower or compile for, which need not be here."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxrig._config import state
from jaxrig._triton import gpus
from jaxrig._triton.launches import GpuType
from jaxrig.kernels import _primitive


@dataclasses.dataclass(frozen=True)
class Target(GpuType):
    """A GPU's `platform` and `architecture`, as `target` yields them."""

    def compile(self, fn: Callable[..., Any], *args: Any) -> list[dict[str, Any]]:
        """Compile each Triton launch in `fn(*args)`, and return its code at every stage.

        The stages include "ttir", "ttgir", and "ptx" or "amdgcn". An argument may be a
        `jax.ShapeDtypeStruct`. This needs no GPU and no plugin.
        """
        with _aiming_at(self), state.scope({"kernels": "triton"}):
            return _primitive.compile_all(jax.make_jaxpr(fn)(*args).jaxpr, self)


def target(platform: str, architecture: int | str) -> contextlib.AbstractContextManager[Target]:
    """Take the Triton path for this GPU, unchecked and untuned, in what is traced in the block.

    As in `target("cuda", 90)` or `target("rocm", "gfx942")`.
    """
    text = str(architecture).strip().lower()
    if platform == "cuda" and (found := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", text)):
        return _aiming_at(Target(platform, int(found[1] + found[2])))
    if platform == "rocm" and re.fullmatch(r"gfx[0-9a-f]+", text):
        return _aiming_at(Target(platform, text))
    raise ValueError(
        f"target({platform!r}, {architecture!r}) names no GPU. Give 'cuda' and a compute "
        "capability such as 90, or 'rocm' and an architecture such as 'gfx942'."
    )


@contextlib.contextmanager
def _aiming_at(gpu: Target) -> Iterator[Target]:
    token = gpus.target.set(gpu)
    try:
        with _jit_key()(gpu):
            yield gpu
    finally:
        gpus.target.reset(token)


# A new context empties jit's caches in effect, so only those who use `target` make it.
_jit_key = functools.cache(jax.make_user_context)
