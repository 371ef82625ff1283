"""Checks and converts the units of astropy's and Pint's quantities. JAX takes only the numbers."""

import contextlib
import itertools
from typing import Any

import jax

from jaxrig._inputs import key_order
from jaxrig._support.type_aliases import PyTree


def sigma_factor(y: Any, sigma: Any) -> float:
    """Return the factor that converts `sigma` to the unit of `y`, or 1 if either has no unit."""
    wanted, given = of(y), of(sigma)
    if wanted is None or given is None:  # but either may be a list of quantities
        if given is not None and not _quantities(y=y):
            if (factor := _factor(given, given / given)) is not None:  # it has no dimension
                return factor
            raise ValueError(
                f"sigma is in {given}, but y has no unit. Give a unit to both, or to neither."
            )
        refuse_mixed(y=y, sigma=sigma)
        return 1
    if (factor := _factor(given, wanted)) is None:
        raise ValueError(
            f"sigma is in {given}, which cannot be converted to {wanted}, the unit of y. Give it "
            "in that unit, or as plain numbers."
        )
    return factor


def covariance_factor(y: Any, covariance: Any) -> float:
    """Return the factor that converts a covariance to the square of the unit of `y`."""
    unit = of(covariance)
    return sigma_factor(y, None if unit is None else 1.0 * unit**0.5) ** 2


def refuse_mixed(**arguments: PyTree) -> None:
    """Raise if the arguments hold two units of one dimension, or units of two libraries."""
    distinct = {str(unit): (name, unit) for name, unit in _quantities(**arguments)}
    for (name, unit), (other_name, other) in itertools.combinations(distinct.values(), 2):
        if _conflict(unit, other):
            raise ValueError(
                f"{name} is in {unit} and {other_name} is in {other}, but only their numbers would "
                "be used. Convert one of them, or pass plain numbers if that is meant."
            )


def refuse_other_label(y: Any, sigma: Any) -> None:
    """Raise if the "units" attributes of xarray or h5py differ, since text cannot be converted."""
    wanted, given = (getattr(x, "attrs", {}).get("units") for x in (y, sigma))
    if isinstance(wanted, str) and isinstance(given, str) and wanted.strip() != given.strip():
        raise ValueError(
            f"sigma is labelled {given!r} and y {wanted!r}, but only their numbers would be used. "
            "Convert sigma to the unit of y, and give both the same label."
        )


def names(tree: PyTree) -> tuple[str, ...]:
    """Return the sorted names of the distinct units in a tree."""
    return tuple(sorted({str(unit) for _, unit in _quantities(x=tree)}))


def converted(x: PyTree, fitted: tuple[str, ...]) -> PyTree:
    """Convert each quantity in `x` to the compatible unit among `fitted`, the fit's own units."""

    def convert(leaf: Any) -> Any:
        if (unit := of(leaf)) is None or str(unit) in fitted:
            return leaf
        for name in fitted:
            with contextlib.suppress(TypeError, ValueError):  # another dimension
                return leaf.to(name)
        raise ValueError(
            f"x is in {unit}, which cannot be converted to the fit's {' or '.join(fitted)}. "
            "Give it in that unit, or as plain numbers."
        )

    if set(names(x)) <= set(fitted):
        return x
    if not fitted:
        refuse_any(x=x)
    return key_order.map_leaves(convert, x)


def refuse_any(**arguments: PyTree) -> None:
    """Raise if the arguments of a prediction have a unit, where the result has recorded none."""
    for name, unit in _quantities(**arguments):
        raise ValueError(
            f"{name} is in {unit}, but this result records no unit to convert it to. Pass plain "
            "numbers, in the unit of the original data."
        )


def check_parameters(p0: PyTree, bounds: Any, data: PyTree) -> None:
    """Raise if a start or a bound has a unit, unless that is the data's only unit of its dimension.

    Only the model knows which unit a parameter needs, so no other unit can be converted.
    """
    if not (given := _quantities(p0=p0, bounds=bounds)):
        return
    known = [unit for _, unit in _quantities(data=data)]
    for name, unit in given:
        if any(_conflict(unit, other) for other in known) or unit not in known:
            raise ValueError(
                f"{name} is in {unit}, but the model would get only its number, and the data are "
                f"in {' and '.join(names(data)) or 'no unit'}. Pass a plain number, in the "
                "unit that the model expects."
            )


def of(value: Any) -> Any:
    """Return a quantity's unit, or `None` for other values, even a frame with a "unit" column."""
    if not callable(getattr(value, "to", None)):
        return None
    return getattr(value, "unit", getattr(value, "units", None))


def _quantities(**arguments: PyTree) -> list[tuple[str, Any]]:
    """Return the path and the unit of each quantity in the arguments."""
    if not any(hasattr(kind, "to") for kind in set(map(type, jax.tree.leaves(arguments)))):
        return []  # without computing paths, which is slow for a long list
    return [
        (name + jax.tree_util.keystr(path), unit)
        for name, tree in arguments.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
        if (unit := of(leaf)) is not None
    ]


def _conflict(unit: Any, other: Any) -> bool:
    """Return whether two units differ but have one dimension, or come from different libraries."""
    libraries = {type(x).__module__.partition(".")[0] for x in (unit, other)}
    return len(libraries) > 1 or (unit != other and _factor(unit, other) is not None)


def _factor(source: Any, target: Any) -> float | None:
    """Return the factor that converts an uncertainty between two units, or `None` if none can."""
    try:
        one = (1.0 * _unit_of_difference(source)).to(_unit_of_difference(target))
    except (TypeError, ValueError, AttributeError):  # different dimensions or libraries
        return None
    return float(one.value if hasattr(one, "value") else one.magnitude)


def _unit_of_difference(unit: Any) -> Any:
    """Return the unit of a difference of two values, such as delta_degC for degC."""
    return getattr(unit, "function_unit", None) or of(1.0 * unit - 1.0 * unit)
