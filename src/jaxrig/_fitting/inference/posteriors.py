"""`Fit.sample`: checks the priors, builds the model, and starts the chains around the best fit."""

import dataclasses
import functools
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution, constraints

from jaxrig._compile import runners
from jaxrig._fitting.inference.posterior_model import Model, Sampled, Site
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.problems.batch import bounds_of
from jaxrig._fitting.problems.problem import Estimate, Problem
from jaxrig._inputs import arrays
from jaxrig._parallel import options
from jaxrig._sampling import api as sampling
from jaxrig._sampling.nuts import prng
from jaxrig._sampling.posterior import Posterior
from jaxrig._support.type_aliases import Array

_MARGIN = 0.1  # how far a chain starts inside its bounds, in standard errors
_RUNAWAY = 1e12  # times the best value or its error
_MAX_FORWARD = 16  # with more free parameters, a reverse-mode gradient saves much time


def sample(
    problem: Problem, estimate: Estimate, priors: Any, key: Any, given: dict[str, Any]
) -> Posterior:
    """Sample the posterior of a problem whose start is the best fit.

    `given` holds further options of `jaxrig.sample`.
    """
    layout, names = problem.layout, {name for name, *_ in problem.layout.leaves}
    sigma = ("sigma_y" if "sigma" in names else "sigma") if problem.estimates_sigma else None
    best, root = np.asarray(problem.start), np.asarray(estimate.covariance_root)
    lower, upper = (np.array(x, best.dtype) for x in bounds_of(problem))
    if sigma:
        if not (scatter := float(np.sqrt(estimate.deviance / np.asarray(estimate.dof)))) > 0:
            raise ValueError("The fit leaves no scatter from which to estimate sigma. Pass sigma.")
        best, lower, upper = np.append(best, scatter), np.append(lower, 0), np.append(upper, np.inf)
        root = np.pad(root, (0, 1))
    with_priors = dict(_sites_of_priors(layout, priors, sigma))
    for site, prior in with_priors.items():
        _narrow_bounds(lower, upper, site, prior)
    _refuse_improper(layout, root, np.isfinite(upper - lower), with_priors)
    errors, root = np.linalg.norm(root, axis=1), np.nan_to_num(root, posinf=0, neginf=0)
    # A transform from a bound that is very far away would round off the parameter's digits.
    farthest = np.where(errors > 0, errors / np.finfo(best.dtype).eps ** 0.5, np.inf)
    sides = np.stack([best - lower < farthest, upper - best < farthest], axis=1).tolist()
    sampled, assembled = _sites(layout, sides)
    sampled += [Sampled(Site(sigma, (len(best) - 1,), ()), *sides[-1])] if sigma else []
    sites = tuple(sampled), tuple(assembled), tuple(with_priors)
    uses_slopes = len(layout.free) <= _MAX_FORWARD or not _has_reverse_gradient(problem)
    model = Model(problem, (lower, upper), tuple(with_priors.values()), *sites, sigma, uses_slopes)

    chains = options.as_count("chains", given.get("chains", 4), least=1)
    starts = _chain_starts(problem, best, root, (lower, upper), arrays.as_key(key), chains)
    init = {site.name: site.of(starts) for site, *_ in sampled}
    posterior = sampling.sample(model, key=key, init=init, **given)
    scales = np.maximum(abs(best), np.nan_to_num(errors, posinf=0))
    _refuse_runaways(posterior, [site for site, *_ in sampled], scales, with_priors)
    # List the sites in the order of `p0`, with sigma last.
    written = [*np.argsort(layout.written), len(best)]
    order = {site.name: written[site.places[0]] for site, *_ in sampled}
    return dataclasses.replace(
        posterior, latent=tuple(sorted(posterior.latent, key=order.__getitem__))
    )


def _sites_of_priors(
    layout: ParameterLayout, priors: Any, sigma: str | None
) -> Iterator[tuple[Site, Distribution]]:
    """Validate the user's priors, and yield each with the parameters to which it applies."""
    if not isinstance(priors, Mapping | None):
        raise TypeError(
            f"priors={reprlib.repr(priors)} must be a dict from names to NumPyro distributions."
        )
    taken: set[int] = set()
    for name, prior in (priors or {}).items():
        if not isinstance(prior, Distribution):
            raise TypeError(
                f"priors[{name!r}]={reprlib.repr(prior)} must be a NumPyro distribution, such as "
                "numpyro.distributions.Normal(0, 1)."
            )
        places = np.array(len(layout.labels)) if name == sigma else layout.places(name, "priors")
        if prior.shape() != places.shape[places.ndim - len(prior.shape()) :]:
            raise ValueError(
                f"priors[{name!r}] has shape {prior.shape()}, but the parameter has {places.shape}."
            )
        own = set(places.ravel().tolist())
        if own <= layout.fixed:
            raise ValueError(f"priors names {name!r}, which is fixed. Free it, or leave it out.")
        if own & taken:
            raise ValueError(
                f"priors names {name!r} twice, in whole or in part. Give it one prior."
            )
        taken |= own
        label = name if isinstance(name, str) else layout.labels[int(places)]
        yield Site(label, tuple(places.ravel().tolist()), places.shape), prior


