"""Every `JAXRIG_*` variable, typed, and read at the moment of access.

One that is unset or empty gives its setting's default, or `None` for one kernel's own. These are
the variables alone; for the values in effect, see `jaxrig.settings()`.

Examples:
    >>> import os
    >>> os.environ["JAXRIG_DEBUG_NANS"] = "yes"
    >>> jaxrig.env.JAXRIG_DEBUG_NANS
    True
"""

import copy
from typing import Any

from jaxrig._config import state
from jaxrig._config.declarations import DECLARATIONS, KERNEL_PREFIX
from jaxrig._config.sources import precedence
from jaxrig._support.errors import did_you_mean

_SETTINGS = {setting.variable: setting for setting in DECLARATIONS.values()}


def __getattr__(name: str) -> Any:
    if name.startswith(KERNEL_PREFIX):
        return state.kernel_modes().get(name.removeprefix(KERNEL_PREFIX).lower())
    if name not in _SETTINGS:
        raise AttributeError(f"jaxrig.env has no variable {name!r}.{did_you_mean(name, _SETTINGS)}")
    choice = precedence.from_variable(_SETTINGS[name])
    return choice.value if choice else copy.copy(_SETTINGS[name].default)


def __dir__() -> list[str]:
    return list(_SETTINGS)
