"""`Llvm`: the back end that compiles a kernel for this CPU, and its cost model."""

from collections.abc import Callable

from jax.extend.core import Jaxpr

from jaxrig._compile.generated import KernelBackend, cached_kernel
from jaxrig._compile.interface import Estimate
from jaxrig._compile.llvm import ffi
from jaxrig._compile.llvm.launch import NativeProgram, longest_unrolled
from jaxrig._compile.llvm.layout import Layout, Layouts
from jaxrig._compile.program import Program
from jaxrig._compile.target import CompileTarget
from jaxrig._support.type_aliases import Array

_SECONDS_PER_TICK = 1.5e-10


class Llvm(KernelBackend):
    """The back end that runs a program as native SIMD code."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.native = cached_kernel(NativeProgram, program)

    @property
    def source(self) -> str:
        return self.native.program.listing()

    def estimate(self, count: int) -> Estimate:
        """Estimate the times for a worker that has `count` items."""
        return self.estimate_of(self.native.layouts, self.native.layouts.choose(count), count)

    @staticmethod
    def estimate_of(layouts: Layouts, layout: Layout, count: int) -> Estimate:
        """Estimate the times for `count` items in a given layout, whose idle lanes cost too."""
        padding = max(1, layout.items / max(count, 1))
        return Estimate(_compile_seconds(layouts.size), padding * layout.ticks * _SECONDS_PER_TICK)

    def call_kernel(
        self, target: CompileTarget, reference: Callable[..., list[Array]], inputs: list[Array]
    ) -> list[Array]:
        if target.platform != "cpu" or not self.program.result_bytes:
            return reference(*inputs)
        return ffi.call(self.native, reference, *inputs)


def rough_compile_seconds(jaxpr: Jaxpr) -> float:
    """Estimate how long LLVM takes to compile a jaxpr, without the cost of unrolling it."""
    return _compile_seconds(longest_unrolled(jaxpr)[1])


def _compile_seconds(num_operations: int) -> float:
    return 0.015 + 1.5e-4 * num_operations
