"""jaxrig's exceptions and warnings."""

import difflib
import functools
import sys
import warnings
from collections.abc import Iterable
from typing import Any


class JaxrigError(Exception):
    """The base of jaxrig's own errors. A bad argument is a `ValueError` or `TypeError`."""


class ConfigError(JaxrigError, ValueError):
    """A setting is unknown, has a bad value, or cannot take effect. Nothing was changed."""


class CheckpointError(JaxrigError, RuntimeError):
    """A checkpoint folder is not this job's, is in use, or cannot be written. Nothing is lost."""


class ClusterError(JaxrigError, RuntimeError):
    """The processes of a cluster disagree about a call, or one of them has ended."""


class LoadError(JaxrigError, ValueError):
    """A saved result is damaged or of a later jaxrig, or the model given with it is not its own."""


class MemoryLimitError(JaxrigError, MemoryError, ValueError):
    """A job was refused before it ran: one item passes `max_memory`, or the results cannot fit."""


class NanError(JaxrigError, FloatingPointError):
    """A result is not finite. `report`, a `NanReport`, says where that began."""

    def __init__(self, report: Any) -> None:
        super().__init__(report)
        self.report = report


class JaxrigWarning(UserWarning):
    """jaxrig went on, but the outcome may not be the one that was expected."""


def warn(message: str) -> None:
    """Issue a `JaxrigWarning`, attributed to the innermost frame outside jaxrig."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "jaxrig":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, JaxrigWarning, stacklevel=level)


@functools.cache
def warn_once(message: str) -> None:
    """Warn once per message. Use this for problems in the environment, which many calls reread."""
    warn(message)


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return " Did you mean ...?" with the closest choice, or "" if none is close."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
