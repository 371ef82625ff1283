"""Divides the items of a sum, or of a map under a transformation, among the devices.

The items fall into *groups* whose edges depend only on the number of items. Each device takes whole
groups, so a sum can have the same order on any number of devices. Every device holds a *shard*, of
the same length on all, that covers its groups. Shards overlap instead of being padded, so they hold
only real items, and on a CPU they are views of the original array.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile.executables import cached
from jaxrig._hardware import devices as hardware
from jaxrig._hardware import host_arrays
from jaxrig._hardware.devices import Device
from jaxrig._inputs import equinox_modules, key_order, lazy
from jaxrig._inputs.key_order import KeyOrder
from jaxrig._parallel import meshes
from jaxrig._parallel.cluster import agreement
from jaxrig._support import fork
from jaxrig._support.type_aliases import PyTree

_MAX_GROUPS = 256
# A shard that starts at a multiple of this many rows is aligned, so XLA can use it with no copy.
_ALIGNED_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Layout:
    """The division of `length` items into groups, and into one shard for each device."""

    length: int
    devices: tuple[Device, ...]

    @property
    def num_groups(self) -> int:
        return max(1, min(self.length, _MAX_GROUPS))

    @property
    def _alignment(self) -> int:
        return _ALIGNED_ROWS if self.length >= 16 * _ALIGNED_ROWS * _MAX_GROUPS else 1

    @functools.cached_property
    def group_edges(self) -> np.ndarray:
        """The index of each group's first item, followed by the number of items."""
        even = np.arange(self.num_groups) * self.length // self.num_groups
        return np.append(even - even % self._alignment, self.length)

    @functools.cached_property
    def first_groups(self) -> np.ndarray:
        """The index of each device's first group, followed by the number of groups."""
        return np.arange(len(self.devices) + 1) * self.num_groups // len(self.devices)

    @property
    def _edges(self) -> np.ndarray:
        """The index of each device's first item, followed by the number of items."""
        edges: np.ndarray = self.group_edges[self.first_groups]
        return edges

    @functools.cached_property
    def rows(self) -> int:
        """The length of a shard."""
        longest = int(np.diff(self._edges).max())
        return longest + (self.length - longest) % self._alignment

    @property
    def _starts(self) -> np.ndarray:
        """The index of the item with which each shard starts."""
        starts: np.ndarray = np.minimum(self._edges[:-1], self.length - self.rows)
        return starts

    @property
    def _is_tiled(self) -> bool:
        """Whether the shards cover the items with no overlap."""
        return self.rows * len(self.devices) == self.length

    def bounds(self, by_group: bool) -> np.ndarray:
        """Return, for each device, the edges in its shard of all its items, or of each group."""
        first, last = self.first_groups[:-1, None], self.first_groups[1:, None]
        most = (last - first).max()
        groups = np.minimum(first + (np.arange(most + 1) if by_group else [0, most]), last)
        bounds: np.ndarray = self.group_edges[groups] - self._starts[:, None]
        return bounds.astype(np.int32 if self.rows < 2**30 else np.int64)

    def split(self, x: Any) -> Any:
        """Cut a traced array into shards, stacked along a new leading axis."""
        if self._is_tiled:
            return x.reshape(len(self.devices), self.rows, *x.shape[1:])
        return jax.vmap(lambda i: jax.lax.dynamic_slice_in_dim(x, i, self.rows))(self._starts)

    def place(self, x: Any, dtype: np.dtype[Any]) -> jax.Array:
        """Put a concrete array's shards on this process's devices, reading one at a time."""
        can_change = not isinstance(x, jax.Array)
        is_on_one_accelerator = hardware.is_on_accelerator(x) and len(x.devices()) == 1
        own, shards = set(meshes.local(self.devices)), []
        with jax.ensure_compile_time_eval():
            if is_on_one_accelerator:
                x = meshes.place(x, meshes.on_all(tuple(x.devices())))
            elif not isinstance(x, lazy.Rows):
                x = np.asarray(x)
            for index, device in enumerate(self.devices):
                if device in own:
                    shard = rows = self._shard(x, index)[None]
                    if can_change:
                        shard = host_arrays.aligned(rows.shape, dtype)
                        shard[...] = rows
                    shards.append(jax.device_put(shard, device))
        return meshes.stack(shards, self.devices)

    def _shard(self, x: Any, index: int) -> Any:
        return x[self._starts[index] : self._starts[index] + self.rows]

    def join(self, shards: Any) -> Any:
        """Undo `split`, dropping the rows in which shards overlap."""
        flat = shards.reshape(len(self.devices) * self.rows, *shards.shape[2:])
        if self._is_tiled:
            return flat
        items = jnp.arange(self.length)
        shifts = jnp.asarray(np.arange(len(self.devices)) * self.rows - self._starts)
        return flat[items + shifts[jnp.searchsorted(self._edges[1:], items, side="right")]]


