"""Sorts modules and classes by whose they are, which decides how far a `Walk` looks into them."""

import copyreg
import enum
import functools
import struct
import sys

from jaxrig._tracebacks import FRAMEWORKS

_SCIENTIFIC = ("astropy", "ml_dtypes", "numpy", "pandas", "pint", "scipy", "xarray")
_PURE_STANDARD = """
    abc bisect builtins cmath collections contextlib copy copyreg dataclasses decimal enum fractions
    functools heapq inspect itertools logging math numbers operator re reprlib statistics string
    textwrap types typing warnings weakref
""".split()  # noqa: SIM905
_RANDOM = ("random.", "numpy.random.")


class Origin(enum.Enum):
    USER = enum.auto()
    """The user's own code, or an installed package that is none of those below."""
    LIBRARY = enum.auto()
    """JAX, NumPy or their kin, whose functions depend only on their arguments."""
    STANDARD = enum.auto()
    """A part of Python's library of which the same is true."""
    RANDOM = enum.auto()
    """A source of random numbers with a hidden state."""
    OUTSIDE = enum.auto()
    """Any other part of Python's library. It may read files, clocks or the environment."""


@functools.lru_cache(4096)
def of_module(name: str | None) -> Origin:
    package = str(name).partition(".")[0]
    if f"{name}.".startswith(_RANDOM):
        return Origin.RANDOM
    if package in FRAMEWORKS or package in _SCIENTIFIC:
        return Origin.LIBRARY
    if package in sys.stdlib_module_names:
        return Origin.STANDARD if package.lstrip("_") in _PURE_STANDARD else Origin.OUTSIDE
    return Origin.USER


def installed_package(module: str | None) -> str | None:
    """The top-level name of a module that pip has installed, or `None` for the user's own."""
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return str(module).partition(".")[0] if is_installed else None


@functools.lru_cache(1024)
def has_native_state(kind: type) -> bool:
    """Whether instances hold more than their attributes, by the test that `pickle` uses."""
    slots = copyreg._slotnames(kind)  # type: ignore[attr-defined]
    pointers = len(slots) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    plain_size = object.__basicsize__ + pointers * struct.calcsize("P")
    return bool(kind.__itemsize__ or kind.__basicsize__ > plain_size)
