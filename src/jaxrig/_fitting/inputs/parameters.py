"""Parameters as users name them, and as the vector that the solver moves."""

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
from jaxrig._errors import did_you_mean
from jaxrig._inputs import arrays, key_order, trees
from jaxrig._inputs.arrays import is_numeric
from jaxrig._inputs.key_order import KeyOrder
from jaxrig._jaxpr.reachable import Immutable
from jaxrig._parallel.inputs import Array, PyTree

_BOUNDS = "Give (lower, upper), each a number or shaped like p0, or {name: (low, high)}."


@dataclasses.dataclass(frozen=True)
class ParameterLayout:
    """Where each number of a pytree lies in a vector, in `ravel_pytree`'s order.

    That sorts a dict's keys, so the solver's steps and its checkpoints do not depend on how `p0`
    was written. Whatever users see is in the written order.
    """

    structure: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    bare_name: str
    """What an array is called that is the whole tree."""
    order: KeyOrder
    fixed: frozenset[int] = frozenset()
    static: tuple[Any, ...] = ()
    """What a module holds that is no parameter. The tree has `None` in the place of each."""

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
        """The name, shape and places of each."""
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
        """The labels, in that order."""
        return [self.labels[i] for i in self.written]

    def columns(self, tree: PyTree) -> Array:
        """`ravel`, in the order of `names`."""
        return self.ravel(tree)[..., self.written]

    @functools.cached_property
    def free(self) -> np.ndarray:
        return np.array([i for i in range(len(self.labels)) if i not in self.fixed], np.int32)

    def take_free(self, vector: Array) -> Array:
        """The free parameters, along the last axis."""
        if not self.fixed:
            return vector
        if isinstance(vector, np.ndarray) or vector.shape[-1] > LONGEST_UNROLLED:
            return vector[..., self.free]
        # An array of indices would be data to a fused program, which could then fold nothing.
        return jnp.stack([vector[..., i] for i in self.free.tolist()], axis=-1)

    def put_free(self, free: Array, rest: Array) -> Array:
        """`rest`, with these in the places of the free parameters along the last axis."""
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
        """The tree, holding each number's place."""
        return self.unravel(np.arange(len(self.labels)))

    @property
    def types(self) -> PyTree:
        dtype = jax.dtypes.canonicalize_dtype(float)
        return self.structure.unflatten([_array_type(shape, dtype) for shape in self.shapes])

    @property
    def vector_type(self) -> jax.ShapeDtypeStruct:
        return _array_type((len(self.labels),), jax.dtypes.canonicalize_dtype(float))

    def complete(self, params: PyTree) -> PyTree:
        """As the user's functions take them."""
        return self.in_order(with_static(params, self.static))

    def in_order(self, tree: PyTree) -> PyTree:
        """A copy of a tree of this form, with its dicts as they were written."""
        return (
            key_order.restore(jax.tree.map(lambda x: x, tree), self.order) if self.order else tree
        )

    def places(self, name: Any, argument: str) -> np.ndarray:
        """Those of a subtree, a leaf, an element by its label, or an index into `names`."""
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
        if isinstance(names, Mapping):
            raise TypeError(f"fixed={names!r} must list names. Their values belong in p0.")
        if isinstance(names, str) or not isinstance(names, Iterable):
            names = () if names is None else (names,)
        fixed = frozenset(int(i) for name in names for i in self.places(name, "fixed").flat)
        if len(fixed) == len(self.labels):
            raise ValueError("No parameter is free. Give p0 one that is not in fixed.")
        return self if fixed == self.fixed else dataclasses.replace(self, fixed=fixed)

    def ravel(self, tree: PyTree) -> Array:
        """Leading axes are kept."""
        leaves = jax.tree.leaves(tree)
        xp = arrays.library(leaves)
        parts = [
            xp.asarray(x).reshape(*np.shape(x)[: np.ndim(x) - len(shape)], math.prod(shape))
            for x, shape in zip(leaves, self.shapes, strict=True)
        ]
        return xp.concatenate(parts, axis=-1)

    def unravel(self, vector: Array, fixed_from: Array | None = None) -> PyTree:
        """Leaves that are wholly fixed can come from a vector that is not being differentiated."""

        def leaf(shape: tuple[int, ...], places: range) -> Array:
            is_constant = fixed_from is not None and self.fixed.issuperset(places)
            source: Array = fixed_from if is_constant else vector
            if not shape and isinstance(source, np.ndarray):
                return source[..., places.start]
            return source[..., places.start : places.stop].reshape((*vector.shape[:-1], *shape))

        tree = self.structure.unflatten(leaf(shape, places) for _, shape, places in self.leaves)
        return key_order.restore(tree, self.order)


