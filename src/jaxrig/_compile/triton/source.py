"""Prints a kernel program as the source of a Triton kernel.

Each instance of the kernel takes a *tile* of items. A variable is a tensor of the shape (items or
1, width or 1), where the width is a vector's length, rounded up to a power of two. Registers cannot
be indexed, so whatever `take` reads is kept in memory: in an input, or in a *slot* of the one
output buffer for its dtype.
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
_MAX_WARPS = 8  # with more, a thread may not have all 255 registers

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
"""


@dataclasses.dataclass(frozen=True, eq=False)
class KernelSource:
    """A kernel's text and layout. Its arguments are the item count, `tables`, then `buffers`."""

    text: str
    tables: list[Node]
    """The inputs and constant vectors that the kernel reads."""
    buffers: dict[np.dtype[Any], int]
    """The output buffers: for each dtype, the number of slots that an item has."""
    slots: list[int]
    """The first slot of each of the program's `outputs`."""
    items: int
    """The number of items in a tile."""
    warps: int
    widest: int
    """The width of the widest tensor. If that is 1, a buffer's items lie along its last axis."""
    narrowest_sum: float
    """The least width of a sum of floats; infinite if there is none."""


def print_kernel(program: KernelProgram) -> KernelSource:
    return _Printer(program).source


def storage_type(dtype: Any) -> np.dtype[Any]:
    """Return the dtype that holds `dtype` in memory. There are six, which a launch has room for."""
    return np.dtype(dtype if dtype.kind == "f" else f"i{dtype.itemsize}")


