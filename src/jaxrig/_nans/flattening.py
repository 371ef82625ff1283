"""Retraces a jaxpr as first-order equations, `while` and `cond`, on one device.

Calls are inlined, a scan becomes a `while` and a `shard_map` becomes a `vmap`, so that every value
can be inspected. Each equation's origin goes in a table, and its index there is written into its
name stack as `@n`, which survives the retracing.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxrig._jaxpr.key_arrays import is_key_array
from jaxrig._jaxpr.source import Line
from jaxrig._jaxpr.traversal import CALLS, split_loop_operands, split_scan_operands, walk
from jaxrig._nans.origins import Origin
from jaxrig._support import versions
from jaxrig._support.type_aliases import Array

_UNKNOWN_ORIGIN = Origin()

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


@dataclasses.dataclass(frozen=True)
class Flat:
    """A flattened jaxpr, with the table of its equations' origins."""

    closed: ClosedJaxpr
    origins: list[Origin]

    def origin(self, eqn: JaxprEqn, otherwise: Origin = _UNKNOWN_ORIGIN) -> Origin:
        places = re.findall(r"@(\d+)", str(eqn.source_info.name_stack))
        return self.origins[int(places[-1])] if places else otherwise


def flatten(closed: ClosedJaxpr, inputs: Sequence[Array], site_lines: list[Line | None]) -> Flat:
    flat = _Flattener(lambda eqn, caller: caller.within(eqn, site_lines)).trace(closed, inputs)
    # Rewriting scans and `shard_map` has brought in calls and batched loops of its own.
    return _Flattener(flat.origin).trace(flat.closed, inputs)


class _Flattener:
    """One pass of flattening. `locate` gives an equation's origin from that of its caller."""

    def __init__(self, locate: Callable[[JaxprEqn, Origin], Origin]) -> None:
        self._locate = locate
        self._origins: list[Origin] = []

    def trace(self, closed: ClosedJaxpr, inputs: Sequence[Array]) -> Flat:
        flat = jax.make_jaxpr(functools.partial(self._call, closed, _UNKNOWN_ORIGIN))(*inputs)
        return Flat(flat, self._origins)

    def _call(self, callee: Any, caller: Origin, *inputs: Array) -> list[Array]:
        def apply(eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
            if not eqn.outvars:  # it only prints or records, and must not do so again
                return []
            origin = self._locate(eqn, caller)
            self._origins.append(origin)
            with jax.named_scope(f"@{len(self._origins) - 1}"):
                return self._apply(eqn, origin, operands)

        return walk(callee, inputs, apply, constant=lambda _, value: gathered(value))

    def _apply(self, eqn: JaxprEqn, origin: Origin, operands: list[Array]) -> Sequence[Array]:
        name, params = eqn.primitive.name, eqn.params

        def function(callee: Any, *bound: Array) -> Any:
            return functools.partial(self._call, callee, origin, *bound)

        results: Sequence[Array]
        if name in CALLS:
            results = function(params[CALLS[name].callee])(*operands)
        elif name == "custom_linear_solve":
            lengths = params["const_lengths"]
            consts = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            results = function(params["jaxprs"].solve)(*consts, *operands[sum(lengths) :])
        elif name == "call_hi_primitive":
            expand = functools.partial(eqn.primitive.to_lojax, **params)  # type: ignore[attr-defined,unused-ignore]
            results = function(jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars)))(*operands)
        elif name == "cond":
            results = lax.switch(
                operands[0], list(map(function, params["branches"])), *operands[1:]
            )
        elif name == "while":
            test_consts, body_consts, start = split_loop_operands(eqn, operands)
            test = function(params["cond_jaxpr"], *test_consts)
            body = function(params["body_jaxpr"], *body_consts)
            results = _while(lambda carry: test(*carry)[0], lambda carry: body(*carry), start)
        elif name == "scan":
            results = _scan(eqn, function(params["jaxpr"]), operands)
        elif name == "shard_map":
            results = as_vmap(params, function(params["jaxpr"]), operands)
        else:
            results = bind(eqn, operands)
        return results


