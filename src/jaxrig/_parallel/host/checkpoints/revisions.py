"""Compares the fits that an earlier revision of the solver saved with those of this one.

A revised solver changes the digest of every function that calls it, so the job must be recognised
by its results. Yet the revision may have corrected some of those very results. So there are two
tests: a loose one of whether the folder belongs to this job, and a strict one of whether each saved
result is still right.
"""

import contextlib
import contextvars
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._jaxpr.traversal import equations
from jaxrig._parallel.traces import Trace
from jaxrig._support.type_aliases import PyTree

SCOPE = "jaxrig_revision_"
"""The prefix of the `jax.named_scope` that gives an iterative method's name and revision."""

Leaves: TypeAlias = Sequence[np.ndarray]
"""The leaves of the results of some items, each with a leading axis over the items."""
Recognise: TypeAlias = Callable[[np.ndarray, PyTree], bool]
"""Takes some items' indices and saved results, and returns whether they belong to this job."""

recogniser: contextvars.ContextVar[Recognise | None] = contextvars.ContextVar(
    "recogniser", default=None
)

_ROOT, _COVARIANCE = map(jax.tree_util.GetAttrKey, ("covariance_root", "covariance"))
_ERRORS = _ROOT, _COVARIANCE, jax.tree_util.GetAttrKey("stderr")
_SHARE_OF_DIGITS = 0.29  # two revisions reach the same minimum to this share of a float's digits


@contextlib.contextmanager
def recognising(recognise: Recognise) -> Iterator[None]:
    """Have checkpoints use `recognise`, for a caller that can check a result without the solver."""
    token = recogniser.set(recognise)
    try:
        yield
    finally:
        recogniser.reset(token)


def scopes(trace: Trace) -> list[str]:
    """Return the names of jaxrig's own `jax.named_scope`s in a traced function."""
    stacks = {str(eqn.source_info.name_stack) for eqn in equations(trace.program.source)}
    return sorted(set(re.findall(r"jaxrig_\w+", " ".join(stacks))))


class ResultLayout:
    """The leaves of a job's results, and their conversion from an earlier revision's.

    A fit saved before `solver_3` has no leaf for `covariance_root`.
    """

    def __init__(self, trace: Trace) -> None:
        self.types = list(trace.program.result_types)
        # Find each leaf's path, by rebuilding the result from placeholders known by identity.
        placeholders = [np.broadcast_to(np.zeros((), y.dtype), y.shape) for y in self.types]
        numbers = {id(x): i for i, x in enumerate(placeholders)}
        leaves = jax.tree.leaves_with_path(trace.rebuild(list(placeholders)))
        indices = {path: numbers[id(x)] for path, x in leaves if id(x) in numbers and path}
        self._errors = {i for path, i in indices.items() if set(path) & set(_ERRORS)}
        self._covariance_by_root = {
            i: indices[beside]
            for path, i in indices.items()
            if path[-1] == _ROOT and (beside := (*path[:-1], _COVARIANCE)) in indices
        }

    def without_roots(self, leaves: Sequence[Any]) -> list[Any]:
        return [x for i, x in enumerate(leaves) if i not in self._covariance_by_root]

    def with_roots(self, earlier: Leaves) -> list[np.ndarray]:
        """Add each `covariance_root`, as NaN where the covariance has too few digits to give it."""
        leaves = dict(zip(self.without_roots(range(len(self.types))), earlier, strict=True))
        for index, covariance in self._covariance_by_root.items():
            root, is_lost = root_of_covariance(leaves[covariance])
            leaves[index] = np.where(is_lost[..., None, None], np.nan, root)
        return [leaves[i] for i in sorted(leaves)]

    def is_still_right(self, saved: Leaves, fresh: Leaves) -> np.ndarray:
        """Return whether each saved result is right. A root is not unique, so need only exist."""
        found = agreement(self.without_roots(saved), self.without_roots(fresh))
        for i in self._covariance_by_root:
            found &= _all_by_item(np.isnan(saved[i]) <= np.isnan(fresh[i]))
        return found

    def share_of_same_estimates(self, saved: Leaves, fresh: Leaves) -> float:
        """Return the share of items that agree apart from their errors, ignoring those all NaN."""
        compared = [i for i in range(len(saved)) if i not in self._errors] or range(len(saved))
        saved, fresh = ([leaves[i] for i in compared] for leaves in (saved, fresh))
        nans = [_all_by_item(np.isnan(x)) for x in saved if jnp.issubdtype(x.dtype, jnp.inexact)]
        agrees = agreement(saved, fresh)
        informative = agrees[~np.all(nans, axis=0)] if nans else agrees
        return float(informative.mean()) if len(informative) else 1.0


def agreement(saved: Leaves, fresh: Leaves) -> np.ndarray:
    """Return whether each item agrees to a solver's tolerance. Counts of steps may differ."""
    pairs = list(zip(saved, fresh, strict=True))
    floats = [pair for pair in pairs if jnp.issubdtype(pair[0].dtype, jnp.inexact)]
    if not floats:
        return np.all([_all_by_item(old == new) for old, new in pairs], axis=0)
    closeness = [_is_close(*pair) for pair in floats]
    # A fit with infinite errors stops anywhere along a flat valley, but at the same deviance, which
    # is the last of its floats.
    are_finite = [_all_by_item(np.isfinite(a) | np.isfinite(b)) for a, b in floats]
    is_determined = np.all(are_finite, axis=0)
    last = floats[-1][0]
    has_same_deviance = closeness[-1] & np.isfinite(last) if last.ndim == 1 else False
    found: np.ndarray = np.all(closeness, axis=0) | (~is_determined & has_same_deviance)
    return found


def _is_close(saved: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """Compare items, relative to the largest number in each or, if larger, in the median item."""
    tolerance = float(jnp.finfo(saved.dtype).eps) ** _SHARE_OF_DIGITS
    saved, fresh = (x.reshape(len(x), -1).astype(complex) for x in (saved, fresh))
    sizes = np.abs(saved).max(axis=1, where=np.isfinite(saved), initial=0, keepdims=True)
    allowed = tolerance * np.maximum(sizes, np.median(sizes))
    return _all_by_item(np.isclose(saved, fresh, rtol=0, atol=allowed, equal_nan=True))


def _all_by_item(flags: np.ndarray) -> np.ndarray:
    """Return, for each item, whether all of its elements are true."""
    return np.asarray(flags.all(axis=tuple(range(1, flags.ndim))))


def root_of_covariance(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a square root of each covariance matrix, and whether rounding has spoilt it.

    This serves fits that were stored without `covariance_root`. It takes the eigendecomposition of
    the correlation matrix, and raises an eigenvalue lost to rounding to the largest it could be.
    """
    variances = np.diagonal(covariance, axis1=-2, axis2=-1)
    is_known = np.isfinite(variances) & (variances > 0)
    errors = np.sqrt(np.where(is_known, variances, 1))
    correlation = covariance / errors[..., None] / errors[..., None, :]
    are_both_known = is_known[..., None] & is_known[..., None, :]
    identity = np.eye(covariance.shape[-1], dtype=covariance.dtype)
    values, vectors = np.linalg.eigh(np.where(are_both_known, correlation, identity))
    eps = np.finfo(covariance.dtype).eps
    root = errors[..., None] * vectors * np.sqrt(np.maximum(values, 4 * eps))[..., None, :]
    return np.where(is_known[..., None], root, variances[..., None]), values[..., 0] < eps**0.75
