"""Makes a jaxpr of a function that cannot be traced, by recording its operations as it runs.

The function sees ordinary arrays, so it may branch on them, mask them, or leave JAX. To follow a
NaN through Python or NumPy, each NaN is *tagged*: its payload bits, which arithmetic carries along,
are set to the number of the array that held it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive

from jaxrig._jaxpr.reachability.walk import Walk
from jaxrig._jaxpr.source import Line, frames_here, users_line
from jaxrig._nans import dataflow, diagnosis, hints, replay
from jaxrig._nans.dataflow import Test
from jaxrig._nans.replay import Place
from jaxrig._nans.report import NanReport
from jaxrig._support.tracebacks import is_users
from jaxrig._support.type_aliases import Array

# A tag fills a float32's payload. It takes the highest bits of a float64's, which a cast preserves.
_TAG_BITS = 22

with jax.core.eval_context(), jax.extend.core.take_current_trace() as _eager:
    _EagerTrace: Any = type(_eager)


class Recording(NamedTuple):
    """The jaxpr of one call, with what is known of the NaNs that NumPy made during it."""

    closed: ClosedJaxpr
    """A jaxpr that gives the chosen leaf of the result, and then each non-finite array by tag."""
    numpy_lines: list[Line]
    """The user's lines at which NumPy made a NaN, unless the function could reach one already."""

    def with_outside_cause(self, report: NanReport) -> NanReport:
        """If no recorded operation made the NaN, blame NumPy's line, where there is just one."""
        if report.primitive or report.argument not in (None, diagnosis.CAPTURED):
            return report
        if len(self.numpy_lines) == 1 and report.kind == "nan":
            fields = diagnosis.fields_of_line(self.numpy_lines[0])
            return NanReport("nan", primitive="numpy", **fields, hint=hints.NUMPY)
        return report if report.file else dataclasses.replace(report, hint=hints.OUTSIDE)


class _Recorder(_EagerTrace):  # type: ignore[misc]
    """A JAX trace that runs each operation eagerly, and stages it into a jaxpr as well."""

    def __init__(self, staging: Any) -> None:
        super().__init__()
        self._staging = staging
        # By `id`: each array, kept alive so that its id is not reused, and its tracer.
        self._tracers: dict[int, tuple[Array, Array]] = {}
        self.non_finite: list[Array] = []

    def note(self, value: Array, tracer: Array) -> Array:
        """Tag an array's NaNs, and remember the tracer that stands for it."""
        if isinstance(value, jax.Array) and _is_non_finite(value):
            self.non_finite.append(tracer)
            value = _tagged(value, len(self.non_finite))
        self._tracers[id(value)] = value, tracer
        return value

    def tracer_of(self, value: Array) -> Array:
        return self._tracers.get(id(value), (None, value))[1]

    def process_primitive(self, primitive: Primitive, args: Any, params: Any, /) -> Any:
        with jax.extend.core.set_current_trace(self._staging):
            tracers = primitive.bind(*map(self.tracer_of, args), **params)
        with jax.core.eval_context():
            results = primitive.bind(*args, **params)
            if primitive.multiple_results:
                return list(map(self.note, results, tracers))
            return self.note(results, tracers)

    def process_custom_jvp_call(self, _: Any, fun: Any, jvp: Any, args: Any, /, **__: Any) -> Any:
        return self._enter(fun, args)

    def process_custom_vjp_call(
        self, _: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **__: Any
    ) -> Any:
        return self._enter(fun, args)

    def _enter(self, fun: Any, args: Any) -> Any:
        with jax.extend.core.set_current_trace(self):
            return fun.call_wrapped(*args)


def record(fn: Callable[..., Array], inputs: Sequence[Array]) -> Recording:
    """Run and record `fn(*inputs)`, which returns one number or array of any library."""
    lines: dict[Line | None, None] = {}

    def note_line(*_: Any) -> None:
        lines[users_line(x for x in frames_here() if is_users(x.file))] = None

    def staged(*tracers: Array) -> list[Array]:
        with jax.extend.core.take_current_trace() as staging, jax.core.eval_context():
            recorder = _Recorder(staging)
            given = list(map(recorder.note, map(jnp.asarray, inputs), tracers))
        with (
            jax.extend.core.set_current_trace(recorder),
            np.errstate(invalid="call", call=note_line),
        ):
            result = fn(*given)
        result = result if isinstance(result, jax.Array) else np.asarray(result)
        return [recorder.tracer_of(result), *recorder.non_finite]

    had_nan = any(_holds_nan(leaf) for _, leaf in Walk(fn).leaves)
    closed = jax.make_jaxpr(staged)(*inputs)
    return Recording(closed, [] if had_nan else list(filter(None, lines)))


def _holds_nan(leaf: Any) -> bool:
    is_array = isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, np.inexact)
    return (is_array or isinstance(leaf, float)) and bool(np.isnan(leaf).any())


def skip_untraced_steps(start: Place, test: Test) -> Place:
    """Follow an element back across each stretch that its value spent outside JAX, by its tags.

    Returns the place from which the last stretch of its lineage, inside JAX, can be followed.
    """
    frame, non_finite = start.frame, start.frame.closed.jaxpr.outvars
    latest = len(non_finite)
    while (lineage := replay.follow(start, test)) and lineage.end.eqn is None:
        tags = [_tag_of(lineage.end.value)]
        if (
            test is dataflow.is_inf and not lineage.steps
        ):  # an infinity has no tag, so take the latest
            tags = list(reversed(range(latest)))
        marks = (
            (tag, test(np.asarray(frame.read(non_finite[tag])))) for tag in tags if 0 < tag < latest
        )
        latest, holds = next((pair for pair in marks if pair[1].any()), (0, None))
        if holds is None:
            break
        element = lineage.end.element
        if holds.shape != np.shape(lineage.end.frame.read(lineage.end.atom)) or not holds[element]:
            element = tuple(map(int, np.argwhere(holds)[0]))
        start = Place(frame, non_finite[latest], element)
    return start


def _tag_of(value: Any) -> int:
    """Return the tag of a NaN, or 0 if it has none."""
    parts = np.array([np.real(value), np.imag(value)], np.float64)
    tags = parts[np.isnan(parts)].view(np.uint64) >> _shift(parts.dtype)
    return int((tags % 2**_TAG_BITS).max(initial=0))


def _shift(dtype: Any) -> int:
    """Return the tag's lowest bit. The tag lies just below the bit that marks a quiet NaN."""
    return int(np.finfo(dtype).nmant) - 1 - _TAG_BITS


def _is_non_finite(array: jax.Array) -> bool:
    is_readable = jnp.issubdtype(array.dtype, np.inexact) and array.is_fully_addressable
    return is_readable and not np.isfinite(np.asarray(array)).all()


def _tagged(array: jax.Array, tag: int) -> jax.Array:
    values = np.array(array)
    parts = values.reshape(-1).view(values.real.dtype)
    if parts.dtype.itemsize < 4 or tag >= 2**_TAG_BITS or not np.isnan(parts).any():
        return array
    bits = np.dtype(f"u{parts.dtype.itemsize}")
    quiet = np.array(np.nan, parts.dtype).view(bits)
    parts.view(bits)[np.isnan(parts)] = quiet | bits.type(tag << _shift(parts.dtype))
    return array.at[...].set(values)  # which keeps its devices, and a weak type
