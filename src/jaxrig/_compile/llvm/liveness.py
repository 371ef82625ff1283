"""When a buffer is free again, and which carries need not be copied."""

import collections
from typing import NamedTuple

from jaxrig._compile.kernel.graph import Loop, Node
from jaxrig._compile.kernel.program import KernelProgram


class EndOfStep(NamedTuple):
    """When a loop stacks its rows and updates its carries."""

    loop: Loop


Moment = Node | Loop | EndOfStep


class Liveness:
    """`freed_after` has, for each moment, the buffers that are then read for the last time."""

    def __init__(self, program: KernelProgram) -> None:
        self._program = program
        self._places: dict[Moment, int] = {
            moment: place
            for scope in program.stages
            for place, moment in enumerate([*program.steps(scope), EndOfStep(scope)])
        }
        self.freed_after: dict[Moment, list[Node]] = collections.defaultdict(list)
        results = {node for node, _ in program.outputs}
        for x in program.nodes:
            if x.length and x.op in ("final", "stacked", "call") and x not in results:
                self.freed_after[self._last_read(x, program.users(x))].append(x)

    def trades_buffers(self, carry: Node, is_masked: bool) -> bool:
        """Whether its next value is made whole in a second buffer, so that the two can alternate.

        A loop `is_masked` if some lanes must keep their state while others go on.
        """
        loop, varying = carry.scope, self._program.varying
        new = loop.nexts[carry]
        is_first = carry is next(x for x in self._program.carries(loop) if loop.nexts[x] is new)
        is_whole = (
            new.op == "stacked" and new.scope is loop and (new in varying) == (carry in varying)
        )
        return is_whole and is_first and not is_masked

    def borrows_buffer(self, carry: Node, is_outer_masked: bool) -> bool:
        """Whether it can change in place the outer loop's carry from which it starts.

        It can if it is also that carry's next value, and nothing else wants the old one.
        """
        loop = carry.scope
        outer = loop.starts[carry]
        if outer.op != "carry" or outer.scope is not loop.parent or is_outer_masked:
            return False
        new = outer.scope.nexts[outer]
        if new.op != "final" or new.operands[0] is not carry or self.trades_buffers(carry, False):
            return False
        users = list(self._program.users(outer))
        users.remove(carry)
        others = [x for x in users if x.op != "final"]
        return not others or self._places[self._last_read(outer, others)] < self._places[loop]

    def _last_read(self, buffer: Node, users: list[Node]) -> Moment:
        return max((_moment(buffer.scope, user) for user in users), key=self._places.__getitem__)


def _moment(scope: Loop, user: Node) -> Moment:
    """When a node reads its operands, as seen from a scope around it."""
    inner: Loop = user.detail if user.op == "stacked" else user.scope
    moment: Moment = EndOfStep(inner) if user.op in ("stacked", "carry") else user
    while inner is not scope:
        assert inner.parent is not None
        moment, inner = inner, inner.parent
    return moment
