"""The variables and loops of a flat program, and the builder that simplifies them as they are made.

Every operation is pure and defined for any operands. So equal ones are one node, each belongs to
the outermost loop that holds its operands, and both sides of a branch can be computed. Only loops
need to know which items reach them.

It is not a jaxpr, because a loop here reads outer variables directly and can gain outputs after it
is made, and because tracing thousands of scalar equations would take longer than compiling them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

_MOST_NODES = 100_000

_COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))
_COMMUTATIVE = frozenset(("add", "mul", "and", "or", "xor", "eq", "ne"))
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0}
_NEUTRAL_BOUNDS = {"min": np.inf, "max": -np.inf}

# Where NumPy's result is XLA's. That is enough to resolve every static index.
_FOLDS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{op: getattr(operator, op) for op in _COMPARISONS},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "max": np.maximum,
    "min": np.minimum,
    "select": np.where,
}

_STORED = frozenset(("constant", "input", "carry", "final", "stacked"))
"""The vectors that `take` must read. It computes an element of any other."""


class Unsupported(Exception):
    """What a flat program cannot express, as a phrase such as "an array with two long axes"."""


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
        take: the elements of a vector at an index, which is in range.
        reduce: a vector's elements combined. `detail` is the operation and their number.
        counter, carry: the number of a loop's step, and a part of its state.
        final: a carry after its loop.
        stacked: the vector of a value at each step of the loop `detail`, and where each one goes.
        key: the two words of a random key, which no back end sees.
    """

    graph: Graph
    op: str
    operands: tuple[Node, ...]
    dtype: np.dtype[Any]
    length: int
    """0 for a scalar. Scalars broadcast against vectors."""
    scope: Loop
    stage: int
    """How many loops must run, one after another, before it can be computed."""
    number: int
    detail: Any = None

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", is_reflected=True)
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
    stage: int = 0

    def __post_init__(self) -> None:
        self.depth: int = self.parent.depth + 1 if self.parent else 0


