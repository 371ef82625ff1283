"""The host's arrays of a run: where chunks are cut from, and where their results go."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

# XLA adopts a host array that is aligned like this, and copies any other.
_ALIGNMENT = 64


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % _ALIGNMENT)


def take(items: list[Any], types: Sequence[Any], span: range, rows: int) -> list[np.ndarray]:
    """A chunk of `rows` items that starts with those in `span`.

    The rest are real items too: the last batch may compute some, and an invented one could make a
    loop endless.
    """
    chunks = []
    for x, aval in zip(items, types, strict=True):
        if span.start + rows <= len(x):
            chunk = np.asarray(x[span.start : span.start + rows], aval.dtype)
        else:
            chunk = np.empty((rows, *aval.shape), aval.dtype)
            chunk[: len(span)], chunk[len(span) :] = x[span.start : span.stop], x[-1:]
        chunks.append(chunk)
    return chunks


@dataclasses.dataclass(frozen=True)
class Buffers:
    """All of a job's items, and room for the results of those in `span`."""

    items: list[Any]
    item_types: Sequence[Any]
    span: range
    results: list[np.ndarray]

    def take(self, span: range, rows: int) -> list[np.ndarray]:
        return take(self.items, self.item_types, span, rows)

    def view(self, span: range) -> list[np.ndarray]:
        start = span.start - self.span.start
        return [y[start : start + len(span)] for y in self.results]

    def put(self, span: range, results: Sequence[np.ndarray]) -> None:
        for room, y in zip(self.view(span), results, strict=True):
            room[...] = y[: len(span)]
