"""Steers XLA's CPU compiler past its slow spots, under the `compiler_tuning` setting."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxrig._parallel.rewriting import barrier, rewrite
from jaxrig._parallel.vector_math import STAND_INS

_LEAST_STORED_ELEMENTS = 256


def tune(jaxpr: Jaxpr) -> Jaxpr:
    return rewrite(jaxpr, lambda eqns: map(_vectorise, _store_before_symmetrising(eqns)))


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
                    yield barrier(matrix, stored)
                    yield transposes[other].replace(invars=[stored], outvars=[mirrored])
                    eqn = eqn.replace(invars=[stored, mirrored])
        yield eqn


def _vectorise(eqn: JaxprEqn) -> JaxprEqn:
    stand_in = STAND_INS.get(eqn.primitive)
    result: Any = eqn.outvars[0].aval if stand_in else None
    if stand_in and result.dtype == np.float64 and not eqn.params.get("accuracy"):
        eqn = eqn.replace(primitive=stand_in, params={})
    return eqn
