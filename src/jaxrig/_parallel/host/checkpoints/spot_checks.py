"""Recomputes a few saved items, since no digest covers everything that a result depends on.

Another machine or batch size rounds differently, and a chaotic function amplifies that. So an item
that disagrees is computed again with the last bits of every float cut off. If that moves the result
about as far, the disagreement is put down to rounding.
"""

import contextlib
import contextvars
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._jaxpr import callbacks, reevaluation
from jaxrig._parallel import debugging
from jaxrig._parallel.host import buffers
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.traces import Trace
from jaxrig._support.type_aliases import Array

Row = list[np.ndarray]
"""The leaves of one item's result."""
Saved = dict[int, Row]

_are_skipped = contextvars.ContextVar("spot checks are waived", default=False)

# The most items that a check recomputes, and the seconds after which it starts no more.
_ROUTINE, _THOROUGH = (16, 2), (1024, 30)
_MIN_ITEMS = 2

_LOST_BITS = (2, 4, 6, 8)
_MAX_SHARE_UNEXPLAINED = 0.25  # a count of steps may differ by chance, yet not in the trials
_ROUNDING_MARGIN = 10


@contextlib.contextmanager
def waived(*, if_: bool) -> Iterator[None]:
    """Skip the spot checks, as for the later parts of a job whose first part has been checked."""
    token = _are_skipped.set(if_)
    try:
        yield
    finally:
        _are_skipped.reset(token)


class SpotChecks:
    """The spot checks of one job.

    `compute` runs items as the job does, with their side effects, `workers` at a time.
    """

    def __init__(
        self, trace: Trace, job: Job, compute: Callable[[list[int]], list[Row]], workers: int
    ) -> None:
        self._trace, self._job, self._source = trace, job, trace.program.source
        self._compute, self._at_once = compute, max(workers, _MIN_ITEMS)

    @property
    def can_recompute(self) -> bool:
        """Whether an item can be recomputed with no side effect."""
        return not self._source.effects or self._has_only_prints

    def find_mismatch(self, sample: Callable[[int], Saved], thorough: bool) -> bool:
        """Return whether saved results differ from fresh ones by more than rounding explains.

        `sample(count)` gives up to `count` saved items.
        """
        if _are_skipped.get() or not self.can_recompute:
            return False
        count, seconds = _THOROUGH if thorough else _ROUTINE
        checked = self._recompute_until(time.monotonic() + seconds, sample(count))
        if callbacks.of_users(self._source):  # their sensitivity to rounding cannot be measured
            return not all(agree(saved, fresh) for _, saved, fresh in checked)
        mismatches = [not self._is_rounding(*both) for both in checked]
        return sum(mismatches) > _MAX_SHARE_UNEXPLAINED * len(mismatches)

    def recompute(self, items: list[int]) -> list[Row]:
        """Return the items' current results. Side effects recur only if a result needs them."""
        if self._source.effects and self._has_only_prints:
            return [self._compute_one(item) for item in items]
        return self._compute(items)

    def _recompute_until(self, deadline: float, saved: Saved) -> Iterator[tuple[int, Row, Row]]:
        """Yield each item with its saved and its fresh result, until the deadline passes."""
        items = list(saved)
        # With effects, `recompute` takes the items one by one, so the workers do not help.
        at_once = _MIN_ITEMS if self._source.effects else self._at_once
        for start in range(0, len(items), at_once):
            some = items[start : start + at_once]
            yield from zip(some, map(saved.__getitem__, some), self.recompute(some), strict=True)
            if time.monotonic() > deadline:
                return

    def _is_rounding(self, item: int, saved: Row, fresh: Row) -> bool:
        """Return whether the item's sensitivity to rounding explains the difference, if any."""
        digits = 1 / 3
        if agree(saved, fresh, digits):
            return True
        trials = [self._compute_one(item, np.uint8(bits)) for bits in _LOST_BITS]
        return all(
            _is_close(old, new, digits)
            or _distance(old, new) <= _ROUNDING_MARGIN * max(_distance(x, new) for x in coarse)
            for old, new, *coarse in zip(saved, fresh, *trials, strict=True)
        )

    def _compute_one(self, item: int, lost_bits: Array | None = None) -> Row:
        """Compute one item without its prints, and with `lost_bits` cut from every float."""
        inputs = [x[0] for x in buffers.cut_on_host(self._job, range(item, item + 1), 1)]
        inputs += self._trace.concrete_args(self._job)
        with debugging.without_jaxs_checks():
            return list(map(np.asarray, self._without_prints(inputs, lost_bits)))

    @functools.cached_property
    def _without_prints(self) -> Any:
        return jax.jit(functools.partial(reevaluation.evaluate, self._source))

    @functools.cached_property
    def _has_only_prints(self) -> bool:
        types = [var.aval for var in self._source.invars]
        return not jax.make_jaxpr(self._without_prints)(types, None).effects


def agree(saved: Row, fresh: Row, digits: float = 1 / 2) -> bool:
    """Return whether two results agree, to the given share of their floats' digits."""
    return all(_is_close(*pair, digits) for pair in zip(saved, fresh, strict=True))


def _is_close(saved: np.ndarray, fresh: np.ndarray, digits: float) -> bool:
    if not jnp.issubdtype(saved.dtype, jnp.inexact):
        return np.array_equal(saved, fresh)
    tolerance = float(jnp.finfo(saved.dtype).eps) ** digits
    scale = float(np.abs(saved[np.isfinite(saved)]).max(initial=0))
    wide = saved.astype(complex), fresh.astype(complex)
    return np.allclose(*wide, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """Return half the largest difference, or infinity if an element is finite in only one array."""
    a, b = a.astype(complex), b.astype(complex)
    both = np.isfinite(a) & np.isfinite(b)
    if (np.isfinite(a) != np.isfinite(b)).any():
        return np.inf
    return float(np.abs(a[both] / 2 - b[both] / 2).max(initial=0))
