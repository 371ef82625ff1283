"""A kernel's tuning space: the sizes that key a result, and the candidates."""

import dataclasses
import itertools
import math
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from jaxrig._parallel.planning.sizes import round_up
from jaxrig._support.errors import ConfigError, did_you_mean, warn

FILE_NAME = "jaxrig-kernels.toml"
MAX_CANDIDATES = 256

Candidate = dict[str, Any]
Space = Mapping[str, Sequence[Any]]

_BUCKETS: dict[str, Callable[[int], int]] = {
    "exact": int,
    "multiple_of_32": lambda size: -(-size // 32) * 32,
    "power_of_two": round_up,
}


@dataclasses.dataclass(frozen=True)
class Size:
    """A size on which the best candidate of a kernel depends, for the `key` of `define`.

    Attributes:
        argument: the name of one of the kernel's arrays.
        axis: the axis whose length counts, or `None` for the whole size.
        bucket: how that is rounded up, so that near shapes share a tuning result.
    """

    argument: str
    axis: int | None = None
    bucket: Literal["exact", "multiple_of_32", "power_of_two"] = "power_of_two"

    def __post_init__(self) -> None:
        if self.bucket not in _BUCKETS:
            raise ValueError(f"bucket={self.bucket!r} must be one of {', '.join(_BUCKETS)}.")

    def of(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """Measure this size in one call of the kernel.

        Args:
            shapes: the shape of each array, by its name.

        Returns:
            The size, rounded up as `bucket` says.

        Examples:
            >>> jaxrig.kernels.Size("X", axis=0).of({"X": (1000, 3)})
            1024
        """
        shape = shapes[self.argument]
        return _BUCKETS[self.bucket](math.prod(shape) if self.axis is None else shape[self.axis])


def candidates(name: str, space: Space) -> list[Candidate]:
    """List every combination of values, with those that the user's file adds. Defaults lead."""
    path = _nearest_file()
    tables = _read(path) if path else {}
    near = [heading for heading in tables if did_you_mean(heading.lower(), [name], cutoff=0.8)]
    if near and name not in tables:
        warn(f"{path} has [{near[0]}], which does not apply to {name}. Did you mean [{name}]?")
    extended = _extend_space(space, tables.get(name, {}), f"[{name}] in {path}")
    if (count := math.prod(map(len, extended.values()))) > MAX_CANDIDATES:
        raise ConfigError(
            f"{name} has {count} candidates, and each would be compiled and timed. "
            f"List fewer values{f' in {path}' if path else ''}: the limit is {MAX_CANDIDATES}."
        )
    return [dict(zip(extended, row, strict=True)) for row in itertools.product(*extended.values())]


def default(space: Space) -> Candidate:
    return {field: values[0] for field, values in space.items()}


def _nearest_file() -> Path | None:
    try:
        paths = [folder / FILE_NAME for folder in (Path.cwd(), *Path.cwd().parents)]
    except FileNotFoundError:  # the working folder has been deleted
        return None
    return next((path for path in paths if path.is_file()), None)


def _read(path: Path) -> dict[str, Any]:
    example = "It must be TOML, with a heading such as [chi2] over lines such as BLOCK = [4096]."
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"{path} cannot be read: {error}. {example}") from None
    if loose := [key for key, table in tables.items() if not isinstance(table, dict)]:
        raise ConfigError(f"{path} sets {loose[0]} for no kernel. {example}")
    return tables


def _extend_space(space: Space, table: dict[str, Any], where: str) -> Space:
    """Add the values from one table of the user's file to a tuning space."""
    extended = dict(space)
    for field, given in table.items():
        if field not in space:
            raise ConfigError(
                f"{where} has {field}, which the kernel does not tune."
                f"{did_you_mean(field.upper(), space)} It tunes {', '.join(space)}."
            )
        values, first = given if isinstance(given, list) else [given], space[field][0]
        if any(type(x) is not type(first) or (type(x) is int and x < 1 <= first) for x in values):
            raise ConfigError(f"{where} has {field} = {given!r}. List values such as {first!r}.")
        extended[field] = list(dict.fromkeys([*space[field], *values]))
    return extended
