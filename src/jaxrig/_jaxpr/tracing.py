"""Traces a user's function, and caches the trace until anything that the function reads changes.

JAX caches traces too, of each jitted helper and loop body, and never notices a changed global. So
those are traced under a *revision*: a number that stands for all that they reach, and that
`jax.make_user_context` adds to the keys of JAX's caches.
"""

import contextlib
import functools
import inspect
import pickle
import random
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.extend
import numpy as np
from jax.extend.core import Jaxpr

from jaxrig._config import state as settings
from jaxrig._hardware import host_arrays
from jaxrig._jaxpr import callbacks, constants, digest
from jaxrig._jaxpr.reachability import changes
from jaxrig._jaxpr.reachability.walk import Walk
from jaxrig._jaxpr.traversal import equations, has_rules, inline, with_rules_in_context
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array

T = TypeVar("T")

_MAX_TRACES = 256
_MAX_CACHED_BYTES = 2**28  # of arrays captured by cached traces, apart from the latest two
_MAX_STALE_BYTES = 2**30  # of arrays captured only by JAX's traces of earlier revisions
_MIN_TRACKED_BYTES = 2**20
_MAX_RETRACES = 20  # to detect random draws, since two tosses of a coin may agree

_revision = jax.make_user_context(default_value=None)


class Traced(NamedTuple):
    """A function's jaxpr, with the arrays that it captured."""

    jaxpr: Jaxpr
    """The jaxpr, with jitted calls inlined. Its first inputs are the captured arrays."""
    captured: list[Array]
    """Snapshots of the captured arrays, which the user's later writes do not reach."""
    is_known: bool
    """Whether the walk saw everything that the function reads."""
    tested_kinds: set[str] | None
    """The kinds of number that the user's code tests for, or `None` if it ran no such code."""


class _Entry(NamedTuple):
    value: Any
    captured_bytes: int
    identities: list[int] | None
    """The ids of the reachable objects, if callbacks or custom derivatives refer to them."""
    owner: weakref.ref[Any] | None
    """The user's function. When it is collected, the entry and its arrays are dropped."""


class _TraceCache:
    """An LRU cache of traces, bounded in number and bytes. JAX clears it with its own caches."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, key: Hashable, walk: Walk) -> Any:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._entries[key] = entry
        return entry.value if entry.identities in (None, walk.identities) else None

    def put(self, key: Hashable, walk: Walk, traced: Traced, value: Any) -> None:
        jaxpr = traced.jaxpr
        calls_python = callbacks.any_in(jaxpr) or any(map(has_rules, equations(jaxpr)))
        identities = walk.identities if calls_python else None
        owner = None
        if traced.captured:
            with contextlib.suppress(TypeError):  # no owner, or one without weak references
                owner = weakref.ref(walk.owner, lambda _: self._entries.pop(key, None))
        captured_bytes = sum(x.nbytes for x in traced.captured)
        self._entries[key] = _Entry(value, captured_bytes, identities, owner)
        total = 0
        for age, (old, entry) in enumerate(reversed(list(self._entries.items()))):
            total += entry.captured_bytes * (age >= 2)
            if age >= _MAX_TRACES or (total > _MAX_CACHED_BYTES and entry.captured_bytes):
                self._entries.pop(old, None)

    def cache_clear(self) -> None:
        self._entries.clear()


_cache = _TraceCache()
jax.extend.backend.register_backend_cache(_cache, "jaxrig's traces")
_captured_by_jax: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def trace(
    call: Callable[..., Sequence[Array]],
    types: tuple[Any, ...],
    reads: Sequence[Any],
    key: Hashable,
    build: Callable[[Traced], T],
    *,
    refuses_draws: bool = False,
) -> T:
    """Trace `call` on these types and return `build` of the trace, or a still valid cached value.

    `reads` is the user's function, and then whatever else `call` reads that can change. `key` holds
    everything else that the result depends on. With `refuses_draws`, a function that draws random
    numbers outside JAX is an error.
    """
    walk = Walk(*reads)
    # These settings shape any calls of jaxrig inside the function.
    own_settings = settings.current("compiler_tuning"), settings.current("deterministic")
    key = key, types, jax_internals.trace_context(), own_settings
    state = None if jax_internals.option("jax_disable_jit") else changes.state(walk)
    if state is not None and (cached := _cache.get((key, state), walk)) is not None:
        return cached  # type: ignore[no-any-return]

    before = _rng_states(walk)
    traced = _trace(call, types, walk)
    may_use_rng = walk.may_use_rng or _rng_states(walk) != before
    if refuses_draws and may_use_rng and _differs_on_retracing(traced, call, types, walk):
        raise ValueError(
            "The function draws random numbers from NumPy, SciPy or Python. It is traced only "
            "once, so every item would get the same draws. Draw with jax.random from a key, as "
            "jaxrig.replicate gives one, or draw beforehand and pass the numbers in."
        )
    value = build(traced)
    has_tracers = any(isinstance(x, jax.core.Tracer) for x in traced.captured)
    if state is not None and not (may_use_rng or has_tracers):
        after = changes.state(later := Walk(*reads))  # the function may have changed what it reads
        if after is not None and changes.is_benign_change(walk, state, after):
            _cache.put((key, after), later, traced, value)
    return value


def attempt(call: Callable[..., Any], types: tuple[Any, ...], fn: Any) -> None:
    """Raise whatever tracing `call` would. `fn` is the user's function that it calls."""
    _trace(call, types, Walk(fn))


