"""The axes that count many data sets, which become one for `map`, and their names and labels."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxrig._inputs import arrays, key_order, lazy
from jaxrig._inputs.arrays import is_numeric
from jaxrig._inputs.labels import has_dims
from jaxrig._inputs.trees import is_list_of_numbers
from jaxrig._parallel.options import as_count
from jaxrig._support.errors import did_you_mean
from jaxrig._support.type_aliases import PyTree

_MAX_SUGGESTED = 1000


class Labels(NamedTuple):
    """The dimensions and coordinates of the axes of many fits, in xarray's form."""

    dims: tuple[Hashable, ...]
    coords: dict[Hashable, tuple[tuple[Hashable, ...], np.ndarray]]

    @classmethod
    def of_index(cls, index: Any) -> Self:
        """Return the labels of a pandas index. Each level of a `MultiIndex` is a coordinate."""
        dim = index.name or "set"
        names = [dim] if index.nlevels == 1 else index.to_frame().columns
        levels = (index.get_level_values(i).to_numpy() for i in range(index.nlevels))
        return cls((dim,), {name: ((dim,), x) for name, x in zip(names, levels, strict=True)})

    def find(self, label: Any) -> Any:
        """Return the index of the set with a label, or of several by a list of labels or a mask.

        A tuple has a label for each axis, or for each level of one axis. It may omit trailing ones.
        """
        if isinstance(label, slice):
            raise TypeError("loc takes labels, or a list of them. For a slice, use fits[i:j].")
        if not isinstance(label, tuple) and (isinstance(label, list) or np.ndim(label)):
            if len(self.dims) > 1:
                raise TypeError("For sets with several axes, select from to_xarray() or by index.")
            if len(label) and all(np.asarray(x).dtype == bool and not np.ndim(x) for x in label):
                return np.asarray(label)
            return np.concatenate([np.atleast_1d(self.find(x)) for x in label] or [[]]).astype(int)
        levels = [(dim, x) for dim in self.dims for x in self._levels(dim)]
        may_be_one_label = isinstance(label, tuple) and len(levels) == 1
        if may_be_one_label and label in (whole := levels[0][1].tolist()):
            return whole.index(label)
        parts = label if isinstance(label, tuple) else (label,)
        if not 0 < len(parts) <= len(levels):
            raise KeyError(f"{label!r} has {len(parts)} parts, but the labels have {len(levels)}.")
        matches: dict[Hashable, Any] = {}
        for part, (dim, values) in zip(parts, levels, strict=False):
            wanted = np.array(part, values.dtype.kind) if values.dtype.kind in "mM" else part
            matches[dim] = matches.get(dim, True) & (values == wanted)
            if not matches[dim].any():
                hint = did_you_mean(str(part), map(str, values[:_MAX_SUGGESTED]))
                raise KeyError(f"No fit has the label {label!r}.{hint}")
        is_whole = len(parts) == len(levels) or len(self.dims) > 1
        found = (np.flatnonzero(x) for x in matches.values())
        index = tuple(int(x[0]) if len(x) == 1 and is_whole else x for x in found)
        return index if len(index) > 1 else index[0]

    def _levels(self, dim: Hashable) -> list[np.ndarray]:
        """Return the arrays that label a dimension: its coordinate, or its `MultiIndex` levels."""
        if dim in self.coords:
            return [self.coords[dim][1]]
        if levels := [values for dims, values in self.coords.values() if dims == (dim,)]:
            return levels
        raise KeyError(f"The dimension {dim!r} has no labels. Select by index: fits[i].")

    def select(self, rows: Any) -> "Labels | None":
        """Return the labels of `fits[rows]`, or `None` if fancy indexing mixes the axes."""
        rows = rows if isinstance(rows, tuple) else (rows,)
        is_basic = all(isinstance(row, int | np.integer | slice) for row in rows)
        if not is_basic and (len(rows) > 1 or np.ndim(rows[0]) != 1):
            return None
        index = dict.fromkeys(self.dims, slice(None)) | dict(zip(self.dims, rows, strict=False))

        def remaining(dims: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
            return tuple(dim for dim in dims if not isinstance(index[dim], int | np.integer))

        coords = {
            name: (remaining(dims), np.asarray(values[tuple(index[dim] for dim in dims)]))
            for name, (dims, values) in self.coords.items()
        }
        return Labels(remaining(self.dims), coords)


@dataclasses.dataclass(frozen=True)
class SetAxes:
    """The shape and the labels of the leading axes that count the data sets."""

    shape: tuple[int, ...]
    labels: Labels | None = None
    point_dims: tuple[Hashable, ...] = ()
    """The dimensions of a `DataArray` that one fit spans."""

    @property
    def dims(self) -> tuple[Hashable, ...]:
        """The dimensions of a `DataArray` that count the sets."""
        return self.labels.dims if self.labels and self.point_dims else ()

    @classmethod
    def of(cls, data: PyTree, set_axes: int, dim: Any, name: str) -> Self:
        """Find the axes from the first array in `data`, and the user's `set_axes` or `dim`."""
        count = as_count("set_axes", set_axes, least=1)
        leaves = jax.tree.leaves(data, lambda node: isinstance(node, list))  # a list is one array
        first: Any = next(iter(leaves), None)
        if has_dims(first):
            return cls._of_data_array(first, count, dim, name)
        if dim is not None:
            raise TypeError(
                f"dim={dim!r} names a dimension, but {name} is no xarray.DataArray. Put the axes "
                "that count the sets first, and give their number as set_axes."
            )
        if hasattr(first, "iloc") and count == 1:
            return cls(first.shape[:1], Labels.of_index(first.index))
        return cls(_leading_shape(first, count, name))

    @classmethod
    def _of_data_array(cls, array: Any, count: int, dim: Any, name: str) -> Self:
        if dim is None:
            _leading_shape(array, count, name)
            points = array.dims[count:]
        else:
            points = tuple(dim) if isinstance(dim, list | tuple) else (dim,)
        dims = tuple(d for d in array.dims if d not in points)
        if len(dims) + len(points) != array.ndim or not dims or count not in (1, len(dims)):
            raise ValueError(
                f"dim={dim!r} must name some of the dimensions of {name}, {array.dims}: those "
                "that one fit spans. The others count the sets, so leave set_axes out."
            )
        stacked = {dim for dim, index in array.indexes.items() if index.nlevels > 1} & {*dims}
        coords = {
            name: (x.dims, x.to_numpy())
            for name, x in array.coords.items()
            if {*x.dims} <= {*dims} and name not in stacked  # whose levels are coordinates too
        }
        return cls(tuple(array.sizes[d] for d in dims), Labels(dims, coords), points)

    def flatten(self, tree: PyTree, name: str) -> PyTree:
        """Merge the set axes of a per-set argument into one. Lazy arrays stay unread."""

        def visit(path: Any, leaf: Any) -> Any:
            return self._flatten_leaf(leaf, name + jax.tree_util.keystr(path))

        if len(self.shape) == 1 and not self.point_dims:
            return tree
        return key_order.map_with_paths(visit, tree, is_list_of_numbers)

    def align(self, tree: PyTree) -> PyTree:
        """Transpose the named dimensions of a shared `x` into the order of the data's."""

        def visit(leaf: Any) -> Any:
            is_ours = has_dims(leaf) and {*leaf.dims} <= {*self.point_dims}
            return leaf.transpose(*self.point_dims, missing_dims="ignore") if is_ours else leaf

        return key_order.map_leaves(visit, tree) if len(self.point_dims) > 1 else tree

    def _flatten_leaf(self, leaf: Any, name: str) -> Any:
        leaf = _with_its_mask(leaf, name) if isinstance(leaf, list) else leaf
        if not is_numeric(leaf) or not np.ndim(leaf):
            return leaf
        order, count = self._axis_order(leaf, name), len(self.shape)
        if (lead := tuple(leaf.shape[axis] for axis in order[:count])) != self.shape:
            raise ValueError(
                f"{name} has a row for each set, so it needs leading axes of {self.shape}, but it "
                f"has {lead}."
            )
        leaf = leaf if lazy.is_lazy(leaf) or not has_dims(leaf) else leaf.data
        if lazy.is_lazy(leaf) or isinstance(leaf, np.memmap):
            return lazy.rows_of(leaf, count, order)
        is_plain = hasattr(leaf, "reshape") and not hasattr(leaf, "compute")
        leaf = (leaf if is_plain else _with_its_mask(leaf, name)).transpose(order)
        return leaf.reshape(math.prod(self.shape), *leaf.shape[count:])

    def _axis_order(self, leaf: Any, name: str) -> list[int]:
        """Return the permutation of an array's axes that puts the set axes first."""
        if not (has_dims(leaf) and self.labels and {*leaf.dims} & {*self.labels.dims}):
            return list(range(leaf.ndim))
        if missing := [dim for dim in self.labels.dims if dim not in leaf.dims]:
            raise ValueError(
                f"{name} has a row for each set, but lacks the dimensions {missing}. Add them "
                "with its broadcast_like or expand_dims."
            )
        known = [dim for dim in (*self.labels.dims, *self.point_dims) if dim in leaf.dims]
        return list(map(leaf.dims.index, dict.fromkeys([*known, *leaf.dims])))


def _with_its_mask(value: Any, name: str) -> Any:
    """Read a value as an array, which is a masked array if any of its values are masked."""
    array, mask = arrays.as_array_and_mask(value, name)
    return array if mask is None else np.ma.array(array, mask=mask)


def _leading_shape(array: Any, count: int, name: str) -> tuple[int, ...]:
    array = arrays.range_as_array(array, name)
    if isinstance(array, list):
        shape = (len(array),) if count == 1 else arrays.as_array_and_mask(array, name)[0].shape
    else:
        shape = np.shape(array)
    if len(shape) < count > 1:  # a scalar is refused later, where the data are read
        raise ValueError(f"{name} has shape {shape}, which has fewer axes than set_axes={count}.")
    return tuple(shape[:count])
