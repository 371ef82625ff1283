"""The variables and loops of a kernel program, and the graph that shares and simplifies them.

Every operation is pure and defined for any operands. So equal ones are one node, each belongs to
the outermost loop that holds its operands, and both sides of a branch can be computed. Only loops
need to know which items reach them.

It is not a jaxpr, because a loop here reads outer variables directly and can gain outputs after it
is made, and because tracing thousands of scalar equations would take longer than compiling them.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from jaxrig._compile.kernel import bounds
from jaxrig._compile.kernel.simplify import COMPARISONS, simplify

_MOST_NODES = 100_000
_COMMUTATIVE = frozenset(("add", "mul", "and", "or", "xor", "eq", "ne"))
_INDEX = np.dtype(np.int32)

BUFFERS = frozenset(("constant", "input", "carry", "final", "stacked", "call"))
"""The vectors that `take` must read. Any other is a formula, of which it computes an element."""


class Unsupported(Exception):
    """What a kernel program cannot express, as a phrase such as "sorting 30 elements"."""


def _operator(op: str, *, is_reflected: bool = False) -> Callable[[Node, Any], Node]:
    def method(self: Node, other: Any) -> Node:
        if isinstance(other, np.ndarray):
            return NotImplemented  # type: ignore[no-any-return]
        return self.graph.apply(op, *((other, self) if is_reflected else (self, other)))

    return method


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """A variable. Its operators build others, so NumPy can compute with an array of nodes.

    Beside the elementwise operations, `op` is one of:
        constant: the NumPy scalar or vector in `detail`.
        input: all elements of the input whose place is `detail`, as a vector.
        iota: the index along an array's long axis. `detail` says which of them, counting from 0.
        take: the elements of a buffer at an index. Out of range, they may have any value.
        reduce: a vector's elements combined. `detail` is the operation and their number.
        counter, carry: the number of a loop's step, and a part of its state.
        final: a carry after its loop.
        stacked: a scalar or a buffer from each step of the loop `detail`, and its row.
        call: the vector that another kernel computes from a buffer, after the link to it.
        key: the two words of a random key, which no back end sees.
    """

    graph: Graph
    op: str
    operands: tuple[Node, ...]
    dtype: np.dtype[Any]
    extents: tuple[int, ...]
    """The size of each long axis along which it varies, and 0 for any other before the last."""
    length: int
    """0 for a scalar. Scalars broadcast against vectors."""
    scope: Loop
    stage: int
    """How many loops must run, one after another, before it can be computed."""
    number: int
    detail: Any = None
    bounds: bounds.Bounds | None = None

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", is_reflected=True)
    __floordiv__, __mod__ = _operator("div"), _operator("rem")  # Python's, unless it is negative
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right_logical")
    equals, differs = _operator("eq"), _operator("ne")
    maximum, minimum = _operator("max"), _operator("min")

    def __neg__(self) -> Node:
        return self.then("neg")

    def __abs__(self) -> Node:
        return self.then("abs")

    def __invert__(self) -> Node:
        return self.then("not")

    def __bool__(self) -> bool:
        raise TypeError("A node has no value yet. Use `select`, or `is None`.")

    def then(self, op: str, *others: Any) -> Node:
        return self.graph.apply(op, self, *others)

    def select(self, if_true: Any, if_false: Any) -> Node:
        return self.graph.apply("select", self, if_true, if_false)

    def astype(self, dtype: Any) -> Node:
        return self if dtype == self.dtype else self.graph.apply("convert", self, dtype=dtype)

    def view(self, dtype: Any) -> Node:
        return self if dtype == self.dtype else self.graph.apply("bitcast", self, dtype=dtype)

    def is_nan(self) -> Node:
        return self.differs(self)

    @property
    def known(self) -> Any:
        """Its value if it is a constant scalar, and otherwise `None`."""
        return self.detail if self.op == "constant" and not self.length else None

    @property
    def arguments(self) -> tuple[Node, ...]:
        """The operands with which it goes element by element: all but the buffer of a "take"."""
        return self.operands[1:] if self.op == "take" else self.operands

    def is_within(self, size: int) -> bool:
        """Whether it is proven to be an index into this many elements."""
        return self.bounds is not None and self.bounds[0] >= 0 and self.bounds[1] < size


class Write(NamedTuple):
    """Replaces a window of a buffer by a scalar or by another buffer, if `mask` holds."""

    corner: Node
    source: Node
    mask: Node
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@dataclasses.dataclass(eq=False, repr=False)
class Loop:
    """Takes a number of `steps`, or else goes on while its carry `goes_on` holds.

    The whole program is the loop that has no parent.
    """

    parent: Loop | None = None
    steps: int | None = None
    active: Node | None = None
    """Whether an item reaches it, if not all do. What it computes for the others is not used."""
    goes_on: Node | None = None
    starts: dict[Node, Node] = dataclasses.field(default_factory=dict)
    nexts: dict[Node, Node] = dataclasses.field(default_factory=dict)
    writes: dict[Node, list[Write]] = dataclasses.field(default_factory=dict)
    """For a carry that is changed in place, when all else in a step is done."""
    stage: int = 0
    reductions: dict[Node, str] | None = None
    """If its steps may run side by side: the operation that combines each carry's parts."""

    def __post_init__(self) -> None:
        self.depth: int = self.parent.depth + 1 if self.parent else 0


