"""`Stepper`, the interface that jaxrig's NUTS and NumPyro's kernels present to a `Run`."""

import abc
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxrig._support import peers
from jaxrig._support.type_aliases import Array, PyTree

MIN_SEGMENT_STEPS = 32
_SEGMENT_SECONDS = 0.5
_CHAINS_TIMED = 16  # the seconds are for this many, as `map` can be interrupted between chains
_MAX_GROWTH = 4
# An untimed segment is this fraction of the steps so far. Stored checkpoints rely on the number.
_SEGMENT_DIVISOR = 8


class Chain(NamedTuple):
    """One chain as an item of `map`, or all chains with a leading axis on every array.

    An ensemble is a single item, with a `number` for each walker.
    """

    number: Array
    """The chain's index within its data set."""
    data_set: Array | None = None
    """The index of its data set, in `sample_many`."""
    state: PyTree = None

    @property
    def indices(self) -> tuple[Array, ...]:
        """The indices that are folded into the chain's key, and that choose its row of `init`."""
        return (self.number,) if self.data_set is None else (self.data_set, self.number)


class Segment(NamedTuple):
    """Some consecutive steps of all chains. Its arrays are shaped (items, steps, ...)."""

    steps: range
    chains: Chain
    """The chains after the steps."""
    stats: dict[str, np.ndarray]
    samples: Callable[[slice, tuple[str, ...]], dict[str, Any]]
    """A function that returns the values of some sites at some steps, computing them if needed."""


class Stepper(abc.ABC):
    """An MCMC algorithm, which starts the chains and takes their steps."""

    is_ensemble = False

    def close(self) -> None:  # noqa: B027
        """Release any checkpoint and threads."""

    @abc.abstractmethod
    def start(self, chains: Chain) -> Chain:
        """Return the chains with their initial states."""

    @abc.abstractmethod
    def is_finite(self, chains: Chain) -> np.ndarray:
        """Return whether each item has a finite log density and gradient."""

    @abc.abstractmethod
    def positions(self, chains: Chain) -> dict[str, Array]:
        """Return each item's unconstrained values of the sampled sites."""

    @abc.abstractmethod
    def draw_types(self, chains: Chain) -> tuple[PyTree, PyTree]:
        """Return the shapes and types of one item's samples and stats, for one step."""

    @abc.abstractmethod
    def segments(self, chains: Chain, steps: range) -> Iterator[Segment]:
        """Take these steps, which are counted from the start of the warm-up."""


class SegmentSizer:
    """The `length` of the next segment. Ctrl-C waits for a segment, but no draw depends on its end.

    The length is timed to take about half a second. With a checkpoint or in a cluster it follows a
    fixed schedule instead, since a rerun or another process must cut at the same steps.
    """

    def __init__(self, items: int, *, has_checkpoint: bool) -> None:
        self._rounds = math.ceil(items / _CHAINS_TIMED)
        self._is_timed = not has_checkpoint and peers.count == 1
        self.length = 1 if self._is_timed else MIN_SEGMENT_STEPS

    @contextlib.contextmanager
    def timing(self, steps: range) -> Iterator[None]:
        """Time the block, which takes these steps, and then update `length`."""
        started = time.monotonic()
        yield
        if self._is_timed:
            seconds = (time.monotonic() - started) / self._rounds
            growth = _SEGMENT_SECONDS / max(seconds, _SEGMENT_SECONDS / _MAX_GROWTH)
            self.length = max(1, round(len(steps) * growth))
        else:
            self.length = max(MIN_SEGMENT_STEPS, steps.stop // _SEGMENT_DIVISOR)
