"""Labels a NumPyro model's sites while it is traced.

NumPyro computes log densities after the model has returned, so their tracebacks hold no line of
the model. Each site's `log_prob` gets a scope and a note of the line that declared it.
"""

import contextlib
import copy
import dataclasses
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxrig._nans import origins
from jaxrig._nans.origins import Line

VALUE, LOG_DENSITY = "jaxrig-value", "jaxrig-log-density"


@dataclasses.dataclass(frozen=True)
class Site:
    name: str
    line: Line | None
    is_observed: bool


@contextlib.contextmanager
def labelled() -> Iterator[list[Site]]:
    """Yield the sites that are met meanwhile, in the order of their scopes' numbers."""
    sites: list[Site] = []
    if "numpyro" not in sys.modules:
        yield sites
        return
    from numpyro.primitives import Messenger

    class Labeller(Messenger):  # type: ignore[misc]
        def postprocess_message(self, msg: dict[str, Any]) -> None:
            if msg["type"] == "sample":
                frames = traceback.walk_stack(sys._getframe())
                stack = (Line(f.f_code.co_filename, n, f.f_code.co_name) for f, n in frames)
                msg["fn"] = _with_label(msg["fn"], len(sites))
                sites.append(Site(msg["name"], origins.users_line(stack), msg["is_observed"]))

    with Labeller():
        yield sites


def _with_label(distribution: Any, number: int) -> Any:
    def labelled_log_prob(value: Any, *args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(f"{origins.SITE_SCOPE}{number}"):
            value = checkpoint_name(jnp.asarray(value), VALUE)
            return checkpoint_name(distribution.log_prob(value, *args, **kwargs), LOG_DENSITY)

    twin = copy.copy(distribution)
    twin.log_prob = labelled_log_prob
    return twin
