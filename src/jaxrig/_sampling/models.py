"""A model as it is at one moment, and what its sites are."""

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
from jaxrig._jaxpr.untraceable import fault_of, users_line
from jaxrig._parallel import api as parallel
from jaxrig._parallel import frozen, overruns, traces
from jaxrig._parallel.frozen import Frozen
from jaxrig._parallel.inputs import Array
from jaxrig._results import settings
from jaxrig._sampling import arguments
from jaxrig._sampling.arguments import Call, Static

Site = Mapping[str, Any]
Shape = tuple[int, ...]

NO_SITES = "The model has no site to sample. Give it a numpyro.sample(name, prior) without obs=."

tracing = threading.RLock()
"""NumPyro has one stack of handlers for all threads."""

logger = logging.getLogger(__name__)


def trace_with(call: Call, key: Array | int, value_of: Callable[[Site], Any]) -> dict[str, Site]:
    """A site for which `value_of` gives `None` is drawn from its distribution."""
    with tracing:
        model = handlers.substitute(handlers.seed(call.model, key), substitute_fn=value_of)
        return handlers.trace(model).get_trace(*call.args, **call.kwargs)  # type: ignore[no-any-return]


def trace_anywhere(call: Call, key: Array | int) -> dict[str, Site]:
    """At a random point that even an improper prior has."""
    return trace_with(call, key, init_to_uniform)


def trace_at(call: Call, values: Mapping[str, Array], key: Array | int) -> dict[str, Site]:
    """At a draw. Its deterministic sites are computed afresh."""
    return trace_with(call, key, lambda site: values.get(site["name"]) if is_latent(site) else None)


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_factor(site: Site) -> bool:
    """NumPyro counts one as observed."""
    return site["type"] == "sample" and site["is_observed"] and "is_auxiliary" in site["infer"]


def is_observed(site: Site) -> bool:
    return site["type"] == "sample" and site["is_observed"] and not is_factor(site)


def log_prob(site: Site) -> Array:
    more = [site["intermediates"]] if site["intermediates"] else []
    return site["fn"].log_prob(site["value"], *more)


@contextlib.contextmanager
def explaining_tracers() -> Iterator[None]:
    try:
        yield
    except (TypeError, IndexError, AttributeError) as error:
        if fault := fault_of(error):
            error.add_note(f"The model {fault}.")
        if users_line(error):  # otherwise the model was never entered
            error.add_note(
                "The sites' values are traced, and so is the data of each set in sample_many. A "
                "pandas object arrives as a plain array: for columns by name, pass dict(frame)."
            )
        raise


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Survey:
    """The fields of a `Snapshot` that come from a trace, as pairs that can be hashed."""

    shapes: tuple[tuple[str, Shape], ...] = ()
    unconstrained: tuple[tuple[str, Shape], ...] | None = None
    observed: tuple[str, ...] = ()
    likelihood: tuple[tuple[str, tuple[Shape, Shape]], ...] = ()
    plates: tuple[tuple[str, tuple[str | None, ...]], ...] = ()


def _survey(call: Call, index: Array) -> tuple[Array, _Survey]:
    """The log density of each site at a random point, and what the sites are."""
    sites = trace_anywhere(arguments.thaw(call).of_set(index), 0).items()
    return jnp.array([jnp.sum(log_prob(x)) for _, x in sites if x["type"] == "sample"]), _Survey(
        tuple((k, jnp.shape(x["value"])) for k, x in sites if is_latent(x)),
        _unconstrained_shapes({k: x for k, x in sites if is_latent(x)}),
        tuple(k for k, x in sites if is_observed(x)),
        tuple(
            (k, (getattr(x["value"], "shape", ()), x["fn"].shape()))
            for k, x in sites
            if is_observed(x) or is_factor(x)
        ),
        tuple((k, tuple(names)) for k, x in sites if any(names := _plates(x))),
    )


def _unconstrained_shapes(latent: dict[str, Site]) -> tuple[tuple[str, Shape], ...] | None:
    if any(x["fn"].support.is_discrete or isinstance(x["fn"], Delta) for x in latent.values()):
        return None
    return tuple(
        (name, tuple(biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"]))))
        for name, site in sorted(latent.items())
    )


def _try_survey(call: Call) -> tuple[Call, Frozen | Exception]:
    """Return the frozen call, and the trace of its survey or the error that it raises."""
    call = arguments.freeze_call(call)
    try:
        with settings.allowing_nans(), traces.nested(True):
            return call, frozen.freeze(_survey, call, np.uint32(0))
    except Exception as error:
        logger.info("The model cannot be traced without its kernel.", exc_info=True)
        return call, error


def _surveyed(given: Call) -> tuple[Call, Frozen | None]:
    """Trace the arguments if the model allows that, and otherwise make them concrete."""
    call, found = _try_survey(given)
    if isinstance(found, Exception):
        concrete, further = _try_survey(arguments.with_concrete_arrays(given))
        # An error on another line is the one to report.
        if isinstance(further, Frozen) or users_line(further) != users_line(found):
            call, found = concrete, further
    return call, found if isinstance(found, Frozen) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    call: Call
    """With its static values wrapped, and its arrays copied."""
    shapes: dict[str, Shape]
    """Of the latent sites."""
    unconstrained: tuple[tuple[str, Shape], ...] | None
    """Their shapes as real numbers, by name. `None` unless all are known, and continuous."""
    observed: list[str]
    likelihood: dict[str, tuple[Shape, Shape]]
    """For each observed site or factor, the shapes of its value and of its distribution."""
    plates: dict[str, list[str | None]]
    """For each axis of a site, the name of its plate."""
    _traced: Frozen | None

    @classmethod
    def of(cls, given: Call) -> Self:
        """It knows no sites if the model cannot run alone. Its kernel will say why, or mend it."""
        call, traced = _surveyed(given)
        if traced is None and trees.may_hold_keys(arguments.thaw(call)):
            call, traced = _surveyed(given._replace(spares_keys=Static(True)))
        found = traced.computation.results.unflatten([None])[1] if traced else _Survey()
        plates = {name: list(names) for name, names in found.plates}
        shapes = dict(found.shapes), found.unconstrained
        return cls(call, *shapes, [*found.observed], dict(found.likelihood), plates, traced)

    def refuse_overruns(self) -> None:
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


def _log_densities(index: Array, survey: Frozen, call: Call) -> Array:
    return survey(call, index)


@contextlib.contextmanager
def tolerating_failure() -> Iterator[None]:
    """Around a trace of the model without its kernel."""
    try:
        with settings.allowing_nans(), traces.nested(True):
            yield
    except Exception:
        logger.info("The model cannot be traced without its kernel.", exc_info=True)


def computed(sites: dict[str, Site]) -> dict[str, list[Array]]:
    """Each site's terms of the log density, or its deterministic values."""
    return {
        name: frozen.numeric_leaves(x["value"])
        if x["type"] == "deterministic"
        else [log_prob(x) * (1 if x["scale"] is None else x["scale"])]
        for name, x in sites.items()
        if x["type"] in ("sample", "deterministic")
    }


def _plates(site: Site) -> list[str | None]:
    if site["type"] not in ("sample", "deterministic") or not hasattr(site["value"], "shape"):
        return []
    shape = site["value"].shape
    batch = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
    names: list[str | None] = [None] * len(shape)
    for plate in site.get("cond_indep_stack", ()):
        if plate.dim and (axis := batch + plate.dim) >= 0 and shape[axis] == plate.size:
            names[axis] = plate.name
    return names
