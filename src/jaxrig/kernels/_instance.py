"""A kernel's definition, and one use of it on arrays of known types."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig._parallel.sizes import round_up
from jaxrig._triton import launches
from jaxrig._triton.launches import Launch, Runner, Types
from jaxrig.kernels import _tuning
from jaxrig.kernels._tuning import Candidate, Size, Space

Implementation = Callable[..., list[jax.Array]]

_COMPILER_OPTIONS = ("num_warps", "num_stages")


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    name: str
    reference: Callable[..., Any]
    launch: Callable[..., Any]
    arguments: tuple[str, ...]
    slopes: tuple[int, ...]
    """Places among the arguments."""
    key: tuple[Size, ...]
    space: Space
    example: Callable[..., Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True, repr=False)
class Instance:
    """Its results are the leaves of the reference's, and then the slopes if it has them."""

    kernel: Definition
    options: tuple[tuple[str, Any], ...]
    types: Types
    """With the axes of the batch."""
    depth: int = 0
    has_slopes: bool = False

    def __repr__(self) -> str:
        return self.kernel.name

    @property
    def item_types(self) -> Types:
        return tuple(jax.ShapeDtypeStruct(x.shape[self.depth :], x.dtype) for x in self.types)

    def on_item(self, *arrays: jax.Array) -> Any:
        return self.kernel.reference(*arrays, **dict(self.options))

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        function = self._with_slopes if self.has_slopes else self.on_item
        return jax.tree.leaves(launches.over_batch(function, self.depth)(*arrays))

    def _with_slopes(self, *arrays: jax.Array) -> list[jax.Array]:
        function, free = of_some(self.on_item, arrays, self.kernel.slopes)
        value, pull_back = jax.vjp(function, *free)
        return [value, *pull_back(jnp.ones_like(value))]

    def tangent(self, results: Sequence[jax.Array], tangents: dict[int, jax.Array]) -> jax.Array:
        """The value's, from the slopes among the results and some arguments' tangents, by place."""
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
        function = self.in_triton(_tuning.default(self.kernel.space), None, is_timed)
        return launches.launches_in(function, self.types)

    def _check_types(self, results: list[jax.Array]) -> None:
        item = dataclasses.replace(self, types=self.item_types, depth=0)
        expected = jax.eval_shape(item.reference, *item.types)
        if launches.types_of(results) != launches.types_of(expected):
            slopes = " and its slopes" if self.has_slopes else ""
            raise TypeError(
                f"The launch of {self} returns {_spell(results)}, where the reference's "
                f"value{slopes} would be {_spell(expected)}."
            )

    def bucket(self) -> str:
        """The same for instances that share a tuning result."""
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


def of_some(
    function: Callable[..., Any], arrays: Sequence[jax.Array], places: Sequence[int]
) -> tuple[Callable[..., Any], list[jax.Array]]:
    """The function of the arrays at these places, the rest being fixed, and those arrays."""

    def partial(*free: jax.Array) -> Any:
        return function(*(dict(enumerate(arrays)) | dict(zip(places, free, strict=True))).values())

    return partial, [arrays[i] for i in places]


def _spell(arrays: Sequence[Any]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
