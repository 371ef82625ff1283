"""Reads `x`, `y`, `sigma` and `mask`, and checks their shapes."""

import functools
import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxrig._fitting import arrays
from jaxrig._parallel.inputs import Array, PyTree


def read(
    x: PyTree, y: Any, sigma: Any, mask: Any, per_set: Collection[str]
) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
    """The fields of a `Regression` that all sets share, and those that each has for itself.

    `per_set` holds "y" if there are many sets.
    """
    values = arrays.as_array(y, "ys" if per_set else "y", may_stay=bool(per_set))
    if values.ndim < 1 + bool(per_set):
        shape = "(sets, points)" if per_set else "(points,)"
        raise ValueError(f"y{'s' * bool(per_set)} has shape {values.shape}, but needs {shape}.")
    reader = _Reader(values.shape[: bool(per_set)], values.shape[bool(per_set) :], per_set)
    reader.note_mask(y, "y", "y")
    if "x" in per_set and type(x) is list and all(np.ndim(row) < values.ndim for row in x):
        x = reader.x_leaf(x, "x")  # it holds a row for each set
    fields = {
        "x": arrays.map_arrays(reader.x_leaf, x, "x"),
        "y": values,
        "sigma": None if sigma is None else reader.like_y(sigma, "sigma"),
    }
    if mask is not None:
        reader.keep(reader.truths(mask), "mask")
    own = {name: fields.pop(name) for name in ("x", "y", "sigma") if name in per_set}
    # One program then serves every dtype. The sets' own arrays are converted a chunk at a time.
    fields |= {k: v.astype(float) for k, v in fields.items() if k != "x" and v is not None}
    weights: Array = reader.weights()
    (own if np.ndim(weights) > len(reader.shape) else fields)["weights"] = weights
    return dict.fromkeys(own) | fields, own


class _Reader:
    """Gathers the masks of all that it reads."""

    def __init__(
        self, sets: tuple[int, ...], shape: tuple[int, ...], per_set: Collection[str]
    ) -> None:
        self.sets, self.shape, self._per_set = sets, shape, per_set
        self._kept: list[Array] = []

    def _lead(self, argument: str) -> tuple[int, ...]:
        return self.sets if argument in self._per_set else ()

    def x_leaf(self, value: Any, name: str) -> Array:
        array, lead = arrays.as_array(value, name, may_stay="x" in self._per_set), self._lead("x")
        if array.shape[: len(lead)] != lead:
            raise ValueError(
                f"x is in per_set, so {name} needs a leading axis of {lead[0]}, one for each set, "
                f"but it has shape {array.shape}. Let the model close over what all sets share."
            )
        self.note_mask(value, name, "x")
        return array

    def like_y(self, value: Any, name: str) -> Array:
        lead = self._lead(name)
        array = arrays.as_array(value, name, may_stay=bool(lead) and name != "mask")
        own = array.shape[len(lead) :]
        fits = len(own) <= len(self.shape) and all(
            size in (1, needed) for size, needed in zip(own[::-1], self.shape[::-1], strict=False)
        )
        if not fits or array.shape[: len(lead)] != lead:
            is_per_set = self.sets and not lead and array.shape[:1] == self.sets
            raise ValueError(
                f"{name} has shape {array.shape}, which does not match y's {lead + self.shape}. "
                + (f"For one row per set, add {name!r} to per_set." if is_per_set else "")
                + ("" if is_per_set else "Give one value for each point.")
            )
        self.note_mask(value, name, name)
        return array

    def truths(self, mask: Any) -> Array:
        array = self.like_y(mask, "mask")
        if array.dtype != bool and not arrays.is_traced(array):
            rule = "A mask is true where a point counts, and false elsewhere."
            arrays.Fault("mask", array, (array != 0) & (array != 1), rule).refuse()
        return array.astype(bool, copy=False)

    def note_mask(self, value: Any, name: str, argument: str) -> None:
        masked: Array = arrays.mask_of(value)
        if masked is None:
            return
        if argument == "x":
            points = self._lead("x") + self.shape
            if masked.shape[: len(points)] != points:
                raise ValueError(
                    f"{name} has masked values, but its shape {masked.shape} does not line up with "
                    f"y's {points}. Pass its .filled(value), and a mask for the points."
                )
            masked = masked.reshape(*points, -1).any(axis=-1)
        self.keep(~masked, argument)

    def keep(self, kept: Array, argument: str) -> None:
        lead = self._lead(argument)
        missing = len(lead + self.shape) - kept.ndim
        kept = kept.reshape(lead + (1,) * missing + kept.shape[len(lead) :])
        self._kept.append(arrays.library(kept).broadcast_to(kept, lead + self.shape))

    def weights(self) -> Array | None:
        return functools.reduce(operator.and_, self._kept) if self._kept else None
