"""A model as it is at one moment: what tells whether it has changed, and what its sites are."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_uniform

from jaxrig._fitting import calls, functions
from jaxrig._jaxpr import digest
from jaxrig._parallel import frozen, traces
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._sampling import arguments
from jaxrig._sampling.arguments import Call, Static

Site = Mapping[str, Any]
Shape = tuple[int, ...]

tracing = threading.RLock()
"""NumPyro has one stack of handlers for all threads."""

logger = logging.getLogger(__name__)


def _trace(call: Call, key: Array | int, value_of: Callable[[Site], Any]) -> dict[str, Site]:
    """A site for which `value_of` gives `None` is drawn from its distribution."""
    with tracing:
        model = handlers.substitute(handlers.seed(call.model, key), substitute_fn=value_of)
        return handlers.trace(model).get_trace(*call.args, **call.kwargs)  # type: ignore[no-any-return]


def trace_anywhere(call: Call, key: Array | int) -> dict[str, Site]:
    """At a random point that even an improper prior has."""
    return _trace(call, key, init_to_uniform)


def trace_at(call: Call, values: Mapping[str, Array], key: Array | int) -> dict[str, Site]:
    """At a draw. Its deterministic sites are computed afresh."""
    return _trace(call, key, lambda site: values.get(site["name"]) if is_latent(site) else None)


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
        if fault := functions.untraceable(error):
            error.add_note(f"The model {fault}.")
        if functions.users_line(error):  # otherwise the model was never entered
            error.add_note(
                "jaxrig.sample traces the arrays, lists and floats among a model's arguments. If "
                "the model needs one of them concrete, pass an int or a tuple of ints, or bind it "
                "with functools.partial(model, name=value). A pandas object arrives as a plain "
                "array: for columns by name, pass dict(frame)."
            )
        raise


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    call: Call
    """Frozen, and with its identity."""
    shapes: dict[str, Shape]
    """Of the latent sites."""
    observed: list[str]
    likelihood: dict[str, tuple[Shape, Shape]]
    """For each observed site or factor, the shapes of its value and of its distribution."""
    plates: dict[str, list[str | None]]
    """For each axis of a site, the name of its plate."""

    @classmethod
    def of(cls, call: Call) -> Self:
        """It knows no sites if the model cannot run alone. Its kernel will say why, or mend it."""
        call, shapes, likelihood, plates = arguments.freeze_call(call), {}, {}, {}
        observed: list[str] = []

        def everything(call: Call, index: Array) -> PyTree:
            sites = trace_anywhere(arguments.thaw(call).of_set(index), 0)
            shapes.update({k: jnp.shape(x["value"]) for k, x in sites.items() if is_latent(x)})
            observed.extend(name for name, site in sites.items() if is_observed(site))
            for name, site in sites.items():
                if is_observed(site) or is_factor(site):
                    likelihood[name] = getattr(site["value"], "shape", ()), site["fn"].shape()
            plates.update({k: names for k, x in sites.items() if any(names := _plates(x))})
            return computed(sites)

        identity: Hashable = object()
        with tolerating_failure():
            found = frozen.freeze(everything, call, np.uint32(0))
            identity = found.computation, *map(digest.of_array, found.captured)
        call = call._replace(identity=Static(None, identity))
        return cls(call, shapes, observed, likelihood, plates)


@contextlib.contextmanager
def tolerating_failure() -> Iterator[None]:
    """Around a trace of the model without its kernel."""
    try:
        with calls.allowing_nans(), traces.nested(True):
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
