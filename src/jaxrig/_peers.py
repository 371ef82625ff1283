"""The other processes of a cluster, and the barrier at which they wait for each other.

The barrier carries small messages through the key-value store of JAX's coordinator. Unlike a
collective it waits as long as it takes, and can be interrupted or refused. So one comes before each
collective, and a process that fails says so in place of its message. Messages are JSON: the
coordinator's port is unauthenticated, so nothing from it is unpickled.
"""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxrig import _jax_internals
from jaxrig._errors import ClusterError, ConfigError

LAUNCHER_VARIABLE = "_JAXRIG_LAUNCHER"
"""Set by `jaxrig run --processes`: "terminal" if its own output goes to one."""

_POLL_SECONDS = 1

rank, count = 0, 1

_round = 0
_polled = 0.0
_departure: str | None = None
_call_lock = threading.Lock()


def check_system(processes: int) -> None:
    if processes > 1 and sys.platform == "win32":
        raise ConfigError(
            "A cluster cannot run on Windows, where JAX has no way to pass arrays between "
            "processes. Use one process, which takes every core, or run under WSL."
        )


def barrier(message: Any = None, decide: Callable[[list[Any]], Any] = lambda messages: None) -> Any:
    """Wait for all. Process 0 gives their messages to `decide`, and all get what that returns."""
    if _departure:
        raise ClusterError(_departure)
    store = _jax_internals.coordinator_store()
    if rank:
        store.key_value_set(_key(rank), json.dumps(message))
    else:
        messages = [json.loads(json.dumps(message)), *map(_wait_for, range(1, count))]
        _publish({"decision": decide(messages)})
        store.key_value_delete(f"jaxrig/{_round - 1}")  # every process has left that round
    return _end_round(_wait_for("verdict"))


def check() -> None:
    """During long work: raise if another process has already failed."""
    global _polled
    if time.monotonic() - _polled > _POLL_SECONDS:
        _polled = time.monotonic()
        _check_verdict()


@contextlib.contextmanager
def together() -> Iterator[None]:
    """A stretch of a call that all processes make. An exception in it reaches the others."""
    global _round
    if not _call_lock.acquire(blocking=False):
        raise ClusterError(
            "Two calls that span the cluster are running at once in this process, so the others "
            "cannot tell their order. Pass devices='local' to calls from threads and callbacks."
        )
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if not (hasattr(error, "failed_process") or _departure):
            kind = type(error)
            failure = {"module": kind.__module__, "name": kind.__name__, "text": str(error)}
            _publish({"failure": failure, "rank": rank})
            _round += 1
        raise
    finally:
        _call_lock.release()


def leave(reason: str) -> None:
    """Tell whoever waits at the next barrier that this process will never come."""
    _publish({"departure": f"Process {rank} {reason}"})


def _key(name: int | str) -> str:
    return f"jaxrig/{_round}/{name}"


def _publish(verdict: dict[str, Any]) -> None:
    with _ignoring_status("ALREADY_EXISTS"):  # the first verdict of a round stands
        _jax_internals.coordinator_store().key_value_set(_key("verdict"), json.dumps(verdict))


def _wait_for(name: int | str) -> Any:
    store = _jax_internals.coordinator_store()
    while True:
        with _ignoring_status("DEADLINE_EXCEEDED"):
            return json.loads(store.blocking_key_value_get(_key(name), 1000 * _POLL_SECONDS))
        if name != "verdict":
            _check_verdict()


def _check_verdict() -> None:
    """Before all have come, only a failure can have been published."""
    with _ignoring_status("NOT_FOUND"):
        _end_round(
            json.loads(_jax_internals.coordinator_store().key_value_try_get(_key("verdict")))
        )


def _end_round(verdict: dict[str, Any]) -> Any:
    global _round, _departure
    if "departure" in verdict:
        _departure = (
            f"{verdict['departure']}, so this call cannot finish. Every process must make the "
            "same calls in the same order; pass devices='local' to one that only some make."
        )
        raise ClusterError(_departure)
    _round += 1
    if "failure" in verdict:
        error = _rebuild_error(verdict["rank"], **verdict["failure"])
        vars(error)["failed_process"] = verdict["rank"]
        raise error
    return verdict["decision"]


def _rebuild_error(failed: int, module: str, name: str, text: str) -> BaseException:
    """Of the same class if it can be, so that the same `except` clause runs in every process."""
    kind = getattr(sys.modules.get(module), name, None)
    if isinstance(kind, type) and issubclass(kind, Exception | KeyboardInterrupt):
        with contextlib.suppress(TypeError):
            return kind(f"In process {failed}: {text}")
    return ClusterError(f"In process {failed}: {name}: {text}")


@contextlib.contextmanager
def _ignoring_status(status: str) -> Iterator[None]:
    import jax

    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith(status):
            raise
