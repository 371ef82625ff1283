"""The settings as keyword arguments, for editors and type checkers, which cannot read declarations.

`make docs` writes them from `Settings`.
"""

import os
from collections.abc import Mapping
from typing import Literal, TypedDict


class ScopedKeywords(TypedDict, total=False):
    x64: bool
    debug_nans: bool
    debug_infs: bool
    eager: bool
    matmul_precision: str
    deterministic: bool
    compiler_tuning: bool
    kernels: Literal["auto", "xla", "triton", "interpret"]
    progress: bool | Literal["auto"]
    log_level: str | int


class Keywords(ScopedKeywords, total=False):
    platform: str
    cores: int | Literal["auto"]
    cpu_devices: int | Literal["auto"]
    gpu_memory: float | Literal["grow"]
    xla_flags: Mapping[str, object] | str
    cache_dir: str | os.PathLike[str]
    log_dir: str | os.PathLike[str] | None
    coordinator: str | None
    num_processes: int | None
    process_id: int | None
    local_process_id: int | None
    cluster_timeout: int
