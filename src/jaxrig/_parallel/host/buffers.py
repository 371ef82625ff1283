"""The buffers from which a run's chunks are cut, and those that collect its results.

On an accelerator, items that are there already are cut there, and results are gathered there. They
pass through the host only for a checkpoint or a cluster, which need them as bytes.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxrig._compile import executables
from jaxrig._hardware import devices as hardware
from jaxrig._hardware import host_arrays
from jaxrig._hardware.devices import Device
from jaxrig._inputs import lazy
from jaxrig._jaxpr.cost import Cost, size_in_bytes
from jaxrig._parallel import meshes
from jaxrig._parallel.cluster import division
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.options import Options
from jaxrig._parallel.planning import memory, sizes
from jaxrig._support.type_aliases import Array


class Items:
    """All of a job's items, with each leaf kept where it can best be sent to `device`."""

    def __init__(self, job: Job, device: Device) -> None:
        self._is_sent = hardware.is_accelerator(device)
        leaves = [_on_one_device(x, device) if self._is_sent else on_host(x) for x in job.items]
        self._typed_leaves = list(zip(leaves, job.item_types, strict=True))
        self._is_lazy = any(isinstance(x, lazy.Rows) for x in leaves)
        self._kept: dict[range, list[Array]] = {}
        self._lock = threading.Lock()

    def chunk(self, span: range, rows: int, destination: Sharding) -> list[Array]:
        """Return `rows` items, starting with `span`. An upload is started, but not awaited."""
        if kept := self._take_kept(span):
            return [_cut(x, x.dtype, range(len(span)), rows) for x in kept]
        if not self._is_sent:
            return [_cut(x, aval.dtype, span, rows) for x, aval in self._typed_leaves]
        return [
            meshes.place(_cut_on_device(x, span.start, rows), destination)
            if isinstance(x, jax.Array)
            else _send(_cut(x, aval.dtype, span, rows), destination)
            for x, aval in self._typed_leaves
        ]

    def keep_unfinished(self, span: range, chunk: list[Array], done: int) -> None:
        """Keep the rest of a preempted chunk of lazy items, so that it is not read again.

        Otherwise a read that outlasts a tick of the clock would be repeated for every batch.
        """
        if self._is_lazy and done < len(span):
            with self._lock:
                self._kept[span[done:]] = [x[done : len(span)] for x in chunk]

    def _take_kept(self, span: range) -> list[Array] | None:
        """Remove and return the rows that were kept for a span, if there are any."""
        with self._lock:
            whole = next((x for x in self._kept if span and span[0] in x and span[-1] in x), None)
            if whole is None:
                return None
            leaves = self._kept.pop(whole)
            start, stop = span.start - whole.start, span.stop - whole.start
            for rest in (slice(start), slice(stop, None)):
                if whole[rest]:
                    self._kept[whole[rest]] = [x[rest] for x in leaves]
            return [x[start:stop] for x in leaves]


class HostResults:
    """A buffer on the host for the results of the items in `span`."""

    def __init__(self, span: range, types: Sequence[Any]) -> None:
        self.span = span
        self.arrays = [host_arrays.aligned((len(span), *y.shape), y.dtype) for y in types]

    def view(self, span: range) -> list[np.ndarray]:
        start = span.start - self.span.start
        return [y[start : start + len(span)] for y in self.arrays]

    def put(self, span: range, results: Sequence[Array]) -> None:
        """Store the leading rows of a chunk's results as those of `span`, and drop the padding."""
        for rows_out, y in zip(self.view(span), results, strict=True):
            rows_out[...] = np.asarray(y)[: len(span)]


class DeviceResults:
    """A buffer on an accelerator for the results of the items in `span`."""

    def __init__(self, span: range, types: Sequence[Any], device: Device) -> None:
        self.span, self._here = span, meshes.on_all((device,))
        self.arrays = _zeros(tuple(((len(span), *y.shape), y.dtype) for y in types), self._here)()
        self._lock = threading.Lock()  # each update donates the arrays

    def put(self, span: range, results: Sequence[Array]) -> None:
        results = [meshes.place(y, self._here) for y in results]
        with self._lock:
            self.arrays = _update(self.arrays, results, span.start - self.span.start, len(span))