@dataclasses.dataclass(frozen=True)
class PerProcessLayout(Layout):
    """A layout in which each process's devices hold the items that it supplied to `place`."""

    counts: tuple[int, ...]
    """The number of items on each device."""

    @property
    def num_groups(self) -> int:
        each = max(1, min(_MAX_GROUPS // len(self.devices), min(self.counts)))
        return each * len(self.devices)

    @functools.cached_property
    def group_edges(self) -> np.ndarray:
        each, counts = self.num_groups // len(self.devices), np.array(self.counts)[:, None]
        starts = np.cumsum(counts)[:, None] - counts + np.arange(each) * counts // each
        return np.append(starts, self.length)

    @functools.cached_property
    def rows(self) -> int:
        return max(self.counts)

    @property
    def _starts(self) -> np.ndarray:
        return self._edges[:-1]

    def _shard(self, x: Any, index: int) -> Any:
        if not len(x):  # no step of the loop will read it
            return np.zeros((self.rows, *x.shape[1:]), x.dtype)
        first = self._starts[self.devices.index(meshes.local(self.devices)[0])]
        rows: np.ndarray = self._starts[index] - first + np.arange(self.rows)
        return x.take(rows, axis=0, mode="clip")


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["_shards"], meta_fields=["_layout", "_order"]
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sharded:
    """Items that `jaxrig.shard` has divided among the devices. It is a pytree, and has a `len`."""

    _shards: Any
    _layout: Layout
    _order: KeyOrder = ()

    def __len__(self) -> int:
        return self._layout.length

    def __repr__(self) -> str:
        return f"Sharded({len(self)} items on {len(self._layout.devices)} devices)"

    def gather(self) -> PyTree:
        """Bring the items together again. In a cluster, every process must call this.

        Returns:
            A copy of the array or pytree that was given to `shard`.

        Examples:
            >>> jaxrig.shard(jnp.arange(5)).gather().tolist()
            [0, 1, 2, 3, 4]
        """
        fork.refuse_if_forked()
        if any(map(_is_partly_elsewhere, jax.tree.leaves(self._shards))):
            agreement.check_same_call("gather", None)
        whole = jax.tree.map(lambda x: self._layout.join(_local_copy(x)), self._shards)
        return equinox_modules.reveal(self._in_order(whole))

    def _in_order(self, tree: PyTree) -> PyTree:
        return key_order.restore(tree, self._order)


def _is_partly_elsewhere(x: Any) -> bool:
    return not (isinstance(x, jax.core.Tracer) or x.is_fully_addressable)


def _local_copy(x: Any) -> Any:
    """Return a local copy of a whole array, by a collective if it spans processes."""
    if not _is_partly_elsewhere(x):
        return x
    with jax.core.eval_context():
        return meshes.all_gather(x).addressable_data(0)


def cluster_layout(
    call: str, length: int, own: Sequence[Device], *, per_process: bool = False, **terms: Any
) -> Layout:
    """Check that all processes are making this call, and lay its items over all their devices."""
    offers = agreement.check_same_call(call, [length, [device.id for device in own]], **terms)
    by_id = {device.id: device for device in jax.devices(own[0].platform)}
    devices = tuple(by_id[number] for _, ids in offers for number in ids)
    _connect(devices)
    if not per_process:
        return Layout(length, devices)
    counts = [(count + i) // len(ids) for count, ids in offers for i in range(len(ids))]
    return PerProcessLayout(sum(counts), devices, tuple(counts))


@cached
def _connect(devices: tuple[Device, ...]) -> None:
    """Run the devices' first collective now, while the processes are in step from a barrier.

    The first one waits only 30 s for a late process.
    """
    with jax.core.eval_context():
        rows = meshes.place(np.zeros(len(devices), np.int32), meshes.row_sharded(devices))
        meshes.all_gather(rows).block_until_ready()
