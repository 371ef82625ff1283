"""Carries the leaves of Equinox modules that are not arrays, such as activation functions.

They have no axis to map over, so all items share them, as under `equinox.filter_vmap`.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxrig._inputs import arrays, key_order, trees
from jaxrig._types import PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Hidden:
    """A pytree with no leaves, which stands for one."""

    value: Any
    kind: type  # since 1, 1.0 and True are equal


def hide_in_items(xs: PyTree) -> PyTree:
    """A list of numbers is an array there, as it is outside a module."""

    def is_array(leaf: Any) -> bool:
        is_number = isinstance(leaf, int | float | complex)
        return type(leaf) is list or (arrays.is_numeric(leaf) and not is_number)

    return _hide(xs, is_array, trees.is_list_of_numbers)


def hide_in_results(results: PyTree) -> PyTree:
    """Python's numbers are stacked there, as they are outside a module."""
    return _hide(results, arrays.is_numeric)


def are_hidden_in(tree: PyTree) -> bool:
    return "equinox" in sys.modules and any(map(_is_hidden, jax.tree.leaves(tree, _is_hidden)))


def reveal(tree: PyTree) -> PyTree:
    if not are_hidden_in(tree):
        return tree
    return key_order.map_leaves(lambda x: x.value if _is_hidden(x) else x, tree, is_leaf=_is_hidden)


def _hide(tree: PyTree, stays: Callable[[Any], bool], is_leaf: key_order.IsLeaf = None) -> PyTree:
    if (module := getattr(sys.modules.get("equinox"), "Module", None)) is None:
        return tree

    def is_module(node: Any) -> bool:
        return isinstance(node, module)

    def visit(node: Any) -> Any:
        if not is_module(node):
            return node
        return key_order.map_leaves(
            lambda x: x if stays(x) else _Hidden(x, type(x)), node, is_leaf=is_leaf
        )

    if not any(map(is_module, jax.tree.leaves(tree, is_module))):
        return tree
    return key_order.map_leaves(visit, tree, is_leaf=is_module)


def _is_hidden(node: Any) -> bool:
    return type(node) is _Hidden
