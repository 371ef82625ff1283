"""Makes a report from a bad element's lineage: which operation to blame, and in which pass."""

import dataclasses
import itertools
import linecache
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Var

from jaxrig._jaxpr.key_arrays import is_key_array
from jaxrig._jaxpr.source import Line
from jaxrig._nans import dataflow, hints, replay, sites, stopped_loops
from jaxrig._nans.dataflow import Index, Test
from jaxrig._nans.replay import Frame, Lineage, Place, Step
from jaxrig._nans.report import NanReport
from jaxrig._nans.sites import Site

CAPTURED = "<a captured array>"

# The most control dependences to follow. In a loop, each could lead back by just one step.
_MAX_DETOURS = 8
# These use their result in their derivative, so if one comes last, no forward result goes unused.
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
    """Report on the element at `start`, or return `None` if the replay does not reproduce it.

    `arguments` names the program's inputs.
    """
    if (lineage := _follow(start, test)) is None:
        return None
    report, blamed = _report_of(lineage, arguments), lineage
    is_untaken = hints.is_from_untaken_branch(lineage)
    is_backward = is_untaken or _affects_only_gradient(lineage)
    if (earlier := _earlier_infinity(lineage)) is not None:
        cause = _report_of(earlier, arguments)
        if is_backward and _is_singular_derivative(earlier):
            report, blamed = cause, earlier
        else:
            report = dataclasses.replace(report, cause=cause, hint=cause.hint)
    if is_backward:
        report = _as_backward(report, blamed, is_untaken)
    site = sites.site_fields(lineage, known_sites, report)
    if earlier and "site" not in site:  # the sum of the sites' log densities met two infinities
        site = sites.site_fields(earlier, known_sites, report)
    return dataclasses.replace(report, **site)


def _follow(start: Place, test: Test) -> Lineage | None:
    """Follow an element back, through control dependences as well as data dependences.

    If a comparison with a NaN chose the bad value, as in `median`, then that NaN is the cause.
    """
    lineage = replay.follow(start, test)
    for _ in range(_MAX_DETOURS):
        if lineage is None or (choice := _choice_behind(lineage)) is None:
            break
        frame, _, element = choice.place
        nan = next(_nans_behind(frame, choice.eqn.invars[0], element), None)
        if not (nan and (detour := replay.follow(nan, dataflow.is_nan))):
            break
        before = itertools.takewhile(lambda step: step is not choice, lineage.steps)
        lineage = Lineage([*before, choice, *detour.steps], detour.end)
    return lineage


def _choice_behind(lineage: Lineage) -> Step | None:
    """Return the step at which a condition chose the lineage's constant, or a zero that made it."""
    if lineage.end.eqn and lineage.steps[-1].primitive in ("mul", "div"):
        zero = lineage.steps[-1].source(dataflow.is_zero, latest=True)
        zeros = zero and replay.follow(zero, dataflow.is_zero)
        last = zeros.steps[-1] if zeros and zeros.steps else None
        return last if last and last.operands and not dataflow.is_float(last.operands[0]) else None
    choices = (step for step in reversed(lineage.steps) if step.primitive in ("select_n", "cond"))
    return next(choices, None) if lineage.end.is_constant else None


def _nans_behind(frame: Frame, atom: Any, element: Index | None) -> Iterator[Place]:
    """Yield the NaNs that were compared to give one element of a condition, or any element."""
    if not isinstance(atom, Var):
        return
    value = frame.read(atom)
    element = element and dataflow.aligned(element, np.shape(value))
    if dataflow.is_float(value):
        nans = dataflow.is_nan(np.asarray(value))
        found = np.argwhere(nans)[:1] if element is None else [element] * bool(nans[element])
        yield from (Place(frame, atom, tuple(map(int, place))) for place in found)
    elif (
        atom in frame.producers and (eqn := frame.producers[atom][1]).primitive.name in _CONDITIONS
    ):
        is_elementwise = all(np.shape(frame.read(x)) in ((), np.shape(value)) for x in eqn.invars)
        for operand in eqn.invars:
            yield from _nans_behind(frame, operand, element if is_elementwise else None)


def _report_of(lineage: Lineage, arguments: Sequence[str]) -> NanReport:
    """Report on where a lineage ends: at an operation, a constant or an input."""
    end = lineage.end
    report = NanReport("nan" if dataflow.is_nan(end.value) else "inf", index=end.element)
    if end.eqn is not None:
        step = lineage.steps[-1]
        operands = _operands(step)
        report = dataclasses.replace(report, primitive=step.primitive, operands=operands)
        fields = _location_fields(step)
        return dataclasses.replace(report, **fields, hint=hints.for_step(step, operands))
    # A slice or a broadcast may belong to a loop or a call, rather than to the line of use.
    movers = dataflow.MOVES - {"select_n"} | {"convert_element_type", "name", "while", "cond"}
    located = [step for step in lineage.steps if step.origin.line] or lineage.steps
    users = [step for step in located if step.primitive not in movers] or located
    invars = end.frame.closed.jaxpr.invars
    if end.is_constant and (nan := stopped_loops.nan_that_stopped(lineage)):
        return dataclasses.replace(_report_of(nan, arguments), stopped_loop=True)
    if end.is_constant:
        return dataclasses.replace(
            report, hint=hints.CONSTANT, **(_location_fields(located[-1]) if users else {})
        )
    name = arguments[invars.index(end.atom)] if end.atom in invars else CAPTURED
    used = _location_fields(users[-1]) if users else {}
    return dataclasses.replace(report, argument=name, hint=hints.INPUT, **used)