class ScatteredResults:
    """The results of a few items from anywhere in the job."""

    def __init__(self) -> None:
        self.rows: dict[int, list[np.ndarray]] = {}

    def put(self, span: range, results: Sequence[Array]) -> None:
        for row, item in enumerate(span):
            self.rows[item] = [np.asarray(y)[row, ...].copy() for y in results]


Results = HostResults | DeviceResults | ScatteredResults


def pass_through_host(cost: Cost, options: Options, device: Device) -> bool:
    """Return whether a job's results are collected on the host."""
    needs_bytes = options.checkpoint is not None or division.is_divided(cost, options)
    return needs_bytes or not hardware.is_accelerator(device)


def _cut(x: Array, dtype: Any, span: range, rows: int) -> np.ndarray:
    """Return `rows` items of a host array, starting with those in `span`.

    The padding is made of real items, because the last batch may compute it, and an invented item
    could make a loop endless.
    """
    if len(span) == rows or (span.start + rows <= len(x) and not isinstance(x, lazy.Rows)):
        return np.asarray(x[span.start : span.start + rows], dtype)
    real = x[span.start : span.stop] if span else x[-1:]
    chunk = np.empty((rows, *x.shape[1:]), dtype)
    chunk[: len(real)], chunk[len(real) :] = real, real[-1:]
    return chunk


def cut_on_host(job: Job, span: range, rows: int) -> list[np.ndarray]:
    return [_cut(on_host(x), aval.dtype, span, rows) for x, aval in job.typed_items]


def on_host(x: Array) -> Array:
    return np.asarray(x) if isinstance(x, jax.Array) else x


def host_bytes_per_item(job: Job) -> int:
    """Return the bytes of one item that an accelerator would have to fetch from the host."""
    return sum(size_in_bytes(t) for x, t in job.typed_items if not hardware.is_on_accelerator(x))


def _on_one_device(x: Array, device: Device) -> Array:
    """Gather a sharded array on one accelerator if it fits there, and otherwise on the host."""
    if not hardware.is_on_accelerator(x):
        return on_host(x)
    if len(x.devices()) == 1:
        return meshes.place(x, meshes.on_all(tuple(x.devices())))  # free of any mesh
    fits = x.nbytes <= memory.limit(None, device, x.nbytes)
    return meshes.place(x, meshes.on_all((device,))) if fits else on_host(x)


def _send(chunk: np.ndarray, destination: Sharding) -> Array:
    """Upload a chunk in pieces, which is faster than one large transfer."""
    rows = max(1, sizes.PIECE_BYTES // max(1, chunk[0].nbytes))
    pieces = [meshes.place(chunk[i : i + rows], destination) for i in range(0, len(chunk), rows)]
    return pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces)


@executables.cached
def _zeros(types: tuple[Any, ...], sharding: Sharding) -> Callable[[], list[Array]]:
    """Return a function that allocates arrays of these shapes and dtypes in a single dispatch."""
    return jax.jit(lambda: [jnp.zeros(*each) for each in types], out_shardings=sharding)


@functools.partial(jax.jit, static_argnums=2)
def _cut_on_device(x: jax.Array, start: int, rows: int) -> jax.Array:
    return x.at[start + jnp.arange(rows)].get(mode="clip", indices_are_sorted=True)


@functools.partial(jax.jit, donate_argnums=0)
def _update(arrays: list[Array], results: list[Array], start: int, count: int) -> list[Array]:
    def update(array: jax.Array, new: jax.Array) -> jax.Array:
        offsets = jnp.arange(len(new))
        rows = offsets + jnp.where(offsets < count, start, len(array))  # padding falls off the end
        return array.at[rows].set(new, mode="drop", indices_are_sorted=True, unique_indices=True)

    return list(map(update, arrays, results))
