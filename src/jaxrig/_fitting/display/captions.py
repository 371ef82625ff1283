"""The text for an axis, from the name and the unit that an array of another library carries."""

from collections.abc import Mapping
from typing import Any

from jaxrig._inputs import units


def of(value: Any) -> str | None:
    """Return an array's name and unit, such as "flux (Jy)", or `None` if it has neither."""
    if isinstance(value, Mapping):
        return None
    attrs = getattr(value, "attrs", None) or {}
    # A table's attributes are its columns, and the name of a dask array is a hash.
    has_name = not (hasattr(value, "columns") or hasattr(value, "dask"))
    name = attrs.get("long_name") or (getattr(value, "name", None) if has_name else None)
    unit = str(units.of(value) or attrs.get("units") or "")
    if not isinstance(name, str):
        return f"({unit})" if unit else None
    return f"{name} ({unit})" if unit else name


def label(caption: str | None, default: str) -> str:
    """Return an axis label from a caption, using the default name if the caption has none."""
    if caption is None:
        return default
    return f"{default} {caption}" if caption.startswith("(") and caption.endswith(")") else caption
