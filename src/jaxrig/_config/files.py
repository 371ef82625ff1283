"""Finds and reads the settings file."""

import tomllib
from pathlib import Path
from typing import Any

from jaxrig._config.choices import Choices, Rank, choose_all
from jaxrig._config.record import record
from jaxrig._errors import ConfigError


def read() -> Choices:
    """The nearest file's settings, looking upward; with none in sight, those of the last one."""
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
    is_ours = path.name == "jaxrig.toml"
    try:
        text = path.read_text(encoding="utf-8-sig")
        # Another tool's mistake in a pyproject.toml should not stop a computation.
        document = tomllib.loads(text) if is_ours or "jaxrig" in text else {}
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        if not is_ours and not isinstance(error, tomllib.TOMLDecodeError):
            return None
        raise ConfigError(
            f"{path} cannot be read: {error}. It must be TOML, saved as UTF-8, with lines such as "
            'x64 = true and platform = "cpu".'
        ) from None
    if is_ours and list(document) not in (["tool"], ["jaxrig"]):
        return document
    # A header that was pasted into jaxrig.toml does no harm.
    tools = document.get("tool", document if is_ours else {})
    table = tools.get("jaxrig") if isinstance(tools, dict) else None
    if not isinstance(table, dict) and (is_ours or table is not None):
        raise ConfigError(f"{path} must hold its settings as a table, under [tool.jaxrig].")
    return table
