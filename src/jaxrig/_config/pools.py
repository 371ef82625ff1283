"""Stopping process pools from reusing workers whose settings are out of date.

Children get the settings through the environment. But a fork server gives its children the
environment that it started with, and joblib and loky reuse one pool for every job. None has a
public way to start afresh without disturbing running work, so this sets their private attributes.
"""

import os
import sys
import threading
from typing import Any

_LOKY = "joblib.externals.loky.reusable_executor", "loky.reusable_executor"

_retired: list[tuple[int, int]] = []
"""The pid of each retired fork server, and the file descriptor that keeps it alive."""


def invalidate() -> None:
    """Make the next pool start from the current environment. Running pools are not disturbed."""
    for loky in filter(None, map(sys.modules.get, _LOKY)):
        # A shutdown could deadlock a running job. The pool ends once nothing refers to it.
        vars(loky)["_executor"] = None
    if module := sys.modules.get("multiprocessing.forkserver"):
        _retire_fork_server(module._forkserver)


def _retire_fork_server(server: Any) -> None:
    import multiprocessing  # only here, since it would slow every start

    with server._lock:
        if server._forkserver_pid is None:
            return
        _retired.append((server._forkserver_pid, server._forkserver_alive_fd))
        server._forkserver_pid = server._forkserver_alive_fd = server._forkserver_address = None
    # A server reports its children's exit codes, and if it were told to stop it could miss one.
    while _retired and not multiprocessing.active_children():
        pid, alive = _retired.pop()
        os.close(alive)
        threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_retired.clear)