class _FlatLayout(ParameterLayout, Immutable):
    """That of one array, or of a dict of them, which holds no object of the user's."""


# Shared, since working out their properties would take much of a small fit's time.
_flat_layout = functools.lru_cache(256)(_FlatLayout)
_array_type = functools.lru_cache(256)(jax.ShapeDtypeStruct)


def with_static(tree: PyTree, static: tuple[Any, ...]) -> PyTree:
    if not static:
        return tree
    values = iter(static)
    return key_order.map_leaves(lambda x: next(values) if x is None else x, tree, is_leaf=_is_none)


def _is_none(node: Any) -> bool:
    return node is None


def has_options(p0: PyTree) -> bool:
    return not _is_plain(p0) and any(_is_option(p0, *x) for x in jax.tree.leaves_with_path(p0))


def _is_plain(p0: PyTree) -> bool:
    """Whether it is a dict of Python's numbers: the commonest form, which needs no reading."""
    return type(p0) is dict and all(type(x) in (float, int) for x in p0.values())


def _without_static(p0: PyTree, holds_options: bool) -> tuple[PyTree, tuple[Any, ...]]:
    """Only an attribute, as of an Equinox module, may be something other than a parameter."""
    static = []

    def visit(path: Any, leaf: Any) -> Any:
        is_in_module = any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)
        if is_in_module and (
            not is_numeric(leaf) or (holds_options and _is_option(p0, path, leaf))
        ):
            static.append(leaf)
            return None
        if not is_numeric(leaf):
            raise TypeError(f"p0 holds {leaf!r}. It must be an array or a dict of numbers.")
        return leaf

    return key_order.map_with_paths(visit, p0, _is_none), tuple(static)


def _is_option(tree: PyTree, path: Any, leaf: Any) -> bool:
    """Whether it is a flag, or a whole number in a dataclass's field that is declared as one."""
    if not (type(leaf) is int and path and isinstance(path[-1], jax.tree_util.GetAttrKey)):
        return type(leaf) is bool
    for key in path[:-1]:
        tree = dict(jax.tree.leaves_with_path(tree, lambda x, top=tree: x is not top))[(key,)]
    fields = dataclasses.fields(tree) if dataclasses.is_dataclass(tree) else ()
    return any(field.name == path[-1].name and field.type in (int, "int") for field in fields)