def _narrow_bounds(lower: np.ndarray, upper: np.ndarray, site: Site, prior: Distribution) -> None:
    """Narrow `lower` and `upper`, in place, to the support of a prior."""
    support, places = prior.support, list(site.places)
    support = getattr(support, "base_constraint", support)
    ends = [getattr(support, name, None) for name in ("lower_bound", "upper_bound")]
    if support.is_discrete or (support != constraints.real and all(x is None for x in ends)):
        raise ValueError(
            f"priors[{site.name!r}] is on {support}, and only an interval can bound a fit's "
            "parameter. Write the model for jaxrig.sample."
        )
    low, high = (None if x is None else np.broadcast_to(x, site.shape).ravel() for x in ends)
    if low is not None:
        lower[places] = lower[places].clip(min=low)
    if high is not None:
        upper[places] = upper[places].clip(max=high)
    if not (lower[places] < upper[places]).all():
        raise ValueError(f"priors[{site.name!r}] allows no value within the fit's bounds.")


def _refuse_improper(
    layout: ParameterLayout, root: np.ndarray, is_bounded: np.ndarray, priors: Mapping[Site, Any]
) -> None:
    """Raise if the posterior is improper, because no undetermined parameter has a prior or range.

    Undetermined parameters may determine each other, so one prior or range among them can be
    enough.
    """
    undetermined = set(np.flatnonzero(np.isinf(root).any(axis=1)).tolist())
    limited = {*np.flatnonzero(is_bounded).tolist(), *(i for site in priors for i in site.places)}
    if undetermined and not undetermined & limited:
        names = ", ".join(layout.labels[i] for i in sorted(undetermined))
        raise ValueError(
            f"The data do not determine {names}, so with flat priors there is no posterior. Pass "
            "priors, or fit with bounds."
        )


def _refuse_runaways(
    posterior: Posterior, sites: list[Site], scales: np.ndarray, priors: Mapping[Site, Any]
) -> None:
    """Raise if draws with a flat prior have run off to infinity, as improper ones may."""
    scales = np.where(scales > 0, scales, np.inf)
    scales[[i for site in priors for i in site.places]] = np.inf
    for site in sites:
        if np.any(np.abs(posterior.samples.get(site.name, 0)) / _RUNAWAY > site.of(scales)):
            raise ValueError(
                f"The draws of {site.name} ran off to infinity. The likelihood levels off on that "
                "side, so with a flat prior there is no posterior. Give it a prior, or a bound."
            )


def _sites(layout: ParameterLayout, sides: list[list[bool]]) -> tuple[list[Sampled], list[Site]]:
    """Return the sites to sample, and the arrays to assemble from separately sampled elements.

    An array is one site if all its elements are free, and bounded on the same sides.
    """
    sampled, assembled = [], []
    for name, shape, places in layout.leaves:
        free = [i for i in places if i not in layout.fixed]
        if len(free) == len(places) and len({tuple(sides[i]) for i in free}) == 1:
            sampled.append(Sampled(Site(name, tuple(places), shape), *sides[free[0]]))
        elif free:
            sampled += [Sampled(Site(layout.labels[i], (i,), ()), *sides[i]) for i in free]
            assembled.append(Site(name, tuple(places), shape))
    return sampled, assembled


def _chain_starts(
    problem: Problem,
    best: np.ndarray,
    root: np.ndarray,
    bounds: tuple[Array, Array],
    key: Array,
    chains: int,
) -> np.ndarray:
    """Draw each chain's start from the fit's covariance, clipped to lie inside the bounds.

    A draw whose deviance is not finite is replaced by the best fit.
    """
    (lower, upper), errors = bounds, np.linalg.norm(root, axis=1)
    errors = np.where(errors > 0, errors, 1e-3 * np.where(best != 0, abs(best), 1))
    margin = _MARGIN * np.minimum(errors, upper - lower)
    seeds = prng.seeds(key, np.arange(chains, dtype=np.uint32))
    normals = np.array([np.random.default_rng(seed).normal(size=root.shape[1]) for seed in seeds])
    inside = functools.partial(np.clip, a_min=lower + margin, a_max=upper - margin)
    starts = inside(best + normals @ root.T).astype(best.dtype)
    for start in starts:
        free = problem.free(start[: len(problem.start)])
        deviance: Array = runners.call_once(type(problem).deviance, problem, free)
        if not np.isfinite(deviance):
            start[:] = inside(best)
    return starts  # type: ignore[no-any-return]


def _gradient(problem: Problem, free: Array) -> Array:
    return jax.grad(problem.deviance)(free)


def _has_reverse_gradient(problem: Problem) -> bool:
    """Return whether reverse-mode differentiation gives a finite gradient at the best fit."""
    try:
        gradient = runners.call_once(_gradient, problem, problem.free(np.asarray(problem.start)))
    except (ValueError, NotImplementedError, TypeError):  # as for a while loop
        return False
    return bool(np.isfinite(gradient).all())
