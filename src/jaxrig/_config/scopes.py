"""What `override` returns: a context manager, and a decorator for every kind of function.

JAX keeps scoped settings for each thread. A generator or a coroutine shares its thread with
whatever runs while it is suspended, so its settings are put into effect for one step at a time.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from typing import Any, TypeVar, cast

from jaxrig._config import logs, state

F = TypeVar("F", bound=Callable[..., Any])


class Scope:
    """Settings for one `with` block, or for every call of the functions that it decorates."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._block = _overriding(settings)

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)

    def __call__(self, fn: F) -> F:
        settings = self._settings

        def call(*args: Any, **kwargs: Any) -> Any:
            with _overriding(settings):
                result = fn(*args, **kwargs)
            return _Body(settings).wrap(result)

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
def _overriding(settings: Mapping[str, Any]) -> Iterator[None]:
    level = settings.get("log_level")
    with state.scope(settings), logs.at_level(level) if level else contextlib.nullcontext():
        yield


class _Body:
    """One run of a generator or a coroutine."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._open_blocks: state.ThreadValues = {}
        """What the body's own `with` blocks had set when it was last suspended."""

    def wrap(self, result: Any) -> Any:
        """A result whose code has yet to run will run under the settings. Others stay as is."""
        if inspect.isgenerator(result):
            return self._drive(result)
        if inspect.iscoroutine(result):
            return self.wait_for(result)
        if inspect.isasyncgen(result):
            return _async_generator_function(lambda: result, self._settings)()
        return result

    async def wait_for(self, awaitable: Any) -> Any:
        return await self._drive(awaitable.__await__())

    @types.coroutine
    def _drive(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """`yield from steps`, with the settings in effect only while `steps` runs."""
        resume: Callable[[Any], Any] = steps.send
        value: Any = None
        while True:
            try:
                yielded = self._step(resume, value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = steps.send, (yield yielded)
            except BaseException as error:  # GeneratorExit too, so that clean-up has the settings
                resume, value = steps.throw, error

    def _step(self, resume: Callable[[Any], Any], value: Any) -> Any:
        with _overriding(self._settings):
            given = state.thread_values()
            with state.with_thread_values(given | self._open_blocks):
                try:
                    return resume(value)
                finally:
                    now = state.thread_values()
                    self._open_blocks = {key: x for key, x in now.items() if x != given[key]}


def _async_generator_function(
    fn: Callable[..., AsyncGenerator[Any, Any]], settings: Mapping[str, Any]
) -> Callable[..., AsyncGenerator[Any, Any]]:
    async def generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        items, body = fn(*args, **kwargs), _Body(settings)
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
    """Hide a generator from the event loop, which would close it directly as it shuts down."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)  # its wrapper closes it
    try:
        return items.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
