"""Imports JAX despite variables that would make the import fail, like an empty `JAX_ENABLE_X64`.

The variables are changed only during the import. `precedence` later reads them as the user typed
them, and reports any that are invalid.
"""

import importlib
import os
import sys

from jaxrig._config import values
from jaxrig._config.declarations import DECLARATIONS


def _as_jax_spells_them() -> dict[str, str | None]:
    """Return JAX's variables respelt so that JAX accepts them, with `None` for those to hide."""
    spelt = {}
    for setting in DECLARATIONS.values():
        variable = str(setting.option).upper()
        if setting.name not in ("platform", "cache_dir") and variable in os.environ:
            try:
                value = setting.parser(os.environ[variable])
            except ValueError:
                value = None
            spelt[variable] = None if value == "auto" else values.as_variable(value)
    return spelt


def _import_jax() -> None:
    spelt = _as_jax_spells_them()
    typed = {variable: os.environ.pop(variable) for variable in spelt}
    os.environ.update({variable: text for variable, text in spelt.items() if text})
    try:
        importlib.import_module("jax")
    finally:
        os.environ.update(typed)


if "jax" not in sys.modules:
    _import_jax()
