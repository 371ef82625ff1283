"""Runs the model at each draw, for the pointwise log-likelihood and posterior predictive draws."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._jaxpr import poisson
from jaxrig._parallel import api as parallel
from jaxrig._results import settings
from jaxrig._sampling import arguments, models, run
from jaxrig._sampling.arguments import Call
from jaxrig._sampling.models import Site, Snapshot
from jaxrig._support.errors import did_you_mean
from jaxrig._support.type_aliases import Array, PyTree

Samples = Mapping[str, np.ndarray]
"""The draws of each site, shaped (sets, chains, draws, ...)."""


def log_likelihood(snapshot: Snapshot, samples: Samples, ok: np.ndarray) -> dict[str, np.ndarray]:
    """Return the log density of each observation at each draw."""
    if missing := [site for site in snapshot.sites.latent if site not in samples]:
        raise ValueError(
            f"The posterior has no draws of {missing[0]!r}, on which the likelihood depends. Sum "
            "it out in the model, as MixtureSameFamily does, or sample it with DiscreteHMCGibbs."
        )
    return _at_each_draw(_log_likelihood, snapshot, samples, ok)


def predict(
    snapshot: Snapshot, samples: Samples, ok: np.ndarray, key: Array, sites: Collection[str]
) -> dict[str, np.ndarray]:
    """Draw `sites` at each draw. The default is all that are observed or that have no draws."""
    for site, shape in snapshot.sites.latent.items():
        if site in samples and (drawn := samples[site].shape[3:]) != shape:
            raise ValueError(
                f"With these arguments {site!r} has shape {shape}, but its draws have {drawn}. "
                "Keep its size as it was, and give new groups a site of another name."
            )
    return _at_each_draw(_predict, snapshot, samples, ok, key, tuple(sites))


def _at_each_draw(
    fn: Callable[..., PyTree], snapshot: Snapshot, samples: Samples, ok: np.ndarray, *args: Any
) -> dict[str, np.ndarray]:
    """Map `fn` over the draws, but not a failed set's, whose NaNs could make a loop endless."""
    lead = next(iter(samples.values())).shape[:3]
    indices = np.indices(lead, np.uint32)[:, ok].reshape(3, -1).T
    values = {
        site: x[ok].reshape(len(indices), *x.shape[3:])
        for site, x in samples.items()
        if site in snapshot.sites.latent or not snapshot.sites.latent
    }
    with settings.allowing_nans(), models.explaining_tracers():
        found = parallel.map(fn, (indices, values), args=(snapshot.call, *args))

    def with_failed_sets(y: Array) -> np.ndarray:
        rows = np.asarray(y).reshape(np.count_nonzero(ok), *lead[1:], *y.shape[1:])
        whole = run.empty_result((*lead, *y.shape[1:]), y.dtype, ok)
        whole[ok] = rows
        return whole

    return jax.tree.map(with_failed_sets, found)  # type: ignore[no-any-return]


def _log_likelihood(item: tuple[Array, PyTree], call: Call) -> dict[str, Array]:
    """Return the log-likelihood's terms at one draw.

    Scalar factors count only if there is nothing else: they are more often priors or Jacobians.
    """
    indices, values = item
    sites = models.trace_at(arguments.thaw(call).for_set(indices[0]), values, 0)
    terms = {
        k: models.log_prob(x)
        for k, x in sites.items()
        if models.is_observed(x) or models.is_factor(x)
    }
    pointwise = {k: x for k, x in terms.items() if x.ndim or not models.is_factor(sites[k])}
    if terms:
        return pointwise or terms
    raise ValueError("The model has no likelihood. Pass its data to numpyro.sample as obs=.")


def _predict(*given: Any) -> dict[str, Array]:
    return poisson.with_accurate_draws(functools.partial(_draw_sites, *given))


def _draw_sites(
    item: tuple[Array, PyTree], call: Call, key: Array, names: tuple[str, ...]
) -> dict[str, Array]:
    """Draw the sites for one draw of the posterior, whose set, chain and number make its key."""
    indices, values = item
    for index in indices:
        key = jax.random.fold_in(key, index)
    model_key, key = jax.random.split(key)
    sites = models.trace_at(arguments.thaw(call).for_set(indices[0]), values, model_key)
    sites = {name: x for name, x in sites.items() if x["type"] in ("sample", "deterministic")}
    for name in set(names) - sites.keys():
        raise ValueError(
            f"With these arguments the model has no site {name!r}.{did_you_mean(str(name), sites)}"
        )
    chosen = names or [
        name
        for name, site in sites.items()
        if models.is_observed(site) or (models.is_latent(site) and name not in values)
    ]
    if not chosen:
        raise ValueError(
            "The model has no observed site to draw. A factor cannot be drawn from: pass the data "
            "to numpyro.sample as obs=. After Fit.sample, call your model at the draws instead."
        )
    keys = dict(zip(sites, jax.random.split(key, len(sites)), strict=True))
    return {name: _draw(sites[name], keys[name]) for name in chosen}


def _draw(site: Site, key: Array) -> Array:
    """Return a site's value. An observed site gets a draw per observation, even with no plate."""
    if not models.is_observed(site):
        return site["value"]
    distribution, shape = site["fn"], jnp.shape(site["value"])
    batch = shape[: len(shape) - distribution.event_dim]
    return distribution.expand(jnp.broadcast_shapes(batch, distribution.batch_shape)).sample(key)
