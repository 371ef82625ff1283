"""`XLA_FLAGS`: the user's own, merged with the `xla_flags` setting."""

import os
from collections.abc import Mapping
from pathlib import Path

from jaxrig._config.choices import Choice, Rank
from jaxrig._config.declarations import DECLARATIONS
from jaxrig._config.record import record

DEVICE_COUNT = "xla_force_host_platform_device_count"


def _parse(text: str | None) -> dict[str, str]:
    text = (text or "").strip()
    if text and not text.startswith("-") and Path(text).is_file():
        text = Path(text).read_text()  # as XLA does
    flags: dict[str, str] = DECLARATIONS["xla_flags"].parse(text, "XLA_FLAGS")
    return flags


def as_text(flags: Mapping[str, str]) -> str:
    return " ".join(f"--{name}={value}" for name, value in flags.items())


def in_environment() -> dict[str, str]:
    return _parse(os.environ.get("XLA_FLAGS"))


def users() -> dict[str, str]:
    """The user's flags. People append to the variable, so jaxrig's are told apart one by one."""
    ours, before = map(_parse, record.exported.get("XLA_FLAGS", (None, None)))
    found = {n: before.get(n) if ours.get(n) == v else v for n, v in in_environment().items()}
    return {name: value for name, value in found.items() if value is not None}


def without_count(flags: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in flags.items() if name != DEVICE_COUNT}


def merge(choice: Choice) -> Choice:
    theirs = without_count(users())
    ours = without_count(choice.value)
    if not theirs:
        return choice._replace(value=ours)
    merged = theirs | ours if choice.rank > Rank.JAX_VARIABLE else ours | theirs
    source = f"{choice.source} and XLA_FLAGS" if ours else "XLA_FLAGS"
    return Choice(merged, source, max(choice.rank, Rank.JAX_VARIABLE))


def export(flags: Mapping[str, str]) -> None:
    """Add flags to the variable, in the place of any of the same name."""
    before, text = as_text(users()), as_text(in_environment() | dict(flags))
    if text:
        os.environ["XLA_FLAGS"] = text
        record.exported["XLA_FLAGS"] = (text, before)
