"""The logger named `jaxrig`, and the hooks of the `log_level` and `log_dir` settings."""

import contextlib
import logging
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from jaxrig._config.declarations import Change, Choice, Rank
from jaxrig._support.errors import ConfigError

logger = logging.getLogger("jaxrig")


class _Console(logging.StreamHandler):  # type: ignore[type-arg]
    """A handler that, like `logging.lastResort`, prints only if the application has no handlers."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            super().emit(record)


_console = _Console()
_console.setFormatter(logging.Formatter("jaxrig: %(message)s"))
_file: logging.FileHandler | None = None


def apply_level(choice: Choice, change: Change) -> Choice:
    if choice.rank > Rank.DEFAULT:
        _set_level(choice.value, change.undo)
    return choice


def _set_level(level: str, undo: contextlib.ExitStack) -> None:
    undo.callback(logger.setLevel, logger.level)
    logger.setLevel(level.upper())
    if _console not in logger.handlers:
        undo.callback(logger.removeHandler, _console)
        logger.addHandler(_console)


@contextlib.contextmanager
def at_level(level: str) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        _set_level(level, undo)
        yield


def apply_folder(choice: Choice, change: Change) -> Choice:
    change.undo.callback(_use_file, _file)
    if choice.value is None:
        _use_file(None)
        return choice
    try:
        Path(choice.value).mkdir(parents=True, exist_ok=True)
        path = Path(choice.value, f"jaxrig-{platform.node()}-{os.getpid()}.log")
        handler = logging.FileHandler(path, encoding="utf-8")
    except OSError as error:
        raise ConfigError(
            f"log_dir={choice.value!r} (from {choice.source}) cannot be written to: {error}. "
            "Choose another folder."
        ) from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    _use_file(handler)
    return choice


def _use_file(handler: logging.FileHandler | None) -> None:
    global _file
    if _file is not None:
        logger.removeHandler(_file)
        _file.close()  # it reopens if it is used again
    if handler is not None:
        logger.addHandler(handler)
    _file = handler
