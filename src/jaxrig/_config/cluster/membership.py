"""Joining and leaving a cluster, through `jax.distributed`.

A process that exits tells the others. If it failed, it does not wait for them to finish.
"""

import atexit
import contextlib
import functools
import ipaddress
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

from jaxrig._config.cluster import launchers, sharing
from jaxrig._config.declarations import MEMBERSHIP, Choice, Choices, Rank
from jaxrig._config.record import record
from jaxrig._support import jax_internals, peers
from jaxrig._support.errors import ConfigError

# A process that has finished waits this long for the others, as the coordinator must outlive them.
_SHUTDOWN_SECONDS = 30 * 24 * 3600
_RETRY_SECONDS = 0.1
_PROXY_EXEMPTIONS = "no_grpc_proxy"

joined: Choices = {}
"""The settings that this process joined with. A rollback of `record` must not undo them."""

# Long enough for the others to raise their own errors before the coordinator is gone.
_GRACE_SECONDS = 3

exit_code = 0
"""The script's exit code, which `jaxrig run` sets because `atexit` cannot see a `SystemExit`."""


def join(choices: Choices) -> Choices:
    """Join the cluster that the choices name, if any, and return the cluster settings in effect."""
    asked = {name: choices[name] for name in (*MEMBERSHIP, "cluster_timeout")}
    if joined:
        _refuse_change(asked)
    elif any(asked[name].value is not None for name in MEMBERSHIP):
        asked = _complete(asked)
        _connect(**{n: choice.value for n, choice in asked.items() if n != "local_process_id"})
        joined.update(asked)
        sharing.negotiate(asked["local_process_id"])
        jax_internals.before_backends_start(wait_to_start)
    record.is_member = bool(joined)
    return joined or asked


@functools.cache
def wait_to_start() -> None:
    """Wait, once, for every process. A starting backend would wait only minutes for its peers."""
    peers.barrier()


def _joined_with(name: str) -> Any:
    return joined[name].value if joined else None


# The `read` hooks of the membership settings.
coordinator, num_processes, process_id, local_process_id = (
    functools.partial(_joined_with, name) for name in MEMBERSHIP
)


def _refuse_change(asked: Choices) -> None:
    for name, choice in asked.items():
        if choice.rank > Rank.DEFAULT and choice.value not in (None, "auto", joined[name].value):
            raise ConfigError(
                f"{name}={choice.value!r} (from {choice.source}) cannot take effect: this process "
                f"has joined a cluster with {name}={joined[name].value!r}, and can join only once."
            )


def _complete(asked: Choices) -> Choices:
    """Fill in the membership settings from the launcher, and check that they are complete."""
    coordinator = asked["coordinator"].value
    is_unnumbered = asked["num_processes"].value is None and asked["process_id"].value is None
    if coordinator == "auto" or (coordinator and is_unnumbered and launchers.find()):
        asked = _with_detected(asked)
    if missing := [name for name in MEMBERSHIP[:3] if asked[name].value is None]:
        given = [f"{n} (from {asked[n].source})" for n in MEMBERSHIP if asked[n].value is not None]
        raise ConfigError(
            f"A cluster needs {' and '.join(missing)} too: only {' and '.join(given)} was set. "
            "Under SLURM or Open MPI, coordinator='auto' finds them all."
        )
    number, count = asked["process_id"], asked["num_processes"].value
    if number.value >= count:
        raise ConfigError(
            f"process_id={number.value} (from {number.source}) is not below num_processes={count}. "
            "Processes are numbered from 0."
        )
    return asked


def _with_detected(asked: Choices) -> Choices:
    if (launch := launchers.find()) is None:
        raise ConfigError(
            f"coordinator='auto' (from {asked['coordinator'].source}) found neither SLURM nor Open "
            "MPI. Start the script with srun or mpirun, or set coordinator='host:port', "
            "num_processes and process_id."
        )
    given = {name: c for name, c in asked.items() if c.value not in (None, "auto")}
    found = {name: getattr(launch, name) for name in MEMBERSHIP[1:]}
    found["coordinator"] = None if "coordinator" in given else launch.coordinator()
    return {n: Choice(found[n], launch.launcher, Rank.DEFAULT) for n in MEMBERSHIP} | given


def _connect(coordinator: str, num_processes: int, process_id: int, cluster_timeout: int) -> None:
    """Start `jax.distributed` with no cluster detection, on loopback if the coordinator is."""
    peers.check_system(num_processes)
    if jax_internals.is_running() or jax.distributed.is_initialized():
        raise ConfigError(
            f"coordinator={coordinator!r} cannot take effect: JAX has started already. Call "
            "jaxrig.configure() before JAX is first used, in place of jax.distributed.initialize."
        )
    host, _, port = coordinator.rpartition(":")
    host = host.strip("[]")
    is_loopback = _is_loopback(host)
    if process_id == 0:
        _check_port(host if is_loopback else "", int(port))
    else:
        _wait_for_coordinator(host, int(port), cluster_timeout)
    # This service would catch SIGTERM, by which schedulers end a job, and carry on.
    jax.config.update("jax_enable_preemption_service", False)
    with _without_proxy(host), jax_internals.clients_wait_at_shutdown(_SHUTDOWN_SECONDS):
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if is_loopback else None,
            initialization_timeout=cluster_timeout,
            heartbeat_timeout_seconds=cluster_timeout,
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
        )
    if is_loopback:
        jax_internals.bind_cpu_collectives(host)
    peers.rank, peers.count = process_id, num_processes
    _register_exit_handler()


@contextlib.contextmanager
def _without_proxy(host: str) -> Iterator[None]:
    """Exempt `host` from `http_proxy`, which gRPC would use even for a loopback address."""
    jax.config.update("jax_check_proxy_envs", False)  # JAX would warn about the proxy
    before = os.environ.get(_PROXY_EXEMPTIONS)
    os.environ[_PROXY_EXEMPTIONS] = host
    try:
        yield
    finally:
        del os.environ[_PROXY_EXEMPTIONS]
        os.environ.update({} if before is None else {_PROXY_EXEMPTIONS: before})


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_port(host: str, port: int) -> None:
    """Raise a `ConfigError` if the coordinator cannot listen on the port, where JAX would abort."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise ConfigError(
            f"The coordinator cannot listen on port {port}: {error.strerror}. Choose another port."
        ) from None


def _wait_for_coordinator(host: str, port: int, timeout: int) -> None:
    """Wait until the coordinator accepts connections. JAX would abort the process on a timeout."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            remaining = max(deadline - time.monotonic(), _RETRY_SECONDS)
            return socket.create_connection((host, port), remaining).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"The coordinator at {host}:{port} did not answer within cluster_timeout="
                    f"{timeout} seconds ({error}). Check that process 0 runs on that host "
                    "and that the port is open, or raise cluster_timeout."
                ) from None
            time.sleep(_RETRY_SECONDS)


def _register_exit_handler() -> None:
    """Tell the other processes when this one exits, and after a failure force the exit."""
    failures: queue.SimpleQueue[int] = queue.SimpleQueue()

    def exit_after_grace() -> None:
        code = failures.get()
        time.sleep(_GRACE_SECONDS)
        os._exit(code)

    def leave() -> None:
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        peers.leave(f"ended with {error!r}" if error else "has ended")
        if code := exit_code or int(error is not None):
            # JAX's exit handler waits for the other processes, which may be busy for a long time.
            sys.stdout.flush()
            failures.put(code)

    threading.Thread(target=exit_after_grace, daemon=True).start()  # no thread can start at exit
    atexit.register(leave)  # registered after JAX's handler, so it runs first
