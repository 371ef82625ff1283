"""Rules for the primitives that read and write an array at traced indices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from jaxrig._compile.kernel.arrays import (
    Index,
    Shape,
    Unrolled,
    cell_shape,
    long_axes,
    ravel,
    strides,
    tabulate,
    unravel,
)
from jaxrig._compile.kernel.graph import Graph, Node, Unsupported, Write
from jaxrig._compile.kernel.loops import LoopBuilder
from jaxrig._compile.kernel.rules import movement

Combine = Callable[[Node, Node], Node]

_MAX_UNROLLED_WRITES = 4096  # each point may change each cell


def _clamp(start: Node, last: int) -> tuple[Node, Node]:
    """Return an index clamped to `[0, last]` as an int32, and whether it was in that range."""
    clamped = start.maximum(0).minimum(min(last, np.iinfo(start.dtype).max))
    return clamped.astype(np.int32), clamped.equals(start)


def _window_starts(x: Unrolled, starts: Sequence[Unrolled], sizes: Shape) -> list[Node]:
    limits = zip(starts, x.shape, sizes, strict=True)
    return [_clamp(start.scalar, whole - size)[0] for start, whole, size in limits]


def _dynamic_slice(
    loops: LoopBuilder, eqn: JaxprEqn, x: Unrolled, *starts: Unrolled
) -> list[Unrolled]:
    sizes = eqn.params["slice_sizes"]
    corner = _window_starts(x, starts, sizes)
    return [
        movement.read(loops.nests, x, sizes, lambda x, i: x.at(list(map(Node.__add__, corner, i))))
    ]


def _dynamic_update_slice(
    loops: LoopBuilder, eqn: JaxprEqn, x: Unrolled, window: Unrolled, *starts: Unrolled
) -> list[Unrolled]:
    if not math.prod(window.shape):
        return [x]
    corner, always = _window_starts(x, starts, window.shape), loops.graph.constant(True)
    return [_update(loops, x, corner, window.shape, always, lambda _, offsets: window.at(offsets))]


def _update(
    loops: LoopBuilder,
    x: Unrolled,
    corner: Sequence[Node],
    sizes: Shape,
    mask: Node,
    new: Callable[[Node, list[Node]], Node],
) -> Unrolled:
    """Replace each element of a window of `x` by `new(old, offsets)`, if `mask` holds.

    The result selects between the old and the new value of every element. The equivalent `Write`
    is recorded in `loops.window_writes`, so that a loop can instead update its state in place.
    """
    graph = loops.graph

    def locate(index: Sequence[Index], axes: Sequence[int]) -> tuple[list[Node], Node]:
        """Return an element's offsets in the window, and whether it is inside along `axes`."""
        offsets, is_inside = [], mask
        for axis, (i, start, size) in enumerate(zip(index, corner, sizes, strict=True)):
            offset = graph.index(0) if size == 1 else graph.index(i) - start
            offsets.append(offset)
            if axis in axes:
                is_inside &= start.equals(i) if size == 1 else (offset >= 0) & (offset < size)
        return offsets, is_inside

    def write(index: list[Index]) -> Write:
        """Express the update of one cell as a `Write`, which touches only the window."""
        offsets, is_inside = locate(index, [a for a in range(len(sizes)) if a not in x.long_axes])
        place, wide = list(index), [axis for axis in x.long_axes if sizes[axis] > 1]
        for axis in x.long_axes:
            if axis in wide:
                offsets[axis] = graph.iota(sizes[axis], wide.index(axis))
            place[axis] = corner[axis] + offsets[axis]
        source, extents = new(x.at(place), offsets), tuple(sizes[axis] for axis in wide)
        source = loops.nests.as_buffer(source, extents) if source.length else source
        first = graph.index(ravel([corner[axis] for axis in x.long_axes], x.extents))
        steps = dict(zip(x.long_axes, strides(x.extents), strict=True))
        return Write(first, source, is_inside, extents, tuple(steps[axis] for axis in wide))

    def element(index: list[Index]) -> Node:
        (offsets, is_inside), old = locate(index, range(len(sizes))), x.at(index)
        if is_inside.known is not None and not is_inside.known:
            return old
        updated = is_inside.select(new(old, offsets), old)
        if is_inside.length and updated.number > old.number:
            loops.window_writes.setdefault(updated, (old, functools.partial(write, index)))
        return updated

    return tabulate(graph, element, x.shape)


