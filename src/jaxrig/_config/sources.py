"""A setting's sources, from variables to the settings file, and the one that wins."""

import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import Any

from jaxrig import _jax_internals
from jaxrig._config import flags, settings_file, values
from jaxrig._config.declarations import (
    DECLARATIONS,
    KERNEL_PREFIX,
    Choice,
    Choices,
    Declaration,
    Rank,
    choose,
)
from jaxrig._config.record import record
from jaxrig._errors import ConfigError, did_you_mean, warn, warn_once
from jaxrig._hardware import vendors

Variables = Iterator[tuple[str, Any]]
"""Other programs' variables for a setting, with their values, in their own order of precedence."""

# JAX takes this share of a GPU unless it is told otherwise.
JAX_GPU_FRACTION = 0.75
GPU_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
GPU_PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def resolve() -> Choices:
    _check_variable_names()
    from_file = settings_file.read()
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


def own_variables() -> dict[str, str]:
    """Those that are set and begin with `JAXRIG_`, but for what Kubernetes adds for a Service."""
    found = {n: x for n, x in os.environ.items() if n.upper().startswith("JAXRIG_") and x.strip()}
    services = [n.removesuffix("_SERVICE_HOST") for n in found if n.endswith("_SERVICE_HOST")]
    added = tuple(f"{service}_{part}" for service in services for part in ("SERVICE_", "PORT"))
    return {name: text for name, text in found.items() if not name.startswith(added)}


def _check_variable_names() -> None:
    known = [setting.variable for setting in DECLARATIONS.values()]
    for variable, text in own_variables().items():
        if variable.startswith(KERNEL_PREFIX):
            DECLARATIONS["kernels"].parse(text, variable)
        elif variable not in known:
            names = [name.removeprefix("JAXRIG_") for name in known]
            if hint := did_you_mean(variable.upper().removeprefix("JAXRIG_"), names):
                hint = hint.replace("'", "'JAXRIG_", 1)
                raise ConfigError(f"The variable {variable}={text!r} is not a setting.{hint}")
            warn(f"The variable {variable} is not a setting, and is ignored.")


def _from_jax_variables(setting: Declaration) -> Choice | None:
    hook, options = setting.hook("variables"), [setting.option.upper()] if setting.option else []
    as_theirs = dataclasses.replace(setting, parser=setting.their_parser or setting.parser)
    for variable, raw in hook() if hook else map(_with_value, options):
        if raw is None:
            continue
        try:
            return choose(as_theirs, _first_platform(setting, raw), variable, Rank.JAX_VARIABLE)
        except ConfigError as error:
            if setting.scope:  # JAX itself refuses a bad value of these, and of no other
                raise
            warn_once(f"{error} It is ignored.")
    return None


def platform_variables() -> Variables:
    return map(_with_value, ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"))


def core_variables() -> Variables:
    yield _with_value("PJRT_NPROC")


def cpu_device_variables() -> Variables:
    variable, text = _with_value("JAX_NUM_CPU_DEVICES")
    yield variable, None if text == "-1" else text  # JAX's own word for unset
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
        warn_once(f"{variable}={text!r} is not valid. Allowed: {allowed}. It is ignored.")
        return None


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
    """Of a list of platforms, JAX computes on the first, or passes over a cuda with no device."""
    if setting.name != "platform":
        return raw
    first, *others = raw.split(",")
    return others[0] if first == "cuda" and others and vendors.gpu_absence("cuda") else first
