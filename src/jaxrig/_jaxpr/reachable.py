"""The one walk of all that a Python callable can reach.

It follows globals, cells, defaults, partials, containers, and the attributes of objects, classes
and modules. It runs none of the user's code. `changes` uses it to tell whether a trace still holds,
and `callbacks` to identify a host callback in another process.
"""

import contextlib
import dataclasses
import datetime
import enum
import functools
import importlib.util
import itertools
import logging
import marshal
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import jax
import numpy as np
import xxhash
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive

from jaxrig._jaxpr import bytecode, ownership
from jaxrig._jaxpr.ownership import HIDING_WORDS, OUTSIDE_WORDS, Origin

_MOST_LEAVES = 10_000
_MOST_ENTRIES = 256  # of a container that is followed one entry at a time
_MOST_SCALARS = 100_000  # of a longer one that holds nothing else

_REFLECTION = frozenset(("__dict__", "attrgetter", "getattr", "methodcaller", "vars"))
"""With these, code can read an attribute that it does not name."""
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_NAMED_BY_LIBRARIES = ("expand", "log_prob", "sample", "support", "tree_flatten", "tree_unflatten")
_WITHOUT_EFFECT = frozenset(
    """__annotate__ __annotate_func__ __delattr__ __getstate__ __hash__ __replace__ __repr__
    __setstate__ _abc_impl""".split()  # noqa: SIM905
)
_METADATA = frozenset(
    "__annotations__ __doc__ __module__ __name__ __qualname__ __signature__".split()  # noqa: SIM905
)


class Immutable:
    """The base of a class of jaxrig's whose instances never change, and so are not entered."""

    revision: Hashable = None
    """What `changes` has found of any functions of the user's that it hides."""


