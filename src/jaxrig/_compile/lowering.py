"""`lower`: the one place where the function of an item becomes the function of a batch."""

import contextvars
import functools
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr
from jax.sharding import Sharding

from jaxrig import _jax_internals, _versions
from jaxrig._compile import cpu_rewrites, executables, fusing, guards, native
from jaxrig._compile.executables import CompilerOptions, Executable
from jaxrig._compile.kernel.keys import is_key
from jaxrig._compile.lanes.evaluate import evaluate
from jaxrig._compile.program import Program
from jaxrig._config import state
from jaxrig._hardware import cpu
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._jaxpr.traversal import Array, equations
from jaxrig._triton import gpus
from jaxrig._triton.gpus import Gpu

BatchFunction = Callable[[Sequence[Array], Sequence[Array]], list[Array]]
"""From the leaves of a batch of any size, and the body constants, to the batch's results."""

hurried = contextvars.ContextVar("hurried", default=False)
"""Set around a job that runs so briefly that optimising it would cost more than it saves."""

logger = logging.getLogger(__name__)


class CompileTarget(NamedTuple):
    """All that an executable depends on, beside its program and shapes."""

    platform: str
    is_tuned: bool
    """Whether jaxrig's rewrites and compiler options for a CPU apply."""
    is_deterministic: bool
    is_hurried: bool
    lowering: str = "vmap"
    gpu: Gpu | None = None
    """What runs the kernel of the "triton" lowering."""
    needs_simplifier: bool = False
    """Whether XLA's algebraic simplifier must run, as it does on a part of the caller's program."""

    @classmethod
    def of(cls, device: Device, lowering: str = "vmap") -> Self:
        """For this device, under the settings in effect."""
        is_tuned = device.platform == "cpu" and state.current("compiler_tuning")
        modes = (is_tuned, state.current("deterministic"), hurried.get())
        if lowering == "vmap":
            return cls(device.platform, *modes)
        gpu = kernels_gpu(device) if lowering == "triton" else None
        return cls(device.platform, *modes, lowering, gpu, _jax_internals.is_transforming())

    @property
    def may_rearrange(self) -> bool:
        """Whether it may take the forms that suit a CPU, but that `sums.fence` cannot enter."""
        return self.lowering != "triton" and self.is_tuned and not self.is_deterministic

    @property
    def ties_results(self) -> bool:
        is_able = self.may_rearrange and not self.needs_simplifier and _versions.CAN_TIE_RESULTS
        return is_able and self.lowering == "lanes"


def kernels_gpu(device: Device) -> Gpu | None:
    """What would run a generated kernel. For a mere target, concrete values are interpreted."""
    target = gpus.target.get()
    if state.current("kernels") == "interpret":
        return gpus.interpreter()
    if target and _jax_internals.is_transforming():
        return Gpu(target.platform, str(target.architecture), gpus.runner_for(target))
    if hardware.is_accelerator(device) and (attached := gpus.attached()):
        return attached
    return gpus.interpreter() if target else None


def lower(
    program: Program, target: CompileTarget, *, may_be_transformed: bool = False
) -> BatchFunction:
    """The program's body as a function of a batch, which JAX can transform and compile.

    With `may_be_transformed`, it has derivatives whatever the lowering, and even a batch of one
    item is safe under a `vmap` of the caller's.
    """
    with_vmap = _with_vmap(program, target, may_be_transformed)
    if target.lowering == "vmap":
        return with_vmap
    fused = _fused(program, target)
    if target.gpu and target.gpu.platform != "cpu" and target.platform == "cpu":  # it is not here
        branches = {target.gpu.platform: fused, "default": with_vmap}
        fused = functools.partial(jax.lax.platform_dependent, **branches)
    return _with_derivatives_of(with_vmap, fused) if may_be_transformed else fused


def build(
    program: Program,
    target: CompileTarget,
    batch_size: int,
    jitted: Callable[[BatchFunction], Any],
    arguments: tuple[Any, ...],
) -> Executable:
    """Compile what `jitted` makes of the lowered program, for batches of this size."""
    on_batch, options = lower(program, target), compiler_options(program, target)
    if target.lowering == "vmap" and target.may_rearrange and native.helps(program, batch_size):
        try:
            whole = jitted(native.as_one_function(on_batch))
            return executables.build(whole, arguments, {**options, **native.OPTIONS})
        except jax.errors.JaxRuntimeError as error:
            logger.info("XLA cannot make one native function of a batch: %s", error)
    return executables.build(jitted(on_batch), arguments, options)


