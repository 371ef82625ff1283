"""Stand-ins for the helpers of `elisa.util.config`. Each changes its own setting only."""

import operator
from typing import SupportsIndex

from jaxrig import _fork
from jaxrig._config import state
from jaxrig._config.api import configure_one
from jaxrig._config.record import record
from jaxrig._errors import warn

__all__ = [
    "get_parallel_number",
    "jax_debug_nans",
    "jax_enable_x64",
    "set_cpu_cores",
    "set_jax_platform",
]


def jax_enable_x64(use_x64: bool) -> None:
    """Turn 64-bit floats and integers on or off."""
    configure_one("x64", use_x64, "argument (jax_enable_x64)")


def set_jax_platform(platform: str | None = None) -> None:
    """Require a platform. `None` takes it from `JAX_PLATFORM_NAME`, else "cpu"."""
    if platform is None:
        platform = record.users_variable("JAX_PLATFORM_NAME") or "cpu"
    configure_one("platform", platform, "argument (set_jax_platform)")


def set_cpu_cores(n: int) -> None:
    """Set the number of host devices. More than the core budget warns, and gives the budget."""
    count = _at_most(n, state.current("cores"), "cores")
    configure_one("cpu_devices", count, "argument (set_cpu_cores)")


def jax_debug_nans(flag: bool) -> None:
    """Turn the check for NaNs on or off."""
    configure_one("debug_nans", flag, "argument (jax_debug_nans)")


def get_parallel_number(n: int | None) -> int:
    """How many local devices to use: all for `None`, else `n` at most. Starts JAX to count them."""
    import jax  # after `api`, which must be the first to import it

    _fork.refuse_if_forked()
    available = jax.local_device_count()
    return available if n is None else _at_most(n, available, "devices")


def _at_most(n: SupportsIndex | float | str, available: int, things: str) -> int:
    try:
        count = int(n) if isinstance(n, str) or float(n).is_integer() else operator.index(n)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise TypeError(f"n={n!r} must be a whole number of {things}.") from None
    if count <= 0:
        raise ValueError(f"n={n!r} must be at least 1.")
    if count > available:
        warn(f"n={count} is more than the {available} {things} available, so {available} is used.")
    return min(count, available)
