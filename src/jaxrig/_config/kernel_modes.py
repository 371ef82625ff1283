"""The `kernels` setting for one kernel, which its own variable can overrule."""

import os

from jaxrig._config import state
from jaxrig._config.declarations import DECLARATIONS, KERNEL_PREFIX


def named() -> dict[str, str]:
    """The modes that `JAXRIG_KERNEL_<NAME>` variables set, by kernel."""
    return {
        variable.removeprefix(KERNEL_PREFIX).lower(): DECLARATIONS["kernels"].parse(text, variable)
        for variable, text in os.environ.items()
        if variable.startswith(KERNEL_PREFIX) and text.strip()
    }


def mode(name: str) -> str:
    """An `override` comes first, then the kernel's own variable, then the setting."""
    chosen: str = state.current("kernels")
    return chosen if "kernels" in state.overrides.get() else named().get(name.lower(), chosen)
