"""The loads and stores of a kernel's buffers, with every index kept inside its buffer."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrig._compile.llvm.printer.ir import (
    BYTE,
    INT32,
    INT64,
    POINTER,
    Value,
    constant,
    lane_numbers,
    suffix,
)
from jaxrig._compile.llvm.printer.operations import Operations

_CACHE_LINE = 64
_MARGIN = 256  # the bytes of the widest vector, kept readable at both ends of the scratch space


class Buffer(NamedTuple):
    """A flat array in memory. With several lanes, each element is a vector of the items' values."""

    pointer: Value
    dtype: np.dtype[Any]
    length: int
    lanes: int = 1
    has_margins: bool = False
    """Whether a vector's worth of memory may be read on either side of the buffer."""

    @property
    def storage_type(self) -> np.dtype[Any]:
        """The dtype in memory, where a boolean is a byte."""
        return BYTE if self.dtype.kind == "b" else self.dtype

    @property
    def size(self) -> int:
        return self.length * self.lanes * self.dtype.itemsize


class Memory:
    """The printer of memory accesses, and the allocator of the kernel's scratch space."""

    def __init__(self, code: Operations, scratch: Value) -> None:
        self._code, self._scratch, self._end = code, scratch, _MARGIN
        self._free: dict[int, list[int]] = collections.defaultdict(list)
        self._starts: dict[Value, int] = {}
        self._parents: dict[Value, Value] = {}

    @property
    def scratch_bytes(self) -> int:
        return self._end + _MARGIN

    def allocate(
        self, dtype: np.dtype[Any], length: int, lanes: int, *, reuses: bool = True
    ) -> Buffer:
        """Reserve a buffer in the scratch space. Without `reuses`, its memory is never shared."""
        buffer = Buffer(self._scratch, dtype, length, lanes, has_margins=True)
        if reuses and self._free[buffer.size]:
            start = self._free[buffer.size].pop()
        else:  # an odd number of lines, so that buffers do not compete for the same cache sets
            start = self._end
            self._end += (-(-buffer.size // _CACHE_LINE) | 1) * _CACHE_LINE
        pointer = self._code.emit(f"getelementptr i8, {self._scratch}, i64 {start}", POINTER)
        if reuses:
            self._starts[pointer] = start
        return buffer._replace(pointer=pointer)

    def release(self, buffer: Buffer) -> None:
        if buffer.pointer in self._starts:
            self._free[buffer.size].append(self._starts.pop(buffer.pointer))

    def row(self, buffer: Buffer, number: Value, length: int) -> Buffer:
        """Return a view of row `number` of a buffer, whose rows have this length."""
        number = self._code.clamp_index(number, buffer.length // length - 1)
        pointer = self._address(buffer._replace(lanes=buffer.lanes * length), number)
        self._parents[pointer] = buffer.pointer
        return buffer._replace(pointer=pointer, length=length)

    def is_row_of(self, row: Buffer, buffer: Buffer) -> bool:
        return self._parents.get(row.pointer) == buffer.pointer

    def load(self, buffer: Buffer, index: Value, is_in_range: bool = False) -> Value:
        """Load the element at `index`. An index out of range gives an arbitrary value.

        `is_in_range` says that the index is proven to be in range, and needs no clamp.
        """
        code, dtype, lanes = self._code, buffer.storage_type, max(buffer.lanes, index.lanes)
        # A contiguous vector may overhang an end: it then reads the margin, or is masked.
        may_overhang = index.first is not None and buffer.lanes == 1 and not is_in_range
        if index.first and may_overhang and buffer.has_margins:
            first = code.apply("min", code.apply("max", index.first, -lanes), buffer.length)
            found = code.load(self._address(buffer, first), dtype, lanes)
        elif index.first and may_overhang:
            inside = code.apply("eq", code.clamp_index(index, buffer.length - 1), index)
            found = self._masked("load", self._address(buffer, index.first), inside, dtype)
        else:
            index = index if is_in_range else code.clamp_index(index, buffer.length - 1)
            if (address := self._address(buffer, index)).lanes == 1:
                found = code.load(address, dtype, lanes)
            else:
                every_lane = code.broadcast(constant(1, bool), lanes)
                found = self._masked("gather", address, every_lane, dtype)
        return code.convert(found, buffer.dtype)

    def store(self, buffer: Buffer, index: Value, x: Value, is_in_range: bool = False) -> None:
        code = self._code
        index = index if is_in_range else code.clamp_index(index, buffer.length - 1)
        x = code.broadcast(code.convert(x, buffer.storage_type), max(buffer.lanes, index.lanes))
        if (address := self._address(buffer, index)).lanes == 1:
            code.store(address, x)
        else:
            name, always = f"llvm.masked.scatter.{suffix(x)}.{suffix(address)}", constant(1, bool)
            code.call_void(name, x, address, constant(1, INT32), code.broadcast(always, x.lanes))

    def write(
        self,
        target: Buffer,
        source: Buffer | Value,
        mask: Value | None = None,
        corner: Value | None = None,
        window: Sequence[tuple[int, int]] | None = None,
    ) -> None:
        """Copy a buffer, or repeat a scalar, into `target`, in the lanes where `mask` holds.

        The region that is written begins at the index `corner`. `window` has the size and the
        stride of each of its axes. By default it is all of the target.
        """
        code, window = self._code, [(target.length, 1)] if window is None else window
        last = target.length - 1 - sum((size - 1) * stride for size, stride in window)
        assert last >= 0, window
        corner = constant(0, INT32) if corner is None else code.clamp_index(corner, last)
        if isinstance(source, Buffer):
            assert source.length == math.prod(size for size, _ in window), window
            is_one_piece = last + source.length == target.length and corner.lanes == 1
            if is_one_piece and mask is None and source.lanes == target.lanes:
                return code.memcpy(self._address(target, corner), source.pointer, source.size)

        def from_axis(axis: int, index: Value, number: Value) -> None:
            if axis == len(window):
                x = self.load(source, number, True) if isinstance(source, Buffer) else source
                if mask is not None:
                    x = code.apply("select", mask, x, self.load(target, index, True))
                return self.store(target, index, x, True)

            def step(i: Value) -> None:
                i, (size, stride) = code.convert(i, INT32), window[axis]
                there = code.apply("add", index, code.apply("mul", i, stride))
                from_axis(axis + 1, there, code.apply("add", code.apply("mul", number, size), i))

            return code.repeat(window[axis][0], step)

        return from_axis(0, corner, constant(0, INT32))

    def _address(self, buffer: Buffer, index: Value) -> Value:
        """Return one pointer if the lanes' elements are contiguous, and else one for each lane."""
        code = self._code
        index = index.first if index.first and buffer.lanes == 1 else index
        if index.lanes == 1:
            index = code.convert(index, INT64)
        if buffer.lanes > 1:
            index = code.apply("mul", index, buffer.lanes)
            if index.lanes > 1:
                index = code.apply("add", index, lane_numbers(buffer.lanes, index.dtype))
        return code.offset(buffer.pointer, index, buffer.storage_type)

    def _masked(self, how: str, address: Value, mask: Value, dtype: np.dtype[Any]) -> Value:
        zeros = Value("zeroinitializer", dtype, mask.lanes)
        name = f"llvm.masked.{how}.{suffix(zeros)}.{suffix(address)}"
        return self._code.call(name, [address, constant(1, INT32), mask, zeros], dtype, mask.lanes)
