"""A primitive by which one native kernel calls another, so that the two compile separately."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive

from jaxrig._compile.kernel.arrays import Unrolled
from jaxrig._compile.kernel.nests import Nests

_call_p = Primitive("jaxrig_call")
_call_p.def_abstract_eval(lambda link, x, size: jax.core.ShapedArray((size,), x.dtype))


def call(link: jax.Array, x: jax.Array, size: int) -> jax.Array:
    """Apply a linked kernel to the vector `x`, and return its result of `size` elements.

    `link` must be an input of the calling kernel, which is then given the `words` of a `Link`.
    """
    return _call_p.bind(link, x, size=size)  # type: ignore[no-any-return]


def _call(nests: Nests, eqn: JaxprEqn, link: Unrolled, x: Unrolled) -> list[Unrolled]:
    assert link.table is not None
    result: Any = eqn.outvars[0].aval
    operands = link.table, nests.as_buffer(x.scalar, x.extents)
    return [
        Unrolled(result.shape, table=nests.graph.new("call", operands, result.dtype, result.size))
    ]


RULES = {_call_p.name: _call}
