"""Calls a user's function on the host, to check a trace or to tell a bug from untraceable code."""

import contextlib
import dataclasses
import functools
import inspect
import linecache
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrig._compile import runners
from jaxrig._fitting.inputs.data_layout import DataLayout
from jaxrig._fitting.models.black_box import BlackBox
from jaxrig._fitting.models.functions import ArgumentLayout, UserFunction
from jaxrig._fitting.models.numpy_dispatch import NumPyDispatcher
from jaxrig._inputs import key_order
from jaxrig._jaxpr import source, untraceable
from jaxrig._jaxpr.reachability import bytecode
from jaxrig._jaxpr.reachability.walk import users_code
from jaxrig._jaxpr.traversal import prune, variables
from jaxrig._parallel.frozen import Frozen, numeric_leaves, without_static_leaves
from jaxrig._support.type_aliases import Array, PyTree

_CURVE_FIT = (
    "A model takes all its parameters as one argument, and then x: model(params, x). For a "
    "function f(x, a, b) that suits curve_fit, pass lambda p, x: f(x, *p), or with **p if p0 is a "
    "dict. Or call jaxrig.compat.curve_fit."
)
_NAMES_OF_PARAMS = ("p", "pars", "params", "parameters", "theta")
_IN_PLACE_OF_ZERO = 1e-3  # an amplitude of 0 would hide a part of the function from the check


class Example(NamedTuple):
    """Arguments with which a function may be called. Any of the arrays may be a tracer."""

    values: Array
    """The vector of all parameters."""
    args: tuple[PyTree, ...]


class _HostCall(NamedTuple):
    """A call of the function on the host, with its result."""

    values: np.ndarray
    arguments: ArgumentLayout
    leaves: list[Array]
    result: PyTree

    @property
    def args(self) -> tuple[PyTree, ...]:
        return self.arguments.on_host(self.leaves)


