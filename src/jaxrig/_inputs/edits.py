"""Keeps a later edit of the user's data from silently changing a result.

A small array is copied. A large or lazy one gets a checksum for each block of rows, which is
checked whenever those rows are read again.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrig._hardware import host_arrays
from jaxrig._inputs.lazy import Rows
from jaxrig._jaxpr import digest
from jaxrig._jaxpr.reachability.walk import Walk
from jaxrig._support.type_aliases import Array

_MAX_COPIED_BYTES = 2**22
_BLOCK_BYTES = 2**18


def is_in_a_file(x: Array) -> bool:
    base = x.base if isinstance(x, Rows) else x
    return base is None or host_arrays.file_of(base) is not None


def copied_if_small(x: Array) -> Array:
    return np.array(x) if isinstance(x, np.ndarray) and x.nbytes <= _MAX_COPIED_BYTES else x


def protected(x: Array, name: str) -> Array:
    """Return a copy of a small array, or else rows that raise if they are read after an edit.

    An array in memory gets its checksums now, and one in a file as each block is first read.
    """
    if (copy := copied_if_small(x)) is not x or not isinstance(x, np.ndarray | Rows):
        return copy
    size, checksums = _block_rows(x), dict[int, int]()

    def read(start: int, stop: int) -> np.ndarray:
        first = start - start % size
        rows = np.asarray(x[first : math.ceil(stop / size) * size])
        for offset in range(0, len(rows), size):
            checksum = digest.checksum(rows[offset : offset + size])
            if checksums.setdefault(first + offset, checksum) != checksum:
                raise _edited_error(name, first + offset)
        return rows[start - first : stop - first]

    if not is_in_a_file(x):
        read(0, len(x))
    return Rows(x.shape, x.dtype, read, x.base if isinstance(x, Rows) else x)


class UnreadRows:
    """Checksums of the rows of an array that are yet to be read, in order.

    The rows that have been read may be overwritten.
    """

    def __init__(self, x: np.ndarray, name: str) -> None:
        self._x, self._name, size = x, name, _block_rows(x)
        self._blocks = deque(self._block(start, start + size) for start in range(0, len(x), size))

    def check(self, stop: int) -> None:
        """Raise if any of the remaining rows before `stop` has changed, and then forget them."""
        while self._blocks and self._blocks[0][0] < stop:
            start, end, _ = block = self._blocks.popleft()
            if self._block(start, end) != block:
                raise _edited_error(self._name, start)
            if end > stop:
                self._blocks.appendleft(self._block(stop, end))

    def _block(self, start: int, stop: int) -> tuple[int, int, int]:
        return start, stop, digest.checksum(np.asarray(self._x[start:stop]))


def checker_of_uncopied(*roots: Any) -> Callable[[], None]:
    """Return a function that raises if a reachable array, too large to copy, has since changed."""
    large = [x for _, x in Walk(*roots).leaves if host_arrays.is_too_large_to_copy(x)]
    before = list(map(digest.checksum, large))

    def check() -> None:
        if list(map(digest.checksum, large)) != before:
            raise ValueError(
                "An array in args, or one that fn reads, has changed since the call. It was too "
                "large to copy, so leave it alone until the last slice."
            )

    return check


def _block_rows(x: Array) -> int:
    return max(1, _BLOCK_BYTES * len(x) // max(1, int(x.nbytes)))


def _edited_error(name: str, row: int) -> ValueError:
    return ValueError(
        f"{name} has changed since the call, in or soon after row {row}. It was too large to copy, "
        "or lies in a file. Leave it alone, or pass a copy."
    )
