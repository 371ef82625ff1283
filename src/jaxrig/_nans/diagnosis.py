"""Reads a trail: what to blame, and in which pass."""

import dataclasses
import itertools
import linecache
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Var

from jaxrig._jaxpr.key_arrays import is_key_array
from jaxrig._jaxpr.source import Line
from jaxrig._nans import hints, reach, replay, sites, stopped_loops
from jaxrig._nans.reach import Index, Test
from jaxrig._nans.replay import Frame, Place, Step, Trail
from jaxrig._nans.report import NanReport
from jaxrig._nans.sites import Site

CAPTURED = "<a captured array>"

# In a loop, each could lead back by just one step.
_MOST_DETOURS = 8
# In their own derivative. So if one of them comes last, no value is set aside.
_REUSE_THEIR_RESULT = (
    *("exp", "exp2", "expm1", "logistic", "tan", "tanh", "sqrt", "rsqrt", "cbrt"),
    *("max", "min", "reduce_max", "reduce_min"),
)
_CONDITIONS = (
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "not", "and", "or"),
    *("reduce_and", "reduce_or", "broadcast_in_dim", "reshape", "convert_element_type", "clamp"),
)


def diagnose(
    start: Place, test: Test, arguments: Sequence[str], known_sites: Sequence[Site]
) -> NanReport | None:
    """`None` if the trail is lost. `arguments` names the program's inputs."""
    if (trail := _follow(start, test)) is None:
        return None
    report, blamed = _read(trail, arguments), trail
    is_untaken = hints.is_from_untaken_branch(trail)
    is_backward = is_untaken or _spoils_only_gradient(trail)
    if (earlier := _earlier_infinity(trail)) is not None:
        cause = _read(earlier, arguments)
        if is_backward and _is_singular_derivative(earlier):
            report, blamed = cause, earlier
        else:
            report = dataclasses.replace(report, cause=cause, hint=cause.hint)
    if is_backward:
        report = _as_backward(report, blamed, is_untaken)
    about = sites.about_site(trail, known_sites, report)
    if earlier and "site" not in about:  # the sum of the sites' log densities met two infinities
        about = sites.about_site(earlier, known_sites, report)
    return dataclasses.replace(report, **about)


def _follow(start: Place, test: Test) -> Trail | None:
    """A value that came of comparing a NaN, as `median`'s does, is no cause: that NaN is."""
    trail = replay.follow(start, test)
    for _ in range(_MOST_DETOURS):
        if trail is None or (choice := _choice_behind(trail)) is None:
            break
        frame, _, element = choice.place
        nan = next(_nans_behind(frame, choice.eqn.invars[0], element), None)
        if not (nan and (detour := replay.follow(nan, reach.is_nan))):
            break
        kept = itertools.takewhile(lambda step: step is not choice, trail.steps)
        trail = Trail([*kept, choice, *detour.steps], detour.end)
    return trail


def _choice_behind(trail: Trail) -> Step | None:
    """The step at which a condition gave the trail's constant, or a zero that it was born of."""
    if trail.end.eqn and trail.steps[-1].primitive in ("mul", "div"):
        zero = trail.steps[-1].source(reach.is_zero, latest=True)
        zeros = zero and replay.follow(zero, reach.is_zero)
        last = zeros.steps[-1] if zeros and zeros.steps else None
        return last if last and last.operands and not reach.is_float(last.operands[0]) else None
    choices = (step for step in reversed(trail.steps) if step.primitive in ("select_n", "cond"))
    return next(choices, None) if trail.end.is_constant else None


def _nans_behind(frame: Frame, atom: Any, element: Index | None) -> Iterator[Place]:
    """The NaNs that were compared to give one element of a condition, or any of them."""
    if not isinstance(atom, Var):
        return
    value = frame.read(atom)
    element = element and reach.aligned(element, np.shape(value))
    if reach.is_float(value):
        nans = reach.is_nan(np.asarray(value))
        found = np.argwhere(nans)[:1] if element is None else [element] * bool(nans[element])
        yield from (Place(frame, atom, tuple(map(int, place))) for place in found)
    elif atom in frame.makers and (eqn := frame.makers[atom][1]).primitive.name in _CONDITIONS:
        is_in_line = all(np.shape(frame.read(x)) in ((), np.shape(value)) for x in eqn.invars)
        for operand in eqn.invars:
            yield from _nans_behind(frame, operand, element if is_in_line else None)


