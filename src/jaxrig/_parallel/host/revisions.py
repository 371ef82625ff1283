"""What a checkpoint needs in order to resume results that an earlier jaxrig saved.

A revised solver changes the digest of every function that calls it, so the job must be recognised
by its results. Yet those may be the very ones that the revision has mended. Version 0.2 also
digested and named what a host callback reads in another way, and did not widen narrow integers.
"""

import contextlib
import contextvars
import functools
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._inputs import arrays
from jaxrig._jaxpr import digest
from jaxrig._jaxpr.traversal import equations
from jaxrig._parallel import traces
from jaxrig._parallel.inputs import Job, PyTree
from jaxrig._parallel.traces import Trace

SCOPE = "jaxrig_revision_"
"""Begins the `jax.named_scope` of an iterative method of jaxrig's, whose revision follows."""

Leaves: TypeAlias = Sequence[np.ndarray]
"""Of the results of some items, each with a leading axis."""
Recognise: TypeAlias = Callable[[np.ndarray, PyTree], bool]
"""Takes some items' indices and saved results, and says whether those are of this job."""

recogniser: contextvars.ContextVar[Recognise | None] = contextvars.ContextVar(
    "recogniser", default=None
)

_ROOT, _COVARIANCE = map(jax.tree_util.GetAttrKey, ("covariance_root", "covariance"))
_ERRORS = _ROOT, _COVARIANCE, jax.tree_util.GetAttrKey("stderr")
_SHARE_OF_DIGITS = 0.29  # within which two revisions reach one minimum


@contextlib.contextmanager
def recognising(recognise: Recognise) -> Iterator[None]:
    """For a caller of `map` that can check a result without the solver."""
    token = recogniser.set(recognise)
    try:
        yield
    finally:
        recogniser.reset(token)


def scopes(trace: Trace) -> list[str]:
    """The names of jaxrig's own `jax.named_scope`s in a function."""
    stacks = {str(eqn.source_info.name_stack) for eqn in equations(trace.program.source)}
    return sorted(set(re.findall(r"jaxrig_\w+", " ".join(stacks))))


def narrow_trace(job: Job) -> Trace | None:
    """The trace that version 0.2 made of a job with narrow integers, if it could have made one."""
    try:
        with arrays.left_narrow(True):
            return traces.trace(job, follows_python=False)
    except (OverflowError, TypeError, ValueError):
        return None


def earlier_callback_digest(value: Any, depth: int = 0) -> str:
    """As version 0.2 made it, of a callback's code and the constants that it closes over."""
    parts: Sequence[Any] = value if isinstance(value, tuple) else ()
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = (value.__code__, *cells, *(value.__defaults__ or ()))
    elif isinstance(value, functools.partial):
        parts = (value.func, *value.args, *value.keywords.values())
    if parts and depth < digest.DEEPEST_CODE:
        return digest.join(earlier_callback_digest(part, depth + 1) for part in parts)
    return digest.of_constant(value, depth)


def earlier_variables(
    saved: dict[str, str], now: dict[str, str], names: set[str]
) -> dict[str, str]:
    """The variables of a callback as they are now, under the names that version 0.2 saved.

    `names` are all that the callback has now. That version took a partial's keywords for variables,
    and left them out of its digest. It wrote `self` for the owner of any method that was called.
    """
    found = dict(now)
    for name in saved.keys() - names:
        alike = {x for key, x in now.items() if key.partition(".")[2] == name.removeprefix("self.")}
        if name.isidentifier():
            found.setdefault(name, "gone")
        elif name.startswith("self.") and len(alike) == 1:
            found[name] = alike.pop()
    return found


