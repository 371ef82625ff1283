"""Each elementwise operation as LLVM instructions that match XLA, in edge cases too.

No operand may lead to undefined behaviour, since masked lanes compute with whatever they hold. LLVM
may not fuse products with sums as it likes, or two loops would give a formula two values.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrig._compile.kernel.functions import FUNCTIONS
from jaxrig._compile.kernel.graph import Graph, Node
from jaxrig._compile.kernel.program import in_order
from jaxrig._compile.kernel.simplify import COMPARISONS
from jaxrig._compile.llvm.printer.ir import Function, Value, constant, suffix, type_of

_INTRINSICS = {"abs": "fabs", "max": "maximum", "min": "minimum", "multiply_add": "fmuladd"}
_INTRINSICS |= {op: op for op in ("ceil", "floor", "fma", "rint", "sqrt")}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}
_OTHERS = "add and div mul neg nextafter not or rem rsqrt select sub xor"

NAMES = frozenset((*_INTRINSICS, *_SHIFTS, *FUNCTIONS, *COMPARISONS, *_OTHERS.split()))
"""The elementwise operations that this back end has. `unroll` expands any other into these."""


class Operations(Function):
    """A function builder that also has the elementwise operations of a kernel program."""

    def apply(self, op: str, *given: Any, dtype: Any = None) -> Value:
        """Print an operation, named as in `Graph.apply`. Scalars broadcast against vectors."""
        like = next(x for x in reversed(given) if isinstance(x, Value)).dtype
        xs = [x if isinstance(x, Value) else constant(x, like) for x in given]
        if op == "convert":
            return self.convert(xs[0], np.dtype(dtype))
        if op == "bitcast":
            return self.emit(
                f"bitcast {xs[0]} to {type_of(dtype, xs[0].lanes)}", dtype, xs[0].lanes
            )
        if op in FUNCTIONS:
            return self._inline_function(op, xs)
        lanes = max(x.lanes for x in xs)
        wide = [self.broadcast(x, lanes) for x in xs]
        if op == "select":
            return self.emit(f"select {wide[0]}, {wide[1]}, {wide[2]}", like, lanes)
        if op in COMPARISONS:
            return self._compare(op, *wide)
        if like.kind == "f":
            return self._float_operation(op, wide)
        result = self._integer_operation(op, wide)
        if op in ("add", "sub") and xs[0].first and xs[1].lanes == 1:
            return result._replace(first=self.apply(op, xs[0].first, xs[1]))
        if op == "add" and xs[1].first and xs[0].lanes == 1:
            return result._replace(first=self.apply(op, xs[0], xs[1].first))
        return result

    def apply_by_call(self, op: str, xs: Sequence[Value]) -> Value:
        """Print a call of one of the `FUNCTIONS`, whose code all its callers then share."""
        lanes, dtype = max(x.lanes for x in xs), xs[0].dtype
        parameters = [Value(f"%x{k}", dtype, lanes) for k in range(len(xs))]
        name = f"{op}.{suffix(parameters[0])}"
        self.define(name, parameters, lambda other: other.apply(op, *parameters))
        return self.call(name, [self.broadcast(x, lanes) for x in xs], dtype, lanes)

    def convert(self, x: Value, dtype: np.dtype[Any]) -> Value:
        """Convert a value's dtype. From float to integer it saturates, and NaN gives 0."""
        source, target = x.dtype.kind, type_of(dtype, x.lanes)
        if target == x.type:
            return Value(x.name, dtype, x.lanes)
        if dtype.kind == "b":
            return self.apply("ne", x, 0)
        grows = dtype.itemsize > x.dtype.itemsize or source == "b"
        if source == "f":
            how = {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[dtype.kind]
        elif dtype.kind == "f":
            how = "sitofp" if source == "i" else "uitofp"
        else:
            how = ("sext" if source == "i" else "zext") if grows else "trunc"
        result = self.emit(f"{how} {x} to {target}", dtype, x.lanes)
        if source == "f" and dtype.kind != "f":
            for test, limit in (("ge", np.iinfo(dtype).max), ("le", np.iinfo(dtype).min)):
                result = self.apply("select", self.apply(test, x, limit), limit, result)
            result = self.apply("select", self.apply("ne", x, x), 0, result)
        return result

    def any(self, x: Value) -> Value:
        return self.apply("ne", self.bits(x), 0) if x.lanes > 1 else x

    def bits(self, x: Value) -> Value:
        """Pack a vector of booleans into an int64, with a bit for each lane."""
        packed = self.emit(f"bitcast {x} to i{x.lanes}", np.int64)
        return self.emit(f"zext i{x.lanes} {packed.name} to i64", np.int64)

    def mask(self, bits: Value, lanes: int) -> Value:
        """Unpack the result of `bits` into a vector of booleans."""
        packed = self.emit(f"trunc {bits} to i{lanes}", np.int64)
        return self.emit(f"bitcast i{lanes} {packed.name} to <{lanes} x i1>", bool, lanes)

    def reduce_lanes(self, op: str, x: Value) -> Value:
        """Reduce a vector to a scalar with `op`, in a binary tree."""
        half = x.lanes // 2
        while half:
            upper = ", ".join(f"i32 {half + i % half}" for i in range(x.lanes))
            moved = f"shufflevector {x}, {x.type} poison, <{x.lanes} x i32> <{upper}>"
            x, half = self.apply(op, x, self.emit(moved, x.dtype, x.lanes)), half // 2
        return self.emit(f"extractelement {x}, i32 0", x.dtype)

    def _compare(self, op: str, x: Value, y: Value) -> Value:
        if x.dtype.kind == "f":
            test = f"fcmp {'u' if op == 'ne' else 'o'}{op}"
        else:
            test = f"icmp {'' if op in ('eq', 'ne') else _sign(x)}{op}"
        return self.emit(f"{test} {x}, {y.name}", bool, x.lanes)

    def _intrinsic(self, name: str, *xs: Value) -> Value:
        return self.call(f"llvm.{name}.{suffix(xs[0])}", xs, xs[0].dtype, xs[0].lanes)

    def _float_operation(self, op: str, xs: Sequence[Value]) -> Value:
        x, y = xs[0], xs[-1]
        if op in ("add", "sub", "mul", "div"):
            return self.emit(f"f{op} {x}, {y.name}", x.dtype, x.lanes)
        if op == "neg":
            return self.emit(f"fneg {x}", x.dtype, x.lanes)
        if op in _INTRINSICS:
            return self._intrinsic(_INTRINSICS[op], *xs)
        if op == "rsqrt":
            return self.apply("div", 1, self._intrinsic("sqrt", x))
        if op.startswith("library_"):  # the C library's value, in the lanes where `fast` is wrong
            is_needed, fast, *arguments = xs

            def exact() -> Value:
                found = self._call_libm(op.removeprefix("library_"), arguments)
                return self.apply("select", is_needed, found, fast)

            return self.branch(self.any(is_needed), exact, fast)
        return self._call_libm({"rem": "fmod", "nextafter": "nextafter"}[op], xs)

    def _integer_operation(self, op: str, xs: Sequence[Value]) -> Value:
        x, y = xs[0], xs[-1]
        if op == "not":
            return self.apply("xor", x, ~x.dtype.type(0))
        if op == "neg":
            return self.apply("sub", 0, x)
        if op == "abs":
            return self.apply("max", x, self.apply("neg", x)) if x.dtype.kind == "i" else x
        if op in ("max", "min"):
            return self._intrinsic(_sign(x) + op, x, y)
        if op in ("div", "rem"):
            return self._divide(op, x, y)
        if op in _SHIFTS:
            return self._shift(op, x, y)
        left, right = self._widen_mask(x), self._widen_mask(y)
        result = self.emit(f"{op} {left}, {right.name}", left.dtype, x.lanes)
        return self._narrow_mask(result, x.dtype)

    def _divide(self, op: str, x: Value, y: Value) -> Value:
        """Print an integer division or remainder, which truncates towards zero.

        As in XLA, `x / 0` has all bits set, `x % 0` is `x`, and the least integer over -1 is
        itself.
        """
        if y.known is not None and y.known > 0:
            return self.emit(f"{_sign(x)}{op} {x}, {y.name}", x.dtype, x.lanes)
        is_unsafe = is_zero = self.apply("eq", y, 0)
        if x.dtype.kind == "i":
            is_least = self.apply("eq", x, np.iinfo(x.dtype).min)
            overflows = self.apply("and", is_least, self.apply("eq", y, -1))
            is_unsafe = self.apply("or", is_zero, overflows)
        divisor = self.apply("select", is_unsafe, 1, y)
        safe = self.emit(f"{_sign(x)}{op} {x}, {divisor.name}", x.dtype, x.lanes)
        return self.apply("select", is_zero, ~x.dtype.type(0) if op == "div" else x, safe)

    def _shift(self, op: str, x: Value, count: Value) -> Value:
        """Print a shift. A count past the width, or a negative one, shifts every bit out."""
        last = 8 * x.dtype.itemsize - 1
        if count.known is not None and 0 <= count.known <= last:
            return self.emit(f"{_SHIFTS[op]} {x}, {count.name}", x.dtype, x.lanes)
        limited = self.clamp_index(count, last)
        shifted = self.emit(f"{_SHIFTS[op]} {x}, {limited.name}", x.dtype, x.lanes)
        if op == "shift_right_arithmetic":
            return shifted
        return self.apply("select", self._compare("eq", limited, count), shifted, 0)

    def clamp_index(self, x: Value, last: int) -> Value:
        """Limit an integer to the range from 0 to `last`. A negative one becomes `last`."""
        return self._intrinsic("umin", x, self.broadcast(constant(last, x.dtype), x.lanes))

    def _call_libm(self, name: str, xs: Sequence[Value]) -> Value:
        """Call a function of the C library, for one lane after another."""
        dtype, lanes = xs[0].dtype, xs[0].lanes
        name += "f" * (dtype.itemsize == 4)
        if lanes == 1:
            return self.call(name, xs, dtype)
        places = [self.alloca(dtype, lanes) for _ in xs]
        for place, x in zip(places, xs, strict=True):
            self.store(place, x)

        def in_lane(lane: Value) -> None:
            addresses = [self.offset(place, lane, dtype) for place in places]
            result = self.call(name, [self.load(p, dtype) for p in addresses], dtype)
            self.store(addresses[0], result)

        self.repeat(lanes, in_lane)
        return self.load(places[0], dtype, lanes)

    def _inline_function(self, op: str, xs: Sequence[Value]) -> Value:
        values: dict[Node, Value] = {}
        for node in _function_nodes(op, xs[0].dtype, len(xs)):
            if node.op == "input":
                values[node] = xs[node.detail]
            elif node.op == "constant":
                values[node] = constant(node.detail, node.dtype)
            else:
                operands = (values[x] for x in node.operands)
                values[node] = self.apply(node.op, *operands, dtype=node.dtype)
        return values[node]


@functools.cache
def _function_nodes(op: str, dtype: np.dtype[Any], count: int) -> list[Node]:
    """Return the nodes of an elementary function in order. The last is its result."""
    graph = Graph()
    return in_order([FUNCTIONS[op](*(graph.new("input", (), dtype, 0, k) for k in range(count)))])


def _sign(x: Value) -> str:
    return "s" if x.dtype.kind == "i" else "u"
