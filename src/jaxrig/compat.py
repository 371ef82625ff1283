"""Stand-ins for SciPy's `curve_fit`, and for the helpers of `elisa.util.config`.

Each of the helpers changes its own setting only. One that is called while a module is being
imported gives way to what the user has configured.
"""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable
from typing import Any, SupportsIndex

from jaxrig._config import state
from jaxrig._config.api import configure_one, suggest_one
from jaxrig._config.record import record
from jaxrig._support import fork, tracebacks
from jaxrig._support.errors import warn
from jaxrig._support.type_aliases import ArrayLike, BoundsLike, PyTree

__all__ = [
    "curve_fit",
    "get_parallel_number",
    "jax_debug_nans",
    "jax_enable_x64",
    "set_cpu_cores",
    "set_jax_platform",
]


@tracebacks.hide_frames
def curve_fit(
    f: Callable[..., ArrayLike],
    xdata: ArrayLike,
    ydata: ArrayLike,
    p0: ArrayLike = None,
    sigma: ArrayLike = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: BoundsLike = (-math.inf, math.inf),
    method: str | None = None,
    jac: object = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: object,
) -> tuple[PyTree, ...]:
    """Fit as `scipy.optimize.curve_fit` does, but with jaxrig's solver.

    It always works in float64. Its derivatives are exact if `f` can be traced.

    Args:
        f: the model `f(x, *params)`, written with NumPy, JAX or any other library.
        xdata: the independent variable.
        ydata: the observations, or 0 if `f` returns the residuals.
        p0: the start. By default each parameter starts at 1, or inside its bounds.
        sigma: the standard deviations of `ydata`, or its covariance matrix. A point whose
            deviation is infinite has no weight.
        absolute_sigma: if false, the covariance is scaled by the reduced chi-squared.
        check_finite: if false, `xdata` may hold a NaN. `ydata` is always checked.
        bounds: `(lower, upper)`, or SciPy's `Bounds`.
        method: is checked, but all take the same solver.
        jac: is not used.
        full_output: whether to return the further results below.
        nan_policy: "omit" leaves out the points that hold a NaN. Otherwise they are an error.
        **kwargs: `loss` and `f_scale` make the fit robust, and `maxfev` or `max_nfev` limits the
            steps. SciPy's tolerances are not used.

    Returns:
        `popt` and `pcov`. With `full_output`, also SciPy's `infodict`, a message, and 1.

    Raises:
        RuntimeError: if no minimum is found.

    Examples:
        >>> decay = lambda t, height, life: height * jnp.exp(-t / life)
        >>> popt, pcov = jaxrig.compat.curve_fit(decay, [0, 1, 2, 3], [8.0, 4.1, 1.9, 1.0])
        >>> popt.round(2).tolist()
        [8.02, 1.44]
    """
    from jaxrig._fitting.scipy_compat.curve_fit import (
        solve,  # it imports JAX, which the helpers must not
    )

    fork.refuse_if_forked()
    given = p0, sigma, absolute_sigma, check_finite, bounds, method, nan_policy, kwargs
    *found, report = solve(f, xdata, ydata, *given)
    return (*found, *report()) if full_output else tuple(found)


def jax_enable_x64(use_x64: bool) -> None:
    """Turn 64-bit floats and integers on or off.

    Args:
        use_x64: the value for the `x64` setting.

    Examples:
        >>> jaxrig.compat.jax_enable_x64(True)
        >>> print(jnp.ones(3).dtype)
        float64
    """
    _set("x64", use_x64, "jax_enable_x64")


def set_jax_platform(platform: str | None = None) -> None:
    """Require a platform.

    Args:
        platform: such as "cpu" or "gpu". `None` takes it from `JAX_PLATFORM_NAME`, or else "cpu".

    Examples:
        >>> jaxrig.compat.set_jax_platform("cpu")
        >>> jax.default_backend()
        'cpu'
    """
    if platform is None:
        platform = record.user_variable("JAX_PLATFORM_NAME") or "cpu"
    _set("platform", platform, "set_jax_platform")


def set_cpu_cores(n: int) -> None:
    """Set the number of CPU devices.

    Args:
        n: how many. More than there are usable cores gives a warning, and one for each core.

    Examples:
        >>> jaxrig.compat.set_cpu_cores(1)
        >>> len(jax.devices("cpu"))
        1
    """
    count = _at_most(n, state.current("cores"), "cores")
    _set("cpu_devices", count, "set_cpu_cores")


def jax_debug_nans(flag: bool) -> None:
    """Turn the check for NaNs on or off.

    Args:
        flag: the value for the `debug_nans` setting.

    Examples:
        >>> jaxrig.compat.jax_debug_nans(True)
        >>> jaxrig.settings().debug_nans
        True
    """
    _set("debug_nans", flag, "jax_debug_nans")


def get_parallel_number(n: int | None) -> int:
    """Say how many local devices to use. This starts JAX, to count them.

    Args:
        n: how many are wanted, or `None` for all.

    Returns:
        `n`, or with a warning the number that there are, if that is less.

    Examples:
        >>> jaxrig.compat.get_parallel_number(1)
        1
    """
    import jax  # after `api`, which must be the first to import it

    fork.refuse_if_forked()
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
        count = int(n)  # ELISA truncates a float, such as os.cpu_count() / 2
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"n={n!r} must be a number of {things}.") from None
    if count <= 0:
        raise ValueError(f"n={n!r} must be at least 1.")
    if count > available and not _is_importing():  # the user cannot change a library's n
        warn(f"n={count} is more than the {available} {things} available, so {available} is used.")
    return min(count, available)
