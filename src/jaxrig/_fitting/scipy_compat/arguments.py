"""Reads the arguments of `curve_fit` by SciPy's rules, into forms that `fit` accepts."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrig._inputs import arrays, key_order, labels, masks, trees

# These tune SciPy's solvers and finite differences, and so change no minimum.
_IGNORED = {
    *("col_deriv", "diag", "diff_step", "epsfcn", "factor", "ftol", "gtol", "jac_sparsity"),
    *("tr_options", "tr_solver", "verbose", "workers", "x_scale", "xtol"),
}
_USED = {"f_scale", "loss", "max_nfev", "maxfev"}


class Data(NamedTuple):
    """The model and the data of a `curve_fit`."""

    f: Callable[..., Any]
    x: Any
    y: Any
    sigma: Any
    mask: np.ndarray | None
    """A mask that is false where `sigma` is infinite."""


def check_options(options: dict[str, Any], method: str | None, *, is_bounded: bool) -> None:
    if "args" in options:
        raise ValueError("'args' is not a supported keyword argument. Let f close over them.")
    for name in options.keys() - _IGNORED - _USED:
        raise TypeError(f"curve_fit has no argument {name!r}.")
    if method not in (None, "lm", "trf", "dogbox"):
        raise ValueError(f"method={method!r} must be None, 'lm', 'trf' or 'dogbox'.")
    if method == "lm" and is_bounded:
        raise ValueError("Method 'lm' only works for unconstrained problems. Leave method out.")


def start_and_bounds(f: Callable[..., Any], p0: Any, bounds: Any) -> tuple[np.ndarray, Any]:
    """Return the starting values, and the bounds or `None` if all of them are infinite."""
    p0 = None if p0 is None else arrays.as_numbers(p0, "p0")
    lower, upper = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    count = _count_parameters(f) if p0 is None else np.size(p0)
    sides = (arrays.as_numbers(side, "bounds").astype(float) for side in (lower, upper))
    lower, upper = (np.broadcast_to(side, count) for side in sides)
    start = _default_start(lower, upper) if p0 is None else np.ravel(p0).astype(float)
    if (lower < upper).all() and (is_outside := (start < lower) | (start > upper)).any():
        k = is_outside.argmax()
        raise ValueError(
            f"Initial guess is outside of provided bounds: p0[{k}] is {start[k]}, and its bounds "
            f"are ({lower[k]}, {upper[k]})."
        )
    return start, (lower, upper) if np.isfinite(np.array([lower, upper])).any() else None


def _count_parameters(f: Callable[..., Any]) -> int:
    parameters = inspect.signature(f).parameters.values()
    if (count := sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) - 1) < 1:
        raise ValueError("The signature of f does not say how many parameters it has. Give p0.")
    return count


def _default_start(lower: np.ndarray, upper: np.ndarray) -> Any:
    """Return SciPy's start: 1, or 1 inside a single bound, or midway between two."""
    has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
    middle = (np.where(has_lower, lower, 0) + np.where(has_upper, upper, 0)) / 2
    return np.select(
        [has_lower & has_upper, has_lower, has_upper], [middle, lower + 1, upper - 1], 1
    )


def read_data(
    f: Any, x: Any, y: Any, sigma: Any, start: np.ndarray, nan_policy: str | None
) -> Data:
    """Read the data, applying `nan_policy` and masking the points whose `sigma` is infinite."""
    if not (size := math.prod(np.shape(y := arrays.range_as_array(y, "ydata")))):
        raise ValueError("ydata must not be empty.")
    given, x = x, dict(x) if hasattr(x, "columns") else x
    if isinstance(x, list | tuple | range | np.ndarray):
        labels.check({"ydata": y}, {"xdata": x}, are_rows_apart=False)
        x, y = _as_floats(x, y)
    if not (kept := _points_to_keep(x, y, nan_policy)).all():
        x, y, sigma = _drop_points(kept, x, y, sigma)
    elif _needs_labels(f, given, x, start):
        labels.check({"ydata": y}, {"xdata": x}, are_rows_apart=False)
        f, x = functools.partial(call_with_bound_x, f, given), None
    if size == 1:  # as in SciPy, f may return residuals, for a ydata of 0
        with np.errstate(all="ignore"):
            y = np.full(np.shape(f(x, *start)) or 1, np.ravel(y)[0])
    if sigma is None:
        return Data(f, x, y, 1.0, None)
    values = arrays.as_numbers_and_mask(sigma, "sigma")[0]
    if values.size == 1 and values.ndim > np.ndim(y):
        sigma = values = values.ravel()
    if values.ndim > np.ndim(y) or not (np.isinf(values) | (values < 0)).any():
        return Data(f, x, y, sigma, None)
    mask = np.broadcast_to(~np.isinf(values), np.shape(y))
    return Data(f, x, y, abs(sigma if hasattr(sigma, "shape") else values), mask)