class Graph:
    """If it `fuses`, the back end has "multiply_add", and fuses no product with a sum by itself."""

    def __init__(self, *, fuses: bool = False) -> None:
        self.root, self.fuses = Loop(), fuses
        self.stored: Callable[[Node, int], Node | None] = lambda formula, stage: None
        """Finds a formula's elements in a buffer that is ready by a stage."""
        self._count = 0
        self._nodes: dict[Hashable, Node] = {}
        self._taken: dict[tuple[Node, ...], dict[Node, Node]] = {}

    def constant(self, value: Any, dtype: Any = None) -> Node:
        """A scalar or a vector. One whose elements are all alike becomes a scalar."""
        array = np.asarray(value, dtype)
        data = array.tobytes()
        if array.ndim and data == data[: array.itemsize] * len(array):
            array, data = np.asarray(array[0]), data[: array.itemsize]
        if (node := self._nodes.get(key := (array.dtype, data))) is None:
            length = array.size * array.ndim
            node = self._nodes[key] = self.new("constant", (), array.dtype, length, array[()])
            if node.bounds and not length:
                node.bounds = (int(array), int(array))
        return node

    def index(self, i: int | Node) -> Node:
        return i if isinstance(i, Node) else self.constant(i, _INDEX)

    def iota(self, length: int, axis: int = 0) -> Node:
        if (node := self._nodes.get(key := ("iota", length, axis))) is None:
            node = self._nodes[key] = self.new("iota", (), _INDEX, length, axis)
            node.extents, node.bounds = (*[0] * axis, length), (0, length - 1)
        return node

    def apply(self, op: str, *given: Any, dtype: Any = None) -> Node:
        """An elementwise operation. Python's numbers take the type of the other operands."""
        like = next(x for x in reversed(given) if isinstance(x, Node)).dtype
        operands = tuple([x if isinstance(x, Node) else self.constant(x, like) for x in given])
        dtype = np.dtype(dtype or (bool if op in COMPARISONS else like))
        if op in _COMMUTATIVE:  # constants last, and otherwise in any one order
            x, y = operands
            if (x.op == "constant", x.number) > (y.op == "constant", y.number):
                operands = y, x
        simpler: Node | None = simplify(op, operands, dtype)
        return self.shared(op, operands, dtype) if simpler is None else simpler

    def add_product(self, x: Node, product: Node, *, is_negated: bool = False) -> Node:
        """`x + product` or `x - product`, with one rounding if that is a product and it can be."""
        is_fused = self.fuses and product.op == "mul" and product.dtype.kind == "f"
        if not is_fused or x is product or x.known == 0 or product.scope.depth < x.scope.depth:
            return x - product if is_negated else x + product
        a, b = product.operands
        return self.apply("multiply_add", a, -b if is_negated else b, x)

    def take(self, vector: Node, *index: Node) -> Node:
        """Elements of a vector, at an index for each long axis. Only those are computed."""
        if not vector.length:
            return vector
        taken = self.taken_at(index)
        pending = [vector]  # not by recursion, since a formula can be thousands of steps deep
        while pending:
            if (x := pending.pop()) in taken:
                continue
            if x.op == "iota":
                taken[x] = index[x.detail]
            elif x.op in BUFFERS:
                taken[x] = self._read(x, index[0])
            elif (stored := self.stored(x, vector.stage)) is not None:
                taken[x] = self.take(stored, *index)
            elif x.op == "take" and x.operands[1] in taken:
                taken[x] = self._read(x.operands[0], taken[x.operands[1]])
            elif missing := [p for p in x.arguments if p.length and p not in taken]:
                pending += [x, *missing]
            else:
                taken[x] = self.apply(x.op, *(taken.get(p, p) for p in x.operands), dtype=x.dtype)
        return taken[vector]

    def taken_at(self, index: tuple[Node, ...]) -> dict[Node, Node]:
        """Each vector that has been taken at an index, with its element there."""
        return self._taken.setdefault(index, {})

    def counter(self, loop: Loop) -> Node:
        if (node := self._nodes.get(loop)) is None:
            node = self._nodes[loop] = self.new("counter", (), _INDEX, 0, scope=loop)
            node.bounds = (0, loop.steps - 1) if loop.steps else node.bounds
        return node

    def carry(self, loop: Loop, start: Node, length: int = 0) -> Node:
        node = self.new("carry", (), start.dtype, length, scope=loop)
        loop.starts[node], loop.nexts[node] = start, node
        return node

    def after(self, loop: Loop, op: str, *operands: Node) -> Node:
        """The "final" value of a carry, or a value "stacked", once the loop's `stage` is known."""
        first = operands[0]
        if op == "final" and loop.nexts[first] is first and first not in loop.writes:
            return loop.starts[first]
        if (node := self._nodes.get(key := (op, operands, loop))) is None:
            length = first.length if op == "final" else (loop.steps or 0) * (first.length or 1)
            node = self._nodes[key] = self.new(op, operands, first.dtype, length, loop, loop.parent)
            node.stage = loop.stage + 1
        return node

    def shared(self, op: str, operands: tuple[Node, ...], dtype: Any, detail: Any = None) -> Node:
        if (node := self._nodes.get(key := (op, operands, dtype, detail))) is None:
            node = self._nodes[key] = self.new(op, operands, dtype, 0, detail)
            node.bounds = bounds.of_result(op, [x.bounds for x in operands], dtype)
            extents = [x.extents for x in node.arguments if x.length]
            if extents and op != "reduce":
                node.extents = tuple(map(max, itertools.zip_longest(*extents, (), fillvalue=0)))
                node.length = math.prod(filter(None, node.extents))
        return node

    def new(
        self,
        op: str,
        operands: tuple[Node, ...],
        dtype: Any,
        length: int,
        detail: Any = None,
        scope: Loop | None = None,
    ) -> Node:
        self._count += 1
        if self._count > _MOST_NODES:
            raise Unsupported(f"more than {_MOST_NODES:,} operations once it is unrolled")
        deepest, stage = self.root, 0
        for x in operands:
            deepest = x.scope if x.scope.depth > deepest.depth else deepest
            stage = max(stage, x.stage)
        dtype, extents = np.dtype(dtype), (length,) if length else ()
        place = scope or deepest, stage, self._count
        return Node(
            self, op, operands, dtype, extents, length, *place, detail, bounds.of_type(dtype)
        )

    def _read(self, buffer: Node, index: Node) -> Node:
        if index.op == "iota" and index.extents == buffer.extents:
            return buffer
        if buffer.op == "constant" and index.op == "constant":
            return self.constant(buffer.detail.take(index.detail, mode="clip"))
        return self.shared("take", (buffer, index), buffer.dtype)
