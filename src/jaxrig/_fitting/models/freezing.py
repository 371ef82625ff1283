"""Freezes a user's function by the first of these methods that works.

1. JAX traces it.
2. It is traced through NumPy's dispatch protocols.
3. The same, with the data that all fits share as constants. That allows `np.asarray(x)`.
4. It is called on the host, as a black box.

A trace of the second or third kind is used only if it gives what NumPy gives at the start. No trace
is used if the function has caught an error that only tracing raises.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxrig._fitting.models import black_box
from jaxrig._fitting.models.black_box import BlackBox
from jaxrig._fitting.models.functions import UserFunction
from jaxrig._fitting.models.host_check import Example, HostCheck, first_line, line_of
from jaxrig._fitting.models.numpy_dispatch import NumPyDispatcher
from jaxrig._jaxpr.reachability import changes
from jaxrig._jaxpr.reachability.walk import Walk
from jaxrig._parallel import frozen
from jaxrig._parallel.frozen import Frozen
from jaxrig._support import jax_internals
from jaxrig._support.errors import JaxrigError
from jaxrig._support.type_aliases import Array, PyTree

Kind: TypeAlias = Literal["jax", "numpy", "black box"]

_NOT_TRACING_ERRORS = (JaxrigError, MemoryError, Warning)
_MAX_CACHED = 64


class _Fallback(NamedTuple):
    """How far down the list of methods a function that JAX cannot trace has had to go."""

    failures: int
    """How many of the two traces through NumPy have failed."""
    line: str
    """The line of code at which the last trace failed."""


def freeze(
    function: UserFunction,
    args: tuple[PyTree, ...],
    examples: Callable[[], Iterable[Example]],
    bounds: tuple[Array, Array] | None = None,
) -> Frozen:
    """Freeze `function(params, *args)`.

    Types stand in `args` for the arrays that differ from fit to fit, which come first. If the
    function must be called on the host, it has to work on one of the `examples`.
    """
    fn: Any = function.fn
    known = _known_fallbacks(getattr(fn, "__code__", fn.__class__))
    before = known.get(_key(function, args)) if known else None
    check = HostCheck(function, args, examples, bounds)
    if before is None:
        try:
            found = function.freeze(*args)
        except Exception as error:
            if isinstance(error, _NOT_TRACING_ERRORS) or "_promotion" in str(
                error
            ):  # a strict setting
                raise
            check.raise_if_broken(error)
        else:
            if not check.untrusted_line(found):
                return found

    found, fallback = _without_jax(check, before or _Fallback(0, ""))
    if fallback != before and (key := _key(function, args)) is not None:
        if len(known) >= _MAX_CACHED:
            known.clear()
        known[key] = fallback
    return found


def _without_jax(check: HostCheck, fallback: _Fallback) -> tuple[Frozen, _Fallback]:
    """Try the methods after the first, skipping those that are known to fail."""
    function, (failures, line) = check.function, fallback
    for has_constants in (False, True)[failures : 1 + bool(check.num_concrete)]:
        constants = check.call.args[-check.num_concrete :] if has_constants else ()
        dispatching = dataclasses.replace(function, fn=NumPyDispatcher(function.fn, constants))
        try:
            found = dispatching.freeze(*check.args)
            if not (line := check.untrusted_line(found)):
                return found, _Fallback(failures, line)
        except Exception as error:
            line = line_of(error) or first_line(function.fn)
        failures += 1
    box = check.black_box(line)
    return frozen.freeze(box, function.layout.types, *check.args), _Fallback(failures, line)


def as_given(fn: Frozen) -> Any:
    """Return the `UserFunction` that was frozen, without the wrappers that freezing added."""
    function = fn.function.function if isinstance(fn.function, BlackBox) else fn.function
    if isinstance(function.fn, NumPyDispatcher):
        return dataclasses.replace(function, fn=function.fn.fn)
    return function


def kind_of(fn: Frozen) -> tuple[Kind, str | None]:
    """Return how a function was frozen, and for a black box the line that could not be traced."""
    if box := black_box.of(fn):
        return "black box", box.line
    return "numpy" if isinstance(fn.function.fn, NumPyDispatcher) else "jax", None


@functools.lru_cache(256)
def _known_fallbacks(code: Any) -> dict[Hashable, _Fallback]:
    """Return the cache for the untraceable functions with this code, which skips failed traces."""
    return {}


def _key(function: UserFunction, args: tuple[PyTree, ...]) -> Any:
    """Return a cache key for all that the function reads, or `None` if that cannot be known.

    It leaves out the variables that the function also writes, such as a count of its calls.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(args)
    types = tuple((np.shape(x), type(x)) for x in leaves if frozen.is_array(x))
    walk = Walk(function, *(x for x in leaves if not frozen.is_array(x)))
    if (state := changes.state(walk)) is None:
        return None
    if walk.written:
        state = tuple(x for x in state if walk.written.isdisjoint(re.findall(r"\w+", x[0])))
    return state, structure, types, jax_internals.trace_context()
