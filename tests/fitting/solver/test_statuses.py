"""Thousands of seeded problems, in random units and from rough starts, judged by SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxrig

from helpers import allows_failed_fits

pytestmark = pytest.mark.slow

COUNT = 300
T = np.linspace(0, 10, 48)
ROWS, COLUMNS = np.mgrid[-4:5, -4:5].reshape(2, -1).astype(float)


def decay(p, xp):
    return p[0] * xp.exp(-T / p[1]) + p[2]


def two_decays(p, xp):
    return p[0] * xp.exp(-T / p[1]) + p[2] * xp.exp(-T / p[3])


def peak(p, xp):
    return p[0] * xp.exp(-0.5 * ((T - p[1]) / p[2]) ** 2) + p[3]


def hill(p, xp):
    return p[0] + p[1] / (1 + (T / p[2]) ** p[3])


def ringing(p, xp):
    return p[0] * xp.exp(-T / p[1]) * xp.cos(p[2] * T + p[3])


def ellipse(p, xp):
    along = (ROWS - p[1]) * xp.cos(p[4]) + COLUMNS * xp.sin(p[4])
    across = COLUMNS * xp.cos(p[4]) - (ROWS - p[1]) * xp.sin(p[4])
    return p[0] * xp.exp(-0.5 * ((along / p[2]) ** 2 + (across / p[3]) ** 2))


# Typical values, and how far the truth and the start stray from them, in their logarithms.
FAMILIES = {
    decay: ([1, 2, 0.2], 0.7, 1),
    two_decays: ([1, 0.5, 0.5, 4], 0.3, 0.7),
    peak: ([1, 5, 1, 0.2], 0.2, 0.3),
    hill: ([0.2, 1, 3, 1.5], 0.4, 0.6),
    ringing: ([1, 4, 1.5, 1], 0.3, 0.2),
    ellipse: ([1, 0.3, 1.5, 1.5, 1], 0.4, None),  # it starts round, where the angle is idle
}


def problems(family, count, seed):
    """The signal is from 3 to 1,000 times the noise."""
    random, (typical, spread, error) = np.random.default_rng(seed), FAMILIES[family]
    truths = typical * random.lognormal(0, spread, (count, len(typical)))
    starts = truths * random.lognormal(0, error, truths.shape) if error else typical + 0 * truths
    sigmas = 10 ** random.uniform(-3, -0.5, (count, 1))
    ys = random.normal([family(p, np) for p in truths], sigmas)
    return ys, sigmas, starts, 10 ** random.uniform(-12, 12, truths.shape)


def fit_all(family, ys, sigmas, starts, units, bounds):
    return jaxrig.fit_many(
        lambda p, units: family(p / units, jnp),
        *(units, ys, starts * units),
        sigma=np.broadcast_to(sigmas, ys.shape),
        bounds=bounds and tuple(limit * units for limit in bounds),
        per_set=("x", "p0", "sigma", *["bounds"] * bool(bounds)),
    )


def least_squares(family, y, sigma, start, bounds):
    with np.errstate(all="ignore"):
        return optimize.least_squares(
            lambda p: np.nan_to_num((family(p, np) - y) / sigma, nan=1e9).clip(-1e9, 1e9),
            np.clip(start, *bounds) if bounds else start,
            "3-point",
            bounds or (-np.inf, np.inf),
            ftol=1e-12,
        )


@pytest.mark.parametrize(
    ("family", "is_bounded"), [*((f, False) for f in FAMILIES), (two_decays, True), (peak, True)]
)
@allows_failed_fits
def test_converged_means_a_minimum_and_few_that_scipy_finds_are_missed(family, is_bounded):
    ys, sigmas, starts, units = problems(family, COUNT, seed=0)
    bounds = (starts / 2, starts * 2) if is_bounded else None
    fits = fit_all(family, ys, sigmas, starts, units, bounds)
    params, errors = np.asarray(fits.params) / units, np.asarray(fits.stderr) / units
    behind = ahead = 0
    for i, (deviance, converged) in enumerate(zip(fits.deviance, fits.converged, strict=True)):
        data, limits = (family, ys[i], sigmas[i]), bounds and (bounds[0][i], bounds[1][i])
        theirs = 2 * least_squares(*data, starts[i], limits).cost
        behind, ahead = behind + (deviance > theirs + 1), ahead + (deviance < theirs - 1)
        if converged:
            polished = least_squares(*data, params[i], limits)
            assert deviance < 2 * polished.cost + 1e-3, i
            if np.all(errors[i] < abs(params[i])):
                expected = np.diag(np.linalg.inv(polished.jac.T @ polished.jac)) ** 0.5
                assert_allclose(errors[i], expected, rtol=0.01, err_msg=str(i))
    assert fits.converged.mean() > 0.85
    assert behind <= ahead + COUNT // 50
