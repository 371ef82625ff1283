"""Compiles a jaxpr to native kernels, and calls them from Python through ctypes."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np
from jax.extend.core import Jaxpr

from jaxrig._compile.kernel.arrays import LONGEST_UNROLLED
from jaxrig._compile.kernel.graph import Unsupported
from jaxrig._compile.kernel.program import GUESSED_STEPS, KernelProgram
from jaxrig._compile.kernel.unroll import rough_size, unroll
from jaxrig._compile.llvm import machine
from jaxrig._compile.llvm.layout import Layout, Layouts
from jaxrig._compile.llvm.printer import items, operations
from jaxrig._hardware import host_arrays
from jaxrig._hardware.host_arrays import address_of
from jaxrig._support.collector import without_collecting

_SIGNATURE = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32
)
STOPPED_CLOCK = np.zeros(1, np.int32)  # a kernel that reads this clock never returns early
_LONGEST_IF_COMPACT = 2  # a random key has two words
_LONGEST_IF_LARGE = 8
_LARGE = 2000  # operations
_STEPS_IF_COMPACT = 2  # such code is jaxrig's own, whose while loops are short


class NativeKernel:
    """A kernel program in one layout, compiled for this processor.

    Its inputs are the leaves of a batch and then the constants, with random keys as their bits.
    """

    def __init__(self, program: KernelProgram, layout: Layout, is_optimised: bool = True) -> None:
        self.program, self.layout = program, layout
        with without_collecting():
            text, self.tables, self.scratch_bytes = items.print_kernel(
                program, layout, machine.host()
            )
        self.code = machine.load(text, "kernel", is_optimised)
        self.function = _SIGNATURE(self.code.address)

    @functools.cached_property
    def item_bytes(self) -> list[int]:
        """The size of each array in the kernel's table of addresses, for a batch of one item."""
        types = *self.program.input_types, *self.tables, *self.program.result_types
        return [*(x.size * x.dtype.itemsize for x in types), self.scratch_bytes]

    def new_scratch(self) -> np.ndarray:
        return host_arrays.aligned((self.scratch_bytes,), np.uint8)

    def new_results(self, count: int) -> list[np.ndarray]:
        return [host_arrays.aligned((count, *y.shape), y.dtype) for y in self.program.result_types]

    def evaluate(self, count: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Compute all `count` items into new arrays."""
        self.run(count, inputs, results := self.new_results(count), self.new_scratch())
        return results

    def run(
        self,
        count: int,
        inputs: Sequence[np.ndarray],
        results: Sequence[np.ndarray],
        scratch: np.ndarray,
        clock: np.ndarray = STOPPED_CLOCK,
        now: int = 0,
    ) -> int:
        """Compute up to `count` items without the GIL, and return how many were done.

        The kernel takes no more items once another thread has moved `clock` past `now`.
        """
        program = self.program
        given = [
            np.ascontiguousarray(x, t.dtype)
            for x, t in zip(inputs, program.input_types, strict=True)
        ]
        needed = [*program.input_sizes(count), *(count * t.size for t in program.result_types)]
        # The kernel trusts these sizes.
        assert [x.size for x in (*given, *results)] == needed
        assert all(y.flags.c_contiguous for y in results)
        assert scratch.size >= self.scratch_bytes
        arrays = (*given, *self.tables, *results, scratch)
        addresses = (ctypes.c_void_p * len(arrays))(*map(address_of, arrays))
        return int(self.function(count, addresses, address_of(clock), now))


class NativeProgram:
    """The kernel program of a jaxpr that takes an item's leaves first, and its compiled kernels.

    The constructor raises `Unsupported` if there can be none. With `is_compact` it unrolls almost
    nothing, so the code compiles sooner and runs more slowly.
    """

    def __init__(self, jaxpr: Jaxpr, num_item_leaves: int, *, is_compact: bool = False) -> None:
        if not machine.is_supported():
            raise Unsupported("anything for this processor, which is neither x86-64 nor AArch64")
        longest = _LONGEST_IF_COMPACT if is_compact else longest_unrolled(jaxpr)[0]
        self.program = unroll(
            jaxpr,
            num_item_leaves,
            operations.NAMES,
            is_serial=True,
            has_buffers=True,
            longest=longest,
        )
        steps = _STEPS_IF_COMPACT if is_compact else GUESSED_STEPS
        self.layouts = Layouts(self.program, machine.host().register_bytes, steps)
        self._kernels: dict[Layout, NativeKernel] = {}

    @property
    def has_kernel(self) -> bool:
        return bool(self._kernels)

    def kernel(self, batch_size: int, *, is_whole_job: bool = False) -> NativeKernel:
        """Return the kernel that suits batches of this size. Each takes any number of items."""
        choose = self.layouts.for_whole_job if is_whole_job else self.layouts.choose
        if (layout := choose(batch_size)) not in self._kernels:
            self._kernels[layout] = NativeKernel(self.program, layout)
        return self._kernels[layout]


def longest_unrolled(jaxpr: Jaxpr) -> tuple[int, int]:
    """Return the length of the longest axis to unroll, and about how many operations that gives.

    A large program loops over its medium axes too, if that at least halves its size.
    """
    size = rough_size(jaxpr)
    if size > _LARGE and 2 * (smaller := rough_size(jaxpr, _LONGEST_IF_LARGE)) < size:
        return _LONGEST_IF_LARGE, smaller
    return LONGEST_UNROLLED, size
