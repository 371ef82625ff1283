"""A fit's problem as a NumPyro model, and the starts of its chains."""

import dataclasses
import functools
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution, ImproperUniform, constraints
from numpyro.infer import NUTS

from jaxrig._compile import runners
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.problems import callbacks
from jaxrig._fitting.problems.batch import bounds_of
from jaxrig._fitting.problems.problem import Estimate, Problem
from jaxrig._fitting.problems.regression import Regression
from jaxrig._inputs import arrays
from jaxrig._parallel import options
from jaxrig._parallel.inputs import Array
from jaxrig._sampling import api as sampling
from jaxrig._sampling.nuts import hashing
from jaxrig._sampling.posterior import Posterior

_MARGIN = 0.1  # in standard errors, by which a start stays inside its bounds


class _Site(NamedTuple):
    """Some parameters, by their places in the vector of all."""

    name: str
    places: tuple[int, ...]
    shape: tuple[int, ...]

    def of(self, vector: Array) -> Array:
        """Leading axes are kept."""
        whole = slice(first := self.places[0], first + len(self.places))
        is_one_piece = self.places == tuple(range(whole.start, whole.stop))
        found = vector[..., whole if is_one_piece else np.array(self.places)]
        return found.reshape((*vector.shape[:-1], *self.shape))


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["problem", "bounds", "priors"],
    meta_fields=["sampled", "assembled", "with_priors", "sigma"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class _Model:
    """Its vectors hold every parameter, fixed or free, and then any estimated sigma."""

    problem: Problem
    bounds: tuple[Array, Array]
    priors: tuple[Distribution, ...]
    sampled: tuple[tuple[_Site, bool, bool], ...]
    """Each with whether it has lower bounds, and upper ones. Together they are all that is free."""
    assembled: tuple[_Site, ...]
    """The arrays in `p0` whose elements are sampled one by one."""
    with_priors: tuple[_Site, ...]
    sigma: str | None

    def __call__(self) -> None:
        drawn = [
            numpyro.sample(site.name, self._flat(site, *sides)) for site, *sides in self.sampled
        ]
        free, count = jnp.concatenate([jnp.ravel(x) for x in drawn]), len(self.problem.layout.free)
        free, sigma = free[:count], free[count:]
        vector = jnp.concatenate([self.problem.whole(free, self.problem.start), sigma])
        for site in self.assembled:
            numpyro.deterministic(site.name, site.of(vector))
        for site, prior in zip(self.with_priors, self.priors, strict=True):
            numpyro.factor(f"prior of {site.name}", prior.log_prob(site.of(vector)).sum())
        if self.sigma and all(site.name != self.sigma for site in self.with_priors):
            numpyro.factor(f"prior of {self.sigma}", -jnp.log(sigma[0]))
        numpyro.factor("log likelihood", self._log_likelihood(free, sigma))

    def _flat(self, site: _Site, has_lower: bool, has_upper: bool) -> Distribution:
        lower, upper = map(site.of, self.bounds)
        support = constraints.less_than(upper) if has_upper else constraints.real
        if has_lower:
            support = (
                constraints.interval(lower, upper) if has_upper else constraints.greater_than(lower)
            )
        return ImproperUniform(support, (), site.shape, validate_args=False)

    def _log_likelihood(self, free: jax.Array, sigma: jax.Array) -> jax.Array:
        """Of each point, if the points are independent."""
        problem = self.problem
        if not isinstance(problem, Regression):
            return -problem.deviance(free) / 2
        mean = callbacks.forgiving(problem.model)(problem.params(free), problem.x)
        terms = -problem.point_deviances(free, mean) / 2
        terms = problem.counted(terms / sigma[0] ** 2 - jnp.log(sigma[0]) if self.sigma else terms)
        return terms if problem.likelihood.traits.is_independent else terms.sum()  # type: ignore[no-any-return]


def sample(
    problem: Problem, estimate: Estimate, priors: Any, key: Any, given: dict[str, Any]
) -> Posterior:
    """`problem` starts at the best fit, and `given` has further options of `jaxrig.sample`."""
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
        _narrow(lower, upper, site, prior)
    _refuse_improper(layout, root, np.isfinite(upper - lower), with_priors)
    sampled, assembled = _sites(layout, lower, upper)
    sampled += (
        [(_Site(sigma, (len(best) - 1,), ()), True, bool(upper[-1] < np.inf))] if sigma else []
    )
    sites = tuple(sampled), tuple(assembled), tuple(with_priors)
    model = _Model(problem, (lower, upper), tuple(with_priors.values()), *sites, sigma)

    chains = options.as_count("chains", given.get("chains", 4), least=1)
    starts = _starts(problem, best, root, (lower, upper), arrays.as_key(key), chains)
    if not _has_gradient(problem):
        given = given | {
            "kernel": functools.partial(
                given.get("kernel", NUTS), forward_mode_differentiation=True
            )
        }
    init = {site.name: site.of(starts) for site, *_ in sampled}
    posterior = sampling.sample(model, key=key, init=init, **given)
    written = [*np.argsort(layout.written), len(best)]
    order = {site.name: written[site.places[0]] for site, *_ in sampled}
    return dataclasses.replace(
        posterior, latent=tuple(sorted(posterior.latent, key=order.__getitem__))
    )


def _sites_of_priors(
    layout: ParameterLayout, priors: Any, sigma: str | None
) -> Iterator[tuple[_Site, Distribution]]:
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
        yield _Site(label, tuple(places.ravel().tolist()), places.shape), prior


def _narrow(lower: np.ndarray, upper: np.ndarray, site: _Site, prior: Distribution) -> None:
    """Keep the bounds within a prior's support."""
    support, places = prior.support, list(site.places)
    support = getattr(support, "base_constraint", support)
    ends = [getattr(support, name, None) for name in ("lower_bound", "upper_bound")]
    if support.is_discrete or (support != constraints.real and all(x is None for x in ends)):
        raise ValueError(
            f"priors[{site.name!r}] is on {support}, and only an interval can bound a fit's "
            "parameter. Write the model for jaxrig.sample."
        )
    for bounds, end, tighter in zip((lower, upper), ends, (np.maximum, np.minimum), strict=True):
        if end is not None:
            bounds[places] = tighter(bounds[places], np.broadcast_to(end, site.shape).ravel())
    if not (lower[places] < upper[places]).all():
        raise ValueError(f"priors[{site.name!r}] allows no value within the fit's bounds.")


def _refuse_improper(
    layout: ParameterLayout, root: np.ndarray, is_bounded: np.ndarray, priors: Mapping[_Site, Any]
) -> None:
    """Undetermined parameters may fix each other, so one prior or range among them can do."""
    undetermined = set(np.flatnonzero(np.isinf(root).any(axis=1)).tolist())
    limited = {*np.flatnonzero(is_bounded).tolist(), *(i for site in priors for i in site.places)}
    if undetermined and not undetermined & limited:
        names = ", ".join(layout.labels[i] for i in sorted(undetermined))
        raise ValueError(
            f"The data do not determine {names}, so with flat priors there is no posterior. Pass "
            "priors, or fit with bounds."
        )


def _sites(
    layout: ParameterLayout, lower: np.ndarray, upper: np.ndarray
) -> tuple[list[tuple[_Site, bool, bool]], list[_Site]]:
    """An array is one site if all its elements are free, and bounded on the same sides."""
    sampled, assembled = [], []
    for name, shape, places in layout.leaves:
        sides = {
            i: (bool(lower[i] > -np.inf), bool(upper[i] < np.inf))
            for i in places
            if i not in layout.fixed
        }
        if len(sides) == len(places) and len(set(sides.values())) == 1:
            sampled.append((_Site(name, tuple(places), shape), *sides[places[0]]))
        elif sides:
            sampled += [(_Site(layout.labels[i], (i,), ()), *pair) for i, pair in sides.items()]
            assembled.append(_Site(name, tuple(places), shape))
    return sampled, assembled


def _starts(
    problem: Problem,
    best: np.ndarray,
    root: np.ndarray,
    bounds: tuple[Array, Array],
    key: Array,
    chains: int,
) -> np.ndarray:
    """Draws from the fit's covariance, inside the bounds. One that fails gives way to the best."""
    (lower, upper), root = bounds, np.nan_to_num(root, posinf=0, neginf=0)
    errors = np.linalg.norm(root, axis=1)
    errors = np.where(errors > 0, errors, 1e-3 * np.where(best != 0, abs(best), 1))
    margin = _MARGIN * np.minimum(errors, upper - lower)
    seeds = hashing.seeds(key, np.arange(chains, dtype=np.uint32))
    normals = np.array([np.random.default_rng(seed).normal(size=root.shape[1]) for seed in seeds])
    inside = functools.partial(np.clip, a_min=lower + margin, a_max=upper - margin)
    starts = inside(best + normals @ root.T).astype(best.dtype)
    for start in starts:
        free = problem.free(start[: len(problem.start)])
        if not np.isfinite(runners.call_once(_deviance, problem, free)):
            start[:] = inside(best)
    return starts  # type: ignore[no-any-return]


def _deviance(problem: Problem, free: Array) -> Array:
    return problem.deviance(free)


def _gradient(problem: Problem, free: Array) -> Array:
    return jax.grad(problem.deviance)(free)


def _has_gradient(problem: Problem) -> bool:
    """Whether reverse mode works. A while loop has none, and a masked NaN spoils it."""
    try:
        gradient = runners.call_once(_gradient, problem, problem.free(np.asarray(problem.start)))
    except (ValueError, NotImplementedError, TypeError):
        return False
    return getattr(problem, "weights", None) is None or bool(np.isfinite(gradient).all())
