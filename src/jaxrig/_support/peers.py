"""The other processes of a cluster, and the barrier at which they wait for each other.

The barrier carries small messages through the key-value store of JAX's coordinator. Unlike a
collective, it has no time limit, can be interrupted, and can carry an error. So a barrier comes
before each collective.

Barriers are numbered in rounds, and each round ends with one *verdict* that all processes read:
process 0's decision, a process's failure, or a process's departure. Messages are JSON, never
pickles, because the coordinator's port is unauthenticated.
"""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxrig._support import jax_internals
from jaxrig._support.errors import ClusterError, ConfigError

LAUNCHER_VARIABLE = "_JAXRIG_LAUNCHER"
"""Set by `jaxrig run --processes`: "terminal" if the launcher writes to one, or else "file"."""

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
    """Wait for all processes, and return `decide(messages)`, which process 0 computes for all."""
    if _departure:
        raise ClusterError(_departure)
    store = jax_internals.coordinator_store()
    if rank:
        store.key_value_set(_key(rank), json.dumps(message))
    else:
        messages = [json.loads(json.dumps(message)), *map(_wait_for, range(1, count))]
        _publish({"decision": decide(messages)})
        store.key_value_delete(f"jaxrig/{_round - 1}")  # every process has left that round
    return _end_round(_wait_for("verdict"))


def check() -> None:
    """Raise if another process has failed. This polls at most once a second, so call it freely."""
    global _polled
    if time.monotonic() - _polled > _POLL_SECONDS:
        _polled = time.monotonic()
        _check_verdict()


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Enclose a call that every process makes, so that an exception in one is raised in all."""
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
    """Tell the processes that wait at the next barrier that this one will never arrive."""
    _publish({"departure": f"Process {rank} {reason}"})


def _key(name: int | str) -> str:
    return f"jaxrig/{_round}/{name}"


def _publish(verdict: dict[str, Any]) -> None:
    with _ignoring_status("ALREADY_EXISTS"):  # the first verdict of a round stands
        jax_internals.coordinator_store().key_value_set(_key("verdict"), json.dumps(verdict))


def _wait_for(name: int | str) -> Any:
    """Wait for a process's message or for the verdict, and raise if a process fails meanwhile."""
    store = jax_internals.coordinator_store()
    while True:
        with _ignoring_status("DEADLINE_EXCEEDED"):
            return json.loads(store.blocking_key_value_get(_key(name), 1000 * _POLL_SECONDS))
        if name != "verdict":
            _check_verdict()


def _check_verdict() -> None:
    """Raise if this round has a verdict already, which can only be a failure or a departure."""
    with _ignoring_status("NOT_FOUND"):
        _end_round(json.loads(jax_internals.coordinator_store().key_value_try_get(_key("verdict"))))


def _end_round(verdict: dict[str, Any]) -> Any:
    """Return the verdict's decision, or raise the failure or departure that it reports."""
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
    """Rebuild a peer's exception, in its own class if possible so that the same `except` runs."""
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
