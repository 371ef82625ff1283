"""Flattens a call's `xs` and `args` into a `Job`, which holds them as flat lists of arrays."""

import dataclasses
import functools
import numbers
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.extend
import numpy as np
from jax.tree_util import PyTreeDef

from jaxrig._inputs import arrays, equinox_modules, key_order, labels, lazy, records, trees, units
from jaxrig._inputs.key_order import KeyOrder
from jaxrig._jaxpr.key_arrays import is_key_array, key_bits
from jaxrig._parallel.traced.layout import Layout, Sharded
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array, PyTree

_SIMPLE_TYPES = (np.ndarray, float, int, type(None))


@dataclasses.dataclass(frozen=True)
class Packing:
    """The recipe for rebuilding a pytree from a flat list of plain arrays.

    Random keys travel as their raw bits, so that NumPy can slice and gather them.
    """

    structure: PyTreeDef
    order: KeyOrder
    key_types: tuple[Any, ...]
    has_hidden_leaves: bool
    """Whether the pytree holds Equinox modules whose static leaves `equinox_modules` has hidden."""

    @classmethod
    def pack(cls, tree: PyTree) -> tuple[list[Array], "Packing"]:
        leaves, structure = jax.tree.flatten(tree)
        key_types = tuple(jax.random.key_impl(x) if is_key_array(x) else None for x in leaves)
        return list(map(key_bits, leaves)), cls(
            structure, key_order.of(tree), key_types, equinox_modules.are_hidden_in(tree)
        )

    def unpack(self, arrays: Sequence[Array]) -> PyTree:
        tree = self.structure.unflatten(
            x if impl is None else jax.random.wrap_key_data(x, impl=impl)
            for x, impl in zip(arrays, self.key_types, strict=True)
        )
        tree = key_order.restore(tree, self.order)
        return equinox_modules.reveal(tree) if self.has_hidden_leaves else tree


class Template(NamedTuple):
    """A pytree with its arrays taken out: the static part of a function's arguments."""

    structure: PyTreeDef
    order: KeyOrder
    static: tuple[Any, ...]
    """Every leaf, with `None` in the place of each array."""

    @classmethod
    def partition(cls, tree: PyTree, is_array: Callable[[Any], bool]) -> tuple[list[Array], Self]:
        """Split a pytree into the leaves that pass `is_array`, and a template of the rest."""
        leaves, structure = jax.tree.flatten(tree)
        static = tuple(None if is_array(x) else x for x in leaves)
        taken = [x for x, left in zip(leaves, static, strict=True) if left is None]
        return taken, cls(structure, key_order.of(tree), static)

    def fill(self, arrays: Iterable[Array]) -> PyTree:
        values = iter(arrays)
        tree = self.structure.unflatten([next(values) if x is None else x for x in self.static])
        return key_order.restore(tree, self.order)

    def static_by_index(self) -> dict[int, Any]:
        return {i: x for i, x in enumerate(self.static) if x is not None}


@dataclasses.dataclass(frozen=True)
class Indices:
    """A lazy `np.arange(length, dtype=np.uint32)`, which serves as the items of `replicate`."""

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
    """One parallel call, which computes `adapter(fn, item, *args)` for each of `length` items."""

    fn: Callable[..., PyTree]
    adapter: Callable[..., PyTree]
    length: int
    items: list[Array]
    """The leaves of `xs`: arrays with a row for each item, or stacks of shards under a `layout`."""
    item_types: tuple[Any, ...]
    item_packing: Packing
    layout: Layout | None
    """The division of the items among the devices, if they came from `shard`."""
    broadcast_args: list[Array]
    """The numeric leaves of `args`, which all items share."""
    template: Template
    """The rest of `args`."""
    plain: tuple[int, ...] = ()
    """The indices in `broadcast_args` of the numbers that `fn` gets as values, not as tracers."""

    @property
    def is_replicate(self) -> bool:
        """Whether the job came from `replicate`. If so, its key is the first of `args`."""
        return isinstance(self.items[0], Indices)

    @property
    def typed_items(self) -> Iterator[tuple[Array, Any]]:
        return zip(self.items, self.item_types, strict=True)

    @property
    def has_traced_items(self) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in self.items)

    @property
    def plain_values(self) -> dict[int, Any]:
        return {i: _as_plain(self.broadcast_args[i]) for i in self.plain}

    def with_plain(self, indices: Iterable[int]) -> "Job":
        return dataclasses.replace(self, plain=tuple(sorted({*self.plain, *indices})))

    def whole_items(self) -> list[Array]:
        """Return the leaves of `xs` as arrays in memory, reading any lazy ones in full."""
        return as_types(self.items, self.item_types)

    def call(self, item: Sequence[Array], broadcast_args: Sequence[Array]) -> PyTree:
        """Call the function on the leaves of one item and on these values for `broadcast_args`."""
        plain = self.plain_values
        args = self.template.fill(plain.get(i, x) for i, x in enumerate(broadcast_args))
        return equinox_modules.hide_in_results(
            self.adapter(self.fn, self.item_packing.unpack(item), *args)
        )


