"""Sorts modules, classes and names by whose they are, and so by how far a `Walk` must look."""

import abc
import copyreg
import enum
import functools
import struct
import sys
from collections.abc import Collection
from typing import Any, Generic

from jaxrig._tracebacks import FRAMEWORKS, is_frameworks

_SCIENTIFIC = ("astropy", "ml_dtypes", "numpy", "pandas", "pint", "scipy", "xarray")
_PURE_STANDARD = """
    abc bisect builtins cmath collections contextlib copy copyreg dataclasses decimal enum fractions
    functools heapq inspect itertools logging math numbers operator re reprlib statistics string
    textwrap types typing warnings weakref
""".split()  # noqa: SIM905
_RANDOM = ("random.", "numpy.random.")
_WITH_FILES = ("astropy.", "pandas.", "scipy.datasets.", "scipy.io.", "xarray.")
_WITHOUT_FILES = ("astropy.constants.", "astropy.units.")

OUTSIDE_WORDS = frozenset(
    """exists fromfile genfromtxt glob input is_file iterdir load_npz loadmat loadtxt memmap now
    open open_memmap read_bytes read_text rglob stat today""".split()  # noqa: SIM905
)
"""Functions and methods that read files or clocks."""
HIDING_WORDS = frozenset(("__import__", "eval", "exec", "globals", "import_module"))
"""With these, code can reach functions that it does not name."""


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
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in sys.stdlib_module_names and (file is None or is_frameworks(file)):
        return Origin.STANDARD if package.lstrip("_") in _PURE_STANDARD else Origin.OUTSIDE
    return Origin.USER


def of_use(module: str | None, attributes: Collection[str | None] = ()) -> Origin:
    """`of_module` for the user's own call of a library, with the attributes that it takes of it.

    The data of pandas, xarray and astropy are plain values, but their functions may read files.
    """
    if (origin := of_module(module)) is not Origin.LIBRARY:
        return origin
    names = [f"{module}.", *(f"{module}.{attribute}." for attribute in attributes)]
    if any(name.startswith(_RANDOM) for name in names):
        return Origin.RANDOM
    has_files = any(x.startswith(_WITH_FILES) and not x.startswith(_WITHOUT_FILES) for x in names)
    return Origin.OUTSIDE if has_files or "load" in attributes else origin


def is_library_function(value: Any) -> bool:
    """Whether it is callable, and is what a library's module holds under its name."""
    module = getattr(value, "__module__", None) if callable(value) else None
    if not isinstance(module, str) or of_module(module) is Origin.USER:
        return False
    return getattr(sys.modules.get(module), str(getattr(value, "__name__", "")), None) is value


def extends_library(kind: type) -> bool:
    """Whether a class inherits code that is not the user's."""
    bases = (base for base in kind.__mro__ if base not in (object, abc.ABC, Generic))
    return any(of_module(base.__module__) is not Origin.USER for base in bases)


def installed_package(module: str | None) -> str | None:
    """The top-level name of a module that pip has installed, or `None` for the user's own."""
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return str(module).partition(".")[0] if is_installed else None


def is_users_own(module: str | None) -> bool:
    """Whether a module is neither a library's nor installed."""
    return of_module(module) is Origin.USER and installed_package(module) is None


@functools.lru_cache(1024)
def has_native_state(kind: type) -> bool:
    """Whether instances hold more than their attributes, by the test that `pickle` uses."""
    slots = copyreg._slotnames(kind)  # type: ignore[attr-defined]
    pointers = len(slots) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    plain_size = object.__basicsize__ + pointers * struct.calcsize("P")
    return bool(kind.__itemsize__ or kind.__basicsize__ > plain_size)
