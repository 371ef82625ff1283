"""Refuses a function whose trace is wrong because it swallows the error that a tracer causes.

An `except Exception` around `math.log(x)` also catches JAX's error for a traced `x`, so the trace
holds only the handler's result. Code that names one of JAX's errors catches it on purpose, and is
trusted. So is an installed package, which its user could not mend.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

import jax

from jaxrig._jaxpr import untraceable
from jaxrig._jaxpr.reachability import bytecode, ownership
from jaxrig._jaxpr.reachability.walk import users_code

_TRACER_ERRORS = jax.errors.JAXTypeError, jax.errors.JAXIndexError


def refuse(fn: Any, trace: Callable[[], object]) -> None:
    """Raise a `TypeError` if `fn` swallows a tracer's error while `trace` traces it."""
    codes = [code for code in users_code(fn) if _may_swallow_errors(code)]
    if codes and (lines := untraceable.errors_in(codes, trace, kinds=_TRACER_ERRORS)):
        raise TypeError(
            f"The function, at {min(lines)}, catches the error that JAX raises when a traced value "
            "goes to NumPy, math or an if, so it would always take its except branch. Write that "
            "line with jax.numpy. If that branch is meant for tracers, catch "
            "jax.errors.JAXTypeError there."
        )


def _may_swallow_errors(code: CodeType) -> bool:
    names = bytecode.names_in(code)
    names_jaxs_error = any(
        name.endswith("Error") and hasattr(jax.errors, name) for name in names.read
    )
    return names.catches_errors and not (
        names_jaxs_error or ownership.is_installed(code.co_filename)
    )