def _tile_shape(program: KernelProgram, widest: int) -> tuple[int, int]:
    """Return a tile's numbers of items and warps. A tile waits for its slowest item."""
    if widest == 1:
        return (32, 1) if any(loop.steps is None for loop in program.loops) else (128, 4)
    # Triton spreads a vector over all threads, so each would hold the scalars of every item.
    state_bytes = sum(_padded_width(x.length) * x.dtype.itemsize for x in program.state if x.length)
    for_state = min(
        _padded_width(-(-state_bytes // _STATE_BYTES_PER_WARP)), widest // 32, _MAX_WARPS
    )
    return 1, max(1 if widest < 512 else 4, for_state)


def _padded_width(length: int) -> int:
    """Round a length up to a power of two."""
    return 1 << max(length - 1, 0).bit_length()


class _Printer:
    """A single pass over a kernel program, which leaves its result in `source`."""

    def __init__(self, program: KernelProgram) -> None:
        if any(len(node.extents) > 1 for node in program.nodes):
            raise Unsupported("two long axes")
        self._program, self._lines, self._depth = program, list[str](), 1
        self._tables: list[Node] = []
        self._buffers: dict[np.dtype[Any], int] = collections.Counter()
        self._slots: dict[tuple[Node, int], int] = {}

        in_place = {(x, n) for x, n in program.outputs if x.op == "stacked" and x.length == n}
        stored = [pair for pair in dict.fromkeys(program.outputs) if pair not in in_place]
        self._indexed = {x.operands[0] for x in program.nodes if x.op == "take"}
        self._in_registers = {
            *(x for node in program.nodes for x in node.arguments),
            *(x for carry in program.state for x in (carry, carry.scope.starts[carry])),
            *(carry.scope.updates[carry] for carry in program.state),
            *(node for node, _ in stored),
        }
        lengths = {x.length for x in self._in_registers} | {length for _, length in stored}
        lengths |= {x.detail[1] for x in program.nodes if x.op == "reduce"}
        widest = _padded_width(max(lengths, default=0))
        self._items, warps = _tile_shape(program, widest)
        self._stride = "" if widest > 1 else " * rows"

        self._block(program.root)
        for node, length in stored:
            self._store(node, length, _positions(length), _name(node))
        arguments = ["count", *map(_table, self._tables), *(f"out_{t}" for t in self._buffers)]
        lines = [*(f"    {line}" for line in self._preamble(lengths - {0})), *self._lines]
        text = f"{_HEADER}def fused({', '.join(arguments)}):\n" + "\n".join(lines) + "\n"
        slots = [self._slots[output] for output in program.outputs]
        sums = (x for x in program.nodes if x.op == "reduce" and x.detail[0] == "add")
        least = min(
            (_padded_width(x.detail[1]) for x in sums if x.dtype.kind == "f"), default=np.inf
        )
        self.source = KernelSource(
            text, self._tables, dict(self._buffers), slots, self._items, warps, widest, least
        )

    def _preamble(self, lengths: set[int]) -> Iterator[str]:
        """Yield the lines that define the indices of items, vector elements and buffers.

        The last tile is padded with repeats of the last item, which write to spare rows of the
        buffers.
        """
        tile = self._items
        yield f"item = tl.program_id(0).to(tl.int64) * {tile} + tl.arange(0, {tile})[:, None]"
        yield "row = tl.minimum(item, tl.load(count) - 1)"
        yield f"rows = tl.num_programs(0).to(tl.int64) * {tile}"
        yield "nought = tl.zeros([1, 1], tl.int32)"
        for n in sorted(lengths):
            yield f"real{n} = tl.arange(0, {_padded_width(n)})[None, :] < {n}"
            yield f"at{n} = tl.minimum(tl.arange(0, {_padded_width(n)})[None, :], {n - 1})"
        for dtype, slots in self._buffers.items():
            yield f"own_{dtype} = out_{dtype} + item{'' if self._stride else f' * {slots}'}"

    def _line(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    @contextlib.contextmanager
    def _indented(self, line: str) -> Iterator[None]:
        self._line(line)
        self._depth += 1
        yield
        self._depth -= 1

    def _block(self, scope: Loop) -> None:
        for nodes, loops in self._program.stages[scope]:
            for node in nodes:
                if node.op not in ("constant", "input") or not node.length:
                    self._line(f"{_name(node)} = {self._expression(node)}")
                elif node in self._in_registers:
                    self._line(f"{_name(node)} = {self._load(node, _positions(node.length))}")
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
            if vector not in self._tables:
                self._tables.append(vector)
            row = f" + row * {vector.length}" * (vector in self._program.varying)
            address = f"{_table(vector)}{row} + {index}"
        return _cast(f"tl.load({address})", storage_type(vector.dtype), vector.dtype)

    def _store(self, node: Node, length: int, index: str, value: str) -> None:
        value = _cast(value, node.dtype, storage_type(node.dtype))
        self._line(f"tl.store({self._address(node, length, index)}, {value})")

    def _address(self, node: Node, length: int, index: str) -> str:
        """Print the address of a vector's element, and give the vector its slots on first use."""
        dtype = storage_type(node.dtype)
        if (node, length) not in self._slots:
            self._slots[node, length] = self._buffers[dtype]
            self._buffers[dtype] += length or 1
        return f"own_{dtype} + ({self._slots[node, length]} + {index}){self._stride}"

    @contextlib.contextmanager
    def _between_barriers(self, vectors: list[Node]) -> Iterator[None]:
        """Put barriers around stores to vectors that the tile's other threads may read."""
        is_read = any(x in self._indexed or x in self._in_registers for x in vectors)
        if is_read:
            self._line("tl.debug_barrier()")
        yield
        if is_read:
            self._line("tl.debug_barrier()")

    def _spill(self, nodes: list[Node]) -> None:
        """Store to memory those of the nodes that a `take` indexes."""
        indexed = [x for x in nodes if x in self._indexed]
        with self._between_barriers(indexed):
            for x in indexed:
                self._store(x, x.length, _positions(x.length), _name(x))

    def _loop(self, loop: Loop) -> None:
        program = self._program
        carries, stacked = program.carries(loop), program.after(loop, "stacked")

        def broadcast(value: str, carry: Node) -> str:  # a loop cannot change a variable's shape
            return f"tl.broadcast_to({value}, [{self._items}, {_padded_width(carry.length)}])"

        def next_of(carry: Node) -> str:  # an item that has left the loop keeps its state
            new = _name(loop.updates[carry])
            if loop.continues is None or loop.continues not in program.varying:
                return new
            return f"tl.where({_name(loop.continues)}, {new}, {_name(carry)})"

        for x in carries:
            self._line(f"{_name(x)} = {broadcast(_name(loop.starts[x]), x)}")
        with self._between_barriers(stacked), contextlib.ExitStack() as headers:
            if loop.continues is not None:
                # Triton 3.6 fails on a tensor that the test reads and the body does not. So the
                # test is a scalar, which is the last of the loop's variables.
                going = f"going{loop.continues.number}"
                self._line(test := f"{going} = {_any(loop.continues, loop.active)}")
                headers.enter_context(self._indented(f"while {going}:"))
            else:
                if loop.active is not None:
                    headers.enter_context(self._indented(f"if {_any(loop.active)}:"))
                step = f"step{program.counter(loop).number}"
                headers.enter_context(self._indented(f"for {step} in range({loop.steps}):"))
                self._line(f"{_name(program.counter(loop))} = nought + {step}")
            self._spill(carries)
            self._block(loop)
            for y in stacked:
                self._store(y, y.length, _name(y.operands[1]), _name(y.operands[0]))
            for x in carries:
                self._line(f"next{x.number} = {broadcast(next_of(x), x)}")
            for x in carries:
                self._line(f"{_name(x)} = next{x.number}")
            if loop.continues is not None:
                self._line(test)
        for y in program.after(loop, "final"):
            self._line(f"{_name(y)} = {_name(y.operands[0])}")
        self._spill(program.after(loop, "final"))
        for y in stacked:
            if y in self._in_registers:
                self._line(f"{_name(y)} = {self._load(y, _positions(y.length))}")


def _name(node: Node) -> str:
    return f"v{node.number}"


def _cast(value: str, source: Any, dtype: Any) -> str:
    return value if source == dtype else operations.convert(value, source, dtype)


def _table(node: Node) -> str:
    return f"in{node.detail}" if node.op == "input" else f"table{node.number}"


def _positions(length: int) -> str:
    """Return the name of the indices into a vector of this length, or of 0 for a scalar."""
    return f"at{length}" if length else "nought"


def _any(*conditions: Node | None) -> str:
    """Print the test that all conditions hold for some item of the tile."""
    joined = " & ".join(_name(x) for x in conditions if x is not None)
    return f"tl.max(({joined}).to(tl.int32)) > 0"
