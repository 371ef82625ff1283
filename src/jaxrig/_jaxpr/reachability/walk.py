"""A depth-first traversal of all the objects that a Python callable can reach.

It follows globals, closures, defaults, partials, containers, and the attributes of objects, classes
and modules, without calling the user's functions. Of a plain object, a class or a module, it
follows only the attributes that some reachable code names, and it repeats that to a fixed point.

`changes` uses the walk to tell whether a cached trace is still valid, and `callbacks` to identify a
host callback in another process. Stored checkpoints hold the names of the leaves.
"""

import dataclasses
import enum
import functools
import importlib.util
import itertools
import marshal
import sys
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import xxhash

from jaxrig._jaxpr.reachability import bytecode, introspection, ownership
from jaxrig._jaxpr.reachability.introspection import EXACT_SCALARS, SCALARS, closure_values
from jaxrig._jaxpr.reachability.ownership import DYNAMIC_LOOKUP_NAMES, IO_NAMES, Origin

_MAX_LEAVES = 10_000
_MAX_ENTRIES = 256  # visited in a container. More make the walk incomplete.
_MAX_HASHED_SCALARS = 100_000  # in a longer container of scalars, which is hashed as one leaf


class Immutable:
    """A base for jaxrig's classes whose instances never change, which a walk need not enter."""

    revision: Hashable = None
    """The `changes.revision` of any functions of the user's that the instance holds."""


class Scope(enum.Enum):
    """How far a `Walk` looks."""

    BOUND = enum.auto()
    """Only what is bound into the callable: its code, cells, defaults and a partial's arguments."""
    NAMED = enum.auto()
    """Also globals, and the attributes and keys that are named in the user's own code."""
    ALL = enum.auto()
    """Everything that could change a result, in installed packages too."""


class _TooLargeError(Exception):
    pass


