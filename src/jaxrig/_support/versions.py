"""Every workaround for a version of JAX, each with the version that ends it."""

from collections.abc import Mapping
from typing import Any

import jaxlib.version

_JAXLIB = jaxlib.version.__version_info__

LAPACK_BATCHES_BLOCK = _JAXLIB < (0, 11, 2)
"""Whether a large LAPACK batch waits on XLA's pool, which deadlocks if every thread runs one."""

EMPTY_SHARDS_CRASH = _JAXLIB < (0, 12, 1)
"""Whether the compiler may die of SIGSEGV, as 0.11.2 does, when `shard_map` gets an empty array."""

CACHE_HITS_WARN_OF_SIGILL = _JAXLIB < (0, 12)
"""Whether XLA, on a cache hit, mistakes its tuning hints for missing CPU features and logs that."""

QUICKEST_CPU_COMPILE: Mapping[str, Any] = {"xla_backend_optimization_level": 0} | (
    {"xla_cpu_use_fusion_emitters": False} if _JAXLIB < (0, 11) else {}
)
"""The XLA options that compile fastest, for code that runs only briefly."""

HAS_LIBRARY_SINES = _JAXLIB >= (0, 11)
"""Whether XLA can hand a large sum over `sin` or `cos` to a vectorised library."""


def manual_axes(shard_map_params: Mapping[str, Any]) -> Any:
    """Return the mesh axes that a `shard_map` equation maps over. 0.10.2 renamed the parameter."""
    return shard_map_params.get("newly_manual_axes") or shard_map_params["manual_axes"]
