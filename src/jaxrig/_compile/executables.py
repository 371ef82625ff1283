"""Compiling ahead of time, and keeping what was compiled."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import jax.extend
from jax.sharding import Sharding

from jaxrig import _timeline

P = ParamSpec("P")
T = TypeVar("T")
CompilerOptions = Mapping[str, Any]

_MOST_EXECUTABLES = 128

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Executable:
    call: Callable[..., Any]
    working_bytes: int
    """What one call allocates on each device, by XLA's analysis; 0 if the platform has none."""


def cached(fn: Callable[P, T]) -> Callable[P, T]:
    """Keep the latest results, until JAX clears its own caches or restarts."""
    keeper: Any = functools.lru_cache(_MOST_EXECUTABLES)(fn)
    jax.extend.backend.register_backend_cache(keeper, f"jaxrig's {fn.__name__}")
    return keeper  # type: ignore[no-any-return]


def build(jitted: Any, arguments: tuple[Any, ...], options: CompilerOptions) -> Executable:
    started = time.perf_counter()
    lowered = jitted.lower(*arguments)
    try:
        compiled = lowered.compile(dict(options) or None)
    except jax.errors.JaxRuntimeError as error:
        if not options:
            raise
        # Options come and go between releases, and some fail on some programs.
        logger.info("Compiling without %s, which XLA refused: %s", dict(options), error)
        compiled = lowered.compile()
    _timeline.record("host", "compile", started, time.perf_counter())
    sizes = compiled.memory_analysis()
    return Executable(
        compiled, sizes.temp_size_in_bytes + sizes.output_size_in_bytes if sizes else 0
    )


def struct(aval: Any, sharding: Sharding, lead: tuple[int, ...] = ()) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*lead, *aval.shape), aval.dtype, sharding=sharding)
