"""`Metadata`: everything that a `Fit` records besides its arrays."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.inputs.set_axes import Labels


@dataclasses.dataclass(frozen=True)
class Metadata:
    """The static part of a `Fit` as a pytree. Only the compared fields affect JAX's caches."""

    layout: ParameterLayout
    likelihood: str | tuple[str, ...] | None
    """The likelihood's name, or one for each data set of a joint fit. `None` for `minimize`."""
    estimates_sigma: bool
    provenance: dict[str, Any] = dataclasses.field(compare=False)
    """The settings and package versions under which the fit was made."""
    labels: Labels | None = dataclasses.field(default=None, compare=False)
    point_dims: tuple[Hashable, ...] = ()
    """The dimensions of a `DataArray` that one fit spans."""
    errors: str = "model"
    starts: int = 0
    """The number of starting points beside `p0`."""
    model_kind: str = dataclasses.field(default="jax", compare=False)
    untraced_line: str | None = dataclasses.field(default=None, compare=False)
    captions: tuple[str | None, str | None] = dataclasses.field(default=(None, None), compare=False)
    """The axis labels of `x` and `y`."""

    @property
    def likelihoods(self) -> set[str | None]:
        """The distinct names of the likelihoods."""
        return {*self.likelihood} if isinstance(self.likelihood, tuple) else {self.likelihood}
