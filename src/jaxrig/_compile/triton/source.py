"""Prints a kernel program as the source of a Triton kernel.

A program of the grid takes a tile of items. A variable is a tensor of the shape (items or 1, width
or 1), where the width is a vector's length, rounded up to a power of two. Registers cannot be
indexed, so whatever `take` reads is kept in memory: in an input, or in a *slot* of the one output
buffer for its type.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrig._compile.kernel.graph import Loop, Node, Unsupported
from jaxrig._compile.kernel.program import KernelProgram
from jaxrig._compile.triton import operations

_STATE_BYTES_PER_WARP = 32 * 192  # a step needs several times its state, and a thread has 1 KB
_MOST_WARPS = 8  # with more, a thread may not have all 255 registers

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
"""


@dataclasses.dataclass(frozen=True, eq=False)
class KernelSource:
    """The kernel takes the number of items, the `tables`, and then the `buffers`."""

    text: str
    tables: list[Node]
    """The inputs and constant vectors that it reads."""
    buffers: dict[np.dtype[Any], int]
    """How many slots each has for an item."""
    slots: list[int]
    """The first of each of the program's `outputs`."""
    items: int
    """In a tile."""
    warps: int
    widest: int
    """The width of its widest tensor. If that is 1, a buffer's items lie along its last axis."""
    narrowest_sum: float
    """The least width of a sum of floats; infinite if there is none."""


def write(flat: KernelProgram) -> KernelSource:
    return _Printer(flat).source


def in_memory(dtype: Any) -> np.dtype[Any]:
    """The type that stands for it in a table or a buffer. A launch has room for all six."""
    return np.dtype(dtype if dtype.kind == "f" else f"i{dtype.itemsize}")


