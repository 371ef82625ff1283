"""Stand-ins for SciPy's `curve_fit`, and for the helpers of `elisa.util.config`.

Each of the helpers changes its own setting only. One that is called while a module is being
imported gives way to what the user has configured.
"""

import contextlib
import math
import traceback
from collections.abc import Callable
from typing import Any, SupportsIndex

from jaxrig import _fork
from jaxrig._config import state
from jaxrig._config.api import configure_one, suggest_one
from jaxrig._config.record import record
from jaxrig._errors import warn

__all__ = [
    "curve_fit",
    "get_parallel_number",
    "jax_debug_nans",
    "jax_enable_x64",
    "jax_pmap_shmap_merge",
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
    _set("x64", use_x64, "jax_enable_x64")


def set_jax_platform(platform: str | None = None) -> None:
    """Require a platform. `None` takes it from `JAX_PLATFORM_NAME`, else "cpu"."""
    if platform is None:
        platform = record.users_variable("JAX_PLATFORM_NAME") or "cpu"
    _set("platform", platform, "set_jax_platform")


def set_cpu_cores(n: int) -> None:
    """Set the number of host devices. More than the core budget warns, and gives the budget."""
    count = _at_most(n, state.current("cores"), "cores")
    _set("cpu_devices", count, "set_cpu_cores")


def jax_debug_nans(flag: bool) -> None:
    """Turn the check for NaNs on or off."""
    _set("debug_nans", flag, "jax_debug_nans")


def jax_pmap_shmap_merge(flag: bool) -> contextlib.AbstractContextManager[None]:
    """A `with` block that changes nothing, since the JAX that jaxrig needs has only one `pmap`."""
    return contextlib.nullcontext()


def get_parallel_number(n: int | None) -> int:
    """How many local devices to use: all for `None`, else `n` at most. Starts JAX to count them."""
    import jax  # after `api`, which must be the first to import it

    _fork.refuse_if_forked()
    available = jax.local_device_count()
    return available if n is None else _at_most(n, available, "devices")


def _set(name: str, value: Any, caller: str) -> None:
    if _is_importing():
        suggest_one(name, value, f"an import ({caller})")
    else:
        configure_one(name, value, f"argument ({caller})")


def _is_importing() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "importlib._bootstrap" in modules


def _at_most(n: SupportsIndex | float | str, available: int, things: str) -> int:
    try:
        count = int(n)  # ELISA drops a fraction, as of os.cpu_count() / 2
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"n={n!r} must be a number of {things}.") from None
    if count <= 0:
        raise ValueError(f"n={n!r} must be at least 1.")
    if count > available and not _is_importing():  # the user could not mend a library's n
        warn(f"n={count} is more than the {available} {things} available, so {available} is used.")
    return min(count, available)
