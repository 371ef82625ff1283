"""Lines errors, masks and backgrounds up with data whose axes have names or labels."""

from collections.abc import Collection, Mapping
from typing import Any

import jax

from jaxrig._fitting.inputs.set_axes import SetAxes
from jaxrig._inputs import labels, units
from jaxrig._inputs.labels import has_dims, has_named_dims
from jaxrig._inputs.trees import is_list_of_numbers


def align_with_y(given: dict[str, Any], axes: SetAxes, per_set: Collection[str]) -> dict[str, Any]:
    """Transpose the `DataArray`s that go with `y` to match it, and check that all labels agree."""

    def visit(name: str, value: Any, y: Any) -> Any:
        if isinstance(y, Mapping):
            if isinstance(value, Mapping):
                return {key: visit(name, x, y.get(key)) for key, x in value.items()}
            is_named = any(map(has_dims, jax.tree.leaves(value, is_list_of_numbers)))
            return {key: visit(name, value, own) for key, own in y.items()} if is_named else value
        if name == "sigma":
            units.refuse_other_label(y, value)
        if not has_dims(y):
            return value
        return jax.tree.map(lambda x: _transpose_like_y(x, y, name, axes, name in per_set), value)

    names = "sigma", "mask", "likelihood"
    given = given | {name: visit(name, given[name], given["y"]) for name in names}
    for key in given["y"] if isinstance(given["y"], Mapping) else [None]:
        _check_labels(given, key, axes, per_set)
    if per_set:
        labels.check_rows(given["y"], "ys", axes.dims)
    return given


def _check_labels(given: dict[str, Any], key: Any, axes: SetAxes, per_set: Collection[str]) -> None:
    """Check the labels for the data set `key` of a joint fit, or for `None` the only one."""
    inputs = {}
    for name in ("y", "sigma", "mask", "likelihood", "x", "p0", "bounds"):
        value, label = given[name], "ys" if name == "y" and per_set else name
        if key is not None and name not in ("p0", "bounds") and isinstance(value, Mapping):
            if key in value:
                value, label = value[key], f"{label}[{key!r}]"
            elif name != "x":
                continue
        inputs[name] = label, value
    rows = per_set or ("y", "sigma", "mask", "likelihood")
    labels.check(
        dict(pair for name, pair in inputs.items() if name in rows),
        dict(pair for name, pair in inputs.items() if name not in rows),
        are_rows_apart=bool(per_set),
        row_dims=axes.dims,
    )


def _transpose_like_y(value: Any, y: Any, name: str, axes: SetAxes, is_per_set: bool) -> Any:
    """Order a `DataArray`'s axes as in `y`. Other arrays, or other names, pair up by position."""
    if not has_named_dims(value) or not {*value.dims} <= {*y.dims}:
        return value
    sets = axes.labels.dims if axes.labels else ()
    if not is_per_set and (own := [dim for dim in value.dims if dim in sets]):
        raise ValueError(f"{name} differs along {own}, which count sets. Add {name!r} to per_set.")
    points = [dim for dim in dict.fromkeys([*axes.point_dims, *y.dims]) if dim not in sets]
    points = [dim for dim in points if dim in y.dims]
    if missing := [dim for dim in points if dim not in value.dims]:
        value = value.expand_dims(missing)
    # Transposing could read a lazy array. `SetAxes.flatten` orders these axes slice by slice.
    can_wait = is_per_set and points == [*axes.point_dims]
    return value if can_wait else value.transpose(..., *points)
