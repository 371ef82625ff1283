"""Rules for QR by Householder reflections, stored as LAPACK stores them. Columns may be long."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._compile.kernel.arrays import Cells, Unrolled, cellwise, longest_unrolled, tabulate
from jaxrig._compile.kernel.formulas import total_order
from jaxrig._compile.kernel.graph import Graph, Node, Unsupported
from jaxrig._compile.kernel.nests import Nests


def _rows(graph: Graph, x: Unrolled) -> Cells:
    """The numbers of a matrix's rows, as the cells of one of its columns."""
    return tabulate(graph, lambda index: graph.index(index[0]), x.shape[:1]).cells


def _reflect(nests: Nests, rows: int, normal: Cells, scale: Node, columns: Cells) -> Cells:
    """Apply the Householder reflection `1 - scale * outer(normal, normal)`."""
    products = Unrolled((rows, columns.shape[1]), columns * normal[:, None])
    reflected: Cells = columns - np.outer(normal, nests.along("add", products, (0,), None) * scale)
    return reflected


def _normal(numbers: Cells, k: int, column: Cells) -> Cells:
    """Of reflection `k`, from the column that stores it below the diagonal."""

    def element(i: Node, x: Node) -> Node:
        return (i > k).select(x, i.equals(k).astype(x.dtype))

    normal: Cells = cellwise(element, 2)(numbers, column)
    return normal


def _eliminate(
    nests: Nests, rows: int, numbers: Cells, k: int, column: Cells
) -> tuple[Cells, Node]:
    """The reflection that clears a column below row `k`: the column as stored, and its scale."""

    def total(op: str, cells: Cells) -> Node:
        node: Node = nests.along(op, Unrolled((rows,), cells), (0,), None).item()
        return node

    head = total("add", cellwise(lambda i, x: i.equals(k).select(x, 0), 2)(numbers, column))
    tail = cellwise(lambda i, x: (i > k).select(x, 0), 2)(numbers, column)
    largest = total("max", abs(tail))
    unit = largest.maximum(abs(head))  # in which no square overflows
    squares = total("add", (tail / unit) * (tail / unit)) + (head / unit) * (head / unit)
    norm, is_clear = unit * squares.then("sqrt"), largest.equals(0)
    diagonal = is_clear.select(head, (total_order(head) < 0).select(norm, -norm))
    shrink = is_clear.select(1, 1 / (head - diagonal))

    def stored(i: Node, x: Node) -> Node:
        return (i > k).select(x * shrink, i.equals(k).select(diagonal, x))

    return cellwise(stored, 2)(numbers, column), is_clear.select(0, (diagonal - head) / diagonal)


def _geqrf(nests: Nests, eqn: JaxprEqn, matrix: Unrolled) -> list[Unrolled]:
    """R with the reflections below it, and their scales."""
    _check_tall(matrix)
    a, numbers, rows, scales = (
        matrix.cells.copy(),
        _rows(nests.graph, matrix),
        matrix.shape[0],
        [],
    )
    for k in range(min(matrix.shape)):
        a[:, k], scale = _eliminate(nests, rows, numbers, k, a[:, k])
        a[:, k + 1 :] = _reflect(nests, rows, _normal(numbers, k, a[:, k]), scale, a[:, k + 1 :])
        scales.append(scale)
    return [Unrolled(matrix.shape, a), Unrolled((len(scales),), scales)]


def _apply_reflections(
    nests: Nests, a: Unrolled, scales: Unrolled, x: Unrolled, is_transposed: bool
) -> Unrolled:
    """Q, or its transpose, times `x`."""
    _check_tall(a)
    _check_tall(x)
    cells, numbers = x.cells, _rows(nests.graph, a)
    for k in range(scales.shape[0])[:: 1 if is_transposed else -1]:
        normal = _normal(numbers, k, a.cells[:, k])
        cells = _reflect(nests, a.shape[0], normal, scales.cells[k], cells)
    return Unrolled(x.shape, cells)


def _householder_product(
    nests: Nests, eqn: JaxprEqn, a: Unrolled, scales: Unrolled
) -> list[Unrolled]:
    _check_tall(a)
    result: Any = eqn.outvars[0].aval
    identity = Unrolled.of_constant(nests.graph, np.eye(*a.shape, dtype=result.dtype))
    return [_apply_reflections(nests, a, scales, identity, is_transposed=False)]


def _ormqr(
    nests: Nests, eqn: JaxprEqn, a: Unrolled, scales: Unrolled, x: Unrolled
) -> list[Unrolled]:
    if not eqn.params["left"]:
        raise Unsupported("Q on the right")
    return [_apply_reflections(nests, a, scales, x, eqn.params["transpose"])]


def _check_tall(matrix: Unrolled) -> None:
    if len(matrix.shape) != 2 or matrix.shape[1] > longest_unrolled.get():
        raise Unsupported(f"an array of shape {matrix.shape}")


RULES: dict[str, Callable[..., list[Unrolled]]] = {
    "geqrf": _geqrf,
    "householder_product": _householder_product,
    "ormqr": _ormqr,
}
