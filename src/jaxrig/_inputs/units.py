"""Checks and converts the units of astropy's and Pint's quantities. JAX takes only the numbers."""

import itertools
from typing import Any

import jax

from jaxrig._support.errors import warn
from jaxrig._support.type_aliases import PyTree


def sigma_factor(y: Any, sigma: Any) -> float:
    """Return the factor that converts `sigma` to the unit of `y`, or 1 if either has no unit."""
    wanted, given = of(y), of(sigma)
    if wanted is None or given is None:  # but either may be a list of quantities
        if given is not None and not _quantities(y=y):
            warn(f"sigma is in {given}, but y has no unit. Give a unit to both, or to neither.")
        warn_if_mixed(y=y, sigma=sigma)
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


def warn_if_mixed(**arguments: PyTree) -> None:
    """Warn if the arguments hold two units of one dimension, such as metres and centimetres."""
    distinct = {str(unit): (name, unit) for name, unit in _quantities(**arguments)}
    for (name, unit), (other_name, other) in itertools.combinations(distinct.values(), 2):
        if unit != other and _factor(unit, other) is not None:
            warn(
                f"{name} is in {unit} and {other_name} is in {other}, but only their numbers are "
                "used. Convert one of them, or pass plain numbers if that is meant."
            )
            return


def warn_of_labels(y: Any, sigma: Any) -> None:
    """Warn if the "units" attributes of xarray or h5py differ, since text cannot be converted."""
    wanted, given = (getattr(x, "attrs", {}).get("units") for x in (y, sigma))
    if isinstance(wanted, str) and isinstance(given, str) and wanted != given:
        warn(
            f"sigma is labelled {given!r} and y {wanted!r}, but only their numbers are used. "
            "Convert sigma to the unit of y."
        )


def names(tree: PyTree) -> frozenset[str]:
    """Return the names of the units in a tree."""
    return frozenset(str(unit) for _, unit in _quantities(x=tree))


def warn_if_other(x: PyTree, fitted: frozenset[str]) -> None:
    """Warn if a new `x` has a unit that is not among the `names` of the fitted one's."""
    if fitted and (others := names(x) - fitted):
        warn(
            f"x is in {', '.join(sorted(others))}, but the fit's was in "
            f"{', '.join(sorted(fitted))}, and only the numbers are used. Convert it."
        )


def warn_of_parameters(**arguments: PyTree) -> None:
    for name, unit in _quantities(**arguments)[:1]:
        warn(
            f"{name} is in {unit}, but parameters have no units, so only its number is used. Pass "
            "plain numbers, in the units that follow from the data's."
        )


def of(value: Any) -> Any:
    """Return a quantity's unit, or `None` for other values, even a frame with a "unit" column."""
    if not callable(getattr(value, "to", None)):
        return None
    return getattr(value, "unit", getattr(value, "units", None))


def _quantities(**arguments: PyTree) -> list[tuple[str, Any]]:
    """Return the path and the unit of each quantity in the arguments."""
    if all(of(leaf) is None for leaf in jax.tree.leaves(arguments)):
        return []  # without computing paths, which is slow for a long list
    return [
        (name + jax.tree_util.keystr(path), unit)
        for name, tree in arguments.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
        if (unit := of(leaf)) is not None
    ]


def _factor(source: Any, target: Any) -> float | None:
    """Return the factor that converts an uncertainty between two units, or `None` if none can."""
    try:
        one = (1.0 * _unit_of_difference(source)).to(_unit_of_difference(target))
    except (TypeError, ValueError, AttributeError):  # different dimensions or libraries
        return None
    return float(one.value if hasattr(one, "value") else one.magnitude)


def _unit_of_difference(unit: Any) -> Any:
    """Return the unit of a difference of two values, which is another for Celsius or magnitudes."""
    return getattr(unit, "function_unit", None) or of(1.0 * unit - 1.0 * unit)
