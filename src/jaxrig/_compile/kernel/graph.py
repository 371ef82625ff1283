"""The nodes and loops of the IR, and `Graph`, which optimises them as it builds them.

Every operation is pure, and is defined for all operands. So equal operations are one node
(hash-consing, which eliminates common subexpressions), each node belongs to the outermost loop in
which its operands are available (loop-invariant code motion), and both sides of a branch can be
computed (if-conversion). Only loops need a mask of the items that reach them.

The IR is not a jaxpr, because a loop here reads outer variables directly and can gain outputs after
it is made, and because tracing thousands of scalar equations would take longer than compiling them.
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

_MAX_NODES = 100_000
_COMMUTATIVE = frozenset(("add", "mul", "and", "or", "xor", "eq", "ne"))
_INDEX = np.dtype(np.int32)

BUFFERS = frozenset(("constant", "input", "carry", "final", "stacked", "call"))
"""The operations whose vectors are buffers. Any other vector is a formula."""


class Unsupported(Exception):
    """Something that the IR cannot express. The message is a phrase: "sorting 30 elements"."""


def _operator(op: str, *, is_reflected: bool = False) -> Callable[[Node, Any], Node]:
    def method(self: Node, other: Any) -> Node:
        if isinstance(other, np.ndarray):
            return NotImplemented  # type: ignore[no-any-return]
        return self.graph.apply(op, *((other, self) if is_reflected else (self, other)))

    return method


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """A variable of the IR. Its operators build new nodes, so NumPy can compute on arrays of them.

    `op` is an elementwise operation, or one of these:
        constant: the NumPy scalar or vector in `detail`.
        input: all elements of input number `detail`, as one vector.
        iota: the index along long axis number `detail` of an array, counting only long axes.
        take: a read of a buffer at an index. Out of range, the result is unspecified.
        reduce: a vector reduced to a scalar. `detail` is the operation and the vector's length.
        counter: a loop's induction variable, which counts its steps from 0.
        carry: a loop-carried variable, as it is at the start of a step.
        final: the value of a carry after the loop `detail` has ended.
        stacked: the buffer that the loop `detail` fills. The operands are a row and its number.
        call: the vector that another kernel returns. The operands are its link and its argument.
        key: the pair of words in a random key. No back end sees this.
    """

    graph: Graph
    op: str
    operands: tuple[Node, ...]
    dtype: np.dtype[Any]
    extents: tuple[int, ...]
    """The size of each long axis, or 0 where the node is constant. Trailing zeros are dropped."""
    length: int
    """The number of elements in a vector, or 0 for a scalar, which broadcasts against vectors."""
    scope: Loop
    stage: int
    number: int
    """A serial number. Operands are made before their users, so this is a topological order."""
    detail: Any = None
    bounds: bounds.Bounds | None = None

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", is_reflected=True)
    __floordiv__, __mod__ = _operator("div"), _operator("rem")  # for integers, as in C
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
        """Apply an elementwise operation to this node and any further operands."""
        return self.graph.apply(op, self, *others)

    def select(self, if_true: Any, if_false: Any) -> Node:
        """Choose between two values by this boolean. A number takes the other value's type."""
        if not any(isinstance(x, Node | bool) for x in (if_true, if_false)):
            raise TypeError("Neither value has a type. Make one a node, with `graph.constant`.")
        return self.graph.apply("select", self, if_true, if_false)

    def astype(self, dtype: Any) -> Node:
        return self if dtype == self.dtype else self.graph.apply("convert", self, dtype=dtype)

    def view(self, dtype: Any) -> Node:
        return self if dtype == self.dtype else self.graph.apply("bitcast", self, dtype=dtype)

    def is_nan(self) -> Node:
        return self.differs(self)

    @property
    def known(self) -> Any:
        """The node's value if it is a constant scalar, and otherwise `None`."""
        return self.detail if self.op == "constant" and not self.length else None

    @property
    def arguments(self) -> tuple[Node, ...]:
        """The operands that are used element by element: all but the buffer of a "take"."""
        return self.operands[1:] if self.op == "take" else self.operands

    def is_within(self, size: int) -> bool:
        """Return whether range analysis proves that `0 <= self < size`."""
        return self.bounds is not None and self.bounds[0] >= 0 and self.bounds[1] < size


class Write(NamedTuple):
    """An in-place update of a window of a buffer, which happens only where `mask` holds.

    The window starts at the flat index `corner`. `source` is a scalar, or a buffer of its size.
    """

    corner: Node
    source: Node
    mask: Node
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@dataclasses.dataclass(eq=False, repr=False)
class Loop:
    """A counted loop of `steps` steps, or else a while loop.

    The root loop, which has no parent, stands for the whole program.
    """

    parent: Loop | None = None
    steps: int | None = None
    active: Node | None = None
    """The mask of the items that reach the loop, or `None` for all. Others' results are unused."""
    continues: Node | None = None
    """The boolean carry that says whether a while loop takes another step."""
    starts: dict[Node, Node] = dataclasses.field(default_factory=dict)
    """The initial value of each carry."""
    updates: dict[Node, Node] = dataclasses.field(default_factory=dict)
    """The value of each carry in the next step."""
    writes: dict[Node, list[Write]] = dataclasses.field(default_factory=dict)
    """The updates of the carries that change in place. They are applied last in each step."""
    stage: int = 0
    reductions: dict[Node, str] | None = None
    """The operation that each carry reduces by, or `None` if the loop cannot be vectorised."""

    def __post_init__(self) -> None:
        self.depth: int = self.parent.depth + 1 if self.parent else 0


