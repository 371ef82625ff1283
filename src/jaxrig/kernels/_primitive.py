"""The JAX primitive for a kernel, which chooses between Triton and XLA only when it is lowered.

By then the platform, the batch and the derivatives wanted are all known. The primitive carries the
reference's jaxpr, which gives its types and lets `map` see its cost and what it computes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxrig._jaxpr.traversal import equations
from jaxrig._support import jax_internals
from jaxrig._triton import launches
from jaxrig._triton.launches import GpuType
from jaxrig.kernels import _choice
from jaxrig.kernels._choice import Request
from jaxrig.kernels._instance import Instance, with_free_arguments

_kernel_p = Primitive("jaxrig_kernel")
_kernel_p.multiple_results = True


def bind(instance: Instance, request: Request, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    arrays = _match_varying_axes(arrays)
    call_jaxpr = jax.make_jaxpr(instance.reference)(*arrays)
    return list(_kernel_p.bind(*arrays, call_jaxpr=call_jaxpr, instance=instance, request=request))


def compile_all(jaxpr: Jaxpr, target: GpuType) -> list[dict[str, Any]]:
    """Compile each Triton launch in a jaxpr for the target, and return the code of each."""
    planned = launches.find_launches(jaxpr)  # generated kernels launch directly
    for params in (eqn.params for eqn in equations(jaxpr) if eqn.primitive is _kernel_p):
        planned += params["instance"].launches(params["request"].is_timed)
    if not planned:
        return []
    from jaxrig._triton.compiler import stages

    return [stages(target, launch) for launch in planned]


def _match_varying_axes(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Make all arrays vary over the same mesh axes under `shard_map`.

    Otherwise the slope of a replicated argument would be summed over the devices.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - axes, key=str)) for axes in varying]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(arrays, missing, strict=True)
    ]


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    call_jaxpr: ClosedJaxpr,
    instance: Instance,
    request: Request,
) -> Any:
    """Differentiate with the kernel's own slopes if they suffice, or else with the reference."""
    nonzero = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    if not instance.has_slopes and nonzero.keys() <= set(instance.kernel.slopes):
        results = bind(dataclasses.replace(instance, has_slopes=True), request, primals)
        return results[:1], [instance.tangent(results, nonzero)]
    function, free = with_free_arguments(instance.reference, primals, list(nonzero))
    _, dots = jax.jvp(function, free, list(nonzero.values()))
    results = _kernel_p.bind(*primals, call_jaxpr=call_jaxpr, instance=instance, request=request)
    return results, [
        dot if jnp.issubdtype(y.dtype, jnp.inexact) else ad.Zero(jax.typeof(y).to_tangent_aval())
        for y, dot in zip(results, dots, strict=True)
    ]


def _batch(arrays: Any, axes: Any, *, instance: Instance, request: Request, **_: Any) -> Any:
    arrays = launches.with_leading_axis(arrays, axes)
    instance = dataclasses.replace(
        instance, types=launches.types_of(arrays), depth=instance.depth + 1
    )
    results = bind(instance, request, arrays)
    return results, [0] * len(results)


def _lower(
    platform: str | None,
    context: Any,
    *values: Any,
    call_jaxpr: ClosedJaxpr,
    instance: Instance,
    request: Request,
) -> Any:
    is_empty, is_partitioned = any(x.size == 0 for x in instance.types), _is_partitioned(context)
    chosen = None if is_empty else _choice.choose(instance, request, platform, is_partitioned)
    if chosen is None:
        return mlir.lower_fun(_reference)(context, *values, call_jaxpr=call_jaxpr)
    # The input types name a mesh, which a launch cannot take.
    plain = [jax.core.ShapedArray(x.shape, x.dtype) for x in instance.types]
    return mlir.lower_fun(chosen)(context.replace(avals_in=plain), *values)


def _reference(*arrays: jax.Array, call_jaxpr: ClosedJaxpr, **_: Any) -> Any:
    return jax.extend.core.jaxpr_as_fun(call_jaxpr)(*arrays)


def _is_partitioned(context: Any) -> bool:
    """Return whether XLA will partition the program, which it cannot do to a Triton kernel."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1) > 1


_kernel_p.def_impl(functools.partial(xla.apply_primitive, _kernel_p))
_kernel_p.def_abstract_eval(lambda *_, call_jaxpr, **__: call_jaxpr.out_avals)
ad.primitive_jvps[_kernel_p] = _jvp
batching.primitive_batchers[_kernel_p] = _batch
jax_internals.expand_when_lowered(_kernel_p)
jax_internals.checkify_as(_kernel_p, _reference)
for _platform in (None, "cpu", "cuda", "rocm"):
    mlir.register_lowering(_kernel_p, functools.partial(_lower, _platform), platform=_platform)
