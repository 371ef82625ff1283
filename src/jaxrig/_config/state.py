"""The current values of settings, with their overrides, for the rest of jaxrig to read."""

import contextlib
import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

from jaxrig._config.declarations import DECLARATIONS, KERNEL_PREFIX, Choice, Choices
from jaxrig._config.record import record
from jaxrig._config.sources import precedence
from jaxrig._hardware import cpu
from jaxrig._support import jax_internals

P = ParamSpec("P")
T = TypeVar("T")

_NO_THREAD = -1


@dataclasses.dataclass
class _Block:
    """One open `with override` block, linked to the block around it."""

    settings: Mapping[str, Any]
    """The block's own overrides, merged with those of the blocks around it."""
    outer: "_Block | None"
    thread: int | None = None
    """The only thread that sees the block, if set. Tasks and `to_thread` copy a `ContextVar`."""


_innermost: contextvars.ContextVar[_Block | None] = contextvars.ContextVar("block", default=None)

_SCOPED_BY_JAX = [setting for setting in DECLARATIONS.values() if setting.scope]


def overrides() -> Mapping[str, Any]:
    """Return the settings that `override` has put into effect in this thread or task."""
    block = _innermost.get()
    while block and block.thread not in (None, threading.get_ident()):
        block = block.outer
    return block.settings if block else {}


def current(name: str) -> Any:
    """Return the value of a setting that jaxrig itself acts on, with or without `configure`."""
    scoped = overrides()
    return scoped[name] if name in scoped else unscoped(name).value


def unscoped(name: str) -> Choice:
    """Return a setting's choice outside any `override`."""
    return record.applied.get(name) or unapplied()[name]


@functools.cache
def unapplied() -> Choices:
    """Return every setting's winning choice, applied or not. It is cached between transactions."""
    choices = precedence.resolve()
    return choices | {"cores": with_core_count(choices["cores"])}


def with_core_count(
    cores: Choice, share: Callable[[int, str], int] = lambda count, limit: count
) -> Choice:
    """Replace "auto" in a choice of `cores` by `share(count, name of the limit)` of the budget."""
    if cores.value != "auto":
        return cores
    count, limit = cpu.core_budget()
    return cores._replace(value=share(count, limit), source=f"{cores.source} ({limit})")


@contextlib.contextmanager
def scope(settings: Mapping[str, Any], *, is_inherited: bool = True) -> Iterator[None]:
    """Put settings into effect for this thread, and if they are inherited, for tasks it starts."""
    block = _Block({**overrides(), **settings}, _innermost.get())
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax_scope(settings))
        for name in jit_keys().keys() & settings.keys():
            stack.enter_context(jit_keys()[name](_jit_key_value(name, settings[name])))
        if not is_inherited:
            block.thread = threading.get_ident()
            stack.callback(setattr, block, "thread", _NO_THREAD)
        stack.callback(_innermost.reset, _innermost.set(block))
        yield


@functools.cache
def jit_keys() -> dict[str, Any]:
    """Return a JAX user context for each setting that changes a trace. They are in `jit`'s key."""
    import jax

    return {s.name: jax.make_user_context() for s in DECLARATIONS.values() if s.is_in_jit_key}


def _jit_key_value(name: str, value: Any) -> Any:
    """Return an override's value for `jit`'s key.

    An override of `kernels` beats a kernel's own variable, so its key differs from the setting's.
    """
    return f"override {value}" if name == "kernels" else value


@contextlib.contextmanager
def jax_scope(settings: Mapping[str, Any]) -> Iterator[None]:
    """Enter JAX's own `with` block for each of these settings that has one."""
    import jax

    with contextlib.ExitStack() as stack:
        for setting in _SCOPED_BY_JAX:
            if setting.name in settings:
                stack.enter_context(getattr(jax, str(setting.scope))(settings[setting.name]))
        yield


def in_jax() -> dict[str, Any]:
    """Return this thread's values of the settings that JAX can scope."""
    return {setting.name: jax_internals.option(str(setting.option)) for setting in _SCOPED_BY_JAX}


def carry_scope(fn: Callable[P, T]) -> Callable[P, T]:
    """Wrap `fn` to see this thread's overrides and JAX's scoped settings, in one other thread."""
    context, jax_values = contextvars.copy_context(), in_jax()
    context.run(_innermost.set, _Block(overrides(), None))

    def carried(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax_scope(jax_values):
            return context.run(fn, *args, **kwargs)

    return carried


def kernel_modes() -> dict[str, str]:
    """Return the mode that a `JAXRIG_KERNEL_<NAME>` variable sets, for each kernel that has one."""
    return {
        variable.removeprefix(KERNEL_PREFIX).lower(): DECLARATIONS["kernels"].parse(text, variable)
        for variable, text in precedence.own_variables().items()
        if variable.startswith(KERNEL_PREFIX)
    }


def kernel_mode(name: str) -> str:
    """Return a kernel's mode: from an `override`, else its own variable, else the setting."""
    chosen: str = current("kernels")
    return chosen if "kernels" in overrides() else kernel_modes().get(name.lower(), chosen)