def _operands(step: Step) -> tuple[Any, ...]:
    """Return a step's operands, or only their relevant elements if it is elementwise."""
    arrays = [np.asarray(x) for x in step.operands if not is_key_array(x)]
    if step.primitive in dataflow.ELEMENTWISE:
        return tuple(x[dataflow.aligned(step.place.element, x.shape)] for x in arrays)
    return tuple(arrays)


def _location_fields(step: Step) -> dict[str, Any]:
    """Return the fields of a report that give a step's line, item and loop iterations."""
    loops = list(step.place.frame.loops())
    over_items = next((i for i, (origin, _) in enumerate(loops) if origin.is_over_items), None)
    item = None if over_items is None else loops.pop(over_items)[1]
    found: dict[str, Any] = {"item": item, "iteration": tuple(number for _, number in loops)}
    return found | (fields_of_line(step.origin.line) if step.origin.line else {})


def fields_of_line(line: Line) -> dict[str, Any]:
    """Return the fields of a report that name a line."""
    code = linecache.getline(line.file, line.number).strip() or None
    return {"file": line.file, "line": line.number, "function": line.function, "code": code}


def _earlier_infinity(lineage: Lineage) -> Lineage | None:
    """Return the lineage of the infinity that a NaN was made from, as in `inf - inf`, if any."""
    if lineage.end.eqn is None or not dataflow.is_nan(lineage.end.value):
        return None
    infinity = lineage.steps[-1].source(dataflow.is_inf)
    return infinity and replay.follow(infinity, dataflow.is_inf)


def _affects_only_gradient(lineage: Lineage) -> bool:
    """Return whether a bad value is in a gradient while the differentiated value is finite."""
    backward = [step for step in lineage.steps if step.origin.is_backward]
    if not backward:
        return False
    last = lineage.steps[-1]
    if lineage.end.eqn and last is backward[-1] and not last.origin.is_recomputed:
        return True
    frame = backward[-1].place.frame
    while frame.outer and frame.flat.origin(frame.outer[1]).is_backward:
        frame = frame.outer[0]
    return all(np.isfinite(np.asarray(value)).all() for value in _primal_outputs(frame))


def _primal_outputs(frame: Frame) -> list[Any]:
    """Return the values that `grad` computed and discarded: forward results that nothing uses."""
    eqns = [(eqn, frame.flat.origin(eqn)) for eqn in frame.closed.jaxpr.eqns]
    eqns = [(eqn, origin) for eqn, origin in eqns if origin.is_differentiated]
    used = {atom for eqn, _ in eqns for atom in eqn.invars if isinstance(atom, Var)}
    forward = [eqn for eqn, origin in eqns if not origin.is_backward]
    unused = (frame.read(v) for eqn in forward for v in eqn.outvars if v not in used)
    reused = [eqn.outvars[0] for eqn in forward if eqn.primitive.name in _REUSE_THEIR_RESULT]
    return list(filter(dataflow.is_float, unused)) or list(map(frame.read, reused[-1:]))


def _is_singular_derivative(lineage: Lineage) -> bool:
    """Return whether a lineage ends where a derivative is singular, as `sqrt`'s is at 0."""
    if lineage.end.eqn is None:
        return False
    step = lineage.steps[-1]
    if not (step.origin.is_differentiated and hints.divides_by_zero(step, _operands(step))):
        return False
    behind = _sqrt_behind(step) or hints.degenerate_decomposition(step)
    return behind is not None or step.primitive in ("pow", "rsqrt")


def _sqrt_behind(step: Step) -> Step | None:
    """Return the `sqrt` whose derivative this step is, if any."""
    if step.primitive != "div" or isinstance(step.eqn.invars[0], Var):
        return None
    divisor = step.place._replace(atom=step.eqn.invars[1])
    root = Step(divisor, divisor.eqn) if divisor.eqn else None
    return (
        root if root and root.primitive == "sqrt" and root.origin.line == step.origin.line else None
    )


def _as_backward(report: NanReport, blamed: Lineage, is_untaken: bool) -> NanReport:
    """Amend a report for a bad value that arises only in the backward pass."""
    changes: dict[str, Any] = {"phase": "backward"}
    if _is_singular_derivative(blamed):
        changes["hint"] = hints.SINGULAR
        if root := _sqrt_behind(blamed.steps[-1]):
            changes |= {"primitive": "sqrt", "operands": _operands(root)}
        elif found := hints.degenerate_decomposition(blamed.steps[-1]):
            changes |= {"primitive": found.primitive, "operands": _operands(found), "index": ()}
            changes["hint"] = hints.REPEATED
    if is_untaken:
        changes["hint"] = hints.UNTAKEN_BRANCH
    return dataclasses.replace(report, **changes)
