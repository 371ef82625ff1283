"""Parsing settings from a command line: the flags of `jaxrig run`, and the `%jaxrig` magic."""

import argparse
import shlex
from typing import TYPE_CHECKING, Any

import jaxrig
from jaxrig._config import values
from jaxrig._config.declarations import DECLARATIONS, Declaration, declaration
from jaxrig._support.errors import ConfigError

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--processes", metavar="N", help="start a cluster of N local processes")
    for setting in DECLARATIONS.values():
        metavar = "[on|off]" if _is_switch(setting) else "VALUE"
        parser.add_argument(setting.flag, metavar=metavar, help=setting.help)


def given_in(arguments: argparse.Namespace) -> dict[str, Any]:
    found = {name: getattr(arguments, name) for name in DECLARATIONS}
    return {name: value for name, value in found.items() if value is not None}


def normalise(words: list[str]) -> list[str]:
    """Spell each leading flag as `--name=value`, and leave the words after them alone.

    argparse could not tell `--x64 off` from `--x64 script.py`, nor take flags as a flag's value.
    """
    flags, rest = [], list(words)
    while rest and rest[0].startswith("--") and rest[0] not in ("--", "--help"):
        key, has_value, value = rest.pop(0).removeprefix("--").partition("=")
        is_negated = key.startswith(("no-", "no_")) and not has_value
        if key == "processes":  # an option of the command, not a setting
            flags.append(f"--processes={value if has_value or not rest else rest.pop(0)}")
            continue
        setting = declaration(key[3:] if is_negated else key, "the command line")
        if is_negated:
            value = "off"
        elif not has_value:
            takes_next = rest and (not _is_switch(setting) or _accepts(setting, rest[0]))
            value = rest.pop(0) if takes_next else "on" if _is_switch(setting) else ""
        flags.append(f"{setting.flag}={value}")
    return flags + rest


def _is_switch(setting: Declaration) -> bool:
    return setting.parser is values.boolean or setting.name == "progress"


def _accepts(setting: Declaration, word: str) -> bool:
    try:
        setting.parser(word)
    except ValueError:
        return False
    return True


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Add the magic `%jaxrig`, which calls `configure`. IPython calls this for `%load_ext jaxrig`.

    Args:
        shell: the running IPython.
    """
    shell.register_magic_function(_magic, magic_kind="line", magic_name="jaxrig")


def _magic(line: str) -> "jaxrig.Settings":
    """Configure JAX and show the settings: `%jaxrig`, or `%jaxrig cpu_devices=4 --debug-nans`."""
    given: dict[str, Any] = {}
    words = shlex.split(line, comments=True)
    while words:
        is_pair = "=" in words[0]  # `restart=True` is not a setting, so it cannot be a flag
        word, *words = words if is_pair else normalise(words)
        name, has_value, value = word.removeprefix("--").partition("=")
        if not has_value:
            raise ConfigError(f"%jaxrig cannot read {word!r}. Write name=value or --name value.")
        given[name] = value.removesuffix(",")
    return jaxrig.configure(**given)
