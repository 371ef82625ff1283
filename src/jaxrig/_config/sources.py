"""A setting's sources, from variables to the settings file, and the one that wins."""

import os
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrig import _jax_internals
from jaxrig._config import flags, values
from jaxrig._config.declarations import (
    DECLARATIONS,
    KERNEL_PREFIX,
    Choice,
    Choices,
    Declaration,
    Rank,
    choose,
    choose_all,
)
from jaxrig._config.record import record
from jaxrig._errors import ConfigError, did_you_mean, warn

Variables = Iterator[tuple[str, Any]]
"""Other programs' variables for a setting, with their values, in their own order of precedence."""

# JAX takes this share of a GPU unless it is told otherwise.
JAX_GPU_FRACTION = 0.75
GPU_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
GPU_PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def resolve() -> Choices:
    _check_variable_names()
    from_file = read_file()
    choices = {
        name: record.given.get(name)
        or from_variable(setting)
        or _from_jax_variables(setting)
        or from_file.get(name)
        or _from_jax_config(setting)
        or record.preferred.get(name)
        or Choice(setting.default, "default", Rank.DEFAULT)
        for name, setting in DECLARATIONS.items()
    }
    asked = choices["xla_flags"]
    if flags.DEVICE_COUNT in asked.value and asked.rank > choices["cpu_devices"].rank:
        count = asked.value[flags.DEVICE_COUNT]
        choices["cpu_devices"] = choose(DECLARATIONS["cpu_devices"], count, *asked[1:])
    return choices | {"xla_flags": flags.merge(asked)}


def from_variable(setting: Declaration) -> Choice | None:
    text = os.environ.get(setting.variable, "")
    return choose(setting, text, setting.variable, Rank.VARIABLE) if text.strip() else None


def _check_variable_names() -> None:
    known = [setting.variable for setting in DECLARATIONS.values()]
    for variable, text in os.environ.items():
        if variable.startswith(KERNEL_PREFIX) and text.strip():
            DECLARATIONS["kernels"].parse(text, variable)
        elif variable.upper().startswith("JAXRIG_") and variable not in known and text.strip():
            names = [name.removeprefix("JAXRIG_") for name in known]
            if hint := did_you_mean(variable.upper().removeprefix("JAXRIG_"), names):
                hint = hint.replace("'", "'JAXRIG_", 1)
                raise ConfigError(f"The variable {variable}={text!r} is not a setting.{hint}")
            warn(f"The variable {variable} is not a setting, and is ignored.")


def _from_jax_variables(setting: Declaration) -> Choice | None:
    hook, options = setting.hook("variables"), [setting.option.upper()] if setting.option else []
    for variable, raw in hook() if hook else map(_with_value, options):
        if raw is not None:
            return choose(setting, _first_platform(setting, raw), variable, Rank.JAX_VARIABLE)
    return None


def platform_variables() -> Variables:
    return map(_with_value, ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"))


def core_variables() -> Variables:
    yield _with_value("PJRT_NPROC")


def cpu_device_variables() -> Variables:
    yield _with_value("JAX_NUM_CPU_DEVICES")
    yield "XLA_FLAGS", flags.users().get(flags.DEVICE_COUNT)


def gpu_memory_variables() -> Variables:
    preallocates = _switch(GPU_PREALLOCATE_VARIABLE)
    yield GPU_PREALLOCATE_VARIABLE, "grow" if preallocates is False else None
    yield from map(_with_value, GPU_FRACTION_VARIABLES)
    yield GPU_PREALLOCATE_VARIABLE, JAX_GPU_FRACTION if preallocates else None


def cache_variables() -> Variables:
    if _switch("JAX_ENABLE_COMPILATION_CACHE") is False:
        yield "JAX_ENABLE_COMPILATION_CACHE", "off"
    yield _with_value("JAX_COMPILATION_CACHE_DIR")


def kernel_variables() -> Variables:
    yield "TRITON_INTERPRET", "interpret" if _switch("TRITON_INTERPRET") else None


def _with_value(variable: str) -> tuple[str, str | None]:
    return variable, record.users_variable(variable)


def _switch(variable: str) -> bool | None:
    text = record.users_variable(variable)
    try:
        return None if text is None else values.boolean(text)
    except ValueError as allowed:
        raise ConfigError(f"{variable}={text!r} is not valid. Allowed: {allowed}.") from None


def _from_jax_config(setting: Declaration) -> Choice | None:
    """A value that was given to `jax.config.update`, by anyone but jaxrig."""
    if setting.option is None or "jax" not in sys.modules:
        return None
    raw = _jax_internals.global_option(setting.option)
    if raw in (None, False, "", -1):
        return None
    written, rank = record.written.get(setting.option, (None, None))
    if raw == written:
        return record.applied.get(setting.name) if rank == Rank.JAX_CONFIG else None
    if as_variable(raw) == os.environ.get(setting.option.upper()):
        return None  # a parent's export
    return choose(setting, _first_platform(setting, raw), "jax.config", Rank.JAX_CONFIG)


def as_variable(value: Any) -> str | None:
    """A value of one of JAX's options, as its variable spells it."""
    return None if value is None else str(int(value) if isinstance(value, bool) else value)


def _first_platform(setting: Declaration, raw: Any) -> Any:
    """Of a list of platforms, JAX computes on the first."""
    return raw.partition(",")[0] if setting.name == "platform" else raw


def read_file() -> Choices:
    """The nearest file's settings, looking upward; with none in sight, those of the last one."""
    try:
        folders = [Path.cwd(), *Path.cwd().parents]
    except FileNotFoundError:  # the working folder has been deleted
        folders = []
    names = ("jaxrig.toml", "pyproject.toml")
    paths = [folder / name for folder in folders for name in names]
    for path in paths + ([Path(record.file)] if record.file else []):
        if (table := _table(path)) is not None:
            record.file = str(path)
            return choose_all(table, str(path), Rank.FILE, base=path.parent)
    return {}


def _table(path: Path) -> dict[str, Any] | None:
    is_ours = path.name == "jaxrig.toml"
    try:
        text = path.read_text(encoding="utf-8-sig")
        # Another tool's mistake in a pyproject.toml should not stop a computation.
        document = tomllib.loads(text) if is_ours or "jaxrig" in text else {}
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        if not is_ours and not isinstance(error, tomllib.TOMLDecodeError):
            return None
        raise ConfigError(
            f"{path} cannot be read: {error}. It must be TOML, saved as UTF-8, with lines such as "
            'x64 = true and platform = "cpu".'
        ) from None
    if is_ours and list(document) not in (["tool"], ["jaxrig"]):
        return document
    # A header that was pasted into jaxrig.toml does no harm.
    tools = document.get("tool", document if is_ours else {})
    table = tools.get("jaxrig") if isinstance(tools, dict) else None
    if not isinstance(table, dict) and (is_ours or table is not None):
        raise ConfigError(f"{path} must hold its settings as a table, under [tool.jaxrig].")
    return table
