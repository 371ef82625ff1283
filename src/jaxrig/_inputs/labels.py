"""Refuses labelled inputs, of pandas or xarray, whose labels say that they do not line up.

jaxrig pairs values by their places. Reordering them would be a guess too, since an index that was
left over from sorting a table may mean nothing.
"""

import itertools
import re
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrig._inputs.trees import is_list_of_numbers
from jaxrig._types import PyTree

_UNNAMED = re.compile(r"dim_\d+")  # as xarray calls a dimension by default


class _Axis(NamedTuple):
    owner: str
    dims: tuple[Hashable, ...]
    """All of its array's, or none if they have no names."""
    dim: Hashable
    shape: tuple[int, ...]
    length: int
    index: Any
    """Its labels as pandas holds them, or `None`."""
    is_lined_up: bool
    is_leading: bool
    """Whether it counts the rows, of an input whose rows must line up."""


def has_dims(leaf: Any) -> bool:
    return hasattr(leaf, "isel")


def has_named_dims(leaf: Any) -> bool:
    return has_dims(leaf) and not all(_UNNAMED.fullmatch(str(dim)) for dim in leaf.dims)


def check(
    lined_up: Mapping[str, PyTree],
    others: Mapping[str, PyTree],
    *,
    are_rows_apart: bool = True,
    row_dims: Collection[Hashable] = (),
) -> None:
    """Raise if the labels of two axes of one length contradict each other.

    The rows of the `lined_up` inputs must have the same labels. They lie along the first axis, or
    along `row_dims`. Any other two axes may have the same labels or none in common, and with
    `are_rows_apart` they are not compared with rows.
    """
    axes: list[_Axis] = []
    for inputs in (lined_up, others):
        for name, tree in inputs.items():
            for axis in _axes(tree, name, inputs is lined_up, row_dims):
                if not any(_is_same(axis, known) for known in axes):
                    axes.append(axis)
    for a, b in itertools.combinations(axes, 2):
        if a.length == b.length and (a.is_leading == b.is_leading or not are_rows_apart):
            _compare(a, b, are_matched_by_name=bool(row_dims))


def check_rows(tree: PyTree, name: str, row_dims: Collection[Hashable]) -> None:
    """`check` for arrays that have their rows in common, and nothing else."""
    rows = [axis for axis in _axes(tree, name, True, row_dims) if axis.is_leading]
    for a, b in itertools.combinations(rows, 2):
        if a.length == b.length:
            _compare(a, b, are_matched_by_name=bool(row_dims))


def columns_of(tree: PyTree) -> tuple[tuple[Hashable, ...], ...]:
    """The columns of each data frame in a tree."""
    leaves = jax.tree.leaves(tree, is_list_of_numbers)
    return tuple(tuple(x.columns) for x in leaves if _is_labelled(x) and hasattr(x, "columns"))


def check_columns(x: PyTree, fitted: tuple[tuple[Hashable, ...], ...]) -> None:
    """Raise if a new `x` has a frame with some of the fitted one's columns in other places."""
    for now, then in zip(columns_of(x), fitted, strict=False):
        if now != then and set(now) & set(then):
            raise ValueError(
                f"x has the columns {list(now)}, but the fit's had {list(then)}, and they are "
                "paired by their places. Put them in that order, or pass .to_numpy()."
            )


def _axes(
    tree: PyTree, name: str, is_lined_up: bool, row_dims: Collection[Hashable]
) -> Iterator[_Axis]:
    if not any(map(_is_labelled, jax.tree.leaves(tree, is_list_of_numbers))):
        return
    for path, leaf in jax.tree.leaves_with_path(tree, lambda node: type(node) is list):
        owner = name + jax.tree_util.keystr(path)
        if type(leaf) is list:  # each entry is a row, whose own axes count no rows
            for i, row in enumerate(() if is_list_of_numbers(leaf) else leaf):
                yield from _axes(row, f"{owner}[{i}]", False, ())
        elif _is_labelled(leaf):
            dims = leaf.dims if has_named_dims(leaf) else ()
            indexes = map(leaf.indexes.get, leaf.dims) if has_dims(leaf) else leaf.axes
            for place, index in enumerate(indexes):
                dim, sizes = dims[place] if dims else None, (leaf.shape, leaf.shape[place])
                is_row = dim in row_dims if {*dims} & {*row_dims} else place == 0
                yield _Axis(owner, dims, dim, *sizes, index, is_lined_up, is_lined_up and is_row)


def _is_labelled(leaf: Any) -> bool:
    return not isinstance(leaf, np.ndarray | jax.Array | float) and (
        hasattr(leaf, "iloc") or hasattr(leaf, "indexes")
    )


def _is_same(a: _Axis, b: _Axis) -> bool:
    """The columns of one table need not be compared with each other, or each with the rest."""
    if a._replace(owner="", index=None) != b._replace(owner="", index=None):
        return False
    return a.index is b.index or (a.index is not None and a.index.equals(b.index))


def _compare(a: _Axis, b: _Axis, are_matched_by_name: bool) -> None:
    if a.dims and b.dims and a.dim != b.dim:
        is_crossed = a.is_leading and b.is_leading and (a.dim in b.dims or b.dim in a.dims)
        is_transposed = a.shape == b.shape and a.dims != b.dims and {*a.dims} == {*b.dims}
        if (is_crossed or is_transposed) and not are_matched_by_name:
            raise ValueError(
                f"{a.owner} has the dimensions {a.dims} and {b.owner} has {b.dims}, but axes are "
                "paired by their places. Put them in one order with transpose, or pass .to_numpy()."
            )
    elif a.index is not None and b.index is not None and not a.index.equals(b.index):
        is_one_dim = bool(a.dims and b.dims) and (a.is_lined_up or b.is_lined_up)
        is_shared = a.index.to_flat_index().isin(b.index.to_flat_index())
        has_default = _is_default(a.index) or _is_default(b.index)
        if a.owner == b.owner:  # as the two axes of a covariance
            conflicts = is_shared.all() and not has_default
        elif has_default and not is_one_dim:
            conflicts = is_shared.all()
        else:
            conflicts = is_shared.any() or is_one_dim or (a.is_leading and b.is_leading)
        if conflicts:
            fault = "the same labels in another order" if is_shared.all() else "other labels"
            along = f" along {dim!r}" if (dim := a.dim or b.dim) else ""
            raise ValueError(
                f"{b.owner} has {fault}{along} than {a.owner}, and values are paired by their "
                "places. Match the labels with reindex, or if the places are right, pass "
                ".to_numpy()."
            )


def _is_default(index: Any) -> bool:
    """Whether it only numbers the rows from 0."""
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))
