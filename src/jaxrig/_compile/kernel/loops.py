"""The loops that carry arrays from step to step, as those of `scan` and `while` do."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxrig._compile.kernel.arrays import LONGEST_VECTOR, Unrolled, map_words
from jaxrig._compile.kernel.graph import Loop, Node, Unsupported, Write
from jaxrig._compile.kernel.nests import Nests


class LoopBuilder:
    """Builds loops, and tracks the current loop and the mask of the items that reach it.

    A caller makes a loop with `new`, turns its state into carries with `enter`, builds the body
    inside `within`, and closes the loop with `leave`. `repeat` does all four.

    Attributes:
        window_writes: for each cell that is an older one with a window replaced, the older cell and
            a function that builds the `Write`. `leave` uses these to update a carry in place.
    """

    def __init__(self, nests: Nests) -> None:
        self.graph, self.nests = nests.graph, nests
        self.window_writes: dict[Node, tuple[Node, Callable[[], Write]]] = {}
        self._scope, self._active = self.graph.root, self.graph.constant(True)
        self._carries: dict[Loop, list[Node]] = {}

    def repeat(
        self,
        steps: int,
        start: Sequence[Unrolled],
        step: Callable[[list[Unrolled], Node], Sequence[Unrolled]],
    ) -> list[Unrolled]:
        """Build a counted loop of `step(state, counter)`, and return its final state."""
        state = self.enter(loop := self.new(steps), start)
        with self.within(loop):
            updates = step(state, self.graph.counter(loop))
        return self.leave(loop, state, updates)

    def new(self, steps: int | None) -> Loop:
        """Make a loop inside the current one. With `steps=None` it is a while loop."""
        if steps and steps > LONGEST_VECTOR:
            raise Unsupported(f"{steps:,} steps")
        return Loop(self._scope, steps, None if self._active.known else self._active)

    @contextlib.contextmanager
    def within(self, loop: Loop | None, is_reached: Node | None = None) -> Iterator[None]:
        """Build inside `loop`, if given, and only for the items for which `is_reached` holds."""
        before = self._scope, self._active
        self._scope = loop or self._scope
        self._active = self._active if is_reached is None else self._active & is_reached
        yield
        self._scope, self._active = before

    def enter(self, loop: Loop, start: Sequence[Unrolled], stage: int = 0) -> list[Unrolled]:
        """Make a carry for each cell of `start`, and return the state as the body sees it."""
        carries = self._carries[loop] = []

        def carry(x: Unrolled, cell: Node) -> Node:
            carries.append(node := self.graph.carry(loop, self._as_carry_value(cell, x), x.length))
            node.stage = stage
            return self.nests.as_cell(node, x.extents)

        return [map_words(functools.partial(carry, x), x) for x in start]

    def leave(
        self,
        loop: Loop,
        state: Sequence[Unrolled],
        updates: Sequence[Unrolled],
        others: Iterable[Node] = (),
    ) -> list[Unrolled]:
        """Close a loop whose body turns `state` into `updates`, and return the final state.

        `others` are any further nodes that the body computes, which the loop's stage must cover.
        """
        carries = self._carries[loop]
        cells = [(x, *pair) for x, y in zip(state, updates, strict=True) for pair in _pairs(x, y)]
        for carry, (x, old, new) in zip(carries, cells, strict=True):
            if new is old:
                continue
            if self.nests.has_buffers and (writes := self._as_writes(old, new)) is not None:
                loop.writes[carry] = [
                    write._replace(source=self._unaliased(write.source, loop)) for write in writes
                ]
            else:
                loop.updates[carry] = self._unaliased(self._as_carry_value(new, x), loop)
        written = (x for writes in loop.writes.values() for write in writes for x in write[:3])
        read = [*loop.starts.values(), *loop.updates.values(), *written, *others, self._active]
        loop.stage = max(node.stage for node in read)
        finals = iter([self.graph.loop_result(loop, "final", carry) for carry in carries])

        def final(x: Unrolled, _: Node) -> Node:
            node = next(finals)
            return self.nests.as_cell(node, x.extents) if self.nests.has_buffers else node

        return [map_words(functools.partial(final, x), x) for x in state]

    def _as_carry_value(self, cell: Node, x: Unrolled) -> Node:
        """Prepare a cell of `x` to be a carry's value, by storing it if there are buffers."""
        is_formula = cell.length and self.nests.has_buffers
        return self.nests.as_buffer(cell, x.extents) if is_formula else cell

    def _unaliased(self, value: Node, loop: Loop) -> Node:
        """Copy a value that is a carry's buffer, since the end of the step may overwrite that."""
        is_at_risk = self.nests.has_buffers and value.length and value in loop.starts
        return self.nests.store(value, value.extents) if is_at_risk else value

    def _as_writes(self, old: Node, new: Node) -> list[Write] | None:
        """Express `new` as in-place writes to `old`, or return `None` if that is impossible."""
        writes: list[Write] = []
        while new is not old:
            if new in self.window_writes:
                new, write = self.window_writes[new]
                writes.append(write())
            elif new.op == "select" and not new.operands[0].length and old in new.operands:
                test, if_true, if_false = new.operands
                mask, changed = (test, if_true) if if_false is old else (~test, if_false)
                if (some := self._as_writes(old, changed)) is None:
                    return None
                return [*(w._replace(mask=w.mask & mask) for w in some), *reversed(writes)]
            else:
                return None
        return writes[::-1]


def flat_words(arrays: Iterable[Unrolled]) -> Iterator[Node]:
    """Yield the cells of all the arrays, with each random key as its two words."""
    for node in (node for x in arrays for node in x.cells.flat):
        yield from node.operands if node.op == "key" else (node,)


def _pairs(x: Unrolled, y: Unrolled) -> Iterator[tuple[Node, Node]]:
    return zip(flat_words([x]), flat_words([y]), strict=True)
