"""The hooks of the `cache_dir` setting, and the store that they install in JAX."""

from pathlib import Path
from typing import Any

from jaxrig._config import values
from jaxrig._config.caching import compile_cache
from jaxrig._config.caching.files import CacheFiles
from jaxrig._config.declarations import Change, Choice
from jaxrig._config.transaction import write_option
from jaxrig._support import jax_internals
from jaxrig._support.errors import warn

MAX_BYTES = 512 * 2**20

# (option, JAX's default, jaxrig's default). JAX's threshold of 1 s would skip most programs.
_LIMITS = (
    ("jax_compilation_cache_max_size", -1, MAX_BYTES),
    ("jax_persistent_cache_min_compile_time_secs", 1.0, 0.1),
)

_reported: set[str] = set()


def apply(choice: Choice, change: Change) -> Choice:
    choice, change.cache_folder = _with_folder(choice)
    _install(choice, change.cache_folder)
    return choice


def _with_folder(choice: Choice) -> tuple[Choice, Path | None]:
    """Return the choice, turned "off" if it cannot be met, and its local folder if it has one."""
    root = compile_cache.root_for(choice.value)
    if root == "off" or values.is_url(root):
        return choice, None
    if not jax_internals.has(jax_internals.COMPILE_CACHE):
        return choice._replace(value="off", source=f"{choice.source} (not with this JAX)"), None
    try:
        return choice._replace(value=root), compile_cache.prepare_folder(root)
    except OSError as error:
        _report_unusable(root, error)
        return choice._replace(value="off", source=f"{choice.source} (cannot be used)"), None


def _install(choice: Choice, folder: Path | None) -> None:
    """Point JAX at the cache, and give it jaxrig's store if the cache is a local folder."""
    from jaxrig._support import versions  # it imports jaxlib, which `jaxrig doctor` must do without

    store: Any = None
    if folder is not None:
        for option, theirs, ours in _LIMITS:
            if jax_internals.global_option(option) == theirs:
                write_option(option, ours)
        store = jax_internals.with_verification(_FaultTolerantStore(folder))
        if versions.CACHE_HITS_WARN_OF_SIGILL:  # a false alarm: each processor has its own folder
            jax_internals.load_cached_programs_quietly()
    location = None if choice.value == "off" else str(folder or choice.value)
    write_option("jax_compilation_cache_dir", location, choice.rank)
    if location and not jax_internals.option("jax_enable_compilation_cache"):
        write_option("jax_enable_compilation_cache", True)
    jax_internals.use_compile_cache(store)


def root_in_use() -> str:
    """Read the `cache_dir` setting back from JAX's options."""
    location = jax_internals.option("jax_compilation_cache_dir")
    if not (location and jax_internals.option("jax_enable_compilation_cache")):
        return "off"
    is_ours = Path(location).name == compile_cache.folder_name()
    return str(Path(location).parent if is_ours else location)


class _FaultTolerantStore:
    """A store that warns only once and replaces damaged entries, unlike JAX's own."""

    def __init__(self, folder: Path) -> None:
        self._path = folder  # JAX reads this attribute
        self._root = str(folder.parent)
        max_bytes = jax_internals.global_option("jax_compilation_cache_max_size")
        self._files = CacheFiles(folder, max_bytes)

    def get(self, key: str) -> bytes | None:
        try:
            entry = self._files.read(key)
            if entry is not None:
                jax_internals.check_cache_entry(entry)
        except OSError as error:
            _report_unusable(self._root, error)
        except Exception:  # each decompressor has its own error
            self._files.remove(key)
            _report_once(self._root, "was damaged. Those programs are compiled again.")
        else:
            return entry
        return None

    def put(self, key: str, entry: bytes) -> None:
        try:
            self._files.write(key, entry)
        except OSError as error:
            _report_unusable(self._root, error)


def _report_unusable(root: str, error: OSError) -> None:
    advice = "Set cache_dir to a folder of your own, or to 'off'."
    _report_once(root, f"cannot be used ({error}), so programs are compiled anew. {advice}")


def _report_once(root: str, fault: str) -> None:
    if root not in _reported:
        _reported.add(root)
        warn(f"The compile cache in {root} {fault}")
