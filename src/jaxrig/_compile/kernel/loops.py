"""Builds the loops that carry arrays from step to step, and knows which items reach them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxrig._compile.kernel.arrays import LONGEST_VECTOR, Unrolled, by_word
from jaxrig._compile.kernel.graph import Loop, Node, Unsupported, Write
from jaxrig._compile.kernel.nests import Nests


class Loops:
    """`updates` has, for a cell that differs from another in a window, the other and the write."""

    def __init__(self, nests: Nests) -> None:
        self.graph, self.nests = nests.graph, nests
        self.updates: dict[Node, tuple[Node, Callable[[], Write]]] = {}
        self._scope, self._active = self.graph.root, self.graph.constant(True)
        self._carries: dict[Loop, list[Node]] = {}

    def repeat(
        self,
        steps: int,
        start: Sequence[Unrolled],
        step: Callable[[list[Unrolled], Node], Sequence[Unrolled]],
    ) -> list[Unrolled]:
        """The state after a counted loop. `step` takes the state and the counter."""
        state = self.enter(loop := self.new(steps), start)
        with self.within(loop):
            nexts = step(state, self.graph.counter(loop))
        return self.leave(loop, state, nexts)

    def new(self, steps: int | None) -> Loop:
        if steps and steps > LONGEST_VECTOR:
            raise Unsupported(f"{steps:,} steps")
        return Loop(self._scope, steps, None if self._active.known else self._active)

    @contextlib.contextmanager
    def within(self, loop: Loop | None, is_reached: Node | None = None) -> Iterator[None]:
        """Build inside a loop, if one is given, and for the items that meet a condition."""
        before = self._scope, self._active
        self._scope = loop or self._scope
        self._active = self._active if is_reached is None else self._active & is_reached
        yield
        self._scope, self._active = before

    def enter(self, loop: Loop, start: Sequence[Unrolled], stage: int = 0) -> list[Unrolled]:
        """The state as a step sees it."""
        carries = self._carries[loop] = []

        def carry(x: Unrolled, cell: Node) -> Node:
            carries.append(node := self.graph.carry(loop, self._held(cell, x), x.length))
            node.stage = stage
            return self.nests.as_cell(node, x.extents)

        return [by_word(functools.partial(carry, x), x) for x in start]

    def leave(
        self,
        loop: Loop,
        state: Sequence[Unrolled],
        nexts: Sequence[Unrolled],
        more: Iterable[Node] = (),
    ) -> list[Unrolled]:
        """The final state. `more` is whatever else the loop computes."""
        carries = self._carries[loop]
        cells = [(x, *pair) for x, y in zip(state, nexts, strict=True) for pair in _pairs(x, y)]
        for carry, (x, old, new) in zip(carries, cells, strict=True):
            if new is old:
                continue
            if self.nests.has_buffers and (writes := self._writes(old, new)) is not None:
                loop.writes[carry] = [
                    write._replace(source=self._apart(write.source, loop)) for write in writes
                ]
            else:
                loop.nexts[carry] = self._apart(self._held(new, x), loop)
        written = (x for writes in loop.writes.values() for write in writes for x in write[:3])
        read = [*loop.starts.values(), *loop.nexts.values(), *written, *more, self._active]
        loop.stage = max(node.stage for node in read)
        finals = iter([self.graph.after(loop, "final", carry) for carry in carries])

        def final(x: Unrolled, _: Node) -> Node:
            node = next(finals)
            return self.nests.as_cell(node, x.extents) if self.nests.has_buffers else node

        return [by_word(functools.partial(final, x), x) for x in state]

    def _held(self, cell: Node, x: Unrolled) -> Node:
        """A cell of `x` in the form in which the back end takes a carry's value."""
        is_formula = cell.length and self.nests.has_buffers
        return self.nests.as_buffer(cell, x.extents) if is_formula else cell

    def _apart(self, value: Node, loop: Loop) -> Node:
        """A buffer that is copied at the end of a step must not be overwritten then."""
        is_at_risk = self.nests.has_buffers and value.length and value in loop.starts
        return self.nests.store(value, value.extents) if is_at_risk else value

    def _writes(self, old: Node, new: Node) -> list[Write] | None:
        """Those that turn one cell into another, if it is made so."""
        writes: list[Write] = []
        while new is not old:
            if new in self.updates:
                new, write = self.updates[new]
                writes.append(write())
            elif new.op == "select" and not new.operands[0].length and old in new.operands:
                test, if_true, if_false = new.operands
                mask, changed = (test, if_true) if if_false is old else (~test, if_false)
                if (some := self._writes(old, changed)) is None:
                    return None
                return [*(w._replace(mask=w.mask & mask) for w in some), *reversed(writes)]
            else:
                return None
        return writes[::-1]


def words_of(arrays: Iterable[Unrolled]) -> Iterator[Node]:
    """The cells, with each random key as its two words."""
    for node in (node for x in arrays for node in x.cells.flat):
        yield from node.operands if node.op == "key" else (node,)


def _pairs(x: Unrolled, y: Unrolled) -> Iterator[tuple[Node, Node]]:
    return zip(words_of([x]), words_of([y]), strict=True)
