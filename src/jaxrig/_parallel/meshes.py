"""Places arrays on devices, and runs one function on several (SPMD) by `shard_map` or `pmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxrig._compile.executables import cached
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._inputs import key_order
from jaxrig._support import jax_internals, versions
from jaxrig._support.type_aliases import PyTree

DeviceFunction = Callable[[Any, Any], tuple[Any, Any]]
"""Maps a device's own inputs and the common inputs to its own results and the common results."""

AXIS = "jaxrig"

# Up to this size, sending an array with each call is quicker than placing it first.
_SMALL_BYTES = 2**14


def mesh(devices: tuple[Device, ...]) -> Mesh:
    # `jax.make_mesh` gives Explicit axes, and arrays sharded over those cannot even be sliced.
    return Mesh(np.array(devices), (AXIS,), (AxisType.Auto,))


@cached
def row_sharded(devices: tuple[Device, ...]) -> Sharding:
    """Return the sharding that splits an array's leading axis over the devices."""
    return NamedSharding(mesh(devices), PartitionSpec(AXIS))


@cached
def on_all(devices: tuple[Device, ...]) -> Sharding:
    """Return the sharding that gives each of the devices a whole copy of an array."""
    if len(devices) > 1:
        return NamedSharding(mesh(devices), PartitionSpec())
    single: Sharding = jax.sharding.make_single_device_sharding(devices[0])
    return single


def stack(rows: list[jax.Array], devices: tuple[Device, ...]) -> jax.Array:
    """Join this process's arrays of one row, each on its device, into one `row_sharded` array."""
    shape = (len(devices), *rows[0].shape[1:])
    return jax.make_array_from_single_device_arrays(shape, row_sharded(devices), rows)


def is_on_user_mesh(sharding: Sharding) -> bool:
    """Return whether a sharding is over a mesh that the user made, rather than one of jaxrig's."""
    return isinstance(sharding, NamedSharding) and sharding.mesh.axis_names not in ((), (AXIS,))


def place(x: Any, sharding: Sharding) -> Any:
    """Prepare an array for an executable that expects this sharding, moving it only if needed."""
    if isinstance(x, jax.Array) and x.sharding == sharding:
        return x
    if isinstance(x, jax.Array) and x.is_fully_replicated and not x.is_fully_addressable:
        x = x.addressable_data(0)
    if not sharding.is_fully_addressable:  # `device_put` would compare the processes' values
        indices = sharding.addressable_devices_indices_map(x.shape).items()
        parts = [jax.device_put(x[index], device) for device, index in indices]
        return jax.make_array_from_single_device_arrays(x.shape, sharding, parts)
    is_small = not isinstance(x, jax.Array) and x.nbytes <= _SMALL_BYTES
    return x if is_small else jax.device_put(x, sharding)


def name(device: Device) -> str:
    return f"{device.platform}:{device.id}"


def local(devices: tuple[Device, ...]) -> tuple[Device, ...]:
    """Return the devices that belong to this process."""
    return tuple(d for d in devices if d.process_index == d.client.process_index())


def spans_processes(devices: tuple[Device, ...]) -> bool:
    return len(local(devices)) < len(devices)


def uncommitted(x: Any, device: Device) -> jax.Array:
    """Put an array on the default `device`, uncommitted, so that it can follow other operands."""
    here = on_all((device,))
    if isinstance(x, jax.Array):
        x = place(x, here)
    result: jax.Array = jax_internals.uncommitted(x, _array_type(x.shape, x.dtype), here, device)
    return result


def on_device(tree: PyTree) -> PyTree:
    """Turn a pytree's NumPy leaves into uncommitted JAX arrays. The originals must not change."""
    home = hardware.default_devices()[0]
    return key_order.map_leaves(
        lambda x: uncommitted(x, home) if isinstance(x, np.ndarray | np.generic) else x, tree
    )


_array_type = cached(jax.core.ShapedArray)  # making one takes as long as placing a small array


def all_gather(x: jax.Array) -> jax.Array:
    """Return a sharded array replicated on each device of its mesh. This is a collective."""
    sharding: Any = x.sharding
    whole: jax.Array = jax.jit(_identity, out_shardings=sharding.update(spec=PartitionSpec()))(x)
    return whole


def _identity(x: jax.Array) -> jax.Array:
    return x  # named, so that `jit` finds it in its cache


def spread(fn: DeviceFunction, backend: str, devices: tuple[Device, ...] | int) -> DeviceFunction:
    """Return `fn` run on every device. Its own inputs and results gain a leading device axis.

    A count in place of `devices` gives an abstract mesh, which takes the devices of the enclosing
    program.
    """
    if not versions.EMPTY_SHARDS_CRASH:
        return _spread(fn, backend, devices)

    # Empty arrays are withheld from `shard_map`, and made again on each device.
    def without_empty_inputs(own: Any, common: Any) -> Any:
        def restore(skipped_axes: int, like: Any, x: Any) -> Any:
            return x if like.size else jax.lax.full(like.shape[skipped_axes:], 0, like.dtype)

        def on_device(own_part: Any, common_part: Any) -> Any:
            own_part = jax.tree.map(functools.partial(restore, 1), own, own_part)
            return fn(own_part, jax.tree.map(functools.partial(restore, 0), common, common_part))

        inputs = jax.tree.map(lambda x: x if x.size else None, (own, common))
        return _spread(on_device, backend, devices)(*inputs)

    return without_empty_inputs


def _spread(fn: DeviceFunction, backend: str, devices: tuple[Device, ...] | int) -> DeviceFunction:
    over: Mesh | AbstractMesh
    if isinstance(devices, int):
        over = AbstractMesh((devices,), (AXIS,), (AxisType.Auto,))
    elif backend == "pmap" and jax.process_count() == 1:  # in a cluster, pmap takes all processes
        return functools.partial(_through_pmap, fn, devices)
    else:
        over = mesh(devices)

    def on_row(own: Any, common: Any) -> tuple[Any, Any]:
        own_results, common_results = fn(jax.tree.map(lambda x: x[0], own), common)
        return jax.tree.map(lambda y: y[None], own_results), common_results

    specs = (PartitionSpec(AXIS), PartitionSpec())
    # `check_vma` would refuse any loop whose carry starts as a constant.
    return jax.shard_map(on_row, mesh=over, in_specs=specs, out_specs=specs, check_vma=False)


def _through_pmap(fn: DeviceFunction, devices: tuple[Device, ...], own: Any, common: Any) -> Any:
    # Flat, because pmap misreads `in_axes=(0, None)` for pytrees that have two leaves in all.
    leaves, structure = jax.tree.flatten((own, common))
    axes = (0,) * len(jax.tree.leaves(own)) + (None,) * len(jax.tree.leaves(common))

    def flat_fn(*leaves: Any) -> Any:
        return fn(*jax.tree.unflatten(structure, leaves))

    return jax.pmap(flat_fn, AXIS, in_axes=axes, out_axes=(0, None), devices=devices)(*leaves)
