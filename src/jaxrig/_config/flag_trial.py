"""Tries XLA's flags in a subprocess, because XLA ends a process that gives it an unknown one."""

import contextlib
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

import jaxlib.version

from jaxrig._config import flags
from jaxrig._config.choices import Choice
from jaxrig._errors import ConfigError

_START_XLA = "from jaxlib import xla_client; xla_client.make_cpu_client()"
_COMPLAINT = re.compile(r"(Unknown flag|Couldn't interpret|Illegal value).*")
_ACCEPTED = "accepted\n"

_verdicts: dict[str, str] = {}


def check(choice: Choice, folder: Path | None) -> None:
    """Raise if XLA refuses the flags. The verdict is kept in `folder`, which is one jaxlib's."""
    text = flags.as_text(choice.value)
    if not text:
        return
    file = folder and folder / f"flags-{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    verdict = _verdicts.get(text) or _recall(file)
    if verdict is None:
        verdict = _verdicts[text] = _try(text)
        if file:
            with contextlib.suppress(OSError):
                file.write_text(verdict)
    if verdict != _ACCEPTED:
        raise ConfigError(
            f"xla_flags (from {choice.source}) would end the process. jaxlib "
            f"{jaxlib.version.__version__} says: {verdict.strip()}\n"
            "Correct or remove that flag; flags come and go between releases."
        )


def _recall(file: Path | None) -> str | None:
    with contextlib.suppress(OSError, UnicodeError):
        verdict = file.read_text() if file else ""
        if verdict == _ACCEPTED or _COMPLAINT.match(verdict):
            return verdict
    return None


def _try(text: str) -> str:
    trial = subprocess.run(
        [sys.executable, "-P", "-c", _START_XLA],
        env=os.environ | {"XLA_FLAGS": text, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if trial.returncode == 0:
        return _ACCEPTED
    complaint = _COMPLAINT.search(trial.stderr)
    return complaint[0] if complaint else f"{trial.stderr[-500:]} (with {text})"
