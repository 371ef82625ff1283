"""The public `find_nan`, and the parts of it that `map` uses under `debug_nans`."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrig._inputs import arrays, key_order, labels, trees
from jaxrig._jaxpr.reachability import changes
from jaxrig._jaxpr.reachability.walk import Walk
from jaxrig._nans import dataflow, diagnosis, flattening, hints, origins, recording, sites
from jaxrig._nans.dataflow import Index, Test
from jaxrig._nans.recording import Recording
from jaxrig._nans.replay import Frame, Place
from jaxrig._nans.report import NanReport, subscript
from jaxrig._support import jax_internals
from jaxrig._support.errors import NanError
from jaxrig._support.type_aliases import PyTree

_replays = itertools.count(1)


class Fault(NamedTuple):
    """An element of a result that is not finite."""

    leaf: int
    element: Index
    test: Test
    name: str
    """The element as the user would write it, such as `result['flux'][3]`."""

    def report(self, **fields: Any) -> NanReport:
        return NanReport("nan" if self.test is dataflow.is_nan else "inf", self.name, **fields)


def find_nan(
    fn: Callable[..., PyTree],
    args: Sequence[PyTree] = (),
    kwargs: Mapping[str, PyTree] | None = None,
    *,
    infs: bool = False,
) -> NanReport | None:
    """Call `fn(*args, **kwargs)`, and if its result holds a NaN, say where that began.

    A NaN that never reaches the result, such as one that `where` masks, is not blamed.

    Args:
        fn: a function written with `jax.numpy`, jitted or not. It may branch on values, mask
            arrays and call `float`. For a gradient, pass `jax.grad(f)`.
        args: its arguments. Arrays and floats become JAX's arrays; ints, bools and strings do not.
        kwargs: its keyword arguments, likewise.
        infs: whether to follow an infinity, if the result holds one and no NaN.

    Returns:
        The report, or `None` if the result is clean.

    Examples:
        >>> entropy = lambda p: -jnp.sum(p * jnp.log(p))
        >>> report = jaxrig.find_nan(entropy, (jnp.array([0.7, 0.4, -0.1]),))
        >>> report.primitive, report.index
        ('log', (2,))
    """
    if not callable(fn):
        raise TypeError(
            f"fn is a {type(fn).__name__}, not a function. Write find_nan(f, (x,)) for f(x)."
        )
    given = {"args": trees.as_args(args), "kwargs": dict(kwargs or {})}
    given = {name: trees.with_columns(value, name) for name, value in given.items()}
    labels.check({}, given)
    if jax_internals.is_transforming():
        raise ValueError(
            "find_nan cannot run under jit, grad or vmap, because it needs concrete values. "
            "Move it outside, and give it the transformed function."
        )
    before = changes.state(walk := Walk(fn, given))
    with unchecked():
        call, inputs, names = _as_function_of_arrays(fn, given)
        try:
            result = call(*inputs)
        except ValueError:  # NumPyro refuses a bad concrete value that it takes when compiled
            result = jax.jit(call)(*inputs)
    bad = first_fault(result, [dataflow.is_nan, dataflow.is_inf] if infs else [dataflow.is_nan])
    if bad is None:
        return None
    # A function that keeps what it computes, as in a list of losses, must not be left with tracers.
    has_changed = bool(walk.written) if before is None else changes.state(Walk(fn, given)) != before
    return explain(call, inputs, names, bad, prefers_recording=has_changed or walk.has_append_only)


def first_fault(result: Any, tests: Sequence[Test]) -> Fault | None:
    """Return the first element of a result that passes a test, trying the tests in order."""
    for test in tests:
        for leaf, (path, y) in enumerate(jax.tree.leaves_with_path(result)):
            if _is_traced(y) and dataflow.is_float(y) and (bad := test(np.asarray(y))).any():
                element = tuple(map(int, np.unravel_index(np.argmax(bad), bad.shape)))
                name = f"result{jax.tree_util.keystr(path)}{subscript(element)}"
                return Fault(leaf, element, test, name)
    return None


def explain(
    call: Callable[..., Any],
    inputs: Sequence[Any],
    names: Sequence[str],
    bad: Fault,
    *,
    prefers_recording: bool = False,
) -> NanReport:
    """Replay `call(*inputs)`, whose result is known to have this bad element, and report on it.

    The call is traced, or recorded if that fails. `prefers_recording` reverses that order.
    """

    def bad_leaf(*inputs: Any) -> Any:
        return jax.tree.leaves(call(*inputs))[bad.leaf]

    def program(is_recorded: bool) -> tuple[Recording, list[sites.Site]]:
        with origins.replaying(next(_replays)), sites.labelled() as known_sites:
            if is_recorded:
                return recording.record(bad_leaf, inputs), known_sites
            return Recording(jax.make_jaxpr(bad_leaf)(*inputs), []), known_sites

    with unchecked(), jax.disable_jit(False):
        is_recorded = prefers_recording
        try:
            recorded, known_sites = program(is_recorded)
        except Exception:  # a function that needs concrete values can fail with any error
            recorded, known_sites = program(is_recorded := not is_recorded)
        with jax.set_mesh(None):
            inputs = list(map(flattening.gathered, inputs))
            flat = flattening.flatten(recorded.closed, inputs, [site.line for site in known_sites])
            # Compiled and eager code round differently, and either may have given the result.
            for is_compiled in (False,) if is_recorded else (True, False):
                frame = Frame(flat, is_compiled, flat.closed, inputs)
                start = Place(frame, flat.closed.jaxpr.outvars[0], bad.element)
                start = recording.skip_untraced_steps(start, bad.test) if is_recorded else start
                if report := diagnosis.diagnose(start, bad.test, names, known_sites):
                    report = recorded.with_outside_cause(report) if is_recorded else report
                    return dataclasses.replace(report, kind=bad.report().kind, result=bad.name)
    return bad.report(reproduced=False, hint=hints.NOT_REPRODUCED)


def as_error(report: NanReport) -> NanError:
    """Return an error whose cause has a traceback to the blamed line, which editors can open."""
    error = NanError(report)
    if report.file and report.line:
        code = compile("here()", report.file, "eval").replace(co_name=report.function or "")
        frame = eval(code, {"here": sys._getframe})
        traceback = types.TracebackType(None, frame, -1, report.line)
        error.__cause__ = FloatingPointError("It began here.").with_traceback(traceback)
    return error


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def _is_traced(x: Any) -> bool:
    if isinstance(x, jax.Array | float | complex):
        return True
    return arrays.is_numeric(x) and not isinstance(x, int) and arrays.holds_numbers(x)


def _as_function_of_arrays(
    fn: Callable[..., Any], arguments: dict[str, Any]
) -> tuple[Callable[..., Any], list[Any], list[str]]:
    """Return `fn` as a function of its traced leaves, those leaves, and their names."""
    leaves, structure = jax.tree.flatten_with_path(arguments)
    traced = {i: (path, x) for i, (path, x) in enumerate(leaves) if _is_traced(x)}

    def call(*inputs: Any) -> Any:
        given = dict(zip(traced, inputs, strict=True))
        whole = jax.tree.unflatten(structure, (given.get(i, x) for i, (_, x) in enumerate(leaves)))
        whole = key_order.restore(whole, key_order.of(arguments))
        return fn(*whole["args"], **whole["kwargs"])

    names = [path[0].key + jax.tree_util.keystr(path[1:]) for path, _ in traced.values()]
    inputs = [_as_array(x, name) for (_, x), name in zip(traced.values(), names, strict=True)]
    return call, inputs, names


def _as_array(x: Any, name: str) -> jax.Array:
    """Convert a leaf to a JAX array, so that NumPy does none of the function's arithmetic."""
    if not isinstance(x, jax.Array | float | complex):
        x = arrays.in_native_order(arrays.as_array(x, name))
    return jax.numpy.asarray(x)
