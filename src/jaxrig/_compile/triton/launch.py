"""Chooses the kernel program that suits a GPU, and runs its kernel on a batch."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr

from jaxrig._compile.kernel.graph import Unsupported
from jaxrig._compile.kernel.program import KernelProgram, width
from jaxrig._compile.kernel.unroll import unroll
from jaxrig._compile.triton import operations, source
from jaxrig._support.type_aliases import Array
from jaxrig._triton import launches
from jaxrig._triton.gpus import Gpu

WIDEST_TILE = 4096
# A tile that is laid out for vectors repeats its scalar work in many threads. Below either of
# these limits, an item gets one thread instead, which loops over its vectors.
_MIN_VECTOR_SHARE = 8 / 9
_NARROWEST_TILE = 128


class FusedKernel:
    """The Triton kernel of a jaxpr. The constructor raises `Unsupported` if there can be none.

    An item's long axis is either spread over the threads of a tile, or looped over by one thread.

    Attributes:
        flat: the kernel program.
        source: the kernel's text, and the layout of its tiles and buffers.
        has_long_vectors: whether the long axis, as a vector, would fill over half the widest tile.
    """

    def __init__(self, jaxpr: Jaxpr, num_item_leaves: int) -> None:
        build = functools.partial(unroll, jaxpr, num_item_leaves, operations.NAMES)
        self.flat = build(is_serial=False)
        self.source = source.print_kernel(self.flat)
        self.has_long_vectors = self.source.widest > WIDEST_TILE // 2
        if self.source.widest > 1 and not any(x.length for x in self.flat.state):
            is_better = self.has_long_vectors or _is_mostly_scalar(self.flat)
            if is_better or self.source.widest < _NARROWEST_TILE:
                serial = source.print_kernel(looped := build(is_serial=True))
                if is_better or serial.widest == 1:  # otherwise its results are vectors
                    self.flat, self.source = looped, serial
        if self.source.widest > WIDEST_TILE:
            raise Unsupported(f"a loop whose state has an axis over {WIDEST_TILE:,} long")

    def evaluate(self, gpu: Gpu, inputs: Sequence[Array]) -> list[Array]:
        """Compute a batch's results from its leaves and then the constants."""
        rows, count, results = iter(self._outputs(gpu, inputs)), len(inputs[0]), []
        for result, aval in zip(self.flat.results, self.flat.result_types, strict=True):
            if not aval.size:
                results.append(jnp.zeros((count, *aval.shape), aval.dtype))
                continue
            stacked = lax.concatenate([next(rows) for _ in range(result.cells.size)], 0)
            if result.long_axes:
                before = math.prod(aval.shape[: result.long_axes[0]])
                stacked = stacked.reshape(before, -1, result.length, count).swapaxes(1, 2)
            results.append(stacked.reshape(-1, count).T.reshape(count, *aval.shape))
        return results

    def _outputs(self, gpu: Gpu, inputs: Sequence[Array]) -> list[Array]:
        """Launch the kernel. Return each output with the shape (its length or 1, items)."""
        from jaxrig._triton import generated

        kernel, count = self.source, len(inputs[0])
        if not kernel.buffers:
            return []
        tiles, is_slot_major = -(-count // kernel.items), kernel.widest == 1
        order = 1 if is_slot_major else -1
        types = [
            jax.ShapeDtypeStruct((slots, tiles * kernel.items)[::order], dtype)
            for dtype, slots in kernel.buffers.items()
        ]
        tables = [
            (inputs[x.detail] if x.op == "input" else x.detail).astype(source.storage_type(x.dtype))
            for x in kernel.tables
        ]
        function = generated.load(kernel.text, is_interpreted=gpu.platform == "cpu")
        call = launches.launcher(gpu.runner, _options(kernel, gpu), False)
        found = call(
            np.array([count], np.int32), *tables, kernel=function, out_type=types, grid=tiles
        )
        buffers = {y.dtype: y if is_slot_major else y.T for y in found}
        return [
            buffers[source.storage_type(x.dtype)][slot : slot + (length or 1), :count].astype(
                x.dtype
            )
            for (x, length), slot in zip(self.flat.outputs, kernel.slots, strict=True)
        ]


def _options(kernel: source.KernelSource, gpu: Gpu) -> dict[str, int]:
    """Return Triton's compiler options for a kernel."""
    # Fused multiply-adds are off if a sum has no more terms than the tile has threads.
    # Threads add in pairs, and fma(a, a, b * b) is not fma(b, b, a * a). So if each held just one
    # product, they would disagree on the sum, and some could leave a loop without the others.
    threads = kernel.warps * (64 if gpu.platform == "rocm" else 32)
    may_fuse = kernel.narrowest_sum > threads
    return {"num_warps": kernel.warps, "num_stages": 1, "enable_fp_fusion": may_fuse}


def _is_mostly_scalar(program: KernelProgram) -> bool:
    on_vectors = program.work(x for x in program.nodes if width(x) > 1)
    return on_vectors < _MIN_VECTOR_SHARE * program.likely_work
