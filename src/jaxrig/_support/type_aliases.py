"""Names for what the public calls take and give.

Each is `Any` to a type checker, since no union could list all that is accepted. A module with
public calls postpones its annotations, so that `help` prints these names.
"""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any
"""An array or a number, or a dict, list, tuple or module that holds them, nested to any depth."""
Array: TypeAlias = Any
"""An array of NumPy or JAX, or a tracer."""
ArrayLike: TypeAlias = Any
"""A number, a list of numbers, or an array of NumPy, JAX, pandas, xarray or a like library."""
BoundsLike: TypeAlias = Any
"""`(lower, upper)`, `{name: (low, high)}` or `None`."""
Names: TypeAlias = Any
"""The name or index of a parameter, or a collection of them."""
AxesArray: TypeAlias = Any
"""A sequence or a NumPy array of matplotlib's axes."""
Text: TypeAlias = Any
"""A string, or an array of them."""