def make_job(
    fn: Callable[..., PyTree],
    adapter: Callable[..., PyTree],
    xs: PyTree,
    args: tuple[Any, ...],
    *,
    keep_layout: bool = False,
) -> Job:
    """Flatten a call's arguments. Items from `shard` are gathered, unless `keep_layout` is set."""
    if not callable(fn):
        raise TypeError(f"fn={reprlib.repr(fn)} is not callable. Pass the function first.")
    rows, layout = _read_items(xs, keep_layout, "xs")
    items, packing = Packing.pack(rows)
    leaves, structure = jax.tree.flatten_with_path(args)
    static = tuple(None if arrays.is_numeric(x) else x for _, x in leaves)
    return Job(
        fn=fn,
        adapter=adapter,
        length=layout.length if layout else len(items[0]),
        items=items,
        item_types=tuple(type_of(x, without_axes=2 if layout else 1) for x in items),
        item_packing=packing,
        layout=layout,
        broadcast_args=[_as_broadcast(x, path) for path, x in leaves if arrays.is_numeric(x)],
        template=Template(structure, key_order.of(args), static),
    )


def as_types(values: Sequence[Array], types: Sequence[Any]) -> list[Array]:
    """Convert host values to NumPy arrays of the dtypes that they were traced with."""
    typed = zip(values, types, strict=True)
    return [x if isinstance(x, jax.Array) else np.asarray(x, t.dtype) for x, t in typed]


def type_of(x: Array, without_axes: int = 0) -> Any:
    """Return the abstract value that JAX gives an array, less its first `without_axes` axes."""
    if isinstance(x, np.ndarray | Indices | lazy.Rows):
        dtype = jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("="))
        return _array_type(x.shape[without_axes:], dtype, False)
    aval = jax.typeof(x)
    is_under_mesh = aval.sharding.mesh.explicit_axes or not jax.sharding.get_abstract_mesh().empty
    if not (is_under_mesh and jax_internals.is_transforming()):
        return _array_type(aval.shape[without_axes:], aval.dtype, aval.weak_type)
    # Under the caller's mesh, a value's sharding is part of its type.
    for _ in range(without_axes):
        aval = jax.extend.core.mapped_aval(aval.shape[0], 0, aval)
    return aval


@functools.lru_cache(1024)
def _array_type(shape: tuple[int, ...], dtype: Any, is_weak: bool) -> Any:
    return jax.core.ShapedArray(shape, dtype, weak_type=is_weak)


def validate(xs: PyTree, args: Any) -> tuple[PyTree, tuple[Any, ...]]:
    """Turn the tables in a user's `xs` and `args` into columns, and refuse what is ambiguous."""
    given, args, xs = xs, trees.as_args(args), records.as_columns(xs, "xs")
    is_transposed = xs is not given
    # The fast path keeps a tiny call quick. `_read_items` refuses an iterator.
    if all(type(x) in _SIMPLE_TYPES for x in (xs, *args)) or isinstance(xs, Iterator):
        return xs, args
    xs = equinox_modules.hide_in_items(xs)
    xs, args = trees.with_columns(xs, "xs", are_rows=True), trees.with_columns(args, "args")
    if not is_transposed:
        trees.refuse_lists_of_arrays(xs, "xs")
    labels.check({"xs": xs}, {"args": args})
    units.refuse_mixed(xs=xs, args=args)
    return xs, args


def as_items(xs: PyTree, name: str) -> tuple[PyTree, int]:
    """Read the items as `map` would, and count them."""
    rows, _ = _read_items(xs, keep_layout=False, name=name)
    return rows, len(jax.tree.leaves(rows)[0])


def _read_items(xs: PyTree, keep_layout: bool, name: str) -> tuple[PyTree, Layout | None]:
    """Return `xs` as a pytree of arrays of one length, and its layout if those are shards."""
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(xs, is_leaf=_is_one_array)

    def rebuilt(parts: Any) -> PyTree:
        return key_order.restore(structure.unflatten(parts), key_order.of(xs))

    layouts = {x._layout if isinstance(x, Sharded) else None for _, x in leaves}
    if any(layouts):
        if keep_layout and len(layouts) == 1:
            return rebuilt(x._in_order(x._shards) for _, x in leaves), layouts.pop()
        gathered = rebuilt(x.gather() if isinstance(x, Sharded) else x for _, x in leaves)
        return _read_items(equinox_modules.hide_in_items(gathered), keep_layout, name)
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
    """Return whether a node is a single leaf of `xs`. An iterator is one, so as to be refused."""
    return isinstance(x, Sharded | Iterator) or trees.is_list_of_numbers(x)


def _as_rows(x: Any, name: str) -> Array:
    if isinstance(x, Indices):
        return x
    return lazy.rows_of(x) if lazy.is_lazy(x) else arrays.as_array(x, name)


def _as_broadcast(x: Any, path: Any) -> Array:
    # A Python number stays as it is, to keep its weak type.
    if isinstance(x, numbers.Number) and not isinstance(x, np.generic):
        return x
    return arrays.in_native_order(arrays.as_array(x, _name("args", path)))


def _as_plain(x: Array) -> Any:
    """Convert an array to a NumPy scalar, since JAX traces all arithmetic on its own arrays."""
    return np.asarray(x)[()] if isinstance(x, jax.Array | np.ndarray) else x


def _name(argument: str, path: Any) -> str:
    return argument + jax.tree_util.keystr(path)