class Walk:
    """The named leaves that a callable and some further values can reach, and facts about them.

    A leaf is a scalar, an array, code, a class, another constant, or a tuple that records
    structure. Its name is how the user's code would write it, such as `self.levels[2]`.
    `_visitor_for` chooses the method that visits each type of value.
    """

    def __init__(self, fn: Any, *others: Any, scope: Scope = Scope.ALL) -> None:
        self.leaves: list[tuple[str, Any]] = []
        self.identities: list[int] = []
        """The `id` of each mutable object, which an equal copy could not stand in for."""
        self.helpers: list[Any] = []
        """The objects under whose identity JAX may have cached a trace, such as loop bodies.

        `fn` itself is not among them, since jaxrig calls it afresh for each trace.
        """
        self.owner: Any = None
        """The first function or object of the user's that was reached."""
        self.written: set[str] = set()
        """The variables and attributes that the reachable code modifies."""
        self.tested_kinds: set[str] = set()
        """The kinds of number that the user's own code tests for; see `bytecode.Names`."""
        self.is_within_limits = True
        """Whether no limit on size has cut the walk short."""
        self.found_all_code = True
        """Whether the walk found every function that could be called."""
        self.is_complete = True
        """Whether the leaves are all that the callable's results depend on."""
        self.has_tracers = False
        self.has_append_only = False
        """Whether the code has a list or set that it only appends to, which the walk skips."""
        self.generators: list[Any] = []
        """The random number generators, other than JAX's, that were reached."""
        self.may_use_rng = False
        """Whether the code may draw random numbers from outside JAX."""

        self._scope = scope
        self._is_outermost = True  # until the walk passes the function that jaxrig itself calls
        self._package = ownership.installed_package(getattr(fn, "__module__", None))
        self._read_names: set[str] = set(introspection.CALLED_BY_LIBRARIES)
        # By `id`: each object's first leaf, and the object, kept alive so that no id is reused.
        self._seen: dict[int, tuple[int, Any]] = {}
        # Each namespace with its name, and with the keys that have been visited so far.
        self._namespaces: list[tuple[str, Mapping[str, Any], set[str]]] = []
        try:
            self._visit("callback", fn)
            self._is_outermost = False
            for value in others:
                self._visit("argument", value)
            self._visit_namespaces()
        except _TooLargeError:
            self.is_within_limits = False
        self.found_all_code &= self.is_within_limits
        self.is_complete &= self.found_all_code and not self.may_use_rng

    def _visit(self, name: str, value: Any) -> None:
        kind: type = type(value)
        if kind in EXACT_SCALARS:
            self.leaves.append((name, value))
            if kind is str:  # a string may name an attribute
                self._read_names.add(value)
        elif len(self.leaves) > _MAX_LEAVES:
            raise _TooLargeError
        elif seen := self._seen.get(id(value)):
            self.leaves.append((name, ("same as", seen[0])))
            if value is self.owner:
                self.helpers.append(value)
        else:
            self._seen[id(value)] = len(self.leaves), value
            try:
                _visitor_for(kind)(self, name, value)
            except _TooLargeError:
                raise
            except Exception:  # inspecting an arbitrary object can raise anything
                self._by_identity(name, value)
                self.found_all_code = False

    def _visit_each(self, parts: Iterable[tuple[str, Any]]) -> None:
        for name, value in parts:
            self._visit(name, value)

    def _impure(self, name: str, value: Any, origin: Origin) -> None:
        """Record an object whose state cannot be read, such as a file or a random generator."""
        self._by_identity(name, value)
        self._note_origin(origin)
        is_generator = not (callable(value) or isinstance(value, types.ModuleType))
        if origin is Origin.RANDOM and is_generator:
            self.generators.append(value)

    def _note_origin(self, origin: Origin) -> None:
        self.is_complete &= origin not in (Origin.RANDOM, Origin.IO)
        self.may_use_rng |= origin is Origin.RANDOM

    def _by_identity(self, name: str, value: Any) -> None:
        """Record an object's type and `id`, without entering it."""
        self.leaves.append((name, ("a", type(value))))
        self.identities.append(id(value))

    def _leaf(self, name: str, value: Any) -> None:
        self.leaves.append((name, value))

    def _immutable(self, name: str, value: Immutable) -> None:
        self.leaves.append((name, value))
        if value.revision is not None:
            self.helpers.append(value.revision)

    def _array(self, name: str, array: Any) -> None:
        if isinstance(array, jax.core.Tracer):
            self.has_tracers = True
            return self._by_identity(name, array)
        self.identities.append(id(array))
        # An array of objects holds pointers, so `ALL` visits its elements. The other scopes keep a
        # record array as one leaf, as stored checkpoints expect.
        has_pointers = self._scope is Scope.ALL and getattr(array.dtype, "hasobject", False)
        if has_pointers and array.dtype.names:
            return self._visit_each((f"{name}[{key!r}]", array[key]) for key in array.dtype.names)
        if has_pointers or array.dtype == object:
            self._visit(f"{name}.shape", array.shape)
            return self._visit(name, array.ravel().tolist())
        self.leaves.append((name, array))
        if isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap):
            self._attributes(name, array, are_all_read=True)  # such as a mask or a unit
        return None

    def _function(self, name: str, fn: types.FunctionType) -> None:
        """Visit a function's code, and each variable that the code reads."""
        module, code = fn.__globals__.get("__name__"), fn.__code__
        if not self._is_entered(module):  # its closure may still hold a function of the user's
            self._library_function(name, code.co_name, module, code)
            self._is_outermost &= str(module).startswith("jaxrig.")
            return self._visit_each((f"{name}.{key}", x) for key, x in closure_values(fn).items())

        names = bytecode.names_in(code)
        self._note_users_object(fn, is_helper=not self._is_outermost)
        self._is_outermost = False
        self.leaves.append((name, code))
        self.written |= names.written
        if names.tested_kinds and ownership.installed_package(module) in (None, self._package):
            self.tested_kinds |= names.tested_kinds
        self.may_use_rng |= "rvs" in names.read  # SciPy's distributions use NumPy's generator
        self.is_complete &= IO_NAMES.isdisjoint(names.read)
        self.found_all_code &= DYNAMIC_LOOKUP_NAMES.isdisjoint(names.read)
        self._read_names.update(names.read, names.strings)
        variables = self._bound_variables(fn, names)
        if self._scope is not Scope.BOUND:
            variables |= {x: fn.__globals__[x] for x in names.globals if x in fn.__globals__}
            for imported in names.imports:
                self._import(imported, fn.__globals__.get("__package__"), names.read)
            if vars(fn):
                self._namespaces.append((name, vars(fn), set()))
        for key, value in variables.items():
            self._note_use(value, names.attributes.get(key, ()))
            is_append_only = key in names.append_only and type(value) in (list, set)
            self.has_append_only |= is_append_only
            (self._by_identity if is_append_only else self._visit)(key, value)
        return None

    def _bound_variables(self, fn: types.FunctionType, names: bytecode.Names) -> dict[str, Any]:
        """Return a function's defaults and cells, and record the `id` of each cell it assigns."""
        code = fn.__code__
        self.identities.append(id(fn.__globals__))
        positional = code.co_varnames[: code.co_argcount]
        found = dict(zip(positional[::-1], (fn.__defaults__ or ())[::-1], strict=False))
        found |= (fn.__kwdefaults__ or {}) | closure_values(fn)
        for key, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            if key in names.written:
                self.identities.append(id(cell))
                if self._scope is Scope.BOUND:
                    found.pop(key, None)
        return found

    def _import(self, name: str, package: str | None, read: Collection[str]) -> None:
        """Visit a module that a function imports, and the packages above that module."""
        name = importlib.util.resolve_name(name, package)
        self.found_all_code &= name in sys.modules
        self._note_origin(ownership.of_use(name, read))
        while name:
            self._visit(name, sys.modules.get(name))
            name = name.rpartition(".")[0]

    def _note_use(self, value: Any, attributes: Collection[str | None]) -> None:
        """Note whether using these attributes of a module, function or class may be impure."""
        if isinstance(value, types.ModuleType):
            self._note_origin(ownership.of_use(value.__name__, attributes))
        elif isinstance(value, types.FunctionType | type) and ownership.is_library_function(value):
            self._note_origin(ownership.of_use(value.__module__, [value.__name__]))

    def _library_function(self, name: str, own_name: str, module: str | None, code: Any) -> None:
        self.leaves.append((name, ("library", own_name, module, code)))
        self._note_origin(ownership.of_module(module))
        self.is_complete &= own_name not in IO_NAMES
        self.found_all_code &= own_name not in DYNAMIC_LOOKUP_NAMES

    def _is_entered(self, module: str | None) -> bool:
        """Return whether a module's code is read. Only `ALL` enters other installed packages."""
        return ownership.of_module(module) is Origin.USER and (
            self._scope is Scope.ALL or ownership.installed_package(module) in (None, self._package)
        )

    def _note_users_object(self, value: Any, *, is_helper: bool) -> None:
        if self.owner is None:
            self.owner = value
        if is_helper:
            self.helpers.append(value)

    def _method(self, name: str, method: types.MethodType) -> None:
        self._visit_each([("self", method.__self__), (name, method.__func__)])

    def _built_in(self, name: str, fn: Any) -> None:
        self._library_function(name, fn.__name__, module := fn.__module__ or "builtins", None)
        self.is_complete &= ownership.of_module(module) is not Origin.USER  # unknown native code
        self._visit(f"{name}.__self__", fn.__self__)

    def _partial(self, name: str, partial: functools.partial[Any]) -> None:
        self.leaves.append((name, ("partial", type(partial))))
        if not self._is_outermost:
            self.helpers.append(partial)
        self._visit_each([(name, partial.func), (f"{name}.args", partial.args)])
        self._visit_each(partial.keywords.items())

    def _descriptor(self, name: str, descriptor: Any) -> None:
        self.leaves.append((name, ("a", type(descriptor))))
        if isinstance(descriptor, property):
            self._visit_each([(name, descriptor.fget), (name, descriptor.fset)])
        else:
            self._visit(name, descriptor.__func__)

    def _ufunc(self, name: str, ufunc: np.ufunc) -> None:
        self._library_function(name, ufunc.__name__, "numpy", ufunc)
        self.found_all_code &= "vectorized" not in ufunc.__name__  # as from `np.frompyfunc`

    def _weakref(self, name: str, reference: weakref.ref[Any]) -> None:
        self._visit(name, reference())

    def _treedef(self, name: str, structure: Any) -> None:
        """Visit the classes and the static fields of a pytree's nodes."""
        kind, static = structure.node_data() or (None, None)
        children = structure.children() if kind else ()
        if kind in (None, tuple, list, dict, type(None)):  # whose static part is at most its keys
            self.leaves.append((name, ("node", kind, len(children), *(static or ()))))
        else:
            self.leaves.append((name, ("node", len(children))))
            self._visit_each([(name, kind), (name, static)])
        for child in children:
            self._treedef(name, child)

    def _container(self, name: str, items: Collection[Any]) -> None:
        if not isinstance(items, tuple | frozenset):
            if self._scope is Scope.BOUND:
                return self._by_identity(name, items)
            self.identities.append(id(items))
        self.leaves.append((name, ("a", type(items), len(items))))
        if isinstance(items, list | tuple):
            self.leaves.append((f"len({name})", len(items)))
        is_long = _MAX_ENTRIES < len(items) <= _MAX_HASHED_SCALARS
        if is_long and introspection.holds_only_scalars(items):
            # Version 2 of marshal does not record which of the values are the same object.
            return self._leaf(name, xxhash.xxh3_128_hexdigest(marshal.dumps(items, 2)))  # type: ignore[arg-type]
        self.is_within_limits &= len(items) <= _MAX_ENTRIES
        self._visit_each(itertools.islice(self._entries(name, items), _MAX_ENTRIES))
        if type(items).__module__ != "builtins":
            self._visit(f"{name}.default_factory", getattr(items, "default_factory", None))
            self._attributes(name, items, are_all_read=True)
        return None

    def _entries(self, name: str, items: Any) -> Iterator[tuple[str, Any]]:
        """Yield each entry with its name. `NAMED` keeps to the keys that the code names, if any."""
        if isinstance(items, Mapping):
            named = self._read_names & items.keys() if self._scope is Scope.NAMED else ()
            for key in sorted(named) or list(items):
                if type(key) not in EXACT_SCALARS:
                    self._visit(f"a key of {name}", key)
                yield f"{name}[{key if type(key) in EXACT_SCALARS else ...!r}]", items[key]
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
            self._read_names.add("__getattr__")
            self.helpers.append(module)

    def _class(self, name: str, kind: type) -> None:
        """Visit a class that the code may instantiate."""
        if ownership.of_module(kind.__module__) is Origin.USER:
            self._read_names.update(introspection.CONSTRUCTORS)
            self.helpers.append(kind)
            self._members(name, type(kind))
        self._members(name, kind)

    def _members(self, name: str, kind: type) -> None:
        """Queue the namespaces of a class and its bases.

        If the class extends a library's, then the library may use any of its members.
        """
        self.leaves.append((name, kind))
        if (origin := ownership.of_module(kind.__module__)) in (Origin.RANDOM, Origin.IO):
            return self._impure(name, kind, origin)
        if origin is not Origin.USER or self._scope is Scope.BOUND:
            return None
        are_all_read = self._scope is Scope.ALL and ownership.extends_library(kind)
        for base in kind.__mro__:  # `~id` marks a class's namespace, as distinct from the class
            if self._is_entered(base.__module__) and ~id(base) not in self._seen:
                self._seen[~id(base)] = 0, base
                self._namespaces.append((base.__qualname__, vars(base), set()))
                self._read_names.update(introspection.implicitly_read(vars(base), are_all_read))
        return None

    def _instance(self, name: str, value: Any) -> None:
        kind: type = type(value)
        origin = ownership.of_module(kind.__module__)
        if origin is not Origin.USER and ownership.is_library_function(value):
            self._library_function(name, value.__name__, value.__module__, None)
        elif origin in (Origin.RANDOM, Origin.IO) or isinstance(value, Iterator):
            self._impure(name, value, origin)
        elif kind.__module__.startswith("jaxrig.") and dataclasses.is_dataclass(value):
            self.leaves.append((name, kind))
            for field in introspection.compared_fields(kind):
                self._visit(f"{name}.{field}", getattr(value, field))
        elif origin is Origin.USER:
            self._users_instance(name, value)
        else:
            self._library_instance(name, value)

    def _users_instance(self, name: str, value: Any) -> None:
        kind: type = type(value)
        self._by_identity(name, value)
        if self._scope is not Scope.BOUND:
            self._note_users_object(value, is_helper=True)
            is_node = dataclasses.is_dataclass(kind) or not jax.tree_util.all_leaves([value])
            self._attributes(name, value, is_node or ownership.extends_library(kind))
            if self._scope is Scope.ALL and ownership.has_native_state(kind):
                self._pickled_state(name, value)

    def _library_instance(self, name: str, value: Any) -> None:
        """Visit a library's object: a wrapper of a function, another callable, or data."""
        kind: type = type(value)
        if callable(value) and not kind.__module__.startswith("jaxrig."):
            self._is_outermost = False
            self.helpers.append(value)
        is_native = ownership.has_native_state(kind)
        if callable(value) and is_native and hasattr(value, "__wrapped__"):  # as from `jax.jit`
            memoised = hasattr(value, "cache_info") and value.cache_info().currsize
            self.leaves.append((name, ("wrapper", kind, memoised)))
            # A memo's entries cannot be read, and it may have been cleared and refilled.
            if memoised and ownership.is_users_own(value.__module__):
                self.is_complete = False
            self._visit(name, value.__wrapped__)
            public = {k: x for k, x in getattr(value, "__dict__", {}).items() if k[0] != "_"}
            self._namespaces.append((name, public, set()))
        elif callable(value) and not is_native:
            self._attributes(name, value, are_all_read=True)
        elif self._scope is Scope.BOUND:
            self._by_identity(name, value)
        else:
            self._pickled_state(name, value)

    def _pickled_state(self, name: str, value: Any) -> None:
        """Visit what `pickle` would save, which leaves out caches and includes native fields."""
        self._by_identity(name, value)
        count, reduced = len(self.identities), value.__reduce_ex__(4)
        for i, part in enumerate([reduced] if isinstance(reduced, str) else reduced[1:]):
            self._visit(f"{name}.state{i}", list(part) if isinstance(part, Iterator) else part)
        del self.identities[count:]  # `__reduce_ex__` made temporary objects

    def _attributes(self, name: str, value: Any, are_all_read: bool) -> None:
        """Visit an object's attributes now if all are read, and otherwise queue its namespace."""
        state: Any = object.__getstate__(value)
        own, slots = state if isinstance(state, tuple) else (state, {})
        attributes, is_users = (own or {}) | slots, self._is_entered(type(value).__module__)
        self._members(name, type(value))
        if are_all_read and (self._scope is Scope.ALL or not is_users):
            self._visit_each(
                (f"{name}.{k}", x) for k, x in attributes.items() if k not in introspection.METADATA
            )
        else:
            self._namespaces.append((name, attributes, set()))

    def _visit_namespaces(self) -> None:
        """Visit the queued attributes that the code names, until they lead to no more leaves."""
        count = 0
        while self._namespaces and count < len(self.leaves):
            count = len(self.leaves)
            if not self._read_names.isdisjoint(("type", "__class__", "replace")):
                self._read_names.update(introspection.CONSTRUCTORS)
            is_reflective = self._scope is Scope.ALL and self._read_names & introspection.REFLECTION
            for name, namespace, visited in self._namespaces:
                keys = self._read_names.intersection(namespace)
                keys.update(key for key in self.written if type(namespace.get(key)) is property)
                if is_reflective:
                    keys.update(key for key in namespace if not key.startswith("__"))
                for key in sorted(keys - visited - introspection.IGNORED_MEMBERS):
                    visited.add(key)
                    self._note_use(namespace[key], self._read_names)
                    self._visit(f"{name}.{key}", namespace[key])


