"""Converts between the user's pytree of parameters and the vector that the solver moves."""

import dataclasses
import functools
import math
import operator
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxrig._compile.kernel.arrays import LONGEST_UNROLLED
from jaxrig._inputs import arrays, key_order
from jaxrig._inputs.key_order import KeyOrder
from jaxrig._jaxpr.reachability.walk import Immutable
from jaxrig._support.errors import did_you_mean
from jaxrig._support.type_aliases import Array, PyTree


@dataclasses.dataclass(frozen=True)
class ParameterLayout:
    """The *place* (index) of each number of a pytree in a vector, in `ravel_pytree`'s order.

    That order sorts a dict's keys, so the solver's steps and its checkpoints do not depend on how
    `p0` was written. Whatever users see is in the written order.
    """

    structure: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    bare_name: str
    """The name of the parameters if the whole tree is one array."""
    order: KeyOrder
    fixed: frozenset[int] = frozenset()
    static: tuple[Any, ...] = ()
    """The leaves of a module that are not parameters. The tree has `None` in place of each."""

    @staticmethod
    def of(
        tree: PyTree, bare_name: str, leading_axes: int = 0, static: tuple[Any, ...] = ()
    ) -> "ParameterLayout":
        structure: Any
        leaves, structure = jax.tree.flatten(tree)
        shapes = tuple([() if type(x) is float else np.shape(x)[leading_axes:] for x in leaves])
        is_dict = type(tree) is dict and all(type(key) is str for key in tree)
        if structure.num_nodes == len(leaves) + is_dict and not static:
            return _flat_layout(structure, shapes, bare_name, key_order.of(tree))
        return ParameterLayout(structure, shapes, bare_name, key_order.of(tree), static=static)

    @functools.cached_property
    def leaves(self) -> list[tuple[str, tuple[int, ...], range]]:
        """The name, shape and places of each leaf."""
        numbered = self.structure.unflatten(range(len(self.shapes)))
        found, start = [], 0
        for path, i in jax.tree.leaves_with_path(numbered):
            name = jax.tree_util.keystr(path, simple=True, separator=".") or self.bare_name
            places = range(start, start + math.prod(self.shapes[i]))
            found.append((name, self.shapes[i], places))
            start = places.stop
        return found

    @functools.cached_property
    def labels(self) -> list[str]:
        """The name of each scalar parameter, such as "peak.width[0]", in the vector's order."""
        return [
            f"{name}{list(index) if index else ''}"
            for name, shape, _ in self.leaves
            for index in np.ndindex(shape)
        ]

    @functools.cached_property
    def written(self) -> np.ndarray:
        """The places in the vector, in the order in which the tree was written."""
        if not self.order:
            return np.arange(len(self.labels))
        leaves = jax.tree.leaves(key_order.with_ordered_dicts(self.numbered))
        return np.concatenate([np.ravel(leaf) for leaf in leaves])

    @property
    def names(self) -> list[str]:
        """The labels, in the order in which the tree was written."""
        return [self.labels[i] for i in self.written]

    def columns(self, tree: PyTree) -> Array:
        """Flatten a tree as `ravel` does, but in the order of `names`."""
        return self.ravel(tree)[..., self.written]

    @functools.cached_property
    def free(self) -> np.ndarray:
        """The places of the parameters that are not fixed."""
        return np.array([i for i in range(len(self.labels)) if i not in self.fixed], np.int32)

    def take_free(self, vector: Array) -> Array:
        """Select the free parameters along the last axis."""
        if not self.fixed:
            return vector
        if isinstance(vector, np.ndarray) or vector.shape[-1] > LONGEST_UNROLLED:
            return vector[..., self.free]
        # A fused kernel would treat an array of indices as data, which prevents constant folding.
        return jnp.stack([vector[..., i] for i in self.free.tolist()], axis=-1)

    def put_free(self, free: Array, rest: Array) -> Array:
        """Return `rest` with `free` in the places of the free parameters, along the last axis."""
        if not self.fixed:
            return free
        shape = *free.shape[:-1], len(self.labels)
        if not arrays.is_traced((free, rest)):
            whole = np.array(np.broadcast_to(rest, shape), free.dtype)
            whole[..., self.free] = free
            return whole
        rest, places = jnp.broadcast_to(rest, shape), self.free.tolist()
        if shape[-1] > LONGEST_UNROLLED:
            return rest.at[..., self.free].set(free)
        columns = (
            free[..., places.index(i)] if i in places else rest[..., i] for i in range(shape[-1])
        )
        return jnp.stack(list(columns), axis=-1)

    @property
    def numbered(self) -> PyTree:
        """The tree with each number replaced by its place."""
        return self.unravel(np.arange(len(self.labels)))

    @property
    def types(self) -> PyTree:
        """The tree with each leaf replaced by its shape and float type, for tracing."""
        dtype = jax.dtypes.canonicalize_dtype(float)
        return self.structure.unflatten([_array_type(shape, dtype) for shape in self.shapes])

    @property
    def vector_type(self) -> jax.ShapeDtypeStruct:
        return _array_type((len(self.labels),), jax.dtypes.canonicalize_dtype(float))

    def complete(self, params: PyTree) -> PyTree:
        """Return the parameters as user functions take them: in order, with static leaves."""
        return self.in_order(with_static(params, self.static))

    def in_order(self, tree: PyTree) -> PyTree:
        """Return a tree of this structure with its dicts' keys in their written order."""
        return (
            key_order.restore(jax.tree.map(lambda x: x, tree), self.order) if self.order else tree
        )

    def places(self, name: Any, argument: str) -> np.ndarray:
        """Return the places of a subtree, a leaf, a labelled element, or an index into `names`."""
        known = {label: np.array(i) for i, label in enumerate(self.labels)}
        known |= {leaf: np.reshape(places, shape) for leaf, shape, places in self.leaves}
        size = len(self.labels)
        if str(name) in known:
            return known[str(name)]
        below = [i for i, label in enumerate(self.labels) if label.startswith(f"{name}.")]
        if below and isinstance(name, str):
            return np.array(below)
        if hasattr(name, "__index__") and np.asarray(name).dtype != bool and -size <= name < size:
            return np.array(self.written[operator.index(name)])
        raise ValueError(
            f"{argument} names {name!r}, which is not a parameter.{did_you_mean(str(name), known)} "
            f"Give an index below {size}, or one of {reprlib.repr(self.names)}."
        )

    def fixing(self, names: Any) -> Self:
        """Return this layout with the named parameters fixed."""
        if isinstance(names, Mapping):
            raise TypeError(f"fixed={names!r} must list names. Their values belong in p0.")
        if isinstance(names, str) or not isinstance(names, Iterable):
            names = () if names is None else (names,)
        fixed = frozenset(int(i) for name in names for i in self.places(name, "fixed").flat)
        if len(fixed) == len(self.labels):
            raise ValueError("No parameter is free. Give p0 one that is not in fixed.")
        return self if fixed == self.fixed else dataclasses.replace(self, fixed=fixed)

    def ravel(self, tree: PyTree) -> Array:
        """Flatten a tree into a vector, keeping any leading axes."""
        leaves = jax.tree.leaves(tree)
        xp = arrays.library(leaves)
        parts = [
            xp.asarray(x).reshape(*np.shape(x)[: np.ndim(x) - len(shape)], math.prod(shape))
            for x, shape in zip(leaves, self.shapes, strict=True)
        ]
        return xp.concatenate(parts, axis=-1)

    def unravel(self, vector: Array, fixed_from: Array | None = None) -> PyTree:
        """Rebuild the tree from a vector, keeping any leading axes.

        Wholly fixed leaves come from `fixed_from` if it is given, so they are not differentiated.
        """

        def leaf(shape: tuple[int, ...], places: range) -> Array:
            is_constant = fixed_from is not None and self.fixed.issuperset(places)
            source: Array = fixed_from if is_constant else vector
            if not shape and isinstance(source, np.ndarray):
                return source[..., places.start]
            return source[..., places.start : places.stop].reshape((*vector.shape[:-1], *shape))

        tree = self.structure.unflatten(leaf(shape, places) for _, shape, places in self.leaves)
        return key_order.restore(tree, self.order)


class _FlatLayout(ParameterLayout, Immutable):
    """The layout of one array or a flat dict of arrays, which holds no object of the user's."""


# These are cached, since computing their properties would take much of a small fit's time.
_flat_layout = functools.lru_cache(256)(_FlatLayout)
_array_type = functools.lru_cache(256)(jax.ShapeDtypeStruct)


def with_static(tree: PyTree, static: tuple[Any, ...]) -> PyTree:
    """Return the tree with the `static` leaves of a module in place of its `None`s."""
    if not static:
        return tree
    values = iter(static)
    return key_order.map_leaves(lambda x: next(values) if x is None else x, tree, is_leaf=is_none)


def is_none(node: Any) -> bool:
    return node is None
