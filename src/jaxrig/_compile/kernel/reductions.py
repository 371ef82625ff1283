"""Rules for the primitives that combine elements: sums, running sums, products and sorting."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._compile.kernel.arrays import (
    Cells,
    Unrolled,
    cellwise,
    each,
    long_axis,
    short,
    tabulate,
)
from jaxrig._compile.kernel.formulas import total_order
from jaxrig._compile.kernel.graph import Graph, Loop, Node, Unsupported

_IN_PARALLEL = ("add", "max", "min")
_MOST_PLAIN_TERMS = {"float32": 128, "float64": 2**14}


class Reducer:
    """Reduces vectors: as "reduce" nodes, or if it `is_serial`, in loops over their elements.

    Such a loop computes each element as it needs it, so no vector is left. Reductions that do not
    wait for each other share one, and with it whatever their elements have in common.
    """

    def __init__(self, graph: Graph, is_serial: bool) -> None:
        self.graph, self.is_serial = graph, is_serial
        self._loops: dict[tuple[Loop, int, int], Loop] = {}
        self._totals: dict[tuple[str, Node, int], Node] = {}

    def reduce(self, op: str, vector: Node, length: int) -> Node:
        if op == "add" and vector.known == 0:
            return vector
        if not self.is_serial and vector.dtype == bool and op != "xor":
            extreme = "min" if op in ("and", "min") else "max"
            return self.reduce(extreme, vector.astype(np.int32), length) > 0
        if not self.is_serial and op in _IN_PARALLEL:
            return self.graph.shared("reduce", (vector,), vector.dtype, 0, (op, length))
        if (op, vector, length) not in self._totals:
            loop, element = self._loop_over(vector, length)
            total = _running(loop, op, element)
            self._totals[op, vector, length] = self.graph.after(loop, "final", total)
        return self._totals[op, vector, length]

    def store(self, vector: Node, length: int) -> Node:
        """The same vector, made an element at a time."""
        loop, element = self._loop_over(vector, length)
        return self.graph.after(loop, "stacked", element, self.graph.counter(loop))

    def along(self, op: str, x: Unrolled, axes: tuple[int, ...], dtype: Any) -> Cells:
        """The cells of an array that is reduced over these axes."""
        kept = [size for axis, size in enumerate(x.cells.shape) if axis not in axes]
        rows = np.moveaxis(x.cells, axes, range(-len(axes), 0))
        totals = np.empty(kept, object)
        for place in np.ndindex(totals.shape):
            terms = list(rows[(*place, ...)].flat) or [_identity(self.graph, op, dtype)]
            if op == "add":  # so that a loop does not add up the terms that it never changes
                terms.sort(key=lambda term: term.scope.depth)
            total = functools.reduce(functools.partial(_combine, op), terms)
            is_long = long_axis(x.shape) in axes
            totals[place] = self.reduce(op, total, x.length) if is_long else total
        return totals

    def _loop_over(self, vector: Node, length: int) -> tuple[Loop, Node]:
        key = (vector.scope, length, vector.stage)
        loop = self._loops.setdefault(key, Loop(vector.scope, length, stage=vector.stage))
        return loop, self.graph.take(vector, self.graph.counter(loop))


def _running(loop: Loop, op: str, element: Node) -> Node:
    """A carry that takes in the element at each step."""
    graph, dtype = element.graph, element.dtype
    total = graph.carry(loop, _identity(graph, "max" if op == "logaddexp" else op, dtype))
    if op != "add" or (loop.steps or 0) <= _MOST_PLAIN_TERMS.get(dtype.name, math.inf):
        loop.nexts[total] = _combine(op, total, element)
        return total
    # XLA adds in a tree, and so loses little. Kahan's sum does as well, one term after another.
    lost = graph.carry(loop, graph.constant(0, dtype))
    new = loop.nexts[total] = total + (element + lost)
    loop.nexts[lost] = (abs(new) < math.inf).select((element + lost) - (new - total), 0)
    return total


def _combine(op: str, x: Node, y: Node) -> Node:
    if op != "logaddexp":
        return x.then(op, y)
    gap = x - y  # NaN if they are the same infinity
    return gap.is_nan().select(x + y, x.maximum(y) + (-abs(gap)).then("exp").then("log1p"))


def _identity(graph: Graph, op: str, dtype: np.dtype[Any]) -> Node:
    if op in ("max", "min") and dtype.kind != "b":
        low, high = (-math.inf, math.inf) if dtype.kind == "f" else _limits(dtype)
        return graph.constant(low if op == "max" else high, dtype)
    identity = graph.constant(op in ("mul", "min"), dtype)
    return ~identity if op == "and" else identity


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _reduce(op: str, reducer: Reducer, eqn: JaxprEqn, x: Unrolled) -> list[Unrolled]:
    result: Any = eqn.outvars[0].aval
    return [Unrolled(result.shape, reducer.along(op, x, tuple(eqn.params["axes"]), result.dtype))]


def _arg_extreme(op: str, reducer: Reducer, eqn: JaxprEqn, x: Unrolled) -> list[Unrolled]:
    """The first index of the extreme, or of a NaN."""
    (axis,), dtype = eqn.params["axes"], eqn.params["index_dtype"]
    operand: Any = eqn.invars[0].aval
    result: Any = eqn.outvars[0].aval
    extremes = np.expand_dims(reducer.along(op, x, (axis,), operand.dtype), axis)

    def candidate(value: Node, extreme: Node, i: Node) -> Node:
        return (value.equals(extreme) | value.is_nan()).select(i, x.shape[axis] - 1)

    indices = tabulate(reducer.graph, lambda index: index[axis].astype(dtype), x.shape)
    candidates = each(candidate, x.shape, x, Unrolled(x.shape, extremes), indices)
    return [Unrolled(result.shape, reducer.along("min", candidates, (axis,), dtype))]


def _accumulate(op: str, reducer: Reducer, eqn: JaxprEqn, x: Unrolled) -> list[Unrolled]:
    graph, axis, is_reversed = reducer.graph, eqn.params["axis"], eqn.params["reverse"]
    if axis != long_axis(x.shape):
        flip = functools.partial(np.flip, axis=axis if is_reversed else ())
        sums = cellwise(functools.partial(_combine, op), 2).accumulate(flip(x.cells), axis)
        return [Unrolled(x.shape, flip(sums))]

    def along_vector(vector: Node) -> Node:
        loop = Loop(vector.scope, x.length, stage=vector.stage)
        position = x.length - 1 - graph.counter(loop) if is_reversed else graph.counter(loop)
        total = _running(loop, op, graph.take(vector, position))
        return graph.after(loop, "stacked", loop.nexts[total], position)

    return [each(along_vector, x.shape, x)]


def _dot_general(reducer: Reducer, eqn: JaxprEqn, x: Unrolled, y: Unrolled) -> list[Unrolled]:
    (x_summed, y_summed), (x_batch, y_batch) = eqn.params["dimension_numbers"]
    result: Any = eqn.outvars[0].aval
    x_free = [axis for axis in range(len(x.shape)) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(len(y.shape)) if axis not in (*y_summed, *y_batch)]
    short(result.shape)

    def lined_up(z: Unrolled, order: list[int], gap: int, width: int) -> Cells:
        cells = each(lambda node: node.astype(result.dtype), z.shape, z).cells
        return np.expand_dims(cells.transpose(order), tuple(range(gap, gap + width)))

    left = lined_up(x, [*x_batch, *x_free, *x_summed], len(x_batch) + len(x_free), len(y_free))
    right = lined_up(y, [*y_batch, *y_free, *y_summed], len(y_batch), len(x_free))
    shape = (*result.shape, *(x.shape[axis] for axis in x_summed))
    axes = tuple(range(len(result.shape), len(shape)))
    totals = reducer.along("add", Unrolled(shape, left * right), axes, result.dtype)
    return [Unrolled(result.shape, totals)]


def _sort(reducer: Reducer, eqn: JaxprEqn, *arrays: Unrolled) -> list[Unrolled]:
    """By exchanges of neighbours, which keeps equal elements in order."""
    axis, shape = eqn.params["dimension"], arrays[0].shape
    if axis == long_axis(shape):
        raise Unsupported(f"sorting {shape[axis]} elements")

    def rank(x: Node) -> Node:  # all zeros are equal, and all NaNs come last
        is_float = x.dtype.kind == "f"
        return total_order(x.is_nan().select(math.nan, x.equals(0).select(0, x)) if is_float else x)

    ranks = [each(rank, shape, x) for x in arrays[: eqn.params["num_keys"]]]
    cells = np.moveaxis(np.stack([x.cells for x in (*ranks, *arrays)], -1), axis, -2).copy()
    for place, turn in itertools.product(np.ndindex(cells.shape[:-2]), range(shape[axis])):
        rows = cells[place]
        for i in range(turn % 2, shape[axis] - 1, 2):
            pairs, swaps = (
                list(zip(rows[i], rows[i + 1], strict=True)),
                reducer.graph.constant(False),
            )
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