def users_code(fn: Any) -> list[types.CodeType]:
    """Return the code of the user's own functions that a callable can reach, outermost first."""
    return [x for _, x in Walk(fn, scope=Scope.NAMED).leaves if isinstance(x, types.CodeType)]


@functools.lru_cache(1024)
def _visitor_for(kind: type) -> Callable[[Walk, str, Any], None]:
    """Return the method of `Walk` for a type. Enums come first, since some are also ints."""
    visitors: list[tuple[Any, Callable[[Walk, str, Any], None]]] = [
        (enum.Enum, Walk._instance),
        ((*SCALARS, *introspection.CONSTANTS), Walk._leaf),
        (Immutable, Walk._immutable),
        ((np.ndarray, jax.Array, jax.core.Tracer), Walk._array),
        (types.FunctionType, Walk._function),
        (types.MethodType, Walk._method),
        (types.BuiltinFunctionType, Walk._built_in),
        (functools.partial, Walk._partial),
        ((property, staticmethod, classmethod), Walk._descriptor),
        (np.ufunc, Walk._ufunc),
        (weakref.ref, Walk._weakref),
        (jax.tree_util.PyTreeDef, Walk._treedef),
        ((dict, types.MappingProxyType, list, tuple, set, frozenset), Walk._container),
        (types.ModuleType, Walk._module),
        (type, Walk._class),
    ]
    return next((visit for kinds, visit in visitors if issubclass(kind, kinds)), Walk._instance)
