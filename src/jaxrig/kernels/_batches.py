"""Under `vmap`, every array gains a leading axis: of the batch's size, or of 1 if it is shared."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Types = tuple[jax.ShapeDtypeStruct, ...]


def types_of(arrays: Sequence[Any]) -> Types:
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def with_leading_axis(arrays: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    return [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]


def shape(types: Types, depth: int) -> tuple[int, ...]:
    """The shape of the batch, after `depth` nested `vmap`s."""
    return np.broadcast_shapes(*(x.shape[:depth] for x in types))


def strides(x: jax.ShapeDtypeStruct, depth: int) -> list[int]:
    """In elements, along each axis of the batch."""
    return [0 if x.shape[axis] == 1 else math.prod(x.shape[axis + 1 :]) for axis in range(depth)]


def over(function: Callable[..., Any], depth: int) -> Callable[..., Any]:
    """Extend a function of one item to the batch."""

    def batched(*arrays: jax.Array) -> Any:
        (size,) = shape(types_of(arrays), 1)
        axes = tuple(0 if len(x) == size else None for x in arrays)
        mapped = (x if len(x) == size else x[0] for x in arrays)
        return jax.vmap(over(function, depth - 1), axes)(*mapped)

    return batched if depth else function
