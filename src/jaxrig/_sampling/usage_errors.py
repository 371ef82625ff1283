"""Finds common mistakes in calling a model, which NumPyro would sample without a warning."""

import inspect
import itertools
from collections.abc import Iterator

from jaxrig._sampling import models
from jaxrig._sampling.arguments import Call
from jaxrig._sampling.models import Shape, SiteInfo


def find(call: Call, sites: SiteInfo) -> Iterator[str]:
    """Yield a warning for each likely mistake."""
    for site, (given, expected) in sites.likelihood.items():
        if _broadcasts_both(given, expected):
            yield (
                f"Site {site!r} observes shape {given}, but its distribution has shape {expected}. "
                "Broadcasting then pairs every observation with every prediction. Give them one "
                "shape, as with y.ravel()."
            )
    if sites.latent and not sites.likelihood and (absent := _arguments_set_to_none(call)):
        yield (
            "No site is observed, so these are draws of the prior. If you meant to pass data, "
            f"note that the model got None for {', '.join(absent)}."
        )


def _broadcasts_both(first: Shape, second: Shape) -> bool:
    """Return whether broadcasting repeats both shapes, as it does a column and a row."""
    sizes = list(itertools.zip_longest(first[::-1], second[::-1], fillvalue=1))
    return any(a == 1 < b for a, b in sizes) and any(b == 1 < a for a, b in sizes)


def _arguments_set_to_none(call: Call) -> list[str]:
    args = call.args if call.data is None else (call.data, *call.args)
    with models.ignoring_trace_errors():
        bound = inspect.signature(call.model).bind(*args, **call.kwargs)
        bound.apply_defaults()
        return [name for name, value in bound.arguments.items() if value is None]
    return []