def _tile(flat: KernelProgram, widest: int) -> tuple[int, int]:
    """The items and the warps of a tile, which waits for its slowest item."""
    if widest == 1:
        return (32, 1) if any(loop.steps is None for loop in flat.loops) else (128, 4)
    # Triton spreads a vector over all threads, so each would hold the scalars of every item.
    state_bytes = sum(_width(x.length) * x.dtype.itemsize for x in flat.state if x.length)
    for_state = min(_width(-(-state_bytes // _STATE_BYTES_PER_WARP)), widest // 32, _MOST_WARPS)
    return 1, max(1 if widest < 512 else 4, for_state)


def _width(length: int) -> int:
    return 1 << max(length - 1, 0).bit_length()


class _Printer:
    def __init__(self, flat: KernelProgram) -> None:
        if any(len(node.extents) > 1 for node in flat.nodes):
            raise Unsupported("two long axes")
        self._flat, self._lines, self._depth = flat, list[str](), 1
        self._tables: list[Node] = []
        self._buffers: dict[np.dtype[Any], int] = collections.Counter()
        self._slots: dict[tuple[Node, int], int] = {}

        in_place = {(x, n) for x, n in flat.outputs if x.op == "stacked" and x.length == n}
        stored = [pair for pair in dict.fromkeys(flat.outputs) if pair not in in_place]
        self._taken = {x.operands[0] for x in flat.nodes if x.op == "take"}
        self._in_registers = {
            *(x for node in flat.nodes for x in node.arguments),
            *(x for carry in flat.state for x in (carry, carry.scope.starts[carry])),
            *(carry.scope.nexts[carry] for carry in flat.state),
            *(node for node, _ in stored),
        }
        lengths = {x.length for x in self._in_registers} | {length for _, length in stored}
        lengths |= {x.detail[1] for x in flat.nodes if x.op == "reduce"}
        widest = _width(max(lengths, default=0))
        self._items, warps = _tile(flat, widest)
        self._stride = "" if widest > 1 else " * rows"

        self._block(flat.root)
        for node, length in stored:
            self._store(node, length, _positions(length), _name(node))
        arguments = ["count", *map(_table, self._tables), *(f"out_{t}" for t in self._buffers)]
        lines = [*(f"    {line}" for line in self._preamble(lengths - {0})), *self._lines]
        text = f"{_HEADER}def fused({', '.join(arguments)}):\n" + "\n".join(lines) + "\n"
        slots = [self._slots[output] for output in flat.outputs]
        sums = (x for x in flat.nodes if x.op == "reduce" and x.detail[0] == "add")
        least = min((_width(x.detail[1]) for x in sums if x.dtype.kind == "f"), default=np.inf)
        self.source = KernelSource(
            text, self._tables, dict(self._buffers), slots, self._items, warps, widest, least
        )

    def _preamble(self, lengths: set[int]) -> Iterator[str]:
        """The last tile repeats the last item, into rows that the buffers have to spare."""
        tile = self._items
        yield f"item = tl.program_id(0).to(tl.int64) * {tile} + tl.arange(0, {tile})[:, None]"
        yield "row = tl.minimum(item, tl.load(count) - 1)"
        yield f"rows = tl.num_programs(0).to(tl.int64) * {tile}"
        yield "nought = tl.zeros([1, 1], tl.int32)"
        for n in sorted(lengths):
            yield f"real{n} = tl.arange(0, {_width(n)})[None, :] < {n}"
            yield f"at{n} = tl.minimum(tl.arange(0, {_width(n)})[None, :], {n - 1})"
        for dtype, slots in self._buffers.items():
            yield f"own_{dtype} = out_{dtype} + item{'' if self._stride else f' * {slots}'}"

    def _say(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    @contextlib.contextmanager
    def _under(self, line: str) -> Iterator[None]:
        self._say(line)
        self._depth += 1
        yield
        self._depth -= 1

    def _block(self, scope: Loop) -> None:
        for nodes, loops in self._flat.stages[scope]:
            for node in nodes:
                if node.op not in ("constant", "input") or not node.length:
                    self._say(f"{_name(node)} = {self._expression(node)}")
                elif node in self._in_registers:
                    self._say(f"{_name(node)} = {self._load(node, _positions(node.length))}")
            for loop in loops:
                self._loop(loop)

    def _expression(self, node: Node) -> str:
        if node.op == "constant":
            return operations.constant(node.detail)
        if node.op == "iota":
            return _positions(node.length)
        if node.op == "take":
            vector, index = node.operands
            clamped = f"tl.minimum(tl.maximum({_name(index)}, 0), {vector.length - 1})"
            return self._load(vector, _name(index) if index.is_within(vector.length) else clamped)
        if node.op == "reduce":
            op, length = node.detail
            return operations.reduction(op, _name(node.operands[0]), f"real{length}", node.dtype)
        return operations.expression(node, list(map(_name, node.operands)))

    def _load(self, vector: Node, index: str) -> str:
        if vector.op not in ("constant", "input"):
            address = self._address(vector, vector.length, index)
        else:
            self._tables += [vector] * (vector not in self._tables)
            row = f" + row * {vector.length}" * (vector in self._flat.varying)
            address = f"{_table(vector)}{row} + {index}"
        return _cast(f"tl.load({address})", in_memory(vector.dtype), vector.dtype)

    def _store(self, node: Node, length: int, index: str, value: str) -> None:
        value = _cast(value, node.dtype, in_memory(node.dtype))
        self._say(f"tl.store({self._address(node, length, index)}, {value})")

    def _address(self, node: Node, length: int, index: str) -> str:
        dtype = in_memory(node.dtype)
        if (node, length) not in self._slots:
            self._slots[node, length] = self._buffers[dtype]
            self._buffers[dtype] += length or 1
        return f"own_{dtype} + ({self._slots[node, length]} + {index}){self._stride}"

    @contextlib.contextmanager
    def _exchanging(self, vectors: list[Node]) -> Iterator[None]:
        """Around writing what other threads of the tile may have read, and will read."""
        is_read = any(x in self._taken or x in self._in_registers for x in vectors)
        self._lines += ["    " * self._depth + "tl.debug_barrier()"] * is_read
        yield
        self._lines += ["    " * self._depth + "tl.debug_barrier()"] * is_read

    def _spill(self, nodes: list[Node]) -> None:
        taken = [x for x in nodes if x in self._taken]
        with self._exchanging(taken):
            for x in taken:
                self._store(x, x.length, _positions(x.length), _name(x))

    def _loop(self, loop: Loop) -> None:
        flat = self._flat
        carries, stacked = flat.carries(loop), flat.after(loop, "stacked")

        def whole(value: str, carry: Node) -> str:  # a loop cannot change a variable's shape
            return f"tl.broadcast_to({value}, [{self._items}, {_width(carry.length)}])"

        def next_of(carry: Node) -> str:  # an item that has left the loop keeps its state
            new = _name(loop.nexts[carry])
            if loop.goes_on is None or loop.goes_on not in flat.varying:
                return new
            return f"tl.where({_name(loop.goes_on)}, {new}, {_name(carry)})"

        for x in carries:
            self._say(f"{_name(x)} = {whole(_name(loop.starts[x]), x)}")
        with self._exchanging(stacked), contextlib.ExitStack() as heads:
            if loop.goes_on is not None:
                # Triton 3.6 fails on a tensor that the test reads and the body does not. So the
                # test is a scalar, which is the last of the loop's variables.
                going = f"going{loop.goes_on.number}"
                self._say(test := f"{going} = {_any(loop.goes_on, loop.active)}")
                heads.enter_context(self._under(f"while {going}:"))
            else:
                if loop.active is not None:
                    heads.enter_context(self._under(f"if {_any(loop.active)}:"))
                step = f"step{flat.counter(loop).number}"
                heads.enter_context(self._under(f"for {step} in range({loop.steps}):"))
                self._say(f"{_name(flat.counter(loop))} = nought + {step}")
            self._spill(carries)
            self._block(loop)
            for y in stacked:
                self._store(y, y.length, _name(y.operands[1]), _name(y.operands[0]))
            for x in carries:
                self._say(f"next{x.number} = {whole(next_of(x), x)}")
            for x in carries:
                self._say(f"{_name(x)} = next{x.number}")
            if loop.goes_on is not None:
                self._say(test)
        for y in flat.after(loop, "final"):
            self._say(f"{_name(y)} = {_name(y.operands[0])}")
        self._spill(flat.after(loop, "final"))
        for y in stacked:
            if y in self._in_registers:
                self._say(f"{_name(y)} = {self._load(y, _positions(y.length))}")


def _name(node: Node) -> str:
    return f"v{node.number}"


def _cast(value: str, source: Any, dtype: Any) -> str:
    return value if source == dtype else operations.convert(value, source, dtype)


def _table(node: Node) -> str:
    return f"in{node.detail}" if node.op == "input" else f"table{node.number}"


def _positions(length: int) -> str:
    return f"at{length}" if length else "nought"


def _any(*conditions: Node | None) -> str:
    """Whether all of them hold for some item of the tile."""
    joined = " & ".join(_name(x) for x in conditions if x is not None)
    return f"tl.max(({joined}).to(tl.int32)) > 0"