class ResultLayout:
    """The leaves of a job's results. Before `solver_3`, a fit had no `covariance_root`."""

    def __init__(self, trace: Trace) -> None:
        self.types = list(trace.program.result_types)
        blanks = [np.broadcast_to(np.zeros((), y.dtype), y.shape) for y in self.types]
        numbers = {id(blank): i for i, blank in enumerate(blanks)}
        leaves = jax.tree.leaves_with_path(trace.rebuild(list(blanks)))
        places = {path: numbers[id(x)] for path, x in leaves if id(x) in numbers and path}
        self._errors = {i for path, i in places.items() if set(path) & set(_ERRORS)}
        self._covariance_by_root = {
            i: places[beside]
            for path, i in places.items()
            if path[-1] == _ROOT and (beside := (*path[:-1], _COVARIANCE)) in places
        }

    def without_roots(self, leaves: Sequence[Any]) -> list[Any]:
        return [x for i, x in enumerate(leaves) if i not in self._covariance_by_root]

    def with_roots(self, earlier: Leaves) -> list[np.ndarray]:
        """A root is NaN where the covariance has too few digits to give it."""
        leaves = dict(zip(self.without_roots(range(len(self.types))), earlier, strict=True))
        for place, covariance in self._covariance_by_root.items():
            root, is_lost = root_of_covariance(leaves[covariance])
            leaves[place] = np.where(is_lost[..., None, None], np.nan, root)
        return [leaves[i] for i in sorted(leaves)]

    def holds(self, saved: Leaves, fresh: Leaves) -> np.ndarray:
        """Whether each saved result is still right. A root need only be there: it is not unique."""
        found = agreement(self.without_roots(saved), self.without_roots(fresh))
        for i in self._covariance_by_root:
            found &= _by_item(np.isnan(saved[i]) <= np.isnan(fresh[i]))
        return found

    def share_of_same_estimates(self, saved: Leaves, fresh: Leaves) -> float:
        """The share of items that agree in all but their errors. One of NaNs alone says nothing."""
        kept = [i for i in range(len(saved)) if i not in self._errors] or range(len(saved))
        saved, fresh = ([leaves[i] for i in kept] for leaves in (saved, fresh))
        blanks = [_by_item(np.isnan(x)) for x in saved if jnp.issubdtype(x.dtype, jnp.inexact)]
        agrees = agreement(saved, fresh)
        telling = agrees[~np.all(blanks, axis=0)] if blanks else agrees
        return float(telling.mean()) if len(telling) else 1.0


def agreement(saved: Leaves, fresh: Leaves) -> np.ndarray:
    """Whether each item has the same answer within a solver's tolerance, whatever its steps."""
    pairs = list(zip(saved, fresh, strict=True))
    floats = [pair for pair in pairs if jnp.issubdtype(pair[0].dtype, jnp.inexact)]
    if not floats:
        return np.all([_by_item(old == new) for old, new in pairs], axis=0)
    closeness = [_is_close(*pair) for pair in floats]
    # A fit with infinite errors stops anywhere along a valley, but at the same deviance, which is
    # the last of its floats.
    is_determined = np.all([_by_item(np.isfinite(a) | np.isfinite(b)) for a, b in floats], axis=0)
    last = floats[-1][0]
    has_same_deviance = closeness[-1] & np.isfinite(last) if last.ndim == 1 else False
    found: np.ndarray = np.all(closeness, axis=0) | (~is_determined & has_same_deviance)
    return found


def _is_close(saved: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """Relative to an item's largest number, or for a number near 0, to that of a typical item."""
    tolerance = float(jnp.finfo(saved.dtype).eps) ** _SHARE_OF_DIGITS
    saved, fresh = (x.reshape(len(x), -1).astype(complex) for x in (saved, fresh))
    sizes = np.abs(saved).max(axis=1, where=np.isfinite(saved), initial=0, keepdims=True)
    allowed = tolerance * np.maximum(sizes, np.median(sizes))
    return _by_item(np.isclose(saved, fresh, rtol=0, atol=allowed, equal_nan=True))


def _by_item(holds: np.ndarray) -> np.ndarray:
    return np.asarray(holds.all(axis=tuple(range(1, holds.ndim))))


def root_of_covariance(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `covariance_root` of fits that were stored without one, and whether each has lost digits.

    A variance that rounding has lost is taken to be as large as it could be.
    """
    variances = np.diagonal(covariance, axis1=-2, axis2=-1)
    is_known = np.isfinite(variances) & (variances > 0)
    errors = np.sqrt(np.where(is_known, variances, 1))
    correlation = covariance / errors[..., None] / errors[..., None, :]
    is_kept = is_known[..., None] & is_known[..., None, :]
    identity = np.eye(covariance.shape[-1], dtype=covariance.dtype)
    values, vectors = np.linalg.eigh(np.where(is_kept, correlation, identity))
    eps = np.finfo(covariance.dtype).eps
    root = errors[..., None] * vectors * np.sqrt(np.maximum(values, 4 * eps))[..., None, :]
    return np.where(is_known[..., None], root, variances[..., None]), values[..., 0] < eps**0.75
