"""The likelihoods that users build: their own, and those for counts over a measured background."""

from __future__ import annotations

import abc
import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrig._fitting.likelihoods import counts
from jaxrig._results import archive
from jaxrig._support.type_aliases import Array


class Likelihood(abc.ABC):
    """The base of a likelihood of your own. Write its methods with `jax.numpy`.

    A fit keeps it as it was when the fit was made, as it does the model.

    Examples:
        >>> class Waiting(jaxrig.likelihoods.Likelihood):
        ...     def deviance(self, y, mean):
        ...         return 2 * (y / mean - 1 - jnp.log(y / mean))
        ...
        ...     def draw(self, key, mean):
        ...         return mean * jax.random.exponential(key, mean.shape)
        >>> best = jaxrig.fit(lambda life, x: life, None, [1, 2, 2, 7], 1, likelihood=Waiting())
        >>> print(f"{best.params:.2f} +- {best.stderr:.2f}")
        3.00 +- 1.50
    """

    @abc.abstractmethod
    def deviance(self, y: jax.Array, mean: jax.Array) -> jax.Array:
        """Compute minus twice the log-likelihood of each point, less its value for a perfect fit.

        Args:
            y: the observations.
            mean: the model's value for each.

        Returns:
            An array shaped like `y`. It should be NaN or infinite where the mean is impossible.
        """

    def draw(self, key: jax.Array, mean: jax.Array) -> jax.Array:
        """Draw random data. Only `Fit.simulate` and the parametric bootstrap need this.

        Args:
            key: a JAX random key.
            mean: the model's value for each point.

        Returns:
            One observation for each.
        """
        raise NotImplementedError


@archive.savable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WStat(Likelihood):
    """Poisson counts over a Poisson background that was counted apart, as XSPEC's W-stat.

    The model gives the counts expected of the source alone. The true background of each point is
    profiled out.

    Attributes:
        background: the counts of the background measurement.
        ratio: what scales those to the background under the source, by exposure and area.

    Examples:
        >>> on_off = jaxrig.likelihoods.WStat(background=[40], ratio=0.25)
        >>> best = jaxrig.fit(lambda source, x: source, None, [26], 1, likelihood=on_off)
        >>> print(f"{best.params:.2f} +- {best.stderr:.2f}")
        16.00 +- 5.34
    """

    background: Array
    ratio: Array

    def true_background(self, y: ArrayLike, mean: ArrayLike) -> jax.Array:
        """Find the expectation of `background` that is likeliest for these counts and this source.

        Args:
            y: the observed counts.
            mean: the counts expected of the source alone.

        Returns:
            The profiled background of each point, before `ratio` scales it.

        Examples:
            >>> on_off = jaxrig.likelihoods.WStat(background=40, ratio=0.25)
            >>> print(f"{on_off.true_background(26, 16):.1f}")
            40.0
        """
        y, mean, background, ratio = _floats(y, mean, self.background, self.ratio)
        excess = ratio * (y + background) - (1 + ratio) * mean
        root = jnp.sqrt((excess - 2 * ratio * background) ** 2 + 4 * ratio**2 * y * background)
        # Each form of the quadratic's root is free of cancellation on its own side.
        small = 2 * background * mean / jnp.where(excess < 0, root - excess, 1)
        return jnp.where(excess < 0, small, (excess + root) / (2 * ratio * (1 + ratio)))

    def deviance(self, y: ArrayLike, mean: ArrayLike) -> jax.Array:
        """Compute the statistic of each point, with the true background profiled out.

        Args:
            y: the observed counts.
            mean: the counts expected of the source alone.

        Returns:
            The deviance of each point, which is 0 for a perfect fit.

        Examples:
            >>> on_off = jaxrig.likelihoods.WStat(background=40, ratio=0.25)
            >>> print(f"{abs(on_off.deviance(26, 16)):.3f}")
            0.000
        """
        y, mean, background, ratio = _floats(y, mean, self.background, self.ratio)
        true = self.true_background(y, mean)
        total = jnp.maximum(mean + ratio * true, 0)
        return counts.deviance(y, total) + counts.deviance(background, true)

    def draw(self, key: jax.Array, mean: ArrayLike) -> jax.Array:
        """Draw counts of the source, over the background as it was measured.

        Args:
            key: a JAX random key.
            mean: the counts expected of the source alone.

        Returns:
            The counts of each point.

        Examples:
            >>> on_off = jaxrig.likelihoods.WStat(background=40, ratio=0.25)
            >>> counts = on_off.draw(jax.random.key(0), jnp.full(10_000, 16))
            >>> print(f"{counts.mean():.0f}")
            26
        """
        mean, background, ratio = _floats(mean, self.background, self.ratio)
        return counts.draw(key, jnp.maximum(mean + ratio * background, 0))


