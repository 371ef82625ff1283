"""The user's host callbacks in a jaxpr, and the variables that they read, as far as can be seen."""

import contextlib
import functools
import itertools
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

from jaxrig._jaxpr import digest
from jaxrig._jaxpr.key_arrays import key_bits
from jaxrig._jaxpr.traversal import equations
from jaxrig._tracebacks import is_frameworks

# These keep a look quick enough to take once a second.
_DEEPEST = 8
_MOST_ENTRIES = 256
_MOST_VARIABLES = 4096
_MOST_ELEMENTS = 2**16

_CLOCK_SLACK_SECONDS = 2
_NUMBERS = (int, float, complex, np.number, np.bool_)

Digests = Iterator[tuple[str, str]]
"""Variables, named as the user's code would name them, each with the digest of its value."""


def of_users(jaxpr: Jaxpr) -> list[Any]:
    """Those that give results. Equinox's only raise its errors."""
    return [
        callback
        for eqn in equations(jaxpr)
        if eqn.outvars and (callback := getattr(eqn.params.get("callback"), "callback_func", None))
        if not str(getattr(callback, "__module__", "")).startswith("equinox._errors")
    ]


def variables(callbacks: list[Any]) -> dict[str, str]:
    """A digest of each. Stored checkpoints hold them, and compare those of the same name."""
    found: dict[str, set[str]] = {}
    for callback in callbacks:
        for name, value in itertools.islice(_look("callback", callback, (), ()), _MOST_VARIABLES):
            found.setdefault(name, set()).add(value)
    return {name: digest.join(sorted(values))[:16] for name, values in found.items()}


def _look(name: str, value: Any, words: tuple[str, ...], path: tuple[int, ...]) -> Digests:
    """`words` are the names and strings in the code that reads `value`."""
    if id(value) not in path and len(path) <= _DEEPEST:
        with contextlib.suppress(Exception):  # an object may answer a look in any way it likes
            yield from _digests(name, value, words, path)


def _digests(name: str, value: Any, words: tuple[str, ...], path: tuple[int, ...]) -> Digests:
    if isinstance(value, (str, bytes, *_NUMBERS)):
        value = value.item() if isinstance(value, np.generic) else value
        if not _is_of_this_run(value):
            yield name, repr(value)
    elif isinstance(value, np.ndarray | jax.Array):
        yield name, _of_array(value)
    else:
        if isinstance(value, list | tuple):
            yield f"len({name})", str(len(value))
        if code := _users_code(value.func if isinstance(value, functools.partial) else value):
            words = tuple(_words(code))
            # Another Python compiles the same source otherwise.
            yield f"{code.co_qualname} ({sys.implementation.cache_tag})", digest.of_callback(code)
        for part, inner in _parts(name, value, words):
            yield from _look(part, inner, words, (*path, id(value)))


def _is_of_this_run(value: Any) -> bool:
    """Whether it looks like a path, this process's number or a time in its life."""
    if isinstance(value, str):
        return os.path.isabs(value) or str(os.getpid()) in re.findall(r"\d+", value)  # noqa: PTH117
    if not isinstance(value, float):
        return bool(value == os.getpid())
    age = time.time() - _start_time() + _CLOCK_SLACK_SECONDS
    clocks = time.time(), time.monotonic(), time.perf_counter()
    return not value.is_integer() and any(now - age <= value <= now for now in clocks)


@functools.cache
def _start_time() -> float:
    import psutil

    return float(psutil.Process().create_time())


def _parts(name: str, value: Any, words: tuple[str, ...]) -> list[tuple[str, Any]]:
    match value:
        case types.FunctionType():
            return _of_function(value, words)
        case types.MethodType():
            return [(name, value.__func__), *_attributes("self", value.__self__, _words_of(value))]
        case functools.partial():
            bound = [(f"{name}.args", value.args), *value.keywords.items()]
            return [(name, value.func), *bound]
        case dict():
            keys = [key for key in words if key in value] or itertools.islice(value, _MOST_ENTRIES)
            return [(f"{name}[{key!r}]", value[key]) for key in keys if isinstance(key, str | int)]
        case list() | tuple() if not hasattr(value, "_fields"):
            return [(f"{name}[{i}]", x) for i, x in enumerate(value[:_MOST_ENTRIES])]
        case tuple():
            return [(f"{name}.{key}", x) for key, x in value._asdict().items()]  # type: ignore[attr-defined]
    return _attributes(name, value, ("__call__", *words))


def _of_function(function: types.FunctionType, words: tuple[str, ...]) -> list[tuple[str, Any]]:
    code = function.__code__
    cells = dict(zip(code.co_freevars, map(_contents, function.__closure__ or ()), strict=True))
    if not _users_code(function):  # it may wrap one of the user's
        return [(name, value) for name, value in cells.items() if callable(value)]
    names = code.co_varnames[: code.co_argcount]
    defaults = zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)
    read = {word: function.__globals__[word] for word in words if word in function.__globals__}
    return [*(read | cells | dict(defaults) | (function.__kwdefaults__ or {})).items()]


def _attributes(name: str, owner: Any, words: tuple[str, ...]) -> list[tuple[str, Any]]:
    """Those that the code names. No property is run, and no library is entered."""
    is_module = isinstance(owner, types.ModuleType)
    if is_module and (hasattr(owner, "__path__") or _is_library(vars(owner).get("__file__", ""))):
        return []
    found = {}
    for word in words:
        if word in (own := getattr(owner, "__dict__", {})):
            found[word] = own[word]
        elif _users_code(shared := getattr(type(owner), word, None)):
            found[word] = types.MethodType(shared, owner)  # type: ignore[arg-type]
        elif isinstance(shared, _NUMBERS):
            found[word] = shared
    return [(f"{name}.{word}", value) for word, value in found.items()]


def _users_code(value: Any) -> types.CodeType | None:
    is_function = isinstance(value, types.FunctionType)
    return value.__code__ if is_function and not _is_library(value.__code__.co_filename) else None


def _is_library(file: str) -> bool:
    return is_frameworks(file) or "site-packages" in file or "dist-packages" in file


def _words_of(method: types.MethodType) -> tuple[str, ...]:
    return tuple(_words(code)) if (code := _users_code(method.__func__)) else ()


def _words(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, types.CodeType):
            yield from _words(constant)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None


def _of_array(x: Any) -> str:
    """A large one is known by evenly spaced elements."""
    if isinstance(x, jax.core.Tracer):
        return digest.of_type(x)
    x = key_bits(x)
    if x.dtype.kind not in "biufc":
        return digest.of_type(x)
    picked = np.arange(0, x.size, max(1, x.size // _MOST_ELEMENTS))
    return digest.join([digest.of_type(x), digest.of_array(np.asarray(x).flat[picked])])
