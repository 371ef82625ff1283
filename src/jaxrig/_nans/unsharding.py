"""Runs a sharded program on one device, where every value of it can be looked at."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxrig import _versions

_PLACEMENTS = frozenset(
    (
        "copy",
        "device_put",
        "jaxrig_borrow",
        "optimization_barrier",
        "pvary",
        "reshard",
        "sharding_constraint",
        "stage",
    )
)


def gathered(x: Any) -> Any:
    """An array that no longer knows of devices. Python's numbers keep their weak types."""
    if not isinstance(x, jax.Array) or (not x.committed and len(x.devices()) == 1):
        return x
    if not x.is_fully_addressable:  # every process of the cluster is here too
        mesh = x.sharding.mesh  # type: ignore[attr-defined]
        with jax.core.eval_context():
            x = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))(x)
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            bits = jax.device_put(np.asarray(jax.random.key_data(x)))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(x))
    return np.asarray(x)


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Apply a first-order equation, without what it says of shardings."""
    name = eqn.primitive.name
    params = {k: None if k in ("sharding", "out_sharding") else v for k, v in eqn.params.items()}
    if name in _PLACEMENTS:
        return operands
    if name == "psum_invariant":
        return [lax.psum(x, params["axes"]) for x in operands]
    results = eqn.primitive.bind(*operands, **params)
    return results if eqn.primitive.multiple_results else [results]


def as_vmap(
    params: Mapping[str, Any], body: Callable[..., Any], operands: Sequence[Any]
) -> list[Any]:
    """A `shard_map`, with a leading axis and a named `vmap` for each axis of its mesh."""
    manual = _versions.manual_axes(params)
    sizes = {name: size for name, size in params["mesh"].shape.items() if name in manual}
    for name, size in reversed(sizes.items()):
        body = jax.vmap(body, axis_name=name, axis_size=size)
    blocks = (_cut(x, spec, sizes) for x, spec in zip(operands, params["in_specs"], strict=True))
    results = zip(body(*blocks), params["out_specs"], strict=True)
    return [_join(y, spec, sizes) for y, spec in results]


def _labels(spec: Any, ndim: int, sizes: Mapping[Any, int]) -> list[list[Any]]:
    """For each axis of an array, the mesh's axes that divide it, and last its own number."""
    entries = [*spec, *[None] * (ndim - len(spec))]
    names = (entry if isinstance(entry, tuple) else (entry,) for entry in entries)
    return [[*(n for n in entry if n in sizes), axis] for axis, entry in enumerate(names)]


def _cut(x: Any, spec: Any, sizes: Mapping[Any, int]) -> Any:
    groups = _labels(spec, np.ndim(x), sizes)
    block = [
        length // int(np.prod([sizes[name] for name in group[:-1]]))
        for length, group in zip(np.shape(x), groups, strict=True)
    ]
    lengths = {**sizes, **dict(enumerate(block))}
    labels = [label for group in groups for label in group]
    wanted = [label for label in lengths if label in labels]
    x = lax.reshape(x, [lengths[label] for label in labels])
    x = lax.transpose(x, [labels.index(label) for label in wanted])
    return lax.broadcast_in_dim(x, list(lengths.values()), list(map(list(lengths).index, wanted)))


def _join(y: Any, spec: Any, sizes: Mapping[Any, int]) -> Any:
    lengths = {**sizes, **dict(enumerate(y.shape[len(sizes) :]))}
    groups = _labels(spec, y.ndim - len(sizes), sizes)
    labels = [label for group in groups for label in group]
    for axis, name in reversed(list(enumerate(sizes))):
        if name not in labels:
            y = lax.index_in_dim(y, 0, axis, keepdims=False)
    kept = [label for label in lengths if label in labels]
    y = lax.transpose(y, list(map(kept.index, labels)))
    return lax.reshape(y, [int(np.prod([lengths[label] for label in group])) for group in groups])
