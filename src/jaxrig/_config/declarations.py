"""Every setting, declared once, and a `Choice` of a value for one.

A setting's argument, `JAXRIG_*` variable, file key, command-line flag, validation, scope, reading,
applying and row in the docs all come from its field of `Settings`.
"""

import contextlib
import dataclasses
import enum
import functools
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxrig._config import values
from jaxrig._support import display
from jaxrig._support.errors import ConfigError, did_you_mean

Timing = Literal["start-up", "any time", "scoped"]

KERNEL_PREFIX = "JAXRIG_KERNEL_"
MEMBERSHIP = ("coordinator", "num_processes", "process_id", "local_process_id")

_resolve = functools.cache(pkgutil.resolve_name)  # each fit reads every setting


@dataclasses.dataclass(frozen=True)
class Declaration:
    """The definition of one setting.

    `variables`, `read` and `apply` name optional hooks as "module:function", within this package.
    """

    name: str
    default: Any
    parser: values.Parser
    timing: Timing
    """When the setting can change: before JAX starts, at any time, or also within `override`."""
    help: str
    option: str | None = None
    """The name of the matching JAX option. In capitals, it is also JAX's variable."""
    scope: str | None = None
    """The name of JAX's context manager for that option."""
    is_in_jit_key: bool = False
    """Whether jaxrig reads the setting while tracing, so that a change must retrace `jit`."""
    accepts: str | None = None
    """The type of the keyword argument, if it differs from the type of the field."""
    variables: str | None = None
    """A hook that yields other programs' (variable, value) pairs. The default is the option's."""
    variable_parser: values.Parser | None = None
    """The parser for other programs' variables, if they allow more than `parser` does."""
    read: str | None = None
    """A hook that returns the value in effect. The default reads `option`, or else the choice."""
    apply: str | None = None
    """A hook that applies a `Choice` and returns the one used. The default sets `option`."""

    def hook(self, role: Literal["variables", "read", "apply"]) -> Callable[..., Any] | None:
        """Return a hook, or `None`. Hooks are imported at first use, since most import JAX."""
        name = getattr(self, role)
        return _resolve(f"{__package__}.{name}") if name else None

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


def _setting(*declaration: Any, **more: Any) -> Any:
    """Return a field of `Settings`, from the arguments of `Declaration` that follow `name`."""
    return dataclasses.field(metadata={"declaration": declaration, "more": more})


