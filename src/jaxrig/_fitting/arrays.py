"""What users pass to a fit, as arrays of numbers."""

import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting import units
from jaxrig._hardware import devices as hardware
from jaxrig._parallel import lazy, memory
from jaxrig._parallel.inputs import Array, PyTree, as_args, is_numeric


class BadValues(NamedTuple):
    name: str
    values: Array
    is_bad: Array
    mend: str

    def refuse(self) -> None:
        """Raise if any value is bad. They must be concrete."""
        if count := np.count_nonzero(self.is_bad):
            values, is_bad = np.broadcast_arrays(self.values, self.is_bad)
            where = tuple(np.argwhere(is_bad)[0].tolist())
            own = where[len(where) - np.ndim(self.values) :]
            place = f"{self.name}{list(own) if own else ''}"
            others = f", the first of {count} bad values" if count > 1 and own else ""
            raise ValueError(f"{place} is {values[where]}{others}. {self.mend}")


def as_array(
    value: Any, name: str, *, may_stay: bool = False, may_be_complex: bool = False
) -> Array:
    """A large array is not copied, since it may be a memory map. A mask is left to `mask_of`.

    With `may_stay`, an array on an accelerator is left there, and a lazy one is left unread.
    """
    kinds = "biufc" if may_be_complex else "biuf"
    if may_stay and lazy.is_lazy(value) and value.dtype.kind in kinds:
        return lazy.rows_of(value)
    if isinstance(value, jax.core.Tracer) or (may_stay and _is_ready_on_accelerator(value)):
        return value
    if isinstance(value, list | tuple) and is_traced(value):
        return jnp.asarray(value)
    lazy.refuse_if_masked(value)
    value = memory.unrolled(value, name)
    try:
        array = np.asarray(value)
        if array.dtype == object and value is not None:
            array = _without_objects(value)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} is not a regular array of numbers: {str(error).rstrip('.')}. Replace any text "
            "with NaN, or if rows differ in length, pad them. Then mask those points."
        ) from error
    if array.dtype.kind not in kinds and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{name}={reprlib.repr(value)} must hold real numbers, but its dtype is {array.dtype}."
        )
    return array.astype(float) if _would_wrap(array) else array


def _is_ready_on_accelerator(value: Any) -> bool:
    if not hardware.is_on_accelerator(value) or not value.is_fully_addressable:
        return False
    return value.dtype.kind in "biuf" and value.dtype == jax.dtypes.canonicalize_dtype(value.dtype)


def _would_wrap(array: np.ndarray) -> bool:
    """Without x64, JAX keeps the low 32 bits of an integer, such as a timestamp."""
    kept = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if array.dtype.kind not in "iu" or kept.itemsize == array.itemsize:
        return False
    return bool(max(-int(array.min(initial=0)), int(array.max(initial=0))) >= 2**31)


def _without_objects(value: Any) -> np.ndarray:
    """`None` and pandas's missing values become NaN."""
    if hasattr(value, "to_numpy"):
        value = value.to_numpy(na_value=np.nan)
    return np.asarray(value, float)


def mask_of(value: Any) -> np.ndarray | None:
    """Where a masked array, or a list of them, is masked; `None` if nowhere."""
    if isinstance(value, list | tuple) and any(map(_has_mask, value)):
        mask = np.array([np.ma.getmaskarray(row) for row in value])
        return mask if mask.any() else None
    return np.ma.getmaskarray(value) if _has_mask(value) and value.mask.any() else None


def _has_mask(value: Any) -> bool:
    """NumPy's masked arrays, and astropy's masked quantities."""
    return np.ma.isMaskedArray(value) or hasattr(type(value), "unmasked")


def as_arguments(args: Any) -> tuple[Any, ...]:
    """`args` for `jax.jit`, which takes no pandas column."""
    units.warn_if_mixed(args=args)
    return tuple(
        snapshot(map_arrays(_as_argument, arg, f"args[{i}]")) for i, arg in enumerate(as_args(args))
    )


def _as_argument(leaf: Any, name: str) -> Any:
    if isinstance(leaf, jax.Array | int | float | complex):
        return leaf
    if mask_of(leaf) is not None:
        raise ValueError(
            f"{name} has masked values, and JAX has no masks. Pass its .compressed(), or its "
            ".filled(value) and its .mask as two arrays."
        )
    return leaf if isinstance(leaf, np.ndarray) and np.iscomplexobj(leaf) else as_array(leaf, name)


def map_arrays(fn: Callable[[Any, str], Any], tree: PyTree, name: str) -> PyTree:
    """`fn(leaf, its name)` for each numeric leaf. A list or tuple of numbers is one leaf."""

    def visit(path: Any, leaf: Any) -> Any:
        is_data = _is_sequence_of_numbers(leaf) or is_numeric(leaf)
        return fn(leaf, name + jax.tree_util.keystr(path)) if is_data else leaf

    return jax.tree.map_with_path(
        visit, tree, is_leaf=lambda node: _is_sequence_of_numbers(node) or is_sparse(node)
    )


def is_sparse(node: Any) -> bool:
    """Whether it is a sparse matrix, JAX's or SciPy's."""
    return hasattr(node, "todense")


def _is_sequence_of_numbers(node: Any) -> bool:
    """Lists nest to make a matrix, while a tuple of lists is several arrays."""
    if type(node) not in (list, tuple, range) or not node:
        return False
    if type(node) is range:
        return True
    if type(node) is list and all(map(_is_sequence_of_numbers, node)):
        return True
    return all(is_numeric(x) and np.ndim(x) == 0 for x in node)


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def library(*values: Any) -> Any:
    """NumPy where it serves, since it compiles nothing and has no `debug_nans`."""
    return jnp if is_traced(values) else np


def snapshot(tree: PyTree) -> PyTree:
    """With its NumPy arrays copied, in the machine's byte order, so that none changes later."""

    def copy(leaf: Any) -> Any:
        is_numpy = isinstance(leaf, np.ndarray)
        return np.array(leaf, leaf.dtype.newbyteorder("=")) if is_numpy else leaf

    return jax.tree.map(copy, tree)
