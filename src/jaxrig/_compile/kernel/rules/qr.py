"""Rules for Householder QR, in LAPACK's compact form. The rows may lie along a long axis.

Q is a product of reflections `I - tau * outer(v, v)`. In reflection `k`, `v[:k]` is zero and
`v[k]` is 1. The rest of `v` is stored below the diagonal of R, in column `k`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._compile.kernel.arrays import Cells, Unrolled, cellwise, longest_unrolled, tabulate
from jaxrig._compile.kernel.graph import Graph, Node, Unsupported
from jaxrig._compile.kernel.nests import Nests
from jaxrig._compile.kernel.rules.elementwise import total_order


def _row_numbers(graph: Graph, x: Unrolled) -> Cells:
    """Return the numbers of a matrix's rows, as the cells of one column."""
    return tabulate(graph, lambda index: graph.index(index[0]), x.shape[:1]).cells


def _reflect(nests: Nests, rows: int, v: Cells, tau: Node, columns: Cells) -> Cells:
    """Apply the reflection `I - tau * outer(v, v)` to these columns."""
    products = Unrolled((rows, columns.shape[1]), columns * v[:, None])
    reflected: Cells = columns - np.outer(v, nests.reduce_axes("add", products, (0,), None) * tau)
    return reflected


def _householder_vector(row_numbers: Cells, k: int, column: Cells) -> Cells:
    """Return the vector of reflection `k`, from the column that stores it below the diagonal."""

    def element(i: Node, x: Node) -> Node:
        return (i > k).select(x, i.equals(k).astype(x.dtype))

    v: Cells = cellwise(element, 2)(row_numbers, column)
    return v


def _eliminate(
    nests: Nests, rows: int, row_numbers: Cells, k: int, column: Cells
) -> tuple[Cells, Node]:
    """Find the reflection that zeroes a column below row `k`. Return the stored column and tau."""

    def total(op: str, cells: Cells) -> Node:
        node: Node = nests.reduce_axes(op, Unrolled((rows,), cells), (0,), None).item()
        return node

    head = total("add", cellwise(lambda i, x: i.equals(k).select(x, 0), 2)(row_numbers, column))
    tail = cellwise(lambda i, x: (i > k).select(x, 0), 2)(row_numbers, column)
    largest = total("max", abs(tail))
    unit = largest.maximum(abs(head))  # scaling by this keeps the squares from overflowing
    squares = total("add", (tail / unit) * (tail / unit)) + (head / unit) * (head / unit)
    norm, is_already_zero = unit * squares.then("sqrt"), largest.equals(0)
    diagonal = is_already_zero.select(head, (total_order(head) < 0).select(norm, -norm))
    shrink = is_already_zero.select(1, 1 / (head - diagonal))

    def stored(i: Node, x: Node) -> Node:
        return (i > k).select(x * shrink, i.equals(k).select(diagonal, x))

    column = cellwise(stored, 2)(row_numbers, column)
    return column, is_already_zero.select(0, (diagonal - head) / diagonal)


def _geqrf(nests: Nests, eqn: JaxprEqn, matrix: Unrolled) -> list[Unrolled]:
    """Factorise a matrix. Return R with the Householder vectors below it, and their taus."""
    _check_tall(matrix)
    a, row_numbers = matrix.cells.copy(), _row_numbers(nests.graph, matrix)
    rows, taus = matrix.shape[0], []
    for k in range(min(matrix.shape)):
        a[:, k], tau = _eliminate(nests, rows, row_numbers, k, a[:, k])
        v = _householder_vector(row_numbers, k, a[:, k])
        a[:, k + 1 :] = _reflect(nests, rows, v, tau, a[:, k + 1 :])
        taus.append(tau)
    return [Unrolled(matrix.shape, a), Unrolled((len(taus),), taus)]


def _apply_reflections(
    nests: Nests, a: Unrolled, taus: Unrolled, x: Unrolled, is_transposed: bool
) -> Unrolled:
    """Multiply `x` from the left by Q or by its transpose."""
    _check_tall(a)
    _check_tall(x)
    cells, row_numbers = x.cells, _row_numbers(nests.graph, a)
    for k in range(taus.shape[0])[:: 1 if is_transposed else -1]:
        v = _householder_vector(row_numbers, k, a.cells[:, k])
        cells = _reflect(nests, a.shape[0], v, taus.cells[k], cells)
    return Unrolled(x.shape, cells)


def _householder_product(
    nests: Nests, eqn: JaxprEqn, a: Unrolled, taus: Unrolled
) -> list[Unrolled]:
    _check_tall(a)
    result: Any = eqn.outvars[0].aval
    identity = Unrolled.of_constant(nests.graph, np.eye(*a.shape, dtype=result.dtype))
    return [_apply_reflections(nests, a, taus, identity, is_transposed=False)]


def _ormqr(nests: Nests, eqn: JaxprEqn, a: Unrolled, taus: Unrolled, x: Unrolled) -> list[Unrolled]:
    if not eqn.params["left"]:
        raise Unsupported("Q on the right")
    return [_apply_reflections(nests, a, taus, x, eqn.params["transpose"])]


def _check_tall(matrix: Unrolled) -> None:
    if len(matrix.shape) != 2 or matrix.shape[1] > longest_unrolled.get():
        raise Unsupported(f"an array of shape {matrix.shape}")


RULES: dict[str, Callable[..., list[Unrolled]]] = {
    "geqrf": _geqrf,
    "householder_product": _householder_product,
    "ormqr": _ormqr,
}