@dataclasses.dataclass(frozen=True, repr=False)
class Settings:
    """The settings in effect, read back from JAX. It prints as a table.

    `configure` and `settings` return one. It has an attribute for each setting that `configure`
    describes, and holds the value that "auto" led to.
    """

    x64: bool = _setting(
        True,
        values.boolean,
        "scoped",
        "Use 64-bit floats and integers. JAX by itself uses 32 bits.",
        option="jax_enable_x64",
        scope="enable_x64",
    )
    platform: str = _setting(
        "auto",
        values.platform,
        "start-up",
        "Where to compute: cpu, gpu, cuda, rocm, tpu or a plugin's name. It is an error if a named "
        "one is missing, while auto takes the best that has the precision.",
        option="jax_platforms",
        variables="sources.jax_variables:for_platform",
        read="startup.platforms:in_use",
        apply="startup.platforms:apply",
    )
    cores: int = _setting(
        "auto",
        values.word_or("auto", values.count),
        "start-up",
        "How many cores XLA and BLAS may use. With auto, that is all that the CPU affinity, the "
        "container and the batch scheduler allow.",
        accepts='int | Literal["auto"]',
        variables="sources.jax_variables:for_cores",
        apply="startup.resources:apply_cores",
    )
    cpu_devices: int = _setting(
        "auto",
        values.word_or("auto", values.count),
        "start-up",
        "How many devices the CPU is split into. With auto there is one for each core, up to 64.",
        option="jax_num_cpu_devices",
        accepts='int | Literal["auto"]',
        variables="sources.jax_variables:for_cpu_devices",
        read="startup.resources:cpu_devices",
        apply="startup.resources:apply_cpu_devices",
    )
    debug_nans: bool = _setting(
        False,
        values.boolean,
        "scoped",
        "Raise an error when a result holds a NaN.",
        option="jax_debug_nans",
        scope="debug_nans",
    )
    debug_infs: bool = _setting(
        False,
        values.boolean,
        "scoped",
        "Raise an error when a result holds an infinity.",
        option="jax_debug_infs",
        scope="debug_infs",
    )
    eager: bool = _setting(
        False,
        values.boolean,
        "scoped",
        "Compile nothing, so that a debugger or print can see every value.",
        option="jax_disable_jit",
        scope="disable_jit",
    )
    matmul_precision: str = _setting(
        "highest",
        values.matmul_precision,
        "scoped",
        "The precision of matrix products. With high or default, a GPU may use TF32 or bfloat16.",
        option="jax_default_matmul_precision",
        scope="default_matmul_precision",
        read="applying:matmul_precision",
    )
    deterministic: bool = _setting(
        False,
        values.boolean,
        "scoped",
        "Make jaxrig's results the same to the last bit from run to run, on a GPU too.",
        is_in_jit_key=True,
    )
    gpu_memory: float | Literal["grow"] = _setting(
        "grow",
        values.word_or("grow", values.fraction),
        "start-up",
        "With grow, GPU memory is taken as it is needed. A fraction reserves that share at once.",
        variables="sources.jax_variables:for_gpu_memory",
        variable_parser=values.word_or("grow", values.positive),  # over 1 asks for unified memory
        read="startup.resources:gpu_memory",
        apply="startup.resources:apply_gpu_memory",
    )
    xla_flags: Mapping[str, str] = _setting(
        {},
        values.xla_flags,
        "start-up",
        "Flags for the XLA compiler, as a dict or as text. They are merged into XLA_FLAGS.",
        accepts="Mapping[str, object] | str",
        read="flags:in_effect",
        apply="flags:apply",
    )
    compiler_tuning: bool = _setting(
        True,
        values.boolean,
        "scoped",
        "Use jaxrig's compiler options and rewrites, which apply only to its own programs.",
        is_in_jit_key=True,
    )
    cache_dir: str = _setting(
        "auto",
        values.cache_folder,
        "any time",
        "Where compiled programs are kept between runs: a folder, auto for your cache, or off.",
        option="jax_compilation_cache_dir",
        accepts="str | os.PathLike[str]",
        variables="sources.jax_variables:for_cache_dir",
        read="caching.setting:root_in_use",
        apply="caching.setting:apply",
    )
    kernels: str = _setting(
        "auto",
        values.one_of("auto", "xla", "triton", "interpret"),
        "scoped",
        "What runs GPU kernels: auto, xla, triton, or interpret for Triton's source on a CPU.",
        accepts='Literal["auto", "xla", "triton", "interpret"]',
        is_in_jit_key=True,
        variables="sources.jax_variables:for_kernels",
    )
    progress: bool | Literal["auto"] = _setting(
        "auto",
        values.word_or("auto", values.boolean),
        "scoped",
        "Show a progress bar. With auto, one appears after 2 s in a terminal or a notebook.",
    )
    log_level: str = _setting(
        "warning",
        values.log_level,
        "scoped",
        "The level of the logger named jaxrig, such as info or debug.",
        accepts="str | int",
        apply="logs:apply_level",
    )
    log_dir: str | None = _setting(
        None,
        values.folder,
        "any time",
        "A folder in which each process writes a log file.",
        accepts="str | os.PathLike[str] | None",
        apply="logs:apply_folder",
    )
    coordinator: str | None = _setting(
        None,
        values.optional(values.word_or("auto", values.address)),
        "start-up",
        "The host:port of a cluster's process 0. With auto, SLURM or Open MPI says which it is.",
        read="cluster.membership:coordinator",
    )
    num_processes: int | None = _setting(
        None,
        values.optional(values.whole(1)),
        "start-up",
        "How many processes the cluster has.",
        read="cluster.membership:num_processes",
    )
    process_id: int | None = _setting(
        None,
        values.optional(values.whole(0)),
        "start-up",
        "This process's number in the cluster, counted from 0.",
        read="cluster.membership:process_id",
    )
    local_process_id: int | None = _setting(
        None,
        values.optional(values.whole(0)),
        "start-up",
        "This process's number on its machine, which picks its GPU and its share of the cores.",
        read="cluster.membership:local_process_id",
    )
    cluster_timeout: int = _setting(
        120,
        values.whole(1),
        "start-up",
        "How many seconds to wait for a process that has not started, or that no longer answers.",
    )

    _sources: Mapping[str, str] = dataclasses.field(compare=False, kw_only=True)

    def source(self, name: str) -> str:
        """Say where the value of a setting came from.

        Args:
            name: the setting, such as "cpu_devices".

        Returns:
            A word such as "argument" or "default", the name of a variable, or the path of a file.

        Examples:
            >>> jaxrig.configure(debug_nans=False).source("debug_nans")
            'argument'
        """
        return self._sources[declaration(name).name]

    def to_dict(self) -> dict[str, Any]:
        """Give the settings as a plain dict.

        Returns:
            The value of each setting, by its name.

        Examples:
            >>> jaxrig.settings().to_dict()["x64"]
            True
        """
        return {name: getattr(self, name) for name in DECLARATIONS}

    def _rows(self) -> display.Rows:
        rows = [(name, value, self.source(name)) for name, value in self.to_dict().items()]
        return [("setting", "value", "source"), *rows]

    def __repr__(self) -> str:
        return display.as_text(self._rows())

    def _repr_html_(self) -> str:
        return display.as_html(self._rows())


