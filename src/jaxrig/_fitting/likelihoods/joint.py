"""The likelihood of named data sets, each of which has its own."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax

from jaxrig._compile.runners import Caller
from jaxrig._fitting.inputs.bad_values import BadValues
from jaxrig._fitting.inputs.data_layout import DataLayout
from jaxrig._fitting.likelihoods.families import Family, Traits, Weigh
from jaxrig._inputs import arrays
from jaxrig._support.type_aliases import Array, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Joint(Family):
    families: tuple[Any, ...]
    """The family of each data set. In the argument of `updated`, `None` means no change."""
    layout: DataLayout = dataclasses.field(metadata={"static": True})

    @property
    def traits(self) -> Traits:
        _, *flags = zip(*(family.traits for family in self.families), strict=True)
        return Traits("joint", *map(all, flags))

    def bad_values(self, y: Array | None, mask: Array, path: str = "") -> Iterator[BadValues]:
        mask = arrays.library(mask).broadcast_to(mask, self.layout.shape)
        for (family, *values), part in zip(self._each(y, mask), self.layout.parts, strict=True):
            yield from family.bad_values(*values, part.path)

    def deviance(self, y: jax.Array, mean: jax.Array) -> jax.Array:
        return self._joined(lambda family, *values: family.deviance(*values), y, mean)

    def residuals(self, y: jax.Array, mean: jax.Array) -> jax.Array:
        return self._joined(lambda family, *values: family.residuals(*values), y, mean)

    def magnitude(self, y: Array) -> Array:
        return self._joined(lambda family, y: family.magnitude(y), y)

    def standardise(self, y: jax.Array, mean: jax.Array, margin: Any) -> tuple[Weigh, jax.Array]:
        found = [family.standardise(*values, margin) for family, *values in self._each(y, mean)]

        def weigh(changes: jax.Array) -> Any:
            pieces = zip(found, self.layout.split(changes), strict=True)
            return self.layout.join([weigh(piece) for (weigh, _), piece in pieces])

        return weigh, self.layout.join([residuals for _, residuals in found])

    def is_within_margin(self, mean: jax.Array, margin: Any) -> jax.Array:
        return self._joined(lambda family, mean: family.is_within_margin(mean, margin), mean)

    def draw(self, key: jax.Array, y: jax.Array, mean: jax.Array) -> tuple[jax.Array, Self]:
        keyed = zip(jax.random.split(key, len(self.families)), self._each(y, mean), strict=True)
        drawn = (family.draw(key, *values) for key, (family, *values) in keyed)
        ys, families = zip(*drawn, strict=True)
        return self.layout.join(ys), self._of(families)

    def at(self, params: PyTree) -> Self:
        return self._of(family.at(params) for family in self.families)

    def with_sigma(self, sigma: jax.Array) -> Self:
        return self._of(family.with_sigma(sigma) for family in self.families)

    def factored(self, run: Caller, weights: Array | None) -> Self:
        if self.traits.is_independent:
            return self
        return self._of(family.factored(run, mask) for family, mask in self._each(weights))

    def updated(self, own: Self | None) -> Self:
        if own is None:
            return self
        return self._of(a.updated(b) for a, b in zip(self.families, own.families, strict=True))

    def _of(self, families: Any) -> Self:
        return dataclasses.replace(self, families=tuple(families))

    def _each(self, *values: Array | None) -> Iterator[tuple[Any, ...]]:
        """Yield each family with its piece of each of these arrays."""
        nothing = [None] * len(self.families)
        pieces = (nothing if x is None else self.layout.split(x) for x in values)
        return zip(self.families, *pieces, strict=True)

    def _joined(self, fn: Callable[..., jax.Array], *values: jax.Array) -> jax.Array:
        return self.layout.join([fn(*each) for each in self._each(*values)])  # type: ignore[no-any-return]


def families_of(likelihood: Any) -> tuple[Family, ...]:
    """Return the family of each data set, whether or not the likelihood is joint."""
    return likelihood.families if isinstance(likelihood, Joint) else (likelihood,)
