"""Evaluates a flat jaxpr, and follows one element of a value back to where it was made.

In a loop, the step in which the element entered the carry is found by bisection, with each trial
running as compiled code.
"""

import bisect
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxrig._jaxpr.traversal import split_loop_operands, walk
from jaxrig._nans import dataflow, flattening
from jaxrig._nans.dataflow import Index, Test
from jaxrig._nans.flattening import Flat
from jaxrig._nans.origins import Origin
from jaxrig._support.type_aliases import Array

_UNLIMITED_STEPS = np.iinfo(np.int32).max


class LoopRun:
    """One run of a `while`. Boundary `n` is its carry after `n` steps."""

    def __init__(self, eqn: JaxprEqn, operands: Sequence[Array]) -> None:
        self.eqn = eqn
        test_consts, self.constants, start = split_loop_operands(eqn, operands)
        self._fixed = [*test_consts, *self.constants]
        self._carries = {0: start}

    @functools.cached_property
    def length(self) -> int:
        count, carry = _advance(self.eqn, self._fixed, self._carries[0], _UNLIMITED_STEPS)
        self._carries[int(count)] = carry
        return int(count)

    def carry(self, boundary: int) -> list[Array]:
        if boundary not in self._carries:
            last = max(known for known in self._carries if known < boundary)
            steps = boundary - last
            self._carries[boundary] = _advance(self.eqn, self._fixed, self._carries[last], steps)[1]
        return self._carries[boundary]

    def entry(self, end: int, leaf: int, index: Index, test: Test) -> tuple[int, int, Index]:
        """Return the earliest boundary, leaf and index from which an element at `end` descends."""

        def candidates(boundary: int) -> list[Array]:
            carry = self.carry(boundary)
            return [
                np.asarray(test(np.asarray(x))) if dataflow.is_float(x) else None for x in carry
            ]

        def arrives(boundary: int, masks: list[Array]) -> bool:
            shadows = _advance_shadows(
                self.eqn, test, self._fixed, self.carry(boundary), masks, end - boundary
            )
            return bool(dataflow.is_nan(np.asarray(shadows[leaf])[index]))

        def has_candidates(boundary: int) -> bool:
            return any(mask is not None and mask.any() for mask in candidates(boundary))

        def has_ancestor(boundary: int) -> bool:
            return arrives(boundary, candidates(boundary))

        # Most often the first bad value is the one that arrives, and it costs far less to find.
        first = 0 if has_candidates(0) else bisect.bisect_left(range(end), True, key=has_candidates)
        if first < end and not has_ancestor(first):
            first = bisect.bisect_left(range(end), True, lo=first + 1, key=has_ancestor)
        if first < end:
            masks = candidates(first)
            blank = [None if mask is None else np.zeros_like(mask) for mask in masks]
            for place, mask in enumerate(masks):

                def alone(part: np.ndarray, place: int = place) -> bool:
                    return arrives(first, [*blank[:place], part, *blank[place + 1 :]])

                if mask is not None and (found := dataflow.first_feeding(alone, mask)) is not None:
                    return first, place, found
        return end, leaf, index


@functools.partial(jax.jit, static_argnums=0)
def _advance(eqn: JaxprEqn, fixed: list[Array], carry: list[Array], steps: Array) -> Any:
    """Run at most `steps` steps of a loop, and return the count taken and the carry."""
    operands = [*fixed, *carry]
    # No shadow is returned, so the compiler drops them.
    return dataflow.run_loop(eqn, operands, [None] * len(operands), dataflow.is_nan, steps)[:2]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _advance_shadows(
    eqn: JaxprEqn, test: Test, fixed: list[Array], carry: list[Array], masks: Any, steps: Array
) -> list[Array]:
    """Run a loop with the masked elements of its carry tainted, and return the carry's shadows."""
    shadows = [
        None if m is None else dataflow.shadow_of(m, x) for m, x in zip(masks, carry, strict=True)
    ]
    return dataflow.run_loop(eqn, [*fixed, *carry], [None] * len(fixed) + shadows, test, steps)[2]


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """One evaluation of the whole program, of a branch, or of one step of a loop."""

    flat: Flat
    is_compiled: bool
    closed: Any
    inputs: Sequence[Array]
    outer: "tuple[Frame, JaxprEqn] | None" = None
    """The enclosing frame, and its `while` or `cond` that this frame is inside."""
    loop: LoopRun | None = None
    step: int = 0

    @functools.cached_property
    def values(self) -> dict[Var, Array]:
        jaxpr = self.closed.jaxpr
        evaluate = _compiled_values if self.is_compiled else _values
        known = [*self.closed.consts, *self.inputs]
        variables = [*jaxpr.constvars, *jaxpr.invars, *self.producers]
        return dict(zip(variables, [*known, *evaluate(jaxpr, known)], strict=True))

    @functools.cached_property
    def producers(self) -> dict[Var, tuple[int, JaxprEqn]]:
        """The equation that makes each variable, with its position."""
        return {v: (i, eqn) for i, eqn in enumerate(self.closed.jaxpr.eqns) for v in eqn.outvars}

    def read(self, atom: Any) -> Array:
        return self.values[atom] if isinstance(atom, Var) else atom.val

    def _enter(self, eqn: JaxprEqn, closed: Any, inputs: Sequence[Array], **loop: Any) -> "Frame":
        return Frame(self.flat, self.is_compiled, closed, inputs, (self, eqn), **loop)

    def enter_step(self, loop: LoopRun, step: int) -> "Frame":
        inputs = [*loop.constants, *loop.carry(step)]
        return self._enter(loop.eqn, loop.eqn.params["body_jaxpr"], inputs, loop=loop, step=step)

    def enter_branch(self, eqn: JaxprEqn) -> "Frame":
        index, *inputs = map(self.read, eqn.invars)
        return self._enter(eqn, eqn.params["branches"][int(index)], inputs)

    def ancestors(self, atom: Any) -> Iterator[JaxprEqn]:
        """Yield the equations of this frame that a value depends on, the latest first."""
        needed = {atom} if isinstance(atom, Var) else set()
        for eqn in reversed(self.closed.jaxpr.eqns):
            if not needed.isdisjoint(eqn.outvars):
                needed.update(x for x in eqn.invars if isinstance(x, Var))
                yield eqn

    def loops(self) -> Iterator[tuple[Origin, int]]:
        """Yield each loop around this frame, outermost first, with the number of its step."""
        if self.outer:
            yield from self.outer[0].loops()
            if self.loop:
                origin = self.flat.origin(self.outer[1])
                step = self.step if origin.last_step is None else origin.last_step - self.step
                yield origin, step


