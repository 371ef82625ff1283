"""Finds the NaN that stopped a loop, although it never reached the result.

An adaptive solver rejects each step that meets a NaN, until it runs out of steps. It then returns
the placeholder that its output began with, so the lineage of that value ends at a constant.
"""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._jaxpr.source import Line
from jaxrig._nans import dataflow, replay
from jaxrig._nans.replay import Frame, Lineage, LoopRun, Place

# A solver recovers from many NaNs, so only one that it met in its last steps is blamed.
_LAST_STEPS = 16
_MAX_FRAMES = 512
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "is_finite")


def nan_that_stopped(lineage: Lineage) -> Lineage | None:
    """Given a lineage that ends at a constant, return that of a NaN which a loop last tested."""
    for outer, loop in _loops_behind(lineage):
        for frame in itertools.islice(_last_steps(outer, loop), _MAX_FRAMES):
            for nan in _tested_nans(frame, outer.flat.origin(loop).line):
                if (found := replay.follow(nan, dataflow.is_nan)) and not found.end.is_constant:
                    return found
    return None


def _loops_behind(lineage: Lineage) -> Iterator[tuple[Frame, JaxprEqn]]:
    """Yield the loops that passed the constant on or decided to choose it, the innermost first."""
    seen: set[int] = set()
    for step in reversed(lineage.steps):
        frame, is_choice = step.place.frame, step.primitive in ("select_n", "cond")
        for eqn in frame.ancestors(step.eqn.invars[0]) if is_choice else [step.eqn]:
            is_loop = eqn.primitive.name == "while" and not frame.flat.origin(eqn).is_over_items
            if is_loop and id(eqn) not in seen:
                seen.add(id(eqn))
                yield frame, eqn


def _last_steps(outer: Frame, eqn: JaxprEqn) -> Iterator[Frame]:
    """Yield the last frames of a `while` or `cond`, with those inside them, the latest first."""
    if eqn.primitive.name == "cond":
        frames = [outer.enter_branch(eqn)]
    else:
        loop = LoopRun(eqn, list(map(outer.read, eqn.invars)))
        steps = range(_stall_boundary(loop))[-_LAST_STEPS:]
        frames = [outer.enter_step(loop, step) for step in steps]
    for frame in reversed(frames):
        yield frame
        for inner in frame.closed.jaxpr.eqns:
            if inner.primitive.name in ("while", "cond"):
                yield from _last_steps(frame, inner)


def _stall_boundary(loop: LoopRun) -> int:
    """Return the boundary after which only counters change, as when a step size shrinks to 0."""
    final = loop.carry(loop.length)

    def is_final(boundary: int) -> bool:
        pairs = zip(loop.carry(boundary), final, strict=True)
        return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs if dataflow.is_float(a))

    # Step 0 is kept even if it changes nothing.
    return bisect.bisect_left(range(loop.length), True, lo=min(1, loop.length), key=is_final)


def _tested_nans(frame: Frame, solver: Line | None) -> Iterator[Place]:
    """Yield the NaNs that a solver compared in a frame.

    A library's comparisons have the line that called it. One on any other line is the user's guard.
    """
    for eqn in frame.closed.jaxpr.eqns:
        if eqn.primitive.name in _COMPARISONS and frame.flat.origin(eqn).line == solver:
            for atom in eqn.invars:
                if dataflow.is_float(value := frame.read(atom)):
                    places = np.argwhere(dataflow.is_nan(np.asarray(value)))[:1]
                    yield from (Place(frame, atom, tuple(map(int, place))) for place in places)
