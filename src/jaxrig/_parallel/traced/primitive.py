"""The loop over batches as a JAX primitive, whose derivatives and `vmap` are such loops too.

Each rule transforms the loop's body, on one batch and outside the mesh. So a derivative stores
nothing per item, is held to the memory bound, is summed in the same order as the value, and works
with third-party rules that fail under `shard_map`.

A name that ends in `dots` holds tangents, and one that ends in `bars` holds cotangents.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.extend
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from jaxrig._jaxpr import cost
from jaxrig._parallel.planning import sizes
from jaxrig._parallel.traced import loop, placement
from jaxrig._parallel.traced.loop import Loop, LoopBody, LoopOptions, Results
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array

T = TypeVar("T")

_NO_REVERSE_MODE = (ValueError, NotImplementedError)  # what JAX raises, as for a `while_loop`


loop_p = Primitive("jaxrig_loop")
loop_p.multiple_results = True


def bind(
    body: LoopBody,
    options: LoopOptions,
    shards: list[Array],
    consts: list[Array],
    to_transpose: LoopBody | None = None,
) -> Results:
    """Apply the primitive. Shards and stacked results have the shape (devices, rows, ...)."""
    types = [
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, xs)]
        for xs in (shards, consts)
    ]
    spec = dataclasses.replace(loop.trace(body, options, *types), to_transpose=to_transpose)
    # JAX takes a program's devices from the meshes in its jaxpr, so only a pinned loop shows one.
    num_devices = len(options.layout.devices) if options.is_pinned else 1
    call_jaxpr = jax.make_jaxpr(functools.partial(spec.run, num_devices))(*types)
    if spec.devices and not options.is_pinned:
        placement.offer_devices_to_programs()
    return _split(loop_p.bind(*shards, *consts, call_jaxpr=call_jaxpr, spec=spec), spec.num_stacked)


def _split(xs: Sequence[T], count: int) -> tuple[list[T], list[T]]:
    return list(xs[:count]), list(xs[count:])


def _pick(xs: Sequence[T], flags: Sequence[bool]) -> list[T]:
    return [x for x, flag in zip(xs, flags, strict=True) if flag]


def _merge(flags: Sequence[bool], if_true: Sequence[Any], otherwise: Sequence[Any]) -> list[Any]:
    sources = {True: iter(if_true), False: iter(otherwise)}
    return [next(sources[flag]) for flag in flags]


def _partition(xs: Sequence[T], flags: Sequence[bool]) -> tuple[list[T], list[T]]:
    """Return the elements whose flag is false, and those whose flag is true."""
    return _pick(xs, [not flag for flag in flags]), _pick(xs, flags)


def _call(*operands: Array, call_jaxpr: ClosedJaxpr, spec: Loop) -> list[Array]:
    results: list[Array] = jax.extend.core.jaxpr_as_fun(call_jaxpr)(*operands)
    return results


def _on_devices(num_devices: int, *operands: Array, spec: Loop, **_: Any) -> list[Array]:
    stacked, summed = spec.run(num_devices, *_split(operands, spec.num_shards))
    return stacked + summed


def _lower(context: Any, *values: Any, **params: Any) -> Any:
    """Lower the loop, spread over as many devices as the enclosing program turns out to have."""
    # Inside a `shard_map`, the context has no count of devices.
    num_devices = getattr(context.module_context.axis_context, "num_devices", 1)
    is_as_traced = params["spec"].options.is_pinned or num_devices == 1
    function = _call if is_as_traced else functools.partial(_on_devices, num_devices)
    return mlir.lower_fun(function)(context, *values, **params)


def _as_function_of(
    body: LoopBody, mask: Array, num_shards: int, free: list[bool], fixed: list[Array]
) -> Any:
    """Return the body as a flat function of the `free` operands, with the rest `fixed`."""

    def function(*values: Array) -> list[Array]:
        stacked, summed = body(mask, *_split(_merge(free, values, fixed), num_shards))
        return [*stacked, *summed]

    return function


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, call_jaxpr: ClosedJaxpr, spec: Loop
) -> Any:
    """Differentiate the loop in forward mode, by a second loop over the body's JVP.

    A scalar sum that is differentiated only by its constants, such as a log-likelihood, instead
    takes its value and gradient in one loop. Its tangent is the gradient times the constants'
    tangents, which reverse mode then transposes without another pass over the data.
    """
    has_tangent = [not isinstance(t, ad.Zero) for t in tangents]
    num_shard_dots = sum(has_tangent[: spec.num_shards])
    is_scalar_sum = _is_one_real_sum(call_jaxpr, has_tangent) and not num_shard_dots
    # A `custom_vjp` rule need not be linear, so it must be given the real cotangent, and not 1.
    has_own_vjp = "custom_vjp_call" in cost.estimate(call_jaxpr.jaxpr).primitives
    shards, consts = _split(primals, spec.num_shards)
    shard_dots, consts_dots = _split(_pick(tangents, has_tangent), num_shard_dots)
    with_gradient = _with_gradient(spec, has_tangent)
    if is_scalar_sum and not has_own_vjp:
        with contextlib.suppress(*_NO_REVERSE_MODE):  # value and gradient in one pass over the data
            _, (value, *gradient) = bind(with_gradient, spec.options, shards, consts)
            return [value], [_dot(gradient, consts_dots, value.dtype)]

    is_inexact = [bool(jnp.issubdtype(y.dtype, jnp.inexact)) for y in call_jaxpr.out_avals]
    num_consts = len(consts)

    def body(mask: Array, batch: list[Array], consts: list[Array]) -> Results:
        batch, batch_dots = _split(batch, spec.num_shards)
        consts, dots = _split(consts, num_consts)
        fixed, free = _partition([*batch, *consts], has_tangent)
        function = _as_function_of(spec.body, mask, spec.num_shards, has_tangent, fixed)
        _, result_dots = jax.jvp(function, free, [*batch_dots, *dots])
        return _split(_pick(result_dots, is_inexact), sum(is_inexact[: spec.num_stacked]))

    def by_gradient(mask: Array, batch: list[Array], consts: list[Array]) -> Results:
        consts, dots = _split(consts, num_consts)
        _, (value, *gradient) = with_gradient(mask, batch, consts)
        return [], [_dot(gradient, dots, value.dtype)]

    results = loop_p.bind(*primals, call_jaxpr=call_jaxpr, spec=spec)
    operands = shards + shard_dots, consts + consts_dots
    if is_scalar_sum and has_own_vjp:
        with contextlib.suppress(*_NO_REVERSE_MODE):  # a `custom_vjp` has no forward mode
            return results, bind(by_gradient, spec.options, *operands, to_transpose=body)[1]
    stacked, summed = bind(body, spec.options, *operands)
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in _partition(results, is_inexact)[0]]
    return results, _merge(is_inexact, stacked + summed, zeros)


def _is_one_real_sum(call_jaxpr: ClosedJaxpr, has_tangent: list[bool]) -> bool:
    types = [*call_jaxpr.out_avals, *_pick(call_jaxpr.in_avals, has_tangent)]
    is_real = all(jnp.issubdtype(x.dtype, jnp.floating) for x in types)
    return is_real and [y.shape for y in call_jaxpr.out_avals] == [()]


def _with_gradient(spec: Loop, has_tangent: list[bool]) -> LoopBody:
    """Return a body whose sums are the one sum of `spec`, and then its gradient."""

    def body(mask: Array, batch: list[Array], consts: list[Array]) -> Results:
        fixed, free = _partition([*batch, *consts], has_tangent)
        function = _as_function_of(spec.body, mask, spec.num_shards, has_tangent, fixed)
        value, gradient = jax.value_and_grad(lambda free: function(*free)[0])(free)
        return [], [value, *gradient]

    return body


def _dot(gradient: Sequence[Array], tangents: Sequence[Array], dtype: Any) -> Array:
    terms = [(g * t).sum().astype(dtype) for g, t in zip(gradient, tangents, strict=True)]
    return sum(terms[1:], terms[0])


def _transpose(
    cotangents: Sequence[Array], *operands: Array, call_jaxpr: ClosedJaxpr, spec: Loop
) -> Any:
    """Transpose a linear loop, by a loop over the transpose of its body.

    A shard's cotangent is a stacked result, and a constant's cotangent is a sum.
    """
    is_linear = [ad.is_undefined_primal(x) for x in operands]
    num_linear_shards = sum(is_linear[: spec.num_shards])
    known, _ = _partition(operands, is_linear)
    shards, consts = _split(known, spec.num_shards - num_linear_shards)
    stacked_bars, summed_bars = _split(
        list(map(ad.instantiate_zeros, cotangents)), spec.num_stacked
    )
    num_shards, num_consts = len(shards), len(consts)
    linear_shards, linear_consts = _split(_pick(call_jaxpr.in_avals, is_linear), num_linear_shards)

    def body(mask: Array, batch: list[Array], consts: list[Array]) -> Results:
        batch, batch_bars = _split(batch, num_shards)
        consts, bars = _split(consts, num_consts)
        linear = spec.to_transpose or spec.body
        function = _as_function_of(linear, mask, spec.num_shards, is_linear, batch + consts)
        types = [jax.ShapeDtypeStruct((len(mask), *x.shape[2:]), x.dtype) for x in linear_shards]
        types += [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in linear_consts]
        return _split(jax.linear_transpose(function, *types)(batch_bars + bars), num_linear_shards)

    stacked, summed = bind(body, spec.options, shards + stacked_bars, consts + summed_bars)
    return _merge(is_linear, stacked + summed, [None] * len(operands))


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, call_jaxpr: ClosedJaxpr, spec: Loop
) -> Any:
    """Vectorise the loop. The new axis goes inside each item, and first in constants and sums."""
    targets = [2] * spec.num_shards + [0] * (len(operands) - spec.num_shards)
    moved = [
        x if axis is None else jnp.moveaxis(x, axis, target)
        for x, axis, target in zip(operands, axes, targets, strict=True)
    ]
    shard_axes, consts_axes = _split(axes, spec.num_shards)
    in_axes = (
        None,
        [None if a is None else 1 for a in shard_axes],
        [None if a is None else 0 for a in consts_axes],
    )
    width = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)

    options = spec.options
    if not options.is_batch_size_given:
        options = dataclasses.replace(
            options, batch_size=sizes.scaled(options.batch_size, 1 / max(width, 1))
        )
    batched = functools.partial(jax.vmap, in_axes=in_axes, out_axes=(1, 0))
    to_transpose = spec.to_transpose and batched(spec.to_transpose)
    shards, consts = _split(moved, spec.num_shards)
    stacked, summed = bind(batched(spec.body), options, shards, consts, to_transpose)
    return stacked + summed, [2] * len(stacked) + [0] * len(summed)


loop_p.def_impl(_call)
jax_internals.expand_when_lowered(loop_p)
loop_p.def_effectful_abstract_eval(
    lambda *_, call_jaxpr, spec: (call_jaxpr.out_avals, call_jaxpr.effects)
)
mlir.register_lowering(loop_p, _lower)
jax_internals.checkify_as(loop_p, functools.partial(_on_devices, 1))
ad.primitive_jvps[loop_p] = _jvp
ad.primitive_transposes[loop_p] = _transpose
batching.primitive_batchers[loop_p] = _batch
