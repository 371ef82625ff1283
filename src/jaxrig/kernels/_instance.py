"""A kernel's `Definition`, and an `Instance` of it for arrays of known types.

A kernel's *slopes* are the gradients that it computes in the same pass as its value.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig._parallel.planning.sizes import round_up
from jaxrig._triton import launches
from jaxrig._triton.launches import Launch, Runner, Types
from jaxrig.kernels import _tuning
from jaxrig.kernels._tuning import Candidate, Size, Space

Implementation = Callable[..., list[jax.Array]]

_COMPILER_OPTIONS = ("num_warps", "num_stages")


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """The arguments of `define`, validated. `slopes` holds positions in `arguments`."""

    name: str
    reference: Callable[..., Any]
    launch: Callable[..., Any]
    arguments: tuple[str, ...]
    slopes: tuple[int, ...]
    key: tuple[Size, ...]
    space: Space
    example: Callable[..., Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True, repr=False)
class Instance:
    """A kernel with its static options and input types, as it is called in one place.

    `types` include the `depth` leading axes that `vmap` has added. The results are the leaves of
    the reference's result, and then the slopes if `has_slopes` is set.
    """

    kernel: Definition
    options: tuple[tuple[str, Any], ...]
    types: Types
    depth: int = 0
    has_slopes: bool = False

    def __repr__(self) -> str:
        return self.kernel.name

    @property
    def item_types(self) -> Types:
        return tuple(jax.ShapeDtypeStruct(x.shape[self.depth :], x.dtype) for x in self.types)

    def on_item(self, *arrays: jax.Array) -> Any:
        """Apply the user's reference to one item."""
        return self.kernel.reference(*arrays, **dict(self.options))

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        """Compute the results for the whole batch in plain JAX."""
        function = self._with_slopes if self.has_slopes else self.on_item
        return jax.tree.leaves(launches.over_batch(function, self.depth)(*arrays))

    def _with_slopes(self, *arrays: jax.Array) -> list[jax.Array]:
        function, free = with_free_arguments(self.on_item, arrays, self.kernel.slopes)
        value, pull_back = jax.vjp(function, *free)
        return [value, *pull_back(jnp.ones_like(value))]

    def tangent(self, results: Sequence[jax.Array], tangents: dict[int, jax.Array]) -> jax.Array:
        """Return the value's tangent, from the results' slopes and the tangents by position."""
        value, *slopes = results
        terms = [
            (slope * tangents[i]).sum(range(value.ndim, slope.ndim)).astype(value.dtype)
            for i, slope in zip(self.kernel.slopes, slopes, strict=True)
            if i in tangents
        ]
        return sum(terms[1:], terms[0])

    def in_triton(
        self, candidate: Candidate, runner: Runner | None, is_timed: bool = False
    ) -> Implementation:
        """Return the function that computes the batch's results with this candidate."""
        options = {k: v for k, v in candidate.items() if k in _COMPILER_OPTIONS}
        keywords = {k: v for k, v in candidate.items() if k not in options} | dict(self.options)
        if self.kernel.slopes:
            keywords["slopes"] = self.has_slopes
        call = launches.launcher(runner, options, is_timed)

        def on_item(*arrays: jax.Array) -> list[jax.Array]:
            results = jax.tree.leaves(self.kernel.launch(call, *arrays, **keywords))
            self._check_types(results)
            return results

        return launches.over_batch(on_item, self.depth)

    def launches(self, is_timed: bool = False) -> list[Launch]:
        """Return the launches that the default candidate makes."""
        function = self.in_triton(_tuning.default(self.kernel.space), None, is_timed)
        return launches.launches_in(function, self.types)

    def _check_types(self, results: list[jax.Array]) -> None:
        item = dataclasses.replace(self, types=self.item_types, depth=0)
        expected = jax.eval_shape(item.reference, *item.types)
        if launches.types_of(results) != launches.types_of(expected):
            slopes = " and its slopes" if self.has_slopes else ""
            raise TypeError(
                f"The launch of {self} returns {_describe_types(results)}, where the reference's "
                f"value{slopes} would be {_describe_types(expected)}."
            )

    def bucket(self) -> str:
        """Return the key of the tuning result, which instances of similar shapes share."""
        shapes = dict(zip(self.kernel.arguments, (x.shape for x in self.item_types), strict=True))
        fields = [
            "x".join(str(size.of(shapes)) for size in self.kernel.key),
            ",".join(x.dtype.name for x in self.types),
            *(f"{name}={value}" for name, value in self.options),
            "slopes" if self.has_slopes else "",
        ]
        if (items := math.prod(launches.batch_shape(self.types, self.depth))) > 1:
            sizes = zip(shapes, self.types, strict=True)
            batched = ",".join(name for name, x in sizes if math.prod(x.shape[: self.depth]) > 1)
            fields.append(f"batch={round_up(items)}({batched})")
        return " ".join(filter(None, fields))


def with_free_arguments(
    function: Callable[..., Any], arrays: Sequence[jax.Array], places: Sequence[int]
) -> tuple[Callable[..., Any], list[jax.Array]]:
    """Fix a function's arguments except those at `places`. Return it and the free arrays."""

    def partial(*free: jax.Array) -> Any:
        return function(*(dict(enumerate(arrays)) | dict(zip(places, free, strict=True))).values())

    return partial, [arrays[i] for i in places]


def _describe_types(arrays: Sequence[Any]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
