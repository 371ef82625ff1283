"""Preserves the order of a user's dicts, whose keys JAX sorts whenever it rebuilds a pytree.

The leaves stay in JAX's order, so programs and checkpoints do not depend on how a dict was written.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from jaxrig._support.type_aliases import PyTree

KeyOrder: TypeAlias = tuple[tuple[Any, ...], ...]
"""The keys of each dict in a pytree, as they were written. It is empty if all are sorted."""
IsLeaf: TypeAlias = Callable[[Any], bool] | None
Tree = TypeVar("Tree")

_MAX_SEARCHED = 64  # a longer list of numbers is not searched for dicts


def of(tree: PyTree) -> KeyOrder:
    """Return the order of the keys in a tree's dicts, or `()` if JAX would not change it."""
    if isinstance(tree, np.ndarray) or not (found := written(tree)):
        return ()
    return found if any(list(keys) != sorted(keys) for keys in found) else ()


def written(tree: PyTree) -> KeyOrder:
    """Return the keys of each dict in a tree, even if all are sorted."""
    return tuple(map(tuple, _dicts(tree)))


def restore(tree: Tree, order: KeyOrder) -> Tree:
    """Reorder in place the dicts of a tree that JAX has just built, and return it.

    A dict that has taken the place of a leaf is left alone.
    """
    remaining = list(order)
    for node in _dicts(tree) if order else ():
        if remaining and node.keys() == set(remaining[0]):
            node.update({key: node.pop(key) for key in remaining.pop(0)})
    return tree


def map_leaves(fn: Callable[..., Any], tree: PyTree, *rest: PyTree, is_leaf: IsLeaf = None) -> Any:
    """Apply `jax.tree.map`, preserving the order of the first tree's dicts."""
    if type(tree) is np.ndarray:
        return fn(tree, *rest)
    return restore(jax.tree.map(fn, tree, *rest, is_leaf=is_leaf), of(tree))


def map_with_paths(fn: Callable[[Any, Any], Any], tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """Apply `jax.tree.map_with_path`, preserving the order of the dicts."""
    if type(tree) is np.ndarray:
        return fn((), tree)
    return restore(jax.tree.map_with_path(fn, tree, is_leaf=is_leaf), of(tree))


def with_ordered_dicts(tree: PyTree) -> PyTree:
    """Replace each dict by an `OrderedDict`, whose leaves JAX takes in the written order."""

    def convert(node: Any) -> Any:
        if not _is_dict(node):
            return node
        return OrderedDict((key, with_ordered_dicts(value)) for key, value in node.items())

    return jax.tree.map(convert, tree, is_leaf=_is_dict)


def _is_dict(node: Any) -> bool:
    return type(node) in (dict, defaultdict)


def _dicts(tree: PyTree) -> list[dict[Any, Any]]:
    found = []

    def note(node: Any) -> bool:
        if _is_dict(node):
            found.append(node)
        return type(node) is list and len(node) > _MAX_SEARCHED and isinstance(node[0], int | float)

    jax.tree.leaves(tree, note)
    return found