class Graph:
    def __init__(self) -> None:
        self.root = Loop()
        self._count = 0
        self._nodes: dict[Hashable, Node] = {}
        self._taken: dict[tuple[Node, Node], Node] = {}

    def constant(self, value: Any, dtype: Any = None) -> Node:
        """A scalar or a vector. One whose elements are all alike becomes a scalar."""
        array = np.asarray(value, dtype)
        data = array.tobytes()
        if array.ndim and data == data[: array.itemsize] * len(array):
            array, data = np.asarray(array[0]), data[: array.itemsize]
        if (node := self._nodes.get(key := (array.dtype, data))) is None:
            length = array.size * array.ndim
            node = self._nodes[key] = self.new("constant", (), array.dtype, length, array[()])
        return node

    def iota(self, length: int) -> Node:
        return self.constant(np.arange(length), np.int32)

    def apply(self, op: str, *given: Any, dtype: Any = None) -> Node:
        """An elementwise operation. Python's numbers take the type of the other operands."""
        like = next(x for x in reversed(given) if isinstance(x, Node)).dtype
        operands = tuple(x if isinstance(x, Node) else self.constant(x, like) for x in given)
        dtype = np.dtype(dtype or (bool if op in _COMPARISONS else like))
        if op in _COMMUTATIVE:  # constants last, and otherwise in any one order
            operands = tuple(sorted(operands, key=lambda x: (x.op == "constant", x.number)))
        if (simpler := self._simplify(op, operands, dtype)) is not None:
            return simpler
        return self.shared(op, operands, dtype, max(x.length for x in operands))

    def take(self, vector: Node, index: Node) -> Node:
        """Elements of a vector. If it is computed elementwise, only those elements are."""
        pending = [vector]  # not by recursion, since a formula can be thousands of steps deep
        while pending:
            x = pending[-1]
            parts = () if x.op in _STORED else x.operands[x.op == "take" :]
            if not x.length or (x, index) in self._taken:
                pending.pop()
            elif missing := [p for p in parts if p.length and (p, index) not in self._taken]:
                pending += missing
            else:
                taken = [self._taken.get((p, index), p) for p in parts]
                if x.op in _STORED:
                    self._taken[x, index] = self._read(x, index)
                elif x.op == "take":
                    self._taken[x, index] = self._read(x.operands[0], taken[0])
                else:
                    self._taken[x, index] = self.apply(x.op, *taken, dtype=x.dtype)
        return self._taken.get((vector, index), vector)

    def counter(self, loop: Loop) -> Node:
        if (node := self._nodes.get(loop)) is None:
            node = self._nodes[loop] = self.new("counter", (), np.dtype(np.int32), 0, scope=loop)
        return node

    def carry(self, loop: Loop, start: Node, length: int = 0) -> Node:
        node = self.new("carry", (), start.dtype, length, scope=loop)
        loop.starts[node] = loop.nexts[node] = start
        return node

    def after(self, loop: Loop, op: str, *operands: Node) -> Node:
        """The "final" value of a carry, or a value "stacked", once the loop's `stage` is known."""
        first = operands[0]
        if op == "final" and loop.nexts[first] is first:
            return loop.starts[first]
        length = first.length if op == "final" else loop.steps or 0
        node = self.new(op, operands, first.dtype, length, loop, loop.parent)
        node.stage = loop.stage + 1
        return node

    def shared(
        self, op: str, operands: tuple[Node, ...], dtype: Any, length: int, detail: Any = None
    ) -> Node:
        if (node := self._nodes.get(key := (op, operands, dtype, detail))) is None:
            node = self._nodes[key] = self.new(op, operands, dtype, length, detail)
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
        scope = scope or max((x.scope for x in operands), key=lambda s: s.depth, default=self.root)
        stage = max((x.stage for x in operands), default=0)
        return Node(self, op, operands, dtype, length, scope, stage, self._count, detail)

    def _read(self, vector: Node, index: Node) -> Node:
        if index.length == vector.length and index is self.iota(index.length):
            return vector
        if vector.op == "constant" and index.op == "constant":
            return self.constant(vector.detail[index.detail])
        if line := as_line(vector):
            return (index * line[1] + line[0]).astype(vector.dtype)
        return self.shared("take", (vector, index), vector.dtype, index.length)

    def _simplify(self, op: str, operands: tuple[Node, ...], dtype: Any) -> Node | None:
        """Never `0 * x` of floats, which would hide a NaN."""
        first, last = operands[0], operands[-1]
        if all(x.op == "constant" for x in operands):
            with np.errstate(all="ignore"), contextlib.suppress(KeyError):
                return self.constant(_fold(op, [x.detail for x in operands], dtype), dtype)
        if op == "select":
            if first.known is not None or operands[1] is last:
                return operands[1 if first.known else 2]
            if last.op == "key":
                words = zip(operands[1].operands, last.operands, strict=True)
                return self.apply("key", *(first.select(*pair) for pair in words))
        elif last.known is not None and last.known == _NEUTRAL.get(op):
            return first
        elif op in _NEUTRAL_BOUNDS and first.known == _NEUTRAL_BOUNDS[op]:
            return last
        elif op in ("and", "or") and dtype.kind == "b" and last.known is not None:
            return first if last.known == (op == "and") else last
        elif op == "mul" and dtype.kind in "iu" and last.known == 0:
            return last
        elif op == "not" and first.op == "not":
            return first.operands[0]
        return None


def _fold(op: str, values: list[Any], dtype: Any) -> Any:
    """Raises KeyError for what is left to the back end."""
    if op == "convert" and (values[0].dtype.kind != "f" or dtype.kind == "f"):
        return values[0].astype(dtype)
    if op == "div" and dtype.kind == "f":
        return np.divide(*values)
    if op in ("div", "rem") and dtype.kind in "iu" and np.all(values[1] > 0):
        remainder = np.fmod(*values)
        return remainder if op == "rem" else (values[0] - remainder) // values[1]
    return _FOLDS[op](*values)


def as_line(node: Node) -> tuple[int, int] | None:
    """The first element and the step, if it is a constant vector of evenly spaced small ints."""
    if node.op != "constant" or not node.length or node.dtype.kind not in "iu":
        return None
    values = node.detail.astype(float)
    step = values[1] - values[0]
    is_line = np.abs(values).max() < 2**30 and np.all(np.diff(values) == step)
    return (int(values[0]), int(step)) if is_line else None
