"""Digests of the user's host callbacks, by which checkpoints and clusters compare them.

A callback is identified by its code and the values that are bound into it. Each variable that it
reads has a separate digest, so that an error can name the one that differs.
"""

import contextlib
import functools
import os
import re
import sys
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from jaxrig._hardware import host_arrays
from jaxrig._jaxpr import digest
from jaxrig._jaxpr.key_arrays import key_bits
from jaxrig._jaxpr.reachability.introspection import SCALARS
from jaxrig._jaxpr.reachability.walk import Scope, Walk
from jaxrig._jaxpr.traversal import equations
from jaxrig._support import peers

PYTHON = sys.implementation.cache_tag
"""The Python version's tag, since another version compiles the same source to other bytecode."""

_SAMPLED_ELEMENTS = 2**16
_CLOCK_SLACK_SECONDS = 2


def any_in(jaxpr: Jaxpr) -> bool:
    return any("callback" in eqn.params for eqn in equations(jaxpr))


def of_users(jaxpr: Jaxpr) -> list[Any]:
    """Return a jaxpr's callbacks that have results, except those that raise Equinox's errors."""
    return [
        callback
        for eqn in equations(jaxpr)
        if eqn.outvars and (callback := getattr(eqn.params.get("callback"), "callback_func", None))
        if not raises_for_equinox(callback)
    ]


def raises_for_equinox(callback: Any) -> bool:
    return str(getattr(callback, "__module__", "")).startswith("equinox._errors")


def identity(callback: Any) -> str:
    """Return the digest of a callback's code, and of the values that are bound into it."""
    found = _leaf_digests(Walk(callback, scope=Scope.BOUND))
    return digest.join(sorted(f"{_unqualified(name)}={value}" for name, value in found))


def variables(callbacks: list[Any]) -> dict[str, str]:
    """Return a digest of each variable that the callbacks read, by its name in their code."""
    walks = (Walk(fn, scope=Scope.NAMED) for fn in callbacks)
    return _merge_by_name(pair for walk in walks for pair in _leaf_digests(walk))


def names(callbacks: list[Any]) -> set[str]:
    """Return the names of all that the callbacks read, including those that get no digest."""
    return {name for fn in callbacks for name, _ in Walk(fn, scope=Scope.NAMED).leaves}


def shared_variables(callbacks: list[Any]) -> dict[str, str]:
    """Return the digests of the variables on which the processes of a cluster must agree.

    They leave out what the callbacks write to, and what looks like this process's rank.
    """
    found: list[tuple[str, str]] = []
    for walk in (Walk(fn, scope=Scope.NAMED) for fn in callbacks):
        walk.leaves = [
            (name, leaf)
            for name, leaf in walk.leaves
            if walk.written.isdisjoint(re.findall(r"\w+", name)) and not _mentions(leaf, peers.rank)
        ]
        found += _leaf_digests(walk)
    return _merge_by_name(found)


def _merge_by_name(digests: Iterable[tuple[str, str]]) -> dict[str, str]:
    found: dict[str, set[str]] = {}
    for name, value in digests:
        found.setdefault(name, set()).add(value)
    return {name: digest.join(sorted(values))[:16] for name, values in found.items()}


def _unqualified(name: str) -> str:
    """Replace the name of a function's code by "code", since a function may be renamed or moved."""
    return "code" if name.endswith(f"({PYTHON})") else name


def _leaf_digests(walk: Walk) -> Iterator[tuple[str, str]]:
    """Yield the named digests of a walk's leaves. Checkpoints compare those of the same name."""
    for name, leaf in walk.leaves:
        with contextlib.suppress(ValueError, RuntimeError):  # a huge int, or a deleted array
            match leaf:
                case np.ndarray() | jax.Array():
                    yield from _array_digests(name, key_bits(leaf))
                case types.CodeType():
                    yield f"{leaf.co_qualname} ({PYTHON})", digest.of_constant(leaf)
                case ("library", str(function), *_):
                    yield f"{name}.__name__", function
                # `None` may stand for a value that is yet to be loaded.
                case _ if isinstance(leaf, SCALARS) and leaf is not None:
                    value = leaf.item() if isinstance(leaf, np.generic) else leaf
                    if not _is_specific_to_process(value):
                        yield name, repr(value)


def _array_digests(name: str, x: Any) -> Iterator[tuple[str, str]]:
    """Yield a digest of evenly spaced elements, and one of all unless the array is in a file."""
    if x.dtype.kind not in "biufc":
        yield name, digest.of_type(x)
        return
    picked = np.arange(0, x.size, max(1, x.size // _SAMPLED_ELEMENTS))
    yield name, digest.join([digest.of_type(x), digest.of_array(np.asarray(x).flat[picked])])
    if len(picked) < x.size and host_arrays.file_of(x) is None:
        yield f"{name}[...]", str(digest.checksum(np.asarray(x)))


def _is_specific_to_process(value: Any) -> bool:
    """Return whether a value looks like a path, this process's id, or a time during its life."""
    if not isinstance(value, float):
        return _mentions(value, os.getpid()) or (isinstance(value, str) and os.path.isabs(value))  # noqa: PTH117
    age = time.time() - _start_time() + _CLOCK_SLACK_SECONDS
    clocks = time.time(), time.monotonic(), time.perf_counter()
    return not value.is_integer() and any(now - age <= value <= now for now in clocks)


def _mentions(value: Any, number: int) -> bool:
    """Return whether a value is this number, or a string that contains it."""
    if isinstance(value, str):
        return str(number) in re.findall(r"\d+", value)
    return isinstance(value, int | np.integer) and bool(value == number)


@functools.cache
def _start_time() -> float:
    import psutil

    return float(psutil.Process().create_time())
