"""A function that cannot be traced, and so is called on the host with NumPy's arrays.

Checkpoints hold a digest of `_Callback`. It covers the names of the fields here, and of the methods
that are passed to `BlackBox.traced`, so do not rename those.
"""

import contextlib
import contextvars
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting.inputs.data_layout import DataLayout
from jaxrig._fitting.models import differences
from jaxrig._fitting.models.differences import Noise
from jaxrig._fitting.models.functions import ArgumentLayout, UserFunction
from jaxrig._jaxpr.callbacks import of_users
from jaxrig._parallel.frozen import Frozen, numeric_leaves
from jaxrig._support.type_aliases import Array, PyTree

logger = logging.getLogger(__name__)

# A trial step may leave the function's domain, so most errors only fail the step. These are bugs.
_BUGS = (AttributeError, ImportError, KeyError, MemoryError, NameError, TypeError)
_last_error: contextvars.ContextVar[list[Exception]] = contextvars.ContextVar("last_error")


@dataclasses.dataclass(frozen=True, eq=False)
class BlackBox:
    """An untraceable function, with its finite differences.

    Its methods take the vector of all parameters, and the arrays of the further arguments.
    Calling it, as a function of the parameters and those arguments, adds a callback to a trace.
    """

    function: UserFunction
    arguments: ArgumentLayout
    results: DataLayout
    """The form of what the function returns. The methods give that as one real array."""
    dtype: np.dtype[Any]
    """The precision of the fit. A callback's thread may have another setting."""
    bounds: tuple[tuple[float, ...], ...]
    """The fit's lower and upper bounds, or the widest bounds of many fits."""
    line: str
    """The line of code that could not be traced."""
    noise: Noise = Noise(0, 1)  # noqa: RUF009
    lock: Any = dataclasses.field(default_factory=threading.RLock, compare=False, init=False)

    def __call__(self, params: PyTree, *args: PyTree) -> Array:
        values = jnp.asarray(self.function.layout.ravel(params))
        return self.traced(BlackBox.value, [self.results.shape], values, args)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return BlackBox, tuple(getattr(self, x.name) for x in dataclasses.fields(self) if x.init)

    def with_noise(self, values: np.ndarray, args: PyTree, value: PyTree) -> "BlackBox":
        """Return a copy whose noise is measured at a point where the function gave `value`."""
        known, bounds = self.results.pack(value), self._bounds(None)
        is_fixed = np.isin(np.arange(len(values)), list(self.function.layout.fixed))
        bounds = np.where(is_fixed, values, bounds[0]), np.where(is_fixed, values, bounds[1])
        with np.errstate(all="ignore"):
            noise = differences.measure_noise(self._at(args), values, np.asarray(known), bounds)
        return dataclasses.replace(self, noise=noise)

    def value(self, values: Array, args: PyTree) -> tuple[np.ndarray]:
        """Return the function's value in float64, or NaN if it fails."""
        with np.errstate(all="ignore"):
            return (self._at(args)(np.asarray(values, float)),)

    def slopes(self, values: Array, args: PyTree, bounds: Any, value: np.ndarray) -> np.ndarray:
        """Return the forward differences by each free parameter, given the `value` at the point."""
        point, places = np.asarray(values, float), self.function.layout.free
        with np.errstate(all="ignore"):
            given = point, np.asarray(value), places, self._bounds(bounds), self.noise
            return differences.forward(self._at(args), *given)

    def value_and_slopes(self, values: Array, args: PyTree, bounds: Any) -> PyTree:
        (value,) = self.value(values, args)
        return value, self.slopes(values, args, bounds, value)

    def linearise(self, values: Array, args: PyTree, bounds: Any = None) -> PyTree:
        """Call `value_and_slopes` from a trace."""
        shapes = self.results.shape, (len(self.function.layout.free), *self.results.shape)
        return self.traced(BlackBox.value_and_slopes, shapes, values, args, bounds)

    def derivatives(self, values: Array, args: PyTree, bounds: Any, basis: Array | None) -> PyTree:
        """Return a scalar function's value, its gradient, and its Hessian times any `basis`."""
        point, places = np.asarray(values, float), self.function.layout.free
        columns = np.eye(len(places)) if basis is None else np.asarray(basis, float)
        with np.errstate(all="ignore"):
            given = point, columns, places, self._bounds(bounds), self.noise
            found = differences.central(self._at(args), *given, has_hessian=basis is not None)
        return tuple(np.asarray(x, self.dtype) for x in found)

    def differentiate(self, values: Array, args: PyTree, bounds: Any, basis: Array) -> PyTree:
        """Call `derivatives` from a trace."""
        count = len(self.function.layout.free)
        shapes = (), (count,), (count, count)
        return self.traced(BlackBox.derivatives, shapes, values, args, bounds, basis)

    def traced(
        self, method: Any, shapes: Sequence[Any], values: Array, args: PyTree, *rest: PyTree
    ) -> tuple[jax.Array, ...]:
        """Call a method that returns arrays of these shapes, as a callback."""
        leaves, structure = jax.tree.flatten((values, tuple(numeric_leaves(args)), *rest))
        leaves = list(map(jnp.asarray, leaves))
        callback = _Callback(self, method, structure, tuple((x.shape, x.dtype) for x in leaves))
        types = [jax.eval_shape(_as_words, jax.ShapeDtypeStruct(x, self.dtype)) for x in shapes]
        found = jax.pure_callback(
            callback, types, *map(_as_words, leaves), vmap_method="sequential"
        )
        return tuple(y.view(self.dtype).reshape(x) for y, x in zip(found, shapes, strict=True))

    def _at(self, args: PyTree) -> differences.Evaluate:
        """Return the function of the parameters alone. An error not in `_BUGS` gives NaN."""
        leaves = numeric_leaves(args)

        def evaluate(values: np.ndarray) -> np.ndarray:
            try:
                with self.lock:
                    found = self.function.on_host(values, self.arguments.on_host(leaves))
            except _BUGS:
                raise
            except Exception as error:
                _last_error.get([])[:] = [error]
                logger.info("The function raised, so this step fails.", exc_info=True)
                return np.full(self.results.shape, np.nan)
            return np.asarray(found if self.results.is_plain else self.results.pack(found))

        return evaluate

    def _bounds(self, given: Any) -> differences.Bounds:
        """Return the bounds on a step. Where a profile has closed the given ones, use the fit's."""
        own = np.array(self.bounds)
        lower, upper = own if given is None else np.where(given[0] < given[1], given, own)
        return lower, upper


