"""Rules for the primitives that only move data, such as `slice`, `reshape` and `concatenate`.

Most copy nothing. They map an index of the result to an index of the operand.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._compile.kernel import arrays
from jaxrig._compile.kernel.arrays import Index, Shape, Unrolled, long_axes, ravel, tabulate
from jaxrig._compile.kernel.graph import Node, Write
from jaxrig._compile.kernel.nests import Nests

_MAX_SELECTED_PARTS = 5

Source = Callable[[Unrolled, list[Index]], Node]
"""A function that gives the result's element at an index, from the operand."""


def broadcast(nests: Nests, x: Unrolled, shape: Shape, targets: Sequence[int]) -> Unrolled:
    """Broadcast an array, storing it first if a new long axis would recompute its elements."""
    is_repeated = len(long_axes(shape)) > len(x.long_axes)
    return arrays.broadcast(nests.store_if_costly(x) if is_repeated else x, shape, targets)


def aligned(nests: Nests, shape: Shape, operands: Sequence[Unrolled]) -> Sequence[Unrolled]:
    """Renumber the long axes of an elementwise primitive's operands to match the result's."""
    if len(long_axes(shape)) < 2:
        return operands
    return [broadcast(nests, x, shape, range(len(x.shape))) for x in operands]


def read(nests: Nests, x: Unrolled, shape: Shape, source: Source) -> Unrolled:
    """Build an array of elements of `x`. A costly `x` is stored first, as a stencil rereads it."""
    if long_axes(shape):
        x = nests.store_if_costly(x)
    return tabulate(nests.graph, lambda index: source(x, index), shape)


def _shapes(eqn: JaxprEqn) -> list[Shape]:
    return [aval.shape for aval in arrays.result_types(eqn)]


def _window(nests: Nests, x: Unrolled, starts: Shape, steps: Shape, shape: Shape) -> Unrolled:
    """Return the strided slice of `x` that begins at `starts` and has this shape."""

    def source(x: Unrolled, index: list[Index]) -> Node:
        return x.at([i * step + start for i, start, step in zip(index, starts, steps, strict=True)])

    if all(shape[axis] == x.shape[axis] and steps[axis] == 1 for axis in x.long_axes):
        return tabulate(nests.graph, lambda index: source(x, index), shape)
    return read(nests, x, shape, source)


def _slice(nests: Nests, eqn: JaxprEqn, x: Unrolled) -> list[Unrolled]:
    steps = eqn.params["strides"] or (1,) * len(x.shape)
    return [_window(nests, x, eqn.params["start_indices"], steps, *_shapes(eqn))]


def _rev(nests: Nests, eqn: JaxprEqn, x: Unrolled) -> list[Unrolled]:
    steps = tuple(-1 if axis in eqn.params["dimensions"] else 1 for axis in range(len(x.shape)))
    starts = tuple((size - 1) * (step < 0) for size, step in zip(x.shape, steps, strict=True))
    return [_window(nests, x, starts, steps, x.shape)]


def _split(nests: Nests, eqn: JaxprEqn, x: Unrolled) -> list[Unrolled]:
    axis, rank = eqn.params["axis"], len(x.shape)
    starts = itertools.accumulate(map(int, eqn.params["sizes"][:-1]), initial=0)
    corners = (tuple(start * (a == axis) for a in range(rank)) for start in starts)
    pairs = zip(corners, _shapes(eqn), strict=True)
    return [_window(nests, x, corner, (1,) * rank, shape) for corner, shape in pairs]


def _unstack(nests: Nests, eqn: JaxprEqn, x: Unrolled) -> list[Unrolled]:
    axis = eqn.params["axis"]

    def part(k: int, shape: Shape) -> Unrolled:
        return tabulate(nests.graph, lambda index: x.at([*index[:axis], k, *index[axis:]]), shape)

    return list(itertools.starmap(part, enumerate(_shapes(eqn))))


def _join(nests: Nests, parts: Sequence[Unrolled], axis: int, shape: Shape) -> Unrolled:
    """Concatenate arrays by a chain of selects on the index, or by writes if that would be long."""
    parts = [x for x in parts if x.shape[axis]]
    starts = [0, *itertools.accumulate(x.shape[axis] for x in parts)]
    uses_selects = len(parts) <= _MAX_SELECTED_PARTS or axis not in long_axes(shape)
    if nests.has_buffers and not uses_selects and parts[0].at([0] * len(shape)).op != "key":
        return _join_by_writes(nests, dict(zip(starts, parts, strict=False)), axis, shape)

    def element(index: list[Index]) -> Node:
        i, chosen = index[axis], list[Node]()
        for x, (start, stop) in zip(parts, itertools.pairwise(starts), strict=True):
            if isinstance(i, Node) or start <= i < stop:
                found = x.at([*index[:axis], i - start, *index[axis + 1 :]])
                chosen.append(
                    (nests.graph.index(i) >= start).select(found, chosen[-1]) if chosen else found
                )
        return chosen[-1]

    return tabulate(nests.graph, element, shape)


