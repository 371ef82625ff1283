"""Facts about Python's objects that a `Walk` needs: which are atomic, and how the rest are read."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import logging
import re
import threading
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive

SCALARS = (str, bytes, int, float, complex, np.generic, type(None))
EXACT_SCALARS = frozenset((str, bool, int, float, type(None)))
"""The commonest scalar types, which are matched without their subclasses for speed."""
CONSTANTS = (
    *(jax.Device, jax.ShapeDtypeStruct, jax.core.AbstractValue, ClosedJaxpr, Jaxpr, Primitive),
    *(jax.sharding.AbstractMesh, jax.sharding.Mesh, jax.sharding.Sharding, jax.P),
    *(np.dtype, range, PurePath, datetime.date, datetime.timedelta, re.Pattern),
    *(logging.Logger, type(threading.RLock())),
    *(types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)
"""The other types whose instances are leaves, and are compared by equality."""

REFLECTION = frozenset(("__dict__", "attrgetter", "getattr", "methodcaller", "vars"))
"""The names with which code can read an attribute that it does not name."""
CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
CALLED_BY_LIBRARIES = ("expand", "log_prob", "sample", "support", "tree_flatten", "tree_unflatten")
"""The members that JAX and NumPyro use of the user's classes."""
IGNORED_MEMBERS = frozenset(
    """__annotate__ __annotate_func__ __delattr__ __getstate__ __hash__ __replace__ __repr__
    __setstate__ _abc_impl""".split()  # noqa: SIM905
)
"""The members that cannot affect a result."""
METADATA = frozenset(
    "__annotations__ __doc__ __module__ __name__ __qualname__ __signature__".split()  # noqa: SIM905
)


def closure_values(fn: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # its variable has no value yet
            found[name] = cell.cell_contents
    return found


def holds_only_scalars(items: Any) -> bool:
    values = itertools.chain(items, items.values()) if type(items) is dict else items
    return type(items) in (dict, list, tuple) and EXACT_SCALARS.issuperset(map(type, values))


def implicitly_read(members: Mapping[str, Any], are_all_read: bool) -> Iterator[str]:
    """Yield the members of a class that an operator or a library can use without naming them."""
    for key, member in members.items():
        if not key.startswith("__"):
            if are_all_read:
                yield key
        elif callable(member) and (are_all_read or key not in CONSTRUCTORS):
            yield key


@functools.cache
def compared_fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.compare]
