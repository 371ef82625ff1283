"""Rules for reductions, cumulative operations, `dot_general` and `sort`."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._compile.kernel.arrays import (
    Unrolled,
    broadcast,
    cell_shape,
    cellwise,
    map_cells,
    tabulate,
)
from jaxrig._compile.kernel.graph import Node, Unsupported
from jaxrig._compile.kernel.nests import Nests, combine
from jaxrig._compile.kernel.rules import movement
from jaxrig._compile.kernel.rules.elementwise import total_order


def _reduce(op: str, nests: Nests, eqn: JaxprEqn, x: Unrolled) -> list[Unrolled]:
    result: Any = eqn.outvars[0].aval
    return [Unrolled(result.shape, nests.reduce_axes(op, x, eqn.params["axes"], result.dtype))]


def _arg_extreme(op: str, nests: Nests, eqn: JaxprEqn, x: Unrolled) -> list[Unrolled]:
    """Find the first index of the maximum or minimum, or of a NaN, by two reductions."""
    (axis,), dtype, graph = eqn.params["axes"], eqn.params["index_dtype"], nests.graph
    operand: Any = eqn.invars[0].aval
    result: Any = eqn.outvars[0].aval
    extremes = Unrolled(result.shape, nests.reduce_axes(op, x, (axis,), operand.dtype))
    extremes = broadcast(extremes, x.shape, [a for a in range(len(x.shape)) if a != axis])

    def candidate(value: Node, extreme: Node, i: Node) -> Node:
        return (value.equals(extreme) | value.is_nan()).select(i, x.shape[axis] - 1)

    indices = tabulate(graph, lambda index: graph.index(index[axis]), x.shape)
    firsts = nests.reduce_axes(
        "min", map_cells(candidate, x.shape, x, extremes, indices), (axis,), np.int32
    )
    return [map_cells(lambda i: i.astype(dtype), result.shape, Unrolled(result.shape, firsts))]


def _accumulate(op: str, nests: Nests, eqn: JaxprEqn, x: Unrolled) -> list[Unrolled]:
    axis, is_reversed = eqn.params["axis"], eqn.params["reverse"]
    if axis not in x.long_axes:
        flip = functools.partial(np.flip, axis=axis if is_reversed else ())
        sums = cellwise(functools.partial(combine, op), 2).accumulate(flip(x.cells), axis)
        return [Unrolled(x.shape, flip(sums))]
    swap = [{axis: len(x.shape) - 1, len(x.shape) - 1: axis}.get(a, a) for a in range(len(x.shape))]
    y = broadcast(x, tuple(x.shape[a] for a in swap), swap)
    sums = map_cells(lambda cell: nests.accumulate(op, cell, y.extents, is_reversed), y.shape, y)
    return [broadcast(sums, x.shape, swap)]


def _dot_general(nests: Nests, eqn: JaxprEqn, x: Unrolled, y: Unrolled) -> list[Unrolled]:
    """Broadcast both operands to (batch, free, contracted) axes, multiply them, and sum."""
    (x_summed, y_summed), (x_batch, y_batch) = eqn.params["dimension_numbers"]
    result: Any = eqn.outvars[0].aval
    shape = (*result.shape, *(x.shape[axis] for axis in x_summed))
    summed, free = range(len(result.shape), len(shape)), itertools.count(len(x_batch))
    cell_shape(shape)  # raises if the products are too many to unroll

    def lined_up(z: Unrolled, batch: Any, own_summed: Any) -> Unrolled:
        fixed = dict(zip((*batch, *own_summed), (*range(len(batch)), *summed), strict=True))
        targets = [fixed[axis] if axis in fixed else next(free) for axis in range(len(z.shape))]
        converted = map_cells(lambda node: node.astype(result.dtype), z.shape, z)
        return movement.broadcast(nests, converted, shape, targets)

    left, right = lined_up(x, x_batch, x_summed), lined_up(y, y_batch, y_summed)
    products = map_cells(Node.__mul__, shape, left, right)
    return [Unrolled(result.shape, nests.reduce_axes("add", products, summed, result.dtype))]


def _sort(nests: Nests, eqn: JaxprEqn, *arrays: Unrolled) -> list[Unrolled]:
    """Sort a small axis with an odd-even transposition network, which is stable."""
    axis, shape = eqn.params["dimension"], arrays[0].shape
    if axis in arrays[0].long_axes:
        raise Unsupported(f"sorting {shape[axis]} elements")

    def rank(x: Node) -> Node:  # all zeros are equal, and all NaNs come last
        is_float = x.dtype.kind == "f"
        return total_order(x.is_nan().select(math.nan, x.equals(0).select(0, x)) if is_float else x)

    ranks = [map_cells(rank, shape, x) for x in arrays[: eqn.params["num_keys"]]]
    cells = np.moveaxis(np.stack([x.cells for x in (*ranks, *arrays)], -1), axis, -2).copy()
    for place, turn in itertools.product(np.ndindex(cells.shape[:-2]), range(shape[axis])):
        rows = cells[place]
        for i in range(turn % 2, shape[axis] - 1, 2):
            pairs = list(zip(rows[i], rows[i + 1], strict=True))
            swaps = nests.graph.constant(False)
            for a, b in reversed(pairs[: len(ranks)]):
                swaps = (a > b) | (a.equals(b) & swaps)
            rows[i] = [swaps.select(b, a) for a, b in pairs]
            rows[i + 1] = [swaps.select(a, b) for a, b in pairs]
    cells = np.moveaxis(cells, -2, axis)
    return [Unrolled(shape, cells[..., k]) for k in range(len(ranks), cells.shape[-1])]


_OPS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}

RULES: dict[str, Callable[..., list[Unrolled]]] = {
    **{f"reduce_{name}": functools.partial(_reduce, op) for name, op in _OPS.items()},
    **{f"reduce_{op}": functools.partial(_reduce, op) for op in ("and", "or", "xor")},
    **{f"cum{name}": functools.partial(_accumulate, op) for name, op in _OPS.items()},
    "cumlogsumexp": functools.partial(_accumulate, "logaddexp"),
    "argmax": functools.partial(_arg_extreme, "max"),
    "argmin": functools.partial(_arg_extreme, "min"),
    "dot_general": _dot_general,
    "sort": _sort,
}
