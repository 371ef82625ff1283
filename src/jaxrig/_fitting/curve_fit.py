"""`compat.curve_fit`: SciPy's conventions, around `fit`."""

import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy  # which loads `optimize` only when it is used

from jaxrig._compile import runners
from jaxrig._config.api import override
from jaxrig._fitting import api, robust_losses
from jaxrig._fitting.inputs import spec
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.result import Fit
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import arrays, key_order, labels, masks, trees, units

# They tune SciPy's solvers and finite differences, which change no minimum.
_IGNORED = {
    *("col_deriv", "diag", "diff_step", "epsfcn", "factor", "ftol", "gtol", "jac_sparsity"),
    *("tr_options", "tr_solver", "verbose", "workers", "x_scale", "xtol"),
}
_USED = {"f_scale", "loss", "max_nfev", "maxfev"}
_MOST_FORESEEN_FALL = 9  # by a Gauss-Newton step, in units of the residuals' variance


class _Data(NamedTuple):
    f: Callable[..., Any]
    x: Any
    y: Any
    sigma: Any
    mask: np.ndarray | None
    """False where `sigma` is infinite."""


def solve(
    f: Callable[..., Any],
    x: Any,
    y: Any,
    p0: Any,
    sigma: Any,
    absolute_sigma: bool,
    check_finite: bool | None,
    bounds: Any,
    method: str | None,
    nan_policy: str | None,
    options: dict[str, Any],
) -> tuple[Any, ...]:
    """The parameters, their covariance, and a function that gives the rest of `full_output`."""
    start, limits = _start_and_bounds(f, p0, bounds)
    _check_options(options, method, is_bounded=limits is not None)
    loss = robust_losses.of(options.get("loss", "linear"), options.get("f_scale", 1.0))
    data = _read(f, x, y, sigma, start, nan_policy)
    if check_finite is False and type(data.x) is np.ndarray and np.isnan(data.x).any():
        data = data._replace(f=functools.partial(_with_own_x, f, data.x), x=None)
    max_steps = int(min(options.get("maxfev") or options.get("max_nfev") or api.MAX_STEPS, 2**31))
    pose = functools.partial(_pose, bounds=limits, max_steps=max_steps)
    with override(x64=True):
        robust = pose(data, start) if loss is None else pose(_with_loss(data, loss), start)
        best = api.solve_quietly(robust)  # SciPy has its own ways to report a failure
    if best.status == FitStatus.TOO_FEW_POINTS:
        raise TypeError(
            f"The number of func parameters={len(start)} must not exceed the number of data points."
        )
    params, covariance = np.array(best.params), np.array(best.covariance)

    @functools.cache
    def linearised(with_loss: bool) -> tuple[np.ndarray, ...]:
        with override(x64=True):
            batch = robust if with_loss or loss is None else pose(data, params)
            problem = dataclasses.replace(batch.shared, start=params)
            return tuple(map(np.asarray, runners.call_once(_linearised, problem)))

    if best.status == FitStatus.STALLED and _is_near_minimum(best, *linearised(loss is not None)):
        covariance = robust_losses.inverse_of_normal_matrix(linearised(False)[1])
    elif not (best.converged or best.status == FitStatus.SINGULAR):
        raise RuntimeError(f"Optimal parameters not found: {best.message}")
    if loss is not None and np.isfinite(covariance).all():
        covariance = loss.covariance(*linearised(False))
    # SciPy counts a point whose sigma is infinite.
    dof = int(best.dof) + (0 if data.mask is None else np.count_nonzero(~data.mask))  # type: ignore[arg-type]
    if not np.isfinite(covariance).all() or not (absolute_sigma or dof):
        covariance[...] = np.inf
        message = f"Covariance of the parameters could not be estimated. {best.message}"
        warnings.warn(message, scipy.optimize.OptimizeWarning, stacklevel=4)
    elif not absolute_sigma:
        covariance *= float(best.deviance) / dof
    return params, covariance, lambda: (_information(best, *linearised(False)), best.message, 1)


