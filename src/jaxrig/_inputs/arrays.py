"""Converts one value of the user's to an array of numbers, without copying anything large."""

import inspect
import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._hardware import devices as hardware
from jaxrig._hardware import memory
from jaxrig._inputs import lazy, masks
from jaxrig._jaxpr.key_arrays import is_key_array
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array, PyTree

WIDENED = "jaxrig_widened"
"""The `jax.named_scope` of the steps that `widened` adds to a trace."""

left_narrow = jax.make_user_context(default_value=False)
"""A context that turns `widened` off, to reproduce the traces in checkpoints of version 0.2."""

_NUMBERS = (int, float, complex, np.number, np.bool_)


def is_numeric(x: Any) -> bool:
    """Return whether a value is a number, or an array of any library."""
    if type(x) is np.ndarray:
        return True
    if isinstance(x, str | bytes | type):  # NumPy's strings and types have an `__array__`
        return False
    return isinstance(x, (jax.Array, *_NUMBERS)) or hasattr(x, "__array__")


def is_scalar(x: Any) -> bool:
    return isinstance(x, _NUMBERS) or (is_numeric(x) and getattr(x, "shape", None) == ())


def is_sparse(x: Any) -> bool:
    """Return whether a value is a sparse matrix of JAX or SciPy."""
    return hasattr(x, "todense")


def is_traced(tree: PyTree) -> bool:
    return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, jax.tree.leaves(tree))))


def library(*values: Any) -> Any:
    """Return `jax.numpy` if any value is traced, and otherwise NumPy.

    NumPy is preferred because it compiles nothing and does not trip `debug_nans`.
    """
    return jnp if is_traced(values) else np


def as_array(value: Any, name: str) -> Array:
    """Convert a value to a NumPy or JAX array of its own dtype. A masked element is an error."""
    array, mask = as_array_and_mask(value, name)
    masks.refuse_any(value, mask, name)
    return array


def as_array_and_mask(value: Any, name: str) -> tuple[Array, np.ndarray | None]:
    """Convert a value to an array and its mask, if any. `None` and pandas's NA become NaN."""
    if isinstance(value, jax.core.Tracer) or (isinstance(value, jax.Array) and _is_usable(value)):
        return value, None
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value, None
    if isinstance(value, list | tuple) and is_traced(value):
        return jnp.asarray(value), None
    try:
        plain = masks.unwrapped(range_as_array(value, name))
        array = np.asarray(plain)
    except MemoryError:
        raise
    except ValueError as error:
        if not isinstance(value, list | tuple):
            raise
        raise ValueError(
            f"{name}={reprlib.repr(value)} has rows of unequal length. Pad them to one shape."
        ) from error
    return _as_numbers(plain, array, name), masks.of(plain)


def holds_numbers(value: Any) -> bool:
    """Return whether `as_array` could convert an array. Text counts if it is all numbers."""
    if getattr(getattr(value, "dtype", None), "kind", "f") in "biufc":
        return True
    try:
        is_missing = np.isnan(_as_numbers(value, objects := np.asarray(value), ""))
    except (TypeError, ValueError):
        return False
    has_text = any(isinstance(x, str) for x in objects.flat)
    return not (is_missing.any() and (has_text or is_missing.all()))


def _as_numbers(value: Any, array: np.ndarray, name: str) -> np.ndarray:
    """Convert `array`, which is `np.asarray(value)`, to floats if it holds Python objects."""
    if array.dtype.kind in "biufc" or jnp.issubdtype(array.dtype, jnp.number):
        return array
    if inspect.ismethod(value):
        column = value.__name__
        raise TypeError(f"{name} is the method {column}. For a column, write table[{column!r}].")
    kind, reason = TypeError, f"its dtype is {array.dtype}"
    if array.dtype == object and value is not None:
        is_pandas = hasattr(value, "isna")
        try:
            return np.asarray(
                value.to_numpy(object, na_value=np.nan) if is_pandas else array, float
            )
        except (TypeError, ValueError) as error:
            kind, reason = type(error), str(error).rstrip(".")  # type: ignore[assignment]
    raise kind(
        f"{name} is not an array of numbers: {reason}. Replace any text with NaN, and mask those "
        "points. For a table with other than numeric columns, pass dict(table)."
    )


def _is_usable(x: jax.Array) -> bool:
    """Return whether a JAX array can be used as it is, and need not pass through NumPy.

    It cannot if it was made under x64, which is now off, or if it is replicated across processes.
    """
    if is_key_array(x):
        return True
    is_replicated = not x.is_fully_addressable and x.is_fully_replicated
    return x.dtype == jax.dtypes.canonicalize_dtype(x.dtype) and not is_replicated


