"""Where an equation came from: the user's line, the pass, and the NumPyro site."""

import dataclasses
import re
from typing import Self

import jax
from jax.extend.core import JaxprEqn

from jaxrig._jaxpr.source import Line, line_of

# Unique to each replay and part of jit's cache key, so jitted functions are traced anew for it.
replaying = jax.make_user_context(default_value=0)

ITEMS_SCOPE = "jaxrig-items"
SITE_SCOPE = "jaxrig-site-"


@dataclasses.dataclass(frozen=True)
class Origin:
    line: Line | None = None
    scopes: str = ""
    """JAX's name stacks, from the outermost call to this equation."""
    last_step: int | None = None
    """For a scan that runs backwards, the number of the step that it takes first."""
    is_over_items: bool = False
    """Whether the equation is the loop of a `jaxrig.map`."""

    def within(self, eqn: JaxprEqn, site_lines: list[Line | None]) -> Self:
        """Return the origin of an equation in the jaxpr that this origin's equation calls."""
        own, line = str(eqn.source_info.name_stack), line_of(eqn)
        if line is None and (site := _site_in(own)) is not None:
            line = site_lines[site]
        return type(self)(
            line or self.line,
            f"{self.scopes}/{own}",
            last_step=eqn.params["length"] - 1 if _is_reversed_scan(eqn) else None,
            is_over_items=ITEMS_SCOPE in own,
        )

    @property
    def is_differentiated(self) -> bool:
        return "jvp(" in self.scopes or self.is_backward

    @property
    def is_backward(self) -> bool:
        return "transpose(" in self.scopes

    @property
    def is_recomputed(self) -> bool:
        """Whether the equation is forward work that `remat` does again in the backward pass."""
        return "rematted_computation" in self.scopes

    @property
    def site(self) -> int | None:
        """The number of the NumPyro site whose log density the equation is part of, if any."""
        return _site_in(self.scopes)


def _site_in(scopes: str) -> int | None:
    found = re.findall(rf"{SITE_SCOPE}(\d+)", scopes)
    return int(found[-1]) if found else None


def _is_reversed_scan(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "scan" and bool(eqn.params["reverse"])
