"""Lowers a program through its back end, and chooses XLA's compiler options for it."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax.sharding import Sharding

from jaxrig._compile import backends, executables
from jaxrig._compile.executables import CompilerOptions, Executable
from jaxrig._compile.interface import BatchFunction
from jaxrig._compile.program import Program
from jaxrig._compile.target import CompileTarget
from jaxrig._hardware import cpu


def lower(
    program: Program, target: CompileTarget, *, may_be_transformed: bool = False
) -> BatchFunction:
    """Return the program's body as a function of a batch, which JAX can trace and compile.

    With `may_be_transformed`, the function has derivatives whatever the lowering, and even a batch
    of one item is safe under the caller's `vmap`.
    """
    return backends.BY_NAME[target.lowering](program).lower(target, may_be_transformed)


@executables.cached
def can_batch_foreign_calls(program: Program) -> bool:
    """Return whether `vmap` can batch all of a program's callbacks and FFI calls.

    Each call must take a whole batch, or be independent of the item, as Equinox's checks are.
    """
    if program.cost.calls_sequentially:
        return False
    untuned = CompileTarget("", is_tuned=False, is_deterministic=False, skips_optimisation=False)
    batch = [jax.ShapeDtypeStruct((2, *x.shape), x.dtype) for x in program.item_types]
    try:
        jax.eval_shape(lower(program, untuned), batch, program.const_types)
    except Exception:  # a call has no `vmap_method`, or its batching rule raises its own error
        return False
    return True


@executables.cached
def prologue(program: Program, target: CompileTarget, sharding: Sharding) -> Executable:
    """Compile the program's prologue for the device of `sharding`."""
    inputs = tuple(executables.struct(var.aval, sharding) for var in program.prologue.invars)
    jitted = jax.jit(program.run_prologue, out_shardings=sharding)
    return executables.build(jitted, inputs, compiler_options(program, target))


def compiler_options(program: Program, target: CompileTarget) -> CompilerOptions:
    """Return XLA's options for a program, less any that the user has set in `XLA_FLAGS`."""
    options: dict[str, Any] = {}
    if target.is_tuned:
        if "avx512f" in cpu.features():
            options["xla_cpu_prefer_vector_width"] = 512
        if target.skips_optimisation:
            options["xla_backend_optimization_level"] = 0
    if target.platform == "gpu" and target.is_deterministic:
        options["xla_gpu_exclude_nondeterministic_ops"] = True
    options |= safe_options(target.platform, program.cost_with_prologue.primitives)
    return without_users_flags(options)


def safe_options(platform: str, primitives: Iterable[str]) -> dict[str, Any]:
    """Return the options that keep XLA from miscompiling a program with these primitives."""
    # jaxlib 0.11.2 gives wrong results for some fusions of a cumsum, or its like, with a reduction.
    if platform == "gpu" and any(name.startswith(("cum", "reduce_window")) for name in primitives):
        return {"xla_disable_hlo_passes": "multi_output_fusion"}
    return {}


def without_users_flags(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the options that the user has set in `XLA_FLAGS`."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in flags}
