"""Rules for the primitives that rearrange an array, or read and write it at traced indices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from jaxrig._compile.kernel.arrays import LONGEST_UNROLLED, Shape, Unrolled, move, tabulate
from jaxrig._compile.kernel.graph import Graph, Node, Unsupported

Combine = Callable[[Node, Node], Node]


def _broadcast(x: Any, *, shape: Shape, broadcast_dimensions: Shape, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: Any, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Any:
    return x[(*map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...)]


def _pad(x: Any, value: Any, *, padding_config: Any) -> Any:
    for axis, (low, high, interior) in enumerate(padding_config):
        x = np.moveaxis(x, axis, 0)
        places = low + np.arange(len(x)) * (interior + 1)
        size = low + len(x) + max(len(x) - 1, 0) * interior + high
        padded, is_kept = np.full((size, *x.shape[1:]), value), (places >= 0) & (places < size)
        padded[places[is_kept]] = x[is_kept]
        x = np.moveaxis(padded, 0, axis)
    return x


# Each takes NumPy arrays and the primitive's parameters.
MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "pad": _pad,
    "reshape": lambda x, new_sizes, dimensions, **_: (
        x.transpose(dimensions) if dimensions else x
    ).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}


def _rearrange(graph: Graph, eqn: JaxprEqn, *arrays: Unrolled) -> list[Unrolled]:
    def on_numbers(*numbers: Any) -> list[Any]:
        results = MOVES[eqn.primitive.name](*numbers, **eqn.params)
        return list(map(np.asarray, results if eqn.primitive.multiple_results else [results]))

    return move(graph, on_numbers, arrays)


def _iota(graph: Graph, eqn: JaxprEqn) -> list[Unrolled]:
    axis, dtype, shape = (eqn.params[name] for name in ("dimension", "dtype", "shape"))
    return [tabulate(graph, lambda index: index[axis].astype(dtype), shape)]


def _clamp(start: Node, last: int) -> tuple[Node, Node]:
    """An index of any integer type as an int32 from 0 to `last`, and whether it was in range."""
    clamped = start.maximum(0).minimum(min(last, np.iinfo(start.dtype).max))
    return clamped.astype(np.int32), clamped.equals(start)


def _window_starts(x: Unrolled, starts: Sequence[Unrolled], sizes: Shape) -> list[Node]:
    limits = zip(starts, x.shape, sizes, strict=True)
    return [_clamp(start.scalar, whole - size)[0] for start, whole, size in limits]


def _dynamic_slice(graph: Graph, eqn: JaxprEqn, x: Unrolled, *starts: Unrolled) -> list[Unrolled]:
    sizes = eqn.params["slice_sizes"]
    corner = _window_starts(x, starts, sizes)
    return [tabulate(graph, lambda index: x.at(list(map(Node.__add__, corner, index))), sizes)]


def _dynamic_update_slice(
    graph: Graph, eqn: JaxprEqn, x: Unrolled, window: Unrolled, *starts: Unrolled
) -> list[Unrolled]:
    if not math.prod(window.shape):
        return [x]
    corner = _window_starts(x, starts, window.shape)
    return [_update(graph, x, corner, window.shape, lambda old, offsets: window.at(offsets))]


def _update(
    graph: Graph,
    x: Unrolled,
    corner: Sequence[Node],
    sizes: Shape,
    new: Callable[[Node, list[Node]], Node],
) -> Unrolled:
    """Replace each element of a window by `new` of it and of its index within the window."""

    def element(index: list[Node]) -> Node:
        offsets, is_inside = [], graph.constant(True)
        for i, start, size in zip(index, corner, sizes, strict=True):
            offset, is_in_range = (
                (graph.constant(0, np.int32), i.equals(start))
                if size == 1
                else _clamp(i - start, size - 1)
            )
            offsets.append(offset)
            is_inside &= is_in_range
        old = x.at(index)
        return old if is_inside.known is np.False_ else is_inside.select(new(old, offsets), old)

    return tabulate(graph, element, x.shape)


def _corner(
    x: Unrolled,
    indices: Unrolled,
    point: list[Node],
    sizes: Shape,
    indexed_axes: Shape,
    batch_axes: dict[int, int],
    graph: Graph,
) -> tuple[list[Node], Node]:
    """Where a gather's or a scatter's window begins for one point, and whether it is in range."""
    corner, is_in_range = [graph.constant(0, np.int32)] * len(x.shape), graph.constant(True)
    for k, axis in enumerate(indexed_axes):
        start = indices.at([*point, graph.constant(k, np.int32)])
        corner[axis], fits = _clamp(start, x.shape[axis] - sizes[axis])
        is_in_range &= fits
    for axis, point_axis in batch_axes.items():
        corner[axis] = point[point_axis]
    return corner, is_in_range


def _gather(graph: Graph, eqn: JaxprEqn, x: Unrolled, indices: Unrolled) -> list[Unrolled]:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    batch = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    window_axes = [a for a in range(len(sizes)) if a not in (*numbers.collapsed_slice_dims, *batch)]
    result: Any = eqn.outvars[0].aval
    fills = eqn.params["mode"] == GatherScatterMode.FILL_OR_DROP

    def element(index: list[Node]) -> Node:
        point = [i for axis, i in enumerate(index) if axis not in numbers.offset_dims]
        place, fits = _corner(x, indices, point, sizes, numbers.start_index_map, batch, graph)
        for axis, result_axis in zip(window_axes, numbers.offset_dims, strict=True):
            place[axis] += index[result_axis]
        found = x.at(place)
        if not fills or fits.known:
            return found
        if found.op == "key":  # JAX fills in a key of all ones
            return found.graph.apply("key", *(fits.select(w, 2**32 - 1) for w in found.operands))
        return fits.select(found, graph.constant(eqn.params["fill_value"], result.dtype))

    return [tabulate(graph, element, result.shape)]


def _scatter(
    combine: Combine, graph: Graph, eqn: JaxprEqn, x: Unrolled, indices: Unrolled, new: Unrolled
) -> list[Unrolled]:
    numbers, points = eqn.params["dimension_numbers"], indices.shape[:-1]
    if eqn.primitive.name == "scatter" and getattr(eqn.params["update_jaxpr"], "eqns", None):
        raise Unsupported("a function applied at an index")
    if not math.prod(new.shape):
        return [x]
    if max(points, default=0) > LONGEST_UNROLLED:
        raise Unsupported(f"writing at a grid of indices with a side over {LONGEST_UNROLLED}")
    batch = dict(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    axes = [a for a in range(len(x.shape)) if a not in (*numbers.inserted_window_dims, *batch)]
    window_axes = dict(zip(numbers.update_window_dims, axes, strict=True))
    lengths = {axis: new.shape[new_axis] for new_axis, axis in window_axes.items()}
    sizes = tuple(lengths.get(axis, 1) for axis in range(len(x.shape)))
    clips = eqn.params["mode"] == GatherScatterMode.CLIP

    def element(point: list[Node], fits: Node, old: Node, offsets: list[Node]) -> Node:
        rest = iter(point)
        index = [
            offsets[window_axes[a]] if a in window_axes else next(rest)
            for a in range(len(new.shape))
        ]
        combined = combine(old, new.at(index))
        return combined if clips else fits.select(combined, old)

    for place in np.ndindex(points):
        point, mapped = (
            [graph.constant(i, np.int32) for i in place],
            numbers.scatter_dims_to_operand_dims,
        )
        corner, fits = _corner(x, indices, point, sizes, mapped, batch, graph)
        x = _update(graph, x, corner, sizes, functools.partial(element, point, fits))
    return [x]


def is_long_scatter(eqn: JaxprEqn) -> bool:
    """Whether it writes at a long list of indices, as a histogram does."""
    if not eqn.primitive.name.startswith("scatter"):
        return False
    indices: Any = eqn.invars[1].aval
    is_batched = eqn.params["dimension_numbers"].operand_batching_dims
    return indices.ndim == 2 and indices.shape[0] > LONGEST_UNROLLED and not is_batched


def scatter_in_turn(eqn: JaxprEqn, x: jax.Array, indices: jax.Array, new: jax.Array) -> jax.Array:
    """Such a scatter, as a loop over its indices."""
    (axis,) = set(range(new.ndim)) - set(eqn.params["dimension_numbers"].update_window_dims)

    def write(i: jax.Array, x: jax.Array) -> Any:
        one = lax.dynamic_slice_in_dim(indices, i, 1), lax.dynamic_slice_in_dim(new, i, 1, axis)
        return eqn.primitive.bind(x, *one, **eqn.params)

    written: jax.Array = lax.fori_loop(0, len(indices), write, x)
    return written


RULES: dict[str, Callable[..., list[Unrolled]]] = {
    **dict.fromkeys(MOVES, _rearrange),
    "iota": _iota,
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