def read_start(
    p0: PyTree, fixed: Any, sets: tuple[int, ...], holds_options: bool
) -> tuple[ParameterLayout, Array]:
    """`sets` is the shape of the leading axis, if `p0` has one."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    if _is_plain(p0) and not sets:
        return ParameterLayout.of(p0, "p").fixing(fixed), np.array(jax.tree.leaves(p0), dtype)
    tree, static = _without_static(p0, holds_options)
    tree = trees.map_arrays(arrays.as_numbers, tree, "p0")
    if sets:
        spread = functools.partial(_for_each_set, sets=sets, name="p0")
        tree = key_order.map_leaves(spread, tree)
    layout = ParameterLayout.of(tree, "p", len(sets), static).fixing(fixed)
    return layout, layout.ravel(tree).astype(dtype)


def _for_each_set(value: Array, sets: tuple[int, ...], name: str) -> Array:
    if value.shape[:1] not in ((), sets):
        raise ValueError(
            f"{name} is in per_set, so it needs a leading axis of {sets[0]}, one for each set, "
            f"but it has shape {value.shape}."
        )
    return arrays.library(value).broadcast_to(value, sets + value.shape[1:])


def read_bounds(
    bounds: Any, layout: ParameterLayout, sets: tuple[int, ...]
) -> tuple[Array, Array] | None:
    if bounds is None:
        return None
    if isinstance(bounds, Mapping):
        pairs = {name: _pair(pair, f"bounds[{name!r}]") for name, pair in _named(bounds).items()}
        lower, upper = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    else:
        lower, upper = _pair(bounds, "bounds")
        if type(bounds) is list and len(layout.labels) == 2 and _could_be_pairs(lower, upper):
            raise ValueError(
                f"bounds={bounds!r} could be a pair for each parameter, or the lower and the upper "
                f"bounds. {_BOUNDS}"
            )
    return _side(lower, -np.inf, layout, sets), _side(upper, np.inf, layout, sets)


def _could_be_pairs(first: Any, second: Any) -> bool:
    """As a list of tuples surely is, and a list of lists may be if both are in order."""
    return type(first) is tuple or all(
        type(x) is list and np.shape(x) == (2,) and (None in x or x[0] < x[1])
        for x in (first, second)
    )


def _pair(pair: Any, name: str) -> tuple[Any, Any]:
    try:
        low, high = pair
    except (TypeError, ValueError):
        raise ValueError(f"{name}={reprlib.repr(pair)} is not a pair. {_BOUNDS}") from None
    return low, high


def _named(tree: Mapping[Any, Any], prefix: str = "") -> dict[Any, Any]:
    """Nested dicts as one, under the names that `ParameterLayout` gives."""
    flat: dict[Any, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}" if prefix else key
        flat |= _named(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def _side(given: Any, open_end: float, layout: ParameterLayout, sets: tuple[int, ...]) -> Array:
    size = len(layout.labels)
    if isinstance(given, Mapping):
        parts = [(layout.places(name, "bounds"), value) for name, value in _named(given).items()]
        parts.sort(key=lambda part: -part[0].size)  # so that a name within a subtree overrules it
    else:
        numbered = layout.numbered
        if isinstance(numbered, Mapping) and np.ndim(given) > len(sets):
            raise ValueError(f"p0 is a dict, so bounds must name the parameters. {_BOUNDS}")
        parts = [(numbered if is_numeric(numbered) else layout.written, given)]
    xp = arrays.library(given)
    columns = [np.full(sets, open_end)] * size
    for places, value in parts:
        value = _limits(value, open_end, places.shape, sets)
        for index, place in np.ndenumerate(places):
            columns[place] = value[(..., *index)]
    return xp.stack(columns, axis=-1).astype(jax.dtypes.canonicalize_dtype(float))


def _limits(given: Any, open_end: float, shape: tuple[int, ...], sets: tuple[int, ...]) -> Array:
    given = jax.tree.map(lambda x: open_end if x is None else x, given, is_leaf=_is_none)
    value = arrays.as_numbers(given, "bounds")
    if sets:
        value = _for_each_set(value, sets, "bounds")
    if value.shape == sets:
        value = value.reshape(sets + (1,) * len(shape))
    elif value.shape != sets + shape:
        raise ValueError(
            f"bounds has shape {value.shape} where the parameters have {sets + shape}. {_BOUNDS}"
        )
    return arrays.library(value).broadcast_to(value, sets + shape)


def check_start(layout: ParameterLayout, start: Array, bounds: tuple[Array, Array] | None) -> None:
    lower, upper = bounds or ([-math.inf] * len(start), [math.inf] * len(start))
    for label, value, low, high in zip(layout.labels, start, lower, upper, strict=True):
        if not math.isfinite(value):
            raise ValueError(f"p0 gives {label} the value {value}. Start it at a finite number.")
        if not low < high:
            raise ValueError(
                f"The lower bound of {label}, {low}, is not below its upper bound, {high}. "
                f"{_BOUNDS} To hold a parameter, name it in fixed."
            )
        if not low <= value <= high:
            raise ValueError(
                f"p0 starts {label} at {value}, outside its bounds ({low}, {high}). "
                "Start it within them."
            )
