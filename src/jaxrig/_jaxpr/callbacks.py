"""Identifies the user's host callbacks, in a form that holds from process to process."""

import contextlib
import functools
import os
import re
import sys
import time
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from jaxrig import _peers
from jaxrig._hardware import host_arrays
from jaxrig._jaxpr import digest
from jaxrig._jaxpr.key_arrays import key_bits
from jaxrig._jaxpr.reachable import SCALARS, Scope, Walk
from jaxrig._jaxpr.traversal import equations

PYTHON = sys.implementation.cache_tag
"""Another Python compiles the same source to other code."""

_SAMPLED_ELEMENTS = 2**16
_CLOCK_SLACK_SECONDS = 2


def any_in(jaxpr: Jaxpr) -> bool:
    return any("callback" in eqn.params for eqn in equations(jaxpr))


def of_users(jaxpr: Jaxpr) -> list[Any]:
    """The callbacks that give results. Equinox's only raise its errors."""
    return [
        callback
        for eqn in equations(jaxpr)
        if eqn.outvars and (callback := getattr(eqn.params.get("callback"), "callback_func", None))
        if not raises_for_equinox(callback)
    ]


def raises_for_equinox(callback: Any) -> bool:
    return str(getattr(callback, "__module__", "")).startswith("equinox._errors")


def identity(callback: Any) -> str:
    """The digest of a callback's code, and of the values that are bound into it."""
    found = _digests(Walk(callback, scope=Scope.BOUND))
    return digest.join(sorted(f"{_unqualified(name)}={value}" for name, value in found))


def variables(callbacks: list[Any]) -> dict[str, str]:
    """A digest of each variable that the callbacks read, by the name that their code gives it."""
    return _by_name(pair for fn in callbacks for pair in _digests(Walk(fn, scope=Scope.NAMED)))


def names(callbacks: list[Any]) -> set[str]:
    """The names of all that the callbacks read, including what `variables` leaves out."""
    return {name for fn in callbacks for name, _ in Walk(fn, scope=Scope.NAMED).leaves}


def shared_variables(callbacks: list[Any]) -> dict[str, str]:
    """Those `variables` on which the processes of a cluster must agree.

    That leaves out what the callbacks write to, and what looks like this process's rank.
    """
    found: list[tuple[str, str]] = []
    for walk in (Walk(fn, scope=Scope.NAMED) for fn in callbacks):
        walk.leaves = [
            (name, leaf)
            for name, leaf in walk.leaves
            if walk.written.isdisjoint(re.findall(r"\w+", name)) and not _shows(leaf, _peers.rank)
        ]
        found += _digests(walk)
    return _by_name(iter(found))


def _by_name(digests: Iterator[tuple[str, str]]) -> dict[str, str]:
    found: dict[str, set[str]] = {}
    for name, value in digests:
        found.setdefault(name, set()).add(value)
    return {name: digest.join(sorted(values))[:16] for name, values in found.items()}


def _unqualified(name: str) -> str:
    """A function may be renamed, or moved."""
    return "code" if name.endswith(f"({PYTHON})") else name


def _digests(walk: Walk) -> Iterator[tuple[str, str]]:
    """Stored checkpoints hold these, and compare those of the same name."""
    for name, leaf in walk.leaves:
        with contextlib.suppress(ValueError, RuntimeError):  # a huge int, or a deleted array
            match leaf:
                case np.ndarray() | jax.Array():
                    yield from _of_array(name, key_bits(leaf))
                case types.CodeType():
                    yield f"{leaf.co_qualname} ({PYTHON})", digest.of_constant(leaf)
                case ("library", str(function), *_):
                    yield f"{name}.__name__", function
                case _ if isinstance(leaf, SCALARS) and leaf is not None:  # None is not loaded yet
                    value = leaf.item() if isinstance(leaf, np.generic) else leaf
                    if not _is_of_this_run(value):
                        yield name, repr(value)


def _of_array(name: str, x: Any) -> Iterator[tuple[str, str]]:
    """A large array in a file is known only by evenly spaced elements."""
    if x.dtype.kind not in "biufc":
        yield name, digest.of_type(x)
        return
    picked = np.arange(0, x.size, max(1, x.size // _SAMPLED_ELEMENTS))
    yield name, digest.join([digest.of_type(x), digest.of_array(np.asarray(x).flat[picked])])
    if len(picked) < x.size and host_arrays.file_of(x) is None:
        yield f"{name}[...]", str(digest.checksum(np.asarray(x)))


def _is_of_this_run(value: Any) -> bool:
    """Whether it looks like a path, this process's number or a time in its life."""
    if not isinstance(value, float):
        return _shows(value, os.getpid()) or (isinstance(value, str) and os.path.isabs(value))  # noqa: PTH117
    age = time.time() - _start_time() + _CLOCK_SLACK_SECONDS
    clocks = time.time(), time.monotonic(), time.perf_counter()
    return not value.is_integer() and any(now - age <= value <= now for now in clocks)


def _shows(value: Any, number: int) -> bool:
    if isinstance(value, str):
        return str(number) in re.findall(r"\d+", value)
    return isinstance(value, int | np.integer) and bool(value == number)


@functools.cache
def _start_time() -> float:
    import psutil

    return float(psutil.Process().create_time())
