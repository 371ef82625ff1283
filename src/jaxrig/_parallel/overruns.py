"""Refuses an index in the data that is out of bounds for a parameter, since JAX would clamp it.

A masked point may hold any index, so the test is by sensitivity: perturb each value that was read
through a clamped index, and see whether the function's result changes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrig._compile import executables
from jaxrig._inputs import indices
from jaxrig._parallel.frozen import Computation, Frozen, functions_in
from jaxrig._support.type_aliases import Array

Evaluate = Callable[[Frozen], Array]
"""Evaluates a rewritten form of the function on the caller's data, and may compile it."""

# The perturbations, relative to the clamped value. A threshold in the model may hide the small one.
SHIFTS = (0.05, 1000.0)


def refuse(fn: Frozen, parameters: int, evaluate: Evaluate, name: str) -> None:
    """Raise if a clamped index affects `fn`. Its last `parameters` inputs are the parameters."""
    has_lookups, test = _bounds_test(fn.computation, parameters)
    if not has_lookups or (test and not np.any(evaluate(Frozen(fn.captured, test)))):
        return

    def affect_result(lookups: Sequence[Any]) -> bool:
        unshifted = np.asarray(evaluate(shifted(fn, lookups, 0)))
        others = (np.asarray(evaluate(shifted(fn, lookups, shift))) for shift in SHIFTS)
        return any((np.isfinite(x) & (x != unshifted)).any() for x in others)

    lookups = lookups_in(fn.computation, parameters)
    if affect_result(lookups):
        culprits = (lookup for lookup in lookups[:-1] if affect_result([lookup]))
        raise indices.refusal(next(culprits, lookups[-1]), name)


def may_look_up(tree: Any) -> bool:
    """Return whether any frozen function in a pytree has an operation that takes an index."""
    return any(fn.computation.cost.primitives & indices.PRIMITIVES for fn in functions_in(tree))


def lookups_in(computation: Computation, parameters: int) -> list[Any]:
    """Return the equations that subscript the parameters by an index in the data."""
    count = len(computation.jaxpr.invars)
    return indices.lookups(computation.jaxpr, [i >= count - parameters for i in range(count)])


def shifted(fn: Frozen, lookups: Sequence[Any], shift: float) -> Frozen:
    """Return `fn` with these lookups' out-of-bounds results perturbed by a relative `shift`."""
    return fn.rewritten(indices.shifted(fn.computation.jaxpr, lookups, shift))


@executables.cached
def _bounds_test(computation: Computation, parameters: int) -> tuple[bool, Computation | None]:
    """Return whether there are lookups, and if possible a cheap test for one out of bounds."""
    lookups = lookups_in(computation, parameters)
    test = indices.any_overrun(computation.jaxpr, lookups) if lookups else None
    if test is None:
        return bool(lookups), None
    return True, Frozen([], computation).rewritten(test).computation
