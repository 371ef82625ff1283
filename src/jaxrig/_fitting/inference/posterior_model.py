"""A fit's problem as a NumPyro model."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution, ImproperUniform, constraints

from jaxrig._fitting.problems.problem import Problem
from jaxrig._fitting.problems.regression import Regression
from jaxrig._support.type_aliases import Array


class Site(NamedTuple):
    """A named group of parameters, with their indices in the vector of all parameters."""

    name: str
    places: tuple[int, ...]
    shape: tuple[int, ...]

    def of(self, vector: Array) -> Array:
        """Return this site's values from a vector of all parameters, keeping any leading axes."""
        whole = slice(first := self.places[0], first + len(self.places))
        is_one_piece = self.places == tuple(range(whole.start, whole.stop))
        found = vector[..., whole if is_one_piece else np.array(self.places)]
        return found.reshape((*vector.shape[:-1], *self.shape))


class Sampled(NamedTuple):
    """A site, with the sides on which NumPyro's transform keeps it within its bounds."""

    site: Site
    has_lower: bool
    has_upper: bool


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["problem", "bounds", "priors"],
    meta_fields=["sampled", "assembled", "with_priors", "sigma", "uses_slopes"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A NumPyro model with the fit's likelihood, and priors that are cut off at its bounds.

    Each site is sampled from a flat distribution, and the prior and the likelihood are added as
    factors. Vectors hold every parameter, fixed or free, and then any estimated sigma.

    Attributes:
        sampled: the sites of all free parameters, in the vector's order.
        assembled: the arrays in `p0` whose elements are sampled one by one.
        with_priors: the parameters to which each of the `priors` applies.
        sigma: the name of sigma's site, if sigma is estimated.
        uses_slopes: whether to use the fit's own Jacobian, in place of reverse-mode derivatives.
    """

    problem: Problem
    bounds: tuple[Array, Array]
    priors: tuple[Distribution, ...]
    sampled: tuple[Sampled, ...]
    assembled: tuple[Site, ...]
    with_priors: tuple[Site, ...]
    sigma: str | None
    uses_slopes: bool

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if args or kwargs:
            raise TypeError(
                "A posterior from Fit.sample takes no new inputs. Call your model at its draws, "
                "or use Fit.band."
            )
        drawn = [numpyro.sample(x.site.name, self._flat_prior(x)).ravel() for x in self.sampled]
        free, sigma = jnp.split(jnp.concatenate(drawn), [len(self.problem.layout.free)])
        vector = jnp.concatenate([self.problem.whole(free, self.problem.start), sigma])
        for site in self.assembled:
            numpyro.deterministic(site.name, site.of(vector))
        numpyro.factor("log prior", self._log_prior(vector))
        # `Posterior.log_likelihood` recognises this factor, and not the prior, by its axis.
        numpyro.factor("log likelihood", jnp.atleast_1d(self._log_likelihood(free, sigma)))

    def _flat_prior(self, sampled: Sampled) -> Distribution:
        (site, has_lower, has_upper), support = sampled, constraints.real
        lower, upper = map(site.of, self.bounds)
        if has_lower and has_upper:
            support = constraints.interval(lower, upper)
        elif has_lower or has_upper:
            support = constraints.greater_than(lower) if has_lower else constraints.less_than(upper)
        return ImproperUniform(support, (), site.shape, validate_args=False)

    def _log_prior(self, vector: jax.Array) -> jax.Array:
        """Return the log prior. By default, sigma's is flat in its logarithm."""
        is_free = ~np.isin(np.arange(len(vector)), list(self.problem.layout.fixed))
        is_inside = (self.bounds[0] <= vector) & (vector <= self.bounds[1])
        total = jnp.where(jnp.all(is_inside | ~is_free), 0, -np.inf)
        for site, prior in zip(self.with_priors, self.priors, strict=True):
            counts = True if prior.event_dim else site.of(is_free)
            total += jnp.where(counts, prior.log_prob(site.of(vector)), 0).sum()
        has_own_prior = any(site.name == self.sigma for site in self.with_priors)
        return total - jnp.log(vector[-1]) if self.sigma and not has_own_prior else total

    def _log_likelihood(self, free: jax.Array, sigma: jax.Array) -> jax.Array:
        """Return the log-likelihood of each independent point, or else the total."""
        problem = self.problem
        terms = (
            -(_point_deviances(problem, free) if self.uses_slopes else problem.deviance_terms(free))
            / 2
        )
        if not isinstance(problem, Regression):
            return terms
        if self.sigma:
            terms = problem.counted(terms / sigma[0] ** 2 - jnp.log(sigma[0]))
        return terms if problem.likelihood.traits.is_independent else terms.sum()


@jax.custom_jvp
def _point_deviances(problem: Problem, free: jax.Array) -> jax.Array:
    """Return each point's deviance, with the fit's own Jacobian as its derivative.

    A reverse-mode derivative would be spoilt by a masked NaN or an empty bin.
    """
    return problem.deviance_terms(free)


@functools.partial(_point_deviances.defjvp, symbolic_zeros=True)
def _point_deviances_jvp(primals: tuple[Problem, jax.Array], tangents: Any) -> tuple[Array, Array]:
    deviance_terms, slopes = primals[0].deviance_terms_and_slopes(primals[1])
    return deviance_terms, jnp.tensordot(tangents[1], jnp.asarray(slopes), 1, precision="highest")
