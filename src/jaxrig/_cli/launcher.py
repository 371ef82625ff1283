"""`jaxrig run --processes`: starts a cluster on this machine, and sees that it ends."""

import contextlib
import io
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from jaxrig import _peers
from jaxrig._hardware import cpu

Process = subprocess.Popen[bytes]

_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 2  # for the others to report their own errors, and again to obey SIGTERM
_POLL_SECONDS = 0.02


def launch(count: int, cores: int, flags: list[str], script: list[str]) -> int:
    with socket.create_server((_LOOPBACK, 0)) as server:
        port = server.getsockname()[1]
    flags = [*flags, f"--coordinator={_LOOPBACK}:{port}", f"--num-processes={count}"]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    processes: list[Process] = []
    relays: list[threading.Thread] = []
    try:
        for rank in range(count):
            share = cpu.share(cores, rank, count)
            own = [f"--process-id={rank}", f"--local-process-id={rank}", f"--cores={share}"]
            processes.append(process := _start(["run", *flags, *own, "--", *script]))
            relays += [_relay(process.stdout, 1, rank), _relay(process.stderr, 2, rank)]
        return _supervise(processes)
    except KeyboardInterrupt:
        _signal_all(processes, signal.SIGINT)  # so that checkpoints are written
        _wait(lambda: _have_ended(processes), _GRACE_SECONDS)
        return 128 + signal.SIGINT
    finally:
        _signal_all(processes, signal.SIGTERM)
        _wait(lambda: _have_ended(processes), _GRACE_SECONDS)
        _signal_all(processes, _KILL)
        for relay in relays:
            relay.join(_GRACE_SECONDS)


def end_with_launcher() -> None:
    """In a launched process. The launcher holds its standard input, which closes if that dies."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        _signal_group(os.getpid(), _KILL)

    threading.Thread(target=watch, daemon=True).start()


_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_signal_group = getattr(os, "killpg", os.kill)


def _start(words: list[str]) -> Process:
    watcher = "terminal" if sys.stderr.isatty() else "file"
    return subprocess.Popen(
        [sys.executable, "-u", "-P", "-m", "jaxrig", *words],
        env=os.environ | {_peers.LAUNCHER_VARIABLE: watcher},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # a group, so that its own children end with it
    )


_output_lock = threading.Lock()


def _relay(source: IO[bytes] | None, descriptor: int, rank: int) -> threading.Thread:
    def copy(source: Any) -> None:
        # Latin-1 passes every byte through; a progress bar's lines end in a carriage return.
        with open(descriptor, "w", encoding="latin-1", newline="", closefd=False) as sink:
            for line in io.TextIOWrapper(source, "latin-1", newline=""):
                with _output_lock:
                    ending = "" if line.endswith(("\n", "\r")) else "\n"
                    print(f"[{rank}] {line}", end=ending, file=sink, flush=True)

    thread = threading.Thread(target=copy, args=(source,), daemon=True)
    thread.start()
    return thread


def _supervise(processes: list[Process]) -> int:
    while not (_have_ended(processes) or any(process.poll() for process in processes)):
        time.sleep(_POLL_SECONDS)
    _wait(lambda: _have_ended(processes), _GRACE_SECONDS)
    failures = {rank: code for rank, process in enumerate(processes) if (code := process.poll())}
    if not failures:
        return 0
    # Those who lose a peer raise an error, or are aborted by JAX. Any other ending is the cause.
    rank = min(failures, key=lambda r: (failures[r] == -signal.SIGABRT, failures[r] == 1))
    code = failures[rank]
    fate = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
    print(f"jaxrig: process {rank} {fate}, which ends the run.", file=sys.stderr)
    return code if code > 0 else 128 - code


def _have_ended(processes: list[Process]) -> bool:
    return None not in [process.poll() for process in processes]


def _wait(is_done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _signal_all(processes: list[Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            _signal_group(process.pid, number)
