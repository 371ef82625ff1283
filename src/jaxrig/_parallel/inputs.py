"""Turns what users pass as `xs`, `args` and `key` into flat lists of arrays."""

import dataclasses
import functools
import numbers
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxrig import _jax_internals
from jaxrig._jaxpr.key_arrays import is_key_array, key_bits
from jaxrig._jaxpr.traversal import Array as Array
from jaxrig._parallel import lazy, memory
from jaxrig._parallel.traced.layout import Layout, Sharded
from jaxrig._types import PyTree as PyTree

_NUMBERS = (int, float, complex, np.number, np.bool_)


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a pytree is rebuilt from plain arrays.

    Keys travel as their raw bits, so that NumPy can slice and gather them.
    """

    structure: PyTreeDef
    key_types: tuple[Any, ...]

    @classmethod
    def pack(cls, leaves: Sequence[Array], structure: PyTreeDef) -> tuple[list[Array], "Packing"]:
        key_types = tuple(jax.random.key_impl(x) if is_key_array(x) else None for x in leaves)
        arrays = list(map(key_bits, leaves))
        return arrays, cls(structure, key_types)

    def unpack(self, arrays: Sequence[Array]) -> PyTree:
        return self.structure.unflatten(
            x if impl is None else jax.random.wrap_key_data(x, impl=impl)
            for x, impl in zip(arrays, self.key_types, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class Indices:
    """`np.arange(length, dtype=np.uint32)`, made only as it is read."""

    length: int
    dtype = np.dtype(np.uint32)

    def __post_init__(self) -> None:
        if self.length > 2**32:  # `fold_in` takes 32 bits, so later keys would repeat earlier ones
            raise ValueError(
                f"n={self.length} is more than the 2**32 replicates of one key. Use several keys."
            )

    @property
    def shape(self) -> tuple[int]:
        return (self.length,)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if isinstance(rows, np.ndarray):
            return rows.astype(self.dtype)
        return np.arange(*rows.indices(self.length), dtype=self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:]


@dataclasses.dataclass(frozen=True)
class Job:
    """One call: `adapter(fn, item, *args)` for each of `length` items."""

    fn: Callable[..., PyTree]
    adapter: Callable[..., PyTree]
    length: int
    items: list[Array]
    item_types: tuple[Any, ...]
    item_packing: Packing
    layout: Layout | None
    """How the items lie on the devices, if they are the shards from `shard`."""
    broadcast_args: list[Array]
    """The numeric leaves of `args`."""
    static: tuple[Any, ...]
    """Every leaf of `args`, with `None` for those in `broadcast_args`."""
    args_structure: PyTreeDef

    @property
    def is_replicate(self) -> bool:
        """Whether its items are the numbers of `replicate`, whose key comes first in `args`."""
        return isinstance(self.items[0], Indices)

    @property
    def has_traced_items(self) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in self.items)

    def whole_items(self) -> list[Array]:
        typed = zip(self.items, self.item_types, strict=True)
        return [x if isinstance(x, jax.Array) else np.asarray(x, t.dtype) for x, t in typed]

    def args(self, broadcast_args: Sequence[Array]) -> PyTree:
        values = iter(broadcast_args)
        return self.args_structure.unflatten(next(values) if x is None else x for x in self.static)

    def call(self, item: Sequence[Array], broadcast_args: Sequence[Array]) -> PyTree:
        return self.adapter(self.fn, self.item_packing.unpack(item), *self.args(broadcast_args))


def make_job(
    fn: Callable[..., PyTree],
    adapter: Callable[..., PyTree],
    xs: PyTree,
    args: tuple[Any, ...],
    *,
    keep_layout: bool = False,
) -> Job:
    if not callable(fn):
        raise TypeError(f"fn={reprlib.repr(fn)} is not callable. Pass the function first.")
    items, structure, layout = _flatten_items(xs, keep_layout)
    items, packing = Packing.pack(items, structure)
    leaves, args_structure = jax.tree.flatten_with_path(args)
    return Job(
        fn=fn,
        adapter=adapter,
        length=layout.length if layout else len(items[0]),
        items=items,
        item_types=tuple(type_of(x, without_axes=2 if layout else 1) for x in items),
        item_packing=packing,
        layout=layout,
        broadcast_args=[_as_broadcast(x, path) for path, x in leaves if is_numeric(x)],
        static=tuple(None if is_numeric(x) else x for _, x in leaves),
        args_structure=args_structure,
    )


def type_of(x: Array, without_axes: int = 0) -> Any:
    """The type that JAX gives an array, or one of its items."""
    if isinstance(x, np.ndarray | Indices | lazy.Rows):
        dtype = jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("="))
        return _array_type(x.shape[without_axes:], dtype, False)
    aval = jax.typeof(x)
    if jax.sharding.get_abstract_mesh().empty or not _jax_internals.is_transforming():
        return _array_type(aval.shape[without_axes:], aval.dtype, aval.weak_type)
    # Under the caller's mesh, how a value lies over it is part of its type.
    for _ in range(without_axes):
        aval = jax.extend.core.mapped_aval(aval.shape[0], 0, aval)
    return aval


@functools.lru_cache(1024)
def _array_type(shape: tuple[int, ...], dtype: Any, is_weak: bool) -> Any:
    return jax.core.ShapedArray(shape, dtype, weak_type=is_weak)


def as_args(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple, not the {type(args).__name__} {reprlib.repr(args)}. "
            "For one argument, write args=(value,)."
        )
    return tuple(args)


def as_key(key: Any) -> Array:
    shape, dtype = getattr(key, "shape", ()), getattr(key, "dtype", type(key))
    if is_key_array(key):
        if shape == ():
            return key
    elif shape == () and np.issubdtype(dtype, np.integer):
        return jax.random.key(key)
    elif shape == (2,) and dtype == np.uint32:  # from jax.random.PRNGKey
        return key
    raise TypeError(
        f"key={reprlib.repr(key)} must be an int seed or a single JAX key. "
        "To run over an array of keys, use jaxrig.map(fn, keys)."
    )


def as_items(xs: PyTree, name: str) -> tuple[PyTree, int]:
    """As `map` would read them, and how many there are."""
    arrays, structure, _ = _flatten_items(xs, keep_layout=False, name=name)
    return structure.unflatten(arrays), len(arrays[0])


def _flatten_items(
    xs: PyTree, keep_layout: bool, name: str = "xs"
) -> tuple[list[Array], PyTreeDef, Layout | None]:
    leaves, structure = jax.tree.flatten_with_path(xs, is_leaf=_is_one_array)
    layouts = {x._layout if isinstance(x, Sharded) else None for _, x in leaves}
    if any(layouts):
        if keep_layout and len(layouts) == 1:
            shards = jax.tree.unflatten(structure, (x._shards for _, x in leaves))
            return *jax.tree.flatten(shards), layouts.pop()
        gathered = (x.gather() if isinstance(x, Sharded) else x for _, x in leaves)
        return _flatten_items(jax.tree.unflatten(structure, gathered), keep_layout, name)
    if not leaves:
        raise ValueError(f"{name}={xs!r} holds no array. Pass an array, or a pytree of arrays.")
    arrays = [lazy.rows_of(x) if lazy.is_lazy(x) else as_array(x, name, path) for path, x in leaves]
    for (path, leaf), array in zip(leaves, arrays, strict=True):
        if not array.shape:
            raise ValueError(
                f"{_name(name, path)}={leaf!r} is a scalar, with no axis to map over. Give an "
                "array with one row per item, or move a value that all items share to args."
            )
        if len(array) != len(arrays[0]):
            raise ValueError(
                f"The leaves of {name} differ in length: {_name(name, leaves[0][0])} has "
                f"{len(arrays[0])} items and {_name(name, path)} has {len(array)}. Give each one "
                "row per item, or move what all items share to args."
            )
    return arrays, structure, None


def _is_one_array(x: Any) -> bool:
    """An iterator is refused later."""
    return isinstance(x, Sharded | Iterator) or is_list_of_numbers(x)


def is_list_of_numbers(x: Any) -> bool:
    """Such a list could only be a pytree of scalars, so it is taken for an array."""
    return isinstance(x, list) and all(isinstance(y, _NUMBERS) or is_list_of_numbers(y) for y in x)


def _is_too_wide(x: jax.Array) -> bool:
    """Whether it was made under x64, which is now off."""
    return not is_key_array(x) and x.dtype != jax.dtypes.canonicalize_dtype(x.dtype)


def _is_on_every_process(x: jax.Array) -> bool:
    """As is whatever a jitted `map_sum` returns in a cluster."""
    return not x.is_fully_addressable and x.is_fully_replicated and not is_key_array(x)


def is_numeric(x: Any) -> bool:
    if isinstance(x, str | bytes | type):  # NumPy's strings and types have an `__array__`
        return False
    return isinstance(x, (jax.Array, *_NUMBERS)) or hasattr(x, "__array__")


def _as_broadcast(x: Any, path: Any) -> Array:
    # Python's numbers stay as they are: their types are weak, and promote nothing.
    is_python_number = isinstance(x, numbers.Number) and not isinstance(x, np.generic)
    array = x if is_python_number else as_array(x, "args", path)
    if not isinstance(array, np.ndarray):
        return array
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_array(x: Any, argument: str, path: Any) -> Array:
    """Nothing is copied, since `x` may be a memory map."""
    if isinstance(x, jax.core.Tracer | Indices):
        return x
    if isinstance(x, jax.Array) and not (_is_too_wide(x) or _is_on_every_process(x)):
        return x
    if isinstance(x, np.ma.MaskedArray) and (masked := np.count_nonzero(x.mask)):
        raise ValueError(
            f"{_name(argument, path)} has {masked} masked values, and JAX has no "
            "masks. Drop those rows, or pass its .filled(value) and its .mask as two arrays."
        )
    x = memory.unrolled(x, _name(argument, path)) if isinstance(x, range) else x
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError(
            f"{_name(argument, path)}={reprlib.repr(x)} has rows of unequal length. "
            "Pad them to one shape."
        ) from error
    if array.dtype.kind not in "biufc" and not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(
            f"{_name(argument, path)}={reprlib.repr(x)} is not an array of numbers: its dtype is "
            f"{array.dtype}. Convert it to one, or pass its numeric columns as a dict of arrays."
        )
    return array


def _name(argument: str, path: Any) -> str:
    return argument + jax.tree_util.keystr(path)
