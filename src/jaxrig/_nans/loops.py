"""Finds the step of a loop in which a value entered its carry, at compiled speed."""

import bisect
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._jaxpr.traversal import Array, split_loop_operands
from jaxrig._nans import reach
from jaxrig._nans.reach import Index, Test

_ENDLESS = np.iinfo(np.int32).max


class Loop:
    """One run of a `while`. Boundary `n` is its carry after `n` steps."""

    def __init__(self, eqn: JaxprEqn, operands: Sequence[Array]) -> None:
        self.eqn = eqn
        for_test, self.constants, start = split_loop_operands(eqn, operands)
        self._fixed = [*for_test, *self.constants]
        self._carries = {0: start}

    @functools.cached_property
    def length(self) -> int:
        count, carry = _advance(self.eqn, self._fixed, self._carries[0], _ENDLESS)
        self._carries[int(count)] = carry
        return int(count)

    def carry(self, boundary: int) -> list[Array]:
        if boundary not in self._carries:
            last = max(known for known in self._carries if known < boundary)
            steps = boundary - last
            self._carries[boundary] = _advance(self.eqn, self._fixed, self._carries[last], steps)[1]
        return self._carries[boundary]

    def entry(self, end: int, leaf: int, index: Index, test: Test) -> tuple[int, int, Index]:
        """The earliest boundary, leaf and element from which this element descends."""

        def suspects(boundary: int) -> list[Array]:
            carry = self.carry(boundary)
            return [np.asarray(test(np.asarray(x))) if reach.is_float(x) else None for x in carry]

        def arrives(boundary: int, masks: list[Array]) -> bool:
            cast = _shadows(
                self.eqn, test, self._fixed, self.carry(boundary), masks, end - boundary
            )
            return bool(reach.is_nan(np.asarray(cast[leaf])[index]))

        def has_suspects(boundary: int) -> bool:
            return any(mask is not None and mask.any() for mask in suspects(boundary))

        def has_ancestor(boundary: int) -> bool:
            return arrives(boundary, suspects(boundary))

        # Most often the first bad value is the one that arrives, and it costs far less to find.
        first = 0 if has_suspects(0) else bisect.bisect_left(range(end), True, key=has_suspects)
        if first < end and not has_ancestor(first):
            first = bisect.bisect_left(range(end), True, lo=first + 1, key=has_ancestor)
        if first < end:
            masks = suspects(first)
            blank = [None if mask is None else np.zeros_like(mask) for mask in masks]
            for place, mask in enumerate(masks):

                def alone(part: np.ndarray, place: int = place) -> bool:
                    return arrives(first, [*blank[:place], part, *blank[place + 1 :]])

                if mask is not None and (found := reach.first_that(alone, mask)) is not None:
                    return first, place, found
        return end, leaf, index


@functools.partial(jax.jit, static_argnums=0)
def _advance(eqn: JaxprEqn, fixed: list[Array], carry: list[Array], steps: Array) -> Any:
    operands = [*fixed, *carry]
    # No shadow is returned, so the compiler drops them.
    return reach.run_loop(eqn, operands, [None] * len(operands), reach.is_nan, steps)[:2]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _shadows(
    eqn: JaxprEqn, test: Test, fixed: list[Array], carry: list[Array], masks: Any, steps: Array
) -> list[Array]:
    cast = [None if m is None else reach.shadow_of(m, x) for m, x in zip(masks, carry, strict=True)]
    return reach.run_loop(eqn, [*fixed, *carry], [None] * len(fixed) + cast, test, steps)[2]
