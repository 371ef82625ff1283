"""Parsers for values as people type them. Each raises a ValueError that says what is allowed."""

import itertools
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

Parser = Callable[[Any], Any]

_TRUE, _FALSE = ("1", "true", "yes", "on", "t", "y"), ("0", "false", "no", "off", "f", "n")
_VALUE = r""""(?:\\.|[^"\\])*"|'[^']*'|(?!["'])\S*"""
_FLAG = re.compile(rf"--([\w-]+)(?:=({_VALUE}))?(?!\S)|\S+")
_LIST_FLAGS = ("xla_disable_hlo_passes", "xla_enable_hlo_passes_only", "xla_backend_extra_options")

# Each core or CPU device costs a thread, and XLA aborts the process when it can start no more.
_MAX_THREADS = 4096


def _word(value: Any) -> str:
    return str(value).strip().lower()


def boolean(value: Any) -> bool:
    if _word(value) not in _TRUE + _FALSE:
        raise ValueError("true or false (1/0, yes/no, on/off)")
    return _word(value) in _TRUE


def whole(least: int, most: int = 1_000_000) -> Parser:
    """Return a parser of whole numbers from `least` to `most`."""

    def parse(value: Any) -> int:
        if not (_word(value).isdecimal() and least <= int(_word(value)) <= most):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(_word(value))

    return parse


count = whole(1, _MAX_THREADS)


def optional(parser: Parser) -> Parser:
    return lambda value: None if _word(value) == "none" else parser(value)


def address(value: Any) -> str:
    match = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-f:.]+\]):(\d+)", _word(value))
    if not (match and 0 < int(match[1]) < 2**16):
        raise ValueError("a host and a port, such as 'node1:7000' or '[::1]:7000'")
    return _word(value)


def _number(value: Any) -> float:
    word = _word(value)
    try:
        return float(word.removesuffix("%")) / (100 if word.endswith("%") else 1)
    except ValueError:
        return math.nan


def fraction(value: Any) -> float:
    if not 0 < _number(value) <= 1:
        raise ValueError("a fraction above 0 and at most 1")
    return _number(value)


def positive(value: Any) -> float:
    if not 0 < _number(value) < math.inf:
        raise ValueError("a number above 0")
    return _number(value)


def one_of(*words: str) -> Parser:
    def parse(value: Any) -> str:
        if _word(value) not in words:
            raise ValueError(", ".join(map(repr, words)))
        return _word(value)

    return parse


def word_or(word: str, otherwise: Parser) -> Parser:
    """Return a parser that accepts `word`, or whatever `otherwise` accepts."""

    def parse(value: Any) -> Any:
        try:
            return word if _word(value) == word else otherwise(value)
        except ValueError as allowed:
            raise ValueError(f"{word!r}, or {allowed}") from None

    return parse


def platform(value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[a-z][\w-]*", _word(value))):
        raise ValueError("one of 'auto', 'cpu', 'gpu', 'cuda', 'rocm', 'tpu', or a plugin's name")
    return _word(value)


def matmul_precision(value: Any) -> str:
    words = ("highest", "high", "default", "float32", "tensorfloat32", "bfloat16")
    if _word(value) in words:
        return _word(value)
    if "_" not in _word(value) or _word(value).upper() not in _dot_algorithms():
        raise ValueError(f"{', '.join(map(repr, words))}, or a name in jax.lax.DotAlgorithmPreset")
    return _word(value).upper()


def _dot_algorithms() -> list[str]:
    from jax.lax import DotAlgorithmPreset

    return list(DotAlgorithmPreset.__members__)


def log_level(value: Any) -> str:
    levels = ("debug", "info", "warning", "error", "critical")
    aliases = {"warn": "warning", **{str(10 * i): level for i, level in enumerate(levels, 1)}}
    return str(one_of(*levels)(aliases.get(_word(value), value)))


def folder(value: Any) -> str | None:
    """Parse a folder, or "off" as `None`. A relative path is left for `choose` to resolve."""
    if _word(value) in ("none", "off", "false", "no", "0"):
        return None
    if not isinstance(value, str | os.PathLike) or _word(value) in ("", "true", "yes", "on", "1"):
        raise ValueError("the path of a folder, or 'off'")
    text = str(value).strip()
    return text if is_url(text) else str(Path(text).expanduser())


def cache_folder(value: Any) -> str:
    return "auto" if _word(value) == "auto" else folder(value) or "off"


def is_url(path: str) -> bool:
    return "://" in path


def xla_flags(value: Any) -> dict[str, str]:
    """Parse a mapping or `XLA_FLAGS`-style text into flags, with values spelt as XLA reads them."""
    allowed = "a dict of flags, or text such as '--xla_a=1 --xla_b'"
    if isinstance(value, Mapping):
        flags = {_flag_name(name): _flag_value(setting) for name, setting in value.items()}
        if not all(re.fullmatch(r"\w+", name) for name in flags):
            raise ValueError(f"{allowed}; a key holds only a flag's name")
        return flags
    if not isinstance(value, str):
        raise ValueError(allowed)
    found, rest = split_flags(value)
    if rest:
        raise ValueError(f"{allowed}; XLA would ignore {rest[0]!r} and every flag after it")
    return combine_flags(found)


def split_flags(text: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the (name, value) pairs that XLA reads, and the words from where it stops reading."""
    matches = list(_FLAG.finditer(text))
    read = list(itertools.takewhile(lambda match: match[1], matches))
    found = [(_flag_name(match[1]), "true" if match[2] is None else match[2]) for match in read]
    return found, [match[0] for match in matches[len(read) :]]


def combine_flags(flags: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Merge repeated flags as XLA does: a list flag accumulates, and for others the last wins."""
    combined: dict[str, str] = {}
    for name, value in flags:
        if name in _LIST_FLAGS and combined.get(name, value) != value:
            entries = ",".join(text.strip("\"'") for text in (combined[name], value)).split(",")
            value = _flag_value(",".join(dict.fromkeys(filter(None, entries))))
        combined[name] = value
    return combined


def _flag_name(name: Any) -> str:
    return str(name).strip().lstrip("-").replace("-", "_")


def _flag_value(value: Any) -> str:
    """Spell a flag's value for `XLA_FLAGS`, with quotes if it needs them."""
    if isinstance(value, bool):
        return _word(value)
    if not isinstance(value, str | numbers.Real | os.PathLike):
        raise ValueError("a dict whose values are text, numbers or booleans")
    text = str(value)
    if re.fullmatch(_VALUE, text):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def as_variable(value: Any) -> str | None:
    """Spell the value of a JAX option as its environment variable does."""
    return None if value is None else str(int(value) if isinstance(value, bool) else value)
