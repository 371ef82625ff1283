"""Turns what users pass as `xs` and `args` into flat lists of arrays."""

import dataclasses
import functools
import numbers
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.tree_util import PyTreeDef

from jaxrig import _jax_internals
from jaxrig._inputs import arrays, key_order, labels, lazy, modules, records, trees
from jaxrig._inputs.key_order import KeyOrder
from jaxrig._jaxpr.key_arrays import is_key_array, key_bits
from jaxrig._jaxpr.traversal import Array as Array
from jaxrig._parallel.traced.layout import Layout, Sharded
from jaxrig._types import PyTree as PyTree

_PLAIN = (np.ndarray, float, int, type(None))


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a pytree is rebuilt from plain arrays.

    Keys travel as their raw bits, so that NumPy can slice and gather them.
    """

    structure: PyTreeDef
    order: KeyOrder
    key_types: tuple[Any, ...]
    has_hidden_leaves: bool

    @classmethod
    def pack(cls, tree: PyTree) -> tuple[list[Array], "Packing"]:
        leaves, structure = jax.tree.flatten(tree)
        key_types = tuple(jax.random.key_impl(x) if is_key_array(x) else None for x in leaves)
        return list(map(key_bits, leaves)), cls(
            structure, key_order.of(tree), key_types, modules.are_hidden_in(tree)
        )

    def unpack(self, arrays: Sequence[Array]) -> PyTree:
        tree = self.structure.unflatten(
            x if impl is None else jax.random.wrap_key_data(x, impl=impl)
            for x, impl in zip(arrays, self.key_types, strict=True)
        )
        tree = key_order.restore(tree, self.order)
        return modules.reveal(tree) if self.has_hidden_leaves else tree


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
    args_order: KeyOrder
    plain: tuple[int, ...] = ()
    """The places in `broadcast_args` of the numbers that `fn` gets as they are, and not traced."""

    @property
    def is_replicate(self) -> bool:
        """Whether its items are the numbers of `replicate`, whose key comes first in `args`."""
        return isinstance(self.items[0], Indices)

    @property
    def has_traced_items(self) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in self.items)

    @property
    def plain_values(self) -> dict[int, Any]:
        return {place: _as_plain(self.broadcast_args[place]) for place in self.plain}

    def with_plain(self, places: Iterable[int]) -> "Job":
        return dataclasses.replace(self, plain=tuple(sorted({*self.plain, *places})))

    def whole_items(self) -> list[Array]:
        typed = zip(self.items, self.item_types, strict=True)
        return [x if isinstance(x, jax.Array) else np.asarray(x, t.dtype) for x, t in typed]

    def args(self, broadcast_args: Sequence[Array]) -> PyTree:
        values = iter(broadcast_args)
        args = self.args_structure.unflatten(next(values) if x is None else x for x in self.static)
        return key_order.restore(args, self.args_order)

    def call(self, item: Sequence[Array], broadcast_args: Sequence[Array]) -> PyTree:
        plain = self.plain_values
        args = self.args([plain.get(place, x) for place, x in enumerate(broadcast_args)])
        return modules.hide_in_results(self.adapter(self.fn, self.item_packing.unpack(item), *args))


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
    rows, layout = _read_items(xs, keep_layout, "xs")
    items, packing = Packing.pack(rows)
    leaves, args_structure = jax.tree.flatten_with_path(args)
    return Job(
        fn=fn,
        adapter=adapter,
        length=layout.length if layout else len(items[0]),
        items=items,
        item_types=tuple(type_of(x, without_axes=2 if layout else 1) for x in items),
        item_packing=packing,
        layout=layout,
        broadcast_args=[_as_broadcast(x, path) for path, x in leaves if arrays.is_numeric(x)],
        static=tuple(None if arrays.is_numeric(x) else x for _, x in leaves),
        args_structure=args_structure,
        args_order=key_order.of(args),
    )


def type_of(x: Array, without_axes: int = 0) -> Any:
    """The type that JAX gives an array, or one of its items."""
    if isinstance(x, np.ndarray | Indices | lazy.Rows):
        dtype = jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("="))
        return _array_type(x.shape[without_axes:], dtype, False)
    aval = jax.typeof(x)
    is_under_mesh = aval.sharding.mesh.explicit_axes or not jax.sharding.get_abstract_mesh().empty
    if not (is_under_mesh and _jax_internals.is_transforming()):
        return _array_type(aval.shape[without_axes:], aval.dtype, aval.weak_type)
    # Under the caller's mesh, how a value lies over it is part of its type.
    for _ in range(without_axes):
        aval = jax.extend.core.mapped_aval(aval.shape[0], 0, aval)
    return aval


@functools.lru_cache(1024)
def _array_type(shape: tuple[int, ...], dtype: Any, is_weak: bool) -> Any:
    return jax.core.ShapedArray(shape, dtype, weak_type=is_weak)


def checked(xs: PyTree, args: Any, name: str = "xs") -> tuple[PyTree, tuple[Any, ...]]:
    """A user's items and `args` with their tables as columns, if nothing in them is ambiguous."""
    given, args, xs = xs, trees.as_args(args), records.as_columns(xs, name)
    is_transposed = xs is not given
    # A tiny call must stay quick, and an iterator is refused later.
    if all(type(x) in _PLAIN for x in (xs, *args)) or isinstance(xs, Iterator):
        return xs, args
    xs = modules.hide_in_items(xs)
    xs, args = trees.with_columns(xs, name, are_rows=True), trees.with_columns(args, "args")
    if not is_transposed:
        trees.refuse_lists_of_arrays(xs, name)
    labels.check({name: xs}, {"args": args})
    return xs, args


