"""Computes saved items again, since no digest sees all that a result depends on."""

import contextlib
import contextvars
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._jaxpr import callbacks, reruns
from jaxrig._parallel import debugging
from jaxrig._parallel.host import buffers
from jaxrig._parallel.inputs import Array, Job
from jaxrig._parallel.traces import Trace

Row = list[np.ndarray]
"""The leaves of one item's result."""
Saved = dict[int, Row]

_are_waived = contextvars.ContextVar("spot checks are waived", default=False)

# The most items that a check takes, and the seconds after which it begins no more.
_ROUTINE, _THOROUGH = (16, 2), (1024, 30)
_LEAST_ITEMS = 2

_LOST_BITS = (2, 4, 6, 8)
_MOST_SHARE_UNEXPLAINED = 0.25  # a count of steps may differ by chance, and then not on trial
_ROUNDING_MARGIN = 10


@contextlib.contextmanager
def waived(*, if_: bool) -> Iterator[None]:
    """For the later parts of a job whose first part has been checked."""
    token = _are_waived.set(if_)
    try:
        yield
    finally:
        _are_waived.reset(token)


class SpotChecks:
    def __init__(
        self, trace: Trace, job: Job, compute: Callable[[list[int]], list[Row]], workers: int
    ) -> None:
        """`compute` runs items as the job does, with their side effects, `workers` at a time."""
        self._trace, self._job, self._source = trace, job, trace.program.source
        self._compute, self._at_once = compute, max(workers, _LEAST_ITEMS)

    @property
    def can_repeat(self) -> bool:
        """Whether an item can be computed again with no side effect."""
        return not self._source.effects or self._can_be_quiet

    def contradict(self, spread: Callable[[int], Saved], is_suspect: bool) -> bool:
        """Whether a program with the same digest gives other results, by more than its rounding.

        `spread` gives up to that many saved items.
        """
        if _are_waived.get() or not self.can_repeat:
            return False
        count, seconds = _THOROUGH if is_suspect else _ROUTINE
        checked = self._until(time.monotonic() + seconds, spread(count))
        if callbacks.of_users(self._source):  # rounding cannot be tried on them, so is no excuse
            return not all(agree(saved, fresh) for _, saved, fresh in checked)
        faults = [not self._is_rounding(*both) for both in checked]
        return sum(faults) > _MOST_SHARE_UNEXPLAINED * len(faults)

    def again(self, items: list[int]) -> list[Row]:
        """The items' results as they are now. Side effects recur only if a result needs them."""
        if self._source.effects and self._can_be_quiet:
            return [self._alone(item) for item in items]
        return self._compute(items)

    def _until(self, deadline: float, saved: Saved) -> Iterator[tuple[int, Row, Row]]:
        items = list(saved)
        at_once = _LEAST_ITEMS if self._source.effects else self._at_once  # see `again`
        for start in range(0, len(items), at_once):
            some = items[start : start + at_once]
            yield from zip(some, map(saved.__getitem__, some), self.again(some), strict=True)
            if time.monotonic() > deadline:
                return

    def _is_rounding(self, item: int, saved: Row, fresh: Row) -> bool:
        """Another machine or batch rounds otherwise, which a chaotic function makes much of."""
        if agree(saved, fresh, digits := 1 / 3):
            return True
        trials = [self._alone(item, np.uint8(bits)) for bits in _LOST_BITS]
        return all(
            _is_close(old, new, digits)
            or _distance(old, new) <= _ROUNDING_MARGIN * max(_distance(x, new) for x in coarse)
            for old, new, *coarse in zip(saved, fresh, *trials, strict=True)
        )

    def _alone(self, item: int, lost_bits: Array | None = None) -> Row:
        typed = zip(self._job.items, self._job.item_types, strict=True)
        leaves = [buffers.cut(buffers.on_host(x), t, range(item, item + 1), 1)[0] for x, t in typed]
        with debugging.without_jaxs_checks():
            results = self._quiet([*leaves, *self._trace.concrete_args(self._job)], lost_bits)
            return list(map(np.asarray, results))

    @functools.cached_property
    def _quiet(self) -> Any:
        return jax.jit(functools.partial(reruns.evaluate, self._source))

    @functools.cached_property
    def _can_be_quiet(self) -> bool:
        types = [var.aval for var in self._source.invars]
        return not jax.make_jaxpr(self._quiet)(types, None).effects


def agree(saved: Row, fresh: Row, digits: float = 1 / 2) -> bool:
    """Whether each saved leaf is the fresh one, in that share of its digits."""
    return all(_is_close(*pair, digits) for pair in zip(saved, fresh, strict=True))


def _is_close(saved: np.ndarray, fresh: np.ndarray, digits: float) -> bool:
    if not jnp.issubdtype(saved.dtype, jnp.inexact):
        return np.array_equal(saved, fresh)
    tolerance = float(jnp.finfo(saved.dtype).eps) ** digits
    scale = float(np.abs(saved[np.isfinite(saved)]).max(initial=0))
    wide = saved.astype(complex), fresh.astype(complex)
    return np.allclose(*wide, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """It is infinite where only one of them is finite."""
    a, b = a.astype(complex), b.astype(complex)
    both = np.isfinite(a) & np.isfinite(b)
    if (np.isfinite(a) != np.isfinite(b)).any():
        return np.inf
    return float(np.abs(a[both] / 2 - b[both] / 2).max(initial=0))