@archive.savable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PGStat(Likelihood):
    """Poisson counts over a background with a Gaussian error, as XSPEC's PG-stat.

    The model gives the counts expected of the source alone. The true background of each point,
    which cannot be negative, is profiled out.

    Attributes:
        background: the estimate of the background, in counts.
        error: its standard deviation. At 0 the background is known.
        ratio: what scales both to the background under the source, by exposure and area.

    Examples:
        >>> modelled = jaxrig.likelihoods.PGStat(background=[10], error=[2], ratio=1)
        >>> best = jaxrig.fit(lambda source, x: source, None, [21], 1, likelihood=modelled)
        >>> print(f"{best.params:.2f} +- {best.stderr:.2f}")
        11.00 +- 5.00
    """

    background: Array
    error: Array
    ratio: Array

    def true_background(self, y: ArrayLike, mean: ArrayLike) -> jax.Array:
        """Find the expectation of `background` that is likeliest for these counts and this source.

        Args:
            y: the observed counts.
            mean: the counts expected of the source alone.

        Returns:
            The profiled background of each point, before `ratio` scales it.

        Examples:
            >>> modelled = jaxrig.likelihoods.PGStat(background=10, error=2, ratio=1)
            >>> print(f"{modelled.true_background(21, 11):.1f}")
            10.0
        """
        y, mean, background, error, ratio = _floats(
            y, mean, self.background, self.error, self.ratio
        )
        variance = (ratio * error) ** 2
        centre = mean + ratio * background - variance
        root = jnp.sqrt(centre**2 + 4 * variance * y)
        small = 2 * variance * y / jnp.where(centre < 0, root - centre, 1)
        total = jnp.where(centre < 0, small, (centre + root) / 2)
        return jnp.maximum(jnp.where(error > 0, (total - mean) / ratio, background), 0)

    def deviance(self, y: ArrayLike, mean: ArrayLike) -> jax.Array:
        """Compute the statistic of each point, with the true background profiled out.

        Args:
            y: the observed counts.
            mean: the counts expected of the source alone.

        Returns:
            The deviance of each point, which is 0 for a perfect fit.

        Examples:
            >>> modelled = jaxrig.likelihoods.PGStat(background=10, error=2, ratio=1)
            >>> print(f"{abs(modelled.deviance(21, 11)):.3f}")
            0.000
        """
        y, mean, background, error, ratio = _floats(
            y, mean, self.background, self.error, self.ratio
        )
        true = self.true_background(y, mean)
        total = mean + ratio * true
        pull = (true - background) / jnp.where(error > 0, error, jnp.inf)
        return counts.deviance(y, jnp.where(error > 0, jnp.maximum(total, 0), total)) + pull**2

    def draw(self, key: jax.Array, mean: ArrayLike) -> jax.Array:
        """Draw counts of the source, over the background as it was measured.

        Args:
            key: a JAX random key.
            mean: the counts expected of the source alone.

        Returns:
            The counts of each point.

        Examples:
            >>> modelled = jaxrig.likelihoods.PGStat(background=10, error=2, ratio=1)
            >>> counts = modelled.draw(jax.random.key(0), jnp.full(10_000, 11))
            >>> print(f"{counts.mean():.0f}")
            21
        """
        mean, background, ratio = _floats(mean, self.background, self.ratio)
        return counts.draw(key, jnp.maximum(mean + ratio * background, 0))


def _floats(*values: Array) -> list[jax.Array]:
    return [jnp.asarray(value, float) for value in values]
