"""Arrays that stay in their files, or uncomputed, until a slice of their rows is wanted."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrig._inputs import masks

_LIBRARIES = frozenset(("dask", "h5py", "xarray", "zarr"))
_BLOCK_BYTES = 2**20  # within which scattered rows are read together


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """A lazy array, whose first axis can be indexed to read a NumPy array.

    It has only as much of an array's interface as `map` needs.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], np.ndarray]
    """A function that reads the rows from a start to a stop."""
    base: np.ndarray | None = None
    """The NumPy array that the rows come from, if there is one."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, slice | int):
            rows = range(len(self))[rows]
            if isinstance(rows, range) and rows and rows.step == 1:
                return self.read(rows.start, rows.stop)
        return self._gather(np.asarray(rows, int))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def _gather(self, rows: np.ndarray) -> np.ndarray:
        """Read scattered rows, with one read for those that lie in the same block."""
        distinct, places = np.unique(rows, return_inverse=True)
        blocks = distinct * (self.nbytes // max(1, len(self))) // _BLOCK_BYTES
        groups = np.split(distinct, np.flatnonzero(np.diff(blocks)) + 1)
        parts = [self.read(int(g[0]), int(g[-1]) + 1)[g - g[0]] for g in groups if len(g)]
        found: np.ndarray = np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *parts])
        return np.asarray(found[places.reshape(rows.shape)])


def is_lazy(x: Any) -> bool:
    """Return whether a value is a numeric array that `np.asarray` would have to read or compute."""
    if isinstance(x, Rows):
        return True
    if type(x).__module__.partition(".")[0] not in _LIBRARIES or getattr(x, "_in_memory", False):
        return False
    shape = getattr(x, "shape", ())
    is_known = all(isinstance(size, int) for size in shape)  # dask may not know its length
    return bool(shape) and is_known and x.dtype.kind in "biufc"


def rows_of(x: Any, leading_axes: int = 1, order: Sequence[int] | None = None) -> Rows:
    """Return the rows of `x.transpose(order)`, with its leading axes flattened into one."""
    if isinstance(x, Rows):
        return x
    order = range(len(x.shape)) if order is None else order
    shape = tuple(x.shape[axis] for axis in order)
    lead, row = shape[:leading_axes], shape[leading_axes:]

    def read(start: int, stop: int) -> np.ndarray:
        parts = []
        for box in _covering_boxes(lead, start, stop):
            slices = dict(zip(order, box, strict=False))
            block = _read(x[tuple(slices.get(i, slice(None)) for i in range(len(shape)))])
            count = math.prod(block.shape[axis] for axis in order[:leading_axes])
            parts.append(block.transpose(order).reshape(count, *row))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return Rows((math.prod(lead), *row), np.dtype(x.dtype), read)


def _read(block: Any) -> np.ndarray:
    if masks.of(block := masks.unwrapped(block)) is not None:
        raise ValueError(
            "The mask of a dask array would be lost in reading it by slices. Pass "
            "dask.array.ma.filled(x), and for a fit's mask ~dask.array.ma.getmaskarray(x)."
        )
    return np.asarray(block)


def _covering_boxes(shape: tuple[int, ...], start: int, stop: int) -> list[tuple[slice, ...]]:
    """Return the tuples of slices that cover a range of flat indices, in order."""
    inner = math.prod(shape[1:])
    first, last = start // inner, (stop - 1) // inner
    if start % inner == stop % inner == 0:
        return [(slice(first, last + 1),)]
    if first == last:
        within = _covering_boxes(shape[1:], start - first * inner, stop - first * inner)
        return [(slice(first, first + 1), *box) for box in within]
    edge = inner * (first + 1 if start % inner else last)
    return _covering_boxes(shape, start, edge) + _covering_boxes(shape, edge, stop)


def apply(fn: Callable[..., Any], *arrays: Any) -> Any:
    """Return `fn(*arrays)`, lazily if any is `Rows`. `fn` must then act on each row separately."""
    if not any(isinstance(x, Rows) for x in arrays):
        return fn(*arrays)

    def read(start: int, stop: int) -> np.ndarray:
        return np.asarray(fn(*(x[start:stop] for x in arrays)))

    empty = read(0, 0)
    return Rows((len(arrays[0]), *empty.shape[1:]), empty.dtype, read)


def take(x: Any, rows: np.ndarray) -> Any:
    """Return `x[rows]` for a vector of indices, lazily if `x` is `Rows`."""
    if not isinstance(x, Rows):
        return x[rows]
    shape = len(rows), *x.shape[1:]
    return Rows(shape, x.dtype, lambda start, stop: x[rows[start:stop]], x.base)
