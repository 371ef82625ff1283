"""Tells whether anything that a function can reach has changed, by the leaves of a `Walk`."""

import dataclasses
import functools
import itertools
import re
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrig._hardware import host_arrays
from jaxrig._jaxpr import digest
from jaxrig._jaxpr.reachable import SCALARS, Immutable, Scope, Walk

_LARGEST_READ_FILE_BYTES = 2**26

State = tuple[tuple[str, Hashable], ...]

_counter = itertools.count()
_serials: dict[int, int] = {}


def state(walk: Walk) -> State | None:
    """A value that differs if any leaf does, or `None` if the walk cannot tell.

    It keeps no array or function of the user's alive.
    """
    return _tokens(walk) if walk.is_complete and not walk.has_tracers else None


def has_only_grown(walk: Walk, before: State, after: State) -> bool:
    """Whether the leaves of a walk have since changed only as counters, logs and caches do."""
    names, kept = {name for name, _ in after}, set(after)
    return all(
        name in names if leaf is None or type(leaf) in (bool, int, tuple) else token in kept
        for (name, leaf), token in zip(walk.leaves, before, strict=True)
    )


def revision(walk: Walk) -> Hashable:
    """A value that differs if the trace of any inner function could, or `None` if there is none."""
    if not walk.is_whole:
        return next(_counter)
    if not walk.inner:
        return None
    inner = Walk(None, *walk.inner)
    values = " ".join(name for name, leaf in inner.leaves if type(leaf) is not tuple)
    may_be_set_while_tracing = not walk.written.isdisjoint(re.findall(r"\w+", values))
    if not inner.is_complete or may_be_set_while_tracing:
        return next(_counter)
    # JAX's traces refer to the objects themselves, so an equal one in another's place is a change.
    addresses = [x.ctypes.data for _, x in inner.leaves if isinstance(x, np.ndarray)]
    return _number_of((_tokens(inner), *inner.identities, *addresses))


def act_alike(first: Any, second: Any) -> bool:
    """Whether two callables run the same code on the same objects, as a repeated `lambda` does."""
    if first is second:
        return True
    a, b = (Walk(fn, scope=Scope.BOUND) for fn in (first, second))
    # The same arrays have the same contents, so those need not be read.
    mine, theirs = ([(name, _token(x)) for name, x in w.leaves if not _is_array(x)] for w in (a, b))
    are_comparable = a.is_within_limits and b.is_within_limits
    return are_comparable and a.identities == b.identities and mine == theirs


@dataclasses.dataclass(frozen=True)
class Pinned(Immutable):
    """Stands for a value as it was at one moment, so that later walks need not enter it."""

    state: Hashable
    revision: Hashable

    @classmethod
    def of(cls, walk: Walk) -> "Pinned":
        found = state(walk)
        return cls(next(_counter) if found is None else (found, *walk.identities), revision(walk))


@functools.lru_cache(256)
def _number_of(description: Hashable) -> int:
    """A hash would not do, since that of -1 is that of -2."""
    return next(_counter)


def _tokens(walk: Walk) -> State:
    return tuple([(name, _token(leaf)) for name, leaf in walk.leaves])


def _token(leaf: Any) -> Hashable:
    if type(leaf) is tuple or type(leaf) is type:
        return leaf
    if isinstance(leaf, SCALARS):  # 1, 1.0 and True are equal, as are 0.0 and -0.0
        return hex(leaf) if type(leaf) is int else repr(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, leaf.strides, _contents(leaf)
    is_known_by_identity = isinstance(leaf, Immutable) and type(leaf).__eq__ is object.__eq__
    return _serial(leaf) if is_known_by_identity or isinstance(leaf, jax.Array) else leaf


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array)


def _contents(array: np.ndarray) -> Hashable:
    """A large memory map is not read. If it is read-only, its file says when it has changed."""
    mapped = host_arrays.file_of(array)
    if mapped is None or array.nbytes <= _LARGEST_READ_FILE_BYTES:
        return digest.checksum(np.asarray(array))
    path = Path(mapped.filename or "")
    if mapped.mode != "r" or not path.is_file():
        return next(_counter)
    return _serial(mapped), array.ctypes.data, path.stat().st_mtime_ns


def _serial(value: Any) -> int:
    """Like `id`, but no later object gets the same."""
    if (number := _serials.get(id(value))) is None:
        weakref.finalize(value, _serials.pop, id(value), None)
        number = _serials[id(value)] = next(_counter)
    return number
