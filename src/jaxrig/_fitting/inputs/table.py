"""A long table, which has a row for each point and a label that says which fit the row is for."""

import dataclasses
import functools
import reprlib
from collections.abc import Collection, Hashable, Mapping
from typing import Any, Self

import numpy as np

from jaxrig._fitting.inputs import dimensions
from jaxrig._fitting.inputs.bad_values import as_mask
from jaxrig._fitting.inputs.set_axes import Labels, SetAxes
from jaxrig._inputs import arrays, key_order, labels, trees, units
from jaxrig._support.type_aliases import PyTree

COLUMNS = "x", "ys", "sigma", "mask", "likelihood"
"""The arguments whose arrays have an entry for each row."""
_PER_GROUP = "p0", "bounds"


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The arguments of `fit_many` with `groups`, and the index of each group's rows."""

    arguments: dict[str, Any]
    """The arguments of `fit_many`, as plain copies. `groups` holds each row's group number."""

    @classmethod
    def read(cls, groups: Any, per_set: Collection[str], **given: Any) -> tuple[Self, Labels]:
        """Validate and copy the arguments, and return the table and the labels of its groups."""
        given = {name: trees.with_columns(x, name) for name, x in given.items()}
        if isinstance(y := given["ys"], Mapping) or np.ndim(y) != 1:
            raise ValueError("With groups, ys must be one column, with a value for each row.")
        matched = dimensions.align_with_y(given | {"y": y}, SetAxes(()), ())
        labels.check({"ys": y, "groups": groups}, {})
        numbers, names = _number_groups(groups, len(y))
        units.refuse_mixed(x=given["x"])
        reader = _ColumnReader(len(y))
        given |= {name: trees.map_arrays(reader, matched[name], name) for name in ("x", "ys")}
        given["likelihood"] = trees.map_arrays(reader, matched["likelihood"], "likelihood")
        if (sigma := matched["sigma"]) is not None:
            given["sigma"] = reader(sigma, "sigma") * units.sigma_factor(y, sigma)
            if given["sigma"].ndim > 1:
                raise ValueError("With groups, sigma must be a number or a column, not a matrix.")
        given["mask"] = reader.mask(matched["mask"])
        own = [name for name in _PER_GROUP if name in per_set]
        for name in _PER_GROUP:
            value = given[name]
            given[name] = _read_per_group(value, names, name) if name in own else _copy(value)
        return cls(given | {"groups": numbers, "per_set": own}), names

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The number of rows in each group."""
        return np.bincount(self.arguments["groups"])

    @functools.cached_property
    def _order(self) -> np.ndarray:
        """The row indices, sorted stably by group. NumPy sorts short integers fastest."""
        numbers = self.arguments["groups"]
        return np.argsort(numbers.astype(np.min_scalar_type(len(self.lengths))), kind="stable")

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        """The position in `_order` at which each group begins."""
        return np.cumsum(self.lengths) - self.lengths  # type: ignore[no-any-return]

    def rows(self, groups: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's row indices, padded with its last, and a mask of the real rows."""
        lengths, places = self.lengths[groups, None], np.arange(length)
        rows = self._order[self._offsets[groups, None] + np.minimum(places, lengths - 1)]
        return rows, places < lengths

    def select(self, rows: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
        """Return the arguments with columns taken at `rows`, and per-group values at `groups`."""
        chosen = dict.fromkeys(COLUMNS, rows) | dict.fromkeys(self.arguments["per_set"], groups)
        return {
            name: _take(x, chosen[name]) if name in chosen else x
            for name, x in self.arguments.items()
            if name not in ("groups", "per_set")
        }

    def of_groups(self, groups: np.ndarray) -> Self:
        """Return the table of these groups alone. Its rows keep their order."""
        lengths = self.lengths[groups]
        numbers = np.repeat(np.arange(len(groups)), lengths)
        shifts = self._offsets[groups] - (np.cumsum(lengths) - lengths)
        rows = self._order[np.arange(len(numbers)) + shifts[numbers]]
        order = np.argsort(rows, kind="stable")
        return type(self)(
            self.arguments | self.select(rows[order], groups) | {"groups": numbers[order]}
        )


class _ColumnReader:
    """Copies columns, and gathers their masks."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._masks: list[np.ndarray] = []

    def __call__(self, value: Any, name: str) -> np.ndarray:
        array, masked = arrays.as_numbers_and_mask(value, name, may_be_complex=True)
        if array.ndim and len(array) != self._length:
            raise ValueError(
                f"{name} has shape {array.shape}, but with groups it needs one entry for each of "
                f"the {self._length} rows. Let the model close over what all groups share."
            )
        if masked is not None:
            self._masks.append(~masked.reshape(*masked.shape[:1], -1).any(axis=-1))
        return trees.copied(array)  # type: ignore[no-any-return]

    def mask(self, given: Any) -> np.ndarray | None:
        """Return a mask of the rows that count, from the given mask and those of the columns."""
        if given is not None:
            self._masks.append(as_mask(self(given, "mask"), "mask"))
        everywhere = np.ones(self._length, bool)
        return functools.reduce(np.logical_and, self._masks, everywhere) if self._masks else None


def _number_groups(groups: Any, length: int) -> tuple[np.ndarray, Labels]:
    """Return each row's group number, in the sorted order of the labels, and those labels."""
    groups = groups.to_frame() if getattr(groups, "nlevels", 1) > 1 else groups
    is_sequence = isinstance(groups, list | tuple) and len(groups) > 0
    if isinstance(groups, Mapping) or hasattr(groups, "columns"):
        keys = {name: groups[name] for name in getattr(groups, "columns", groups)}
    elif is_sequence and np.shape(groups[0]) == (length,):
        keys = {getattr(x, "name", None) or f"group_{k}": x for k, x in enumerate(groups)}
    else:
        keys = {getattr(groups, "name", None) or "group": groups}
    codes, levels = zip(*(_factorise(x, length) for x in keys.values()), strict=True)
    if len(keys) == 1:
        (dim,) = keys
        return codes[0], Labels((dim,), {dim: ((dim,), levels[0])})
    sizes = tuple(map(len, levels))
    distinct, numbers = np.unique(np.ravel_multi_index(codes, sizes), return_inverse=True)
    named = zip(keys, levels, np.unravel_index(distinct, sizes), strict=True)
    coords: dict[Hashable, Any] = {name: (("set",), level[k]) for name, level, k in named}
    return numbers, Labels(("set",), coords)


def _factorise(column: Any, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's code and the sorted distinct labels, as `pandas.factorize` does."""
    if np.shape(column) != (length,):
        raise ValueError(
            f"groups={reprlib.repr(column)} must have a label for each of the {length} rows, as "
            "table['name'] has. For several such columns, pass a table of them."
        )
    if hasattr(column, "factorize"):  # pandas is quicker, and keeps the order of categories
        codes, levels = column.factorize(sort=True)
        is_missing = codes < 0
    else:
        values = np.asarray(column)
        is_missing = np.ma.getmaskarray(column) | (values != values)
        is_missing |= values.dtype == object and np.equal(values, None)
        levels, codes = np.unique(values[~is_missing], return_inverse=True)
    if is_missing.any():
        raise ValueError(
            f"groups has no label for {is_missing.sum():,} rows, the first at index "
            f"{is_missing.argmax()}. Label those rows, or drop them."
        )
    return codes, np.asarray(levels)


def _read_per_group(tree: PyTree, names: Labels, name: str) -> PyTree:
    """Read an argument with an entry for each group, and check its length and labels."""
    expected = list(zip(*(values.tolist() for _, values in names.coords.values()), strict=True))

    def read(leaf: Any) -> Any:
        if not (arrays.is_numeric(leaf) or isinstance(leaf, list)) or not np.ndim(leaf):
            return leaf
        if len(leaf) != len(expected):
            raise ValueError(
                f"{name} is in per_set, so it needs an entry for each of the {len(expected)} "
                f"groups, in the sorted order of their labels, but it has shape {np.shape(leaf)}."
            )
        if hasattr(leaf, "iloc"):
            own = Labels.of_index(leaf.index).coords.values()
            if list(zip(*(values.tolist() for _, values in own), strict=True)) != expected:
                raise ValueError(
                    f"{name} has other labels than the sorted groups, and values are paired by "
                    "their places. Use its sort_index, or if the places are right, .to_numpy()."
                )
        return np.array(arrays.as_numbers(leaf, name))

    return key_order.map_leaves(read, tree, is_leaf=trees.is_list_of_numbers)


def _copy(tree: PyTree) -> PyTree:
    return key_order.map_leaves(lambda x: x.copy() if hasattr(x, "copy") else x, tree)


def _take(tree: PyTree, index: np.ndarray) -> PyTree:
    def take(leaf: Any) -> Any:
        return leaf[index] if isinstance(leaf, np.ndarray) and leaf.ndim else leaf

    return key_order.map_leaves(take, tree)