def _window_corner(
    x: Unrolled,
    indices: Unrolled,
    point: Sequence[Index],
    sizes: Shape,
    indexed_axes: Shape,
    batch_axes: dict[int, int],
    graph: Graph,
) -> tuple[list[Node], Node]:
    """Return the clamped start of a gather's or scatter's window, and whether it was in range."""
    corner, is_in_range = [graph.index(0)] * len(x.shape), graph.constant(True)
    for k, axis in enumerate(indexed_axes):
        start = indices.at([*point, k])
        corner[axis], fits = _clamp(start, x.shape[axis] - sizes[axis])
        is_in_range &= fits
    for axis, point_axis in batch_axes.items():
        corner[axis] = graph.index(point[point_axis])
    return corner, is_in_range


def _gather(loops: LoopBuilder, eqn: JaxprEqn, x: Unrolled, indices: Unrolled) -> list[Unrolled]:
    graph = loops.graph
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    batch = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    window_axes = [a for a in range(len(sizes)) if a not in (*numbers.collapsed_slice_dims, *batch)]
    result: Any = eqn.outvars[0].aval
    fills = eqn.params["mode"] == GatherScatterMode.FILL_OR_DROP

    def element(x: Unrolled, index: list[Index]) -> Node:
        point = [i for axis, i in enumerate(index) if axis not in numbers.offset_dims]
        place, fits = _window_corner(
            x, indices, point, sizes, numbers.start_index_map, batch, graph
        )
        for axis, result_axis in zip(window_axes, numbers.offset_dims, strict=True):
            place[axis] += index[result_axis]
        found = x.at(place)
        if not fills or fits.known:
            return found
        if found.op == "key":  # JAX fills in a key of all ones
            return found.graph.apply("key", *(fits.select(w, 2**32 - 1) for w in found.operands))
        return fits.select(found, graph.constant(eqn.params["fill_value"], result.dtype))

    return [movement.read(loops.nests, x, result.shape, element)]


def _scatter(
    combine: Combine,
    loops: LoopBuilder,
    eqn: JaxprEqn,
    x: Unrolled,
    indices: Unrolled,
    new: Unrolled,
) -> list[Unrolled]:
    """Apply the updates one point after another, in a loop if they are too many to unroll."""
    numbers, points = eqn.params["dimension_numbers"], indices.shape[:-1]
    if eqn.primitive.name == "scatter" and getattr(eqn.params["update_jaxpr"], "eqns", None):
        raise Unsupported("a function applied at an index")
    if not math.prod(new.shape):
        return [x]
    batch = dict(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    axes = [a for a in range(len(x.shape)) if a not in (*numbers.inserted_window_dims, *batch)]
    window_axes = dict(zip(numbers.update_window_dims, axes, strict=True))
    lengths = {axis: new.shape[new_axis] for new_axis, axis in window_axes.items()}
    sizes = tuple(lengths.get(axis, 1) for axis in range(len(x.shape)))
    clips = eqn.params["mode"] == GatherScatterMode.CLIP

    def element(point: Sequence[Index], old: Node, offsets: list[Node]) -> Node:
        rest = iter(point)
        index = [
            offsets[window_axes[a]] if a in window_axes else next(rest)
            for a in range(len(new.shape))
        ]
        return combine(old, new.at(index))

    def at_point(x: Unrolled, point: Sequence[Index]) -> Unrolled:
        mapped = numbers.scatter_dims_to_operand_dims
        corner, fits = _window_corner(x, indices, point, sizes, mapped, batch, loops.graph)
        return _update(loops, x, corner, sizes, fits | clips, functools.partial(element, point))

    count = math.prod(points)
    if long_axes(points) or count * math.prod(cell_shape(x.shape)) > _MAX_UNROLLED_WRITES:
        new = loops.nests.store_for_serial_loop(new)
        return loops.repeat(count, [x], lambda state, i: [at_point(state[0], unravel(i, points))])
    return [functools.reduce(at_point, np.ndindex(points), x)]


RULES: dict[str, Callable[..., list[Unrolled]]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, lambda old, new: new),
    "scatter-add": functools.partial(_scatter, Node.__add__),
    "scatter-sub": functools.partial(_scatter, Node.__sub__),
    "scatter-mul": functools.partial(_scatter, Node.__mul__),
    "scatter-max": functools.partial(_scatter, Node.maximum),
    "scatter-min": functools.partial(_scatter, Node.minimum),
}