def _join_by_writes(nests: Nests, parts: dict[int, Unrolled], axis: int, shape: Shape) -> Unrolled:
    """Concatenate along a long axis by writing each part, keyed by its start, into a buffer."""
    graph, long = nests.graph, long_axes(shape)
    extents = tuple(shape[a] for a in long)
    steps = dict(zip(long, arrays.strides(extents), strict=True))

    def writes(x: Unrolled, start: int, place: list[Index]) -> Iterator[Write]:
        for k, a in enumerate(x.long_axes):
            place[a] = graph.iota(x.shape[a], k)
        for i in range(1 if axis in x.long_axes else x.shape[axis]):
            cell = x.at(place if axis in x.long_axes else [*place[:axis], i, *place[axis + 1 :]])
            source = nests.as_buffer(cell, x.extents) if cell.length else cell
            corner, always = graph.index((start + i) * steps[axis]), graph.constant(True)
            yield Write(corner, source, always, x.extents, tuple(steps[a] for a in x.long_axes))

    cells = np.empty(arrays.cell_shape(shape), object)
    for place in np.ndindex(cells.shape):
        found = [write for start, x in parts.items() for write in writes(x, start, list(place))]
        cells[place] = nests.assemble(found, extents)
    return Unrolled(shape, cells)


def _concatenate(nests: Nests, eqn: JaxprEqn, *parts: Unrolled) -> list[Unrolled]:
    return [_join(nests, parts, eqn.params["dimension"], *_shapes(eqn))]


def _stack(nests: Nests, eqn: JaxprEqn, *parts: Unrolled) -> list[Unrolled]:
    axis, (shape,) = eqn.params["axis"], _shapes(eqn)
    row = (*shape[:axis], 1, *shape[axis + 1 :])
    targets = [*range(axis), *range(axis + 1, len(shape))]
    return [_join(nests, [arrays.broadcast(x, row, targets) for x in parts], axis, shape)]


def _pad(nests: Nests, eqn: JaxprEqn, x: Unrolled, value: Unrolled) -> list[Unrolled]:
    padding = eqn.params["padding_config"]

    def source(x: Unrolled, index: list[Index]) -> Node:
        inner, is_inside = [], nests.graph.constant(math.prod(x.shape) > 0)
        for i, size, (low, _, gap) in zip(index, x.shape, padding, strict=True):
            offset, step = i - int(low), int(gap) + 1
            is_inside = is_inside & (offset >= 0) & (offset <= (size - 1) * step)
            if gap:
                is_inside &= nests.graph.index(offset % step).equals(0)
            inner.append(offset // step)
        if is_inside.known is not None and not is_inside.known:
            return value.scalar
        return is_inside.select(x.at(inner), value.scalar)

    return [read(nests, x, _shapes(eqn)[0], source)]


def _tile(nests: Nests, eqn: JaxprEqn, x: Unrolled) -> list[Unrolled]:
    return [read(nests, x, _shapes(eqn)[0], lambda x, i: x.at(list(map(operator.mod, i, x.shape))))]


def _transposed(x: Unrolled, order: Shape) -> Unrolled:
    targets = [order.index(axis) for axis in range(len(order))]
    return arrays.broadcast(x, tuple(x.shape[axis] for axis in order), targets)


def _reshape(nests: Nests, eqn: JaxprEqn, x: Unrolled) -> list[Unrolled]:
    """Translate `reshape` or `squeeze`."""
    (shape,), order = _shapes(eqn), eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    x = _transposed(x, order) if order else x
    if x.table is not None:
        return [Unrolled(shape, table=x.table)]
    if not (x.long_axes or long_axes(shape)):
        return [Unrolled(shape, x.cells.reshape(shape))]
    merges_axes = len(x.long_axes) > len(long_axes(shape)) and x.cells.size == 1
    if nests.has_buffers and merges_axes and x.scalar.op != "key":  # saves dividing indices
        return [Unrolled(shape, table=nests.as_buffer(x.scalar, x.extents))]

    def element(index: list[Index]) -> Node:
        groups = _reshape_groups(x.shape, shape)
        parts = (arrays.unravel(ravel(index[new], shape[new]), x.shape[old]) for old, new in groups)
        return x.at([i for part in parts for i in part])

    return [tabulate(nests.graph, element, shape)]


def _reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Yield the shortest runs of axes that hold the same elements in two shapes."""
    ends = [{math.prod(shape[:end]): end for end in range(len(shape) + 1)} for shape in (old, new)]
    cuts = [(0, 0), *((ends[0][size], ends[1][size]) for size in ends[0] if size in ends[1])]
    for (a, b), (c, d) in itertools.pairwise(cuts):
        yield slice(a, c), slice(b, d)


def _iota(nests: Nests, eqn: JaxprEqn) -> list[Unrolled]:
    axis, dtype, shape = (eqn.params[name] for name in ("dimension", "dtype", "shape"))
    return [tabulate(nests.graph, lambda i: nests.graph.index(i[axis]).astype(dtype), shape)]


RULES: dict[str, Callable[..., list[Unrolled]]] = {
    "broadcast_in_dim": lambda nests, eqn, x: [
        broadcast(nests, x, eqn.params["shape"], eqn.params["broadcast_dimensions"])
    ],
    "concatenate": _concatenate,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _rev,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": _stack,
    "tile": _tile,
    "transpose": lambda nests, eqn, x: [_transposed(x, eqn.params["permutation"])],
    "unstack": _unstack,
}
