"""The two ways to run one function on several devices in step: `shard_map` and `pmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxrig._hardware.devices import Device
from jaxrig._parallel.inputs import PyTree

Kernel = Callable[[PyTree, PyTree], Any]

AXIS = "jaxrig"


def mesh_over(devices: tuple[Device, ...]) -> Mesh:
    # Not `jax.make_mesh`: the results of its Explicit axes refuse even to be sliced.
    return Mesh(np.array(devices), (AXIS,))


def spread(kernel: Kernel, backend: str, devices: tuple[Device, ...]) -> Kernel:
    """Turn `kernel(own, common)` into one whose `own` and results have a row for each device."""
    if backend == "pmap":
        return functools.partial(_through_pmap, kernel, devices)

    def on_row(own: PyTree, common: PyTree) -> PyTree:
        results = kernel(jax.tree.map(lambda x: x[0], own), common)
        return jax.tree.map(lambda y: y[None], results)

    return jax.shard_map(
        on_row,
        mesh=mesh_over(devices),
        in_specs=(PartitionSpec(AXIS), PartitionSpec()),
        out_specs=PartitionSpec(AXIS),
        check_vma=False,  # it would refuse any loop whose carry starts as a constant
    )


def _through_pmap(kernel: Kernel, devices: tuple[Device, ...], own: PyTree, common: PyTree) -> Any:
    # Flat, because pmap misreads `in_axes=(0, None)` for pytrees that have two leaves in all.
    leaves, structure = jax.tree.flatten((own, common))
    axes = (0,) * len(jax.tree.leaves(own)) + (None,) * len(jax.tree.leaves(common))

    def flat_kernel(*leaves: Any) -> Any:
        return kernel(*structure.unflatten(leaves))

    return jax.pmap(flat_kernel, AXIS, in_axes=axes, devices=devices)(*leaves)
