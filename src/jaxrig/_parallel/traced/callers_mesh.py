"""Runs a job as plain `vmap` and `lax.map`, for a caller whose mesh or named axes reach `fn`.

JAX then makes each value's sharding over that mesh part of its type, so the function cannot move to
a mesh of jaxrig's. The items are divided over the caller's mesh instead, and XLA partitions the
program.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxrig._compile.backends import BatchFunction
from jaxrig._compile.program import Program
from jaxrig._jaxpr.traversal import equations
from jaxrig._parallel.inputs import Job
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array

Axes = tuple[Hashable, ...]
RowFunction = Callable[[list[Array]], list[Array]]


class Partition(NamedTuple):
    """The axes of the caller's mesh over which the items are divided."""

    mesh: Any
    axes: Axes

    @classmethod
    def of(cls, job: Job, program: Program, *, is_worth_spreading: bool) -> Self:
        """Use the axes over which the items are already sharded, and then any idle ones."""
        mesh, cost = _callers_mesh(program), program.cost
        if mesh.empty or cost.needs_batch_of_one or cost.is_foreign or cost.mesh_devices:
            return cls(mesh, ())
        given = cls(mesh, () if job.layout else _leading_axes(job.items))
        if not is_worth_spreading:
            return given
        idle = [name for name in _idle_axes(mesh, program) if name not in given.axes]
        wider = cls(mesh, (*given.axes, *idle))
        can_divide = job.length % wider.size == 0 if given.axes else job.length >= wider.size
        return wider if can_divide else given

    @property
    def size(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axes)

    def along(self, axes: Axes, x: Array) -> Array:
        """Shard an array's leading axis over these axes of the mesh."""
        if self.mesh.explicit_axes:
            spec = PartitionSpec(axes or None, *jax.typeof(x).sharding.spec[1:])
            return jax.sharding.reshard(x, NamedSharding(self.mesh, spec))
        if not axes:
            return x
        spec = PartitionSpec(axes, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))


def is_needed(program: Program) -> bool:
    """Return whether the caller has a mesh, set or in a value's type, or an axis that `fn` uses."""
    has_collectives = any(type(x).__name__ == "NamedAxisEffect" for x in program.source.effects)
    return has_collectives or not _callers_mesh(program).empty


def evaluate(
    on_batch: BatchFunction,
    partition: Partition,
    batch_size: int,
    is_sum: bool,
    items: list[Array],
    consts: list[Array],
) -> list[Array]:
    """Return the stacked results, with the types that `vmap` would give them, or their sums."""

    def step(batch: list[Array]) -> list[Array]:
        return [y.sum(0, keepdims=True) if is_sum else y for y in on_batch(batch, consts)]

    def in_batches(rows: list[Array]) -> list[Array]:
        count = max(1, len(rows[0]) // batch_size)
        size = min(batch_size, len(rows[0]))
        on_block = jax.checkpoint(step) if is_sum else step  # so a derivative stores no residuals
        parts = _in_blocks(functools.partial(jax.lax.map, on_block), on_block, count, size, rows)
        return list(map(jnp.concatenate, parts))

    def on_devices(shards: list[Array]) -> list[Array]:
        return jax.vmap(in_batches)([partition.along(partition.axes, x) for x in shards])

    given = _leading_axes(items)
    if partition.axes:
        size = len(items[0]) // partition.size
        try:
            parts = _in_blocks(on_devices, in_batches, partition.size, size, items)
        except Exception:  # JAX cannot type some operations, such as a gather, on further axes
            if partition.axes == given:
                raise
            return evaluate(
                on_batch, partition._replace(axes=given), batch_size, is_sum, items, consts
            )
    else:
        parts = [(y,) for y in in_batches([partition.along((), x) for x in items])]
    if is_sum:
        return [functools.reduce(jnp.add, (y.sum(0) for y in leaf)) for leaf in parts]
    return [jnp.concatenate([partition.along(given, y) for y in leaf]) for leaf in parts]


def _in_blocks(
    on_blocks: RowFunction, on_rest: RowFunction, count: int, size: int, rows: list[Array]
) -> list[tuple[Array, ...]]:
    """Return each leaf's results for `count` blocks of `size` rows, and for any remaining rows."""
    end = count * size
    has_rest = end < len(rows[0])
    blocks = [(x[:end] if has_rest else x).reshape(count, size, *x.shape[1:]) for x in rows]
    first = [jax.lax.collapse(y, 0, 2) for y in on_blocks(blocks)]
    rest = [on_rest([x[end:] for x in rows])] if has_rest else []
    return list(zip(first, *rest, strict=True))


def _callers_mesh(program: Program) -> Any:
    """Return the mesh that is set, or an explicit one from an input's type, or an empty one."""
    current = jax.sharding.get_abstract_mesh()
    if not current.empty:
        return current
    typed = (var.aval.sharding.mesh for var in program.source.invars)  # type: ignore[attr-defined]
    return next((mesh for mesh in typed if mesh.explicit_axes), current)


def _idle_axes(mesh: Any, program: Program) -> list[Hashable]:
    """Return the axes of the mesh that no value in `fn` and no enclosing `vmap` is sharded over."""
    taken = jax_internals.mesh_axes_under_vmap()
    if taken is None or "shard_map" in program.cost_with_prologue.primitives:
        return []
    source = program.source
    for var in (*source.invars, *(y for eqn in equations(source) for y in eqn.outvars)):
        if sharding := getattr(var.aval, "sharding", None):  # a token has none
            taken.update(jax.tree.leaves(tuple(sharding.spec)))
    return [name for name in mesh.explicit_axes or mesh.auto_axes if name not in taken]


def _leading_axes(items: list[Array]) -> Axes:
    """Return the explicit axes over which the items' leading axis is sharded."""
    specs = [jax.typeof(x).sharding.spec for x in items if isinstance(x, jax.Array)]
    return next((tuple(jax.tree.leaves(spec[0])) for spec in specs if spec[0]), ())
