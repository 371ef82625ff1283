"""Gathers the choices of every source, and picks the one that wins for each setting."""

import os
import sys
from collections.abc import Iterator
from typing import Any

from jaxrig import _jax_internals
from jaxrig._config import files, flags, values
from jaxrig._config.choices import Choice, Choices, Rank, choose
from jaxrig._config.declarations import DECLARATIONS, KERNEL_PREFIX, Declaration
from jaxrig._config.record import record
from jaxrig._errors import ConfigError, did_you_mean, warn

# JAX takes this share of a GPU unless it is told otherwise.
JAX_GPU_FRACTION = 0.75
GPU_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
GPU_PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def resolve() -> Choices:
    _check_variable_names()
    from_file = files.read()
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
    for variable, raw in _jax_variables(setting):
        if raw is not None:
            return choose(setting, _first_platform(setting, raw), variable, Rank.JAX_VARIABLE)
    return None


def _jax_variables(setting: Declaration) -> Iterator[tuple[str, Any]]:
    """JAX's and XLA's variables for a setting, in their own order of precedence."""
    read = record.users_variable
    if setting.name == "cache_dir" and _switch("JAX_ENABLE_COMPILATION_CACHE") is False:
        yield "JAX_ENABLE_COMPILATION_CACHE", "off"
    if setting.option:
        yield setting.option.upper(), read(setting.option.upper())
    match setting.name:
        case "platform":
            yield "JAX_PLATFORM_NAME", read("JAX_PLATFORM_NAME")
        case "cores":
            yield "PJRT_NPROC", read("PJRT_NPROC")
        case "cpu_devices":
            yield "XLA_FLAGS", flags.users().get(flags.DEVICE_COUNT)
        case "kernels":
            yield "TRITON_INTERPRET", "interpret" if _switch("TRITON_INTERPRET") else None
        case "gpu_memory":
            preallocates = _switch(GPU_PREALLOCATE_VARIABLE)
            yield GPU_PREALLOCATE_VARIABLE, "grow" if preallocates is False else None
            yield from ((variable, read(variable)) for variable in GPU_FRACTION_VARIABLES)
            yield GPU_PREALLOCATE_VARIABLE, JAX_GPU_FRACTION if preallocates else None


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