class Graph:
    """The builder of nodes, which folds constants, simplifies and hash-conses each new one.

    `has_multiply_add` says that the back end has the operation "multiply_add", and never contracts
    a product and a sum on its own.
    """

    def __init__(self, *, has_multiply_add: bool = False) -> None:
        self.root, self.has_multiply_add = Loop(), has_multiply_add
        self.find_stored: Callable[[Node, int], Node | None] = lambda formula, stage: None
        """A hook by which `Nests` offers a stored copy of a formula that is ready by a stage."""
        self._count = 0
        self._nodes: dict[Hashable, Node] = {}
        self._taken: dict[tuple[Node, ...], dict[Node, Node]] = {}

    def constant(self, value: Any, dtype: Any = None) -> Node:
        """Return a constant scalar or vector. A vector of identical elements becomes a scalar."""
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
        """Apply an elementwise operation. Python numbers take the type of the last node given."""
        like = next(x for x in reversed(given) if isinstance(x, Node)).dtype
        operands = tuple([x if isinstance(x, Node) else self.constant(x, like) for x in given])
        dtype = np.dtype(dtype or (bool if op in COMPARISONS else like))
        if op in _COMMUTATIVE:  # a canonical order, with constants last
            x, y = operands
            if (x.op == "constant", x.number) > (y.op == "constant", y.number):
                operands = y, x
        simpler: Node | None = simplify(op, operands, dtype)
        return self.intern(op, operands, dtype) if simpler is None else simpler

    def add_product(self, x: Node, product: Node, *, is_negated: bool = False) -> Node:
        """Return `x + product` or `x - product`, contracted to a multiply-add where that pays."""
        is_fused = self.has_multiply_add and product.op == "mul" and product.dtype.kind == "f"
        if not is_fused or x is product or x.known == 0 or product.scope.depth < x.scope.depth:
            return x - product if is_negated else x + product
        a, b = product.operands
        return self.apply("multiply_add", a, -b if is_negated else b, x)

    def take(self, vector: Node, *index: Node) -> Node:
        """Return the element of a vector at an index for each long axis.

        A buffer is read. A formula is rebuilt with the index substituted for its iotas, which
        fuses it into its consumer, so that no other element is computed.
        """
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
            elif (stored := self.find_stored(x, vector.stage)) is not None:
                taken[x] = self.take(stored, *index)
            elif x.op == "take" and x.operands[1] in taken:
                taken[x] = self._read(x.operands[0], taken[x.operands[1]])
            elif missing := [p for p in x.arguments if p.length and p not in taken]:
                pending += [x, *missing]
            else:
                taken[x] = self.apply(x.op, *(taken.get(p, p) for p in x.operands), dtype=x.dtype)
        return taken[vector]

    def taken_at(self, index: tuple[Node, ...]) -> dict[Node, Node]:
        """Return the memo of `take` for an index, which maps each vector to its element there."""
        return self._taken.setdefault(index, {})

    def counter(self, loop: Loop) -> Node:
        if (node := self._nodes.get(loop)) is None:
            node = self._nodes[loop] = self.new("counter", (), _INDEX, 0, scope=loop)
            node.bounds = (0, loop.steps - 1) if loop.steps else node.bounds
        return node

    def carry(self, loop: Loop, start: Node, length: int = 0) -> Node:
        """Add a carry to a loop. It keeps its value until the caller sets `loop.updates`."""
        node = self.new("carry", (), start.dtype, length, scope=loop)
        loop.starts[node], loop.updates[node] = start, node
        return node

    def loop_result(self, loop: Loop, op: str, *operands: Node) -> Node:
        """Return a "final" or "stacked" node of a loop, whose `stage` must already be set."""
        first = operands[0]
        if op == "final" and loop.updates[first] is first and first not in loop.writes:
            return loop.starts[first]
        if (node := self._nodes.get(key := (op, operands, loop))) is None:
            length = first.length if op == "final" else (loop.steps or 0) * (first.length or 1)
            node = self._nodes[key] = self.new(op, operands, first.dtype, length, loop, loop.parent)
            node.stage = loop.stage + 1
        return node

    def intern(self, op: str, operands: tuple[Node, ...], dtype: Any, detail: Any = None) -> Node:
        """Return the one node with this operation and these operands, making it if it is new."""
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
        """Make a node, unshared and unsimplified. Its scope defaults to its operands' deepest."""
        self._count += 1
        if self._count > _MAX_NODES:
            raise Unsupported(f"more than {_MAX_NODES:,} operations once it is unrolled")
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
        return self.intern("take", (buffer, index), buffer.dtype)
