"""Where a run's chunks are cut from, and where their results go.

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
from jaxrig._jaxpr.cost import Cost, size_in_bytes
from jaxrig._parallel import memory, meshes, sizes
from jaxrig._parallel.cluster import division
from jaxrig._parallel.inputs import Array, Job
from jaxrig._parallel.options import Options


class Items:
    """All of a job's items, each leaf in the place from which it best reaches this device."""

    def __init__(self, job: Job, device: Device) -> None:
        self._is_sent = hardware.is_accelerator(device)
        leaves = [_on_one(x, device) if self._is_sent else on_host(x) for x in job.items]
        self._typed_leaves = list(zip(leaves, job.item_types, strict=True))

    def chunk(self, span: range, rows: int, destination: Sharding) -> list[Array]:
        """`cut` of each leaf. For an accelerator this starts the transfer, and does not wait."""
        if not self._is_sent:
            return [cut(x, aval, span, rows) for x, aval in self._typed_leaves]
        return [
            meshes.place(_cut_on_device(x, span.start, rows), destination)
            if isinstance(x, jax.Array)
            else _send(cut(x, aval, span, rows), destination)
            for x, aval in self._typed_leaves
        ]


class HostResults:
    """Room for the results of the items in `span`."""

    def __init__(self, span: range, types: Sequence[Any]) -> None:
        self.span = span
        self.arrays = [host_arrays.aligned((len(span), *y.shape), y.dtype) for y in types]

    def view(self, span: range) -> list[np.ndarray]:
        start = span.start - self.span.start
        return [y[start : start + len(span)] for y in self.arrays]

    def put(self, span: range, results: Sequence[Array]) -> None:
        """Keep the first rows of a chunk's results, as those of `span`."""
        for room, y in zip(self.view(span), results, strict=True):
            room[...] = np.asarray(y)[: len(span)]


class DeviceResults:
    """The same on an accelerator."""

    def __init__(self, span: range, types: Sequence[Any], device: Device) -> None:
        self.span, self._here = span, meshes.on_all((device,))
        self.arrays = _zeros(tuple(((len(span), *y.shape), y.dtype) for y in types), self._here)()
        self._lock = threading.Lock()  # each update uses up the arrays that it is given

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
    """Whether a job's results do."""
    needs_bytes = options.checkpoint is not None or division.is_divided(cost, options)
    return needs_bytes or not hardware.is_accelerator(device)


def cut(x: Array, aval: Any, span: range, rows: int) -> np.ndarray:
    """`rows` items of a host array, starting with those in `span`.

    The rest are real items too: the last batch may compute some, and an invented one could make a
    loop endless.
    """
    if span.start + rows <= len(x):
        return np.asarray(x[span.start : span.start + rows], aval.dtype)
    chunk = np.empty((rows, *aval.shape), aval.dtype)
    chunk[: len(span)], chunk[len(span) :] = x[span.start : span.stop], x[-1:]
    return chunk


def on_host(x: Array) -> Array:
    return np.asarray(x) if isinstance(x, jax.Array) else x


def host_bytes_per_item(job: Job) -> int:
    typed = zip(job.items, job.item_types, strict=True)
    return sum(size_in_bytes(aval) for x, aval in typed if not hardware.is_on_accelerator(x))


def _on_one(x: Array, device: Device) -> Array:
    """On one accelerator, unless it is the host's or lies over several and fits on none."""
    if not hardware.is_on_accelerator(x):
        return on_host(x)
    if len(x.devices()) == 1:
        return meshes.place(x, meshes.on_all(tuple(x.devices())))  # free of any mesh
    fits = x.nbytes <= memory.limit(None, device, x.nbytes)
    return meshes.place(x, meshes.on_all((device,))) if fits else on_host(x)


def _send(chunk: np.ndarray, destination: Sharding) -> Array:
    rows = max(1, sizes.PIECE_BYTES // max(1, chunk[0].nbytes))
    pieces = [meshes.place(chunk[i : i + rows], destination) for i in range(0, len(chunk), rows)]
    return pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces)


@executables.cached
def _zeros(types: tuple[Any, ...], sharding: Sharding) -> Callable[[], list[Array]]:
    """Makes arrays of these shapes and dtypes in one dispatch, where `jnp.zeros` needs several."""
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
