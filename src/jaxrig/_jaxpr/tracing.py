"""Traces a function as it is now, and keeps the trace for as long as nothing that it reads changes.

JAX keeps traces too, of each jitted helper and loop body, and never notices a changed global. So
they are traced under a *revision*, which is part of the key of JAX's caches.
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

from jaxrig import _jax_internals
from jaxrig._config import state as settings
from jaxrig._hardware import host_arrays
from jaxrig._jaxpr import callbacks, changes, constants, digest
from jaxrig._jaxpr.reachable import Walk
from jaxrig._jaxpr.traversal import Array, equations, has_rules, inline, with_rules_under

T = TypeVar("T")

_MOST_TRACES = 256
_MOST_KEPT_BYTES = 2**28  # that traces have captured, apart from the latest two
_MOST_STRANDED_BYTES = 2**30  # that JAX's traces of earlier revisions have captured
_NOTABLE_BYTES = 2**20
_MOST_REPEATS = 20  # of a trace that draws, since two tosses of a coin may agree

_revision = jax.make_user_context(default_value=None)


class Traced(NamedTuple):
    jaxpr: Jaxpr
    """Its calls are inlined. It takes the captured arrays, and then the function's own inputs."""
    captured: list[Array]
    """Later writes to the user's arrays do not reach these."""
    is_known: bool
    """Whether the walk saw all that the function reads."""
    tested_kinds: set[str] | None
    """The kinds of number that the user's code tests for, or `None` if it ran no such code."""


class _Entry(NamedTuple):
    value: Any
    captured_bytes: int
    identities: list[int] | None
    """The objects that its callbacks and custom derivatives refer to, if it has any."""
    owner: weakref.ref[Any] | None
    """When the user's function goes, so do the arrays that it captured."""


class _Traces:
    """The latest traces, which JAX clears with its own caches."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, key: Hashable, walk: Walk) -> Any:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._entries[key] = entry
        return entry.value if entry.identities in (None, walk.identities) else None

    def put(self, key: Hashable, walk: Walk, traced: Traced, value: Any) -> None:
        is_live = callbacks.any_in(traced.jaxpr) or any(map(has_rules, equations(traced.jaxpr)))
        identities = walk.identities if is_live else None
        owner = None
        if traced.captured:
            with contextlib.suppress(TypeError):  # there is none, or it has no weak references
                owner = weakref.ref(walk.owner, lambda _: self._entries.pop(key, None))
        self._entries[key] = _Entry(
            value, sum(x.nbytes for x in traced.captured), identities, owner
        )
        total = 0
        for age, (old, entry) in enumerate(reversed(list(self._entries.items()))):
            total += entry.captured_bytes * (age >= 2)
            if age >= _MOST_TRACES or (total > _MOST_KEPT_BYTES and entry.captured_bytes):
                self._entries.pop(old, None)

    def cache_clear(self) -> None:
        self._entries.clear()


_traces = _Traces()
jax.extend.backend.register_backend_cache(_traces, "jaxrig's traces")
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
    """Return `build` of the trace of `call` on these types, from an earlier call if that holds.

    `reads` is the user's function, and then whatever else `call` reads that can change. `key` holds
    the rest. With `refuses_draws`, a function that draws random numbers outside JAX is an error.
    """
    walk = Walk(*reads)
    ours = settings.current("compiler_tuning"), settings.current("deterministic")  # nested calls'
    key = key, types, _jax_internals.trace_context(), ours
    state = None if _jax_internals.option("jax_disable_jit") else changes.state(walk)
    if state is not None and (kept := _traces.get((key, state), walk)) is not None:
        return kept  # type: ignore[no-any-return]

    before = _states_of_generators(walk)
    traced = _trace(call, types, walk)
    may_draw = walk.may_draw or _states_of_generators(walk) != before
    if refuses_draws and may_draw and _differs_again(traced, call, types, walk):
        raise ValueError(
            "The function draws random numbers from NumPy, SciPy or Python. It is traced only "
            "once, so every item would get the same draws. Draw with jax.random from a key, as "
            "jaxrig.replicate gives one, or draw beforehand and pass the numbers in."
        )
    value = build(traced)
    has_tracers = any(isinstance(x, jax.core.Tracer) for x in traced.captured)
    if state is not None and not (may_draw or has_tracers):
        after = changes.state(later := Walk(*reads))  # the function may have changed what it reads
        if after is not None and changes.has_only_grown(walk, state, after):
            _traces.put((key, after), later, traced, value)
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
        jaxpr = with_rules_under(jaxpr, functools.partial(_revision, revision))
    jaxpr = constants.copied(jaxpr, (leaf for _, leaf in walk.leaves))
    snapshots = list(map(host_arrays.snapshot, captured))
    tested = None if walk.owner is None else walk.tested_kinds
    return Traced(jaxpr, snapshots, walk.is_complete, tested)


def _named_after(fn: Any, call: Callable[..., T]) -> Callable[..., T]:
    """A new function, of which JAX has no trace, and which its errors name as they would `fn`."""

    def named(*inputs: Any) -> T:
        return call(*inputs)

    vars(named).update(
        __signature__=inspect.signature(call), __wrapped__=call if fn is None else fn
    )
    return named


def _states_of_generators(walk: Walk) -> bytes:
    """Of those that it reaches, and of the global ones, from which any library may draw."""
    known = [x for x in walk.generators if not isinstance(x, random.SystemRandom)]
    return pickle.dumps([np.random.get_state(), random.getstate(), known])


def _differs_again(
    first: Traced, call: Callable[..., Sequence[Array]], types: tuple[Any, ...], walk: Walk
) -> bool:
    """Whether a later trace differs from the first. A function may draw once and keep the draws."""
    for _ in range(_MOST_REPEATS):
        before = _states_of_generators(walk)
        if _digest(_trace(call, types, walk)) != _digest(first):
            return True
        if _states_of_generators(walk) == before:
            break
    return False


def _free_earlier_revisions(captured: list[Array]) -> None:
    """JAX keeps a trace for each revision with the arrays that it captured, and drops only all."""
    large = {
        id(x): x
        for x in captured
        if not isinstance(x, jax.core.Tracer) and x.nbytes >= _NOTABLE_BYTES
    }
    buffers = {_buffer(x): x.nbytes for x in list(_captured_by_jax.values())}
    stranded = buffers.keys() - set(map(_buffer, large.values()))
    if sum(buffers[key] for key in stranded) > _MOST_STRANDED_BYTES:
        _captured_by_jax.clear()
        jax.clear_caches()
    _captured_by_jax.update(large)


def _buffer(x: Array) -> int:
    return id(x) if isinstance(x, jax.Array) else int(np.asarray(x).ctypes.data)


def _digest(traced: Traced) -> str:
    places = range(len(traced.jaxpr.invars) - len(traced.captured))
    inputs = [*map(digest.of_array, traced.captured), *map(str, places)]
    return digest.of_jaxpr(traced.jaxpr, lambda callback: "", inputs)
