"""The loop of `looping` as a JAX primitive, whose derivatives and `vmap` are such loops too.

Each rule transforms the kernel, on one batch and outside the mesh. So a derivative stores nothing
per item, is held to the memory bound, is summed in the same order as the value, and works with
third-party rules that fail under `shard_map`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.extend
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from jaxrig._parallel import looping, rules
from jaxrig._parallel.inputs import Array
from jaxrig._parallel.looping import Kernel, LoopPlan, Results

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Loop:
    kernel: Kernel
    plan: LoopPlan
    num_windows: int
    num_stacked: int


loop_p = Primitive("jaxrig_loop")
loop_p.multiple_results = True


def loop(kernel: Kernel, plan: LoopPlan, windows: list[Array], common: list[Array]) -> Results:
    """The windows and the stacked results have the shape (devices, rows, ...)."""
    types = (
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, xs)]
        for xs in (windows, common)
    )
    call_jaxpr, num_stacked = looping.trace(kernel, plan, *types)
    spec = _Loop(kernel, plan, len(windows), num_stacked)
    return _split(loop_p.bind(*windows, *common, call_jaxpr=call_jaxpr, spec=spec), num_stacked)


def _split(xs: Sequence[T], count: int) -> tuple[list[T], list[T]]:
    return list(xs[:count]), list(xs[count:])


def _pick(xs: Sequence[T], flags: Sequence[bool]) -> list[T]:
    return [x for x, flag in zip(xs, flags, strict=True) if flag]


def _merge(flags: Sequence[bool], if_true: Sequence[Any], otherwise: Sequence[Any]) -> list[Any]:
    sources = {True: iter(if_true), False: iter(otherwise)}
    return [next(sources[flag]) for flag in flags]


def _not(flags: Sequence[bool]) -> list[bool]:
    return [not flag for flag in flags]


def _call(*operands: Array, call_jaxpr: ClosedJaxpr, spec: _Loop) -> list[Array]:
    results: list[Array] = jax.extend.core.jaxpr_as_fun(call_jaxpr)(*operands)
    return results


def _as_function_of(
    kernel: Kernel, mask: Array, num_windows: int, free: list[bool], fixed: list[Array]
) -> Any:
    """The kernel as a flat function of the operands that are flagged, the rest being fixed."""

    def function(*values: Array) -> list[Array]:
        stacked, summed = kernel(mask, *_split(_merge(free, values, fixed), num_windows))
        return [*stacked, *summed]

    return function


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, call_jaxpr: ClosedJaxpr, spec: _Loop
) -> Any:
    moves = [not isinstance(t, ad.Zero) for t in tangents]
    if (by_gradient := _jvp_by_gradient(primals, tangents, moves, call_jaxpr, spec)) is not None:
        return by_gradient
    is_inexact = [bool(jnp.issubdtype(y.dtype, jnp.inexact)) for y in call_jaxpr.out_avals]
    windows, common = _split(primals, spec.num_windows)
    window_dots, common_dots = _split(_pick(tangents, moves), sum(moves[: spec.num_windows]))
    num_common = len(common)

    def kernel(mask: Array, batch: list[Array], common: list[Array]) -> Results:
        batch, batch_dots = _split(batch, spec.num_windows)
        common, dots = _split(common, num_common)
        values = [*batch, *common]
        function = _as_function_of(
            spec.kernel, mask, spec.num_windows, moves, _pick(values, _not(moves))
        )
        _, result_dots = jax.jvp(function, _pick(values, moves), [*batch_dots, *dots])
        return _split(_pick(result_dots, is_inexact), sum(is_inexact[: spec.num_stacked]))

    results = loop_p.bind(*primals, call_jaxpr=call_jaxpr, spec=spec)
    stacked, summed = loop(kernel, spec.plan, windows + window_dots, common + common_dots)
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in _pick(results, _not(is_inexact))]
    return results, _merge(is_inexact, stacked + summed, zeros)


def _jvp_by_gradient(
    primals: Sequence[Array],
    tangents: Sequence[Array],
    moves: list[bool],
    call_jaxpr: ClosedJaxpr,
    spec: _Loop,
) -> Any:
    """For a likelihood, one real sum, get the value and the gradient in one pass over the data."""
    types = [*call_jaxpr.out_avals, *_pick(call_jaxpr.in_avals, moves)]
    is_one_number = [y.shape for y in call_jaxpr.out_avals] == [()]
    is_real = all(jnp.issubdtype(x.dtype, jnp.floating) for x in types)
    if not (is_one_number and is_real) or any(moves[: spec.num_windows]):
        return None

    def kernel(mask: Array, batch: list[Array], common: list[Array]) -> Results:
        values = [*batch, *common]
        function = _as_function_of(
            spec.kernel, mask, spec.num_windows, moves, _pick(values, _not(moves))
        )
        value, gradient = jax.value_and_grad(lambda free: function(*free)[0])(_pick(values, moves))
        return [], [value, *gradient]

    try:
        _, (value, *gradient) = loop(kernel, spec.plan, *_split(primals, spec.num_windows))
    except (ValueError, NotImplementedError):  # such as a while_loop, which has only forward mode
        return None
    terms = [
        (g * t).sum().astype(value.dtype)
        for g, t in zip(gradient, _pick(tangents, moves), strict=True)
    ]
    return [value], [sum(terms[1:], terms[0])]


def _transpose(
    cotangents: Sequence[Array], *operands: Array, call_jaxpr: ClosedJaxpr, spec: _Loop
) -> Any:
    is_linear = [ad.is_undefined_primal(x) for x in operands]
    num_linear_windows = sum(is_linear[: spec.num_windows])
    windows, common = _split(
        _pick(operands, _not(is_linear)), spec.num_windows - num_linear_windows
    )
    stacked_bars, summed_bars = _split(
        list(map(ad.instantiate_zeros, cotangents)), spec.num_stacked
    )
    num_windows, num_common = len(windows), len(common)
    linear_windows, linear_common = _split(
        _pick(call_jaxpr.in_avals, is_linear), num_linear_windows
    )

    def kernel(mask: Array, batch: list[Array], common: list[Array]) -> Results:
        batch, batch_bars = _split(batch, num_windows)
        common, bars = _split(common, num_common)
        function = _as_function_of(spec.kernel, mask, spec.num_windows, is_linear, batch + common)
        types = [jax.ShapeDtypeStruct((len(mask), *x.shape[2:]), x.dtype) for x in linear_windows]
        types += [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in linear_common]
        return _split(jax.linear_transpose(function, *types)(batch_bars + bars), num_linear_windows)

    stacked, summed = loop(kernel, spec.plan, windows + stacked_bars, common + summed_bars)
    return _merge(is_linear, stacked + summed, [None] * len(operands))


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, call_jaxpr: ClosedJaxpr, spec: _Loop
) -> Any:
    """The new axis goes inside each item, and first in the common values and the sums."""
    homes = [2] * spec.num_windows + [0] * (len(operands) - spec.num_windows)
    moved = [
        x if axis is None else jnp.moveaxis(x, axis, home)
        for x, axis, home in zip(operands, axes, homes, strict=True)
    ]
    window_axes, common_axes = _split(axes, spec.num_windows)
    in_axes = (
        None,
        [None if a is None else 1 for a in window_axes],
        [None if a is None else 0 for a in common_axes],
    )
    width = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)

    plan = spec.plan
    if not plan.is_batch_size_given:
        plan = dataclasses.replace(
            plan, batch_size=rules.round_down(plan.batch_size / max(width, 1))
        )
    kernel = jax.vmap(spec.kernel, in_axes, out_axes=(1, 0))
    stacked, summed = loop(kernel, plan, *_split(moved, spec.num_windows))
    return stacked + summed, [2] * len(stacked) + [0] * len(summed)


loop_p.def_impl(_call)
loop_p.def_effectful_abstract_eval(
    lambda *_, call_jaxpr, spec: (call_jaxpr.out_avals, call_jaxpr.effects)
)
mlir.register_lowering(loop_p, mlir.lower_fun(_call))
ad.primitive_jvps[loop_p] = _jvp
ad.primitive_transposes[loop_p] = _transpose
batching.primitive_batchers[loop_p] = _batch
