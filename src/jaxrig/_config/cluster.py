"""Membership of a cluster, through `jax.distributed`.

A member that ends tells the others, and if it failed it does not linger.
"""

import atexit
import functools
import ipaddress
import os
import platform
import queue
import socket
import sys
import threading
import time
from typing import Any

import jax

from jaxrig import _jax_internals, _peers
from jaxrig._config.declarations import MEMBERSHIP, Choice, Choices, Rank
from jaxrig._config.record import record
from jaxrig._errors import ConfigError
from jaxrig._hardware import cpu

# A process that has finished waits this long for the others, as the coordinator must outlive them.
_SHUTDOWN_SECONDS = 30 * 24 * 3600
_RETRY_SECONDS = 0.1

joined: Choices = {}
"""It is kept out of `record`, since a failed transaction cannot undo it."""
_sharers = (0, 1)

# Long enough for the others to raise their own errors before the coordinator is gone.
_GRACE_SECONDS = 3

exit_code = 0
"""For whoever runs the script to set, since `atexit` cannot see a `SystemExit`."""


def join(choices: Choices) -> Choices:
    """Join the cluster that these choices name, if any. Returns the settings as they were met."""
    asked = {name: choices[name] for name in (*MEMBERSHIP, "cluster_timeout")}
    if joined:
        _refuse_change(asked)
    elif any(asked[name].value is not None for name in MEMBERSHIP):
        asked = _completed(asked)
        _connect(**{name: choice.value for name, choice in asked.items()})
        joined.update(asked)
        _share_cores(asked["local_process_id"].value)
    record.is_member = bool(joined)
    return joined or asked


def _joined_with(name: str) -> Any:
    return joined[name].value if joined else None


# The readers of the settings of membership.
coordinator, num_processes, process_id, local_process_id = (
    functools.partial(_joined_with, name) for name in MEMBERSHIP
)


def share_of(cores: int, limit: str) -> int:
    """This process's part of a budget, unless the budget is a task's own already."""
    return cores if limit == "SLURM_CPUS_PER_TASK" else cpu.share(cores, *_sharers)


def _refuse_change(asked: Choices) -> None:
    for name, choice in asked.items():
        if choice.rank > Rank.DEFAULT and choice.value not in (None, "auto", joined[name].value):
            raise ConfigError(
                f"{name}={choice.value!r} (from {choice.source}) cannot take effect: this process "
                f"has joined a cluster with {name}={joined[name].value!r}, and can join only once."
            )


def _completed(asked: Choices) -> Choices:
    if asked["coordinator"].value == "auto":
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
    if (found := _jax_internals.detect_scheduler()) is None:
        raise ConfigError(
            f"coordinator='auto' (from {asked['coordinator'].source}) found neither SLURM nor Open "
            "MPI. Start the script with srun or mpirun, or set coordinator='host:port', "
            "num_processes and process_id."
        )
    scheduler, *values = found
    detected = {
        n: Choice(v, scheduler, Rank.DEFAULT) for n, v in zip(MEMBERSHIP, values, strict=True)
    }
    return detected | {name: c for name, c in asked.items() if c.value not in (None, "auto")}


def _connect(
    coordinator: str,
    num_processes: int,
    process_id: int,
    local_process_id: int | None,
    cluster_timeout: int,
) -> None:
    if _jax_internals.is_running() or jax.distributed.is_initialized():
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
    # It would catch SIGTERM, by which schedulers end a job, and carry on.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        local_process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if is_loopback else None,
        initialization_timeout=cluster_timeout,
        heartbeat_timeout_seconds=cluster_timeout,
        shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
    )
    if is_loopback:
        _jax_internals.bind_cpu_collectives(host)
    _peers.rank, _peers.count = process_id, num_processes
    _prepare_to_leave()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_port(host: str, port: int) -> None:
    """JAX would end the process."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise ConfigError(
            f"The coordinator cannot listen on port {port}: {error.strerror}. Choose another port."
        ) from None


def _wait_for_coordinator(host: str, port: int, timeout: int) -> None:
    """JAX would end the process if it gave up, so wait here until there is someone to talk to."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            patience = max(deadline - time.monotonic(), _RETRY_SECONDS)
            return socket.create_connection((host, port), patience).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"The coordinator at {host}:{port} did not answer within cluster_timeout="
                    f"{timeout} seconds ({error}). Check that process 0 runs on that host "
                    "and that the port is open, or raise cluster_timeout."
                ) from None
            time.sleep(_RETRY_SECONDS)


def _share_cores(local_process_id: int | None) -> None:
    """Find the processes that would draw on the same cores as this one."""
    global _sharers

    def places(pools: list[Any]) -> list[tuple[int, int]]:
        members: dict[str, list[int]] = {}
        for rank, pool in enumerate(pools):
            members.setdefault(pool or str(rank), []).append(rank)
        found = {
            rank: (i, len(ranks)) for ranks in members.values() for i, rank in enumerate(ranks)
        }
        return [found[rank] for rank in range(len(pools))]

    pool = None if local_process_id is None else f"{platform.node()} {cpu.affinity()}"
    _sharers = tuple(_peers.barrier(pool, places)[_peers.rank])


def _prepare_to_leave() -> None:
    failures: queue.SimpleQueue[int] = queue.SimpleQueue()

    def cut_short() -> None:
        code = failures.get()
        time.sleep(_GRACE_SECONDS)
        os._exit(code)

    def leave() -> None:
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        _peers.leave(f"ended with {error!r}" if error else "has ended")
        if code := exit_code or int(error is not None):
            # JAX now waits for the others, who may be deep in work of their own.
            sys.stdout.flush()
            failures.put(code)

    threading.Thread(target=cut_short, daemon=True).start()  # none can be started at exit
    atexit.register(leave)  # after JAX's own, so it runs first
