"""Chains of NUTS as they come from a file, and the test that they belong to a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxrig._parallel.inputs import PyTree
from jaxrig._sampling.chains import Chain
from jaxrig._sampling.nuts.density import Density
from jaxrig._sampling.nuts.executors import Executor
from jaxrig._sampling.nuts.metric import Metric
from jaxrig._sampling.nuts.trajectories import Draw, Point, State, Stats, Tuning

_MOST_ROUNDING = 1000  # times the usual, at any one point


class OtherRunError(Exception):
    """Names what a saved run had otherwise."""


class Part(NamedTuple):
    """Some steps of the chains. Files store the field names of `chains` and `draws`."""

    steps: range
    chains: Chain
    """After those steps, with the metric that they used."""
    draws: Any = None
    """A `Draw` of arrays shaped (chains, steps, ...), unless there are no steps."""
    rows: np.ndarray | None = None
    """In format 1, which of the run's chains it holds."""
    samples: PyTree = None
    """In format 1, the sites' values."""

    def cut(self, length: int) -> Self:
        """Only its first steps. They must include all of the warm-up that it holds."""
        if length >= len(self.steps):
            return self
        draws, samples = jax.tree.map(lambda x: x[:, :length], (self.draws, self.samples))
        state = self.chains.state._replace(point=Point._make(x[:, -1] for x in draws.point))
        chains = self.chains._replace(state=state)
        return self._replace(steps=self.steps[:length], chains=chains, draws=draws, samples=samples)


def chains_from(fields: Mapping[str, Any]) -> Chain:
    """An archive keeps a named tuple as a dict of its fields."""
    state, kinds = dict(fields["state"]), {"point": Point, "tuning": Tuning, "metric": Metric}
    state |= {name: kind(**state[name]) for name, kind in kinds.items()}
    return Chain(fields["number"], fields["data_set"], State(**state))


def draws_from(fields: Mapping[str, Any] | None) -> Draw | None:
    return Draw(Point(**fields["point"]), Stats(**fields["stats"])) if fields else None


def is_at_potentials(density: Density, executor: Executor, chains: Chain) -> bool:
    """Whether the model gives the potential that each chain has at its current point."""
    return has_potentials(
        density, executor, chains, Point._make(x[:, None] for x in chains.state.point)
    )


def has_potentials(density: Density, executor: Executor, chains: Chain, points: Point) -> bool:
    """Whether the model gives the potentials of these points, shaped (chains, points, ...).

    Another compiler rounds otherwise, and much so at a few points if the model is ill-conditioned.
    """
    count, length, size = points.position.shape
    if (size, points.position.dtype) != (density.coordinates.size, density.dtype):
        return False
    sets = None if chains.data_set is None else chains.data_set.repeat(length)
    now = executor.evaluate(points.position.reshape(-1, size), sets).potential.reshape(
        count, length
    )
    then, eps = points.potential, np.finfo(density.dtype).eps
    with np.errstate(all="ignore"):
        errors = np.where(
            np.isfinite(then), abs(now - then) / (eps**0.25 + eps**0.7 * abs(then)), 0
        )
    return bool(errors.max() <= _MOST_ROUNDING and (np.median(errors, axis=1) <= 1).all())