def _values(jaxpr: Any, inputs: list[Array]) -> list[Array]:
    """Return the results of every equation, in order."""
    made: list[Array] = []

    def apply(eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        made.extend(results := flattening.bind(eqn, operands))
        return results

    # The captured arrays are among the inputs, so that they are not compiled in.
    walk(jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]), inputs, apply)
    return made


_compiled_values = jax.jit(_values, static_argnums=0)


class Place(NamedTuple):
    """One element of one value, in one frame."""

    frame: Frame
    atom: Any
    element: Index

    @property
    def value(self) -> Any:
        return np.asarray(self.frame.read(self.atom))[self.element]

    @property
    def is_constant(self) -> bool:
        return not isinstance(self.atom, Var)

    @property
    def eqn(self) -> JaxprEqn | None:
        """The equation that makes the value, or `None` for an input or a literal."""
        made = self.frame.producers.get(self.atom) if isinstance(self.atom, Var) else None
        return made and made[1]


@dataclasses.dataclass(frozen=True)
class Step:
    """An element, with the equation that made it."""

    place: Place
    eqn: JaxprEqn

    @property
    def primitive(self) -> str:
        return self.eqn.primitive.name

    @property
    def origin(self) -> Origin:
        return self.place.frame.flat.origin(self.eqn)

    @property
    def operands(self) -> list[Array]:
        return list(map(self.place.frame.read, self.eqn.invars))

    def source(self, test: Test, *, latest: bool = False) -> Place | None:
        """Return an element of an operand that feeds this one and passes the test, if any.

        Of several, it is the one made first, or with `latest` the one made last.
        """
        frame, atoms, operands = self.place.frame, self.eqn.invars, self.operands
        output = self.eqn.outvars.index(self.place.atom)

        def creation_order(position: int) -> float:
            atom = atoms[position]
            made = frame.producers.get(atom, (-1,))[0] if isinstance(atom, Var) else np.inf
            return -made if latest and made != np.inf else made

        for position in sorted(range(len(atoms)), key=creation_order):
            found = dataflow.feeding_element(
                self.eqn, operands, position, output, self.place.element, test
            )
            if found is not None:
                return Place(frame, atoms[position], found)
        return None


class Lineage(NamedTuple):
    """The chain of operations through which a bad element descends."""

    steps: list[Step]
    """The steps, from the starting point backwards."""
    end: Place
    """The last step's result if the bad value was made there, or else an input or a constant."""


def follow(place: Place, test: Test, *, latest: bool = False) -> Lineage | None:
    """Follow an element back for as long as its sources pass the test.

    Returns `None` if the lineage is lost, because a step that is run again gives another value.
    """
    steps = []
    while test(place.value):
        eqn = place.eqn
        if eqn is None:
            earlier = _leave(place, test)
        else:
            steps.append(step := Step(place, eqn))
            is_control_flow = step.primitive in ("while", "cond")
            earlier = (
                _enter(place, eqn, test) if is_control_flow else step.source(test, latest=latest)
            )
        if earlier is None:
            return Lineage(steps, place)
        place = earlier
    return None


def _enter(place: Place, eqn: JaxprEqn, test: Test) -> Place:
    """Move from the result of a `while` or `cond` to the element inside it that gave it."""
    frame, output = place.frame, eqn.outvars.index(place.atom)
    if eqn.primitive.name == "while":
        loop = LoopRun(eqn, list(map(frame.read, eqn.invars)))
        return _into_carry(frame, loop, *loop.entry(loop.length, output, place.element, test))
    branch = frame.enter_branch(eqn)
    return Place(branch, branch.closed.jaxpr.outvars[output], place.element)


def _leave(place: Place, test: Test) -> Place | None:
    """Move from an input of an inner frame to the element that gave it, if there is one."""
    frame, invars = place.frame, place.frame.closed.jaxpr.invars
    if frame.outer is None or not isinstance(place.atom, Var) or place.atom not in invars:
        return None
    (outer, eqn), position = frame.outer, invars.index(place.atom)
    if frame.loop and (leaf := position - len(frame.loop.constants)) >= 0:
        entry = frame.loop.entry(frame.step, leaf, place.element, test)
        return _into_carry(outer, frame.loop, *entry)
    return Place(outer, eqn.invars[position - len(invars)], place.element)


def _into_carry(outer: Frame, loop: LoopRun, boundary: int, leaf: int, element: Index) -> Place:
    """Return the place of a carry's element: the loop's operand, or the previous step's result."""
    eqn, body = loop.eqn, loop.eqn.params["body_jaxpr"]
    if boundary == 0:
        return Place(outer, eqn.invars[leaf - len(eqn.outvars)], element)
    return Place(outer.enter_step(loop, boundary - 1), body.jaxpr.outvars[leaf], element)
