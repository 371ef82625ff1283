"""What the back ends that generate a kernel share: its cache, its inputs and its derivatives."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr

from jaxrig._compile import executables
from jaxrig._compile.interface import Backend, BatchFunction
from jaxrig._compile.kernel.graph import Unsupported
from jaxrig._compile.kernel.rules.keys import is_key
from jaxrig._compile.program import Program
from jaxrig._compile.target import CompileTarget
from jaxrig._compile.xla.backend import Xla
from jaxrig._jaxpr.key_arrays import key_bits
from jaxrig._support.type_aliases import Array

Kernel = TypeVar("Kernel")


class KernelBackend(Backend):
    """A back end that computes values in a generated kernel, and derivatives with `vmap`."""

    @abc.abstractmethod
    def call_kernel(
        self, target: CompileTarget, reference: Callable[..., list[Array]], inputs: list[Array]
    ) -> list[Array]:
        """Return the kernel's results.

        `inputs` are the batch's leaves and then the body constants, with random keys as their bits.
        `reference(*inputs)` computes the same with `vmap`, for wherever the kernel cannot run.
        """

    def lower(self, target: CompileTarget, may_be_transformed: bool) -> BatchFunction:
        with_vmap, count = Xla(self.program).lower(target, True), self.program.num_item_leaves
        types = [var.aval for var in self.program.body.invars]

        def reference(*inputs: Array) -> list[Array]:
            values = list(map(_restore_keys, inputs, types))
            return with_vmap(values[:count], values[count:])

        # A primitive's parameters are digested by their repr, and stored checkpoints hold this one.
        reference.__qualname__ = "_Generated.lower.<locals>.reference"

        def on_batch(batch: Sequence[Array], body_consts: Sequence[Array]) -> list[Array]:
            inputs = [jnp.asarray(key_bits(x)) for x in (*batch, *body_consts)]
            return self.call_kernel(target, reference, inputs)

        return _with_derivatives_of(with_vmap, on_batch) if may_be_transformed else on_batch


def cached_kernel(build: Callable[[Jaxpr, int], Kernel], program: Program) -> Kernel:
    """Return `build(body, num_item_leaves)`, or raise `Unsupported`. Both outcomes are cached.

    Only the kernel is shared, not the back end, as equal programs can differ in custom derivatives.
    """
    if isinstance(kernel := _kernel_or_reason(build, program), str):
        raise Unsupported(kernel)
    return kernel  # type: ignore[no-any-return]


@executables.cached
def _kernel_or_reason(build: Callable[[Jaxpr, int], Any], program: Program) -> Any:
    try:
        return build(program.body, program.num_item_leaves)
    except Unsupported as error:
        return str(error)


def _restore_keys(x: Array, aval: Any) -> Array:
    return jax.random.wrap_key_data(x, impl="threefry2x32") if is_key(aval.dtype) else x


def _with_derivatives_of(reference: BatchFunction, fused: BatchFunction) -> BatchFunction:
    """Return `fused` with the JVP of `reference`.

    A kernel cannot be differentiated, and its kernel program has lost any custom derivatives.
    """

    def jvp(primals: Any, tangents: Any) -> Any:
        (batch, consts), dots = primals, [*tangents[0], *tangents[1]]
        leaves, count = [*batch, *consts], len(batch)
        nonzero = {i: dot for i, dot in enumerate(dots) if not isinstance(dot, SymbolicZero)}

        def of_perturbed(values: dict[int, Array]) -> list[Array]:
            inputs = [values.get(i, x) for i, x in enumerate(leaves)]
            return reference(inputs[:count], inputs[count:])

        return jax.jvp(of_perturbed, ({i: leaves[i] for i in nonzero},), (nonzero,))

    differentiable = jax.custom_jvp(fused)
    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable
