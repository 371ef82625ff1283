"""Traces a jaxpr again as first-order equations, `while` and `cond`, on one device.

Calls are inlined, a scan becomes a `while` and a `shard_map` becomes a `vmap`. Each equation's
origin is kept in a table, and its place there travels in its name stack.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxrig._jaxpr.traversal import CALLS, Array, split_loop_operands, walk
from jaxrig._nans import unsharding
from jaxrig._nans.origins import Line, Origin

_NOWHERE = Origin()


@dataclasses.dataclass(frozen=True)
class Flat:
    closed: ClosedJaxpr
    origins: list[Origin]

    def origin(self, eqn: JaxprEqn, otherwise: Origin = _NOWHERE) -> Origin:
        places = re.findall(r"@(\d+)", str(eqn.source_info.name_stack))
        return self.origins[int(places[-1])] if places else otherwise


def flatten(closed: ClosedJaxpr, inputs: Sequence[Array], site_lines: list[Line | None]) -> Flat:
    flat = _Flattener(lambda eqn, caller: caller.within(eqn, site_lines)).trace(closed, inputs)
    # Rewriting scans and `shard_map` has brought in calls and batched loops of its own.
    return _Flattener(flat.origin).trace(flat.closed, inputs)


class _Flattener:
    def __init__(self, locate: Callable[[JaxprEqn, Origin], Origin]) -> None:
        self._locate = locate
        self._origins: list[Origin] = []

    def trace(self, closed: ClosedJaxpr, inputs: Sequence[Array]) -> Flat:
        flat = jax.make_jaxpr(functools.partial(self._call, closed, _NOWHERE))(*inputs)
        return Flat(flat, self._origins)

    def _call(self, callee: Any, caller: Origin, *inputs: Array) -> list[Array]:
        def apply(eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
            if not eqn.outvars:  # it only prints or records, and must not do so again
                return []
            origin = self._locate(eqn, caller)
            self._origins.append(origin)
            with jax.named_scope(f"@{len(self._origins) - 1}"):
                return self._apply(eqn, origin, operands)

        return walk(callee, inputs, apply, constant=lambda _, value: unsharding.gathered(value))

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
            for_test, for_body, start = split_loop_operands(eqn, operands)
            test = function(params["cond_jaxpr"], *for_test)
            body = function(params["body_jaxpr"], *for_body)
            results = _while(lambda carry: test(*carry)[0], lambda carry: body(*carry), start)
        elif name == "scan":
            results = _scan(eqn, function(params["jaxpr"]), operands)
        elif name == "shard_map":
            results = unsharding.as_vmap(params, function(params["jaxpr"]), operands)
        else:
            results = unsharding.bind(eqn, operands)
        return results


def _while(test: Any, body: Any, start: list[Array]) -> list[Array]:
    """Under `vmap` a test has an answer for each lane, and finished lanes keep their carry."""

    def step(carry: list[Array]) -> list[Array]:
        running, stepped = test(carry), body(carry)
        if not np.ndim(running):
            return list(stepped)
        lanes = tuple(range(running.ndim))
        return [
            lax.select(lax.broadcast_in_dim(running, np.shape(new), lanes), new, old)
            for new, old in zip(stepped, carry, strict=True)
        ]

    def goes_on(carry: list[Array]) -> Array:
        running = test(carry)
        return lax.reduce_or(running, tuple(range(np.ndim(running))))

    return lax.while_loop(goes_on, step, start)


def _scan(eqn: JaxprEqn, body: Any, operands: list[Array]) -> list[Array]:
    length, inner = eqn.params["length"], eqn.params["jaxpr"].jaxpr
    # JAX's releases count these in different parameters, but what is scanned has an extra axis.
    num_carry = _count_same_rank(eqn.outvars, inner.outvars)
    num_fixed = _count_same_rank(eqn.invars, inner.invars)
    consts, xs = operands[: num_fixed - num_carry], operands[num_fixed:]
    start = operands[num_fixed - num_carry : num_fixed]
    blanks = [_blank(var.aval) for var in eqn.outvars[num_carry:]]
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


def _count_same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))


def _blank(aval: Any) -> Array:
    return lax.full(aval.shape, 0, aval.dtype)
