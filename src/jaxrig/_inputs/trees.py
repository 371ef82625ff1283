"""Reads the containers that users nest their arrays in: dicts, lists, tuples and tables."""

import dataclasses
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from jaxrig._inputs import arrays, key_order
from jaxrig._support.type_aliases import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class TextColumn:
    """A placeholder for a column of text or dates, which raises only if the function uses it."""

    name: str

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{self.name} holds text or dates, which JAX cannot compute with. Turn it into "
            "numbers first, as with pandas.factorize or a comparison."
        )

    __array__ = __jax_array__ = __bool__ = __getitem__ = __iter__ = __str__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = refuse
    __truediv__ = __rtruediv__ = refuse


jax.tree_util.register_pytree_node(
    TextColumn, lambda column: ((), column.name), lambda name, _: TextColumn(name)
)


def as_args(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple, not the {type(args).__name__} {reprlib.repr(args)}. "
            "For one argument, write args=(value,)."
        )
    return tuple(args)


def with_columns(tree: PyTree, name: str, *, are_rows: bool = False) -> PyTree:
    """Return `tree` with each xarray `Dataset` as a dict, and each text column as a placeholder.

    With `are_rows`, a list of strings is a column too, and not a constant.
    """

    def is_text_list(node: Any) -> bool:
        return are_rows and type(node) is list and bool(node) and isinstance(node[0], str)

    def is_leaf(node: Any) -> bool:
        return is_text_list(node) or is_list_of_numbers(node)

    if all(_is_plain(x) and not is_text_list(x) for x in jax.tree.leaves(tree, is_leaf)):
        return tree

    def visit(path: Any, leaf: Any) -> Any:
        own = name + jax.tree_util.keystr(path)
        if isinstance(leaf, Mapping) and hasattr(leaf, "data_vars"):
            return with_columns(dict(leaf), own)
        is_column = path and isinstance(path[-1], jax.tree_util.DictKey)
        is_text = is_text_list(leaf) or not (_is_plain(leaf) or arrays.holds_numbers(leaf))
        return TextColumn(own) if is_column and is_text else leaf

    return key_order.map_with_paths(visit, tree, is_leaf)


def refuse_text(tree: PyTree) -> None:
    for node in jax.tree.leaves(tree, lambda x: isinstance(x, TextColumn) or is_list_of_numbers(x)):
        if isinstance(node, TextColumn):
            node.refuse()


def _is_plain(leaf: Any) -> bool:
    """Return whether a leaf is certainly neither an array of text nor a table."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, jax.Array | int | float | list) or not arrays.is_numeric(leaf)


def is_list_of_numbers(node: Any) -> bool:
    """Return whether a node is a list of numbers, perhaps nested, which counts as one array."""
    return isinstance(node, list) and all(
        type(x) is float or arrays.is_scalar(x) or is_list_of_numbers(x) for x in node
    )


def refuse_lists_of_arrays(tree: PyTree, name: str, *, is_outermost: bool = True) -> None:
    """Raise for a list of arrays, which could be either a list of items or a pytree.

    A list of lists is a list of items, while JAX would map across the arrays of a list. Within a
    dict or a tuple, a list is a pytree unless it has several entries of the same shapes.
    """
    if type(tree) is list and not is_list_of_numbers(tree) and any(map(_holds_arrays, tree)):
        forms = {str(jax.tree.map(np.shape, entry, is_leaf=is_list_of_numbers)) for entry in tree}
        if is_outermost or len(forms) == 1 < len(tree):
            raise TypeError(
                f"{name} is a list of arrays, which could be one item each, or the parts of every "
                f"item. For the first pass np.stack({name}), and for the second tuple({name})."
            )
    if type(tree) in (dict, list, tuple) and not is_list_of_numbers(tree):
        for key, entry in tree.items() if type(tree) is dict else enumerate(tree):
            refuse_lists_of_arrays(entry, f"{name}[{key!r}]", is_outermost=False)


def _holds_arrays(tree: PyTree) -> bool:
    return any(map(arrays.is_numeric, jax.tree.leaves(tree)))


def map_arrays(fn: Callable[[Any, str], Any], tree: PyTree, name: str) -> PyTree:
    """Apply `fn(leaf, its name)` to each numeric leaf. A list or tuple of numbers is one leaf."""

    def visit(path: Any, leaf: Any) -> Any:
        is_data = _is_sequence_of_numbers(leaf) or arrays.is_numeric(leaf)
        return fn(leaf, name + jax.tree_util.keystr(path)) if is_data else leaf

    return key_order.map_with_paths(
        visit, tree, lambda node: _is_sequence_of_numbers(node) or arrays.is_sparse(node)
    )


def _is_sequence_of_numbers(node: Any) -> bool:
    """Return whether a node is one array. Lists nest, while a tuple of lists is several arrays."""
    if type(node) not in (list, tuple, range) or not node:
        return False
    if type(node) is range:
        return True
    if type(node) is list and all(map(_is_sequence_of_numbers, node)):
        return True
    return all(map(arrays.is_scalar, node))


def copied(tree: PyTree) -> PyTree:
    """Copy a tree's NumPy arrays, in native byte order, so that later edits cannot reach them."""

    def copy(leaf: Any) -> Any:
        is_numpy = isinstance(leaf, np.ndarray)
        return np.array(leaf, leaf.dtype.newbyteorder("=")) if is_numpy else leaf

    return key_order.map_leaves(copy, tree)


def widened(tree: PyTree, *, spares_keys: bool) -> PyTree:
    """Apply `arrays.widened` to each leaf, except the indices of a sparse matrix."""

    def widen(x: Any) -> Any:
        return x if spares_keys and arrays.may_be_keys(x) else arrays.widened(x)

    return key_order.map_leaves(widen, tree, is_leaf=arrays.is_sparse)


def may_hold_keys(tree: PyTree) -> bool:
    return any(map(arrays.may_be_keys, jax.tree.leaves(tree)))


def call_widened(fn: Callable[..., PyTree], args: tuple[PyTree, ...]) -> PyTree:
    """Call a function on `widened` arguments.

    Pairs of uint32 are left narrow, as keys, only if the function raises a `TypeError` otherwise.
    """
    spares_keys = False
    if may_hold_keys(args):
        try:
            jax.eval_shape(lambda: fn(*widened(args, spares_keys=False)))
        except TypeError:
            spares_keys = True
    return fn(*widened(args, spares_keys=spares_keys))
