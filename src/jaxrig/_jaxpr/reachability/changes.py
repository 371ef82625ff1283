"""Turns the leaves of a `Walk` into cache keys, which differ if anything reachable has changed.

Each leaf becomes a hashable *token*: a scalar's exact text, a NumPy array's checksum, or a serial
number for a JAX array. Whatever cannot be compared gets a fresh number, which equals no other.
"""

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
from jaxrig._jaxpr.reachability.introspection import SCALARS
from jaxrig._jaxpr.reachability.walk import Immutable, Scope, Walk

_MAX_HASHED_FILE_BYTES = 2**26

State = tuple[tuple[str, Hashable], ...]

_counter = itertools.count()
_serials: dict[int, int] = {}


def state(walk: Walk) -> State | None:
    """Return the named tokens of a walk's leaves, or `None` if they might miss a change.

    The result keeps no array or function of the user's alive.
    """
    return _tokens(walk) if walk.is_complete and not walk.has_tracers else None


def is_benign_change(walk: Walk, before: State, after: State) -> bool:
    """Return whether the leaves have changed only as counters, logs and caches do.

    `before` is the state of `walk`, and `after` is that of a later walk.
    """
    names, tokens = {name for name, _ in after}, set(after)
    return all(
        name in names if leaf is None or type(leaf) in (bool, int, tuple) else token in tokens
        for (name, leaf), token in zip(walk.leaves, before, strict=True)
    )


def revision(walk: Walk) -> Hashable:
    """Return a key that differs if the trace of any helper could, or `None` if there is no helper.

    See `tracing` for how this keeps JAX from reusing its own stale traces.
    """
    if not walk.found_all_code:
        return next(_counter)
    if not walk.helpers:
        return None
    helpers = Walk(None, *walk.helpers)
    values = " ".join(name for name, leaf in helpers.leaves if type(leaf) is not tuple)
    may_be_set_while_tracing = not walk.written.isdisjoint(re.findall(r"\w+", values))
    if not helpers.is_complete or may_be_set_while_tracing:
        return next(_counter)
    # JAX's traces refer to the objects themselves, so replacing one by an equal copy is a change.
    addresses = [x.ctypes.data for _, x in helpers.leaves if isinstance(x, np.ndarray)]
    return _intern((_tokens(helpers), *helpers.identities, *addresses))


def are_equivalent(first: Any, second: Any) -> bool:
    """Return whether two callables run the same code on the same objects.

    Two evaluations of one `lambda` expression usually do.
    """
    if first is second:
        return True
    a, b = (Walk(fn, scope=Scope.BOUND) for fn in (first, second))
    # Arrays are compared among the identities, so their contents need not be read.
    mine, theirs = ([(name, _token(x)) for name, x in w.leaves if not _is_array(x)] for w in (a, b))
    are_comparable = a.is_within_limits and b.is_within_limits
    return are_comparable and a.identities == b.identities and mine == theirs


@dataclasses.dataclass(frozen=True)
class Pinned(Immutable):
    """A snapshot of a value's state, which stands in for the value in later walks."""

    state: Hashable
    revision: Hashable

    @classmethod
    def of(cls, walk: Walk) -> "Pinned":
        found = state(walk)
        return cls(next(_counter) if found is None else (found, *walk.identities), revision(walk))


@functools.lru_cache(256)
def _intern(description: Hashable) -> int:
    """Return a number for each distinct value. A hash would not do: `hash(-1) == hash(-2)`."""
    return next(_counter)


def _tokens(walk: Walk) -> State:
    return tuple([(name, _token(leaf)) for name, leaf in walk.leaves])


def _token(leaf: Any) -> Hashable:
    if type(leaf) is tuple or type(leaf) is type:
        return leaf
    if isinstance(leaf, SCALARS):  # 1, 1.0 and True are equal, as are 0.0 and -0.0
        return hex(leaf) if type(leaf) is int else repr(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, leaf.strides, _contents_token(leaf)
    is_known_by_identity = isinstance(leaf, Immutable) and type(leaf).__eq__ is object.__eq__
    return _serial(leaf) if is_known_by_identity or isinstance(leaf, jax.Array) else leaf


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array)


def _contents_token(array: np.ndarray) -> Hashable:
    """Return an array's checksum, or for a large read-only memory map its file's timestamp."""
    mapped = host_arrays.file_of(array)
    if mapped is None or array.nbytes <= _MAX_HASHED_FILE_BYTES:
        return digest.checksum(np.asarray(array))
    path = Path(mapped.filename or "")
    if mapped.mode != "r" or not path.is_file():
        return next(_counter)
    return _serial(mapped), array.ctypes.data, path.stat().st_mtime_ns


def _serial(value: Any) -> int:
    """Return a number for an object that, unlike its `id`, no later object will get."""
    if (number := _serials.get(id(value))) is None:
        weakref.finalize(value, _serials.pop, id(value), None)
        number = _serials[id(value)] = next(_counter)
    return number
