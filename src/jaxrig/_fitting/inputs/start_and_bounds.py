"""Reads `p0`, `fixed` and `bounds` into a `ParameterLayout` and vectors.

`sets` is the shape of an argument's leading axis of data sets, and is empty if all sets share it.
An *option* is a flag or a count in a module of parameters, such as a polynomial's degree.
"""

import dataclasses
import functools
import math
import reprlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrig._fitting.inputs.parameters import ParameterLayout, is_none
from jaxrig._inputs import arrays, key_order, trees
from jaxrig._inputs.arrays import is_numeric
from jaxrig._support.type_aliases import Array, PyTree

_BOUNDS = "Give (lower, upper), each a number or shaped like p0, or {name: (low, high)}."


def has_options(p0: PyTree) -> bool:
    """Return whether `p0` holds a flag, or an integer in a field that is declared as `int`."""
    return not _is_dict_of_numbers(p0) and any(
        _is_option(p0, *x) for x in jax.tree.leaves_with_path(p0)
    )


def _is_dict_of_numbers(p0: PyTree) -> bool:
    """Return whether `p0` is a dict of Python numbers, the common form with a fast path."""
    return type(p0) is dict and all(type(x) in (float, int) for x in p0.values())


def _without_static(p0: PyTree, holds_options: bool) -> tuple[PyTree, tuple[Any, ...]]:
    """Split `p0` into its parameters and its static leaves.

    Only an attribute, as of an Equinox module, may be static. With `holds_options`, options are.
    """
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

    return key_order.map_with_paths(visit, p0, is_none), tuple(static)


def _is_option(tree: PyTree, path: Any, leaf: Any) -> bool:
    """Return whether a leaf is a flag, or an integer in a dataclass field declared `int`."""
    if not (type(leaf) is int and path and isinstance(path[-1], jax.tree_util.GetAttrKey)):
        return type(leaf) is bool
    for key in path[:-1]:
        tree = dict(jax.tree.leaves_with_path(tree, lambda x, top=tree: x is not top))[(key,)]
    fields = dataclasses.fields(tree) if dataclasses.is_dataclass(tree) else ()
    return any(field.name == path[-1].name and field.type in (int, "int") for field in fields)


def read_start(
    p0: PyTree, fixed: Any, sets: tuple[int, ...], holds_options: bool
) -> tuple[ParameterLayout, Array]:
    """Return the layout of the parameters, and the vector of their starting values."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    if _is_dict_of_numbers(p0) and not sets:
        return ParameterLayout.of(p0, "p").fixing(fixed), np.array(jax.tree.leaves(p0), dtype)
    tree, static = _without_static(p0, holds_options)
    tree = trees.map_arrays(arrays.as_numbers, tree, "p0")
    if sets:
        spread = functools.partial(_broadcast_to_sets, sets=sets, name="p0")
        tree = key_order.map_leaves(spread, tree)
    layout = ParameterLayout.of(tree, "p", len(sets), static).fixing(fixed)
    return layout, layout.ravel(tree).astype(dtype)


def _broadcast_to_sets(value: Array, sets: tuple[int, ...], name: str) -> Array:
    if value.shape[:1] not in ((), sets):
        raise ValueError(
            f"{name} is in per_set, so it needs a leading axis of {sets[0]}, one for each set, "
            f"but it has shape {value.shape}."
        )
    return arrays.library(value).broadcast_to(value, sets + value.shape[1:])


def read_bounds(
    bounds: Any, layout: ParameterLayout, sets: tuple[int, ...]
) -> tuple[Array, Array] | None:
    """Return the vectors of the lower and the upper bounds, or `None` if there are no bounds."""
    if bounds is None:
        return None
    if isinstance(bounds, Mapping):
        pairs = {
            name: _pair(pair, f"bounds[{name!r}]") for name, pair in _flatten_names(bounds).items()
        }
        lower, upper = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    else:
        lower, upper = _pair(bounds, "bounds")
        if type(bounds) is list and len(layout.labels) == 2 and _could_be_pairs(lower, upper):
            raise ValueError(
                f"bounds={bounds!r} could be a pair for each parameter, or the lower and the upper "
                f"bounds. {_BOUNDS}"
            )
    return _bounds_vector(lower, -np.inf, layout, sets), _bounds_vector(upper, np.inf, layout, sets)


def _could_be_pairs(first: Any, second: Any) -> bool:
    """Return whether two entries of a list could each be one parameter's `(low, high)`.

    A tuple surely could, and lists could if both are in ascending order.
    """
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


def _flatten_names(tree: Mapping[Any, Any], prefix: str = "") -> dict[Any, Any]:
    """Flatten nested dicts into one, with the dotted names that `ParameterLayout` uses."""
    flat: dict[Any, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}" if prefix else key
        flat |= _flatten_names(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def _bounds_vector(
    given: Any, no_limit: float, layout: ParameterLayout, sets: tuple[int, ...]
) -> Array:
    """Return the vector of all lower or all upper bounds, with `no_limit` where none is given."""
    size = len(layout.labels)
    if isinstance(given, Mapping):
        parts = [
            (layout.places(name, "bounds"), value) for name, value in _flatten_names(given).items()
        ]
        parts.sort(key=lambda part: -part[0].size)  # so that a name within a subtree overrules it
    else:
        numbered = layout.numbered
        if isinstance(numbered, Mapping) and np.ndim(given) > len(sets):
            raise ValueError(f"p0 is a dict, so bounds must name the parameters. {_BOUNDS}")
        parts = [(numbered if is_numeric(numbered) else layout.written, given)]
    xp = arrays.library(given)
    columns = [np.full(sets, no_limit)] * size
    for places, value in parts:
        value = _read_limits(value, no_limit, places.shape, sets)
        for index, place in np.ndenumerate(places):
            columns[place] = value[(..., *index)]
    return xp.stack(columns, axis=-1).astype(jax.dtypes.canonicalize_dtype(float))


def _read_limits(
    given: Any, no_limit: float, shape: tuple[int, ...], sets: tuple[int, ...]
) -> Array:
    """Read one side's bounds for parameters of this shape, and broadcast them to it."""
    given = jax.tree.map(lambda x: no_limit if x is None else x, given, is_leaf=is_none)
    value = arrays.as_numbers(given, "bounds")
    if sets:
        value = _broadcast_to_sets(value, sets, "bounds")
    if value.shape == sets:
        value = value.reshape(sets + (1,) * len(shape))
    elif value.shape != sets + shape:
        raise ValueError(
            f"bounds has shape {value.shape} where the parameters have {sets + shape}. {_BOUNDS}"
        )
    return arrays.library(value).broadcast_to(value, sets + shape)


def check_start(layout: ParameterLayout, start: Array, bounds: tuple[Array, Array] | None) -> None:
    """Check that each start is finite and within its bounds, and that those are in order."""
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