def _read(trail: Trail, arguments: Sequence[str]) -> NanReport:
    end = trail.end
    report = NanReport("nan" if reach.is_nan(end.value) else "inf", index=end.element)
    if end.eqn is not None:
        step = trail.steps[-1]
        operands = _operands(step)
        made: dict[str, Any] = {"primitive": step.primitive, "operands": operands}
        return dataclasses.replace(
            report, **made, **_where(step), hint=hints.for_birth(step, operands)
        )
    # A slice or a broadcast may belong to a loop or a call, rather than to the line of use.
    movers = reach.MOVES - {"select_n"} | {"convert_element_type", "name", "while", "cond"}
    located = [step for step in trail.steps if step.origin.line] or trail.steps
    users = [step for step in located if step.primitive not in movers] or located
    invars = end.frame.closed.jaxpr.invars
    if end.is_constant and (nan := stopped_loops.nan_behind(trail)):
        return dataclasses.replace(_read(nan, arguments), stopped_loop=True)
    if end.is_constant:
        return dataclasses.replace(
            report, hint=hints.CONSTANT, **(_where(located[-1]) if users else {})
        )
    name = arguments[invars.index(end.atom)] if end.atom in invars else CAPTURED
    used = _where(users[-1]) if users else {}
    return dataclasses.replace(report, argument=name, hint=hints.INPUT, **used)


def _operands(step: Step) -> tuple[Any, ...]:
    arrays = [np.asarray(x) for x in step.operands if not is_key_array(x)]
    if step.primitive in reach.ELEMENTWISE:
        return tuple(x[reach.aligned(step.place.element, x.shape)] for x in arrays)
    return tuple(arrays)


def _where(step: Step) -> dict[str, Any]:
    loops = list(step.place.frame.loops())
    over_items = next((i for i, (origin, _) in enumerate(loops) if origin.is_over_items), None)
    item = None if over_items is None else loops.pop(over_items)[1]
    found: dict[str, Any] = {"item": item, "iteration": tuple(number for _, number in loops)}
    return found | (fields_of_line(step.origin.line) if step.origin.line else {})


def fields_of_line(line: Line) -> dict[str, Any]:
    """The fields of a report that name a line."""
    code = linecache.getline(line.file, line.number).strip() or None
    return {"file": line.file, "line": line.number, "function": line.function, "code": code}


def _earlier_infinity(trail: Trail) -> Trail | None:
    if trail.end.eqn is None or not reach.is_nan(trail.end.value):
        return None
    infinity = trail.steps[-1].source(reach.is_inf)
    return infinity and replay.follow(infinity, reach.is_inf)


def _spoils_only_gradient(trail: Trail) -> bool:
    backward = [step for step in trail.steps if step.origin.is_backward]
    if not backward:
        return False
    if trail.end.eqn and backward[-1] is trail.steps[-1] and not backward[-1].origin.is_recomputed:
        return True
    frame = backward[-1].place.frame
    while frame.outer and frame.flat.origin(frame.outer[1]).is_backward:
        frame = frame.outer[0]
    return all(np.isfinite(np.asarray(value)).all() for value in _differentiated_values(frame))


def _differentiated_values(frame: Frame) -> list[Any]:
    """What `grad` computed and set aside: the forward results that neither pass goes on to use."""
    eqns = [(eqn, frame.flat.origin(eqn)) for eqn in frame.closed.jaxpr.eqns]
    eqns = [(eqn, origin) for eqn, origin in eqns if origin.is_differentiated]
    used = {atom for eqn, _ in eqns for atom in eqn.invars if isinstance(atom, Var)}
    forward = [eqn for eqn, origin in eqns if not origin.is_backward]
    unused = (frame.read(v) for eqn in forward for v in eqn.outvars if v not in used)
    reused = [eqn.outvars[0] for eqn in forward if eqn.primitive.name in _REUSE_THEIR_RESULT]
    return list(filter(reach.is_float, unused)) or list(map(frame.read, reused[-1:]))


def _is_singular_derivative(trail: Trail) -> bool:
    if trail.end.eqn is None:
        return False
    step = trail.steps[-1]
    if not (step.origin.is_differentiated and hints.divides_by_zero(step, _operands(step))):
        return False
    behind = _root_behind(step) or hints.degenerate_decomposition(step)
    return behind is not None or step.primitive in ("pow", "rsqrt")


def _root_behind(step: Step) -> Step | None:
    """The `sqrt` whose derivative this step is."""
    if step.primitive != "div" or isinstance(step.eqn.invars[0], Var):
        return None
    divisor = step.place._replace(atom=step.eqn.invars[1])
    root = Step(divisor, divisor.eqn) if divisor.eqn else None
    return (
        root if root and root.primitive == "sqrt" and root.origin.line == step.origin.line else None
    )


def _as_backward(report: NanReport, blamed: Trail, is_untaken: bool) -> NanReport:
    changes: dict[str, Any] = {"phase": "backward"}
    if _is_singular_derivative(blamed):
        changes["hint"] = hints.SINGULAR
        if root := _root_behind(blamed.steps[-1]):
            changes |= {"primitive": "sqrt", "operands": _operands(root)}
        elif found := hints.degenerate_decomposition(blamed.steps[-1]):
            changes |= {"primitive": found.primitive, "operands": _operands(found), "index": ()}
            changes["hint"] = hints.REPEATED
    if is_untaken:
        changes["hint"] = hints.UNTAKEN_BRANCH
    return dataclasses.replace(report, **changes)
