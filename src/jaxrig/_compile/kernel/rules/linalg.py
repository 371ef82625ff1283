"""Rules for Cholesky, LU and triangular solves of small matrices, fully unrolled.

They follow LAPACK's unblocked routines. `large_linalg` has the same for matrices with a long side.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._compile.kernel.arrays import (
    Cells,
    Unrolled,
    cell_shape,
    cellwise,
    long_axes,
    result_types,
)
from jaxrig._compile.kernel.graph import Graph, Unsupported
from jaxrig._compile.kernel.nests import Nests

_subtract_product = cellwise(lambda x, product: x.graph.add_product(x, product, is_negated=True), 2)


def _cholesky(graph: Graph, a: Cells) -> list[Cells]:
    """Factorise column by column (left-looking), giving NaNs unless `a` is positive definite.

    JAX clears the upper triangle itself.
    """
    factor, fails = a.copy(), graph.constant(False)
    for j in range(len(a)):
        for k in range(j):
            factor[j:, j] = _subtract_product(factor[j:, j], factor[j:, k] * factor[j, k])
        fails |= ~(factor[j, j] > 0)
        factor[j, j] = factor[j, j].then("sqrt")
        factor[j + 1 :, j] *= 1 / factor[j, j]
    return [cellwise(lambda x: fails.select(math.nan, x), 1)(factor)]


def _lu(graph: Graph, a: Cells) -> list[Cells]:
    """Factorise with partial pivoting. Return L and U as one matrix, the pivots and the order."""
    order = [[graph.constant(i, np.int32)] for i in range(len(a))]
    rows, pivots = np.hstack([a, np.array(order, object)]), []
    for k in range(min(a.shape)):
        pivot, largest = graph.constant(k, np.int32), abs(rows[k, k])
        for i in range(k + 1, len(a)):
            is_larger = abs(rows[i, k]) > largest
            pivot, largest = is_larger.select(i, pivot), is_larger.select(abs(rows[i, k]), largest)
        pivots.append(pivot)
        top = rows[k].copy()
        for i in range(k + 1, len(a)):
            select = cellwise(pivot.equals(i).select, 2)
            rows[k], rows[i] = select(rows[i], rows[k]), select(top, rows[i])
        rows[k + 1 :, k] *= rows[k, k].equals(0).select(1, 1 / rows[k, k])
        rest = rows[k + 1 :, k + 1 : -1]
        rest[...] = _subtract_product(rest, np.outer(rows[k + 1 :, k], rows[k, k + 1 : -1]))
    return [rows[:, :-1], np.array(pivots, object), rows[:, -1]]


def _triangular_solve(
    graph: Graph,
    a: Cells,
    b: Cells,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> list[Cells]:
    """Solve by forward or back substitution."""
    x = (b if left_side else b.T).copy()
    if transpose_a == left_side:
        a, lower = a.T, not lower
    order = list(range(len(a)))[:: 1 if lower else -1]
    for done, i in enumerate(order):
        for k in order[:done]:
            x[i] = _subtract_product(x[i], x[k] * a[i, k])
        if not unit_diagonal:
            x[i] *= 1 / a[i, i]
    return [x if left_side else x.T]


def has_long_side(eqn: JaxprEqn) -> bool:
    matrix: Any = eqn.invars[0].aval
    return bool(long_axes(matrix.shape[-2:]))


def _for_each_matrix(routine: Callable[..., list[Cells]]) -> Callable[..., list[Unrolled]]:
    """Make a rule that applies a routine to each matrix of a batch."""

    def rule(nests: Nests, eqn: JaxprEqn, *matrices: Unrolled) -> list[Unrolled]:
        *batch, rows, columns = matrices[0].shape
        if has_long_side(eqn):
            raise Unsupported(f"a {rows} x {columns} matrix")
        types = result_types(eqn)
        results = [np.empty(cell_shape(y.shape), object) for y in types]
        for place in np.ndindex(cell_shape(tuple(batch))):
            parts = routine(nests.graph, *(x.cells[place] for x in matrices), **eqn.params)
            for result, part in zip(results, parts, strict=True):
                result[place] = part
        return [Unrolled(y.shape, cells) for y, cells in zip(types, results, strict=True)]

    return rule


RULES = {
    "cholesky": _for_each_matrix(_cholesky),
    "lu": _for_each_matrix(_lu),
    "triangular_solve": _for_each_matrix(_triangular_solve),
}
