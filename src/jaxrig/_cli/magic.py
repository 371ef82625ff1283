"""The `%jaxrig` line magic."""

import shlex
from typing import Any

import jaxrig
from jaxrig._cli import setting_flags
from jaxrig._errors import ConfigError


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext jaxrig`."""
    shell.register_magic_function(_magic, magic_kind="line", magic_name="jaxrig")


def _magic(line: str) -> "jaxrig.Settings":
    """Configure JAX and show the settings: `%jaxrig`, or `%jaxrig cpu_devices=4 --debug-nans`."""
    given: dict[str, Any] = {}
    words = shlex.split(line, comments=True)
    while words:
        is_pair = "=" in words[0]  # `restart=True` is no setting, so it cannot be a flag
        word, *words = words if is_pair else setting_flags.normalise(words)
        name, has_value, value = word.removeprefix("--").partition("=")
        if not has_value:
            raise ConfigError(f"%jaxrig cannot read {word!r}. Write name=value or --name value.")
        given[name] = value.removesuffix(",")
    return jaxrig.configure(**given)
