"""The executables of a program, compiled once and shared by all equal programs."""

import contextvars
import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.extend
import jax.numpy as jnp
import jaxlib.version
import numpy as np
from jax import lax
from jax.sharding import Sharding

from jaxrig import _timeline
from jaxrig._config import state
from jaxrig._hardware import cpu
from jaxrig._hardware.devices import Device
from jaxrig._parallel import memory, meshes
from jaxrig._parallel.inputs import Array
from jaxrig._parallel.program import Program

P = ParamSpec("P")
T = TypeVar("T")
CompilerOptions = tuple[tuple[str, Any], ...]

_MOST_EXECUTABLES = 128
# Before fusing, that is, so that those of `tuning` would do nothing.
_DROPS_BARRIERS_EARLY = jaxlib.version.__version_info__ < (0, 11)

hurried = contextvars.ContextVar("hurried", default=False)
"""Set around a job that runs so briefly that optimising it would cost more than it saves."""

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Executable:
    call: Callable[..., Any]
    working_bytes: int
    compile_seconds: float
    settled: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    """The batch sizes that timing found best for the jobs that began with this executable."""


def cached(fn: Callable[P, T]) -> Callable[P, T]:
    """Keep the latest results, until JAX clears its own caches or restarts."""
    keeper: Any = functools.lru_cache(_MOST_EXECUTABLES)(fn)
    jax.extend.backend.register_backend_cache(keeper, f"jaxrig's {fn.__name__}")
    return keeper  # type: ignore[no-any-return]


def options_for(program: Program, device: Device) -> CompilerOptions:
    options: dict[str, Any] = {}
    is_deterministic = state.current("deterministic")
    if device.platform == "cpu" and state.current("compiler_tuning"):
        if "avx512f" in cpu.features():
            options["xla_cpu_prefer_vector_width"] = 512
        if hurried.get():
            options["xla_backend_optimization_level"] = 0
        has_barrier = "optimization_barrier" in program.cost.primitives
        if has_barrier and _DROPS_BARRIERS_EARLY and not is_deterministic:
            options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if device.platform == "gpu" and is_deterministic:
        options["xla_gpu_exclude_nondeterministic_ops"] = True
    return tuple(item for item in options.items() if item[0] not in os.environ.get("XLA_FLAGS", ""))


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
    ended = time.perf_counter()
    _timeline.record("host", "compile", started, ended)
    return Executable(compiled, memory.working_bytes(compiled), ended - started)


def struct(aval: Any, sharding: Sharding, lead: tuple[int, ...] = ()) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*lead, *aval.shape), aval.dtype, sharding=sharding)


@cached
def prologue(program: Program, device: Device, options: CompilerOptions) -> Executable:
    here = meshes.on_all((device,))
    inputs = tuple(struct(var.aval, here) for var in program.prologue.invars)
    return build(jax.jit(program.run_prologue, out_shardings=here), inputs, options)


@cached
def chunk(
    program: Program,
    backend: str,
    devices: tuple[Device, ...],
    sizes: tuple[int, int],
    common_shardings: tuple[Sharding, ...],
    options: CompilerOptions,
) -> Executable:
    """`_leading_items` for a batch size and a chunk size.

    For `shard_map` and `pmap`, its own inputs and results have a leading axis over the devices.
    """
    batch_size, chunk_size = sizes
    kernel: meshes.Kernel = functools.partial(_leading_items, program, batch_size)
    own = everywhere = meshes.on_all(devices)
    lead: tuple[int, ...] = ()
    if backend != "queue":
        kernel, own = meshes.spread(kernel, backend, devices), meshes.by_row(devices)
        lead = (len(devices),)
    pair = jax.core.ShapedArray((2,), np.int32)
    items = [struct(x, own, (*lead, chunk_size)) for x in program.item_types]
    common = list(map(struct, program.common_types, common_shardings))
    arguments = ((struct(pair, own, lead), items), (struct(pair, everywhere), common))
    return build(jax.jit(kernel, out_shardings=own), arguments, options)


def _leading_items(program: Program, batch_size: int, own: Any, common: Any) -> tuple[Any, Any]:
    """Compute a chunk's first `count` items, or fewer if the clock moves past `now`.

    The count is a run-time value, so one executable serves every length and skips the padding.
    Returns how many batches were computed, and the chunk's results.
    """
    (order, items), (clock, values) = own, common
    count, now = order
    steps = len(items[0]) // batch_size
    batches = [x.reshape(steps, batch_size, *x.shape[1:]) for x in items]

    def goes_on(state: tuple[Array, list[Array]]) -> Array:
        i, _ = state
        # The clock's two cells are equal; alternating keeps the read inside the loop.
        return (i * batch_size < count) & ((i == 0) | (_row(clock, i & 1) <= now))

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        i, results = state
        news = program.on_batch([_row(x, i) for x in batches], values)
        return i + 1, [
            lax.dynamic_update_index_in_dim(y, new, i, 0, allow_negative_indices=False)
            for y, new in zip(results, news, strict=True)
        ]

    empty = [jnp.zeros((steps, batch_size, *y.shape), y.dtype) for y in program.result_types]
    done, results = lax.while_loop(goes_on, step, (np.int32(0), empty))
    return (done, [y.reshape(steps * batch_size, *y.shape[2:]) for y in results]), ()


def _row(x: Array, i: Array) -> Array:
    return lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False)
