"""Rules for the primitives that only rearrange an array. Each says where an element comes from."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig._compile.kernel import arrays
from jaxrig._compile.kernel.arrays import (
    Index,
    Shape,
    Unrolled,
    long_axes,
    ravel,
    tabulate,
    unravel,
)
from jaxrig._compile.kernel.graph import Node, Write
from jaxrig._compile.kernel.nests import Nests

_MOST_SELECTED_PARTS = 5

Source = Callable[[Unrolled, list[Index]], Node]
"""From an operand and an index into the result, to the element there."""


def broadcast(nests: Nests, x: Unrolled, shape: Shape, targets: Sequence[int]) -> Unrolled:
    """`arrays.broadcast`, which first stores what a further long axis would compute again."""
    is_repeated = len(long_axes(shape)) > len(x.long_axes)
    return arrays.broadcast(nests.for_many_readers(x) if is_repeated else x, shape, targets)


def aligned(nests: Nests, shape: Shape, operands: Sequence[Unrolled]) -> Sequence[Unrolled]:
    """The operands of an elementwise primitive, with long axes counted as the result's are."""
    if len(long_axes(shape)) < 2:
        return operands
    return [broadcast(nests, x, shape, range(len(x.shape))) for x in operands]


def read(nests: Nests, x: Unrolled, shape: Shape, source: Source) -> Unrolled:
    """An array of elements of `x`. Another reader, as in a stencil, may want the same ones."""
    if long_axes(shape):
        x = nests.for_many_readers(x)
    return tabulate(nests.graph, lambda index: source(x, index), shape)


def _shapes(eqn: JaxprEqn) -> list[Shape]:
    avals: list[Any] = [var.aval for var in eqn.outvars]
    return [aval.shape for aval in avals]


def _window(nests: Nests, x: Unrolled, starts: Shape, steps: Shape, shape: Shape) -> Unrolled:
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


def _joined(nests: Nests, parts: Sequence[Unrolled], axis: int, shape: Shape) -> Unrolled:
    parts = [x for x in parts if x.shape[axis]]
    starts = [0, *itertools.accumulate(x.shape[axis] for x in parts)]
    is_chain = len(parts) <= _MOST_SELECTED_PARTS or axis not in long_axes(shape)
    if nests.has_buffers and not is_chain and parts[0].at([0] * len(shape)).op != "key":
        return _assembled(nests, dict(zip(starts, parts, strict=False)), axis, shape)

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


def _assembled(nests: Nests, parts: dict[int, Unrolled], axis: int, shape: Shape) -> Unrolled:
    """Write each part at its start on a long axis, where a formula would compute them all."""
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

    cells = np.empty(arrays.short(shape), object)
    for place in np.ndindex(cells.shape):
        found = [write for start, x in parts.items() for write in writes(x, start, list(place))]
        cells[place] = nests.assemble(found, extents)
    return Unrolled(shape, cells)


def _concatenate(nests: Nests, eqn: JaxprEqn, *parts: Unrolled) -> list[Unrolled]:
    return [_joined(nests, parts, eqn.params["dimension"], *_shapes(eqn))]


def _stack(nests: Nests, eqn: JaxprEqn, *parts: Unrolled) -> list[Unrolled]:
    axis, (shape,) = eqn.params["axis"], _shapes(eqn)
    row, targets = (
        (*shape[:axis], 1, *shape[axis + 1 :]),
        [*range(axis), *range(axis + 1, len(shape))],
    )
    return [_joined(nests, [arrays.broadcast(x, row, targets) for x in parts], axis, shape)]


def _pad(nests: Nests, eqn: JaxprEqn, x: Unrolled, value: Unrolled) -> list[Unrolled]:
    def source(x: Unrolled, index: list[Index]) -> Node:
        inner, is_inside = [], nests.graph.constant(math.prod(x.shape) > 0)
        for i, size, (low, _, gap) in zip(
            index, x.shape, eqn.params["padding_config"], strict=True
        ):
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
    """Serves `squeeze` too."""
    (shape,), order = _shapes(eqn), eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    x = _transposed(x, order) if order else x
    if x.table is not None:
        return [Unrolled(shape, table=x.table)]
    if not (x.long_axes or long_axes(shape)):
        return [Unrolled(shape, x.cells.reshape(shape))]
    merges_axes = len(x.long_axes) > len(long_axes(shape)) and x.cells.size == 1
    if nests.has_buffers and merges_axes and x.scalar.op != "key":  # this spares dividing indices
        return [Unrolled(shape, table=nests.as_buffer(x.scalar, x.extents))]

    def element(index: list[Index]) -> Node:
        groups = _groups(x.shape, shape)
        parts = (unravel(ravel(index[new], shape[new]), x.shape[old]) for old, new in groups)
        return x.at([i for part in parts for i in part])

    return [tabulate(nests.graph, element, shape)]


def _groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements in two shapes."""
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
