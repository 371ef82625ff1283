"""Builds the text of one LLVM function: typed values, blocks, branches and loops.

llvmlite's own builder makes an object of every instruction, which takes longer than compiling it.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

POINTER, BYTE = np.dtype(object), np.dtype(np.uint8)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
_TYPES = {"f8": "double", "f4": "float", "b1": "i1", "O": "ptr"}


class Value(NamedTuple):
    """An SSA value: a scalar, or a vector of several lanes. It prints as a typed operand."""

    name: str
    dtype: np.dtype[Any]
    lanes: int = 1
    first: Value | None = None
    """The first lane, if the value is a vector of consecutive integers."""
    known: Any = None
    """The value of every lane, if that is a constant."""

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@functools.cache
def type_of(dtype: np.dtype[Any], lanes: int = 1) -> str:
    scalar = _TYPES.get(dtype.str[1:], f"i{8 * dtype.itemsize}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def suffix(x: Value) -> str:
    """Return a value's type as an intrinsic's name spells it, such as "v8f64"."""
    scalar = f"f{8 * x.dtype.itemsize}" if x.dtype.kind == "f" else type_of(x.dtype)
    return f"v{x.lanes}" * (x.lanes > 1) + scalar.replace("ptr", "p0")


def constant(value: Any, dtype: Any) -> Value:
    dtype = np.dtype(dtype)
    value = dtype.type(value)
    # LLVM spells a float32 constant as the bits of a double too.
    text = "0x" + struct.pack(">d", value).hex() if dtype.kind == "f" else str(int(value))
    return Value(text, dtype, known=value)


def lane_numbers(lanes: int, dtype: Any) -> Value:
    """Return the constant vector 0, 1, ..., `lanes - 1`."""
    dtype = np.dtype(dtype)
    text = ", ".join(f"{type_of(dtype)} {i}" for i in range(lanes))
    return Value(f"<{text}>", dtype, lanes, first=constant(0, dtype))


class Function:
    """A builder of one function, to which each method appends instructions.

    On a processor with no mask registers, `mask_type` is the integer type that holds a lane's
    boolean. LLVM would otherwise pack a vector of booleans into bytes, and unpack it for each use.
    """

    def __init__(self, mask_type: np.dtype[Any] | None) -> None:
        self._mask_type = mask_type
        self._lines: list[str] = []
        self._allocas: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers = itertools.count()
        self._block = "entry"

    def text(self, signature: str) -> str:
        """Return the module's text: the functions that this one calls, and then its definition."""
        return "\n".join([*self._declarations.values(), self._definition(signature)])

    def define(self, name: str, parameters: Sequence[Value], body: Callable[[Self], Value]) -> None:
        """Add a function that this one can `call`, unless it is there already."""
        if name not in self._declarations:
            other = type(self)(self._mask_type)
            other._declarations = self._declarations
            other.write_line(f"ret {(result := body(other))}")
            signature = f"internal {result.type} @{name}({', '.join(map(str, parameters))})"
            self._declarations[name] = other._definition(signature)

    def write_line(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, instruction: str, dtype: Any, lanes: int = 1) -> Value:
        """Append an instruction, and return its result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(name, np.dtype(dtype), lanes)

    def call(self, name: str, operands: Sequence[Value], dtype: Any, lanes: int = 1) -> Value:
        return self.emit(self._call(name, type_of(np.dtype(dtype), lanes), operands), dtype, lanes)

    def call_void(self, name: str, *operands: Value) -> None:
        self.write_line(self._call(name, "void", operands))

    def alloca(self, dtype: np.dtype[Any], count: int) -> Value:
        name = f"%v{next(self._numbers)}"
        self._allocas.append(f"{name} = alloca {type_of(dtype)}, i32 {count}, align 16")
        return Value(name, POINTER)

    def offset(self, pointer: Value, index: Value, dtype: np.dtype[Any]) -> Value:
        """Return the address of an element, or a vector of addresses for a vector index."""
        if index.known == 0 and index.lanes == 1:
            return pointer
        return self.emit(
            f"getelementptr {type_of(dtype)}, {pointer}, {index}", POINTER, index.lanes
        )

    def load(self, pointer: Value, dtype: Any, lanes: int = 1) -> Value:
        return self.emit(
            f"load {type_of(np.dtype(dtype), lanes)}, {pointer}, align 1", dtype, lanes
        )

    def store(self, pointer: Value, x: Value) -> None:
        self.write_line(f"store {x}, {pointer}, align 1")

    def memcpy(self, target: Value, source: Value, num_bytes: int) -> None:
        size, is_volatile = constant(num_bytes, INT64), constant(0, bool)
        self.call_void("llvm.memcpy.p0.p0.i64", target, source, size, is_volatile)

    def broadcast(self, x: Value, lanes: int) -> Value:
        """Repeat a scalar in every lane. A vector is returned as it is."""
        if x.lanes >= lanes:
            return x
        if x.known is not None:
            return Value(f"splat ({x})", x.dtype, lanes, known=x.known)
        one = self.emit(
            f"insertelement {type_of(x.dtype, lanes)} poison, {x}, i32 0", x.dtype, lanes
        )
        every = f"shufflevector {one}, {one.type} poison, <{lanes} x i32> zeroinitializer"
        return self.emit(every, x.dtype, lanes)

    def branch(self, test: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        """Return the value that `then` computes if `test` holds, and else `otherwise`."""
        before, taken, after = self._block, self._new_label(), self._new_label()
        self.write_line(f"br {test}, label %{taken}, label %{after}")
        self._begin(taken)
        found = then()
        sources = f"[{found.name}, %{self._block}], [{otherwise.name}, %{before}]"
        self.write_line(f"br label %{after}")
        self._begin(after)
        return self.emit(f"phi {found.type} {sources}", found.dtype, found.lanes)

    def loop(
        self,
        starts: Sequence[Value],
        continues: Callable[[list[Value]], Value],
        step: Callable[[list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """Append a while loop, and return its final state. The state keeps its initial types."""
        head, inside, after = self._new_label(), self._new_label(), self._new_label()
        initial, before = list(map(self._widen_mask, starts)), self._block
        self.write_line(f"br label %{head}")
        self._begin(head)
        # A phi is completed below, once the body has computed its next value.
        place, phis = len(self._lines), [self.emit("", x.dtype, x.lanes) for x in initial]

        def state() -> list[Value]:
            return [
                self._narrow_mask(x, start.dtype) for x, start in zip(phis, starts, strict=True)
            ]

        self.write_line(f"br {continues(state())}, label %{inside}, label %{after}")
        self._begin(inside)
        pairs = zip(phis, step(state()), strict=True)
        updates = [self._widen_mask(self.broadcast(y, x.lanes)) for x, y in pairs]
        for k, (x, start, new) in enumerate(zip(phis, initial, updates, strict=True)):
            sources = f"[{start.name}, %{before}], [{new.name}, %{self._block}]"
            self._lines[place + k] += f"phi {x.type} {sources}"
        self.write_line(f"br label %{head}")
        self._begin(after)
        return state()

    def repeat(self, count: int | Value, step: Callable[[Value], object]) -> None:
        """Append a counted loop with no state, whose counter is an int64."""
        stop = count if isinstance(count, Value) else constant(count, np.int64)

        def advance(state: list[Value]) -> list[Value]:
            step(state[0])
            return [self.emit(f"add nsw {state[0]}, 1", np.int64)]

        start = constant(0, np.int64)
        self.loop([start], lambda i: self.emit(f"icmp slt {i[0]}, {stop.name}", bool), advance)

    def _definition(self, signature: str) -> str:
        attributes = 'nounwind "min-legal-vector-width"="512" "probe-stack"="inline-asm"'
        head = f"define {signature} {attributes} {{\nentry:"
        return "\n".join([head, *self._allocas, *self._lines, "}\n"])

    def _widen_mask(self, x: Value) -> Value:
        """Extend a vector of booleans to `mask_type`, if there is one."""
        if x.dtype.kind != "b" or x.lanes == 1 or self._mask_type is None:
            return x
        dtype = self._mask_type
        extended = self.emit(f"sext {x} to {type_of(dtype, x.lanes)}", dtype, x.lanes)
        return self.emit(f"freeze {extended}", dtype, x.lanes)  # or LLVM would undo the sext

    def _narrow_mask(self, x: Value, dtype: np.dtype[Any]) -> Value:
        """Undo `_widen_mask`, for a value whose own type is `dtype`."""
        return x if x.dtype == dtype else self.emit(f"icmp slt {x}, zeroinitializer", bool, x.lanes)

    def _call(self, name: str, result: str, operands: Sequence[Value]) -> str:
        types = ", ".join(x.type for x in operands)
        self._declarations.setdefault(name, f"declare {result} @{name}({types})")
        return f"call {result} @{name}({', '.join(map(str, operands))})"

    def _new_label(self) -> str:
        return f"b{next(self._numbers)}"

    def _begin(self, label: str) -> None:
        self.write_line(f"{label}:")
        self._block = label
