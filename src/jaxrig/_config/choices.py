"""A value for a setting, with where it came from."""

import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxrig._config import values
from jaxrig._config.declarations import Declaration, declaration
from jaxrig._errors import ConfigError


class Rank(enum.IntEnum):
    """Of two choices, the higher wins."""

    DEFAULT = enum.auto()
    PREFERRED = enum.auto()
    JAX_CONFIG = enum.auto()
    FILE = enum.auto()
    JAX_VARIABLE = enum.auto()
    VARIABLE = enum.auto()
    INHERITED = enum.auto()
    ARGUMENT = enum.auto()


class Choice(NamedTuple):
    value: Any
    source: str
    rank: Rank


Choices = dict[str, Choice]


def choose(setting: Declaration, raw: Any, source: str, rank: Rank, base: Path = Path()) -> Choice:
    """Parse a value. A relative path is taken from `base`."""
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
