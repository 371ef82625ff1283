"""The back ends. Each says whether it can take a program, what that costs, and compiles it."""

import abc
import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr

from jaxrig._compile import cpu_rewrites, executables, guards
from jaxrig._compile.kernel.graph import Unsupported
from jaxrig._compile.kernel.keys import is_key
from jaxrig._compile.llvm import ffi
from jaxrig._compile.llvm.launch import NativeProgram, longest_unrolled
from jaxrig._compile.llvm.layout import Layout, Layouts
from jaxrig._compile.program import Program
from jaxrig._compile.target import CompileTarget
from jaxrig._compile.triton.launch import FusedKernel
from jaxrig._jaxpr.cost import HIDDEN_LOOPS, Cost
from jaxrig._jaxpr.traversal import Array

BatchFunction = Callable[[Sequence[Array], Sequence[Array]], list[Array]]
"""From the leaves of a batch of any size, and the body constants, to the batch's results."""


class Estimate(NamedTuple):
    """In seconds on one core, from the program's size alone."""

    compiling: float
    each_item: float

    def total(self, count: int) -> float:
        return self.compiling + count * self.each_item


class Backend(abc.ABC):
    """A way to compute a batch of one program. `of` makes one."""

    program: Program

    @property
    def source(self) -> str | None:
        """What it generates, for people to read."""
        return None

    @abc.abstractmethod
    def estimate(self, count: int) -> Estimate:
        """For a worker that has this many items."""

    @abc.abstractmethod
    def lower(self, target: CompileTarget, may_be_transformed: bool) -> BatchFunction:
        """See `lowering.lower`."""


class Xla(Backend):
    """`jax.vmap` of the function, which takes any program."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def estimate(self, count: int) -> Estimate:
        program = self.program
        seconds = self.seconds(program.cost, count, program.item_bytes + program.result_bytes)
        return Estimate(self.compiling(program.cost_with_prologue), seconds)

    @staticmethod
    def compiling(cost: Cost) -> float:
        long_ones = cost.primitives & {*HIDDEN_LOOPS, "random_bits"}
        samplers = cost.primitives & {"random_gamma", "random_poisson"}
        return 0.06 + 0.002 * cost.num_equations + 0.3 * len(long_ones) + 0.7 * len(samplers)

    @staticmethod
    def seconds(cost: Cost, count: int, moved_bytes: int = 0) -> float:
        """For each of this many items."""
        is_scalar = count * cost.largest_intermediate < 256  # too little to fill its vectors
        work = cost.work * (1 if not cost.launches else 6 if is_scalar else 2)
        return (work + moved_bytes / 2) * 3e-10

    def body(self, target: CompileTarget) -> Jaxpr:
        return cpu_rewrites.apply(self.program.body) if target.is_tuned else self.program.body

    def lower(self, target: CompileTarget, may_be_transformed: bool) -> BatchFunction:
        body = functools.cache(lambda: self.body(target))
        guarded = functools.cache(lambda: guards.apply(body()))

        def on_batch(batch: Sequence[Array], body_consts: Sequence[Array]) -> list[Array]:
            def on_item(jaxpr: Jaxpr, item: Sequence[Array]) -> list[Array]:
                return jax.core.eval_jaxpr(jaxpr, (), *item, *body_consts)

            if len(batch[0]) > 1:
                return jax.vmap(functools.partial(on_item, guarded()))(batch)
            # Without vmap, branches stay branches and callbacks need no batching rule.
            item = [jax.lax.squeeze(x, (0,)) for x in batch]
            results = on_item(guarded() if may_be_transformed else body(), item)
            return [jax.lax.expand_dims(y, (0,)) for y in results]

        return on_batch


class _Generated(Backend):
    """Generates a kernel. It raises `Unsupported` when it is made, if there can be none."""

    @abc.abstractmethod
    def _call(
        self, target: CompileTarget, reference: Callable[..., list[Array]], inputs: list[Array]
    ) -> list[Array]:
        """The kernel's results for the leaves of a batch and the constants, with keys as words."""

    def lower(self, target: CompileTarget, may_be_transformed: bool) -> BatchFunction:
        with_vmap, count = Xla(self.program).lower(target, True), self.program.num_item_leaves
        types = [var.aval for var in self.program.body.invars]

        def reference(*inputs: Array) -> list[Array]:
            values = list(map(_from_words, inputs, types))
            return with_vmap(values[:count], values[count:])

        def on_batch(batch: Sequence[Array], body_consts: Sequence[Array]) -> list[Array]:
            inputs = [jnp.asarray(as_words(x)) for x in (*batch, *body_consts)]
            return self._call(target, reference, inputs)

        return _with_derivatives_of(with_vmap, on_batch) if may_be_transformed else on_batch


