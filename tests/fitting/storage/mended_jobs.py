"""The jobs whose checkpoints are in checkpoint_solver_2. Never write those folders anew.

Release 0fce20a wrote them with JAX 0.12.2, and saved every item. Its solver got all but `healthy`
wrong. The data are rounded, so that they have the same bits on any machine.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxrig

WOBBLE = np.round(np.sin(np.arange(300 * 40) ** 2).reshape(300, 40) * 1024) / 1024
X = np.arange(-20, 20) / 4
EDGES = np.arange(41) * 2.5
HISTOGRAMS = np.round(2000 * -np.diff(np.exp(-EDGES / 2)) * (1 + WOBBLE[:12] / 20))
LINES = np.round(np.exp(-(X**2) / 3.28) * 800) / 1024 + WOBBLE / 32
DATES = 2460000.5 + np.arange(40) / 2048


def lifetime(p, edges):
    return p["n"] * jnp.diff(1 - jnp.exp(-edges / p["tau"]))


def line(p, x):
    variance = 1 + p["width"] ** 2
    return p["flux"] / jnp.sqrt(variance) * jnp.exp(-(x**2) / (2 * variance))


def trend(p, t):
    return p["a"] + p["b"] * t


def small_errors(folder, model=lifetime):
    """Every error was far too small."""
    start = {"n": 1500.0, "tau": 2.5}
    return jaxrig.fit_many(model, EDGES, HISTOGRAMS, start, likelihood="poisson", checkpoint=folder)


def map_of_small_errors(folder, model=lifetime):
    def fit(counts):
        return jaxrig.fit(model, EDGES, counts, {"n": 1500.0, "tau": 2.5}, likelihood="poisson")

    return jaxrig.map(fit, HISTOGRAMS, checkpoint=folder)


def _lines(folder, model, widths, **changes):
    options = {"sigma": 0.02, "bounds": {"width": (0, None)}, "per_set": "p0"} | changes
    start = {"flux": 1.0, "width": widths}
    return jaxrig.fit_many(model, X, LINES[: len(widths)], start, checkpoint=folder, **options)


def healthy(folder, model=line):
    return _lines(folder, model, np.ones(300))


def all_on_a_crest(folder, model=line, **changes):
    """Every fit stopped at a width of 0, where chi-squared is greatest."""
    return _lines(folder, model, np.full(12, 3.0), **changes)


def one_on_a_crest(folder, model=line):
    return _lines(folder, model, np.where(np.arange(300) == 123, 3.0, 1.0))


def stuck_refits(folder, model=line, key=1):
    """The fit is rightly at a width of 0, and no refit left it."""
    y = np.round(np.exp(-(X**2) / 1.95) * 1024) / 1024 + WOBBLE[1] / 32
    start, bounds = {"flux": 1.0, "width": 0.5}, {"width": (0, None)}
    best = jaxrig.fit(model, X, y, start, sigma=0.02, bounds=bounds)
    return best.bootstrap(40, key=key, checkpoint=folder)


def large_counts(folder, key=0):
    """The toys were drawn in float32."""
    counts, poisson = 2000 + np.round(60 * WOBBLE[0, :8]), lambda mean, p: dist.Poisson(mean)
    best = jaxrig.fit(lambda p, x: p, None, counts, 2000.0, likelihood=poisson)
    return best.bootstrap(20, key=key, checkpoint=folder)


def far_from_zero(folder, model=trend):
    """The covariance alone gave bands of width 0."""
    return jaxrig.fit_many(
        model, DATES, X + WOBBLE[:12] / 8, {"a": 0.0, "b": 0.0}, sigma=0.1, checkpoint=folder
    )


JOBS = (
    healthy,
    small_errors,
    map_of_small_errors,
    all_on_a_crest,
    one_on_a_crest,
    stuck_refits,
    far_from_zero,
    large_counts,
)
