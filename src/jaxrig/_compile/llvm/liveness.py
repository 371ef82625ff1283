"""Liveness analysis of a kernel's buffers: when each is free, and which carries need no copy."""

import collections
from typing import NamedTuple

from jaxrig._compile.kernel.graph import Loop, Node
from jaxrig._compile.kernel.program import KernelProgram


class EndOfStep(NamedTuple):
    """The point in a loop's step at which it stores its stacked rows and updates its carries."""

    loop: Loop


ProgramPoint = Node | Loop | EndOfStep


class Liveness:
    """The last use of each buffer of a kernel program.

    Attributes:
        freed_after: for each point in the program, the buffers that it reads for the last time.
    """

    def __init__(self, program: KernelProgram) -> None:
        self._program = program
        self._order: dict[ProgramPoint, int] = {
            point: place
            for scope in program.stages
            for place, point in enumerate([*program.steps(scope), EndOfStep(scope)])
        }
        self.freed_after: dict[ProgramPoint, list[Node]] = collections.defaultdict(list)
        results = {node for node, _ in program.outputs}
        for x in program.nodes:
            if x.length and x.op in ("final", "stacked", "call") and x not in results:
                self.freed_after[self._last_read(x, program.users(x))].append(x)

    def is_double_buffered(self, carry: Node, is_masked: bool) -> bool:
        """Return whether a carry can swap buffers with its next value at each step, with no copy.

        The next value must be built whole in a buffer of its own. A loop `is_masked` if some lanes
        must keep their state while others go on, and then it cannot swap.
        """
        loop, varying = carry.scope, self._program.varying
        new = loop.updates[carry]
        is_first = carry is next(x for x in self._program.carries(loop) if loop.updates[x] is new)
        is_whole = (
            new.op == "stacked" and new.scope is loop and (new in varying) == (carry in varying)
        )
        return is_whole and is_first and not is_masked

    def can_alias_outer_carry(self, carry: Node, is_outer_masked: bool) -> bool:
        """Return whether a carry can share the buffer of the outer carry from which it starts.

        It can if it ends as the outer carry's next value, and nothing reads the old value later.
        """
        loop = carry.scope
        outer = loop.starts[carry]
        if outer.op != "carry" or outer.scope is not loop.parent or is_outer_masked:
            return False
        new = outer.scope.updates[outer]
        ends_as_next = new.op == "final" and new.operands[0] is carry
        if not ends_as_next or self.is_double_buffered(carry, False):
            return False
        users = list(self._program.users(outer))
        users.remove(carry)
        others = [x for x in users if x.op != "final"]
        return not others or self._order[self._last_read(outer, others)] < self._order[loop]

    def _last_read(self, buffer: Node, users: list[Node]) -> ProgramPoint:
        return max((_read_point(buffer.scope, user) for user in users), key=self._order.__getitem__)


def _read_point(scope: Loop, user: Node) -> ProgramPoint:
    """Return the point of `scope` at which a node anywhere inside that scope reads its operands."""
    inner: Loop = user.detail if user.op == "stacked" else user.scope
    point: ProgramPoint = EndOfStep(inner) if user.op in ("stacked", "carry") else user
    while inner is not scope:
        assert inner.parent is not None
        point, inner = inner, inner.parent
    return point
