"""A user's own `Likelihood`, or a function that gives a NumPyro distribution, frozen for a fit."""

import dataclasses
import functools
import math
import reprlib
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting.inputs.data_layout import Part
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.likelihoods.families import Family, Traits, Weigh
from jaxrig._fitting.likelihoods.public import Likelihood
from jaxrig._jaxpr import poisson, untraceable
from jaxrig._parallel.frozen import Frozen, freeze
from jaxrig._support.type_aliases import PyTree

Distribution = Callable[[jax.Array, PyTree], Any]

_KEY_DATA = jax.ShapeDtypeStruct((2,), np.uint32)  # one type, whatever kind of key is given later


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Custom(Family):
    evaluate: Frozen
    """The function of `y`, the mean and the parameters that gives the deviances."""
    sample: Frozen | None
    """The function of a key's data, the mean and the parameters that draws `y`, if there is one."""
    known_traits: Traits = dataclasses.field(metadata={"static": True})
    params: PyTree = None

    @property
    def traits(self) -> Traits:
        return self.known_traits

    def at(self, params: PyTree) -> Self:
        return dataclasses.replace(self, params=params)

    def deviance(self, y: jax.Array, mean: jax.Array) -> jax.Array:
        return self.evaluate(y, mean, self.params)  # type: ignore[no-any-return]

    def standardise(self, y: jax.Array, mean: jax.Array, margin: Any) -> tuple[Weigh, jax.Array]:
        raise NotImplementedError("The expected information of a user's likelihood is not known.")

    def residuals(self, y: jax.Array, mean: jax.Array) -> jax.Array:
        """Return deviance residuals, or plain ones if the points are not independent.

        Where the deviance at `mean = y` is not finite, as for a count of 0, its least value is
        taken as 0.
        """
        if not self.traits.is_independent:
            return y - mean
        least = jnp.nan_to_num(self.deviance(y, y), posinf=0, neginf=0)
        return jnp.sign(y - mean) * jnp.sqrt(jnp.maximum(self.deviance(y, mean) - least, 0))

    def draw(self, key: jax.Array, y: jax.Array, mean: jax.Array) -> tuple[jax.Array, None]:
        if self.sample is None:
            raise ValueError(
                f"{self.traits.name} cannot draw data. Give a Likelihood a method draw(key, mean), "
                'or bootstrap with method="pairs".'
            )
        return self.sample(jax.random.bits(key, (2,), np.uint32), mean, self.params), None


def of(given: Likelihood | Distribution, part: Part, layout: ParameterLayout) -> Custom:
    """Freeze a user's likelihood for one data set."""
    values = jax.ShapeDtypeStruct(part.real_shape, layout.vector_type.dtype)
    with untraceable.explained(f"likelihood{part.path}"):
        traits = _traits(given, part, layout, values)
        deviance = functools.partial(_deviance, given, part, layout)
        evaluate = freeze(deviance, values, values, layout.types)
        try:
            draw = functools.partial(_draw, given, part, layout)
            return Custom(evaluate, freeze(draw, _KEY_DATA, values, layout.types), traits)
        except NotImplementedError:
            return Custom(evaluate, None, traits)


def with_draws_of_version_0_2(tree: PyTree) -> PyTree:
    """Make the likelihoods in a pytree draw as in version 0.2, to recognise its checkpoints."""

    def original_precision(node: Any) -> Any:
        if not (isinstance(node, Custom) and node.sample):
            return node
        draw = functools.partial(node.sample.function, is_accurate=False)
        return dataclasses.replace(node, sample=freeze(draw, *node.sample.examples))

    return jax.tree.map(original_precision, tree, is_leaf=lambda node: isinstance(node, Custom))


def _traits(given: Any, part: Part, layout: ParameterLayout, values: Any) -> Traits:
    if isinstance(given, Likelihood):
        return Traits(type(given).__name__, has_information=False)
    found = []
    jax.eval_shape(
        lambda mean, params: found.append(given(part.from_real(mean), layout.complete(params))),
        values,
        layout.types,
    )
    (distribution,) = found
    if not hasattr(distribution, "log_prob"):
        raise TypeError(
            f"likelihood{part.path} returned {reprlib.repr(distribution)}. A function of "
            "(mean, params) must return a NumPyro distribution of y. For a formula of your own, "
            "subclass jaxrig.likelihoods.Likelihood."
        )
    return Traits(
        type(distribution).__name__,
        has_information=False,
        is_independent=not distribution.event_shape,
        measures_misfit=False,
    )


def _deviance(
    given: Any, part: Part, layout: ParameterLayout, y: jax.Array, mean: jax.Array, params: PyTree
) -> jax.Array:
    y, mean = part.from_real(y), part.from_real(mean)
    if isinstance(given, Likelihood):
        found = jnp.asarray(given.deviance(y, mean), float)
    else:
        distribution = given(mean, layout.complete(params))
        found = jnp.where(distribution.support(y), -2 * distribution.log_prob(y), jnp.inf)
        event = distribution.event_shape  # the points of an event share its deviance equally
        found = jnp.tile(found.reshape(*found.shape, *[1] * len(event)), event) / math.prod(event)
    if found.shape != part.shape:
        raise ValueError(
            f"likelihood{part.path} gives shape {found.shape}, but y{part.path} has shape "
            f"{part.shape}. It must give a value for each point, and not their sum."
        )
    return part.repeat(found / (1 + part.is_complex))  # type: ignore[no-any-return]


def _draw(
    given: Any,
    part: Part,
    layout: ParameterLayout,
    bits: jax.Array,
    mean: Any,
    params: PyTree,
    is_accurate: bool = True,
) -> jax.Array:
    key, mean = jax.random.wrap_key_data(bits, impl="threefry2x32"), part.from_real(mean)
    if isinstance(given, Likelihood):
        draw = functools.partial(given.draw, key, mean)
    else:
        distribution = given(mean, layout.complete(params))
        batch = part.shape[: len(part.shape) - len(distribution.event_shape)]
        draw = functools.partial(distribution.expand(batch).sample, key)
    y = poisson.with_accurate_draws(draw) if is_accurate else draw()
    if jnp.shape(y) != part.shape:
        raise ValueError(
            f"likelihood{part.path} draws shape {jnp.shape(y)}, but y{part.path} has shape "
            f"{part.shape}. Draw a value for each point: pass mean.shape to jax.random."
        )
    return jnp.asarray(part.to_real(y), float)
