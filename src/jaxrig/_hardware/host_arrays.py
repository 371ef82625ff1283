"""NumPy arrays that XLA can use in place, and copies that a user's later writes cannot reach."""

import ctypes
import math
from typing import Any

import numpy as np

from jaxrig._hardware import memory
from jaxrig._support.errors import warn

# XLA adopts a host array that is aligned like this, and copies any other.
_ALIGNMENT = 64


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an uninitialised array whose alignment lets XLA use it without a copy."""
    room = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -address_of(room) % _ALIGNMENT)


def address_of(array: np.ndarray) -> int:
    try:  # four times as fast as `__array_interface__`
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError):  # it is read-only or empty
        return int(array.__array_interface__["data"][0])


def owner_of(array: Any) -> Any:
    """Return the array that `array` is a view of, or `array` itself if it is not a view."""
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    return array


def file_of(array: Any) -> "np.memmap[Any, Any] | None":
    """Return the memory map that an array is a view of, if any."""
    owner = owner_of(array)
    return owner if isinstance(owner, np.memmap) and owner.base is not None else None


def _may_change(x: Any) -> bool:
    return isinstance(x, np.ndarray) and getattr(file_of(x), "mode", None) != "r"


def is_too_large_to_copy(x: Any) -> bool:
    """Return whether `x` is an array that may change, and of which `snapshot` makes no copy."""
    return _may_change(x) and x.nbytes > memory.ALWAYS_FREE and x.nbytes > memory.host_free() / 2


def snapshot(x: Any) -> Any:
    """Return a copy of a NumPy array, so that later writes to `x` cannot change a result.

    Read-only memory maps and other values are returned as they are. So is an array too large to
    copy, with a warning.
    """
    if not _may_change(x):
        return x
    if is_too_large_to_copy(x):
        warn(
            f"An array of {memory.describe(x.nbytes)} is too large to copy, so it must not be "
            "written to while it is in use. If it is a memory map, open it with mode='r'."
        )
        return x
    copy = aligned(x.shape, x.dtype)
    copy[...] = x
    return copy
