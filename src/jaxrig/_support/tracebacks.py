"""Telling the user's frames from those of libraries, and hiding jaxrig's own in tracebacks."""

import functools
import itertools
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import ParamSpec, TypeVar

from jaxrig._support import interrupts, jax_internals
from jaxrig._support.errors import JaxrigError

P = ParamSpec("P")
T = TypeVar("T")

# Listed by name, since the user's own code may be an installed package too.
FRAMEWORKS = (
    *("jax", "jaxlib", "jaxrig", "numpyro", "blackjax", "flax", "optax"),
    *("diffrax", "equinox", "jaxtyping", "lineax", "optimistix"),
)
_OTHER_LIBRARIES = ("numpy", "scipy", "filelock", "threadpoolctl", "tqdm")
_USAGE_ERRORS = (JaxrigError, TypeError, ValueError)


@functools.cache
def is_frameworks(file: str) -> bool:
    """Return whether a source file belongs to Python, to JAX, or to a library built on JAX."""
    path = Path(file)
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and not any(
        part.endswith("-packages") for part in path.parts
    )
    return is_standard or file.startswith("<frozen") or _is_in(file, *FRAMEWORKS)


def is_users(file: str) -> bool:
    return not (is_frameworks(file) or _is_in(file, *_OTHER_LIBRARIES))


def hide_frames(fn: Callable[P, T]) -> Callable[P, T]:
    """Wrap a public call, so that it can be interrupted safely and its tracebacks are short.

    `JAX_TRACEBACK_FILTERING=off` shows jaxrig's frames, as it does JAX's.
    """

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        interrupts.protect()
        try:
            return fn(*args, **kwargs)
        except (Exception, KeyboardInterrupt) as error:
            if interrupts.is_wrapped_interrupt(error):
                raise KeyboardInterrupt from None
            if jax_internals.option("jax_traceback_filtering") != "off":
                _shorten(error, set())
            raise

    return call


def _shorten(error: BaseException | None, seen: set[int]) -> None:
    """Filter the tracebacks of an error and of the errors chained to it, in place."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    for kept in reversed(_entries_to_show(error, entries)):
        entry = TracebackType(entry, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
    error.with_traceback(entry)
    _shorten(error.__cause__, seen)
    _shorten(error.__context__, seen)


def _entries_to_show(error: BaseException, entries: list[TracebackType]) -> list[TracebackType]:
    """Return the traceback entries that help the user.

    An error raised by neither the user's code nor an argument check may be a bug in jaxrig, so it
    keeps every entry.
    """
    if isinstance(error, KeyboardInterrupt):
        return [x for x in entries if is_users(_file(x))]
    if from_users := list(itertools.dropwhile(lambda x: not is_users(_file(x)), entries)):
        return [x for x in from_users if not _is_in(_file(x), "jaxrig")]
    is_usage_error = (
        entries and isinstance(error, _USAGE_ERRORS) and _is_in(_file(entries[-1]), "jaxrig")
    )
    return [] if is_usage_error else entries


def _file(entry: TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename


def _is_in(file: str, *packages: str) -> bool:
    folders = (f for name in packages for f in getattr(sys.modules.get(name), "__path__", ()))
    return any(map(Path(file).is_relative_to, folders))
