"""How data scatter about a model, written with NumPy and SciPy so that the peers owe jaxrig nothing.

Each kind draws a data set, gives the deviance of each point, and names the options of `fit` that
say the same. A data set is a dict with the `y`, and any second measurement that goes with it.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import integrate, linalg, special, stats

from jaxrig.likelihoods import Likelihood, PGStat, WStat


def poisson_deviance(y, mean):
    return 2 * special.kl_div(y, np.maximum(mean, 1e-300))


class Noise:
    has_unit = False
    """Whether `y` can be given in another unit."""
    is_a_sum_of_squares = True
    """Whether each point's deviance is 0 for a perfect fit, so that least squares can minimise it."""

    def residuals(self, data, mean, p):
        return np.sign(data["y"] - mean) * np.sqrt(np.maximum(self.deviance(data, mean, p), 0))


@dataclasses.dataclass
class Gaussian(Noise):
    sigma: float
    is_known: bool = True
    has_unit = True

    @property
    def name(self):
        return "Gaussian" if self.is_known else "Gaussian, sigma estimated"

    def draw(self, random, mean, p):
        noise = random.normal(0, self.sigma, (2, *mean.shape))
        return {"y": mean + noise[0] + (1j * noise[1] if np.iscomplexobj(mean) else 0)}

    def residuals(self, data, mean, p):
        return ((data["y"] - mean) / self.sigma).view(float)

    def deviance(self, data, mean, p):
        return self.residuals(data, mean, p) ** 2

    def options(self, data, unit):
        return {"sigma": self.sigma * unit} if self.is_known else {}


class Correlated(Gaussian):
    name = "Gaussian, correlated"

    def __init__(self, covariance):
        self.covariance, self.root = covariance, np.linalg.cholesky(covariance)

    def draw(self, random, mean, p):
        return {"y": mean + self.root @ random.normal(size=mean.shape)}

    def residuals(self, data, mean, p):
        return linalg.solve_triangular(self.root, data["y"] - mean, lower=True, check_finite=False)

    def options(self, data, unit):
        return {"sigma": self.covariance * unit**2}


class Poisson(Noise):
    name = "Poisson"

    def draw(self, random, mean, p):
        return {"y": random.poisson(np.maximum(mean, 0)) * 1.0}

    def deviance(self, data, mean, p):
        return np.where(mean < -1e-9, np.nan, poisson_deviance(data["y"], mean))

    def options(self, data, unit):
        return {"likelihood": "poisson"}


class Bernoulli(Noise):
    name = "Bernoulli"

    def draw(self, random, mean, p):
        return {"y": (random.random(mean.shape) < mean) * 1.0}

    def deviance(self, data, mean, p):
        chance = np.maximum(np.where(data["y"], mean, 1 - mean), 1e-300)
        return np.where(abs(mean - 0.5) > 0.5 + 1e-9, np.nan, -2 * np.log(chance))

    def options(self, data, unit):
        return {"likelihood": "bernoulli"}


@dataclasses.dataclass
class CountedBackground(Noise):
    rate: float
    ratio: float
    name = "W-stat"

    def draw(self, random, mean, p):
        y, off = random.poisson([mean + self.ratio * self.rate, self.rate + 0 * mean]) * 1.0
        return {"y": y, "background": off}

    def deviance(self, data, mean, p):
        y, off, ratio = data["y"], data["background"], self.ratio
        half = (ratio * (y + off) - (1 + ratio) * mean) / (2 * ratio * (1 + ratio))
        rate = half + np.sqrt(half**2 + off * mean / (ratio * (1 + ratio)))
        return poisson_deviance(y, mean + ratio * rate) + poisson_deviance(off, rate)

    def residuals(self, data, mean, p):
        net = data["y"] - self.ratio * data["background"]
        return np.sign(net - mean) * np.sqrt(np.maximum(self.deviance(data, mean, p), 0))

    def options(self, data, unit):
        return {"likelihood": WStat(data["background"], self.ratio)}


@dataclasses.dataclass
class ModelledBackground(CountedBackground):
    error: float
    name = "PG-stat"

    def draw(self, random, mean, p):
        y = random.poisson(mean + self.ratio * self.rate) * 1.0
        return {"y": y, "background": random.normal(self.rate, self.error, mean.shape)}

    def deviance(self, data, mean, p):
        under, variance = self.ratio * data["background"], (self.ratio * self.error) ** 2
        half = (mean + under - variance) / 2
        total = np.maximum(half + np.sqrt(half**2 + variance * data["y"]), mean)
        return poisson_deviance(data["y"], total) + (total - mean - under) ** 2 / variance

    def options(self, data, unit):
        return {"likelihood": PGStat(data["background"], self.error, self.ratio)}


@dataclasses.dataclass
class Distribution(Noise):
    """A NumPyro distribution beside SciPy's, each a function of the mean and the parameters."""

    name: str
    numpyro: callable
    scipy: callable
    """It gives SciPy's distribution and that one's arguments."""
    has_unit: bool = False
    is_a_sum_of_squares = False

    def draw(self, random, mean, p):
        kind, *arguments = self.scipy(mean, p)
        return {"y": kind.rvs(*arguments, random_state=random) * 1.0}

    def deviance(self, data, mean, p):
        kind, *arguments = self.scipy(mean, p)
        return -2 * getattr(kind, "logpmf", getattr(kind, "logpdf", None))(data["y"], *arguments)

    def options(self, data, unit):
        return {"likelihood": self.numpyro}


STUDENT = Distribution(
    "Student's t",
    lambda mean, p: dist.StudentT(3, mean, p["scale"]),
    lambda mean, p: (stats.t, 3, mean, p["scale"]),
    has_unit=True,
)
NEGATIVE_BINOMIAL = Distribution(
    "negative binomial",
    lambda mean, p: dist.NegativeBinomial2(mean, 1 / p["spread"]),
    lambda mean, p: (stats.nbinom, 1 / p["spread"], 1 / (1 + mean * p["spread"])),
)
BINOMIAL = Distribution(
    "binomial", lambda mean, p: dist.Binomial(40, mean), lambda mean, p: (stats.binom, 40, mean)
)
LOG_NORMAL = Distribution(
    "log-normal",
    lambda mean, p: dist.LogNormal(jnp.log(mean), p["cv"]),
    lambda mean, p: (stats.lognorm, p["cv"], 0, mean),
    has_unit=True,
)


class Exponential(Likelihood):
    def deviance(self, y, mean):
        return 2 * (y / mean - 1 - jnp.log(y / mean))

    def draw(self, key, mean):
        return mean * jax.random.exponential(key, mean.shape)


class Whittle(Noise):
    """The powers of a periodogram, which are exponential about the spectrum."""

    name = "Whittle's, as a class"
    has_unit = True

    def draw(self, random, mean, p):
        return {"y": random.exponential(mean)}

    def deviance(self, data, mean, p):
        return 2 * (data["y"] / mean - 1 - np.log(data["y"] / mean))

    def options(self, data, unit):
        return {"likelihood": Exponential()}


@dataclasses.dataclass
class Unbinned(Noise):
    """Events for `minimize`. The model is their density, and `x` a grid that spans it."""

    count: int
    grid: np.ndarray
    name = "unbinned, by `minimize`"
    is_a_sum_of_squares = False

    def draw(self, random, mean, p):
        below = integrate.cumulative_trapezoid(mean, self.grid, initial=0)
        return {"y": np.interp(random.random(self.count), below / below[-1], self.grid)}

    def deviance(self, data, mean, p):
        return -2 * np.log(mean)
