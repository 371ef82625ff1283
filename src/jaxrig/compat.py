"""Stand-ins for SciPy's `curve_fit`, and for the helpers of `elisa.util.config`.

Each of the helpers changes its own setting only.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, SupportsIndex

from jaxrig import _fork
from jaxrig._config import state
from jaxrig._config.api import configure_one
from jaxrig._config.record import record
from jaxrig._errors import warn

__all__ = [
    "curve_fit",
    "get_parallel_number",
    "jax_debug_nans",
    "jax_enable_x64",
    "set_cpu_cores",
    "set_jax_platform",
]


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = (-math.inf, math.inf),
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """`scipy.optimize.curve_fit`, for an `f(x, *params)` that is written with `jax.numpy`.

    It works in float64, with exact derivatives and the solver of `jaxrig.fit`. So `method`, `jac`
    and the tolerances are accepted and not used, and the data are always checked.

    Returns:
        `popt` and `pcov`. With `full_output`, also a dict of `nfev` and `fvec`, a message, and 1.

    Raises:
        RuntimeError: if no minimum is found.

    Example:
        >>> decay = lambda t, height, life: height * jnp.exp(-t / life)
        >>> popt, pcov = jaxrig.compat.curve_fit(decay, [0, 1, 2, 3], [8.0, 4.1, 1.9, 1.0])
        >>> popt.round(2).tolist()
        [8.02, 1.44]
    """
    from jaxrig._fitting.curve_fit import solve  # it imports JAX, which the helpers must not

    _fork.refuse_if_forked()
    *found, report = solve(f, xdata, ydata, p0, sigma, absolute_sigma, bounds, nan_policy, kwargs)
    return (*found, *report()) if full_output else tuple(found)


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
