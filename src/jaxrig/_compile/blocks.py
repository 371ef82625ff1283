"""Evaluates a slice of a jaxpr's results along a long axis, without computing the rest.

The slice, or *block*, is pushed back through the jaxpr. An operation whose positions along that
axis are independent is applied to its operands' blocks. Any other is computed whole, and its result
is sliced. Both forms are traced, and the one that is not needed is left as dead code.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxrig._compile.kernel.rules import elementwise
from jaxrig._compile.llvm.printer import operations
from jaxrig._jaxpr.traversal import CALLS, bind, walk
from jaxrig._support.type_aliases import Array

_ELEMENTWISE = {*operations.NAMES, *elementwise.RULES, *elementwise.FALLBACKS}
_ELEMENTWISE |= {"complex", "conj", "copy", "imag", "logistic", "real", "stop_gradient"}
_ELEMENTWISE -= {"bitcast_convert_type"}  # it can add an axis
_REDUCTIONS = frozenset(f"reduce_{op}" for op in ("and", "max", "min", "or", "prod", "sum"))
_SHAPE_PARAMETERS = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}

Axes = list[int | None]


class Blocked(NamedTuple):
    """An array in full, and its block along each axis that could be the long one."""

    whole: Array
    blocks: dict[int, Array]
    """The blocks by axis, for every axis that has the long axis's length."""


def evaluate(
    jaxpr: Jaxpr, inputs: Sequence[Array], length: int, start: Array, size: int
) -> list[Blocked]:
    """Evaluate a jaxpr, with blocks of `size` from `start` along each axis of this `length`."""

    def cut(x: Array, axis: int) -> Array:
        return lax.dynamic_slice_in_dim(x, start, size, axis)

    def value(whole: Array, block: Callable[[int], Array] | None = None) -> Blocked:
        axes = [axis for axis, n in enumerate(getattr(whole, "shape", ())) if n == length]
        return Blocked(whole, {axis: block(axis) if block else cut(whole, axis) for axis in axes})

    def run(callee: Any, operands: list[Blocked]) -> list[Blocked]:
        return walk(
            callee, operands, apply, constant=lambda _, x: value(x), literal=lambda x: value(x.val)
        )

    def apply(eqn: JaxprEqn, operands: list[Blocked]) -> list[Blocked]:
        name = eqn.primitive.name
        if name in CALLS and CALLS[name].can_rewrite:
            return run(eqn.params[CALLS[name].callee], operands)
        wholes = bind(eqn, [x.whole for x in operands])
        if len(wholes) != 1:
            return list(map(value, wholes))

        def block(axis: int) -> Array:
            if (axes := _operand_axes(eqn, axis)) is None:
                return cut(wholes[0], axis)
            params = dict(eqn.params)
            if key := _SHAPE_PARAMETERS.get(name):
                params[key] = (*params[key][:axis], size, *params[key][axis + 1 :])
            pairs = zip(operands, axes, strict=True)
            return eqn.primitive.bind(
                *(x.whole if a is None else x.blocks[a] for x, a in pairs), **params
            )

        return [value(wholes[0], block)]

    return run(jaxpr, list(map(value, inputs)))


def _operand_axes(eqn: JaxprEqn, axis: int) -> Axes | None:
    """Return the axis of each operand that maps to `axis` of the result, position by position.

    An operand that is needed whole has `None`. The result is `None` if the equation mixes
    positions.
    """
    name, params = eqn.primitive.name, eqn.params
    avals: list[Any] = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    *shapes, result = (aval.shape for aval in avals)

    def others(operand: int, *dropped: int) -> list[int]:
        return [a for a in range(len(shapes[operand])) if a not in dropped]

    if name in _ELEMENTWISE:
        return [axis if shape and shape[axis] > 1 else None for shape in shapes]
    if name in _REDUCTIONS:
        return [others(0, *params["axes"])[axis]]
    match name:
        case "broadcast_in_dim":
            targets = enumerate(params["broadcast_dimensions"])
            return [next((a for a, to in targets if to == axis and shapes[0][a] > 1), None)]
        case "concatenate" if axis != params["dimension"]:
            return [axis for _ in shapes]
        case "stack" if axis != params["axis"]:
            return [axis - (axis > params["axis"]) for _ in shapes]
        case "slice" if shapes[0][axis] == result[axis]:
            return [axis]
        case "squeeze":
            return [others(0, *params["dimensions"])[axis]]
        case "transpose":
            return [params["permutation"][axis]]
        case "reshape" if not params["dimensions"]:
            for a, n in enumerate(shapes[0]):
                if n == result[axis] and math.prod(shapes[0][:a]) == math.prod(result[:axis]):
                    return [a]
        case "dot_general":
            summed, batch = params["dimension_numbers"]
            sources: list[Axes] = [list(pair) for pair in zip(*batch, strict=True)]
            sources += [[a, None] for a in others(0, *summed[0], *batch[0])]
            sources += [[None, a] for a in others(1, *summed[1], *batch[1])]
            return sources[axis]
        case "gather" if not params["dimension_numbers"].operand_batching_dims:
            offsets = params["dimension_numbers"].offset_dims
            return None if axis in offsets else [None, axis - sum(a < axis for a in offsets)]
    return None
