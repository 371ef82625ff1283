"""JAX's persistent compile cache: capped, and never a reason for a run to fail.

Each jaxlib and processor model has a folder of its own under one root.
"""

import functools
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrig import _jax_internals
from jaxrig._config import values
from jaxrig._config.cache_files import CacheFiles
from jaxrig._config.declarations import Change, Choice
from jaxrig._config.transaction import write_option
from jaxrig._errors import warn
from jaxrig._hardware import cpu

_NAME = re.compile(r"jaxlib-.+-[0-9a-f]{12}")

MOST_BYTES = 512 * 2**20

# Each option, with JAX's default and ours. JAX's threshold of 1 s would skip most programs.
_LIMITS = (
    ("jax_compilation_cache_max_size", -1, MOST_BYTES),
    ("jax_persistent_cache_min_compile_time_secs", 1.0, 0.1),
)

_reported: set[str] = set()


def root_for(setting: str) -> str:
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
    """Only jaxrig's folders: the root may hold the user's own files too."""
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
    """What `write_entry` kept beside JAX's programs, under the same cap."""
    return _jax_internals.read_cache_entry(_entry_name(key))


def write_entry(key: Sequence[str], entry: bytes) -> None:
    _jax_internals.write_cache_entry(_entry_name(key), entry)


def _entry_name(key: Sequence[str]) -> str:
    return f"jaxrig_{key[0]}-{hashlib.sha256(repr(key).encode()).hexdigest()}"


def _report_once(root: str, fault: str) -> None:
    if root not in _reported:
        _reported.add(root)
        warn(f"The compile cache in {root} {fault}")


class _ForgivingStore:
    """In place of JAX's, which would warn at every fault and never replace a damaged entry."""

    def __init__(self, folder: Path) -> None:
        self._path = folder  # JAX reads it
        most_bytes = _jax_internals.global_option("jax_compilation_cache_max_size")
        self._files = CacheFiles(folder, most_bytes)

    def get(self, key: str) -> bytes | None:
        try:
            entry = self._files.read(key)
            if entry is not None:
                _jax_internals.check_cache_entry(entry)
        except OSError as error:
            self._report_unusable(error)
        except Exception:  # each decompressor has its own error
            self._files.remove(key)
            _report_once(str(self._path.parent), "was damaged. Those programs are compiled again.")
        else:
            return entry
        return None

    def put(self, key: str, entry: bytes) -> None:
        try:
            self._files.write(key, entry)
        except OSError as error:
            self._report_unusable(error)

    def _report_unusable(self, error: OSError) -> None:
        _report_unusable(str(self._path.parent), error)


def _report_unusable(root: str, error: OSError) -> None:
    mend = "Set cache_dir to a folder of your own, or to 'off'."
    _report_once(root, f"cannot be used ({error}), so programs are compiled anew. {mend}")


def apply(choice: Choice, change: Change) -> Choice:
    choice, change.cache_folder = _as_it_can_be_met(choice)
    _use(choice, change.cache_folder)
    return choice


def _as_it_can_be_met(choice: Choice) -> tuple[Choice, Path | None]:
    """The choice as it can be met, and this machine's folder if it is a local one."""
    root = root_for(choice.value)
    if root == "off" or values.is_url(root):
        return choice, None
    if not _jax_internals.has(_jax_internals.COMPILE_CACHE):
        return choice._replace(value="off", source=f"{choice.source} (not with this JAX)"), None
    try:
        return choice._replace(value=root), prepare_folder(root)
    except OSError as error:
        _report_unusable(root, error)
        return choice._replace(value="off", source=f"{choice.source} (cannot be used)"), None


def _use(choice: Choice, folder: Path | None) -> None:
    from jaxrig import _versions  # it imports jaxlib, which `jaxrig doctor` must do without

    store: Any = None
    if folder is not None:
        for option, theirs, ours in _LIMITS:
            if _jax_internals.global_option(option) == theirs:
                write_option(option, ours)
        store = _jax_internals.with_verification(_ForgivingStore(folder))
        if _versions.CACHE_HITS_WARN_OF_SIGILL:  # falsely: the folder is this processor's own
            _jax_internals.load_cached_programs_quietly()
    location = None if choice.value == "off" else str(folder or choice.value)
    write_option("jax_compilation_cache_dir", location, choice.rank)
    if location and not _jax_internals.option("jax_enable_compilation_cache"):
        write_option("jax_enable_compilation_cache", True)
    _jax_internals.use_compile_cache(store)


def root_in_use() -> str:
    location = _jax_internals.option("jax_compilation_cache_dir")
    if not (location and _jax_internals.option("jax_enable_compilation_cache")):
        return "off"
    is_ours = Path(location).name == folder_name()
    return str(Path(location).parent if is_ours else location)
