"""Classifies modules, classes and names by who owns them, which says how far a `Walk` must look."""

import abc
import copyreg
import enum
import functools
import struct
import sys
from collections.abc import Collection
from typing import Any, Generic

from jaxrig._support.tracebacks import FRAMEWORKS, is_frameworks

_SCIENTIFIC = ("astropy", "ml_dtypes", "numpy", "pandas", "pint", "scipy", "xarray")
_PURE_STANDARD = """
    abc bisect builtins cmath collections contextlib copy copyreg dataclasses decimal enum fractions
    functools heapq inspect itertools logging math numbers operator re reprlib statistics string
    textwrap types typing warnings weakref
""".split()  # noqa: SIM905
_RANDOM = ("random.", "numpy.random.")
_WITH_IO = ("astropy.", "pandas.", "scipy.datasets.", "scipy.io.", "xarray.")
_WITHOUT_IO = ("astropy.constants.", "astropy.units.")

IO_NAMES = frozenset(
    """exists fromfile genfromtxt glob input is_file iterdir load_npz loadmat loadtxt memmap now
    open open_memmap read_bytes read_text rglob stat today""".split()  # noqa: SIM905
)
"""The names of functions and methods that read files or clocks."""
DYNAMIC_LOOKUP_NAMES = frozenset(("__import__", "eval", "exec", "globals", "import_module"))
"""The names with which code can reach functions that it does not name."""


class Origin(enum.Enum):
    """Who owns a module, and whether its functions are pure."""

    USER = enum.auto()
    """The user's own code, or an installed package that is none of those below."""
    LIBRARY = enum.auto()
    """JAX, NumPy or a similar library, whose functions depend only on their arguments."""
    STANDARD = enum.auto()
    """A part of Python's standard library whose functions depend only on their arguments."""
    RANDOM = enum.auto()
    """A source of random numbers with a hidden state."""
    IO = enum.auto()
    """Any other part of the standard library, which may read files, clocks or the environment."""


@functools.lru_cache(4096)
def of_module(name: str | None) -> Origin:
    package = str(name).partition(".")[0]
    if f"{name}.".startswith(_RANDOM):
        return Origin.RANDOM
    if package in FRAMEWORKS or package in _SCIENTIFIC:
        return Origin.LIBRARY
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in sys.stdlib_module_names and (file is None or is_frameworks(file)):
        return Origin.STANDARD if package.lstrip("_") in _PURE_STANDARD else Origin.IO
    return Origin.USER


def of_use(module: str | None, attributes: Collection[str | None] = ()) -> Origin:
    """Return the origin of a module, given the attributes of it that the user's code uses.

    The data of pandas, xarray and astropy are plain values, but their functions may read files.
    """
    if (origin := of_module(module)) is not Origin.LIBRARY:
        return origin
    names = [f"{module}.", *(f"{module}.{attribute}." for attribute in attributes)]
    if any(name.startswith(_RANDOM) for name in names):
        return Origin.RANDOM
    does_io = any(x.startswith(_WITH_IO) and not x.startswith(_WITHOUT_IO) for x in names)
    return Origin.IO if does_io or "load" in attributes else origin


def is_library_function(value: Any) -> bool:
    """Return whether a value is a callable that a library's module defines at its top level."""
    module = getattr(value, "__module__", None) if callable(value) else None
    if not isinstance(module, str) or of_module(module) is Origin.USER:
        return False
    return getattr(sys.modules.get(module), str(getattr(value, "__name__", "")), None) is value


def extends_library(kind: type) -> bool:
    """Return whether a class inherits code that is not the user's."""
    bases = (base for base in kind.__mro__ if base not in (object, abc.ABC, Generic))
    return any(of_module(base.__module__) is not Origin.USER for base in bases)


def installed_package(module: str | None) -> str | None:
    """Return the top-level package of a module that pip has installed, and otherwise `None`."""
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return str(module).partition(".")[0] if is_installed(file) else None


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_users_own(module: str | None) -> bool:
    """Return whether a module is neither a known library's nor installed."""
    return of_module(module) is Origin.USER and installed_package(module) is None


@functools.lru_cache(1024)
def has_native_state(kind: type) -> bool:
    """Return whether a class's instances hold more than their attributes, as `pickle` tests it."""
    slots = copyreg._slotnames(kind)  # type: ignore[attr-defined]
    pointers = len(slots) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    plain_size = object.__basicsize__ + pointers * struct.calcsize("P")
    return bool(kind.__itemsize__ or kind.__basicsize__ > plain_size)
