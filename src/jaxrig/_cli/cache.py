"""`jaxrig cache info` and `jaxrig cache clear`."""

import argparse
import shutil
from pathlib import Path

from jaxrig._config import values
from jaxrig._config.caching import compile_cache, records
from jaxrig._config.sources import precedence
from jaxrig._support import display
from jaxrig._support.errors import JaxrigError


def main(arguments: argparse.Namespace) -> int:
    choice = precedence.resolve()["cache_dir"]
    root = compile_cache.root_for(choice.value)
    print(f"cache_dir: {root} ({choice.source})")
    if values.is_url(root):
        raise JaxrigError("a remote cache is JAX's own. Manage it with that store's tools.")
    folders = [] if root == "off" else compile_cache.folders_under(root)
    if arguments.action == "info":
        rows = [(folder.name, *_contents(folder), _count_tunings(folder)) for folder in folders]
        header = ("folder", "programs", "size", "tuning results")
        print(display.as_text([header, *rows]) if rows else "It is empty.")
        return 0
    programs = sum(_contents(folder)[0] for folder in folders)
    tunings = sum(map(_count_tunings, folders))
    try:
        for folder in folders:
            shutil.rmtree(folder)
    except OSError as error:
        raise JaxrigError(f"the cache could not be cleared: {error}") from None
    print(f"Removed {programs} compiled program{'' if programs == 1 else 's'}.")
    if tunings:
        print(f"Removed {tunings} tuning result{'' if tunings == 1 else 's'}.")
    return 0


def _count_tunings(folder: Path) -> int:
    return len(records.Store(folder / records.FOLDER).items())


def _contents(folder: Path) -> tuple[int, str]:
    """Return the number of compiled programs in a folder, and their size as text."""
    sizes = [entry.stat().st_size for entry in folder.glob("*-cache")]
    return len(sizes), f"{sum(sizes) / 1e6:.1f} MB"