DECLARATIONS = {
    field.name: Declaration(field.name, *field.metadata["declaration"], **field.metadata["more"])
    for field in dataclasses.fields(Settings)
    if field.metadata
}


def declaration(key: str, source: str = "argument") -> Declaration:
    """Look a setting up by any spelling of its name, or raise an error that suggests one."""
    name = key.strip().lower().replace("-", "_")
    if name not in DECLARATIONS:
        by_option = {d.option: d.name for d in DECLARATIONS.values()}
        meant = by_option.get(name) or by_option.get(f"jax_{name}") or name
        raise ConfigError(
            f"{key!r} (from {source}) is not a setting.{did_you_mean(meant, DECLARATIONS)} "
            f"The settings are {', '.join(DECLARATIONS)}."
        )
    return DECLARATIONS[name]


class Rank(enum.IntEnum):
    """The precedence of a setting's sources. The higher rank wins."""

    DEFAULT = enum.auto()
    PREFERRED = enum.auto()
    JAX_CONFIG = enum.auto()
    FILE = enum.auto()
    JAX_VARIABLE = enum.auto()
    VARIABLE = enum.auto()
    INHERITED = enum.auto()
    ARGUMENT = enum.auto()


class Choice(NamedTuple):
    """A value for a setting, with a description of its source and that source's precedence."""

    value: Any
    source: str
    rank: Rank


Choices = dict[str, Choice]


def choose(setting: Declaration, raw: Any, source: str, rank: Rank, base: Path = Path()) -> Choice:
    """Parse a raw value into a `Choice`. A relative folder is resolved against `base`."""
    value = setting.parse(raw, source)
    is_folder = setting.parser in (values.folder, values.cache_folder)
    if is_folder and value not in (None, "auto", "off") and not values.is_url(value):
        value = str((base / value).absolute())
    return Choice(value, source, rank)


def choose_all(given: Mapping[str, Any], source: str, rank: Rank, base: Path = Path()) -> Choices:
    choices: Choices = {}
    for key, raw in given.items():
        setting = declaration(key, source)
        if setting.name in choices:
            raise ConfigError(f"{setting.name} is given twice (in {source}). Keep one spelling.")
        choices[setting.name] = choose(setting, raw, source, rank, base)
    return choices


@dataclasses.dataclass
class Change:
    """The context of one call that puts settings into effect."""

    undo: contextlib.ExitStack
    """The rollback steps, which run if the call fails."""
    restart: bool | Literal["auto"] = "auto"
    starts_jax: bool = False
    cache_folder: Path | None = None
    """This machine's cache folder, once `cache_dir` has been applied."""
