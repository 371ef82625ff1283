"""A kernel as a JAX primitive, which is given to Triton or to XLA only when it is lowered.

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

from jaxrig.kernels import _batches, _choosing, _launching
from jaxrig.kernels._choosing import Route
from jaxrig.kernels._problem import Problem, of_some
from jaxrig.kernels._targets import Target

_kernel_p = Primitive("jaxrig_kernel")
_kernel_p.multiple_results = True


def bind(problem: Problem, route: Route, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    arrays = _varying_alike(arrays)
    call_jaxpr = jax.make_jaxpr(problem.reference)(*arrays)
    return list(_kernel_p.bind(*arrays, call_jaxpr=call_jaxpr, problem=problem, route=route))


def compile_all(jaxpr: Jaxpr, target: Target) -> list[dict[str, Any]]:
    compiled = []
    for params in _launching.params_in(jaxpr, _kernel_p):
        from jaxrig.kernels._triton.compiled import stages

        launches = params["problem"].launches(params["route"].is_timed)
        compiled += [stages(target, launch) for launch in launches]
    return compiled


def _varying_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, the slope of a replicated argument would be a sum over the devices."""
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
    problem: Problem,
    route: Route,
) -> Any:
    """By the kernel's slopes where they suffice, and otherwise by the reference."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    if not problem.has_slopes and moving.keys() <= set(problem.kernel.slopes):
        results = bind(dataclasses.replace(problem, has_slopes=True), route, primals)
        return results[:1], [problem.tangent(results, moving)]
    _, dots = jax.jvp(*of_some(problem.reference, primals, list(moving)), list(moving.values()))
    results = _kernel_p.bind(*primals, call_jaxpr=call_jaxpr, problem=problem, route=route)
    return results, [
        dot if jnp.issubdtype(y.dtype, jnp.inexact) else ad.Zero(jax.typeof(y).to_tangent_aval())
        for y, dot in zip(results, dots, strict=True)
    ]


def _batch(arrays: Any, axes: Any, *, problem: Problem, route: Route, **_: Any) -> Any:
    arrays = _batches.with_leading_axis(arrays, axes)
    problem = dataclasses.replace(problem, types=_batches.types_of(arrays), depth=problem.depth + 1)
    results = bind(problem, route, arrays)
    return results, [0] * len(results)


def _lower(
    platform: str | None,
    context: Any,
    *values: Any,
    call_jaxpr: ClosedJaxpr,
    problem: Problem,
    route: Route,
) -> Any:
    is_empty = any(x.size == 0 for x in problem.types)
    chosen = None if is_empty else _choosing.choose(problem, route, platform, _is_split(context))
    if chosen is None:
        return mlir.lower_fun(jax.extend.core.jaxpr_as_fun(call_jaxpr))(context, *values)
    # A launch knows nothing of meshes, which are part of these types.
    plain = [jax.core.ShapedArray(x.shape, x.dtype) for x in problem.types]
    return mlir.lower_fun(chosen)(context.replace(avals_in=plain), *values)


def _is_split(context: Any) -> bool:
    """Whether XLA will partition the program over devices, as it cannot a Triton kernel."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1) > 1


_kernel_p.def_impl(functools.partial(xla.apply_primitive, _kernel_p))
_kernel_p.def_abstract_eval(lambda *_, call_jaxpr, **__: call_jaxpr.out_avals)
ad.primitive_jvps[_kernel_p] = _jvp
batching.primitive_batchers[_kernel_p] = _batch
for _platform in (None, "cpu", "cuda", "rocm"):
    mlir.register_lowering(_kernel_p, functools.partial(_lower, _platform), platform=_platform)