def _with_vmap(program: Program, target: CompileTarget, may_be_batched: bool) -> BatchFunction:
    body = _body_for(program, target)
    guarded = functools.cache(lambda: guards.apply(body))

    def on_batch(batch: Sequence[Array], body_consts: Sequence[Array]) -> list[Array]:
        def on_item(jaxpr: Jaxpr, item: Sequence[Array]) -> list[Array]:
            return jax.core.eval_jaxpr(jaxpr, (), *item, *body_consts)

        if len(batch[0]) > 1:
            return jax.vmap(functools.partial(on_item, guarded()))(batch)
        # Without vmap, branches stay branches and callbacks need no batching rule.
        item = [jax.lax.squeeze(x, (0,)) for x in batch]
        results = on_item(guarded() if may_be_batched else body, item)
        return [jax.lax.expand_dims(y, (0,)) for y in results]

    return on_batch


def _fused(program: Program, target: CompileTarget) -> BatchFunction:
    flat, kernel = fusing.fused(program, target.lowering)

    def outputs(*inputs: Array) -> list[Array]:
        if kernel and target.gpu:
            return kernel.evaluate(target.gpu, inputs)
        return evaluate(flat, inputs, has_stand_ins=target.is_tuned, ties=target.ties_results)

    def on_batch(batch: Sequence[Array], body_consts: Sequence[Array]) -> list[Array]:
        inputs = [
            jax.random.key_data(x) if is_key(x.dtype) else jnp.asarray(x)
            for x in (*batch, *body_consts)
        ]
        if target.may_rearrange and _versions.RUNS_LOOPS_AS_THUNKS:
            rows = native.as_one_function(outputs)(*inputs)
        else:  # XLA would compute all that leads to a row again for each, as it stacks them
            rows = jax.lax.optimization_barrier(outputs(*inputs))
        return flat.assemble(rows, len(batch[0]))

    return on_batch


def _with_derivatives_of(reference: BatchFunction, fused: BatchFunction) -> BatchFunction:
    """A flat program has lost its custom derivatives, and a kernel has none at all."""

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


@executables.cached
def can_batch_foreign_calls(program: Program) -> bool:
    """Each must take a whole batch, or not depend on the item, as Equinox's checks do not."""
    if program.cost.calls_sequentially:
        return False
    untuned = CompileTarget("", is_tuned=False, is_deterministic=False, is_hurried=False)
    batch = [jax.ShapeDtypeStruct((2, *x.shape), x.dtype) for x in program.item_types]
    try:
        jax.eval_shape(lower(program, untuned), batch, program.const_types)
    except Exception:  # one names no `vmap_method`, or its batching rule fails in its own way
        return False
    return True


@executables.cached
def prologue(program: Program, target: CompileTarget, sharding: Sharding) -> Executable:
    """The program's prologue, compiled for the device of `sharding`."""
    inputs = tuple(executables.struct(var.aval, sharding) for var in program.prologue.invars)
    jitted = jax.jit(program.run_prologue, out_shardings=sharding)
    return executables.build(jitted, inputs, compiler_options(program, target))


def compiler_options(program: Program, target: CompileTarget) -> CompilerOptions:
    """Those that suit the program, less any that the user has set in `XLA_FLAGS`."""
    options: dict[str, Any] = {}
    if target.is_tuned:
        if "avx512f" in cpu.features():
            options["xla_cpu_prefer_vector_width"] = 512
        if target.is_hurried:
            options["xla_backend_optimization_level"] = 0
        if target.ties_results:
            options["xla_disable_hlo_passes"] = "algsimp"
        elif _versions.DROPS_BARRIERS_EARLY and not target.is_deterministic:
            primitives = {eqn.primitive for eqn in equations(_body_for(program, target))}
            if jax.lax.optimization_barrier_p in primitives:
                options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if target.platform == "gpu" and target.is_deterministic:
        options["xla_gpu_exclude_nondeterministic_ops"] = True
    options |= safe_options(target.platform, program.cost_with_prologue.primitives)
    return without_users_flags(options)


def safe_options(platform: str, primitives: Iterable[str]) -> dict[str, Any]:
    """The options that keep XLA from miscompiling a program with these primitives."""
    # jaxlib 0.11.2 gives wrong results for some fusions of a cumsum, or its like, with a reduction.
    if platform == "gpu" and any(name.startswith(("cum", "reduce_window")) for name in primitives):
        return {"xla_disable_hlo_passes": "multi_output_fusion"}
    return {}


def without_users_flags(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the user has not set in `XLA_FLAGS`."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in flags}


def _body_for(program: Program, target: CompileTarget) -> Jaxpr:
    return cpu_rewrites.apply(program.body) if target.is_tuned else program.body
