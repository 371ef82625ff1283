"""SciPy's and Minuit's minima of a toy's deviance, with their default settings."""

import numpy as np
from iminuit import Minuit
from scipy import optimize

_IMPOSSIBLE = 1e30


def lowest_deviances(toys, data, start):
    """SciPy's and Minuit's, whether or not they claim to have converged."""
    names, noise = toys.names, toys.family.noise
    start = np.array([start[name] for name in names])
    bounds = np.array([toys.family.parameters[name].bounds for name in names], float)

    def deviance(values):
        found = toys.deviance(dict(zip(names, values, strict=True)), data)
        return found if np.isfinite(found) else _IMPOSSIBLE

    def residuals(values):
        p = dict(zip(names, values, strict=True))
        found = noise.residuals(data, toys.mean(p, data), p)
        return np.where(np.isfinite(found), found, _IMPOSSIBLE**0.5)

    with np.errstate(all="ignore"):
        if noise.is_a_sum_of_squares:
            method = "trf" if np.isfinite(bounds).any() else "lm"  # as `curve_fit` chooses
            scipys = optimize.least_squares(residuals, start, bounds=bounds.T, method=method).x
        else:
            scipys = optimize.minimize(deviance, start, bounds=bounds).x
        minuit = Minuit(deviance, start)
        minuit.limits = bounds
        return deviance(scipys), deviance(np.array(minuit.migrad().values))
