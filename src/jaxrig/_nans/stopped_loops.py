"""Finds the NaN that stopped a loop, although it never reached the result.

An adaptive solver rejects each step that meets a NaN, until it runs out of steps. What it returns
is the placeholder that its output began with, so the trail of that value ends at a constant.
"""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._jaxpr.source import Line
from jaxrig._nans import reach, replay
from jaxrig._nans.replay import Frame, Loop, Place, Trail

# A solver recovers from many NaNs, so only one that it met in its last steps is blamed.
_LAST_STEPS = 16
_MOST_FRAMES = 512
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "is_finite")


def nan_behind(trail: Trail) -> Trail | None:
    """For a trail that ends at a constant: that of a NaN which a loop behind it last tested."""
    for outer, loop in _loops_behind(trail):
        for frame in itertools.islice(_last_steps(outer, loop), _MOST_FRAMES):
            for nan in _tested_nans(frame, outer.flat.origin(loop).line):
                if (found := replay.follow(nan, reach.is_nan)) and not found.end.is_constant:
                    return found
    return None


def _loops_behind(trail: Trail) -> Iterator[tuple[Frame, JaxprEqn]]:
    """Those that passed the constant on, or that decided a choice of it; the innermost first."""
    met: set[int] = set()
    for step in reversed(trail.steps):
        frame, is_choice = step.place.frame, step.primitive in ("select_n", "cond")
        for eqn in frame.ancestors(step.eqn.invars[0]) if is_choice else [step.eqn]:
            is_loop = eqn.primitive.name == "while" and not frame.flat.origin(eqn).is_over_items
            if is_loop and id(eqn) not in met:
                met.add(id(eqn))
                yield frame, eqn


def _last_steps(outer: Frame, eqn: JaxprEqn) -> Iterator[Frame]:
    """The frames in which a `while` or a `cond` ended, with those inside them; the latest first."""
    operands = list(map(outer.read, eqn.invars))
    if eqn.primitive.name == "cond":
        frames = [outer.enter(eqn, eqn.params["branches"][int(operands[0])], operands[1:])]
    else:
        loop = Loop(eqn, operands)
        frames = [outer.enter_step(loop, step) for step in range(_stall(loop))[-_LAST_STEPS:]]
    for frame in reversed(frames):
        yield frame
        for inner in frame.closed.jaxpr.eqns:
            if inner.primitive.name in ("while", "cond"):
                yield from _last_steps(frame, inner)


def _stall(loop: Loop) -> int:
    """The boundary after which only counters change. Rejections can shrink a step size to zero."""
    final = loop.carry(loop.length)

    def is_final(boundary: int) -> bool:
        pairs = zip(loop.carry(boundary), final, strict=True)
        return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs if reach.is_float(a))

    # Step 0 is kept even if it changes nothing.
    return bisect.bisect_left(range(loop.length), True, lo=min(1, loop.length), key=is_final)


def _tested_nans(frame: Frame, solver: Line | None) -> Iterator[Place]:
    """A library's tests have the line that called it. One on any other line is the user's guard."""
    for eqn in frame.closed.jaxpr.eqns:
        if eqn.primitive.name in _COMPARISONS and frame.flat.origin(eqn).line == solver:
            for atom in eqn.invars:
                if reach.is_float(value := frame.read(atom)):
                    places = np.argwhere(reach.is_nan(np.asarray(value)))[:1]
                    yield from (Place(frame, atom, tuple(map(int, place))) for place in places)
