"""Detection of a fork of a running JAX, which would hang because XLA's threads are not copied."""

from __future__ import annotations

import functools
import os
import sys

from jaxrig._support import jax_internals

TYPE_CHECKING = False  # importing `typing` would be a large part of `import jaxrig`
if TYPE_CHECKING:
    from typing import Any

# A forked worker may call these. `load` computes only if given a model, and checks that itself.
_NEVER_COMPUTE = ("load", "load_ipython_extension", "override", "require", "settings", "timeline")


def _lacks_native_threads() -> bool:
    """Return whether Linux lists only Python's threads, so XLA's were lost in a fork."""
    import threading
    from pathlib import Path

    tasks = Path("/proc/self/task")
    return tasks.is_dir() and len(list(tasks.iterdir())) <= threading.active_count()


def _note_fork() -> None:
    global _forked
    _forked = jax_internals.is_running()


def guarded(public: Any) -> Any:
    """Wrap a public function so that it raises in a fork, unless it never computes."""
    if public.__name__ in _NEVER_COMPUTE:
        return public

    @functools.wraps(public)
    def call(*args: Any, **kwargs: Any) -> Any:
        refuse_if_forked()
        return public(*args, **kwargs)

    return call


def refuse_if_forked() -> None:
    if _forked:
        from jaxrig._support.errors import ConfigError

        raise ConfigError(
            "This process is a fork of one in which JAX was running, so JAX would hang here. "
            "Start workers with multiprocessing.get_context('spawn'), or use jaxrig.map instead."
        )


# jaxrig may itself be imported only after the fork.
_forked = jax_internals.is_running() and _lacks_native_threads()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
