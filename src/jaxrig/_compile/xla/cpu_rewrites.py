"""Rewrites of a jaxpr that avoid slow paths of XLA's CPU compiler, under `compiler_tuning`.

The main one concerns a float64 `sin` or `cos`, for which XLA calls the C library one element at a
time. The replacements evaluate the kernel program's polynomial, which XLA vectorises. They are
within two units in the last place, and treat zeros, infinities and NaNs as `lax` does.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir

from jaxrig._compile.kernel.functions.coefficients import SHORT_HALF_PI
from jaxrig._compile.kernel.functions.trigonometric import sinusoid
from jaxrig._compile.kernel.graph import Graph, Node
from jaxrig._jaxpr.traversal import optimization_barrier, rewrite
from jaxrig._support import jax_internals, versions

_MIN_STORED_ELEMENTS = 256
_HIGHEST = (lax.Precision.HIGHEST,) * 2

# XLA does not promise to fuse a product with a sum. Below this angle, the products that reduce it
# by `SHORT_HALF_PI` are exact either way.
_LARGEST_ANGLE = 2.0**20
# Below this size, checking for larger angles costs more than SIMD saves.
_MIN_ELEMENTS = 32
# From this size XLA can hand a whole sum to a library that is faster still.
_LIBRARY_FUSION_ELEMENTS = 4096

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(lax, op) for op in ("abs", "add", "mul", "lt", "select", "shift_left")},
    "and": operator.and_,
    "xor": operator.xor,
    "fma": lambda a, b, c: a * b + c,
    "rint": functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
}


def apply(jaxpr: Jaxpr) -> Jaxpr:
    """Return the jaxpr with all of this module's rewrites."""

    def rule(eqns: list[JaxprEqn]) -> Iterator[JaxprEqn]:
        return map(_vectorise, map(_without_precision, _materialise_before_symmetrising(eqns)))

    rewritten: Jaxpr = rewrite(jaxpr, rule)
    return rewritten


def _materialise_before_symmetrising(eqns: list[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Put an optimisation barrier before each large `x + x.T`, as in `cholesky` and `eigh`.

    XLA would fuse the whole formula for `x` into that sum, and so evaluate it twice, once against
    the memory order and without SIMD.
    """
    transposes = {e.outvars[0]: e for e in eqns if e.primitive is jax.lax.transpose_p}
    for eqn in eqns:
        operands: list[Any] = [x for x in eqn.invars if isinstance(x, Var)]
        if eqn.primitive is jax.lax.add_p and len(operands) == 2:
            for matrix, other in (operands, operands[::-1]):
                is_transpose = other in transposes and transposes[other].invars[0] is matrix
                if is_transpose and math.prod(matrix.aval.shape) >= _MIN_STORED_ELEMENTS:
                    stored, transposed = Var(matrix.aval), Var(other.aval)
                    yield optimization_barrier(matrix, stored)
                    yield transposes[other].replace(invars=[stored], outvars=[transposed])
                    eqn = eqn.replace(invars=[stored, transposed])
        yield eqn


def _without_precision(eqn: JaxprEqn) -> JaxprEqn:
    """Drop a product's "highest" precision: a CPU has it anyway, and it prevents SIMD."""
    if eqn.primitive is lax.dot_general_p and eqn.params["precision"] == _HIGHEST:
        eqn = eqn.replace(params=eqn.params | {"precision": None})
    return eqn


def _vectorise(eqn: JaxprEqn) -> JaxprEqn:
    """Replace a float64 `sin` or `cos` by its vectorised primitive."""
    replacement = _VECTORISED.get(eqn.primitive)
    result: Any = eqn.outvars[0].aval if replacement else None
    if replacement and result.dtype == np.float64 and not eqn.params.get("accuracy"):
        eqn = eqn.replace(primitive=replacement, params={})
    return eqn


def _evaluate_with_lax(formula: Callable[[Node], Node], x: jax.Array) -> Any:
    """Evaluate a formula of kernel nodes on an array, with `lax` operations."""

    @functools.cache
    def value(node: Node) -> Any:
        if node.op in ("input", "constant"):
            return x if node.op == "input" else node.detail
        operands = [value(operand) for operand in node.operands]
        if node.op == "bitcast":
            return lax.bitcast_convert_type(operands[0], node.dtype)
        return _OPERATIONS[node.op](*operands)

    return value(formula(Graph().new("input", (), x.dtype, 0, 0)))


def _sin_or_cos(exact: Callable[[jax.Array], jax.Array], x: jax.Array) -> Any:
    """Compute `exact`, which is `lax.sin` or `lax.cos`, by a polynomial unless angles are large."""

    def without_large_angles(x: jax.Array) -> Any:
        is_cosine = exact is lax.cos
        return _evaluate_with_lax(lambda x: sinusoid(x, SHORT_HALF_PI[64], is_cosine=is_cosine), x)

    def with_large_angles(x: jax.Array) -> Any:
        return jnp.where(jnp.abs(x) > _LARGEST_ANGLE, exact(x), without_large_angles(x))

    if x.size < _MIN_ELEMENTS:
        return exact(x)
    has_large_angles = jnp.any(jnp.abs(x) > _LARGEST_ANGLE)
    return lax.cond(has_large_angles, with_large_angles, without_large_angles, x)


def _vectorised_primitive(original: Primitive) -> Primitive:
    """Define the replacement for `sin_p` or `cos_p`.

    It is a primitive so that the polynomial sees a whole batch, and is never differentiated.
    """
    exact = getattr(lax, original.name)

    def on_cpu(x: jax.Array) -> Any:
        is_in_library = versions.HAS_LIBRARY_SINES and x.size >= _LIBRARY_FUSION_ELEMENTS
        return exact(x) if is_in_library else _sin_or_cos(exact, x)

    primitive = Primitive(f"jaxrig_{original.name}")
    primitive.def_impl(exact)
    primitive.def_abstract_eval(lambda x: x)
    batching.defvectorized(primitive)
    ad.primitive_jvps[primitive] = lambda x, tangent: jax.jvp(exact, tuple(x), tuple(tangent))
    mlir.register_lowering(primitive, mlir.lower_fun(exact, multiple_results=False))
    mlir.register_lowering(primitive, mlir.lower_fun(on_cpu, False), platform="cpu")
    jax_internals.checkify_as(primitive, exact)
    return primitive


_VECTORISED = {original: _vectorised_primitive(original) for original in (lax.sin_p, lax.cos_p)}