def _while(test: Any, body: Any, start: list[Array]) -> list[Array]:
    """Run a `while` whose test may be batched by `vmap`. Finished lanes keep their carry."""

    def step(carry: list[Array]) -> list[Array]:
        running, stepped = test(carry), body(carry)
        if not np.ndim(running):
            return list(stepped)
        lanes = tuple(range(running.ndim))
        return [
            lax.select(lax.broadcast_in_dim(running, np.shape(new), lanes), new, old)
            for new, old in zip(stepped, carry, strict=True)
        ]

    def continues(carry: list[Array]) -> Array:
        running = test(carry)
        return lax.reduce_or(running, tuple(range(np.ndim(running))))

    return lax.while_loop(continues, step, start)


def _scan(eqn: JaxprEqn, body: Any, operands: list[Array]) -> list[Array]:
    """Run a `scan` as a `while`, with its stacked results in the carry."""
    consts, start, xs = split_scan_operands(eqn, operands)
    length, num_carry = eqn.params["length"], len(start)
    stacked: list[Any] = [var.aval for var in eqn.outvars[num_carry:]]
    blanks = [lax.full(aval.shape, 0, aval.dtype) for aval in stacked]
    if length == 0:
        return [*start, *blanks]

    def step(state: tuple[Array, list[Array], list[Array]]) -> Any:
        count, carry, ys = state
        i = np.int32(length - 1) - count if eqn.params["reverse"] else count
        results = body(*consts, *carry, *(lax.dynamic_index_in_dim(x, i, 0, False) for x in xs))
        news = zip(ys, results[num_carry:], strict=True)
        ys = [lax.dynamic_update_index_in_dim(y, new, i, 0) for y, new in news]
        return count + np.int32(1), results[:num_carry], ys

    _, carry, ys = lax.while_loop(
        lambda state: state[0] < length, step, (np.int32(0), start, blanks)
    )
    return [*carry, *ys]


def gathered(x: Any) -> Any:
    """Return an array that is committed to no device. Python's numbers keep their weak types."""
    if not isinstance(x, jax.Array) or (not x.committed and len(x.devices()) == 1):
        return x
    if not x.is_fully_addressable:  # a collective is safe: every process makes this call
        mesh = x.sharding.mesh  # type: ignore[attr-defined]
        with jax.core.eval_context():
            x = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))(x)
    if is_key_array(x):
        with jax.ensure_compile_time_eval():
            bits = jax.device_put(np.asarray(jax.random.key_data(x)))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(x))
    return np.asarray(x)


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Apply a first-order equation, ignoring its shardings."""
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
    """Run a `shard_map` on one device, with a named `vmap` for each axis of its mesh."""
    manual = versions.manual_axes(params)
    sizes = {name: size for name, size in params["mesh"].shape.items() if name in manual}
    for name, size in reversed(sizes.items()):
        body = jax.vmap(body, axis_name=name, axis_size=size)
    blocks = (
        _split_into_blocks(x, spec, sizes)
        for x, spec in zip(operands, params["in_specs"], strict=True)
    )
    results = zip(body(*blocks), params["out_specs"], strict=True)
    return [_join_blocks(y, spec, sizes) for y, spec in results]


def _axis_labels(spec: Any, ndim: int, sizes: Mapping[Any, int]) -> list[list[Any]]:
    """Return, for each axis of an array, the mesh's axes that divide it and then its own number."""
    entries = [*spec, *[None] * (ndim - len(spec))]
    names = (entry if isinstance(entry, tuple) else (entry,) for entry in entries)
    return [[*(n for n in entry if n in sizes), axis] for axis, entry in enumerate(names)]


def _split_into_blocks(x: Any, spec: Any, sizes: Mapping[Any, int]) -> Any:
    """Reshape an array into its shards, with one leading axis for each axis of the mesh."""
    groups = _axis_labels(spec, np.ndim(x), sizes)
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


def _join_blocks(y: Any, spec: Any, sizes: Mapping[Any, int]) -> Any:
    """Join shards into one array, as the inverse of `_split_into_blocks`."""
    lengths = {**sizes, **dict(enumerate(y.shape[len(sizes) :]))}
    groups = _axis_labels(spec, y.ndim - len(sizes), sizes)
    labels = [label for group in groups for label in group]
    for axis, name in reversed(list(enumerate(sizes))):
        if name not in labels:
            y = lax.index_in_dim(y, 0, axis, keepdims=False)
    kept = [label for label in lengths if label in labels]
    y = lax.transpose(y, list(map(kept.index, labels)))
    return lax.reshape(y, [int(np.prod([lengths[label] for label in group])) for group in groups])