@dataclasses.dataclass(frozen=True)
class HostCheck:
    """Checks a function by calling it at the start of the fit. The call is made only if needed."""

    function: UserFunction
    args: tuple[PyTree, ...]
    examples: Callable[[], Iterable[Example]]
    bounds: tuple[Array, Array] | None

    @functools.cached_property
    def num_concrete(self) -> int:
        """The number of trailing arguments that are concrete, or 0 if those hold no array."""
        count = 0
        for arg in reversed(self.args):
            leaves = jax.tree.leaves(arg)
            if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in leaves):
                break
            count += 1
        return count if count and numeric_leaves(self.args[-count:]) else 0

    @functools.cached_property
    def call(self) -> _HostCall:
        """The first example's call that gives a finite number, or else the first that returns."""
        calls, errors = [], []
        for example in self.examples():
            try:
                calls.append(found := self._call(example))
            except Exception as error:
                errors.append(error)
                continue
            if any(np.isfinite(x).any() for x in jax.tree.leaves(found.result)):
                return found
        if not calls:
            raise errors[0]
        return calls[0]

    def _call(self, example: Example) -> _HostCall:
        leaves = [_concrete(x) for x in numeric_leaves(example.args)]
        values = np.clip(np.asarray(_concrete(example.values), float), *self._widest_bounds)

        def call(integer: type) -> _HostCall:
            arguments = ArgumentLayout.of(self.args, integer)
            result = self._evaluate(values, arguments.on_host(leaves))
            return _HostCall(values, arguments, leaves, result)

        if self.function.takes_floats and any(np.asarray(x).dtype.kind in "iu" for x in leaves):
            with contextlib.suppress(Exception):
                return call(float)
        return call(int)

    def raise_if_broken(self, tracing_error: Exception) -> None:
        """Raise the error that shows the function's bug, if it fails on the host too."""
        try:
            self.call  # noqa: B018
            return
        except Exception as on_host:
            needs_jax = isinstance(on_host, AttributeError) and on_host.name == "at"
            is_alike = line_of(on_host) == line_of(tracing_error)
            is_alike &= not (
                untraceable.cause_and_remedy(tracing_error) or isinstance(on_host, AttributeError)
            )
            error = tracing_error if needs_jax or is_alike else on_host
        if error is not tracing_error:
            error.__suppress_context__ = error.__context__ in (tracing_error, None)
        needed = _required_arguments(self.function.fn) if self.function.name == "model" else []
        if len(needed) > 2 or (len(needed) == 2 and needed[1].startswith("*")):
            raise TypeError(f"model failed with {error!r}. {_CURVE_FIT}") from error
        if len(needed) == 2 and needed[1] in _NAMES_OF_PARAMS:
            error.add_note("A model takes its parameters first, and then x: model(params, x).")
        if isinstance(error, TypeError) and "'str'" in str(error):
            error.add_note("If p0 is a dict, so are the parameters: a, b = p gives their names.")
        if getattr(self.function, "x_columns", ()):
            error.add_note("A data frame is a matrix here. For its columns, pass dict(table) as x.")
        with untraceable.explained(self.function.name):
            raise error

    def untrusted_line(self, found: Frozen) -> str:
        """Return the line at which a trace of the function cannot be trusted, or "" if it can."""
        if HostCheck not in (derived := found.computation.derived):
            derived[HostCheck] = self._caught_error(found.function) or self._disagreement(found)
        return derived[HostCheck]  # type: ignore[no-any-return]

    def _caught_error(self, function: UserFunction) -> str:
        """Return a line at which the function catches an error only when it is traced, or ""."""
        codes = users_code(self.function.fn)
        if not any(bytecode.names_in(code).catches_errors for code in codes):
            return ""
        lines = untraceable.errors_in(codes, lambda: function.trace(*self.args))
        try:
            if lines:
                values, args = self.call.values, self.call.args
                lines -= untraceable.errors_in(codes, lambda: self._evaluate(values, args))
        except Exception:  # it works only with JAX's arrays
            return ""
        return _with_code(min(lines)) if lines else ""

    def _disagreement(self, found: Frozen) -> str:
        """Compare a trace with the host's result. Return a line if they differ, or else "".

        A trace by JAX alone is compared only if it ignores the parameters, or indexes past an
        array's end.
        """
        function, jaxpr = found.function, found.computation.jaxpr
        if not isinstance(function.fn, NumPyDispatcher):
            params = jaxpr.invars[len(found.captured) :][: len(function.layout.shapes)]
            is_constant = prune(jaxpr.eqns, jaxpr.outvars)[1].keys().isdisjoint(params)
            if not (is_constant or _indexes_past_an_end(jaxpr, {*jaxpr.invars} - {*params})):
                return ""
            try:
                self.call  # noqa: B018
            except IndexError:
                raise
            except Exception:  # it works only with JAX's arrays
                return ""
        values, _, leaves, expected = self.call
        dtype = function.layout.vector_type.dtype
        if (values == 0).any():
            values = np.clip(np.where(values == 0, _IN_PLACE_OF_ZERO, values), *self._widest_bounds)
            expected = self._evaluate(values, self.call.args)
        given = function.layout.unravel(values.astype(dtype)), without_static_leaves(leaves)
        with jax.core.eval_context():
            result = runners.call_once(Frozen.__call__, found, *given)
        pairs = zip(*map(jax.tree.leaves, (result, expected)), strict=True)
        if all(_is_close(a, b, dtype) for a, b in pairs):
            return ""
        return f"{first_line(self.function.fn)}, which computes something else when it is traced"

    def black_box(self, line: str) -> BlackBox:
        """Return the function as a black box, with its noise measured at the start."""
        values, arguments, leaves, result = self.call
        facts = DataLayout.of(result), self.function.layout.vector_type.dtype
        bounds = tuple(tuple(side.tolist()) for side in self._widest_bounds)
        box = BlackBox(self.function, arguments, *facts, bounds, line)
        return box.with_noise(values, leaves, result)

    @functools.cached_property
    def _widest_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The widest of the bounds, which may have a row for each set."""
        count = len(self.function.layout.labels)
        if self.bounds is None or any(isinstance(x, jax.core.Tracer) for x in self.bounds):
            return np.full(count, -np.inf), np.full(count, np.inf)
        lower, upper = (np.asarray(side, float).reshape(-1, count) for side in self.bounds)
        return np.fmin.reduce(lower, initial=np.inf), np.fmax.reduce(upper, initial=-np.inf)

    def _evaluate(self, values: np.ndarray, args: tuple[PyTree, ...]) -> PyTree:
        with jax.core.eval_context(), np.errstate(all="ignore"):
            return key_order.map_leaves(np.asarray, self.function.on_host(values, args))


def _concrete(x: Array) -> Array:
    """Return an array as it is, or plausible numbers in place of a tracer."""
    if not isinstance(x, jax.core.Tracer):
        return x
    return np.linspace(0.5, 1, x.size).reshape(x.shape).astype(x.dtype)


def _is_close(found: np.ndarray, expected: np.ndarray, dtype: Any) -> bool:
    """Compare two results wherever the expected values are finite, which leaves out padding."""
    if found.shape != expected.shape:
        return False
    found, expected = found[is_finite := np.isfinite(expected)], expected[is_finite]
    share, sizes = float(np.finfo(dtype).eps) ** 0.5, np.abs(expected)
    least = share * np.median(sizes) + share**1.5 * sizes.max() if len(sizes) else 0
    return np.allclose(found, expected, rtol=share, atol=least)


def _indexes_past_an_end(jaxpr: Any, arrays: set[Any]) -> bool:
    """Return whether a jaxpr indexes one of these arrays at a constant that JAX would clamp."""
    numbers = {
        eqn.outvars[0]: eqn.invars[1].val
        for eqn in jaxpr.eqns
        if eqn.primitive.name == "select_n" and hasattr(eqn.invars[1], "val")
    }
    return any(
        not -size <= numbers.get(index, 0) < size
        for eqn in jaxpr.eqns
        if eqn.primitive.name == "dynamic_slice"
        and not {*variables(eqn.invars[:1])}.isdisjoint(arrays)
        for index, size in zip(eqn.invars[1:], eqn.invars[0].aval.shape, strict=True)
        if not hasattr(index, "val")
    )


def line_of(error: Exception) -> str | None:
    """Return the user's line at which an error arose, with its code."""
    line = untraceable.users_line(error)
    return line and _with_code(line)


def _with_code(line: source.Line) -> str:
    code = linecache.getline(line.file, line.number).strip()
    return f"{line}: {code}" if code else str(line)


def first_line(fn: Any) -> str:
    """Return the file and the line at which a function is defined."""
    code = next(iter(users_code(fn)), None)
    return f"{code.co_filename}:{code.co_firstlineno} in {code.co_name}" if code else repr(fn)


def _required_arguments(model: Callable[..., Array]) -> list[str]:
    """Return the positional arguments that have no default, such as `["x", "*p"]`."""
    try:
        parameters = inspect.signature(model).parameters.values()
    except ValueError:  # it is built in
        return []
    needed = (p for p in parameters if p.default is p.empty and p.kind <= p.VAR_POSITIONAL)
    return ["*" * (p.kind == p.VAR_POSITIONAL) + p.name for p in needed]
