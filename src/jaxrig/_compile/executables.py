"""Ahead-of-time compilation, and the cache of what was compiled."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import jax.extend
from jax.sharding import Sharding

from jaxrig._support import timeline

P = ParamSpec("P")
T = TypeVar("T")
CompilerOptions = Mapping[str, Any]

_MAX_EXECUTABLES = 128

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Executable:
    """A compiled function, with the memory that it needs."""

    call: Callable[..., Any]
    working_bytes: int
    """The memory that a call allocates on each device, by XLA's analysis, or 0 if there is none."""


def cached(fn: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function in an LRU cache that is cleared with JAX's own caches, or on a restart."""
    wrapper: Any = functools.lru_cache(_MAX_EXECUTABLES)(fn)
    jax.extend.backend.register_backend_cache(wrapper, f"jaxrig's {fn.__name__}")
    return wrapper  # type: ignore[no-any-return]


def build(jitted: Any, arguments: tuple[Any, ...], options: CompilerOptions) -> Executable:
    """Compile a jitted function for these arguments, without the options if XLA refuses them."""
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
    timeline.record("host", "compile", started, time.perf_counter())
    sizes = compiled.memory_analysis()
    working_bytes = sizes.temp_size_in_bytes + sizes.output_size_in_bytes if sizes else 0
    return Executable(compiled, working_bytes)


def struct(aval: Any, sharding: Sharding, lead: tuple[int, ...] = ()) -> jax.ShapeDtypeStruct:
    """Return the type of an argument for `build`, with the axes `lead` before those of `aval`."""
    return jax.ShapeDtypeStruct((*lead, *aval.shape), aval.dtype, sharding=sharding)
