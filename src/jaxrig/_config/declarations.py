"""Every setting, declared once.

Its argument, `JAXRIG_*` variable, file key, command-line flag, validation and row in the docs all
come from its field of `Settings`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from jaxrig import _tables
from jaxrig._config import values
from jaxrig._errors import ConfigError, did_you_mean

Timing = Literal["start-up", "any time", "scoped"]

KERNEL_PREFIX = "JAXRIG_KERNEL_"
MEMBERSHIP = ("coordinator", "num_processes", "process_id", "local_process_id")


@dataclasses.dataclass(frozen=True)
class Declaration:
    name: str
    default: Any
    parser: values.Parser
    timing: Timing
    """Whether it is fixed when JAX starts, can change later, or can also be given to `override`."""
    help: str
    option: str | None = None
    """JAX's own name for it. In capitals, that is JAX's variable."""

    @property
    def variable(self) -> str:
        return f"JAXRIG_{self.name.upper()}"

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def parse(self, value: Any, source: str) -> Any:
        try:
            return self.parser(value)
        except ValueError as allowed:
            raise ConfigError(
                f"{self.name}={value!r} (from {source}) is not valid. Allowed: {allowed}."
            ) from None


def _setting(*declaration: Any, option: str | None = None) -> Any:
    return dataclasses.field(metadata={"declaration": (*declaration, option)})


@dataclasses.dataclass(frozen=True, repr=False)
class Settings:
    """The settings in effect, read back from JAX. It prints as a table."""

    x64: bool = _setting(
        True, values.boolean, "scoped", "64-bit floats and integers", option="jax_enable_x64"
    )
    platform: str = _setting(
        "auto",
        values.platform,
        "start-up",
        "cpu, gpu, cuda, rocm, tpu or a plugin's name. A named one is required; auto takes the "
        "best that can do the precision",
        option="jax_platforms",
    )
    cores: int = _setting(
        "auto",
        values.word_or("auto", values.count),
        "start-up",
        "the core budget, which bounds XLA's and BLAS's threads; auto is the least of affinity, "
        "cgroup quota and scheduler allocation",
    )
    cpu_devices: int = _setting(
        "auto",
        values.word_or("auto", values.count),
        "start-up",
        "host devices; auto is one per core of the budget, up to 64",
        option="jax_num_cpu_devices",
    )
    debug_nans: bool = _setting(
        False, values.boolean, "scoped", "raise on a NaN", option="jax_debug_nans"
    )
    debug_infs: bool = _setting(
        False, values.boolean, "scoped", "raise on an infinity", option="jax_debug_infs"
    )
    eager: bool = _setting(
        False, values.boolean, "scoped", "no compilation, for a debugger", option="jax_disable_jit"
    )
    matmul_precision: str = _setting(
        "highest",
        values.matmul_precision,
        "scoped",
        "precision of matrix products; high and default allow TF32 or bfloat16",
        option="jax_default_matmul_precision",
    )
    deterministic: bool = _setting(
        False,
        values.boolean,
        "scoped",
        "the same bits from run to run, in jaxrig's own programs on a GPU too",
    )
    gpu_memory: float | Literal["grow"] = _setting(
        "grow",
        values.word_or("grow", values.fraction),
        "start-up",
        "grow takes GPU memory as it is needed; a fraction preallocates that share",
    )
    xla_flags: Mapping[str, str] = _setting(
        {}, values.xla_flags, "start-up", "flags to merge into XLA_FLAGS"
    )
    compiler_tuning: bool = _setting(
        True, values.boolean, "scoped", "jaxrig's compiler options, on its own programs only"
    )
    cache_dir: str = _setting(
        "auto",
        values.cache_folder,
        "any time",
        "the folder for compiled programs; auto is the user's cache folder, and off keeps none",
        option="jax_compilation_cache_dir",
    )
    kernels: str = _setting(
        "auto",
        values.one_of("auto", "xla", "triton", "interpret"),
        "scoped",
        "how kernels run: auto, xla, triton or interpret; JAXRIG_KERNEL_NAME sets one kernel",
    )
    progress: bool | Literal["auto"] = _setting(
        "auto",
        values.word_or("auto", values.boolean),
        "scoped",
        "a progress bar; auto shows one after 2 s, in a terminal or a notebook",
    )
    log_level: str = _setting(
        "warning", values.log_level, "scoped", "the level of the logger named jaxrig"
    )
    log_dir: str | None = _setting(
        None, values.folder, "any time", "a folder for one log file per process"
    )
    coordinator: str | None = _setting(
        None,
        values.optional(values.word_or("auto", values.address)),
        "start-up",
        "host:port of a cluster's process 0; auto asks SLURM or Open MPI",
    )
    num_processes: int | None = _setting(
        None, values.optional(values.whole(1)), "start-up", "how many processes the cluster has"
    )
    process_id: int | None = _setting(
        None, values.optional(values.whole(0)), "start-up", "this process's number, from 0"
    )
    local_process_id: int | None = _setting(
        None,
        values.optional(values.whole(0)),
        "start-up",
        "its number on this machine, which picks its GPU and its share of the cores",
    )
    cluster_timeout: int = _setting(
        120,
        values.whole(1),
        "start-up",
        "seconds to wait for a process that has not started, or that no longer answers",
    )

    _sources: Mapping[str, str] = dataclasses.field(compare=False, kw_only=True)

    def source(self, name: str) -> str:
        """Where a setting's value came from."""
        return self._sources[declaration(name).name]

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in DECLARATIONS}

    def _rows(self) -> _tables.Rows:
        rows = [(name, value, self.source(name)) for name, value in self.to_dict().items()]
        return [("setting", "value", "source"), *rows]

    def __repr__(self) -> str:
        return _tables.as_text(self._rows())

    def _repr_html_(self) -> str:
        return _tables.as_html(self._rows())


DECLARATIONS = {
    field.name: Declaration(field.name, *field.metadata["declaration"])
    for field in dataclasses.fields(Settings)
    if field.metadata
}


def declaration(key: str, source: str = "argument") -> Declaration:
    name = key.strip().lower().replace("-", "_")
    if name not in DECLARATIONS:
        by_option = {d.option: d.name for d in DECLARATIONS.values()}
        meant = by_option.get(name) or by_option.get(f"jax_{name}") or name
        raise ConfigError(
            f"{key!r} (from {source}) is not a setting.{did_you_mean(meant, DECLARATIONS)} "
            f"The settings are {', '.join(DECLARATIONS)}."
        )
    return DECLARATIONS[name]
