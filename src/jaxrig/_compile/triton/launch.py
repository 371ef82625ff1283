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
from jaxrig._jaxpr.traversal import Array
from jaxrig._triton import launches
from jaxrig._triton.gpus import Gpu

WIDEST_TILE = 4096
# A tile that is laid out for vectors repeats its scalar work in many threads. Short of these,
# an item gets one thread, which goes along its vectors.
_LEAST_VECTOR_SHARE = 8 / 9
_NARROWEST_TILE = 128


class FusedKernel:
    """Raises `Unsupported` if there can be none."""

    def __init__(self, jaxpr: Jaxpr, num_item_leaves: int) -> None:
        build = functools.partial(unroll, jaxpr, num_item_leaves, operations.NAMES)
        self.flat = build(is_serial=False)
        self.source = source.write(self.flat)
        self.has_long_vectors = self.source.widest > WIDEST_TILE // 2
        if self.source.widest > 1 and not any(x.length for x in self.flat.state):
            is_better = self.has_long_vectors or _is_mostly_scalar(self.flat)
            if is_better or self.source.widest < _NARROWEST_TILE:
                serial = source.write(flat := build(is_serial=True))
                if is_better or serial.widest == 1:  # otherwise its results are vectors
                    self.flat, self.source = flat, serial
        if self.source.widest > WIDEST_TILE:
            raise Unsupported(f"a loop whose state has an axis over {WIDEST_TILE:,} long")

    def evaluate(self, gpu: Gpu, inputs: Sequence[Array]) -> list[Array]:
        """The results of a batch, from its leaves and then the constants."""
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
        """The program's `outputs`, each of the shape (its length or 1, items)."""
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
            (inputs[x.detail] if x.op == "input" else x.detail).astype(source.in_memory(x.dtype))
            for x in kernel.tables
        ]
        function = generated.load(kernel.text, is_interpreted=gpu.platform == "cpu")
        call = launches.launcher(gpu.runner, _options(kernel, gpu), False)
        found = call(
            np.array([count], np.int32), *tables, kernel=function, out_type=types, grid=tiles
        )
        buffers = {y.dtype: y if is_slot_major else y.T for y in found}
        return [
            buffers[source.in_memory(x.dtype)][slot : slot + (length or 1), :count].astype(x.dtype)
            for (x, length), slot in zip(self.flat.outputs, kernel.slots, strict=True)
        ]


def _options(kernel: source.KernelSource, gpu: Gpu) -> dict[str, int]:
    # Threads add in pairs, and fma(a, a, b * b) is not fma(b, b, a * a). So if each held just one
    # product, they would disagree on the sum, and some could leave a loop without the others.
    threads = kernel.warps * (64 if gpu.platform == "rocm" else 32)
    may_fuse = kernel.narrowest_sum > threads
    return {"num_warps": kernel.warps, "num_stages": 1, "enable_fp_fusion": may_fuse}


def _is_mostly_scalar(flat: KernelProgram) -> bool:
    on_vectors = flat.work(x for x in flat.nodes if width(x) > 1)
    return on_vectors < _LEAST_VECTOR_SHARE * flat.likely_work