def _needs_labels(f: Callable[..., Any], given: Any, x: Any, start: np.ndarray) -> bool:
    """Return whether `f` needs pandas or xarray objects, as it does if it calls `x.std()`."""
    if not (columns := [leaf for leaf in jax.tree.leaves(x) if hasattr(leaf, "to_numpy")]):
        return False
    if x is columns[0] and not arrays.holds_numbers(x):
        return True
    expected = None
    try:
        with np.errstate(all="ignore"):
            expected = np.asarray(f(given, *start), float)
            found = f(trees.map_arrays(lambda x, _: np.asarray(x), x, "xdata"), *start)
        return not np.allclose(found, expected, rtol=1e-12, atol=0, equal_nan=True)
    except Exception:  # it takes only one of the two forms
        return expected is not None


def call_with_bound_x(f: Callable[..., Any], x: Any, _: None, *params: Any) -> Any:
    """Call `f` with an `x` that bypasses the fit's input checks. The fit's own `x` is `None`."""
    found = f(x, *params)
    return found.to_numpy() if hasattr(found, "to_numpy") else found


def _as_floats(x: Any, y: Any) -> tuple[np.ndarray, Any]:
    """Convert `x` to floats, and move its mask to `y`. The points lie along its last axes."""
    x, masked = arrays.as_numbers_and_mask(x, "xdata")
    if masked is not None:
        y, own = arrays.as_numbers_and_mask(y, "ydata")
        if masked.shape[masked.ndim - y.ndim :] != y.shape:
            raise masks.refusal("xdata", int(masked.sum()))
        masked = masked.reshape(-1, *y.shape).any(axis=0)
        y = np.ma.array(y, mask=masked if own is None else masked | own)
    return x.astype(float), y


def _points_to_keep(x: Any, y: Any, nan_policy: str | None) -> np.ndarray:
    """Return a mask of the points that `nan_policy` keeps."""
    if nan_policy == "propagate":
        raise ValueError("`nan_policy='propagate'` is not supported by this function.")
    if nan_policy not in (None, "raise", "omit"):
        raise ValueError(
            f"nan_policy must be one of {{None, 'raise', 'omit'}}, not {nan_policy!r}."
        )
    if nan_policy is None:
        return np.array(True)
    y = arrays.as_numbers_and_mask(y, "ydata")[0]
    columns = filter(arrays.is_numeric, jax.tree.leaves(trees.with_columns(x, "xdata")))
    nans = [np.isnan(arrays.as_numbers_and_mask(column, "xdata")[0]) for column in columns]
    if nan_policy == "raise" and any(x.any() for x in (*nans, np.isnan(y))):
        raise ValueError("The input contains nan values. Pass nan_policy='omit' to drop them.")
    by_point = [x.reshape(-1, *y.shape).any(axis=0) for x in nans if x.any()]
    return ~functools.reduce(np.logical_or, by_point, np.isnan(y))  # type: ignore[no-any-return]


def _drop_points(kept: np.ndarray, x: Any, y: Any, sigma: Any) -> tuple[Any, Any, Any]:
    """Drop the points that are not `kept`, as SciPy does. A mask would leave them in `x`."""

    def select(values: Any) -> Any:
        numbers, masked = arrays.as_numbers_and_mask(values, "xdata")
        return (numbers if masked is None else np.ma.array(numbers, mask=masked))[..., kept]

    labels.check({"ydata": y}, {"xdata": x, "sigma": sigma}, are_rows_apart=False)
    if np.shape(sigma) == kept.shape:
        sigma = select(sigma)
    elif np.shape(sigma) == (kept.size, kept.size):
        sigma = np.asanyarray(sigma)[np.ix_(kept.ravel(), kept.ravel())]
    return key_order.map_leaves(select, trees.with_columns(x, "xdata")), select(y), sigma
