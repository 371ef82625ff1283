"""`XLA_FLAGS`: the user's flags, merged with the `xla_flags` setting and validated before use."""

import contextlib
import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxrig._config import values
from jaxrig._config.declarations import Change, Choice, Rank
from jaxrig._config.record import record
from jaxrig._support import jax_internals
from jaxrig._support.errors import ConfigError, warn_once

DEVICE_COUNT = "xla_force_host_platform_device_count"

_START_XLA = "from jaxlib import xla_client; xla_client.make_cpu_client()"
_FLAG_ERROR = re.compile(r"(Unknown flag|Couldn't interpret|Illegal value).*")
_ACCEPTED = "accepted\n"

_verdicts: dict[str, str] = {}


def _split(text: str | None) -> list[tuple[str, str]]:
    """Return the (name, value) pairs that XLA would read from a value of `XLA_FLAGS`."""
    text = (text or "").strip()
    if text and not text.startswith("-"):
        if not os.path.isfile(text):  # noqa: PTH113  (a Path raises if it is too long)
            raise ConfigError(
                f"XLA_FLAGS={text!r} would end the process: XLA takes it for the name of a file, "
                "unless it begins with a flag such as --xla_a=1."
            )
        text = Path(text).read_text()
    found, rest = values.split_flags(text)
    if lost := [word for word in rest[1:] if word.startswith("--")]:
        warn_once(
            f"XLA stops reading XLA_FLAGS at {rest[0]!r}, and ignores {' '.join(lost)}. "
            "Remove that word, or move it to the end."
        )
    return found


def _parse(text: str | None) -> dict[str, str]:
    return values.combine_flags(_split(text))


def as_text(flags: Mapping[str, str]) -> str:
    return _join(flags.items())


def _join(flags: Iterable[tuple[str, str]]) -> str:
    return " ".join(f"--{name}={value}" for name, value in flags)


def in_environment() -> dict[str, str]:
    return _parse(os.environ.get("XLA_FLAGS"))


def from_user() -> dict[str, str]:
    """Return the flags in `XLA_FLAGS` that the user set.

    People append to the variable, so each flag is compared with what jaxrig exported.
    """
    ours, before = map(_parse, record.exported.get("XLA_FLAGS", (None, None)))
    found = {n: before.get(n) if ours.get(n) == v else v for n, v in in_environment().items()}
    return {name: value for name, value in found.items() if value is not None}


def without_device_count(flags: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in flags.items() if name != DEVICE_COUNT}


def merge(choice: Choice) -> Choice:
    """Combine the `xla_flags` choice with the user's `XLA_FLAGS`, flag by flag and by rank."""
    theirs = without_device_count(from_user())
    ours = without_device_count(choice.value)
    if not theirs:
        return choice._replace(value=ours)
    first, last = (theirs, ours) if choice.rank > Rank.JAX_VARIABLE else (ours, theirs)
    merged = values.combine_flags([*first.items(), *last.items()])
    source = f"{choice.source} and XLA_FLAGS" if ours else "XLA_FLAGS"
    return Choice(merged, source, max(choice.rank, Rank.JAX_VARIABLE))


def export(flags: Mapping[str, str]) -> None:
    """Add flags to `XLA_FLAGS`, replacing any of the same name."""
    now = in_environment()
    changed = {name: value for name, value in flags.items() if now.get(name) != value}
    # Other flags stay as they are, repeats included, since only XLA knows what a repeat means.
    kept = [flag for flag in _split(os.environ.get("XLA_FLAGS")) if flag[0] not in changed]
    before, text = as_text(from_user()), _join([*kept, *changed.items()])
    if text:
        os.environ["XLA_FLAGS"] = text
        record.exported["XLA_FLAGS"] = (text, before)


def in_effect() -> dict[str, str]:
    """Return the flags that XLA has read, or those that it will read when it starts."""
    return (
        without_device_count(in_environment()) if record.flags_read is None else record.flags_read
    )


def note_flags_read() -> None:
    """Record the flags once JAX has started. Call this outside a transaction: XLA never rereads."""
    if record.flags_read is None and jax_internals.is_running():
        record.flags_read = without_device_count(in_environment())


def apply(choice: Choice, change: Change) -> Choice:
    """Validate and export the flags, or raise if XLA has already read different ones."""
    if record.flags_read is None:
        _check(choice, change.cache_folder)
    else:
        late = [
            name for name, value in choice.value.items() if record.flags_read.get(name) != value
        ]
        if choice.rank == Rank.ARGUMENT and "xla_flags" in record.applied:
            late += record.applied["xla_flags"].value.keys() - choice.value.keys()
        if late:
            raise ConfigError(
                f"xla_flags (from {choice.source}) cannot change {', '.join(late)}: XLA reads its "
                "flags once, and has. Set them before JAX is first used, in a new process."
            )
    export(choice.value)
    return choice


def _check(choice: Choice, folder: Path | None) -> None:
    """Raise if XLA rejects the flags. They are tried in a subprocess, since a bad flag aborts XLA.

    The verdict is cached in `folder`, which belongs to one version of jaxlib.
    """
    import jaxlib.version

    text = as_text(choice.value)
    if not text:
        return
    file = folder and folder / f"flags-{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    verdict = _verdicts.get(text) or _read_verdict(file)
    if verdict is None:
        verdict = _verdicts[text] = _try_in_subprocess(text)
        if file:
            with contextlib.suppress(OSError):
                file.write_text(verdict)
    if verdict != _ACCEPTED:
        raise ConfigError(
            f"xla_flags (from {choice.source}) would end the process. jaxlib "
            f"{jaxlib.version.__version__} says: {verdict.strip()}\n"
            "Correct or remove that flag; flags come and go between releases."
        )


def _read_verdict(file: Path | None) -> str | None:
    with contextlib.suppress(OSError, UnicodeError):
        verdict = file.read_text() if file else ""
        if verdict == _ACCEPTED or _FLAG_ERROR.match(verdict):
            return verdict
    return None


def _try_in_subprocess(text: str) -> str:
    """Start XLA with the flags in a subprocess, and return `_ACCEPTED` or XLA's error message."""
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
    error = _FLAG_ERROR.search(trial.stderr)
    return error[0] if error else f"{trial.stderr[-500:]} (with {text})"
