"""Explains why a user's function cannot be traced: at which line, and what to write instead."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any

import jax

from jaxrig._jaxpr import source
from jaxrig._support import tracebacks

_EXPLANATIONS: dict[Any, str] = {
    jax.errors.TracerBoolConversionError: (
        "chooses by a traced value with Python's if, and, or, min or max. Use jnp.where, "
        "jnp.minimum or jnp.maximum"
    ),
    (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError): (
        "gives a traced value to NumPy, SciPy or math, which JAX cannot differentiate. Use "
        "jax.numpy and jax.scipy, as in jnp.exp for np.exp"
    ),
}


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Replace a tracer error by one that gives the function's `name`, the line and the remedy."""
    try:
        yield
    except TypeError as error:
        if explanation := cause_and_remedy(error):
            place = f", at {line}," if (line := users_line(error)) else ""
            raise TypeError(f"{name}{place} {explanation}.") from error
        raise


def cause_and_remedy(error: Exception) -> str | None:
    """Return what a function did to cause this tracer error and how to fix it, or else `None`."""
    return next((text for kinds, text in _EXPLANATIONS.items() if isinstance(error, kinds)), None)


def users_line(error: Exception) -> source.Line | None:
    """Return the innermost line of an error's traceback that is in the user's code."""
    frames = traceback.extract_tb(error.__traceback__)[::-1]
    lines = (source.Line(f.filename, f.lineno or 0, f.name) for f in frames)
    return source.users_line(x for x in lines if tracebacks.is_users(x.file))


def errors_in(
    codes: Collection[CodeType],
    call: Callable[[], object],
    *,
    kinds: Any = BaseException,
    or_text: bool = False,
) -> set[source.Line]:
    """Make a call, and return the lines of `codes` at which errors arose, even caught ones.

    Only errors of these `kinds` count. With `or_text`, so does turning a tracer into text.
    """
    seen, before, codes = set(), sys.gettrace(), {x for code in codes for x in _with_nested(code)}

    def note(frame: FrameType | None) -> None:
        if frame and frame.f_code in codes:
            seen.add(source.Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))

    def watch(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and issubclass(kind := argument[0], kinds):
            if not issubclass(kind, StopIteration | GeneratorExit):
                note(frame)
        elif event == "call" and or_text and _formats_a_tracer(frame):
            note(frame.f_back)
        return watch if frame.f_code in codes else None

    sys.settrace(watch)
    try:
        call()
    finally:
        sys.settrace(before)
    return seen


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _formats_a_tracer(frame: FrameType) -> bool:
    is_formatting = frame.f_code.co_name in ("__format__", "__repr__", "__str__")
    return is_formatting and any(isinstance(x, jax.core.Tracer) for x in frame.f_locals.values())
