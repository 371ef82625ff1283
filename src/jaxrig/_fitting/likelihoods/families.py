"""`Family`, the form in which a fit holds a likelihood, and its simplest subclasses."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._compile.runners import Caller
from jaxrig._fitting.inputs.bad_values import BadValues
from jaxrig._fitting.likelihoods import counts
from jaxrig._inputs import arrays
from jaxrig._support.type_aliases import Array, PyTree

Name: TypeAlias = Literal["gaussian", "poisson", "bernoulli"]
Weigh: TypeAlias = Callable[[jax.Array], jax.Array]
"""A function that divides changes of the mean, along any leading axes, by the scatter of `y`."""

MASK_ADVICE = "Correct it, or leave it out with mask, which is true for the points to keep."


class Traits(NamedTuple):
    """The static facts about a likelihood."""

    name: str
    is_gaussian: bool = False
    estimates_sigma: bool = False
    has_information: bool = True
    """Whether the expected information is known. If not, the curvature is the Hessian."""
    is_independent: bool = True
    """Whether points can be resampled, or summed in blocks."""
    measures_misfit: bool = True
    """Whether the deviance is 0 for a perfect fit, so that its size says how good one is."""


class Family(abc.ABC):
    """A likelihood, as a pytree of its arrays. `y` and `mean` are in a `DataLayout`'s real form.

    Among many sets, an array that differs from set to set is `None` in the shared problem's family.
    """

    allowed: ClassVar[str] = "finite"
    """The values that `y` may take, in words for an error message."""

    @property
    @abc.abstractmethod
    def traits(self) -> Traits: ...

    @abc.abstractmethod
    def deviance(self, y: jax.Array, mean: jax.Array) -> jax.Array:
        """Return the deviance of each point, which is not finite where the mean is impossible."""

    @abc.abstractmethod
    def standardise(self, y: jax.Array, mean: jax.Array, margin: Any) -> tuple[Weigh, jax.Array]:
        """Return the square root of the expected information, and the standardised residuals.

        `margin` is a floor on the variance at a point whose `y` the mean makes almost certain.
        """

    @abc.abstractmethod
    def draw(self, key: jax.Array, y: jax.Array, mean: jax.Array) -> tuple[jax.Array, Self | None]:
        """Return simulated data, and a new likelihood if this one holds measurements too."""

    def is_within_margin(self, mean: jax.Array, margin: Any) -> jax.Array:
        """Return the points whose variance `standardise` may have raised to the margin."""
        return jnp.full(mean.shape, not self.traits.is_gaussian)

    def allows(self, y: Array) -> Array:
        """Return which values of `y` are possible, for NumPy's arrays as well as JAX's."""
        return abs(y) < np.inf

    def bad_values(self, y: Array | None, mask: Array, path: str = "") -> Iterator[BadValues]:
        """Yield the checks of `y` and of the family's own arrays, skipping any that is `None`."""
        if y is not None:
            rule = f"With likelihood={self.traits.name!r}, each y must be {self.allowed}."
            yield BadValues(f"y{path}", y, ~self.allows(y) & mask, f"{rule} {MASK_ADVICE}")

    def counted(self, y: Array) -> dict[str, Array]:
        """Return the measurements that are taken to be Poisson counts, by their names."""
        return {}

    def residuals(self, y: jax.Array, mean: jax.Array) -> jax.Array:
        return self.standardise(y, mean, 1e-30)[1]

    def magnitude(self, y: Array) -> Array:
        """Return the scale of each point's rounding error in the deviance. `y` may be NumPy's."""
        return y

    def at(self, params: PyTree) -> Self:
        """Return the family at these parameters, which matter only to a user's own likelihood."""
        return self

    def with_sigma(self, sigma: jax.Array) -> Self:
        """Return the family with its estimated `sigma`, if it is one that estimates that."""
        return self

    def factored(self, run: Caller, weights: Array | None) -> Self:
        """Return the family with any factorisation done, so that no step repeats it."""
        return self

    def updated(self, own: Self | None) -> Self:
        """Return the family with the arrays of one set or one draw, if `own` has any."""
        return self if own is None else own


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["sigma"], meta_fields=["estimates_sigma"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class Gaussian(Family):
    sigma: Array | None
    estimates_sigma: bool = False

    @property
    def traits(self) -> Traits:
        return Traits("gaussian", is_gaussian=True, estimates_sigma=self.estimates_sigma)

    @property
    def _sigma(self) -> jax.Array:
        return jnp.asarray(1 if self.sigma is None else self.sigma, float)

    def bad_values(self, y: Array | None, mask: Array, path: str = "") -> Iterator[BadValues]:
        yield from super().bad_values(y, mask, path)
        if (sigma := self.sigma) is not None:
            is_bad = ~((sigma > 0) & (sigma < np.inf)) & mask
            yield BadValues(
                f"sigma{path}", sigma, is_bad, f"It must be positive and finite. {MASK_ADVICE}"
            )

    def deviance(self, y: jax.Array, mean: jax.Array) -> jax.Array:
        return self.residuals(y, mean) ** 2

    def standardise(self, y: jax.Array, mean: jax.Array, margin: Any) -> tuple[Weigh, jax.Array]:
        weight = 1 / self._sigma
        return weigh_by(weight), (y - mean) * weight

    def draw(self, key: jax.Array, y: jax.Array, mean: jax.Array) -> tuple[jax.Array, None]:
        return mean + self._sigma * jax.random.normal(key, mean.shape, mean.dtype), None

    def magnitude(self, y: Array) -> Array:
        return abs(y if self.sigma is None else y / self.sigma)

    def with_sigma(self, sigma: jax.Array) -> Self:
        return dataclasses.replace(self, sigma=sigma)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Poisson(Family):
    allowed: ClassVar[str] = counts.ALLOWED

    @property
    def traits(self) -> Traits:
        return Traits("poisson")

    def allows(self, y: Array) -> Array:
        return counts.allows(y)

    def counted(self, y: Array) -> dict[str, Array]:
        return {"y": y}

    def deviance(self, y: jax.Array, mean: jax.Array) -> jax.Array:
        return counts.deviance(y, mean)

    def standardise(self, y: jax.Array, mean: jax.Array, margin: Any) -> tuple[Weigh, jax.Array]:
        mean = jnp.where(y > 0, mean, jnp.maximum(mean, margin))
        weight = lax.rsqrt(mean)
        return weigh_by(weight), (y - mean) * weight

    def is_within_margin(self, mean: jax.Array, margin: Any) -> jax.Array:
        return jnp.less(mean, margin)

    def draw(self, key: jax.Array, y: jax.Array, mean: jax.Array) -> tuple[jax.Array, None]:
        return counts.draw(key, mean), None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Bernoulli(Family):
    allowed: ClassVar[str] = "0 or 1"

    @property
    def traits(self) -> Traits:
        return Traits("bernoulli")

    def allows(self, y: Array) -> Array:
        return (y == 0) | (y == 1)

    def deviance(self, y: jax.Array, mean: jax.Array) -> jax.Array:
        chance = jnp.where(y == 1, mean, 1 - mean)
        return jnp.where(chance <= 1 + counts.tolerance(mean), -2 * jnp.log(chance), jnp.nan)

    def standardise(self, y: jax.Array, mean: jax.Array, margin: Any) -> tuple[Weigh, jax.Array]:
        hit = jnp.where(y == 1, mean, 1 - mean)
        miss = jnp.maximum(jnp.where(y == 1, 1 - mean, mean), margin)
        weight = lax.rsqrt(hit * miss)
        return weigh_by(weight), (2 * y - 1) * miss * weight

    def is_within_margin(self, mean: jax.Array, margin: Any) -> jax.Array:
        return jnp.less(jnp.minimum(mean, 1 - mean), margin)

    def draw(self, key: jax.Array, y: jax.Array, mean: jax.Array) -> tuple[jax.Array, None]:
        return jax.random.bernoulli(key, mean).astype(mean.dtype), None


BY_NAME: dict[str, type[Family]] = {"poisson": Poisson, "bernoulli": Bernoulli}
"""The families that `likelihood=` can name, other than the Gaussian, which takes `sigma`."""


def value_checks(likelihood: Family, x: PyTree, y: Array, weights: Array) -> Iterator[BadValues]:
    """Yield the checks for bad values in a fit's arrays, skipping any array that is `None`."""
    xp = arrays.library(x, y, likelihood, weights)
    is_kept = xp.asarray(True if weights is None else weights, bool)
    yield from likelihood.bad_values(y, is_kept)
    for path, leaf in jax.tree.leaves_with_path(x):
        if arrays.is_numeric(leaf):
            # Where a leaf does not line up with y, any masked point may excuse its NaN.
            lines_up = np.shape(leaf)[: is_kept.ndim] == is_kept.shape
            is_bad = (xp.isnan(leaf).T & (is_kept.T if lines_up else is_kept.all())).T
            yield BadValues(f"x{jax.tree_util.keystr(path)}", leaf, is_bad, MASK_ADVICE)


def weigh_by(weight: jax.Array) -> Weigh:
    """Return the `Weigh` of independent points, which multiplies each by its weight."""
    return lambda changes: changes * weight