SCALARS = (str, bytes, int, float, complex, np.generic, type(None))
_EXACT_SCALARS = frozenset((str, bool, int, float, type(None)))
_CONSTANTS = (
    *(jax.Device, jax.ShapeDtypeStruct, jax.core.AbstractValue, ClosedJaxpr, Jaxpr, Primitive),
    *(jax.sharding.AbstractMesh, jax.sharding.Mesh, jax.sharding.Sharding, jax.P),
    *(np.dtype, range, PurePath, datetime.date, datetime.timedelta, re.Pattern),
    *(logging.Logger, type(threading.RLock())),
    *(types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)


class Scope(enum.Enum):
    BOUND = enum.auto()
    """Only what is bound into the callable: its code, cells, defaults and a partial's arguments."""
    NAMED = enum.auto()
    """Also globals, and the attributes and keys that are named in the user's own code."""
    ALL = enum.auto()
    """All that could change a result, in installed packages too."""


class _TooLargeError(Exception):
    pass


class Walk:
    """What a callable and some further values can reach, as a list of named leaves.

    A leaf is a scalar, an array, code, a class, another constant, or a tuple that records
    structure. Its name is how the user's code would write it, such as `self.levels[2]`.
    """

    def __init__(self, fn: Any, *others: Any, scope: Scope = Scope.ALL) -> None:
        self.leaves: list[tuple[str, Any]] = []
        self.identities: list[int] = []
        """The `id` of each object that can change, where an equal copy is not the same thing."""
        self.inner: list[Any] = []
        """What JAX may know by identity, and have kept a trace of. `fn` itself is called anew."""
        self.owner: Any = None
        """The first function or object of the user's."""
        self.written: set[str] = set()
        self.tested_kinds: set[str] = set()
        """The kinds of number that the user's own code tests for; see `bytecode.Names`."""
        self.is_within_limits = True
        self.is_whole = True
        """Whether it has found every function that could be called."""
        self.is_complete = True
        """Whether the leaves are all that the callable's results depend on."""
        self.has_tracers = False
        self.has_logs = False
        """Whether it appends to a list or a set that it never reads. Those are not entered."""
        self.generators: list[Any] = []
        self.may_draw = False
        """Whether it reaches a generator of random numbers other than JAX's."""

        self._scope, self._is_direct = scope, True
        self._package = ownership.installed_package(getattr(fn, "__module__", None))
        self._words: set[str] = set(_NAMED_BY_LIBRARIES)
        self._seen: dict[int, tuple[int, Any]] = {}  # it keeps each alive, so that no id repeats
        self._namespaces: list[tuple[str, Mapping[str, Any], set[str]]] = []
        try:
            self._visit("callback", fn)
            self._is_direct = False
            for value in others:
                self._visit("argument", value)
            self._visit_named_attributes()
        except _TooLargeError:
            self.is_within_limits = False
        self.is_whole &= self.is_within_limits
        self.is_complete &= self.is_whole and not self.may_draw

    def _visit(self, name: str, value: Any) -> None:
        kind: type = type(value)
        if kind in _EXACT_SCALARS:
            self.leaves.append((name, value))
            if kind is str:  # it may name an attribute
                self._words.add(value)
        elif len(self.leaves) > _MOST_LEAVES:
            raise _TooLargeError
        elif seen := self._seen.get(id(value)):
            self.leaves.append((name, ("same as", seen[0])))
            if value is self.owner:
                self.inner.append(value)
        else:
            self._seen[id(value)] = len(self.leaves), value
            try:
                _visitor_for(kind)(self, name, value)
            except _TooLargeError:
                raise
            except Exception:  # an object may answer a look in any way it likes
                self._by_identity(name, value)
                self.is_whole = False

    def _each(self, parts: Iterable[tuple[str, Any]]) -> None:
        for name, value in parts:
            self._visit(name, value)

    def _unknown(self, name: str, value: Any, origin: Origin = Origin.OUTSIDE) -> None:
        self._by_identity(name, value)
        self._note_origin(origin)
        is_generator = not (callable(value) or isinstance(value, types.ModuleType))
        if origin is Origin.RANDOM and is_generator:
            self.generators.append(value)

    def _note_origin(self, origin: Origin) -> None:
        self.is_complete &= origin not in (Origin.RANDOM, Origin.OUTSIDE)
        self.may_draw |= origin is Origin.RANDOM

    def _by_identity(self, name: str, value: Any) -> None:
        self.leaves.append((name, ("a", type(value))))
        self.identities.append(id(value))

    def _leaf(self, name: str, value: Any) -> None:
        self.leaves.append((name, value))

    def _immutable(self, name: str, value: Immutable) -> None:
        self.leaves.append((name, value))
        if value.revision is not None:
            self.inner.append(value.revision)

    def _array(self, name: str, array: Any) -> None:
        if isinstance(array, jax.core.Tracer):
            self.has_tracers = True
            return self._by_identity(name, array)
        self.identities.append(id(array))
        if array.dtype == object:
            return self._each([(f"{name}.shape", array.shape), (name, array.ravel().tolist())])
        self.leaves.append((name, array))
        if isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap):
            self._attributes(name, array, are_all_read=True)  # such as a mask or a unit
        return None

    def _function(self, name: str, fn: types.FunctionType) -> None:
        module, code = fn.__globals__.get("__name__"), fn.__code__
        if not self._is_entered(module):  # it may wrap one of the user's
            self._library_function(name, code.co_name, module, code)
            self._is_direct &= str(module).startswith("jaxrig.")
            return self._each((f"{name}.{key}", value) for key, value in _cells(fn).items())

        names = bytecode.names_in(code)
        self._note_users(fn, is_inner=not self._is_direct)
        self._is_direct = False
        self.leaves.append((name, code))
        self.written |= names.written
        if names.tested_kinds and ownership.installed_package(module) in (None, self._package):
            self.tested_kinds |= names.tested_kinds
        self.may_draw |= "rvs" in names.words  # SciPy's distributions use NumPy's generator
        self.is_complete &= OUTSIDE_WORDS.isdisjoint(names.words)
        self.is_whole &= HIDING_WORDS.isdisjoint(names.words)
        self._words.update(names.words, names.strings)
        variables = self._bound_variables(fn, names)
        if self._scope is not Scope.BOUND:
            variables |= {x: fn.__globals__[x] for x in names.globals if x in fn.__globals__}
            for imported in names.imports:
                self._import(imported, fn.__globals__.get("__package__"), names.words)
            if vars(fn):
                self._namespaces.append((name, vars(fn), set()))
        for key, value in variables.items():
            self._note_use(value, names.attributes.get(key, ()))
            is_log = key in names.logs and type(value) in (list, set)
            self.has_logs |= is_log
            (self._by_identity if is_log else self._visit)(key, value)
        return None

    def _bound_variables(self, fn: types.FunctionType, names: bytecode.Names) -> dict[str, Any]:
        """A function's defaults and cells. A cell that it assigns to is known by its identity."""
        code = fn.__code__
        self.identities.append(id(fn.__globals__))
        positional = code.co_varnames[: code.co_argcount]
        found = dict(zip(positional[::-1], (fn.__defaults__ or ())[::-1], strict=False))
        found |= (fn.__kwdefaults__ or {}) | _cells(fn)
        for key, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            if key in names.written:
                self.identities.append(id(cell))
                if self._scope is Scope.BOUND:
                    found.pop(key, None)
        return found

    def _import(self, name: str, package: str | None, words: Collection[str]) -> None:
        """An import inside a function, which also gives the packages above the module."""
        name = importlib.util.resolve_name(name, package)
        self.is_whole &= name in sys.modules
        self._note_origin(ownership.of_use(name, words))
        while name:
            self._visit(name, sys.modules.get(name))
            name = name.rpartition(".")[0]

    def _note_use(self, value: Any, attributes: Collection[str | None]) -> None:
        """Of a module, a function or a class that the user's code names."""
        if isinstance(value, types.ModuleType):
            self._note_origin(ownership.of_use(value.__name__, attributes))
        elif isinstance(value, types.FunctionType | type) and ownership.is_library_function(value):
            self._note_origin(ownership.of_use(value.__module__, [value.__name__]))

    def _library_function(self, name: str, own_name: str, module: str | None, code: Any) -> None:
        self.leaves.append((name, ("library", own_name, module, code)))
        self._note_origin(ownership.of_module(module))
        self.is_complete &= own_name not in OUTSIDE_WORDS
        self.is_whole &= own_name not in HIDING_WORDS

    def _is_entered(self, module: str | None) -> bool:
        """Whether the code of a module is read. Only `ALL` enters other installed packages."""
        return ownership.of_module(module) is Origin.USER and (
            self._scope is Scope.ALL or ownership.installed_package(module) in (None, self._package)
        )

    def _note_users(self, value: Any, *, is_inner: bool) -> None:
        if self.owner is None:
            self.owner = value
        if is_inner:
            self.inner.append(value)

    def _method(self, name: str, method: types.MethodType) -> None:
        self._each([("self", method.__self__), (name, method.__func__)])

    def _built_in(self, name: str, fn: Any) -> None:
        self._library_function(name, fn.__name__, module := fn.__module__ or "builtins", None)
        self.is_complete &= ownership.of_module(module) is not Origin.USER  # it is an extension's
        self._visit(f"{name}.__self__", fn.__self__)

    def _partial(self, name: str, partial: functools.partial[Any]) -> None:
        self.leaves.append((name, ("partial", type(partial))))
        if not self._is_direct:
            self.inner.append(partial)
        self._each([(name, partial.func), (f"{name}.args", partial.args)])
        self._each(partial.keywords.items())

    def _descriptor(self, name: str, descriptor: Any) -> None:
        self.leaves.append((name, ("a", type(descriptor))))
        if isinstance(descriptor, property):
            self._each([(name, descriptor.fget), (name, descriptor.fset)])
        else:
            self._visit(name, descriptor.__func__)

    def _ufunc(self, name: str, ufunc: np.ufunc) -> None:
        self._library_function(name, ufunc.__name__, "numpy", ufunc)
        self.is_whole &= "vectorized" not in ufunc.__name__  # as from `np.frompyfunc`

    def _reference(self, name: str, reference: weakref.ref[Any]) -> None:
        self._visit(name, reference())

    def _structure(self, name: str, structure: Any) -> None:
        """The classes and the static fields of a pytree's nodes."""
        kind, static = structure.node_data() or (None, None)
        children = structure.children() if kind else ()
        if kind in (None, tuple, list, dict, type(None)):  # whose static part is at most its keys
            self.leaves.append((name, ("node", kind, len(children), *(static or ()))))
        else:
            self.leaves.append((name, ("node", len(children))))
            self._each([(name, kind), (name, static)])
        for child in children:
            self._structure(name, child)

    def _container(self, name: str, items: Collection[Any]) -> None:
        if not isinstance(items, tuple | frozenset):
            if self._scope is Scope.BOUND:
                return self._by_identity(name, items)
            self.identities.append(id(items))
        self.leaves.append((name, ("a", type(items), len(items))))
        if isinstance(items, list | tuple):
            self.leaves.append((f"len({name})", len(items)))
        if _MOST_ENTRIES < len(items) <= _MOST_SCALARS and _holds_only_scalars(items):
            # Version 2 of marshal does not record which of the values are the same object.
            return self._leaf(name, xxhash.xxh3_128_hexdigest(marshal.dumps(items, 2)))  # type: ignore[arg-type]
        self.is_within_limits &= len(items) <= _MOST_ENTRIES
        self._each(itertools.islice(self._entries(name, items), _MOST_ENTRIES))
        if type(items).__module__ != "builtins":
            self._visit(f"{name}.default_factory", getattr(items, "default_factory", None))
            self._attributes(name, items, are_all_read=True)
        return None

    def _entries(self, name: str, items: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(items, Mapping):
            named = self._words & items.keys() if self._scope is Scope.NAMED else ()
            for key in sorted(named) or list(items):
                if type(key) not in _EXACT_SCALARS:
                    self._visit(f"a key of {name}", key)
                yield f"{name}[{key if type(key) in _EXACT_SCALARS else ...!r}]", items[key]
        elif isinstance(items, set | frozenset):
            yield from ((f"an element of {name}", x) for x in items)
        elif fields := getattr(items, "_fields", None):
            yield from ((f"{name}.{key}", x) for key, x in zip(fields, items, strict=True))
        else:
            yield from ((f"{name}[{i}]", x) for i, x in enumerate(items))

    def _module(self, name: str, module: types.ModuleType) -> None:
        self.leaves.append((name, ("module", module.__name__)))
        self._note_origin(ownership.of_module(module.__name__))
        if self._scope is not Scope.BOUND and self._is_entered(module.__name__):
            self._namespaces.append((name, vars(module), {"__builtins__"}))
            self._words.add("__getattr__")
            self.inner.append(module)

    def _class(self, name: str, kind: type) -> None:
        """A class that the code may call."""
        if ownership.of_module(kind.__module__) is Origin.USER:
            self._words.update(_CONSTRUCTORS)
            self.inner.append(kind)
            self._members(name, type(kind))
        self._members(name, kind)

    def _members(self, name: str, kind: type) -> None:
        """The attributes and methods of a class. A library may call any of its subclass's."""
        self.leaves.append((name, kind))
        if (origin := ownership.of_module(kind.__module__)) in (Origin.RANDOM, Origin.OUTSIDE):
            return self._unknown(name, kind, origin)
        if origin is not Origin.USER or self._scope is Scope.BOUND:
            return None
        are_all_read = self._scope is Scope.ALL and ownership.extends_library(kind)
        for base in kind.__mro__:
            if self._is_entered(base.__module__) and ~id(base) not in self._seen:
                self._seen[~id(base)] = 0, base
                self._namespaces.append((base.__qualname__, vars(base), set()))
                self._words.update(_read_unnamed(vars(base), are_all_read))
        return None

    def _instance(self, name: str, value: Any) -> None:
        kind: type = type(value)
        origin = ownership.of_module(kind.__module__)
        if origin is not Origin.USER and ownership.is_library_function(value):
            self._library_function(name, value.__name__, value.__module__, None)
        elif origin in (Origin.RANDOM, Origin.OUTSIDE) or isinstance(value, Iterator):
            self._unknown(name, value, origin)
        elif kind.__module__.startswith("jaxrig.") and dataclasses.is_dataclass(value):
            self.leaves.append((name, kind))
            self._each((f"{name}.{x}", getattr(value, x)) for x in _compared_fields(kind))
        elif origin is Origin.USER:
            self._users_instance(name, value)
        else:
            self._library_instance(name, value)

    def _users_instance(self, name: str, value: Any) -> None:
        kind: type = type(value)
        self._by_identity(name, value)
        if self._scope is not Scope.BOUND:
            self._note_users(value, is_inner=True)
            is_node = dataclasses.is_dataclass(kind) or not jax.tree_util.all_leaves([value])
            self._attributes(name, value, is_node or ownership.extends_library(kind))
            if self._scope is Scope.ALL and ownership.has_native_state(kind):
                self._pickled_state(name, value)

    def _library_instance(self, name: str, value: Any) -> None:
        kind: type = type(value)
        if callable(value) and not kind.__module__.startswith("jaxrig."):
            self._is_direct = False
            self.inner.append(value)
        is_native = ownership.has_native_state(kind)
        if callable(value) and is_native and hasattr(value, "__wrapped__"):  # as from `jax.jit`
            memoised = hasattr(value, "cache_info") and value.cache_info().currsize
            self.leaves.append((name, ("wrapper", kind, memoised)))
            if memoised and ownership.is_users_own(value.__module__):  # it may have been refilled
                self.is_complete = False
            self._visit(name, value.__wrapped__)
            given = {k: x for k, x in getattr(value, "__dict__", {}).items() if k[0] != "_"}
            self._namespaces.append((name, given, set()))
        elif callable(value) and not is_native:
            self._attributes(name, value, are_all_read=True)
        elif self._scope is Scope.BOUND:
            self._by_identity(name, value)
        else:
            self._pickled_state(name, value)

    def _pickled_state(self, name: str, value: Any) -> None:
        """What `pickle` would keep, which leaves out caches and includes native fields."""
        self._by_identity(name, value)
        count, reduced = len(self.identities), value.__reduce_ex__(4)
        for i, part in enumerate([reduced] if isinstance(reduced, str) else reduced[1:]):
            self._visit(f"{name}.state{i}", list(part) if isinstance(part, Iterator) else part)
        del self.identities[count:]  # those were of temporaries

    def _attributes(self, name: str, value: Any, are_all_read: bool) -> None:
        state: Any = object.__getstate__(value)
        own, slots = state if isinstance(state, tuple) else (state, {})
        attributes, is_users = (own or {}) | slots, self._is_entered(type(value).__module__)
        self._members(name, type(value))
        if are_all_read and (self._scope is Scope.ALL or not is_users):
            self._each((f"{name}.{k}", x) for k, x in attributes.items() if k not in _METADATA)
        else:
            self._namespaces.append((name, attributes, set()))

    def _visit_named_attributes(self) -> None:
        """Each of them may lead to more code, which names more."""
        count = 0
        while self._namespaces and count < (count := len(self.leaves)):
            if not self._words.isdisjoint(("type", "__class__", "replace")):
                self._words.update(_CONSTRUCTORS)
            is_reflective = self._scope is Scope.ALL and not _REFLECTION.isdisjoint(self._words)
            for name, namespace, visited in self._namespaces:
                keys = self._words.intersection(namespace)
                keys.update(key for key in self.written if type(namespace.get(key)) is property)
                if is_reflective:
                    keys.update(key for key in namespace if not key.startswith("__"))
                for key in sorted(keys - visited - _WITHOUT_EFFECT):
                    visited.add(key)
                    self._note_use(namespace[key], self._words)
                    self._visit(f"{name}.{key}", namespace[key])


def users_code(fn: Any) -> list[types.CodeType]:
    """That of each function of the user's own that a callable can reach, the outermost first."""
    return [x for _, x in Walk(fn, scope=Scope.NAMED).leaves if isinstance(x, types.CodeType)]


@functools.lru_cache(1024)
def _visitor_for(kind: type) -> Callable[[Walk, str, Any], None]:
    visitors: list[tuple[Any, Callable[[Walk, str, Any], None]]] = [
        (enum.Enum, Walk._instance),
        ((*SCALARS, *_CONSTANTS), Walk._leaf),
        (Immutable, Walk._immutable),
        ((np.ndarray, jax.Array, jax.core.Tracer), Walk._array),
        (types.FunctionType, Walk._function),
        (types.MethodType, Walk._method),
        (types.BuiltinFunctionType, Walk._built_in),
        (functools.partial, Walk._partial),
        ((property, staticmethod, classmethod), Walk._descriptor),
        (np.ufunc, Walk._ufunc),
        (weakref.ref, Walk._reference),
        (jax.tree_util.PyTreeDef, Walk._structure),
        ((dict, types.MappingProxyType, list, tuple, set, frozenset), Walk._container),
        (types.ModuleType, Walk._module),
        (type, Walk._class),
    ]
    return next((visit for kinds, visit in visitors if issubclass(kind, kinds)), Walk._instance)


def _cells(fn: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # its variable has no value yet
            found[name] = cell.cell_contents
    return found


def _holds_only_scalars(items: Any) -> bool:
    values = itertools.chain(items, items.values()) if type(items) is dict else items
    return type(items) in (dict, list, tuple) and _EXACT_SCALARS.issuperset(map(type, values))


def _read_unnamed(members: Mapping[str, Any], are_all_read: bool) -> Iterator[str]:
    """The members of a class that operators or a library can use, though no code names them."""
    for key, member in members.items():
        if not key.startswith("__"):
            if are_all_read:
                yield key
        elif callable(member) and (are_all_read or key not in _CONSTRUCTORS):
            yield key


@functools.cache
def _compared_fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.compare]
