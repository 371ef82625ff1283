"""Refuses an index in the data that runs past the end of a parameter, which JAX would clamp.

Only an index that changes a frozen function's values counts, so a masked point may hold any.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrig._compile import executables
from jaxrig._inputs import indices
from jaxrig._parallel.frozen import Computation, Frozen
from jaxrig._parallel.inputs import Array

Evaluate = Callable[[Frozen], Array]
"""Gives the values of one form of a function. It may be compiled."""

# Relative to the clamped value. The large shift passes a threshold that hides the small one.
SHIFTS = (0.05, 1000.0)


def refuse(fn: Frozen, parameters: int, evaluate: Evaluate, name: str) -> None:
    """Raise if a clamped index changes the values of `fn`, whose last inputs are `parameters`."""
    has_lookups, test = _quick_test(fn.computation, parameters)
    if not has_lookups or (test and not np.any(evaluate(Frozen(fn.captured, test)))):
        return

    def matter(lookups: Sequence[Any]) -> bool:
        plain = np.asarray(evaluate(shifted(fn, lookups, 0)))
        others = (np.asarray(evaluate(shifted(fn, lookups, shift))) for shift in SHIFTS)
        return any((np.isfinite(x) & (x != plain)).any() for x in others)

    lookups = lookups_in(fn.computation, parameters)
    if matter(lookups):
        culprits = (lookup for lookup in lookups[:-1] if matter([lookup]))
        raise indices.refusal(next(culprits, lookups[-1]), name)


def may_look_up(tree: Any) -> bool:
    """Whether any frozen function in a tree has an operation that takes an index."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, Frozen))
    costs = (node.computation.cost for node in nodes if isinstance(node, Frozen))
    return any(cost.primitives & indices.PRIMITIVES for cost in costs)


def lookups_in(computation: Computation, parameters: int) -> list[Any]:
    count = len(computation.jaxpr.invars)
    return indices.lookups(computation.jaxpr, [i >= count - parameters for i in range(count)])


def shifted(fn: Frozen, lookups: Sequence[Any], shift: float) -> Frozen:
    return fn.rewritten(indices.shifted(fn.computation.jaxpr, lookups, shift))


@executables.cached
def _quick_test(computation: Computation, parameters: int) -> tuple[bool, Computation | None]:
    """Whether it has lookups, and if it can be had, a function that says whether any overruns."""
    lookups = lookups_in(computation, parameters)
    test = indices.any_overrun(computation.jaxpr, lookups) if lookups else None
    return bool(lookups), None if test is None else Frozen([], computation).rewritten(
        test
    ).computation