def as_items(xs: PyTree, name: str) -> tuple[PyTree, int]:
    """Read the items as `map` would, and count them."""
    rows, _ = _read_items(xs, keep_layout=False, name=name)
    return rows, len(jax.tree.leaves(rows)[0])


def _read_items(xs: PyTree, keep_layout: bool, name: str) -> tuple[PyTree, Layout | None]:
    """The same tree, of arrays of one length, and its layout if those are shards."""
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(xs, is_leaf=_is_one_array)

    def rebuilt(parts: Any) -> PyTree:
        return key_order.restore(structure.unflatten(parts), key_order.of(xs))

    layouts = {x._layout if isinstance(x, Sharded) else None for _, x in leaves}
    if any(layouts):
        if keep_layout and len(layouts) == 1:
            return rebuilt(x._in_order(x._shards) for _, x in leaves), layouts.pop()
        gathered = rebuilt(x.gather() if isinstance(x, Sharded) else x for _, x in leaves)
        return _read_items(modules.hide_in_items(gathered), keep_layout, name)
    if not leaves:
        raise ValueError(f"{name}={xs!r} holds no array. Pass an array, or a pytree of arrays.")
    rows = [_as_rows(x, _name(name, path)) for path, x in leaves]
    for (path, leaf), array in zip(leaves, rows, strict=True):
        if not array.shape:
            raise ValueError(
                f"{_name(name, path)}={leaf!r} is a scalar, with no axis to map over. Give an "
                "array with one row per item, or move a value that all items share to args."
            )
        if len(array) != len(rows[0]):
            raise ValueError(
                f"The leaves of {name} differ in length: {_name(name, leaves[0][0])} has "
                f"{len(rows[0])} items and {_name(name, path)} has {len(array)}. Give each one "
                "row per item, or move what all items share to args."
            )
    return rebuilt(rows), None


def _is_one_array(x: Any) -> bool:
    """An iterator is refused later."""
    return isinstance(x, Sharded | Iterator) or trees.is_list_of_numbers(x)


def _as_rows(x: Any, name: str) -> Array:
    if isinstance(x, Indices):
        return x
    return lazy.rows_of(x) if lazy.is_lazy(x) else arrays.as_array(x, name)


def _as_broadcast(x: Any, path: Any) -> Array:
    # Python's numbers stay as they are: their types are weak, and promote nothing.
    if isinstance(x, numbers.Number) and not isinstance(x, np.generic):
        return x
    return arrays.in_native_order(arrays.as_array(x, _name("args", path)))


def _as_plain(x: Array) -> Any:
    """JAX would trace whatever is computed from an array of its own."""
    return np.asarray(x)[()] if isinstance(x, jax.Array | np.ndarray) else x


def _name(argument: str, path: Any) -> str:
    return argument + jax.tree_util.keystr(path)
