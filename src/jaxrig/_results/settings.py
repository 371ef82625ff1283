"""The settings under which results are computed, and the record of them that each one keeps."""

import contextlib
import platform
import sys
from collections.abc import Mapping
from typing import Any

from jaxrig._config import applying
from jaxrig._config.api import override
from jaxrig._support import jax_internals
from jaxrig._support.errors import warn

_PACKAGES = ("jaxrig", "jax", "jaxlib", "numpy", "numpyro")


def provenance() -> dict[str, Any]:
    """Return the settings in effect and the versions of the loaded packages, ready for JSON."""
    now = applying.values()
    loaded = {name: sys.modules[name].__version__ for name in _PACKAGES if name in sys.modules}
    return {
        "settings": now | {"xla_flags": dict(now["xla_flags"])},
        "versions": {"python": platform.python_version(), **loaded},
    }


def original_precision(provenance: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Return a context with the precision that a result was computed in, whatever it is now."""
    return override(x64=provenance["settings"]["x64"])


def allowing_nans() -> contextlib.AbstractContextManager[None]:
    """Return a context without JAX's NaN checks: in a fit or a chain, a NaN is only a status."""
    return override(debug_nans=False, debug_infs=False)


def warn_of_float32(work: str, harm: str) -> None:
    """Warn that `work`, such as sampling, does this `harm`, unless float64 is enabled."""
    if not jax_internals.option("jax_enable_x64"):
        warn(
            f"{work} in float32 {harm}. For float64, call jaxrig.configure() first, or make the "
            "call under jaxrig.override(x64=True)."
        )
