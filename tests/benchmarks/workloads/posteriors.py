"""Posteriors for the benchmarks of `sample`, mostly on simulated data. Each function returns a model."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample


def hierarchical(groups=300):
    rng = np.random.default_rng(0)
    group, x = rng.integers(0, groups, 5 * groups), rng.normal(1, 1, 5 * groups)
    y = rng.normal(1 + rng.normal(0, 0.7, groups)[group] + x / 2)

    def model():
        mean, slope = (sample(name, dist.Normal(0, 5)) for name in ("mean", "slope"))
        spread, noise = (sample(name, dist.HalfNormal(2)) for name in ("spread", "noise"))
        level = mean + spread * sample("offset", dist.Normal().expand([groups]))
        sample("y", dist.Normal(level[group] + slope * x, noise), obs=y)

    return model


def centred():
    """Rates of 40 groups, which are too well measured to make a funnel."""
    rng = np.random.default_rng(0)
    counts = rng.binomial(30, rng.beta(3, 9, 40))

    def model():
        mean, size = sample("mean", dist.Beta(1, 1)), sample("size", dist.Pareto(1, 1.5))
        rates = sample("rates", dist.Beta(mean * size, (1 - mean) * size).expand([40]))
        sample("counts", dist.Binomial(30, rates), obs=counts)

    return model


def funnel():
    def model():
        scale = jnp.exp(sample("v", dist.Normal(0, 3)) / 2)
        sample("x", dist.Normal(0, scale).expand([9]))

    return model


def banana():
    def model():
        x = sample("x", dist.Normal().expand([3]))
        sample("y", dist.Normal(x**2, 0.7))

    return model


def heavy_tails():
    def model():
        sample("t", dist.StudentT(3, 0, np.geomspace(0.1, 10, 10)))
        sample("g", dist.Gamma(np.geomspace(0.3, 5, 5)))

    return model


def two_decays():
    """A sum of exponentials whose rates are barely told apart."""
    t = np.linspace(0, 5, 60)
    y = np.random.default_rng(0).normal(2 * np.exp(-0.6 * t) + 3 * np.exp(-2.2 * t), 0.08)

    def model():
        heights = sample("heights", dist.LogNormal(1, 1).expand([2]))
        rates = jnp.cumsum(sample("gaps", dist.LogNormal(0, 1).expand([2])))
        curve = jnp.exp(-t[:, None] * rates) @ heights
        sample("y", dist.Normal(curve, sample("noise", dist.HalfNormal())), obs=y)

    return model


def crossed():
    """Counts with an effect for each of 30 rows and 12 columns."""
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(1 + rng.normal(0, 0.6, (30, 1)) + rng.normal(0, 0.3, 12)))

    def model():
        spreads = sample("spreads", dist.HalfNormal().expand([2]))
        rows = spreads[0] * sample("rows", dist.Normal().expand([30, 1]))
        columns = spreads[1] * sample("columns", dist.Normal().expand([12]))
        rate = jnp.exp(sample("level", dist.Normal(0, 3)) + rows + columns)
        sample("counts", dist.Poisson(rate), obs=counts)

    return model


def spline():
    """A smooth curve in 40 basis functions, whose roughness is sampled."""
    x = np.linspace(0, 1, 150)
    basis = np.exp(-0.5 * ((x[:, None] - np.linspace(0, 1, 40)) / 0.03) ** 2)
    y = np.random.default_rng(0).normal(np.sin(7 * x), 0.3)

    def model():
        steps = sample("roughness", dist.HalfNormal()) * sample("unit", dist.Normal().expand([40]))
        curve = sample("level", dist.Normal(0, 3)) + basis @ jnp.cumsum(steps)
        sample("y", dist.Normal(curve, sample("noise", dist.HalfNormal())), obs=y)

    return model


def centred_schools():
    """Rubin's eight schools, in the form that has a funnel."""
    effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def model():
        mean, spread = sample("mean", dist.Normal(0, 5)), sample("spread", dist.HalfCauchy(5))
        true = sample("true", dist.Normal(mean, spread).expand([8]))
        sample("effects", dist.Normal(true, errors), obs=effects)

    return model


def regularised_horseshoe():
    """30 slopes, of which 4 are not 0, from 80 points."""
    rng = np.random.default_rng(0)
    design = rng.normal(size=(80, 30))
    y = rng.normal(design[:, :4] @ [1.5, -1, 0.7, 0.3], 0.7)

    def model():
        local = sample("local", dist.HalfCauchy().expand([30]))
        scale = sample("overall", dist.HalfCauchy(0.1)) * local
        slab = sample("slab", dist.InverseGamma(2.0, 8.0))
        slopes = sample("unit", dist.Normal().expand([30])) * scale / jnp.sqrt(1 + scale**2 / slab)
        sample("y", dist.Normal(design @ slopes, sample("noise", dist.HalfNormal())), obs=y)

    return model


def gaussian():
    scales = np.random.default_rng(0).lognormal(size=5000)
    return lambda: sample("x", dist.Normal(0, scales))


def logistic():
    """5 slopes, from 100,000 points."""
    rng = np.random.default_rng(0)
    design = rng.normal(size=(100_000, 5))
    y = 1 * (rng.logistic(size=100_000) < design @ np.arange(5) / 5)

    def model():
        slopes = sample("slopes", dist.Normal().expand([5]))
        sample("y", dist.Bernoulli(logits=design @ slopes), obs=y)

    return model


_HARD = hierarchical, centred, funnel, banana, heavy_tails, two_decays, crossed, spline
HARD = {make.__name__: make for make in (*_HARD, centred_schools, regularised_horseshoe)}
LARGE = {make.__name__: make for make in (gaussian, logistic)}
