"""What produced a result, for its `to_dict`."""

import platform
import sys
from typing import Any

from jaxrig._config.api import settings

_PACKAGES = ("jaxrig", "jax", "jaxlib", "numpy", "numpyro")


def provenance() -> dict[str, Any]:
    """The settings in effect now and the versions of the packages loaded, ready for JSON."""
    now = settings().to_dict()
    loaded = {name: sys.modules[name].__version__ for name in _PACKAGES if name in sys.modules}
    return {
        "settings": now | {"xla_flags": dict(now["xla_flags"])},
        "versions": {"python": platform.python_version(), **loaded},
    }