def _pose(data: _Data, start: np.ndarray, **limits: Any) -> Batch:
    f, x, y, sigma, mask = data
    given = {"x": x, "y": y, "sigma": sigma, "mask": mask, "likelihood": "gaussian", "fixed": ()}
    return Batch.of(spec.fit(lambda p, x: f(x, *p), p0=start, **given, **limits))


def _linearised(problem: Regression) -> tuple[jax.Array, jax.Array]:
    """At its start: the model less the data, and the Jacobian of that, in standard deviations."""
    mean, slopes = problem.mean_and_slopes(problem.start)
    weigh, residuals = problem.likelihood.standardise(problem.observed, mean, 0)
    slopes = problem.counted(weigh(slopes)).reshape(len(slopes), -1)
    return -problem.counted(residuals).ravel(), slopes.T


def _is_near_minimum(best: Fit, residuals: np.ndarray, jacobian: np.ndarray) -> bool:
    """Whether a search has stalled on a kink or in noise, where SciPy's reports success."""
    jacobian = jacobian[:, ~np.asarray(best.at_bound)]
    if not (np.isfinite(jacobian).all() and jacobian.any(axis=0).all()):
        return False
    foreseen = np.sum((np.linalg.qr(jacobian)[0].T @ residuals) ** 2)
    return bool(foreseen < _MOST_FORESEEN_FALL * best.deviance / max(1, int(best.dof or 0)))


def _information(best: Fit, residuals: np.ndarray, jacobian: np.ndarray) -> dict[str, Any]:
    """MINPACK's keys, which hold a pivoted QR factorisation of the Jacobian."""
    q, r, order = scipy.linalg.qr(jacobian, mode="economic", pivoting=True)
    factor = np.pad(r.T, ((0, 0), (0, len(residuals) - len(r))))
    found = {"fjac": factor, "ipvt": order + 1, "qtf": q.T @ residuals}
    return {"nfev": int(best.steps) + 1, "fvec": residuals} | found


def _with_loss(data: _Data, loss: robust_losses.Loss) -> _Data:
    """A problem whose sum of squares is the loss. Its model gives the transformed residuals."""
    (y, masked), f = arrays.measurements(data.y, "ydata"), data.f
    mask = data.mask if masked is None else ~masked & (True if data.mask is None else data.mask)
    sigma = arrays.as_numbers(data.sigma, "sigma")
    is_matrix = y.ndim == 1 and sigma.shape == 2 * y.shape
    sigma = sigma * (units.covariance_factor if is_matrix else units.sigma_factor)(
        data.y, data.sigma
    )
    weights = np.linalg.inv(np.linalg.cholesky(sigma)) if is_matrix else 1 / sigma

    def transformed(given: Any, *params: Any) -> Any:
        x, y, weights = given
        return loss.root(
            weights @ (f(x, *params) - y) if is_matrix else (f(x, *params) - y) * weights
        )

    return _Data(transformed, (data.x, y, weights), 0 * y, 1.0, mask)


def _check_options(options: dict[str, Any], method: str | None, *, is_bounded: bool) -> None:
    if "args" in options:
        raise ValueError("'args' is not a supported keyword argument. Let f close over them.")
    for name in options.keys() - _IGNORED - _USED:
        raise TypeError(f"curve_fit has no argument {name!r}.")
    if method not in (None, "lm", "trf", "dogbox"):
        raise ValueError(f"method={method!r} must be None, 'lm', 'trf' or 'dogbox'.")
    if method == "lm" and is_bounded:
        raise ValueError("Method 'lm' only works for unconstrained problems. Leave method out.")


