"""Evaluates a flat jaxpr, and follows one element of a value back to where it began."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxrig._jaxpr.traversal import Array, walk
from jaxrig._nans import reach, unsharding
from jaxrig._nans.flattening import Flat
from jaxrig._nans.loops import Loop
from jaxrig._nans.origins import Origin
from jaxrig._nans.reach import Index, Test


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """One evaluation of the whole program, of a branch, or of one step of a loop."""

    flat: Flat
    is_compiled: bool
    closed: Any
    inputs: Sequence[Array]
    outer: "tuple[Frame, JaxprEqn] | None" = None
    loop: Loop | None = None
    step: int = 0

    @functools.cached_property
    def values(self) -> dict[Var, Array]:
        jaxpr = self.closed.jaxpr
        evaluate = _compiled_values if self.is_compiled else _values
        known = [*self.closed.consts, *self.inputs]
        variables = [*jaxpr.constvars, *jaxpr.invars, *self.makers]
        return dict(zip(variables, [*known, *evaluate(jaxpr, known)], strict=True))

    @functools.cached_property
    def makers(self) -> dict[Var, tuple[int, JaxprEqn]]:
        return {v: (i, eqn) for i, eqn in enumerate(self.closed.jaxpr.eqns) for v in eqn.outvars}

    def read(self, atom: Any) -> Array:
        return self.values[atom] if isinstance(atom, Var) else atom.val

    def enter(self, eqn: JaxprEqn, closed: Any, inputs: Sequence[Array], **loop: Any) -> "Frame":
        return Frame(self.flat, self.is_compiled, closed, inputs, (self, eqn), **loop)

    def loops(self) -> Iterator[tuple[Origin, int]]:
        """Each loop around this frame, outermost first, with the number of its step."""
        if self.outer:
            yield from self.outer[0].loops()
            if self.loop:
                origin = self.flat.origin(self.outer[1])
                yield (
                    origin,
                    self.step if origin.last_step is None else origin.last_step - self.step,
                )


def _values(jaxpr: Any, inputs: list[Array]) -> list[Array]:
    """The results of every equation, in order."""
    made: list[Array] = []

    def apply(eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        made.extend(results := unsharding.bind(eqn, operands))
        return results

    # The captured arrays are among the inputs, so that they are not compiled in.
    walk(jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]), inputs, apply)
    return made


_compiled_values = jax.jit(_values, static_argnums=0)


class Place(NamedTuple):
    """One element of one value."""

    frame: Frame
    atom: Any
    element: Index

    @property
    def value(self) -> Any:
        return np.asarray(self.frame.read(self.atom))[self.element]

    @property
    def eqn(self) -> JaxprEqn | None:
        """The equation that makes it, unless it is an input or a literal."""
        made = self.frame.makers.get(self.atom) if isinstance(self.atom, Var) else None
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
        """An element that feeds this one and passes the test; of several, the first to be made."""
        frame, atoms, operands = self.place.frame, self.eqn.invars, self.operands
        output = self.eqn.outvars.index(self.place.atom)

        def age(position: int) -> float:
            atom = atoms[position]
            made = frame.makers.get(atom, (-1,))[0] if isinstance(atom, Var) else np.inf
            return -made if latest and made != np.inf else made

        for position in sorted(range(len(atoms)), key=age):
            found = reach.feeding(self.eqn, operands, position, output, self.place.element, test)
            if found is not None:
                return Place(frame, atoms[position], found)
        return None


class Trail(NamedTuple):
    steps: list[Step]
    """From the starting point backwards."""
    end: Place
    """The last step's result if it was born there; otherwise an input or a constant."""


def follow(place: Place, test: Test, *, latest: bool = False) -> Trail | None:
    """`None` if the trail is lost: a step, done again on its own, gives another value."""
    steps = []
    while test(place.value):
        eqn = place.eqn
        if eqn is None:
            earlier = _leave(place, test)
        else:
            steps.append(step := Step(place, eqn))
            holds_steps = step.primitive in ("while", "cond")
            earlier = _enter(place, eqn, test) if holds_steps else step.source(test, latest=latest)
        if earlier is None:
            return Trail(steps, place)
        place = earlier
    return None


def _enter(place: Place, eqn: JaxprEqn, test: Test) -> Place:
    frame, output = place.frame, eqn.outvars.index(place.atom)
    operands = list(map(frame.read, eqn.invars))
    if eqn.primitive.name == "while":
        loop = Loop(eqn, operands)
        return _into_carry(frame, loop, *loop.entry(loop.length, output, place.element, test))
    branch = eqn.params["branches"][int(operands[0])]
    return Place(
        frame.enter(eqn, branch, operands[1:]), branch.jaxpr.outvars[output], place.element
    )


def _leave(place: Place, test: Test) -> Place | None:
    frame, invars = place.frame, place.frame.closed.jaxpr.invars
    if frame.outer is None or not isinstance(place.atom, Var) or place.atom not in invars:
        return None
    (outer, eqn), position = frame.outer, invars.index(place.atom)
    if frame.loop and (leaf := position - len(frame.loop.constants)) >= 0:
        entry = frame.loop.entry(frame.step, leaf, place.element, test)
        return _into_carry(outer, frame.loop, *entry)
    return Place(outer, eqn.invars[position - len(invars)], place.element)


def _into_carry(outer: Frame, loop: Loop, boundary: int, leaf: int, element: Index) -> Place:
    """A loop's first carry is its operand; any other is the result of the step before."""
    eqn, body = loop.eqn, loop.eqn.params["body_jaxpr"]
    if boundary == 0:
        return Place(outer, eqn.invars[leaf - len(eqn.outvars)], element)
    inputs = [*loop.constants, *loop.carry(boundary - 1)]
    frame = outer.enter(eqn, body, inputs, loop=loop, step=boundary - 1)
    return Place(frame, body.jaxpr.outvars[leaf], element)
