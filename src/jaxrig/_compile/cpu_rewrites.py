"""Steers XLA's CPU compiler past its slow spots, under the `compiler_tuning` setting.

XLA calls the C library for a float64 `sin`, `cos` or `log`, an element at a time. Their stand-ins
here are plain arithmetic, which it turns into SIMD. They are within two units in the last place,
and treat zeros, infinities and NaNs as `lax` does.
"""

import functools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir

from jaxrig import _jax_internals, _versions
from jaxrig._jaxpr.traversal import optimization_barrier, rewrite

_LEAST_STORED_ELEMENTS = 256
_HIGHEST = (lax.Precision.HIGHEST,) * 2

_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529104874722961539")
_LOG_2 = Fraction("0.6931471805599453094172321214581765680755001343602552541206800094934")

# A count of quarter turns below this has 20 bits, so its product with 33 more is exact.
_LARGEST_ANGLE = 2.0**20
# Below this size, checking for larger angles costs more than SIMD saves.
_LEAST_ELEMENTS = 32
# From this size XLA can hand a whole sum to a library that is faster still.
_LIBRARY_FUSION_ELEMENTS = 4096


def apply(jaxpr: Jaxpr) -> Jaxpr:
    rewritten: Jaxpr = rewrite(
        jaxpr,
        lambda eqns: map(_vectorise, map(_without_precision, _store_before_symmetrising(eqns))),
    )
    return rewritten


def stand_in(name: str, dtype: Any) -> Callable[[jax.Array], jax.Array] | None:
    """For the elementwise primitive of this name, if it has one."""
    found = {original.name: primitive for original, primitive in _STAND_INS.items()}.get(name)
    return found.bind if found and dtype == np.float64 else None


def _store_before_symmetrising(eqns: list[JaxprEqn]) -> Iterator[JaxprEqn]:
    """`cholesky` and `eigh` begin with `x + x.T`.

    XLA would fuse the whole formula for `x` into that, and so evaluate it twice, once against the
    memory order and without SIMD.
    """
    transposes = {e.outvars[0]: e for e in eqns if e.primitive is jax.lax.transpose_p}
    for eqn in eqns:
        operands: list[Any] = [x for x in eqn.invars if isinstance(x, Var)]
        if eqn.primitive is jax.lax.add_p and len(operands) == 2:
            for matrix, other in (operands, operands[::-1]):
                is_mirror = other in transposes and transposes[other].invars[0] is matrix
                if is_mirror and math.prod(matrix.aval.shape) >= _LEAST_STORED_ELEMENTS:
                    stored, mirrored = Var(matrix.aval), Var(other.aval)
                    yield optimization_barrier(matrix, stored)
                    yield transposes[other].replace(invars=[stored], outvars=[mirrored])
                    eqn = eqn.replace(invars=[stored, mirrored])
        yield eqn


def _without_precision(eqn: JaxprEqn) -> JaxprEqn:
    """A CPU multiplies in full precision anyway, and "highest" keeps small products from SIMD."""
    if eqn.primitive is lax.dot_general_p and eqn.params["precision"] == _HIGHEST:
        eqn = eqn.replace(params=eqn.params | {"precision": None})
    return eqn


def _vectorise(eqn: JaxprEqn) -> JaxprEqn:
    stand_in = _STAND_INS.get(eqn.primitive)
    result: Any = eqn.outvars[0].aval if stand_in else None
    if stand_in and result.dtype == np.float64 and not eqn.params.get("accuracy"):
        eqn = eqn.replace(primitive=stand_in, params={})
    return eqn


def _split(number: Fraction, parts: int) -> list[float]:
    """Floats that sum to the number, all but the last of at most 33 bits."""
    if parts == 1:
        return [float(number)]
    mantissa, exponent = math.frexp(number)
    head = math.ldexp(round(mantissa * 2**33), exponent - 33)
    return [head, *_split(number - Fraction(head), parts - 1)]


