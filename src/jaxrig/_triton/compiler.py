"""Runs a launch on a GPU through jax-triton, or compiles it for a GPU that need not be here."""

from collections.abc import Sequence
from typing import Any

import jax
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver
from triton.compiler import ASTSource
from triton.language import core
from triton.language.extra.hip import libdevice as amd_libdevice

from jaxrig._triton import frame
from jaxrig._triton.launches import TRITON_LOCK, GpuType, Launch

# jax-triton 0.4 takes Triton 3.6, which lacks this name, for a build without NVIDIA's backend.
vars(driver).setdefault("TMA_TF32", 0)

import jax_triton  # noqa: E402

_CLOCKS = {"cuda": frame.cuda_clock, "rocm": frame.rocm_clock}

# jaxlib assembles a kernel with its own ptxas, which refuses a later version of PTX than it knows.
# 8.5 is that of CUDA 12.6. Each newer GPU gets the version of the first CUDA that supported it.
_PTX_VERSIONS = {100: 87, 101: 87, 103: 88, 110: 90, 120: 87, 121: 88}
_PTX_VERSION_UP_TO_HOPPER = 85


def _amd_rint(x: Any, _semantic: Any = None) -> Any:
    """Round to the nearest integer. Triton 3.6 leaves this out of AMD's library."""
    symbols = {(x.dtype,): (f"__ocml_rint_f{x.dtype.primitive_bitwidth}", x.dtype)}
    return core.extern_elementwise("", "", [x], symbols, is_pure=True, _semantic=_semantic)


vars(amd_libdevice).setdefault("rint", core.extern(_amd_rint))


def run(target: GpuType, launch: Launch, *arrays: jax.Array) -> Sequence[jax.Array]:
    outputs: Sequence[jax.Array] = jax_triton.triton_call(
        inputs=arrays,
        kernel=frame.frame,
        name=launch.kernel.__name__,
        out_type=list(launch.outputs.values()),
        grid=launch.grid,
        compute_capability=target.architecture if target.platform == "cuda" else None,
        backend_options=_options(target, launch),
        **launch.unused_outputs,
        **_constants(target, launch),
    )
    return outputs


def stages(target: GpuType, launch: Launch) -> dict[str, Any]:
    """Compile a launch, and return its code at each stage of Triton's compiler."""
    constants = _constants(target, launch) | launch.unused_outputs
    types = {name: _pointer(x) for name, x in launch.outputs.items()}
    types["inputs"] = tuple(map(_pointer, launch.inputs))
    names = frame.frame.arg_names
    # jax-triton assumes the same of XLA's buffers.
    places: list[tuple[int, ...]] = [(0, i) for i in range(len(launch.inputs))]
    places += [(names.index(name),) for name in launch.outputs]
    aligned = {place: [["tt.divisibility", 16]] for place in places}
    signature = {name: types.get(name, "constexpr") for name in names}
    backend, lanes = ("cuda", 32) if target.platform == "cuda" else ("hip", 64)
    with TRITON_LOCK:
        compiled = triton.compile(
            ASTSource(frame.frame, signature, constants, aligned),
            target=GPUTarget(backend, target.architecture, lanes),
            options=_options(target, launch),
        )
    return dict(compiled.asm)


def identity(launches: Sequence[Launch]) -> dict[str, Any]:
    """Return Triton's version and the kernels' hashes, which cover the functions that they call."""
    kernels = [frame.frame, *(launch.kernel for launch in launches)]
    with TRITON_LOCK:
        return {"triton": triton.__version__, "source": [kernel.cache_key for kernel in kernels]}


def can_compile() -> bool:
    """Return whether Triton compiles, which it does not if imported under `TRITON_INTERPRET`."""
    return all(isinstance(f, triton.JITFunction) for f in (triton.language.sum, frame.frame))


def _constants(target: GpuType, launch: Launch) -> dict[str, Any]:
    constants = frame.Constants(launch.constants, tuple(map(type, launch.constants)))
    return launch.frame_constants(constants, _CLOCKS[target.platform])


def _options(target: GpuType, launch: Launch) -> dict[str, Any]:
    # Triton 3.9 warns that its default for fused multiply-adds will change.
    options: dict[str, Any] = {"enable_fp_fusion": True}
    if isinstance(capability := target.architecture, int):
        # NVIDIA's functions would take a subnormal float32 for zero, where XLA's do not.
        options["enable_reflect_ftz"] = False
        is_older = capability < min(_PTX_VERSIONS)
        options["ptx_version"] = (
            _PTX_VERSION_UP_TO_HOPPER if is_older else _PTX_VERSIONS.get(capability)
        )
    return options | dict(launch.options)


def _pointer(x: jax.ShapeDtypeStruct) -> Any:
    return jax_triton.triton_lib.get_type_id(jax.core.ShapedArray(x.shape, x.dtype))
