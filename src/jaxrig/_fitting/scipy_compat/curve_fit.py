"""Runs a `curve_fit` with jaxrig's solver, and reports the outcome by SciPy's conventions."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy  # which loads `optimize` only when it is used

from jaxrig._compile import runners
from jaxrig._config.api import override
from jaxrig._fitting import api
from jaxrig._fitting.inputs import spec
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.result import Fit
from jaxrig._fitting.scipy_compat import arguments, robust_losses
from jaxrig._fitting.scipy_compat.arguments import Data
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import arrays, units

_MAX_PREDICTED_REDUCTION = 9  # in units of the residuals' variance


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
    """Return `popt`, `pcov`, and a function that computes the rest of `full_output`."""
    units.check_parameters(p0, bounds, (x, y))
    start, limits = arguments.start_and_bounds(f, p0, bounds)
    arguments.check_options(options, method, is_bounded=limits is not None)
    loss = robust_losses.of(options.get("loss", "linear"), options.get("f_scale", 1.0))
    data = arguments.read_data(f, x, y, sigma, start, nan_policy)
    if check_finite is False and type(data.x) is np.ndarray and np.isnan(data.x).any():
        # `fit` refuses a NaN in x, so bind x into the model.
        data = data._replace(f=functools.partial(arguments.call_with_bound_x, f, data.x), x=None)
    max_steps = int(min(options.get("maxfev") or options.get("max_nfev") or api.MAX_STEPS, 2**31))
    make_batch = functools.partial(_make_batch, bounds=limits, max_steps=max_steps)
    with override(x64=True):
        fitted = make_batch(data if loss is None else _with_loss(data, loss), start)
        best = api.solve_quietly(fitted)  # SciPy has its own ways to report a failure
    if best.status == FitStatus.TOO_FEW_POINTS:
        raise TypeError(
            f"The number of func parameters={len(start)} must not exceed the number of data points."
        )
    params, covariance = np.array(best.params), np.array(best.covariance)

    @functools.cache
    def linearised(with_loss: bool) -> tuple[np.ndarray, ...]:
        with override(x64=True):
            batch = fitted if with_loss or loss is None else make_batch(data, params)
            problem = dataclasses.replace(batch.shared, start=params)
            return tuple(map(np.asarray, runners.call_once(_residuals_and_jacobian, problem)))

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
    return params, covariance, lambda: (_infodict(best, *linearised(False)), best.message, 1)


def _make_batch(data: Data, start: np.ndarray, **limits: Any) -> Batch:
    f, x, y, sigma, mask = data
    given = {"x": x, "y": y, "sigma": sigma, "mask": mask, "likelihood": "gaussian", "fixed": ()}
    return Batch.of(spec.fit(lambda p, x: f(x, *p), p0=start, **given, **limits))


def _residuals_and_jacobian(problem: Regression) -> tuple[jax.Array, jax.Array]:
    """Return `(model - y) / sigma` and its Jacobian, at the problem's start."""
    mean, slopes = problem.mean_and_slopes(problem.start)
    weigh, residuals = problem.likelihood.standardise(problem.observed, mean, 0)
    slopes = problem.counted(weigh(slopes)).reshape(len(slopes), -1)
    return -problem.counted(residuals).ravel(), slopes.T


def _is_near_minimum(best: Fit, residuals: np.ndarray, jacobian: np.ndarray) -> bool:
    """Return whether a stalled fit is so near a minimum that a Gauss-Newton step gains little.

    The solver stalls on a kink or in numerical noise, where SciPy reports success.
    """
    jacobian = jacobian[:, ~np.asarray(best.at_bound)]
    if not (np.isfinite(jacobian).all() and jacobian.any(axis=0).all()):
        return False
    predicted = np.sum((np.linalg.qr(jacobian)[0].T @ residuals) ** 2)
    return bool(predicted < _MAX_PREDICTED_REDUCTION * best.deviance / max(1, int(best.dof or 0)))


def _infodict(best: Fit, residuals: np.ndarray, jacobian: np.ndarray) -> dict[str, Any]:
    """Return MINPACK's `infodict`, which holds a pivoted QR factorisation of the Jacobian."""
    q, r, order = scipy.linalg.qr(jacobian, mode="economic", pivoting=True)
    factor = np.pad(r.T, ((0, 0), (0, len(residuals) - len(r))))
    found = {"fjac": factor, "ipvt": order + 1, "qtf": q.T @ residuals}
    return {"nfev": int(best.steps) + 1, "fvec": residuals} | found


def _with_loss(data: Data, loss: robust_losses.Loss) -> Data:
    """Return data whose sum of squares is the robust loss.

    The new model gives the transformed residuals, and the new `y` is zero.
    """
    (y, masked), f = arrays.as_numbers_and_mask(data.y, "ydata"), data.f
    mask = data.mask if masked is None else ~masked & (True if data.mask is None else data.mask)
    sigma = arrays.as_numbers(data.sigma, "sigma")
    is_matrix = y.ndim == 1 and sigma.shape == 2 * y.shape
    sigma = sigma * (units.covariance_factor if is_matrix else units.sigma_factor)(
        data.y, data.sigma
    )
    weights = np.linalg.inv(np.linalg.cholesky(sigma)) if is_matrix else 1 / sigma

    def transformed(given: Any, *params: Any) -> Any:
        x, y, weights = given
        return loss.transform(
            weights @ (f(x, *params) - y) if is_matrix else (f(x, *params) - y) * weights
        )

    return Data(transformed, (data.x, y, weights), 0 * y, 1.0, mask)