@dataclasses.dataclass(frozen=True, eq=False)
class _Callback:
    """The host callback that runs a method of a black box. Arrays pass through `_as_words`."""

    box: BlackBox
    method: Callable[..., Any]
    structure: Any
    types: tuple[Any, ...]

    def __call__(self, *words: Array) -> list[np.ndarray]:
        typed = zip(map(np.asarray, words), self.types, strict=True)
        leaves = [x.view(dtype).reshape(shape) for x, (shape, dtype) in typed]
        found = self.method(self.box, *self.structure.unflatten(leaves))
        return [_as_words(np.ascontiguousarray(y, self.box.dtype)) for y in found]


def _as_words(x: Array) -> Array:
    """View a 64-bit array as flat `uint32`, so that it survives the way to and from a callback.

    XLA may call back from a thread of its own, in which JAX would cut float64 to float32.
    """
    return x.ravel().view(np.uint32) if x.dtype.itemsize > 4 else x.ravel()


@contextlib.contextmanager
def last_error() -> Iterator[list[Exception]]:
    """Yield a list that will hold the last error with which a black box fails a step, if any."""
    token = _last_error.set(errors := list[Exception]())
    try:
        yield errors
    finally:
        _last_error.reset(token)


def of(fn: Frozen) -> BlackBox | None:
    """Return the black box that a frozen function calls, or `None` if it is not one."""
    computation = fn.computation
    if BlackBox not in computation.derived:
        callbacks = of_users(computation.jaxpr) if computation.cost.is_foreign else ()
        boxes = (x.box for x in callbacks if isinstance(x, _Callback))
        computation.derived[BlackBox] = next(boxes, None)
    return computation.derived[BlackBox]  # type: ignore[no-any-return]
