"""The folders of the persistent compile cache, and jaxrig's own entries in it.

Each pair of a jaxlib version and a processor model has its own folder under one root.
"""

import functools
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jaxrig._hardware import cpu
from jaxrig._support import jax_internals

_NAME = re.compile(r"jaxlib-.+-[0-9a-f]{12}")


def root_for(setting: str) -> str:
    """Return the cache's root for a value of `cache_dir`, where "auto" is the user's cache."""
    if setting != "auto":
        return setting
    import platformdirs

    return platformdirs.user_cache_dir("jaxrig", appauthor=False)


@functools.cache
def folder_name() -> str:
    # A program compiled for one processor can crash another that shares the home folder.
    import jaxlib.version

    processor = " ".join([cpu.model(), *sorted(cpu.features())])
    return (
        f"jaxlib-{jaxlib.version.__version__}-{hashlib.sha256(processor.encode()).hexdigest()[:12]}"
    )


def folders_under(root: str) -> list[Path]:
    """Return the folders that jaxrig made under a root, which may hold the user's files too."""
    return sorted(path for path in Path(root).glob("jaxlib-*") if _NAME.fullmatch(path.name))


def prepare_folder(root: str) -> Path:
    """Make this machine's folder, or raise an OSError that says why it cannot be used."""
    folder = Path(root, folder_name())
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Whoever can write to a cache of compiled programs can run code as its reader.
    status = folder.stat()
    if hasattr(os, "geteuid"):
        if status.st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            folder.chmod(stat.S_IRWXU)
    tempfile.TemporaryFile(dir=folder).close()
    return folder


def read_entry(key: Sequence[str]) -> bytes | None:
    """Return the bytes that `write_entry` stored under `key`, or `None`."""
    return jax_internals.read_cache_entry(_entry_name(key))


def write_entry(key: Sequence[str], entry: bytes) -> None:
    """Store bytes beside JAX's programs, under the same size cap. `key[0]` names their kind."""
    jax_internals.write_cache_entry(_entry_name(key), entry)


def _entry_name(key: Sequence[str]) -> str:
    return f"jaxrig_{key[0]}-{hashlib.sha256(repr(key).encode()).hexdigest()}"