def as_numbers_and_mask(
    value: Any, name: str, *, keep_in_place: bool = False, may_be_complex: bool = False
) -> tuple[Array, np.ndarray | None]:
    """Convert statistical data to a NumPy array, unless they are traced, and their mask, if any.

    With `keep_in_place`, an array on an accelerator is left there, and a lazy one is left unread.
    """
    kinds = "biufc" if may_be_complex else "biuf"
    if keep_in_place and lazy.is_lazy(value) and value.dtype.kind in kinds:
        return lazy.rows_of(value), None
    array, mask = as_array_and_mask(value, name)
    if array.dtype.kind == "c" and not may_be_complex:
        raise TypeError(f"{name}={reprlib.repr(value)} must hold real numbers, but is complex.")
    stays = keep_in_place and hardware.is_on_accelerator(array) and array.is_fully_addressable
    if stays or isinstance(array, jax.core.Tracer):
        return array, mask
    array = np.asarray(array)
    return array.astype(float) if _would_wrap(array) else array, mask


def as_numbers(value: Any, name: str, *, may_be_complex: bool = False) -> Array:
    """Convert statistical data as `as_numbers_and_mask` does. A masked element is an error."""
    array, mask = as_numbers_and_mask(value, name, may_be_complex=may_be_complex)
    masks.refuse_any(value, mask, name)
    return array


def _would_wrap(array: np.ndarray) -> bool:
    """Return whether JAX without x64 would truncate these integers, such as timestamps."""
    narrowed = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if array.dtype.kind not in "iu" or narrowed.itemsize == array.itemsize:
        return False
    return bool(max(-int(array.min(initial=0)), int(array.max(initial=0))) >= 2**31)


def in_native_order(array: Array) -> Array:
    """Convert a big-endian array, such as a FITS file holds, since JAX refuses those."""
    is_swapped = isinstance(array, np.ndarray) and not array.dtype.isnative
    return array.astype(array.dtype.newbyteorder("=")) if is_swapped else array


def may_be_keys(x: Any) -> bool:
    """Return whether an array has the dtype and shape of keys from `jax.random.PRNGKey`."""
    return getattr(x, "dtype", None) == np.uint32 and x.shape[-1:] == (2,)


def widened(x: Any) -> Any:
    """Give a JAX array of narrow integers the default width, so that arithmetic cannot overflow."""
    if not isinstance(x, jax.Array) or not jnp.issubdtype(x.dtype, jnp.integer):
        return x
    wide = np.dtype(jax.dtypes.canonicalize_dtype(int))
    if x.dtype.itemsize >= wide.itemsize or left_narrow.value:
        return x
    with jax.named_scope(WIDENED):
        return x.astype(wide)


def range_as_array(numbers: Any, name: str) -> Any:
    """Return a range as an array, and any other value as it is.

    `np.asarray` would first make a Python object of each number, which can exhaust the memory.
    """
    if not isinstance(numbers, range):
        return numbers
    count = max(0, -((numbers.start - numbers.stop) // numbers.step))  # `len` overflows
    remedy = "Check its ends, or take it in smaller ranges."
    memory.require(8 * count, f"As an array, the numbers of {name}={numbers}", remedy)
    if max(map(abs, (numbers.start, numbers.stop, numbers.step))) >= 2**62:
        return np.asarray(numbers)
    return numbers.start + numbers.step * np.arange(count)


def _key_from_seed(seed: Any) -> Array:
    """Return `jax.random.key(seed)`, without compiling a program where that can be avoided."""
    is_default = jax_internals.option("jax_default_prng_impl") == "threefry2x32"
    is_plain = isinstance(seed, int | np.integer) and 0 <= seed < 2**31
    if not (is_default and is_plain) or jax_internals.option("jax_random_seed_offset"):
        return jax.random.key(seed)
    return jax.random.wrap_key_data(jax.device_put(np.array([0, seed], np.uint32)))


def as_key(key: Any) -> Array:
    """Return the key for an int seed, or a single JAX key of either style as it is."""
    shape, dtype = getattr(key, "shape", ()), getattr(key, "dtype", type(key))
    if is_key_array(key):
        if shape == ():
            return key
    elif shape == () and np.issubdtype(dtype, np.integer):
        return _key_from_seed(key)
    elif shape == (2,) and dtype == np.uint32:  # from jax.random.PRNGKey
        return key
    raise TypeError(
        f"key={reprlib.repr(key)} must be an int seed or a single JAX key. "
        "To run over an array of keys, use jaxrig.map(fn, keys)."
    )
