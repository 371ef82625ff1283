"""Converts between the user's data, perhaps complex or a dict, and the solver's one real array."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxrig._inputs import arrays, key_order
from jaxrig._inputs.key_order import KeyOrder
from jaxrig._jaxpr.reachability.walk import Immutable
from jaxrig._support.type_aliases import Array, PyTree


class Part(NamedTuple):
    """One data set of a fit. If it is complex, its *real form* has a last axis of length 2."""

    path: str
    """The suffix that names this part in messages about `y`, such as "['north']"."""
    shape: tuple[int, ...]
    is_complex: bool

    @property
    def real_shape(self) -> tuple[int, ...]:
        return (*self.shape, 2) if self.is_complex else self.shape

    def to_real(self, values: Array) -> Array:
        if not self.is_complex:
            return values
        return arrays.library(values).stack([values.real, values.imag], axis=-1)

    def from_real(self, values: Array) -> Array:
        return values[..., 0] + 1j * values[..., 1] if self.is_complex else values

    def repeat(self, values: Array) -> Array:
        """Return one value for each point in the real form, repeated for a complex point."""
        return arrays.library(values).stack([values] * 2, axis=-1) if self.is_complex else values

    def first(self, values: Array) -> Array:
        """Undo `repeat`, by taking the value that goes with each point's real part."""
        return values[..., 0] if self.is_complex else values


@dataclasses.dataclass(frozen=True)
class DataLayout(Immutable):
    """The layout of the data in one real array. Every method keeps leading axes.

    The parts of a joint fit are flattened and lie end to end. A single part keeps its shape.
    """

    structure: PyTreeDef
    parts: tuple[Part, ...]
    order: KeyOrder

    @classmethod
    def of(cls, tree: PyTree, leading_axes: int = 0) -> Self:
        leaves, structure = jax.tree.flatten_with_path(tree)
        parts = (
            Part(jax.tree_util.keystr(path), x.shape[leading_axes:], x.dtype.kind == "c")
            for path, x in leaves
        )
        return cls(structure, tuple(parts), key_order.of(tree))

    @property
    def is_joint(self) -> bool:
        return not jax.tree_util.treedef_is_leaf(self.structure)

    @property
    def is_plain(self) -> bool:
        """Whether the data are one real array, and so their own real form."""
        return not (self.is_joint or self.parts[0].is_complex)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._ends[-1],) if self.is_joint else self.parts[0].real_shape

    @property
    def _ends(self) -> list[int]:
        return [0, *itertools.accumulate(math.prod(part.real_shape) for part in self.parts)]

    def split(self, values: Array) -> list[Array]:
        """Split the real array into the real form of each part."""
        if not self.is_joint:
            return [values]
        return [
            values[..., start:stop].reshape((*values.shape[:-1], *part.real_shape))
            for part, (start, stop) in zip(self.parts, itertools.pairwise(self._ends), strict=True)
        ]

    def join(self, pieces: Sequence[Array]) -> Array:
        """Join the real forms of the parts into the real array."""
        if not self.is_joint:
            return pieces[0]
        flat = [
            x.reshape(*x.shape[: x.ndim - len(part.real_shape)], math.prod(part.real_shape))
            for part, x in zip(self.parts, pieces, strict=True)
        ]
        return arrays.library(flat).concatenate(flat, axis=-1)

    def pack(self, tree: PyTree) -> Array:
        """Convert data from the user's form to the real array."""
        return self.join(list(map(Part.to_real, self.parts, jax.tree.leaves(tree))))

    def unpack(self, values: Array) -> PyTree:
        """Convert the real array to the user's form."""
        return self.tree(map(Part.from_real, self.parts, self.split(values)))

    def tree(self, leaves: Iterable[Any]) -> PyTree:
        """Arrange one value for each part in the structure and order of the user's data."""
        return key_order.restore(self.structure.unflatten(leaves), self.order)

    def label(self, index: tuple[int, ...]) -> str:
        """Return the name of the point at an index into the real array, such as "y['a'][3]"."""
        is_there: Any = np.zeros(self.shape, bool)
        is_there[index] = True
        part, found = next(
            (part, np.argwhere(x)[0])
            for part, x in zip(self.parts, self.split(is_there), strict=True)
            if x.any()
        )
        return f"y{part.path}{found[: len(part.shape)].tolist()}"
