"""The values of settings at the moment of use, for the rest of jaxrig."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ParamSpec, TypeVar

from jaxrig import _jax_internals
from jaxrig._config import sources
from jaxrig._config.choices import Choice, Choices
from jaxrig._config.declarations import DECLARATIONS
from jaxrig._config.record import record
from jaxrig._hardware import cpu

P = ParamSpec("P")
T = TypeVar("T")

overrides: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar(
    "jaxrig overrides", default=MappingProxyType({})
)

# JAX's context manager for each setting that it can scope.
_JAX_SCOPES = {
    "x64": "enable_x64",
    "debug_nans": "debug_nans",
    "debug_infs": "debug_infs",
    "eager": "disable_jit",
    "matmul_precision": "default_matmul_precision",
}


def current(name: str) -> Any:
    """The value of a setting that jaxrig itself acts on, with or without `configure`."""
    scoped = overrides.get()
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
    from jaxrig._config.jit_keys import CONTEXTS

    with contextlib.ExitStack() as stack:
        stack.enter_context(_jax_scope(settings))
        for name in CONTEXTS.keys() & settings.keys():
            stack.enter_context(CONTEXTS[name](_as_key(name, settings[name])))
        stack.callback(overrides.reset, overrides.set({**overrides.get(), **settings}))
        yield


def _as_key(name: str, value: Any) -> Any:
    """An override of `kernels` beats one kernel's variable, so it differs from an equal setting."""
    return f"override {value}" if name == "kernels" else value


@contextlib.contextmanager
def _jax_scope(settings: Mapping[str, Any]) -> Iterator[None]:
    import jax

    with contextlib.ExitStack() as stack:
        for name in _JAX_SCOPES.keys() & settings.keys():
            stack.enter_context(getattr(jax, _JAX_SCOPES[name])(settings[name]))
        yield


def carry_scope(fn: Callable[P, T]) -> Callable[P, T]:
    """Have `fn` see this thread's overrides, and JAX's scoped settings, in one other thread."""

    context = contextvars.copy_context()
    in_jax = {name: _jax_internals.option(str(DECLARATIONS[name].option)) for name in _JAX_SCOPES}

    def carried(*args: P.args, **kwargs: P.kwargs) -> T:
        with _jax_scope(in_jax):
            return context.run(fn, *args, **kwargs)

    return carried
