"""Protection against Ctrl-C at the two moments when JAX would lose track of running work.

If Ctrl-C comes while JAX waits for the compiler, XLA's thread compiles on. At exit JAX destroys the
client that the thread is using, and the process dies of SIGSEGV. If it comes while JAX dispatches
a program with host callbacks, JAX never records that it must wait for that program at exit. The
next callback then enters a finalised interpreter, and the process aborts.
"""

import atexit
import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from jaxrig._support import jax_internals

T = TypeVar("T")


def protect() -> None:
    """Install the guards around JAX's compiling and dispatching, if JAX has been imported."""
    if "jax" in sys.modules:
        _protect_once()


@functools.cache
def _protect_once() -> None:
    jax_internals.around_compiling(_compile_in_a_thread)
    jax_internals.around_dispatching_callbacks(_dispatch_deferring_interrupt)


def is_wrapped_interrupt(error: BaseException) -> bool:
    """Return whether `error` is XLA's wrapping of a `KeyboardInterrupt` in a host callback."""
    return type(error).__name__ == "JaxRuntimeError" and "KeyboardInterrupt" in str(error)


def _is_main_thread() -> bool:
    """Return whether this is the main thread, the only one that a signal can interrupt."""
    return threading.current_thread() is threading.main_thread()


def _compile_in_a_thread(compile_program: Callable[[], T]) -> T:
    """Compile in a thread that keeps the client alive, so that only the wait can be interrupted."""
    if not _is_main_thread():
        return compile_program()
    results: list[T] = []
    errors: list[BaseException] = []
    finished = threading.Event()  # before Python 3.13, an interrupted `join` marks a thread as dead

    def work() -> None:
        try:
            results.append(compile_program())
        except BaseException as error:
            errors.append(error)
        finally:
            finished.set()

    thread = threading.Thread(target=work, name="jaxrig-compile", daemon=True)
    try:
        try:
            thread.start()
        except RuntimeError:  # Python is exiting, or the process may have no more threads
            return compile_program()
        finished.wait()
    except BaseException:  # whatever the handler of any signal raises
        _wait_at_exit(lambda: thread.join() if thread.is_alive() else None)
        raise
    thread.join()
    if errors:
        raise errors.pop()
    return results.pop()


def _wait_at_exit(wait: Callable[[], None]) -> None:
    """Call `wait` at exit, before JAX shuts down. A second Ctrl-C ends the process at once."""

    def wait_or_die() -> None:
        try:
            wait()
        except KeyboardInterrupt:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(AttributeError, OSError, ValueError):  # absent or closed
                    stream.flush()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)

    atexit.register(wait_or_die)  # registered after JAX's handler, so it runs first


@functools.cache
def _finish_arrays_at_exit() -> None:
    """Wait at exit for all live arrays.

    JAX itself waits only for the first call of a jitted function with pure callbacks.
    """

    def wait() -> None:
        import jax

        for array in jax.live_arrays() if jax_internals.is_running() else ():
            with contextlib.suppress(RuntimeError):  # its program failed
                array.block_until_ready()

    _wait_at_exit(wait)


def _dispatch_deferring_interrupt(dispatch: Callable[[], T]) -> T:
    """Call `dispatch`, and defer any exception from Ctrl-C until JAX has recorded the dispatch.

    A callback that runs in this thread is interrupted at once, which ends its program.
    """
    _finish_arrays_at_exit()
    handler = signal.getsignal(signal.SIGINT)
    if not (_is_main_thread() and callable(handler)):
        return dispatch()
    raised: list[BaseException] = []

    def defer(number: int, frame: FrameType | None) -> Any:
        try:
            handler(number, frame)
        except BaseException as error:
            raised.append(error)
            if jax_internals.is_in_callback(frame):
                raise

    try:
        signal.signal(signal.SIGINT, defer)
        return dispatch()
    finally:
        if signal.getsignal(signal.SIGINT) is defer:  # the handler may have replaced itself
            signal.signal(signal.SIGINT, handler)
        if raised:
            raise raised.pop() from None
