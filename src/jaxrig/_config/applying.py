"""Puts settings into effect, and checks that JAX took them."""

import contextlib
import logging
from collections.abc import Collection

from jaxrig import _jax_internals
from jaxrig._config import (
    cache,
    flags,
    jit_keys,
    logs,
    platforms,
    reading,
    restarting,
    sources,
    startup,
    state,
)
from jaxrig._config.choices import Choices, Rank
from jaxrig._config.declarations import DECLARATIONS
from jaxrig._config.record import record
from jaxrig._config.writing import write_option
from jaxrig._errors import ConfigError, warn

logger = logging.getLogger(__name__)


def note_flags_read() -> None:
    """Call outside a transaction: that XLA has read its flags cannot be undone."""
    if record.flags_read is None and _jax_internals.is_running():
        record.flags_read = flags.without_count(flags.in_environment())


def apply(
    names: Collection[str],
    undo: contextlib.ExitStack,
    *,
    restart: startup.Restart = "auto",
    start: bool = False,
) -> None:
    """Put the winning choice for each of these settings into effect, inside a transaction."""
    resolved = sources.resolve()
    choices = {name: resolved[name] for name in names}
    if "log_level" in choices and choices["log_level"].rank > Rank.DEFAULT:
        logs.set_level(choices["log_level"].value, undo)
    if "log_dir" in choices:
        logs.set_folder(choices["log_dir"], undo)

    folder = None
    if "cache_dir" in choices:
        choices["cache_dir"], folder = cache.prepare(choices["cache_dir"])
        cache.use(choices["cache_dir"], folder)

    turns_x64_on = (
        "x64" in choices and choices["x64"].value and not _jax_internals.option("jax_enable_x64")
    )
    # Counted now: a restart takes the arrays off JAX's list.
    stranded = (
        restarting.float32_warning() if turns_x64_on and _jax_internals.is_running() else None
    )
    _write_scoped_options(choices, undo)

    at_startup = {name: c for name, c in choices.items() if DECLARATIONS[name].timing == "start-up"}
    choices |= startup.apply(at_startup, restart=restart, start=start, cache=folder, undo=undo)
    if turns_x64_on and _jax_internals.is_running() and platforms.lacks_precision():
        raise platforms.no_precision(resolved["platform"]._replace(value=reading.read("platform")))

    record.applied.update(choices)
    _verify(choices)
    if stranded:
        warn(stranded)
    for name, choice in choices.items():
        logger.info("%s = %r (%s)", name, choice.value, choice.source)


def _write_scoped_options(choices: Choices, undo: contextlib.ExitStack) -> None:
    for name in jit_keys.CONTEXTS.keys() & choices.keys():
        before = _jax_internals.swap_global(jit_keys.CONTEXTS[name], choices[name].value)
        undo.callback(_jax_internals.swap_global, jit_keys.CONTEXTS[name], before)
    for name, choice in choices.items():
        setting = DECLARATIONS[name]
        if setting.timing == "scoped" and setting.option:
            write_option(setting.option, choice.value, choice.rank)


def _verify(choices: Choices) -> None:
    for name, choice in choices.items():
        found = reading.read(name)
        if name == "xla_flags":
            found = {flag: found.get(flag) for flag in choice.value}
        if found != choice.value and name not in state.overrides.get():
            raise ConfigError(
                f"{name}={choice.value!r} (from {choice.source}) did not take effect: JAX has "
                f"{found!r}. If this call is inside one of JAX's own `with` blocks, move it out."
            )
