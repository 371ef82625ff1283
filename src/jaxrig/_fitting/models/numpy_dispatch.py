"""Traces a function that is written with NumPy, through NumPy's dispatch protocols.

JAX's tracers do not implement `__array_ufunc__` and `__array_function__` (NEP 13 and NEP 18). So
the function gets a `TracedArray` around each tracer, which passes NumPy's calls on to JAX.
"""

import contextvars
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting.models import numpy_functions
from jaxrig._inputs import arrays, key_order, trees
from jaxrig._support.type_aliases import Array, PyTree

_PLAIN = (
    *(bool, int, float, complex, str, slice, type, np.generic, np.dtype, jax.Array),
    *(types.NoneType, types.EllipsisType),
)
_METHODS = frozenset(
    """all any argmax argmin argsort clip conj conjugate copy cumprod cumsum diagonal dot max mean
    min prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var
    """.split()  # noqa: SIM905
)
"""The methods of an array that do what NumPy's function of the same name does."""

# A Python loop over the points would take far longer to trace and compile than to call.
_MAX_OPERATIONS = 2000
_OPERATIONS_PER_WRITE = 50  # writing some elements copies the whole array
_operations = contextvars.ContextVar("operations", default=0)


@dataclasses.dataclass(frozen=True)
class NumPyDispatcher:
    """Wraps a function of NumPy's arrays, so that it can be called with JAX's tracers."""

    fn: Callable[..., PyTree]
    constants: tuple[PyTree, ...] = ()
    """Concrete values that replace the last arguments, so that any library can use them."""

    def __call__(self, *args: PyTree) -> PyTree:
        _operations.set(0)
        traced = args[: len(args) - len(self.constants)]
        given = key_order.map_leaves(_wrapped, traced, is_leaf=arrays.is_sparse)
        constants = trees.copied(self.constants)
        return key_order.map_leaves(_value_of, self.fn(*given, *constants), is_leaf=_is_wrapped)


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An array of JAX's that behaves as one of NumPy's, or raises where it cannot."""

    def __init__(self, value: Array) -> None:
        self.value = value
        self.shares_memory = False
        """Whether NumPy's array would be a view or have one, so that a write would change both."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (target,) = options.pop("out", (None,))
        if method == "reduce" and (name := numpy_functions.REDUCTIONS.get(ufunc.__name__)):
            found = _apply(getattr(np, name), inputs, {"axis": 0} | options)
        elif method == "outer":
            spread = np.reshape(inputs[0], np.shape(inputs[0]) + (1,) * np.ndim(inputs[1]))
            found = _apply(ufunc, (spread, inputs[1]), options)
        elif method == "__call__":
            found = _apply(ufunc, inputs, options)
        else:
            raise TypeError(f"JAX has no {ufunc.__name__}.{method}.")
        if not (isinstance(target, TracedArray) and target.ndim):
            return found  # `+=` binds its name to this, as it does for a scalar
        target._write(jnp.broadcast_to(found.value, target.shape))
        return target

    def __array_function__(self, fn: Any, _: Any, args: Any, options: dict[str, Any]) -> Any:
        return _apply(fn, args, options)

    def __jax_array__(self) -> Array:
        return self.value

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.asarray(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __len__(self) -> int:
        return len(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __iter__(self) -> Iterator["TracedArray"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> "TracedArray":
        _count(1)
        return self._view(self.value[_index(index)])

    def __setitem__(self, index: Any, new: Any) -> None:
        _count(_OPERATIONS_PER_WRITE)
        index, new = _index(index), _operand(new)
        is_mask = isinstance(index, jax.Array) and index.dtype == bool and index.shape == self.shape
        if is_mask and not jnp.ndim(new):
            self._write(jnp.where(index, new, self.value))
        else:
            self._write(self.value.at[index].set(new))

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "ndim", "shape", "size"):
            return getattr(self.value, name)
        if name in ("T", "imag", "real"):
            return self._view(getattr(self.value, name))
        if name in ("reshape", "transpose"):
            return lambda *args: self._view(getattr(self.value, name)(*args))
        if name in ("astype", "flatten"):
            return lambda *args: TracedArray(getattr(self.value, name)(*args))
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        raise AttributeError(f"A traced array has no attribute {name!r}.")

    def _view(self, value: Array) -> "TracedArray":
        view = TracedArray(value)
        if view.ndim:
            self.shares_memory = view.shares_memory = True
        return view

    def _write(self, value: Array) -> None:
        if self.shares_memory:
            raise TypeError("JAX cannot write to an array that shares its memory with another.")
        self.value = value.astype(self.dtype)


# The functions of `jax.numpy` are jitted, so they take a `TracedArray` only if it is a pytree.
jax.tree_util.register_pytree_node(
    TracedArray, lambda x: ((x.value,), None), lambda _, values: TracedArray(*values)
)


def _apply(fn: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Call JAX's counterpart of a NumPy function, and wrap its results."""
    if (counterpart := numpy_functions.counterpart(fn)) is None:
        raise TypeError(f"JAX has no {fn.__name__} that jaxrig can use.")
    _count(1)
    read = functools.partial(_operand, is_sequence=fn.__name__ in numpy_functions.OF_SEQUENCES)
    found = counterpart(*map(read, args), **{name: read(x) for name, x in options.items()})
    found = jax.tree.map(_wrapped, found)
    if fn.__name__ in numpy_functions.VIEWS:
        for array in filter(_is_wrapped, jax.tree.leaves((args, found), _is_wrapped)):
            array.shares_memory = True
    return found


def _operand(x: Any, is_sequence: bool = False) -> Any:
    """Convert an argument for JAX. Refuse an array subclass, whose mask or unit would be lost."""
    if isinstance(x, TracedArray):
        return x.value
    if type(x) is np.ndarray:
        return arrays.in_native_order(x).copy()  # the function may write to it later
    if isinstance(x, list | tuple):
        entries = [_operand(entry) for entry in x]
        is_array = isinstance(x, list) or any(isinstance(e, float | jax.Array) for e in entries)
        return jnp.asarray(entries) if is_array and not is_sequence else tuple(entries)
    if type(x) is int and abs(x) >= 2**31:  # such as 10**30
        return float(x)
    if isinstance(x, _PLAIN) or jax.export.is_symbolic_dim(x):
        return x
    raise TypeError(f"JAX cannot compute with a {type(x).__name__}.")


def _count(operations: int) -> None:
    """Add to the count of traced operations, and give up if there are too many."""
    _operations.set(count := _operations.get() + operations)
    if count > _MAX_OPERATIONS:
        raise TypeError("The function has too many operations to compile.")


def _index(index: Any) -> Any:
    if jax.export.is_symbolic_dim(index):
        return jnp.asarray(index)
    return _operand(index, is_sequence=isinstance(index, tuple))


def _is_wrapped(node: Any) -> bool:
    return isinstance(node, TracedArray)


def _wrapped(leaf: Any) -> Any:
    return TracedArray(leaf) if isinstance(leaf, jax.Array) else leaf


def _value_of(leaf: Any) -> Any:
    return leaf.value if _is_wrapped(leaf) else leaf
