"""The choice among a setting's sources, in the order of `Rank`."""

import dataclasses
import os
import sys
from typing import Any

from jaxrig._config import flags, values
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
from jaxrig._config.sources import jax_variables, settings_file
from jaxrig._hardware import vendors
from jaxrig._support import jax_internals
from jaxrig._support.errors import ConfigError, did_you_mean, warn, warn_once


def resolve() -> Choices:
    """Return the winning choice for every setting. This rereads the environment and the file."""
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
    """Return the `JAXRIG_*` variables that are set, except those that Kubernetes adds.

    Kubernetes defines `JAXRIG_PORT` and the like if a Service is named jaxrig.
    """
    found = {n: x for n, x in os.environ.items() if n.upper().startswith("JAXRIG_") and x.strip()}
    services = [n.removesuffix("_SERVICE_HOST") for n in found if n.endswith("_SERVICE_HOST")]
    added = tuple(f"{service}_{part}" for service in services for part in ("SERVICE_", "PORT"))
    return {name: text for name, text in found.items() if not name.startswith(added)}


def _check_variable_names() -> None:
    """Raise for a misspelt `JAXRIG_*` variable, and warn of one that resembles no setting."""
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
    """Return the choice from the first valid variable of JAX, XLA or Triton for a setting."""
    hook, options = setting.hook("variables"), [setting.option.upper()] if setting.option else []
    lenient = dataclasses.replace(setting, parser=setting.variable_parser or setting.parser)
    for variable, raw in hook() if hook else map(jax_variables.with_value, options):
        if raw is None:
            continue
        try:
            return choose(lenient, _first_platform(setting, raw), variable, Rank.JAX_VARIABLE)
        except ConfigError as error:
            if setting.scope:  # JAX itself rejects a bad value for these options only
                raise
            warn_once(f"{error} It is ignored.")
    return None


def _from_jax_config(setting: Declaration) -> Choice | None:
    """Return the choice that anyone but jaxrig made through `jax.config.update`, if any."""
    if setting.option is None or "jax" not in sys.modules:
        return None
    raw = jax_internals.global_option(setting.option)
    if raw in (None, False, "", -1):
        return None
    written, rank = record.written.get(setting.option, (None, None))
    if raw == written:
        return record.applied.get(setting.name) if rank == Rank.JAX_CONFIG else None
    if values.as_variable(raw) == os.environ.get(setting.option.upper()):
        return None  # JAX read it from a variable that the parent process exported
    return choose(setting, _first_platform(setting, raw), "jax.config", Rank.JAX_CONFIG)


def _first_platform(setting: Declaration, raw: Any) -> Any:
    """Reduce a list of platforms to the one that JAX uses: the first, unless cuda has no GPU."""
    if setting.name != "platform":
        return raw
    first, *others = raw.split(",")
    return others[0] if first == "cuda" and others and vendors.why_no_gpu("cuda") else first