def _trace(call: Callable[..., Sequence[Array]], types: tuple[Any, ...], walk: Walk) -> Traced:
    revision = changes.revision(walk)
    with contextlib.nullcontext() if revision is None else _revision(revision):
        jaxpr, captured = inline(jax.make_jaxpr(_named_after(walk.owner, call))(*types))
    if revision is not None:
        _free_earlier_revisions(captured)
        jaxpr = with_rules_in_context(jaxpr, functools.partial(_revision, revision))
    jaxpr = constants.copied(jaxpr, (leaf for _, leaf in walk.leaves))
    snapshots = list(map(host_arrays.snapshot, captured))
    tested = None if walk.owner is None else walk.tested_kinds
    return Traced(jaxpr, snapshots, walk.is_complete, tested)


def _named_after(fn: Any, call: Callable[..., T]) -> Callable[..., T]:
    """Wrap `call` in a new function, which JAX has not cached and which its errors name as `fn`."""

    def named(*inputs: Any) -> T:
        return call(*inputs)

    vars(named).update(
        __signature__=inspect.signature(call), __wrapped__=call if fn is None else fn
    )
    return named


def _rng_states(walk: Walk) -> bytes:
    """Return the states of the reachable generators, and of the global ones that libraries use."""
    known = [x for x in walk.generators if not isinstance(x, random.SystemRandom)]
    return pickle.dumps([np.random.get_state(), random.getstate(), known])


def _differs_on_retracing(
    first: Traced, call: Callable[..., Sequence[Array]], types: tuple[Any, ...], walk: Walk
) -> bool:
    """Return whether a later trace differs from the first.

    A function that draws only once, and then reuses its draws, is allowed.
    """
    for _ in range(_MAX_RETRACES):
        before = _rng_states(walk)
        if _digest(_trace(call, types, walk)) != _digest(first):
            return True
        if _rng_states(walk) == before:
            break
    return False


def _free_earlier_revisions(captured: list[Array]) -> None:
    """Clear JAX's caches once its traces of earlier revisions hold too much memory.

    JAX keeps each revision's traces with the arrays that they captured, and cannot drop only some.
    """
    large = {
        id(x): x
        for x in captured
        if not isinstance(x, jax.core.Tracer) and x.nbytes >= _MIN_TRACKED_BYTES
    }
    buffers = {_buffer_id(x): x.nbytes for x in list(_captured_by_jax.values())}
    stale = buffers.keys() - set(map(_buffer_id, large.values()))
    if sum(buffers[key] for key in stale) > _MAX_STALE_BYTES:
        _captured_by_jax.clear()
        jax.clear_caches()
    _captured_by_jax.update(large)


def _buffer_id(x: Array) -> int:
    return id(x) if isinstance(x, jax.Array) else int(np.asarray(x).ctypes.data)


def _digest(traced: Traced) -> str:
    places = range(len(traced.jaxpr.invars) - len(traced.captured))
    inputs = [*map(digest.of_array, traced.captured), *map(str, places)]
    return digest.of_jaxpr(traced.jaxpr, lambda callback: "", inputs)
