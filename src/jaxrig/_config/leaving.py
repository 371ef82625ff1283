"""How a member of a cluster ends: it tells the others, and if it failed it does not linger."""

import atexit
import os
import queue
import sys
import threading
import time

from jaxrig import _peers

# Long enough for the others to raise their own errors before the coordinator is gone.
_GRACE_SECONDS = 3

exit_code = 0
"""For whoever runs the script to set, since `atexit` cannot see a `SystemExit`."""


def prepare() -> None:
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
