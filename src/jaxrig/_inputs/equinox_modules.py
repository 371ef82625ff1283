"""Hides from JAX the leaves of Equinox modules that are not arrays, such as activations.

Those have no axis to map over, so all items share them, as under `equinox.filter_vmap`.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrig._inputs import arrays, key_order, trees
from jaxrig._support.type_aliases import PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Hidden:
    """A leaf held as static data, so that JAX neither traces nor maps over it."""

    value: Any
    kind: type  # since 1, 1.0 and True are equal


def hide_in_items(xs: PyTree) -> PyTree:
    """Hide all but the arrays in each module, or all but its lists of numbers if it has none."""
    return _in_each_module(_hide_all_but_arrays, xs)


def hide_in_results(results: PyTree) -> PyTree:
    """Hide all but the arrays and numbers in each module, which are stacked as anywhere else."""
    return _in_each_module(lambda module: _hide(module, arrays.is_numeric), results)


def are_hidden_in(tree: PyTree) -> bool:
    return "equinox" in sys.modules and any(map(_is_hidden, jax.tree.leaves(tree, _is_hidden)))


def reveal(tree: PyTree) -> PyTree:
    """Put the hidden leaves of a tree back."""
    if not are_hidden_in(tree):
        return tree
    return key_order.map_leaves(lambda x: x.value if _is_hidden(x) else x, tree, is_leaf=_is_hidden)


def _hide_all_but_arrays(module: Any) -> Any:
    lengths = {np.shape(x)[:1] for x in jax.tree.leaves(module) if _is_array(x)}
    if not lengths:
        return _hide(module, lambda x: type(x) is list, trees.is_list_of_numbers)
    for path, x in jax.tree.leaves_with_path(module, trees.is_list_of_numbers):
        if type(x) is list and x and (len(x),) in lengths and not any(map(_is_array, x)):
            raise ValueError(
                f"{type(module).__name__}{jax.tree_util.keystr(path)} is a list with as many "
                "numbers as there are items. Make it an array if each item has one of them, or a "
                "tuple if they share it."
            )
    return _hide(module, _is_array)


def _is_array(leaf: Any) -> bool:
    return arrays.is_numeric(leaf) and not isinstance(leaf, int | float | complex | np.generic)


def _hide(module: Any, is_visible: Callable[[Any], bool], is_leaf: key_order.IsLeaf = None) -> Any:
    return key_order.map_leaves(
        lambda x: x if is_visible(x) else _Hidden(x, type(x)), module, is_leaf=is_leaf
    )


def _in_each_module(change: Callable[[Any], Any], tree: PyTree) -> PyTree:
    if (base := getattr(sys.modules.get("equinox"), "Module", None)) is None:
        return tree

    def is_module(node: Any) -> bool:
        return isinstance(node, base)

    if not any(map(is_module, jax.tree.leaves(tree, is_module))):
        return tree
    return key_order.map_leaves(lambda x: change(x) if is_module(x) else x, tree, is_leaf=is_module)


def _is_hidden(node: Any) -> bool:
    return type(node) is _Hidden