def _polynomial(x: jax.Array, coefficients: list[float]) -> jax.Array:
    """Constant term first. The even and odd terms go separately, to halve the chain of steps."""

    def horner(terms: list[Any]) -> Any:
        return functools.reduce(lambda total, term: total * (x * x) + term, reversed(terms))

    return horner(coefficients[::2]) + x * horner(coefficients[1::2])  # type: ignore[no-any-return]


def _sine(x: jax.Array, quarter_turns_ahead: int) -> jax.Array:
    turns = lax.round(x * float(1 / _HALF_PI), lax.RoundingMethod.TO_NEAREST_EVEN)
    r = functools.reduce(lambda rest, part: rest - turns * part, _split(_HALF_PI, 4), x)
    z = r * r
    sine = r + r * z * _polynomial(z, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 9)])
    cosine = 1 + z * _polynomial(z, [(-1) ** n / math.factorial(2 * n) for n in range(1, 9)])
    quadrant = turns + quarter_turns_ahead
    quadrant -= 4 * lax.floor(quadrant * 0.25)
    value = jnp.where((quadrant == 1) | (quadrant == 3), cosine, sine)
    value = jnp.where(quadrant >= 2, -value, value)
    return value if quarter_turns_ahead else jnp.where(x == 0, x, value)  # sin(-0.0) is -0.0


def _wave(exact: Callable[[jax.Array], jax.Array], quarter_turns: int, x: jax.Array) -> Any:
    def with_large_angles(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.abs(x) > _LARGEST_ANGLE, exact(x), _sine(x, quarter_turns))

    if x.size < _LEAST_ELEMENTS:
        return exact(x)
    has_large_angles = jnp.any(jnp.abs(x) > _LARGEST_ANGLE)
    return lax.cond(has_large_angles, with_large_angles, lambda x: _sine(x, quarter_turns), x)


def _log(x: jax.Array) -> jax.Array:
    # x = 2**exponent * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - np.sqrt(0.5).view(np.int64)) >> 52
    f = lax.bitcast_convert_type(bits - (exponent << 52), np.float64) - 1
    power = exponent.astype(np.int32).astype(np.float64)  # AVX2 cannot convert an int64
    # log(1 + f) = 2 atanh(s), arranged so that the exact f leads and the rest is a correction
    s = f / (2 + f)
    series = s * s * _polynomial(s * s, [2 / (2 * n + 1) for n in range(1, 11)])
    high, low = _split(_LOG_2, 2)
    value = power * high + (f - (s * (f - series) - power * low))
    tiny = np.finfo(np.float64).tiny  # XLA takes anything smaller for zero
    special = jnp.where(jnp.abs(x) < tiny, -np.inf, jnp.where(x < 0, np.nan, x))
    return jnp.where((x >= tiny) & (x < np.inf), value, special)


def _stand_in(original: Primitive, formula: Callable[[jax.Array], jax.Array]) -> Primitive:
    """A primitive, so that the formula sees a whole batch and is never differentiated."""
    exact = getattr(lax, original.name)
    is_in_library = not _versions.LIBRARY_FUSIONS_LACK[original.name]

    def on_cpu(x: jax.Array) -> Any:
        return exact(x) if is_in_library and x.size >= _LIBRARY_FUSION_ELEMENTS else formula(x)

    primitive = Primitive(f"jaxrig_{original.name}")
    primitive.def_impl(exact)
    primitive.def_abstract_eval(lambda x: x)
    batching.defvectorized(primitive)
    ad.primitive_jvps[primitive] = lambda x, tangent: jax.jvp(exact, tuple(x), tuple(tangent))
    mlir.register_lowering(primitive, mlir.lower_fun(exact, multiple_results=False))
    mlir.register_lowering(primitive, mlir.lower_fun(on_cpu, False), platform="cpu")
    _jax_internals.checkify_as(primitive, exact)
    return primitive


_STAND_INS = {
    lax.sin_p: _stand_in(lax.sin_p, functools.partial(_wave, lax.sin, 0)),
    lax.cos_p: _stand_in(lax.cos_p, functools.partial(_wave, lax.cos, 1)),
}
if _versions.HAS_SCALAR_LOG:
    _STAND_INS[lax.log_p] = _stand_in(lax.log_p, _log)
