"""`jaxrig run`: configure and `exec` a script, or start a local cluster of processes to run it."""

import argparse
import contextlib
import io
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import jaxrig
from jaxrig._cli import setting_flags
from jaxrig._config import state
from jaxrig._config.declarations import DECLARATIONS, MEMBERSHIP, Rank, choose_all
from jaxrig._config.record import record
from jaxrig._config.sources import precedence
from jaxrig._hardware import cpu
from jaxrig._support import jax_internals, peers
from jaxrig._support.errors import ConfigError, JaxrigError

Process = subprocess.Popen[bytes]

_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 2  # for the others to report their own errors, and again to obey SIGTERM
_POLL_SECONDS = 0.02


def main(arguments: argparse.Namespace) -> int:
    script = _python_arguments(arguments)
    given = setting_flags.given_in(arguments)
    choices = precedence.resolve() | choose_all(given, "argument", Rank.ARGUMENT)
    if arguments.processes is not None:
        if clashes := [DECLARATIONS[name].flag for name in MEMBERSHIP if name in given]:
            raise ConfigError(f"--processes starts a cluster of its own. Leave out {clashes[0]}.")
        count = DECLARATIONS["num_processes"].parse(arguments.processes, "--processes")
        peers.check_system(count)
        flags = [f"{DECLARATIONS[name].flag}={value}" for name, value in given.items()]
        return _launch(count, state.with_core_count(choices["cores"]).value, flags, script)
    if any(choices[name].value is not None for name in MEMBERSHIP):
        return _run_as_member(given, script)

    jaxrig.configure(**given)
    if "JAX_PLATFORMS" not in os.environ:  # JAX might pick a platform that "auto" skipped
        record.export("JAX_PLATFORMS", jax_internals.option("jax_platforms"))
        record.publish()

    # JAX has not started in the new process, so the script's own set-up still works.
    command = [sys.executable, *script]
    if sys.platform != "win32":  # on Windows, exec returns to the shell at once
        os.execv(sys.executable, command)
    return subprocess.call(command)


def _python_arguments(arguments: argparse.Namespace) -> list[str]:
    """Return `["-m", module, *args]` or `["--", script, *args]`, for `python` or for `run`."""
    script = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not script:
        raise JaxrigError("name the script: jaxrig run [settings] (script.py | -m module) [args]")
    if arguments.is_module:
        return ["-m", *script]
    if not Path(script[0]).exists():
        raise JaxrigError(f"there is no script {script[0]!r}. Settings go before its name.")
    return ["--", *script]


def _run_as_member(given: dict[str, Any], script: list[str]) -> int:
    """Join a cluster and run the script in this process, since an `exec` would drop out."""
    if peers.LAUNCHER_VARIABLE in os.environ:
        _end_with_launcher()
    from jaxrig._config import api
    from jaxrig._config.cluster import membership  # after `api`, which must import JAX first

    api.configure_for_script(given)
    kind, name, *rest = script
    sys.argv = [name, *rest]
    sys.path.insert(0, str(Path.cwd() if kind == "-m" else Path(name).resolve().parent))
    try:
        if kind == "-m":
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    except SystemExit as ending:
        membership.exit_code = (
            ending.code if isinstance(ending.code, int) else int(bool(ending.code))
        )
        raise
    except JaxrigError as error:  # the command would print it without its traceback
        sys.excepthook(type(error), error, error.__traceback__)
        membership.exit_code = 1
        return 1
    return 0


def _launch(count: int, cores: int, flags: list[str], script: list[str]) -> int:
    """Run the script in `count` local processes as a cluster, and return the exit code."""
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
            processes.append(process := _start(["run", *flags, *own, *script]))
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


def _end_with_launcher() -> None:
    """Kill this process's group when the launcher dies, which closes the pipe on standard input."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        _signal_group(os.getpid(), _KILL)

    threading.Thread(target=watch, daemon=True).start()


_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_signal_group = getattr(os, "killpg", os.kill)


def _start(words: list[str]) -> Process:
    output = "terminal" if sys.stderr.isatty() else "file"
    return subprocess.Popen(
        [sys.executable, "-u", "-P", "-m", "jaxrig", *words],
        env=os.environ | {peers.LAUNCHER_VARIABLE: output},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # a process group, so that signals reach its children too
    )


_output_lock = threading.Lock()


def _relay(source: IO[bytes] | None, descriptor: int, rank: int) -> threading.Thread:
    """Start a thread that copies a process's output to `descriptor`, with its rank on each line."""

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
    """Wait until all processes end or one fails, and return the run's exit code."""
    while not (_have_ended(processes) or any(process.poll() for process in processes)):
        time.sleep(_POLL_SECONDS)
    _wait(lambda: _have_ended(processes), _GRACE_SECONDS)
    failures = {rank: code for rank, process in enumerate(processes) if (code := process.poll())}
    if not failures:
        return 0
    # A process that loses a peer exits with 1 or is aborted by JAX, so blame any other exit first.
    rank = min(failures, key=lambda r: (failures[r] == -signal.SIGABRT, failures[r] == 1))
    code = failures[rank]
    outcome = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
    print(f"jaxrig: process {rank} {outcome}, which ends the run.", file=sys.stderr)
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
