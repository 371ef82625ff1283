"""The `Family` of counts over a measured background, for W-stat and PG-stat."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._fitting.inputs.bad_values import BadValues
from jaxrig._fitting.likelihoods import counts
from jaxrig._fitting.likelihoods.families import MASK_ADVICE, Family, Traits, Weigh, weigh_by
from jaxrig._fitting.likelihoods.public import PGStat, WStat
from jaxrig._support.type_aliases import Array

_FINITE = "finite", lambda x: abs(x) < np.inf
_COUNT = "finite and not negative", counts.allows
_POSITIVE = "positive and finite", lambda x: (x > 0) & (x < np.inf)
_RULES: dict[type, dict[str, tuple[str, Any]]] = {
    WStat: {"background": _COUNT, "ratio": _POSITIVE},
    PGStat: {"background": _FINITE, "error": _COUNT, "ratio": _POSITIVE},
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class OverBackground(Family):
    statistic: WStat | PGStat

    allowed: ClassVar[str] = counts.ALLOWED

    @property
    def traits(self) -> Traits:
        return Traits("W-stat" if isinstance(self.statistic, WStat) else "PG-stat")

    def allows(self, y: Array) -> Array:
        return counts.allows(y)

    def counted(self, y: Array) -> dict[str, Array]:
        is_counted = isinstance(self.statistic, WStat)
        return {"y": y} | ({"background": self.statistic.background} if is_counted else {})

    def bad_values(self, y: Array | None, mask: Array, path: str = "") -> Iterator[BadValues]:
        yield from super().bad_values(y, mask, path)
        for field, (rule, allows) in _RULES[type(self.statistic)].items():
            if (values := getattr(self.statistic, field)) is not None:
                name, is_bad = f"likelihood{path}.{field}", ~allows(values) & mask
                yield BadValues(name, values, is_bad, f"It must be {rule}. {MASK_ADVICE}")

    def deviance(self, y: jax.Array, mean: jax.Array) -> jax.Array:
        return self.statistic.deviance(y, mean)

    def standardise(self, y: jax.Array, mean: jax.Array, margin: Any) -> tuple[Weigh, jax.Array]:
        """Weight each point by the variance of its counts minus its scaled background."""
        true, total, variance = self._profiled(y, mean)
        ratio, background = self.statistic.ratio, self.statistic.background
        score = jnp.where(y > 0, y / total, 0) - 1
        # With no counts and a negative source the total is held at 0, so the score is that of the
        # background's term.
        pull = (true - background) / (ratio * variance)
        score = jnp.where((y == 0) & (mean < 0) & (variance > 0), pull, score)
        weight = lax.rsqrt(jnp.maximum(total + ratio**2 * variance, jnp.where(y > 0, 0, margin)))
        return weigh_by(weight), score / weight

    def is_within_margin(self, mean: jax.Array, margin: Any) -> jax.Array:
        return jnp.less(mean, margin)

    def draw(self, key: jax.Array, y: jax.Array, mean: jax.Array) -> tuple[jax.Array, Self]:
        """Draw new counts, and a new measurement of the background too."""
        (true, total, variance), (source_key, key) = self._profiled(y, mean), jax.random.split(key)
        if isinstance(self.statistic, WStat):
            background = counts.draw(key, true)
        else:
            background = true + jnp.sqrt(variance) * jax.random.normal(key, y.shape, y.dtype)
        statistic = dataclasses.replace(self.statistic, background=background)
        return counts.draw(source_key, total), dataclasses.replace(self, statistic=statistic)

    def magnitude(self, y: Array) -> Array:
        return y + abs(self.statistic.background)

    def _profiled(self, y: jax.Array, mean: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the profiled background, the total expectation, and the background's variance."""
        statistic = self.statistic
        true = statistic.true_background(y, mean)
        variance = (
            true if isinstance(statistic, WStat) else jnp.asarray(statistic.error, float) ** 2
        )
        return true, jnp.maximum(mean + statistic.ratio * true, 0), variance
