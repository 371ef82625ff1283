"""The Triton kernel that every launch goes through. It gives any kernel batches and timestamps."""

# Triton takes an annotation for a type of its own, so the tuples that grow here can have none.
# mypy: disable-error-code="assignment"

import dataclasses
from typing import Any

import triton
import triton.language as tl


@dataclasses.dataclass(frozen=True)
class Constants:
    """Triton 3.6 cannot unpack a constant tuple into arguments, but it can a call's result."""

    values: tuple[Any, ...]
    kinds: tuple[type, ...]
    """For the keys of caches, since 4 == 4.0."""

    def __call__(self):
        return tl.tuple([tl.constexpr(value) for value in self.values])


@triton.jit
def frame(
    inputs,
    # jax-triton gives each output a parameter of its own. Those not in use are 0.
    out0,
    out1,
    out2,
    out3,
    out4,
    out5,
    stamps,
    KERNEL: tl.constexpr,
    ARRAYS: tl.constexpr,
    CONSTANTS: tl.constexpr,
    ITEMS: tl.constexpr,
    BATCH: tl.constexpr,
    STRIDES: tl.constexpr,
    CLOCK: tl.constexpr,
):
    """The grid's first axis is `KERNEL`'s own, and the other two count the items of the batch."""
    item = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    if item < ITEMS:
        if CLOCK is not None:
            started, unit = CLOCK()
        arrays = inputs + (out0, out1, out2, out3, out4, out5)  # noqa: RUF005
        moved = ()
        for i in tl.static_range(ARRAYS):
            moved = moved + (arrays[i] + _start(item, BATCH, STRIDES, i),)  # noqa: RUF005
        KERNEL(*moved, *CONSTANTS())
        if CLOCK is not None:
            tl.debug_barrier()
            ended, unit = CLOCK()
            row = stamps.to(tl.pointer_type(tl.int64))
            row += 3 * (item * tl.num_programs(0) + tl.program_id(0))
            tl.store(row, started)
            tl.store(row + 1, ended)
            tl.store(row + 2, unit)


@triton.jit
def _start(item, BATCH: tl.constexpr, STRIDES: tl.constexpr, ARRAY: tl.constexpr):
    """Where an item begins in one array. An axis along which the array is shared has stride 0."""
    start = item * 0
    for axis in tl.static_range(len(BATCH) - 1, -1, -1):
        start += item % BATCH[axis] * STRIDES[ARRAY * len(BATCH) + axis]
        item = item // BATCH[axis]
    return start


@triton.jit
def cuda_clock():
    """Nanoseconds, and the multiprocessor."""
    return tl.extra.cuda.globaltimer(), tl.extra.cuda.smid()


@triton.jit
def rocm_clock():
    """The counter ticks at 100 MHz. Triton does not tell the compute unit."""
    return tl.extra.hip.memrealtime() * 10, 0
