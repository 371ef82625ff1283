"""Traces a NumPyro model, classifies its sites, and takes a `Snapshot` of it."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Delta
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_uniform

from jaxrig._compile import runners
from jaxrig._inputs import trees
from jaxrig._jaxpr.untraceable import cause_and_remedy, users_line
from jaxrig._parallel import api as parallel
from jaxrig._parallel import frozen, overruns, traces
from jaxrig._parallel.frozen import Frozen
from jaxrig._results import settings
from jaxrig._sampling import arguments
from jaxrig._sampling.arguments import Call, Static
from jaxrig._support.type_aliases import Array

Site = Mapping[str, Any]
Shape = tuple[int, ...]

NO_SITES = "The model has no site to sample. Give it a numpyro.sample(name, prior) without obs=."

handler_lock = threading.RLock()
"""Held while a model runs, since NumPyro has one stack of handlers for all threads."""

logger = logging.getLogger(__name__)


def trace_with(call: Call, key: Array | int, value_of: Callable[[Site], Any]) -> dict[str, Site]:
    """Run a model and return its sites. One for which `value_of` gives `None` is drawn."""
    with handler_lock:
        model = handlers.substitute(handlers.seed(call.model, key), substitute_fn=value_of)
        return handlers.trace(model).get_trace(*call.args, **call.kwargs)  # type: ignore[no-any-return]


def trace_anywhere(call: Call, key: Array | int) -> dict[str, Site]:
    """Run a model at a random point, which exists even under an improper prior."""
    return trace_with(call, key, init_to_uniform)


def trace_at(call: Call, values: Mapping[str, Array], key: Array | int) -> dict[str, Site]:
    """Run a model at given values of its latent sites. Deterministic sites are computed afresh."""
    return trace_with(call, key, lambda site: values.get(site["name"]) if is_latent(site) else None)


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_factor(site: Site) -> bool:
    """Return whether a site is from `numpyro.factor`, which NumPyro counts as observed."""
    return site["type"] == "sample" and site["is_observed"] and "is_auxiliary" in site["infer"]


def is_observed(site: Site) -> bool:
    return site["type"] == "sample" and site["is_observed"] and not is_factor(site)


def log_prob(site: Site) -> Array:
    intermediates = [site["intermediates"]] if site["intermediates"] else []
    return site["fn"].log_prob(site["value"], *intermediates)


@contextlib.contextmanager
def explaining_tracers() -> Iterator[None]:
    """Add notes to an error that a model raises because it cannot take traced values."""
    try:
        yield
    except (TypeError, IndexError, AttributeError) as error:
        if fault := cause_and_remedy(error):
            error.add_note(f"The model {fault}.")
        if users_line(error):  # otherwise the model was never entered
            error.add_note(
                "The sites' values are traced, and so is the data of each set in sample_many. A "
                "pandas object arrives as a plain array: for columns by name, pass dict(frame)."
            )
        raise


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SiteInfo:
    """What one trace shows of a model's sites. It is empty if the model cannot be traced."""

    latent: dict[str, Shape] = dataclasses.field(default_factory=dict)
    """The shape of each latent site."""
    unconstrained: tuple[tuple[str, Shape], ...] | None = None
    """Their unconstrained shapes, sorted by name. It is `None` if any is discrete or a `Delta`."""
    observed: tuple[str, ...] = ()
    likelihood: dict[str, tuple[Shape, Shape]] = dataclasses.field(default_factory=dict)
    """For each observed site or factor, the shapes of its value and of its distribution."""
    plates: dict[str, list[str | None]] = dataclasses.field(default_factory=dict)
    """For each site in a plate, the name of the plate of each axis."""

    def __hash__(self) -> int:
        return hash((self.unconstrained, self.observed))


def _inspect(call: Call, index: Array) -> tuple[Array, SiteInfo]:
    """Return the log density of each site at a random point, and a description of the sites."""
    sites = trace_anywhere(arguments.thaw(call).for_set(index), 0).items()
    log_densities = jnp.array([jnp.sum(log_prob(x)) for _, x in sites if x["type"] == "sample"])
    latent = {k: x for k, x in sites if is_latent(x)}
    return log_densities, SiteInfo(
        latent={k: jnp.shape(x["value"]) for k, x in latent.items()},
        unconstrained=_unconstrained_shapes(latent),
        observed=tuple(k for k, x in sites if is_observed(x)),
        likelihood={
            k: (getattr(x["value"], "shape", ()), x["fn"].shape())
            for k, x in sites
            if is_observed(x) or is_factor(x)
        },
        plates={k: names for k, x in sites if any(names := _plates(x))},
    )


