"""Labels a NumPyro model's sites while it is traced, and finds them in a lineage.

NumPyro computes log densities after the model has returned, so their tracebacks hold no line of the
model. Each site's `log_prob` gets a scope and a note of the line that declared it.
"""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Var

from jaxrig._jaxpr.source import Line, frames_here, users_line
from jaxrig._nans import dataflow, hints, origins
from jaxrig._nans.replay import Frame, Lineage, Step
from jaxrig._nans.report import NanReport

VALUE, LOG_DENSITY = "jaxrig-value", "jaxrig-log-density"


@dataclasses.dataclass(frozen=True)
class Site:
    name: str
    line: Line | None
    is_observed: bool


@contextlib.contextmanager
def labelled() -> Iterator[list[Site]]:
    """Label the sites that are sampled in this context, and list them by their scopes' numbers."""
    sites: list[Site] = []
    if "numpyro" not in sys.modules:
        yield sites
        return
    from numpyro.primitives import Messenger

    class Labeller(Messenger):  # type: ignore[misc]
        def postprocess_message(self, msg: dict[str, Any]) -> None:
            if msg["type"] == "sample":
                msg["fn"] = _with_label(msg["fn"], len(sites))
                sites.append(Site(msg["name"], users_line(frames_here()), msg["is_observed"]))

    with Labeller():
        yield sites


def _with_label(distribution: Any, number: int) -> Any:
    def labelled_log_prob(value: Any, *args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(f"{origins.SITE_SCOPE}{number}"):
            value = checkpoint_name(jnp.asarray(value), VALUE)
            return checkpoint_name(distribution.log_prob(value, *args, **kwargs), LOG_DENSITY)

    wrapped = copy.copy(distribution)
    wrapped.log_prob = labelled_log_prob
    return wrapped


def site_fields(lineage: Lineage, known: Sequence[Site], report: NanReport) -> dict[str, Any]:
    """Return the fields of a report that give the site, the parameters and the observation."""
    if not known or not lineage.steps:
        return {}
    within = [step for step in reversed(lineage.steps) if step.origin.site is not None]
    # In the backward pass a NaN runs on to the sites before the one that it came from.
    forward = [step for step in within if step is lineage.steps[-1] or not step.origin.is_backward]
    number = forward[0].origin.site if forward else _first_site_fed(lineage.steps[-1])
    marks = dict(_marked_values((within or lineage.steps[-1:])[0].place.frame))
    values = {n: x for (n, mark), x in marks.items() if mark == VALUE}
    latent = {known[n].name: x for n, x in sorted(values.items()) if not known[n].is_observed}
    if number is None:
        return {"parameters": latent}
    found: dict[str, Any] = {"site": known[number].name, "parameters": latent}
    if report.hint == hints.CONSTANT and report.kind == "inf" and lineage.steps[-1] in within:
        found["hint"] = hints.SUPPORT
    value, density = values.get(number), marks.get((number, LOG_DENSITY))
    if known[number].is_observed and value is not None and density is not None and value.size:
        own = (s.place for s in reversed(within) if s.origin.site == number)
        # The batch axes come first, and an observation may have axes of its own after them.
        places = [p.element for p in own if np.shape(p.frame.read(p.atom)) == density.shape]
        if places:
            is_aligned = value.shape[: density.ndim] == density.shape
            index = (
                places[0]
                if is_aligned
                else dataflow.aligned(places[0], value.shape[: density.ndim])
            )
            found["observation"] = index, value[index]
    return found


def _marked_values(frame: Frame) -> Iterator[tuple[tuple[int, str], np.ndarray]]:
    """Yield the sites' values and log densities in a frame and those around it."""
    if frame.outer:
        yield from _marked_values(frame.outer[0])
    for eqn in frame.closed.jaxpr.eqns:
        if eqn.primitive.name == "name" and (site := frame.flat.origin(eqn).site) is not None:
            yield (site, eqn.params["name"]), np.asarray(frame.read(eqn.outvars[0]))


def _first_site_fed(step: Step) -> int | None:
    """Return the first site that uses the value of a step's line, for a step outside any site."""
    frame, fed = step.place.frame, set[Var]()
    for eqn in frame.closed.jaxpr.eqns:
        origin = frame.flat.origin(eqn)
        is_fed = any(isinstance(atom, Var) and atom in fed for atom in eqn.invars)
        if is_fed and origin.site is not None:
            return origin.site
        if is_fed or origin.line == step.origin.line:
            fed.update(eqn.outvars)
    return None
