"""What a run asks of a sampler, be that jaxrig's NUTS or one of NumPyro's kernels."""

import abc
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxrig._parallel.inputs import Array, PyTree

LEAST_STRIDE = 32
_SEGMENT_SECONDS = 0.5
_CHAINS_TIMED = 16  # the seconds are for this many, as `map` can be interrupted between chains
_MOST_GROWTH = 4
_PARTS_AT_RISK = (
    8  # a fixed segment is this part of the steps so far. Stored checkpoints rely on it
)


class Chain(NamedTuple):
    """One item of a map. An ensemble is one item too, with a number for each walker."""

    number: Array
    data_set: Array | None = None
    state: PyTree = None

    @property
    def place(self) -> tuple[Array, ...]:
        """The numbers that are folded into its key."""
        return (self.number,) if self.data_set is None else (self.data_set, self.number)


class Segment(NamedTuple):
    """Some steps of all chains. Its arrays are shaped (items, steps, ...)."""

    steps: range
    chains: Chain
    """After those steps."""
    stats: dict[str, np.ndarray]
    samples: Callable[[slice, tuple[str, ...]], dict[str, Any]]
    """The values of some sites at some of the steps, which may be computed only now."""


class Stepper(abc.ABC):
    """Starts chains and takes their steps."""

    is_ensemble = False

    def close(self) -> None:  # noqa: B027
        """Let go of any checkpoint and threads."""

    @abc.abstractmethod
    def start(self, chains: Chain) -> Chain:
        """The same items, with their first states."""

    @abc.abstractmethod
    def is_finite(self, chains: Chain) -> np.ndarray:
        """Whether each item has a finite log density and gradient."""

    @abc.abstractmethod
    def positions(self, chains: Chain) -> dict[str, Array]:
        """Each item's unconstrained values of the sampled sites."""

    @abc.abstractmethod
    def draw_types(self, chains: Chain) -> tuple[PyTree, PyTree]:
        """The shapes and types of one item's samples and stats, for one step."""

    @abc.abstractmethod
    def segments(self, chains: Chain, steps: range) -> Iterator[Segment]:
        """Take these steps, which are counted from the start of the warm-up."""


class Pace:
    """How many steps a segment may take. Ctrl-C waits for one, and no draw depends on their ends.

    It does not follow the clock if a rerun, or another process, must cut at the same steps.
    """

    def __init__(self, items: int, *, follows_clock: bool) -> None:
        self._rounds, self._follows_clock = math.ceil(items / _CHAINS_TIMED), follows_clock
        self.stride = 1 if follows_clock else LEAST_STRIDE

    @contextlib.contextmanager
    def timing(self, steps: range) -> Iterator[None]:
        started = time.monotonic()
        yield
        if self._follows_clock:
            seconds = (time.monotonic() - started) / self._rounds
            growth = _SEGMENT_SECONDS / max(seconds, _SEGMENT_SECONDS / _MOST_GROWTH)
            self.stride = max(1, round(len(steps) * growth))
        else:
            self.stride = max(LEAST_STRIDE, steps.stop // _PARTS_AT_RISK)
