"""Refuses inputs of pandas or xarray whose labels show that they are misaligned.

jaxrig pairs values by position. Aligning them by label would be a guess too, since an index that
was left over from sorting a table may mean nothing.
"""

import itertools
import re
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrig._inputs.trees import is_list_of_numbers
from jaxrig._support.type_aliases import PyTree

_UNNAMED = re.compile(r"dim_\d+")  # as xarray calls a dimension by default


class _Axis(NamedTuple):
    """One axis of a labelled array."""

    owner: str
    """The array's name, as the user would write it."""
    dims: tuple[Hashable, ...]
    """The names of all the array's dimensions, or `()` if they have none."""
    dim: Hashable
    shape: tuple[int, ...]
    length: int
    index: Any
    """The axis's labels as a pandas index, or `None`."""
    is_aligned: bool
    """Whether the array is one of those whose rows must line up."""
    is_row_axis: bool
    """Whether this axis runs over the rows of such an array."""


def has_dims(leaf: Any) -> bool:
    """Return whether a leaf is one of xarray's."""
    return hasattr(leaf, "isel")


def has_named_dims(leaf: Any) -> bool:
    return has_dims(leaf) and not all(_UNNAMED.fullmatch(str(dim)) for dim in leaf.dims)


def check(
    aligned: Mapping[str, PyTree],
    others: Mapping[str, PyTree],
    *,
    are_rows_apart: bool = True,
    row_dims: Collection[Hashable] = (),
) -> None:
    """Raise if the labels of two axes of equal length contradict each other.

    The rows of the `aligned` inputs must have the same labels. They lie along the first axis, or
    along `row_dims`. Any other two axes may have the same labels or none in common, and with
    `are_rows_apart` they are not compared with rows.
    """
    axes: list[_Axis] = []
    for inputs in (aligned, others):
        for name, tree in inputs.items():
            for axis in _axes(tree, name, inputs is aligned, row_dims):
                if not any(_is_duplicate(axis, known) for known in axes):
                    axes.append(axis)
    for a, b in itertools.combinations(axes, 2):
        if a.length == b.length and (a.is_row_axis == b.is_row_axis or not are_rows_apart):
            _compare(a, b, are_matched_by_name=bool(row_dims))


def check_rows(tree: PyTree, name: str, row_dims: Collection[Hashable]) -> None:
    """Check the labels as `check` does, of arrays that have only their rows in common."""
    rows = [axis for axis in _axes(tree, name, True, row_dims) if axis.is_row_axis]
    for a, b in itertools.combinations(rows, 2):
        if a.length == b.length:
            _compare(a, b, are_matched_by_name=bool(row_dims))


def columns_of(tree: PyTree) -> tuple[tuple[str, ...], ...]:
    """Return the names of the columns of each data frame in a tree, as text that can be saved."""
    leaves = jax.tree.leaves(tree, is_list_of_numbers)
    frames = (x for x in leaves if _is_labelled(x) and hasattr(x, "columns"))
    return tuple(tuple(map(str, frame.columns)) for frame in frames)


def check_columns(x: PyTree, fitted: tuple[tuple[str, ...], ...]) -> None:
    """Raise if a new `x` has a frame with some of the fitted one's columns in other places."""
    for now, then in zip(columns_of(x), fitted, strict=False):
        if now != then and set(now) & set(then):
            raise ValueError(
                f"x has the columns {list(now)}, but the fit's had {list(then)}, and they are "
                "paired by their places. Put them in that order, or pass .to_numpy()."
            )


def _axes(
    tree: PyTree, name: str, is_aligned: bool, row_dims: Collection[Hashable]
) -> Iterator[_Axis]:
    if not any(map(_is_labelled, jax.tree.leaves(tree, is_list_of_numbers))):
        return
    for path, leaf in jax.tree.leaves_with_path(tree, lambda node: type(node) is list):
        owner = name + jax.tree_util.keystr(path)
        if type(leaf) is list:  # each entry is a row, so none of its own axes is a row axis
            for i, row in enumerate(() if is_list_of_numbers(leaf) else leaf):
                yield from _axes(row, f"{owner}[{i}]", False, ())
        elif _is_labelled(leaf):
            dims = leaf.dims if has_named_dims(leaf) else ()
            indexes = map(leaf.indexes.get, leaf.dims) if has_dims(leaf) else leaf.axes
            for place, index in enumerate(indexes):
                dim, sizes = dims[place] if dims else None, (leaf.shape, leaf.shape[place])
                is_row = dim in row_dims if {*dims} & {*row_dims} else place == 0
                yield _Axis(owner, dims, dim, *sizes, index, is_aligned, is_aligned and is_row)


def _is_labelled(leaf: Any) -> bool:
    return not isinstance(leaf, np.ndarray | jax.Array | float) and (
        hasattr(leaf, "iloc") or hasattr(leaf, "indexes")
    )


def _is_duplicate(a: _Axis, b: _Axis) -> bool:
    """Return whether two axes are interchangeable, as those of one table's columns are."""
    if a._replace(owner="", index=None) != b._replace(owner="", index=None):
        return False
    return a.index is b.index or (a.index is not None and a.index.equals(b.index))


def _compare(a: _Axis, b: _Axis, are_matched_by_name: bool) -> None:
    """Raise if two axes of equal length have conflicting dimension names or labels."""
    if a.dims and b.dims and a.dim != b.dim:
        is_crossed = a.is_row_axis and b.is_row_axis and (a.dim in b.dims or b.dim in a.dims)
        is_transposed = a.shape == b.shape and a.dims != b.dims and {*a.dims} == {*b.dims}
        if (is_crossed or is_transposed) and not are_matched_by_name:
            raise ValueError(
                f"{a.owner} has the dimensions {a.dims} and {b.owner} has {b.dims}, but axes are "
                "paired by their places. Put them in one order with transpose, or pass .to_numpy()."
            )
    elif a.index is not None and b.index is not None and not a.index.equals(b.index):
        is_same_dim = bool(a.dims and b.dims) and (a.is_aligned or b.is_aligned)
        is_shared = a.index.to_flat_index().isin(b.index.to_flat_index())
        has_default = _is_default_index(a.index) or _is_default_index(b.index)
        if a.owner == b.owner:  # such as the two axes of a covariance
            conflicts = is_shared.all() and not has_default
        elif has_default and not is_same_dim:
            conflicts = is_shared.all()
        else:
            conflicts = is_shared.any() or is_same_dim or (a.is_row_axis and b.is_row_axis)
        if conflicts:
            detail = "the same labels in another order" if is_shared.all() else "other labels"
            along = f" along {dim!r}" if (dim := a.dim or b.dim) else ""
            raise ValueError(
                f"{b.owner} has {detail}{along} than {a.owner}, and values are paired by their "
                "places. Match the labels with reindex, or if the places are right, pass "
                ".to_numpy()."
            )


def _is_default_index(index: Any) -> bool:
    """Return whether an index only numbers the rows from 0."""
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))
