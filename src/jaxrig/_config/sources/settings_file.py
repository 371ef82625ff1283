"""The settings file: `jaxrig.toml`, or `[tool.jaxrig]` in `pyproject.toml`."""

import itertools
import os
import re
import stat
import sys
import tomllib
from pathlib import Path
from typing import Any

from jaxrig._config.declarations import Choices, Rank, choose_all
from jaxrig._config.record import record
from jaxrig._support.errors import ConfigError, warn_once

MAX_BYTES = 2**20
MAX_LEVELS = 100

_OUR_TABLE = re.compile(rb"""tool["']?\s*\.\s*["']?jaxrig""")
_TEXT_OR_COMMENT = re.compile(r""""(?:\\.|[^"\\\n])*"?|'[^'\n]*'?|#.*""")


def read() -> Choices:
    """Return the settings in the nearest file at or above the working folder.

    If there is none, fall back on the file that this process or its parent last read.
    """
    try:
        folders = [Path.cwd(), *Path.cwd().parents]
    except FileNotFoundError:  # the working folder has been deleted
        folders = []
    names = ("jaxrig.toml", "pyproject.toml")
    paths = [folder / name for folder in folders for name in names]
    for path in paths + ([Path(record.file)] if record.file else []):
        if (table := _table(path)) is not None:
            record.file = str(path)
            return choose_all(table, str(path), Rank.FILE, base=path.parent)
    return {}


def _table(path: Path) -> dict[str, Any] | None:
    """Return a file's table of settings, or `None` if the file has none or must be skipped."""
    is_ours = path.name == "jaxrig.toml"
    content = b""
    try:
        status = path.stat()
        if stat.S_ISFIFO(status.st_mode):  # reading would wait for a writer
            return None
        if is_ours and _is_unsafe(path, status):
            return None
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if not is_ours and b"jaxrig" not in content and len(content) <= MAX_BYTES:
            return None
        table = _jaxrig_table(_parse(content), path)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        # Another tool's mistake in a pyproject.toml should not stop a computation.
        if not (is_ours or _OUR_TABLE.search(content)):
            if len(content) > MAX_BYTES:
                warn_once(f"Any settings in {path} are skipped, since {error}.")
            return None
        if content and _is_unsafe(path, status):
            return None
        raise ConfigError(
            f"{path} cannot be read: {error}. It must be TOML, saved as UTF-8, with lines such as "
            'x64 = true and platform = "cpu".'
        ) from None
    if table is None or _is_unsafe(path, status):
        return None
    if not isinstance(table, dict):
        raise ConfigError(f"{path} must hold its settings as a table, under [tool.jaxrig].")
    return table


def _is_unsafe(path: Path, status: os.stat_result) -> bool:
    """Return whether another user could have written the file, and warn if so.

    Whoever sets `cache_dir` or `coordinator` can run code as this user.
    """
    if sys.platform == "win32":
        return False
    if status.st_uid not in (os.geteuid(), 0):
        fault, advice = "it belongs to another user", "Make a copy of your own, or use chown"
    elif status.st_mode & stat.S_IWOTH:
        fault, advice = "anyone can write to it", "To use it, run chmod o-w on it"
    else:
        return False
    warn_once(f"The settings in {path} are skipped, since {fault}. {advice}.")
    return True


def _parse(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
    text = content.decode("utf-8-sig")
    if _depth(text) > MAX_LEVELS:
        raise ValueError(f"it is nested deeper than the limit of {MAX_LEVELS} levels")
    return tomllib.loads(text)


def _depth(text: str) -> int:
    """Return the deepest nesting of brackets or dotted keys in TOML text, without parsing it.

    `tomllib` recurses on brackets, and takes quadratic time in the dots of a key.
    """
    bare = _TEXT_OR_COMMENT.sub("", text)
    steps = (1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", bare))
    dots = (piece.count(".") for piece in re.split(r"[=,\n]", bare))
    return max(itertools.chain(itertools.accumulate(steps), dots))


def _jaxrig_table(document: dict[str, Any], path: Path) -> Any:
    """Return jaxrig's part of a TOML document: `None` if absent, and a non-dict if malformed."""
    is_ours = path.name == "jaxrig.toml"
    if is_ours and list(document) not in (["tool"], ["jaxrig"]):
        return document
    # A header that was pasted into jaxrig.toml does no harm.
    tools = document.get("tool", document if is_ours else {})
    absent = False if is_ours else None
    return tools.get("jaxrig", absent) if isinstance(tools, dict) else absent
