"""Every workaround for a version of JAX, each with the version that ends it."""

from collections.abc import Mapping
from typing import Any

import jaxlib.version

_JAXLIB = jaxlib.version.__version_info__

LAPACK_BATCHES_BLOCK = _JAXLIB < (0, 11, 2)
"""A large LAPACK batch waits on XLA's thread pool, which deadlocks if every thread runs one."""

EMPTY_SHARDS_CRASH = _JAXLIB < (0, 12, 1)
"""The compiler of 0.11.2 dies of SIGSEGV if `shard_map` is given an array with no elements."""

CACHE_HITS_WARN_OF_SIGILL = _JAXLIB < (0, 12)
"""XLA takes its own tuning hints for features that the processor lacks, and logs an error."""

QUICKEST_CPU_COMPILE: Mapping[str, Any] = {"xla_backend_optimization_level": 0} | (
    {"xla_cpu_use_fusion_emitters": False} if _JAXLIB < (0, 11) else {}
)
"""XLA's options for code that hardly runs. Its older emitters start faster, where it has them."""

HAS_LIBRARY_SINES = _JAXLIB >= (0, 11)
"""XLA can hand a large sum over `sin` or `cos` to a vectorised library."""


def manual_axes(shard_map_params: Mapping[str, Any]) -> Any:
    """The axes of the mesh that a `shard_map` equation maps over. 0.10.2 renamed the parameter."""
    return shard_map_params.get("newly_manual_axes") or shard_map_params["manual_axes"]
