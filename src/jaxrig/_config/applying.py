"""Putting settings into effect, and reading them back from JAX to check that they took effect."""

import collections
import logging
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxrig._config import state
from jaxrig._config.declarations import DECLARATIONS, Change, Choice, Choices, Rank, Settings
from jaxrig._config.record import record
from jaxrig._config.sources import precedence
from jaxrig._config.startup import platforms, restart
from jaxrig._config.transaction import write_option
from jaxrig._support import jax_internals
from jaxrig._support.errors import ConfigError, warn

_SHAPES_SHOWN = 5

logger = logging.getLogger(__name__)


def apply(names: Collection[str], change: Change) -> None:
    """Put the winning choice for each of these settings into effect, inside a transaction."""
    resolved = precedence.resolve()
    choices = {name: resolved[name] for name in names}
    turns_x64_on = (
        "x64" in choices and choices["x64"].value and not jax_internals.option("jax_enable_x64")
    )
    # Count the arrays first, because a restart removes them from `jax.live_arrays`.
    float32_warning = _float32_warning() if turns_x64_on and jax_internals.is_running() else None

    # The order matters. `xla_flags` follows `cache_dir`, where the result of its trial is cached,
    # and precedes joining a cluster, which reads the flags. `platform` is last: it may start JAX.
    late = [n for n in choices if DECLARATIONS[n].timing == "start-up" and n != "xla_flags"]
    early = [name for name in choices if name not in late]
    for name in sorted(early, key=lambda name: name == "xla_flags"):
        choices[name] = _apply_one(name, choices[name], change)
    choices |= restart.prepare({name: choices[name] for name in late}, change)
    for name in sorted(late, key=lambda name: name == "platform"):
        choices[name] = _apply_one(name, choices[name], change)
    if turns_x64_on and jax_internals.is_running() and platforms.lacks_float64():
        raise platforms.float64_error(resolved["platform"]._replace(value=platforms.in_use()))

    record.applied.update(choices)
    _verify(choices)
    if float32_warning:
        warn(float32_warning)
    for name, choice in choices.items():
        logger.info("%s = %r (%s)", name, choice.value, choice.source)


def values() -> dict[str, Any]:
    """Return the value in effect of every setting, without starting a backend."""
    return {name: _read(name) for name in DECLARATIONS}


def settings() -> Settings:
    found = values()
    return Settings(**found, _sources={name: _source(name, found[name]) for name in found})


def _apply_one(name: str, choice: Choice, change: Change) -> Choice:
    """Put one choice into effect, and return it with the value that was actually used."""
    setting = DECLARATIONS[name]
    if setting.is_in_jit_key:
        key = state.jit_keys()[name]
        before = jax_internals.swap_global(key, choice.value)
        change.undo.callback(jax_internals.swap_global, key, before)
    if hook := setting.hook("apply"):
        choice = hook(choice, change)
    elif setting.option:
        write_option(setting.option, choice.value, choice.rank)
    return choice


def _read(name: str) -> Any:
    setting = DECLARATIONS[name]
    if hook := setting.hook("read"):
        return hook()
    return jax_internals.option(setting.option) if setting.option else state.current(name)


def matmul_precision() -> str:
    """Read the `matmul_precision` setting, which JAX reports as `None` while it is unset."""
    return jax_internals.option("jax_default_matmul_precision") or "default"


def _verify(choices: Choices) -> None:
    for name, choice in choices.items():
        found = _read(name)
        if name == "xla_flags":
            found = {flag: found.get(flag) for flag in choice.value}
        if found != choice.value and name not in state.overrides():
            raise ConfigError(
                f"{name}={choice.value!r} (from {choice.source}) did not take effect: JAX has "
                f"{found!r}. If this call is inside one of JAX's own `with` blocks, move it out."
            )


def _source(name: str, value: Any) -> str:
    """Describe where a setting's value in effect came from."""
    if name in state.overrides() and value == state.overrides()[name]:
        return "override"
    choice = state.unscoped(name)
    is_applied = name in record.applied or not (
        DECLARATIONS[name].option or DECLARATIONS[name].read
    )
    if value == choice.value and (is_applied or choice.rank > Rank.DEFAULT):
        return choice.source
    return "changed outside jaxrig" if is_applied else "JAX, not configured"


def _float32_warning() -> str | None:
    """Return a warning that lists the live 32-bit arrays, or `None` if there are none."""
    narrow = (np.float32, np.complex64)
    shapes = collections.Counter(x.shape for x in jax.live_arrays() if x.dtype in narrow)
    if not shapes:
        return None
    listed = [f"{n} x {shape}" if n > 1 else str(shape) for shape, n in shapes.most_common()]
    shown = ", ".join(listed[:_SHAPES_SHOWN] + ["..."] * (len(listed) > _SHAPES_SHOWN))
    count = shapes.total()
    return (
        f"x64 is now on, but {count} float32 array{' was' if count == 1 else 's were'} made "
        f"earlier and will stay float32: {shown}. Call jaxrig.configure() before making arrays."
    )
