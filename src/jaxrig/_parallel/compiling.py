"""The executables of a program, compiled once and shared by all equal programs."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import jaxlib.version
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxrig._config import state
from jaxrig._hardware import cpu
from jaxrig._hardware.devices import Device
from jaxrig._parallel import spreading
from jaxrig._parallel.inputs import Array
from jaxrig._parallel.program import Program

CompilerOptions = tuple[tuple[str, Any], ...]
Executable = Callable[..., list[Array]]

_MOST_EXECUTABLES = 128
# Before fusing, that is, so that those of `tuning` would do nothing.
_DROPS_BARRIERS_EARLY = jaxlib.version.__version_info__ < (0, 11)

logger = logging.getLogger(__name__)


def options_for(program: Program, device: Device) -> CompilerOptions:
    options: dict[str, Any] = {}
    if device.platform == "cpu" and state.current("compiler_tuning"):
        if "avx512f" in cpu.features():
            options["xla_cpu_prefer_vector_width"] = 512
        if program.cost.has_barrier and _DROPS_BARRIERS_EARLY:
            options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if device.platform == "gpu" and state.current("deterministic"):
        options["xla_gpu_exclude_nondeterministic_ops"] = True
    users_flags = os.environ.get("XLA_FLAGS", "")
    return tuple((name, value) for name, value in options.items() if name not in users_flags)


@functools.lru_cache(_MOST_EXECUTABLES)
def prologue(program: Program, device: Device, options: CompilerOptions) -> Executable:
    """`executable(shared) -> common`."""
    here = jax.sharding.make_single_device_sharding(device)
    shared = [_struct(var.aval, (), here) for var in program.prologue.invars]
    return _compile(jax.jit(program.prepare, out_shardings=here).lower(shared), options)


@functools.lru_cache(_MOST_EXECUTABLES)
def chunk(
    program: Program,
    backend: str,
    devices: tuple[Device, ...],
    batch_size: int,
    capacity: int,
    options: CompilerOptions,
) -> Executable:
    """`executable((count, items), common) -> results`, of which the first `count` are computed.

    For `shard_map` and `pmap`, the count, items and results have a leading axis over the devices.
    """
    kernel: spreading.Kernel = functools.partial(_first_items, program, batch_size)
    own, everywhere = shardings(backend, devices)
    lead: tuple[int, ...] = ()
    if backend != "queue":
        kernel, lead = spreading.spread(kernel, backend, devices), (len(devices),)
    count = jax.ShapeDtypeStruct(lead, np.int32, sharding=own)
    items = [_struct(x, (*lead, capacity), own) for x in program.item_types]
    common = [_struct(x, (), everywhere) for x in program.common_types]
    return _compile(jax.jit(kernel, out_shardings=own).lower((count, items), common), options)


jax.extend.backend.register_backend_cache(prologue, "jaxrig's prologues")
jax.extend.backend.register_backend_cache(chunk, "jaxrig's chunk executables")


def shardings(backend: str, devices: tuple[Device, ...]) -> tuple[Sharding, Sharding]:
    """Where a chunk executable wants its items, and the common values."""
    if backend == "queue":
        here = jax.sharding.make_single_device_sharding(devices[0])
        return here, here
    mesh = spreading.mesh_over(devices)
    return NamedSharding(mesh, PartitionSpec(spreading.AXIS)), NamedSharding(mesh, PartitionSpec())


def _first_items(
    program: Program, batch_size: int, own: tuple[Array, list[Array]], common: list[Array]
) -> list[Array]:
    """The count is a run-time value, so one executable serves every length and skips padding."""
    count, items = own
    steps = len(items[0]) // batch_size
    batches = [x.reshape(steps, batch_size, *x.shape[1:]) for x in items]

    def step(i: Array, results: list[Array]) -> list[Array]:
        batch = [lax.dynamic_index_in_dim(x, i, keepdims=False, **_FORWARD) for x in batches]
        news = program.on_batch(batch, common)
        return [
            lax.dynamic_update_index_in_dim(y, new, i, 0, **_FORWARD)
            for y, new in zip(results, news, strict=True)
        ]

    empty = [jnp.zeros((steps, batch_size, *y.shape), y.dtype) for y in program.result_types]
    needed = lax.div(count + np.int32(batch_size - 1), np.int32(batch_size))
    results = lax.fori_loop(np.int32(0), needed, step, empty)
    return [y.reshape(steps * batch_size, *y.shape[2:]) for y in results]


_FORWARD = {"allow_negative_indices": False}


def _struct(aval: Any, lead: tuple[int, ...], sharding: Sharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*lead, *aval.shape), aval.dtype, sharding=sharding)


def _compile(lowered: jax.stages.Lowered, options: CompilerOptions) -> Executable:
    try:
        return lowered.compile(dict(options) or None)
    except jax.errors.JaxRuntimeError as error:
        if not options:
            raise
        # Options come and go between releases, and some fail on some programs.
        logger.info("Compiling without %s, which XLA refused: %s", dict(options), error)
        return lowered.compile()
