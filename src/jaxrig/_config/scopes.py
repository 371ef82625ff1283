"""The result of `override`: a context manager, and a decorator for every kind of function.

JAX keeps scoped settings for each thread. A generator or a coroutine shares its thread with
whatever runs while it is suspended, so its settings are put into effect for one step at a time.
"""

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, cast

from jaxrig._config import logs, state
from jaxrig._support.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])
Steps: TypeAlias = Generator[Any, Any, Any]


class _Running(threading.local):
    body: "_Resumable | None" = None
    """The decorated generator or coroutine that this thread is running, if any."""


_running = _Running()


class Scope:
    """Settings for one `with` block, or for every call of the functions that it decorates."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._block: contextlib.AbstractContextManager[None] | None = None

    def __enter__(self) -> None:
        if self._block:
            raise ConfigError("This override has been used. Call jaxrig.override for each block.")
        body = _running.body
        self._block = (body.overriding if body else _overriding)(self._settings)
        self._block.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._block:
            self._block.__exit__(*error)

    def __call__(self, fn: F) -> F:
        settings = self._settings

        def call(*args: Any, **kwargs: Any) -> Any:
            with _overriding(settings):
                result = fn(*args, **kwargs)
            return _Resumable(settings).wrap(result)

        # Frameworks such as pytest and FastAPI choose how to call a function by its kind.
        def generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from call(*args, **kwargs))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(fn):
            wrapper = generator
        elif inspect.iscoroutinefunction(fn):
            wrapper = coroutine
        elif inspect.isasyncgenfunction(fn):
            wrapper = _async_generator_function(fn, settings)
        return cast(F, functools.wraps(fn)(wrapper))


@contextlib.contextmanager
def _overriding(settings: Mapping[str, Any], is_inherited: bool = True) -> Iterator[None]:
    level = settings.get("log_level")
    at_level = logs.at_level(level) if level else contextlib.nullcontext()
    with state.scope(settings, is_inherited=is_inherited), at_level:
        yield


class _Layer:
    """One override, which is removed while a generator or coroutine is suspended."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._in_jax: dict[str, Any] = {}
        """JAX's values at the last suspension, which `with` blocks in the body may have set."""
        self.exits = contextlib.ExitStack()

    def apply(self) -> None:
        self.exits.enter_context(_overriding(self._settings, is_inherited=False))
        self.exits.enter_context(state.jax_scope(self._in_jax))

    def suspend(self) -> None:
        self._in_jax = {name: x for name, x in state.in_jax().items() if name in self._settings}
        self.exits.close()


class _Resumable:
    """A running generator or coroutine, whose overrides apply only while its own code runs."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._layers = [_Layer(settings)]
        """The decorator's settings, and then those of each `with override` that is open."""

    @contextlib.contextmanager
    def overriding(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Enter a `with override` inside the body, which may stay open across suspensions."""
        layer = _Layer(settings)
        layer.apply()
        self._layers.append(layer)
        try:
            yield
        finally:
            self._layers.remove(layer)
            layer.exits.close()

    def wrap(self, result: Any) -> Any:
        """Wrap a generator or coroutine to run under the settings. Return other results as is."""
        if inspect.isgenerator(result):
            has_started = inspect.getgeneratorstate(result) == inspect.GEN_SUSPENDED
            driven = self._drive(result, has_started)
            if has_started:  # so that `send` works at once
                next(driven)
            return driven
        if inspect.iscoroutine(result):
            return self.wait_for(result)
        if inspect.isasyncgen(result):
            return _async_generator_function(lambda: result, self._settings)()
        return result

    async def wait_for(self, awaitable: Any) -> Any:
        return await _awaitable(self._drive(awaitable.__await__(), has_started=False))

    def _drive(self, steps: Steps, has_started: bool) -> Steps:
        """Delegate as `yield from steps` does, with the settings in effect only inside `steps`."""
        try:
            yielded = None if has_started else self._step(steps.send, None)
            while True:
                resume: Callable[[Any], Any]
                try:
                    resume, value = steps.send, (yield yielded)
                except BaseException as error:  # GeneratorExit too, for the sake of clean-up
                    resume, value = steps.throw, error
                yielded = self._step(resume, value)
        except StopIteration as stop:
            return stop.value

    def _step(self, resume: Callable[[Any], Any], value: Any) -> Any:
        """Call `resume(value)` with every layer applied, and then remove the layers."""
        if sys.is_finalizing():  # a generator is being closed, and JAX may be gone
            return resume(value)
        outer, _running.body = _running.body, self
        for layer in self._layers:
            layer.apply()
        try:
            return resume(value)
        finally:
            for layer in reversed(self._layers):
                layer.suspend()
            _running.body = outer


@types.coroutine
def _awaitable(steps: Steps) -> Steps:
    return (yield from steps)


def _async_generator_function(
    fn: Callable[..., AsyncGenerator[Any, Any]], settings: Mapping[str, Any]
) -> Callable[..., AsyncGenerator[Any, Any]]:
    """Wrap an async generator function so that each of its steps runs under the settings."""

    async def generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        items, body = fn(*args, **kwargs), _Resumable(settings)
        step = _first_step_without_hooks(items)
        while True:
            try:
                item = await body.wait_for(step)
            except StopAsyncIteration:
                return
            try:
                step = items.asend((yield item))
            except BaseException as error:
                step = items.athrow(error)

    return generator


def _first_step_without_hooks(items: AsyncGenerator[Any, Any]) -> Any:
    """Start an async generator unseen by the event loop, which would close it at shutdown."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)  # its wrapper closes it
    try:
        return items.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
