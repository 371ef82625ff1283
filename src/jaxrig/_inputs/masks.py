"""Finds the mask of an array, whichever library holds it. `np.asarray` would drop it."""

from typing import Any

import numpy as np

_NUMBERS = frozenset((bool, int, float, complex))


def unwrapped(value: Any) -> Any:
    """Return a NumPy masked array if `value` has a mask, and otherwise what `np.asarray` can read.

    A lazy array is read.
    """
    if isinstance(value, list | tuple):
        if _NUMBERS.issuperset(map(type, value)):
            return value
        rows = list(map(unwrapped, value))
        if not any(map(np.ma.isMaskedArray, rows)):
            return rows
        masks = list(map(np.ma.getmaskarray, rows))
        return np.ma.array(np.array(list(map(np.ma.getdata, rows))), mask=masks)
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, np.ma.MaskedArray) or library in ("builtins", "numpy", "pandas"):
        return value
    if hasattr(type(value), "unmasked"):  # astropy's `Masked`
        return np.ma.array(np.asarray(value.unmasked), mask=value.mask)
    if library == "dask":
        return value.compute()
    if library in ("pint", "xarray"):
        return unwrapped(value.magnitude if library == "pint" else value.data)
    return np.asanyarray(value)  # astropy's `CCDData` and netCDF's variables give a masked array


def of(array: Any) -> np.ndarray | None:
    """Return the mask of a result of `unwrapped`, or `None` if nothing is masked."""
    return np.ma.getmaskarray(array) if np.ma.is_masked(array) else None


def refuse_any(value: Any, mask: np.ndarray | None, name: str) -> None:
    """Raise if a value has masked elements, by its `mask` or as pandas's NA."""
    if count := _count_missing(value) if mask is None else np.count_nonzero(mask):
        raise refusal(name, int(count))


def _count_missing(value: Any) -> int:
    """Count the values that pandas holds as NA. A NaN in a column of plain floats is not one."""
    if not hasattr(value, "isna") or not hasattr(value, "to_numpy"):
        return 0
    if hasattr(value, "columns"):
        return sum(_count_missing(column) for _, column in value.items())
    is_plain = isinstance(value.dtype, np.dtype) and value.dtype.kind in "fc"
    return 0 if is_plain else int(value.isna().sum())


def refusal(name: str, count: int) -> ValueError:
    return ValueError(
        f"{name} has {count} masked values, and JAX has no masks. Drop those rows, or pass the "
        "values, filled in, and the mask as two arrays."
    )
