"""`Triton`: the back end that generates one kernel for a GPU, and its cost model."""

from collections.abc import Callable

import jax

from jaxrig._compile.generated import KernelBackend, cached_kernel
from jaxrig._compile.program import Program
from jaxrig._compile.target import CompileTarget
from jaxrig._compile.triton.launch import FusedKernel
from jaxrig._support.type_aliases import Array


class Triton(KernelBackend):
    """The back end that runs a program as one Triton kernel."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.kernel = cached_kernel(FusedKernel, program)

    @property
    def source(self) -> str:
        return self.kernel.source.text

    @property
    def compile_seconds(self) -> float:
        """An estimate of Triton's compile time: 8 s for 2,700 operations, and 84 s for 9,000."""
        return 1 + (self.kernel.flat.size / 1000) ** 2

    def call_kernel(
        self, target: CompileTarget, reference: Callable[..., list[Array]], inputs: list[Array]
    ) -> list[Array]:
        gpu = target.gpu
        assert gpu is not None
        if gpu.platform == "cpu" or target.platform != "cpu":
            return self.kernel.evaluate(gpu, inputs)
        # Tracing on a CPU for a GPU target: the platform is known only when the program is lowered.
        branches = {gpu.platform: lambda *xs: self.kernel.evaluate(gpu, xs), "default": reference}
        return jax.lax.platform_dependent(*inputs, **branches)  # type: ignore[no-any-return]