class Llvm(_Generated):
    """Machine code for this CPU."""

    def __init__(self, program: Program) -> None:
        self.program, self.native = program, NativeProgram(program.body, program.num_item_leaves)

    @property
    def source(self) -> str:
        return self.native.program.listing()

    def estimate(self, count: int) -> Estimate:
        return self.estimate_of(self.native.layouts, self.native.layouts.choose(count), count)

    @classmethod
    def estimate_of(cls, layouts: Layouts, layout: Layout, count: int) -> Estimate:
        padding = max(1, layout.items / max(count, 1))
        return Estimate(cls.compiling(layouts.size), padding * layout.ticks * 1.5e-10)

    @staticmethod
    def compiling(size: int) -> float:
        """The seconds for a kernel program of this many operations."""
        return 0.015 + 1.5e-4 * size

    def _call(
        self, target: CompileTarget, reference: Callable[..., list[Array]], inputs: list[Array]
    ) -> list[Array]:
        if target.platform != "cpu" or not self.program.result_bytes:
            return reference(*inputs)
        return ffi.call(self.native, reference, *inputs)


class Triton(_Generated):
    """One kernel for a GPU."""

    def __init__(self, program: Program) -> None:
        self.program, self.kernel = program, FusedKernel(program.body, program.num_item_leaves)

    @property
    def source(self) -> str:
        return self.kernel.source.text

    def estimate(self, count: int) -> Estimate:
        # Triton took 8 s for 2,700 operations, and 84 s for 9,000.
        flat = self.kernel.flat
        return Estimate(1 + math.pow(flat.size / 1000, 2), flat.likely_work * 1e-12)

    def _call(
        self, target: CompileTarget, reference: Callable[..., list[Array]], inputs: list[Array]
    ) -> list[Array]:
        gpu = target.gpu
        assert gpu is not None
        if gpu.platform == "cpu" or target.platform != "cpu":
            return self.kernel.evaluate(gpu, inputs)
        branches = {gpu.platform: lambda *xs: self.kernel.evaluate(gpu, xs), "default": reference}
        return jax.lax.platform_dependent(*inputs, **branches)  # type: ignore[no-any-return]


_BY_NAME: dict[str, Callable[[Program], Backend]] = {"vmap": Xla, "lanes": Llvm, "triton": Triton}


@executables.cached
def _attempt(program: Program, lowering: str) -> Backend | str:
    try:
        return _BY_NAME[lowering](program)
    except Unsupported as error:
        return str(error)


@executables.cached
def rough_compiling(program: Program) -> float:
    """The seconds that `Llvm` would take, at a glance."""
    return Llvm.compiling(longest_unrolled(program.body)[1])


def obstacle(program: Program, lowering: str) -> str | None:
    """A phrase for what the back end of this name cannot express."""
    return found if isinstance(found := _attempt(program, lowering), str) else None


def of(program: Program, lowering: str) -> Any:
    """The back end of this name, for a program in which it finds no `obstacle`."""
    if lowering == "vmap":  # equal programs can have different custom derivatives
        return Xla(program)
    found = copy.copy(_attempt(program, lowering))
    assert isinstance(found, Backend), found
    found.program = program
    return found


def as_words(x: Array) -> Array:
    """An array as a kernel takes it."""
    return jax.random.key_data(x) if is_key(getattr(x, "dtype", float)) else x


def _from_words(x: Array, aval: Any) -> Array:
    return jax.random.wrap_key_data(x, impl="threefry2x32") if is_key(aval.dtype) else x


def _with_derivatives_of(reference: BatchFunction, fused: BatchFunction) -> BatchFunction:
    """A kernel program has lost its custom derivatives, and a kernel has none at all."""

    def jvp(primals: Any, tangents: Any) -> Any:
        (batch, consts), dots = primals, [*tangents[0], *tangents[1]]
        leaves, count = [*batch, *consts], len(batch)
        moving = {i: dot for i, dot in enumerate(dots) if not isinstance(dot, SymbolicZero)}

        def of_moving(values: dict[int, Array]) -> list[Array]:
            inputs = [values.get(i, x) for i, x in enumerate(leaves)]
            return reference(inputs[:count], inputs[count:])

        return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))

    differentiable = jax.custom_jvp(fused)
    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable
