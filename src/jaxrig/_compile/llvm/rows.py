"""Calls the kernel of one item on selected rows of its arrays, in place.

Each array has a stride in bytes, which is 0 if all rows share it. So one kernel serves a single
item and any batch, whichever of its inputs differ from row to row.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxrig._compile.llvm import machine
from jaxrig._compile.llvm.launch import STOPPED_CLOCK, NativeKernel
from jaxrig._hardware.host_arrays import address_of

_TEXT = """
define void @for_rows(ptr %kernel, ptr %clock, i64 %count, ptr %rows, i64 %size, ptr %arrays,
                      ptr %strides) nounwind "probe-stack"="inline-asm" {
entry:
  %table = alloca i64, i64 %size
  br label %next_row
next_row:
  %i = phi i64 [0, %entry], [%next_i, %call]
  %row_place = getelementptr i64, ptr %rows, i64 %i
  %row = load i64, ptr %row_place
  br label %next_array
next_array:
  %k = phi i64 [0, %next_row], [%next_k, %next_array]
  %array_place = getelementptr i64, ptr %arrays, i64 %k
  %stride_place = getelementptr i64, ptr %strides, i64 %k
  %table_place = getelementptr i64, ptr %table, i64 %k
  %array = load i64, ptr %array_place
  %stride = load i64, ptr %stride_place
  %offset = mul i64 %row, %stride
  %address = add i64 %array, %offset
  store i64 %address, ptr %table_place
  %next_k = add i64 %k, 1
  %has_arrays = icmp ult i64 %next_k, %size
  br i1 %has_arrays, label %next_array, label %call
call:
  call i64 %kernel(i64 1, ptr %table, ptr %clock, i32 0)
  %next_i = add i64 %i, 1
  %has_rows = icmp ult i64 %next_i, %count
  br i1 %has_rows, label %next_row, label %done
done:
  ret void
}
"""
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64
_SIGNATURE = ctypes.CFUNCTYPE(None, *[_POINTER] * 2, _COUNT, _POINTER, _COUNT, *[_POINTER] * 2)
_CLOCK = address_of(STOPPED_CLOCK)


def bind(
    kernel: NativeKernel,
    inputs: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
    count: int,
) -> Callable[[np.ndarray], None]:
    """Return a function that computes the rows at given indices below `count`, without the GIL.

    The arrays must be contiguous and of the kernel's types. Each holds one item or `count` of them.
    The function has its own scratch space, so it serves one thread.
    """
    arrays = [*inputs, *kernel.tables, *results, kernel.new_scratch()]
    sizes = kernel.item_bytes
    strides = [0 if x.nbytes == size else size for x, size in zip(arrays, sizes, strict=True)]
    # The kernel trusts these sizes.
    assert all(x.nbytes == count * step for x, step in zip(arrays, strides, strict=True) if step)
    table = (_COUNT * len(arrays))(*map(address_of, arrays))

    def one_row(rows: np.ndarray, keep_alive: object = arrays) -> None:
        kernel.function(1, table, _CLOCK, 0)

    def some_rows(rows: np.ndarray, keep_alive: object = arrays) -> None:
        rows = np.ascontiguousarray(rows, np.int64)
        assert 0 <= rows.min() <= rows.max() < count
        steps = (_COUNT * len(strides))(*strides)
        selection = len(rows), address_of(rows)
        _for_rows()[0](kernel.code.address, _CLOCK, *selection, len(table), table, steps)

    return one_row if count == 1 else some_rows


@functools.cache
def _for_rows() -> tuple[Callable[..., None], machine.Code]:
    """Return the native loop over rows, and its code, which must outlive it."""
    code = machine.load(_TEXT, "for_rows")
    return _SIGNATURE(code.address), code
