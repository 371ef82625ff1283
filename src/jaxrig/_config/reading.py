"""Reads the settings back from JAX. Starts no backend."""

import os
from typing import Any

import jax
import jax.extend

from jaxrig import _jax_internals
from jaxrig._config import cache, flags, joining, sources, state
from jaxrig._config.choices import Rank
from jaxrig._config.declarations import DECLARATIONS, MEMBERSHIP, Settings
from jaxrig._config.record import record
from jaxrig._hardware.devices import platform_name

_JAXRIGS_OWN = (
    "cores",
    "deterministic",
    "compiler_tuning",
    "kernels",
    "progress",
    "log_level",
    "log_dir",
    "cluster_timeout",
)


def settings() -> Settings:
    found = {name: read(name) for name in DECLARATIONS}
    return Settings(**found, _sources={name: _source(name, found[name]) for name in found})


def read(name: str) -> Any:
    if name in MEMBERSHIP:
        return joining.joined[name].value if joining.joined else None
    if name in _JAXRIGS_OWN:
        return state.current(name)
    match name:
        case "platform":
            return _platform()
        case "cpu_devices":
            return _cpu_devices()
        case "matmul_precision":
            return _jax_internals.option("jax_default_matmul_precision") or "default"
        case "gpu_memory":
            return _gpu_memory()
        case "xla_flags":
            was_read = record.flags_read is not None
            return record.flags_read if was_read else flags.without_count(flags.in_environment())
        case "cache_dir":
            return cache.root_in_use()
    return _jax_internals.option(str(DECLARATIONS[name].option))


def _source(name: str, value: Any) -> str:
    if name in state.overrides.get() and value == state.overrides.get()[name]:
        return "override"
    choice = state.standing(name)
    is_applied = name in record.applied or name in _JAXRIGS_OWN
    if value == choice.value and (is_applied or choice.rank > Rank.DEFAULT):
        return choice.source
    return "changed outside jaxrig" if is_applied else "JAX, not configured"


def _platform() -> str:
    if _jax_internals.is_running():
        return platform_name(jax.local_devices()[0]).lower()
    named = _jax_internals.global_option("jax_platform_name") or _jax_internals.option(
        "jax_platforms"
    )
    return str(named or "auto").partition(",")[0].lower()


def _cpu_devices() -> int:
    if _jax_internals.is_running():
        client = jax.extend.backend.backends().get("cpu")
        return len(client.local_devices()) if client else 0
    if (count := _jax_internals.option("jax_num_cpu_devices")) >= 0:
        return int(count)
    text = flags.in_environment().get(flags.DEVICE_COUNT, "1")
    return int(DECLARATIONS["cpu_devices"].parse(text, "XLA_FLAGS"))


def _gpu_memory() -> float | str:
    if os.environ.get(sources.GPU_PREALLOCATE_VARIABLE) in ("false", "False", "0"):
        return "grow"
    fractions = filter(None, map(os.environ.get, sources.GPU_FRACTION_VARIABLES))
    return float(next(fractions, sources.JAX_GPU_FRACTION))
