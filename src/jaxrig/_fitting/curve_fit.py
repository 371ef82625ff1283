"""`compat.curve_fit`: SciPy's conventions, around `fit`."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy  # which loads `optimize` only when it is used

from jaxrig._config.api import override
from jaxrig._fitting import api
from jaxrig._fitting.inputs import spec
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import arrays, key_order, labels, masks, trees

# They tune SciPy's solvers and finite differences, which change no minimum.
_IGNORED = {
    *("col_deriv", "diag", "diff_step", "epsfcn", "f_scale", "factor", "ftol", "gtol"),
    *("jac_sparsity", "tr_options", "tr_solver", "verbose", "workers", "x_scale", "xtol"),
}


def solve(
    f: Callable[..., Any],
    x: Any,
    y: Any,
    p0: Any,
    sigma: Any,
    absolute_sigma: bool,
    bounds: Any,
    nan_policy: str | None,
    options: dict[str, Any],
) -> tuple[Any, ...]:
    """The parameters, their covariance, and a function that gives the rest of `full_output`."""
    max_steps = _step_limit(options)
    p0 = None if p0 is None else arrays.as_numbers(p0, "p0")
    lower, upper = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    count = _count_parameters(f) if p0 is None else np.size(p0)
    sides = (arrays.as_numbers(side, "bounds").astype(float) for side in (lower, upper))
    lower, upper = (np.broadcast_to(side, count) for side in sides)
    start = _feasible(lower, upper) if p0 is None else np.ravel(p0)
    x = dict(x) if hasattr(x, "columns") else x
    if isinstance(x, list | tuple | range | np.ndarray):
        labels.check({"ydata": y}, {"xdata": x}, are_rows_apart=False)
        x, y = _as_floats(x, y)
    if not (kept := _kept_points(x, y, nan_policy)).all():
        x, y, sigma = _only(kept, x, y, sigma)
    is_bounded = np.isfinite(np.array([lower, upper])).any()
    with override(x64=True):
        given = spec.fit(
            lambda p, x: f(x, *p),
            x=x,
            y=y,
            p0=start,
            likelihood="gaussian",
            sigma=1.0 if sigma is None else sigma,
            mask=None,
            bounds=(lower, upper) if is_bounded else None,
            fixed=(),
            max_steps=max_steps,
        )
        best = api.solve_quietly(Batch.of(given))  # SciPy has its own ways to report a failure
    if best.status == FitStatus.TOO_FEW_POINTS:
        raise TypeError(f"f has {count} parameters, which is more than there are points.")
    if not (best.converged or best.status == FitStatus.SINGULAR):
        raise RuntimeError(f"Optimal parameters not found: {best.message}")
    covariance, dof = np.array(best.covariance), int(best.dof)  # type: ignore[arg-type]
    if not np.isfinite(covariance).all() or not (absolute_sigma or dof):
        covariance[...] = np.inf
        message = f"Covariance of the parameters could not be estimated. {best.message}"
        warnings.warn(message, scipy.optimize.OptimizeWarning, stacklevel=4)
    elif not absolute_sigma:
        covariance *= float(best.deviance) / dof

    def report() -> tuple[Any, ...]:
        residuals = -np.asarray(best.residuals)
        return {"nfev": int(best.steps) + 1, "fvec": residuals}, best.message, 1

    return np.array(best.params), covariance, report


def _as_floats(x: Any, y: Any) -> tuple[np.ndarray, Any]:
    """Also mask `ydata` wherever `xdata` is masked, whose points lie along its last axes."""
    x, masked = arrays.measurements(x, "xdata")
    if masked is not None:
        y, own = arrays.measurements(y, "ydata")
        if masked.shape[masked.ndim - y.ndim :] != y.shape:
            raise masks.refusal("xdata", int(masked.sum()))
        masked = masked.reshape(-1, *y.shape).any(axis=0)
        y = np.ma.array(y, mask=masked if own is None else masked | own)
    return x.astype(float), y


def _step_limit(options: dict[str, Any]) -> int:
    if options.pop("loss", "linear") != "linear":
        raise ValueError(
            "loss must be 'linear'. For a robust fit, give jaxrig.fit a likelihood such as "
            "lambda mean, p: dist.StudentT(4, mean, p['scale'])."
        )
    for name in options.keys() - _IGNORED - {"maxfev", "max_nfev"}:
        raise TypeError(f"curve_fit has no argument {name!r}.")
    return options.get("maxfev") or options.get("max_nfev") or api.MAX_STEPS


def _count_parameters(f: Callable[..., Any]) -> int:
    parameters = inspect.signature(f).parameters.values()
    if (count := sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) - 1) < 1:
        raise ValueError("The signature of f does not say how many parameters it has. Give p0.")
    return count


def _feasible(lower: np.ndarray, upper: np.ndarray) -> Any:
    """SciPy's start: 1, or 1 inside a single bound, or midway between two."""
    has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
    middle = (np.where(has_lower, lower, 0) + np.where(has_upper, upper, 0)) / 2
    return np.select(
        [has_lower & has_upper, has_lower, has_upper], [middle, lower + 1, upper - 1], 1
    )


def _kept_points(x: Any, y: Any, nan_policy: str | None) -> np.ndarray:
    if nan_policy not in (None, "raise", "omit"):
        raise ValueError(f"nan_policy={nan_policy!r} must be None, 'raise' or 'omit'.")
    if nan_policy != "omit":
        return np.array(True)
    y = arrays.measurements(y, "ydata")[0]
    columns = jax.tree.leaves(trees.with_columns(x, "xdata"))
    x = [arrays.measurements(column, "xdata")[0] for column in columns]
    return np.asarray(~(np.isnan(y) | np.isnan(x).reshape(-1, *y.shape).any(axis=0)))


def _only(kept: np.ndarray, x: Any, y: Any, sigma: Any) -> tuple[Any, Any, Any]:
    """Drop the other points, as SciPy does. A mask would leave them in the `x` that `f` sees."""

    def select(values: Any) -> Any:
        numbers, masked = arrays.measurements(values, "xdata")
        return (numbers if masked is None else np.ma.array(numbers, mask=masked))[..., kept]

    labels.check({"ydata": y}, {"xdata": x, "sigma": sigma}, are_rows_apart=False)
    if np.shape(sigma) == kept.shape:
        sigma = select(sigma)
    elif np.shape(sigma) == (kept.size, kept.size):
        sigma = np.asanyarray(sigma)[np.ix_(kept.ravel(), kept.ravel())]
    return key_order.map_leaves(select, trees.with_columns(x, "xdata")), select(y), sigma
