"""NumPy views of jaxrig's own JAX arrays, which must not stop JAX from restarting.

On a CPU, `np.asarray` copies nothing, so the JAX array lives as long as the result that was cut
from it. Its memory outlives a restart, and nobody computes with the array itself.
"""

import weakref
from typing import Any

import numpy as np

_viewed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def numpy_view(x: Any) -> np.ndarray:
    """Return `np.asarray(x)`, for a JAX array that is never handed to the user."""
    _viewed[id(x)] = x
    return np.asarray(x)


def backs_a_view(x: Any) -> bool:
    """Return whether a JAX array is alive only as the memory of a `numpy_view`."""
    return id(x) in _viewed
