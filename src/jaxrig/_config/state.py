"""The values of settings at the moment of use, for the rest of jaxrig."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ParamSpec, TypeAlias, TypeVar

from jaxrig import _jax_internals
from jaxrig._config import sources
from jaxrig._config.declarations import DECLARATIONS, KERNEL_PREFIX, Choice, Choices
from jaxrig._config.record import record
from jaxrig._hardware import cpu

P = ParamSpec("P")
T = TypeVar("T")

ThreadValues: TypeAlias = dict[Any, Any]
"""What the `with` blocks of a thread have set, by the object that holds each value."""


class _Overrides(threading.local):
    """Kept for each thread, as JAX's scoped options are. A new task would copy a `ContextVar`."""

    _settings: Mapping[str, Any] = MappingProxyType({})

    def get_local(self) -> Mapping[str, Any]:
        return self._settings

    def set_local(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings


overrides = _Overrides()

_IN_JAX = [setting for setting in DECLARATIONS.values() if setting.scope]


def current(name: str) -> Any:
    """The value of a setting that jaxrig itself acts on, with or without `configure`."""
    scoped = overrides.get_local()
    return scoped[name] if name in scoped else standing(name).value


def standing(name: str) -> Choice:
    """The same outside any `override`."""
    return record.applied.get(name) or unapplied()[name]


@functools.cache
def unapplied() -> Choices:
    choices = sources.resolve()
    return choices | {"cores": with_core_count(choices["cores"])}


def with_core_count(
    cores: Choice, share: Callable[[int, str], int] = lambda count, limit: count
) -> Choice:
    if cores.value != "auto":
        return cores
    count, limit = cpu.core_budget()
    return cores._replace(value=share(count, limit), source=f"{cores.source} ({limit})")


@contextlib.contextmanager
def scope(settings: Mapping[str, Any]) -> Iterator[None]:
    """Put settings into effect for this thread."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_jax_scope(settings))
        for name in jit_keys().keys() & settings.keys():
            stack.enter_context(jit_keys()[name](_as_key(name, settings[name])))
        stack.enter_context(with_thread_values({overrides: {**overrides.get_local(), **settings}}))
        yield


def thread_values() -> ThreadValues:
    options = [*(setting.option for setting in _IN_JAX), *jit_keys().values()]
    holders = [overrides, *map(_jax_internals.holder_of, options)]
    return {holder: holder.get_local() for holder in holders}


@contextlib.contextmanager
def with_thread_values(values: ThreadValues) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for holder, value in values.items():
            stack.callback(holder.set_local, holder.get_local())
            holder.set_local(value)
        yield


@functools.cache
def jit_keys() -> dict[str, Any]:
    """A context for each setting that changes a trace. JAX puts their values in `jit`'s key."""
    import jax

    return {s.name: jax.make_user_context() for s in DECLARATIONS.values() if s.is_in_jit_key}


def _as_key(name: str, value: Any) -> Any:
    """An override of `kernels` beats one kernel's variable, so it differs from an equal setting."""
    return f"override {value}" if name == "kernels" else value


@contextlib.contextmanager
def _jax_scope(settings: Mapping[str, Any]) -> Iterator[None]:
    import jax

    with contextlib.ExitStack() as stack:
        for setting in _IN_JAX:
            if setting.name in settings:
                stack.enter_context(getattr(jax, str(setting.scope))(settings[setting.name]))
        yield


def carry_scope(fn: Callable[P, T]) -> Callable[P, T]:
    """Have `fn` see this thread's overrides, and JAX's scoped settings, in one other thread."""
    context, scoped = contextvars.copy_context(), overrides.get_local()
    in_jax = {setting.name: _jax_internals.option(str(setting.option)) for setting in _IN_JAX}

    def carried(*args: P.args, **kwargs: P.kwargs) -> T:
        with _jax_scope(in_jax), with_thread_values({overrides: scoped}):
            return context.run(fn, *args, **kwargs)

    return carried


def kernel_modes() -> dict[str, str]:
    """The modes that `JAXRIG_KERNEL_<NAME>` variables set, by kernel."""
    return {
        variable.removeprefix(KERNEL_PREFIX).lower(): DECLARATIONS["kernels"].parse(text, variable)
        for variable, text in sources.own_variables().items()
        if variable.startswith(KERNEL_PREFIX)
    }


def kernel_mode(name: str) -> str:
    """An `override` comes first, then the kernel's own variable, then the setting."""
    chosen: str = current("kernels")
    return (
        chosen if "kernels" in overrides.get_local() else kernel_modes().get(name.lower(), chosen)
    )