def _unconstrained_shapes(latent: dict[str, Site]) -> tuple[tuple[str, Shape], ...] | None:
    if any(x["fn"].support.is_discrete or isinstance(x["fn"], Delta) for x in latent.values()):
        return None
    return tuple(
        (name, tuple(biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"]))))
        for name, site in sorted(latent.items())
    )


def _try_tracing(call: Call) -> tuple[Call, Frozen | Exception]:
    """Return the frozen call, and the trace of `_inspect` or the error that it raises."""
    call = arguments.freeze_call(call)
    try:
        with settings.allowing_nans(), traces.nested(True):
            return call, frozen.freeze(_inspect, call, np.uint32(0))
    except Exception as error:
        logger.info("The model cannot be traced without its kernel.", exc_info=True)
        return call, error


def _freeze_and_trace(given: Call) -> tuple[Call, Frozen | None]:
    """Trace the model with traced arguments if it allows that, and otherwise with concrete ones."""
    call, found = _try_tracing(given)
    if isinstance(found, Exception):
        concrete, retried = _try_tracing(arguments.with_concrete_arrays(given))
        # If concrete arguments fail on another line, that error is the one to report.
        if isinstance(retried, Frozen) or users_line(retried) != users_line(found):
            call, found = concrete, retried
    return call, found if isinstance(found, Frozen) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """A model and its arguments as they are at one moment, with a description of its sites."""

    call: Call
    """The frozen call."""
    sites: SiteInfo
    _traced: Frozen | None

    @classmethod
    def of(cls, given: Call) -> Self:
        """Freeze a call and trace it. A model that fails here raises nothing, and shows no sites.

        Its kernel may still be able to run it, and will otherwise raise the error.
        """
        call, traced = _freeze_and_trace(given)
        if traced is None and trees.may_hold_keys(arguments.thaw(call)):
            call, traced = _freeze_and_trace(given._replace(spares_keys=Static(True)))
        # A `SiteInfo` has no leaves, so it is part of the structure of the trace's results.
        sites = traced.computation.results.unflatten([None])[1] if traced else SiteInfo()
        return cls(call, sites, traced)

    def check_indices(self) -> None:
        """Raise if an index in the data runs past the end of a site, in any set."""

        def evaluate(fn: Frozen) -> Array:
            if self.call.data is None:
                return runners.call_once(_log_densities, np.uint32(0), fn, self.call)
            sets = np.arange(len(jax.tree.leaves(self.call.data)[0]), dtype=np.uint32)
            with settings.allowing_nans():
                return parallel.map(
                    _log_densities, sets, args=(fn, self.call), devices="local", progress=False
                )

        if self._traced and overruns.may_look_up(self._traced):
            overruns.refuse(self._traced, 0, evaluate, "model")


def _log_densities(index: Array, traced: Frozen, call: Call) -> Array:
    return traced(call, index)


@contextlib.contextmanager
def ignoring_trace_errors() -> Iterator[None]:
    """Log and suppress any error in the block, which traces the model without its kernel."""
    try:
        with settings.allowing_nans(), traces.nested(True):
            yield
    except Exception:
        logger.info("The model cannot be traced without its kernel.", exc_info=True)


def site_terms(sites: dict[str, Site]) -> dict[str, list[Array]]:
    """Return each sample site's terms of the log density, and each deterministic site's values."""
    return {
        name: frozen.numeric_leaves(x["value"])
        if x["type"] == "deterministic"
        else [log_prob(x) * (1 if x["scale"] is None else x["scale"])]
        for name, x in sites.items()
        if x["type"] in ("sample", "deterministic")
    }


def _plates(site: Site) -> list[str | None]:
    """Return the name of the plate of each axis of a site, or `None` for an axis without one."""
    if site["type"] not in ("sample", "deterministic") or not hasattr(site["value"], "shape"):
        return []
    shape = site["value"].shape
    batch = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
    names: list[str | None] = [None] * len(shape)
    for plate in site.get("cond_indep_stack", ()):
        if plate.dim and (axis := batch + plate.dim) >= 0 and shape[axis] == plate.size:
            names[axis] = plate.name
    return names
