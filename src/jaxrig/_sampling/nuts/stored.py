"""Chains of NUTS as files hold them, in checkpoints and in saved posteriors.

An archive stores a named tuple as a dict of its fields, and docs/formats.md fixes those keys. A
field whose name differs from its key is listed in `_KEYS`.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxrig._sampling.nuts.metric import Metric
from jaxrig._sampling.nuts.trajectories import Draw, Point, State, Stats, StepSizeTuning
from jaxrig._sampling.stepper import Chain
from jaxrig._support.type_aliases import PyTree

_KEYS = {"time_limits": "reach"}


class RunMismatchError(Exception):
    """A checkpoint is of another run. The message names what differs."""


class NutsSegment(NamedTuple):
    """Some consecutive steps of the chains, as one file of a checkpoint holds them."""

    steps: range
    chains: Chain
    """The chains after the steps, with the metric that they used for them."""
    draws: Any = None
    """A `Draw` of arrays shaped (chains, steps, ...), or `None` if there are no steps."""
    rows: np.ndarray | None = None
    """In format 1 only, the indices of the run's chains that the segment holds."""
    samples: PyTree = None
    """In format 1 only, the values of the sites."""

    def truncate(self, length: int) -> Self:
        """Return the first `length` steps, which must include all those of the warm-up."""
        if length >= len(self.steps):
            return self
        draws, samples = jax.tree.map(lambda x: x[:, :length], (self.draws, self.samples))
        state = self.chains.state._replace(point=Point._make(x[:, -1] for x in draws.point))
        chains = self.chains._replace(state=state)
        return self._replace(steps=self.steps[:length], chains=chains, draws=draws, samples=samples)


def encode_chains(chains: Chain) -> Chain:
    """Return the chains for `archive.write`, which stores an `OrderedDict` like a named tuple."""
    fields = chains.state._asdict().items()
    return chains._replace(state=OrderedDict((_KEYS.get(name, name), x) for name, x in fields))


def decode_chains(fields: Mapping[str, Any]) -> Chain:
    state = {name: fields["state"][_KEYS.get(name, name)] for name in State._fields}
    kinds = {"point": Point, "tuning": StepSizeTuning, "metric": Metric}
    state |= {name: kind(**state[name]) for name, kind in kinds.items()}
    return Chain(fields["number"], fields["data_set"], State(**state))


def decode_draws(fields: Mapping[str, Any] | None) -> Draw | None:
    return Draw(Point(**fields["point"]), Stats(**fields["stats"])) if fields else None