def _start_and_bounds(f: Callable[..., Any], p0: Any, bounds: Any) -> tuple[np.ndarray, Any]:
    p0 = None if p0 is None else arrays.as_numbers(p0, "p0")
    lower, upper = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    count = _count_parameters(f) if p0 is None else np.size(p0)
    sides = (arrays.as_numbers(side, "bounds").astype(float) for side in (lower, upper))
    lower, upper = (np.broadcast_to(side, count) for side in sides)
    start = _feasible(lower, upper) if p0 is None else np.ravel(p0).astype(float)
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


def _feasible(lower: np.ndarray, upper: np.ndarray) -> Any:
    """SciPy's start: 1, or 1 inside a single bound, or midway between two."""
    has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
    middle = (np.where(has_lower, lower, 0) + np.where(has_upper, upper, 0)) / 2
    return np.select(
        [has_lower & has_upper, has_lower, has_upper], [middle, lower + 1, upper - 1], 1
    )


def _read(f: Any, x: Any, y: Any, sigma: Any, start: np.ndarray, nan_policy: str | None) -> _Data:
    if not (size := math.prod(np.shape(y := arrays.unrolled(y, "ydata")))):
        raise ValueError("ydata must not be empty.")
    given, x = x, dict(x) if hasattr(x, "columns") else x
    if isinstance(x, list | tuple | range | np.ndarray):
        labels.check({"ydata": y}, {"xdata": x}, are_rows_apart=False)
        x, y = _as_floats(x, y)
    if not (kept := _kept_points(x, y, nan_policy)).all():
        x, y, sigma = _only(kept, x, y, sigma)
    elif _needs_labels(f, given, x, start):
        labels.check({"ydata": y}, {"xdata": x}, are_rows_apart=False)
        f, x = functools.partial(_with_own_x, f, given), None
    if size == 1:  # as in SciPy, f may return residuals, for a ydata of 0
        with np.errstate(all="ignore"):
            y = np.full(np.shape(f(x, *start)) or 1, np.ravel(y)[0])
    if sigma is None:
        return _Data(f, x, y, 1.0, None)
    values = arrays.measurements(sigma, "sigma")[0]
    if values.size == 1 and values.ndim > np.ndim(y):
        sigma = values = values.ravel()
    if values.ndim > np.ndim(y) or not (np.isinf(values) | (values < 0)).any():
        return _Data(f, x, y, sigma, None)
    mask = np.broadcast_to(~np.isinf(values), np.shape(y))
    return _Data(f, x, y, abs(sigma if hasattr(sigma, "shape") else values), mask)


def _needs_labels(f: Callable[..., Any], given: Any, x: Any, start: np.ndarray) -> bool:
    """Whether f must get pandas's or xarray's own objects, as it does if it calls `x.std()`."""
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


def _with_own_x(f: Callable[..., Any], x: Any, _: None, *params: Any) -> Any:
    found = f(x, *params)
    return found.to_numpy() if hasattr(found, "to_numpy") else found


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


def _kept_points(x: Any, y: Any, nan_policy: str | None) -> np.ndarray:
    if nan_policy == "propagate":
        raise ValueError("`nan_policy='propagate'` is not supported by this function.")
    if nan_policy not in (None, "raise", "omit"):
        raise ValueError(
            f"nan_policy must be one of {{None, 'raise', 'omit'}}, not {nan_policy!r}."
        )
    if nan_policy is None:
        return np.array(True)
    y = arrays.measurements(y, "ydata")[0]
    columns = filter(arrays.is_numeric, jax.tree.leaves(trees.with_columns(x, "xdata")))
    nans = [np.isnan(arrays.measurements(column, "xdata")[0]) for column in columns]
    if nan_policy == "raise" and any(x.any() for x in (*nans, np.isnan(y))):
        raise ValueError("The input contains nan values. Pass nan_policy='omit' to drop them.")
    by_point = [x.reshape(-1, *y.shape).any(axis=0) for x in nans if x.any()]
    return ~functools.reduce(np.logical_or, by_point, np.isnan(y))  # type: ignore[no-any-return]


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
