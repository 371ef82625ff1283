"""Turns items that are written one by one, as in a list of dicts, into a pytree of columns."""

import itertools
import reprlib
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._inputs import arrays, key_order, trees
from jaxrig._jaxpr.key_arrays import is_key_array
from jaxrig._support.type_aliases import PyTree

_TUPLE_ITERATORS = (
    itertools.product,
    itertools.combinations,
    itertools.combinations_with_replacement,
    itertools.permutations,
    zip,
)
_PLAIN = (int, float, complex, list, np.generic, np.ma.MaskedArray, jax.Array)
_MAX_ITEMS = 1_000_000  # from an iterator, which has no length and makes a Python tuple for each


@jax.tree_util.register_pytree_with_keys_class
class Record:
    """A row of a record array. Its fields are read by name, attribute or position, as in NumPy."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def __getitem__(self, field: str | int) -> Any:
        return self._fields[field] if isinstance(field, str) else tuple(self)[field]

    def __getattr__(self, name: str) -> Any:
        fields = vars(self).get("_fields", {})  # pickle looks up attributes before it is set
        if name not in fields:
            raise AttributeError(f"The record has no field {name!r}. It has {', '.join(fields)}.")
        return fields[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fields.values())

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Record({self._fields})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        keyed = [(jax.tree_util.DictKey(name), x) for name, x in self._fields.items()]
        return keyed, tuple(self._fields)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> Self:
        return cls(dict(zip(names, values, strict=True)))


def as_columns(xs: Any, name: str) -> PyTree:
    """Transpose a record array, an iterator of tuples, or a list of dicts or tuples of numbers.

    Any other value is returned as it is.
    """
    if isinstance(xs, np.ndarray) and xs.dtype.names:
        if xs.ndim != 1:
            raise ValueError(
                f"{name} is a record array with {xs.ndim} axes. Give it one, with {name}.ravel(), "
                "or pass a dict of its fields."
            )
        return Record({key: as_columns(xs[key], f"{name}[{key!r}]") for key in xs.dtype.names})
    if isinstance(xs, _TUPLE_ITERATORS):
        return _transposed(_entries(xs, name), name)
    return _transposed(xs, name) if type(xs) is list and xs and _is_record(xs[0]) else xs


def _is_record(entry: Any) -> bool:
    """Return whether an entry is a container that holds a scalar, which has no axis to map over."""
    leaves = jax.tree.leaves(entry, trees.is_list_of_numbers)
    return any(x is not entry and arrays.is_scalar(x) for x in leaves)


def _entries(iterator: Iterator[Any], name: str) -> list[Any]:
    entries = list(itertools.islice(iterator, _MAX_ITEMS + 1))
    if len(entries) > _MAX_ITEMS:
        raise ValueError(
            f"{name} is an iterator of over {_MAX_ITEMS:,} items. Pass a tuple of arrays, such as "
            "tuple(x.ravel() for x in np.meshgrid(a, b, indexing='ij'))."
        )
    if not entries:
        raise ValueError(
            f"{name} is an iterator that is empty, or that an earlier call has used up. To use "
            "one twice, make it a list first."
        )
    return entries


def _transposed(entries: list[Any], name: str) -> PyTree:
    first = entries[0]
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(first, trees.is_list_of_numbers)
    rows = []
    for index, entry in enumerate(entries):
        try:
            rows.append(structure.flatten_up_to(entry))
        except (TypeError, ValueError):
            raise ValueError(
                f"{name}[{index}]={reprlib.repr(entry)} is not laid out as {name}[0]="
                f"{reprlib.repr(first)} is. Give every item the same keys, or the same length."
            ) from None
    columns = (
        _column(list(values), f"{name}[:]{jax.tree_util.keystr(path)}")
        for (path, _), values in zip(leaves, zip(*rows, strict=True), strict=True)
    )
    return key_order.restore(structure.unflatten(columns), key_order.of(first))


def _column(values: list[Any], name: str) -> Any:
    """Stack one field's values from all the items into an array."""
    samples = {type(x): x for x in values}.values()
    others = [x for x in samples if not (arrays.is_numeric(x) or type(x) is list)]
    if any(x is None for x in samples):
        raise ValueError(f"{name} is None in some items. Give it a number, such as NaN, in all.")
    if len(others) == len(samples):  # a label, which is an error only if it is read
        return trees.TextColumn(name)
    if others:
        raise TypeError(
            f"{name} is a number in some items, and {others[0]!r} in another. Map over each kind "
            "in a call of its own."
        )
    if labelled := [x for x in samples if not (isinstance(x, _PLAIN) or type(x) is np.ndarray)]:
        raise TypeError(
            f"{name} holds a {type(labelled[0]).__name__}, whose units or labels could differ from "
            "item to item. Convert each to a plain array or number."
        )
    if is_key_array(values[0]):
        return jnp.stack(values)
    return arrays.as_array(values, name)
