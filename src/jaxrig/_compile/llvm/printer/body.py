"""Prints a kernel program's operations and loops, for the items that are in the lanes."""

import collections
from collections.abc import Callable, Iterable, Sequence

from jaxrig._compile.kernel.graph import Loop, Node
from jaxrig._compile.kernel.program import KernelProgram
from jaxrig._compile.llvm.layout import Layout
from jaxrig._compile.llvm.liveness import EndOfStep, Liveness
from jaxrig._compile.llvm.printer.ir import INT32, POINTER, Value, constant, lane_numbers
from jaxrig._compile.llvm.printer.memory import Buffer, Memory
from jaxrig._compile.llvm.printer.operations import Operations

Step = Node | Loop


class Body:
    """Knows where each node's value is.

    Attributes:
        values: of the scalars that have been printed.
        buffers: of the vectors.
        mask: the lanes whose results count, if not all do. No loop waits for the others.
    """

    def __init__(
        self, program: KernelProgram, layout: Layout, code: Operations, memory: Memory
    ) -> None:
        self._program, self._layout, self._code, self._memory = program, layout, code, memory
        self.values: dict[Node, Value] = {}
        self.buffers: dict[Node, Buffer] = {}
        self.mask: Value | None = None
        self._wide = program.varying if layout.items > 1 else set()
        self._width, self._vector_loops = layout.width, dict(layout.vector_loops)
        self._owned: dict[Node, list[Buffer]] = collections.defaultdict(list)
        self._liveness = Liveness(program)

    def lanes(self, node: Node) -> int:
        return self._width if node in self._wide else 1

    def read(self, node: Node) -> Buffer | Value:
        return self.buffers[node] if node.length else self.values[node]

    def run(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step)
            elif not step.length:
                self.values[step] = self._value(step)
            elif step.op == "call":
                self._call(step)
            for node in self._liveness.freed_after[step]:
                self._release(node)

    def step(self, loop: Loop, state: Sequence[Value]) -> list[Value]:
        """One step of a loop whose vectors are in their buffers. Returns the next scalars."""
        code, values, scalars = self._code, self.values, self.scalars(loop)
        values.update(zip(scalars, state, strict=True))
        self.run(self._program.steps(loop))
        for y in self._program.after(loop, "stacked"):
            self._stack(y)
        # An item that has left the loop keeps its state.
        goes_on = (
            values[loop.goes_on] if loop.goes_on is not None and self._is_masked(loop) else None
        )
        for x in self._program.carries(loop):
            if x.length:
                self._update(x, goes_on)
        for node in self._liveness.freed_after[EndOfStep(loop)]:
            self._release(node)
        pairs = [(values[loop.nexts[x]], values[x]) for x in scalars]
        return [
            new if goes_on is None or new is old else code.apply("select", goes_on, new, old)
            for new, old in pairs
        ]

    def scalars(self, loop: Loop) -> list[Node]:
        return [x for x in self._program.carries(loop) if not x.length]

    def place_of_test(self, loop: Loop) -> int:
        """Of a while loop's `goes_on` among its scalars."""
        assert loop.goes_on is not None
        return self.scalars(loop).index(loop.goes_on)

    def finish(self, loop: Loop, state: Sequence[Value]) -> None:
        """Name a loop's final values."""
        finals = dict(zip(self.scalars(loop), state, strict=True))
        for y in self._program.after(loop, "final"):
            if y.length:
                self.buffers[y] = self.buffers[y.operands[0]]
                self._owned[y] = self._owned.pop(y.operands[0], [])
            else:
                self.values[y] = finals[y.operands[0]]
        for x in self._program.carries(loop):
            self._release(x)

    def _value(self, node: Node) -> Value:
        if node.op == "constant":
            return constant(node.detail, node.dtype)
        if node.op == "take":
            buffer, index = node.operands
            is_in_range = index.is_within(buffer.length)
            return self._memory.load(self.buffers[buffer], self.values[index], is_in_range)
        operands = [self.values[x] for x in node.operands]
        if node.op == "convert" and node.dtype.kind == "f" and node.operands[0].is_within(2**31):
            operands = [self._code.convert(operands[0], INT32)]  # AVX2 cannot convert an int64
        if node in self._layout.called:
            return self._code.apply_by_call(node.op, operands)
        return self._code.apply(node.op, *operands, dtype=node.dtype)

    def _call(self, node: Node) -> None:
        """Call the kernel that a `Link` names, copying its vectors in and out."""
        code, (link, x) = self._code, (self.buffers[operand] for operand in node.operands)
        places = (code.offset(link.pointer, constant(k, INT32), POINTER) for k in range(5))
        kernel, arrays, clock, given, found = (code.load(place, POINTER) for place in places)
        self._memory.write(Buffer(given, x.dtype, x.length), x)
        code.say(f"call i64 {kernel.name}(i64 1, {arrays}, {clock}, i32 0)")
        self.buffers[node] = self._allocate(node)
        self._memory.write(self.buffers[node], Buffer(found, node.dtype, node.length))

    def _allocate(self, node: Node) -> Buffer:
        # Along the data, a buffer's neighbouring elements fill a vector.
        lanes = self.lanes(node) if self._layout.items > 1 else 1
        self._owned[node].append(buffer := self._memory.allocate(node.dtype, node.length, lanes))
        return buffer

    def _release(self, node: Node) -> None:
        for buffer in self._owned.pop(node, ()):
            self._memory.release(buffer)

    def _loop(self, loop: Loop) -> None:
        program, code = self._program, self._code
        for y in program.after(loop, "stacked"):
            if y not in self.buffers:
                self.buffers[y] = self._place(y)
        if loop in self._vector_loops:
            return self._along_data(loop)
        trading, scalars = self._begin_vectors(loop), self.scalars(loop)

        def unpack(state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            """The counter, the scalars, and the trading pairs' pointers, which are put to use."""
            counter, *rest = state
            pointers = rest[len(scalars) :]
            for x, old, new in zip(trading, pointers[::2], pointers[1::2], strict=True):
                self.buffers[loop.nexts[x]] = self.buffers[x]._replace(pointer=new)
                self.buffers[x] = self.buffers[x]._replace(pointer=old)
            return counter, rest[: len(scalars)], pointers

        def step(state: list[Value]) -> list[Value]:
            counter, old, pointers = unpack(state)
            self.values[program.counter(loop)] = counter
            nexts, promise = self.step(loop, old), "" if loop.steps is None else "nuw nsw"
            traded = (pointers[k ^ 1] for k in range(len(pointers)))
            return [code.emit(f"add {promise} {counter}, 1", INT32), *nexts, *traded]

        starts = [code.widen(self.values[loop.starts[x]], self.lanes(x)) for x in scalars]
        starts += [y.pointer for x in trading for y in (self.buffers[x], self._allocate(x))]
        _, finals, _ = unpack(code.loop([constant(0, INT32), *starts], self._test(loop), step))
        return self.finish(loop, finals)

    def _test(self, loop: Loop) -> Callable[[list[Value]], Value]:
        """Whether a loop goes on, given its counter and then its scalars."""
        code, reached = self._code, self.mask if loop.goes_on is not None else None
        if loop.active is not None:
            active = self.values[loop.active]
            reached = active if self.mask is None else code.apply("and", self.mask, active)
        if loop.goes_on is None:
            steps = constant(loop.steps, INT32)
            steps = steps if reached is None else code.apply("select", code.any(reached), steps, 0)
            return lambda state: code.apply("lt", state[0], steps)
        place = 1 + self.place_of_test(loop)
        if reached is None:
            return lambda state: code.any(state[place])
        return lambda state: code.any(code.apply("and", state[place], reached))

    def _is_masked(self, loop: Loop | None) -> bool:
        return loop is not None and loop.goes_on in self._wide

    def _begin_vectors(self, loop: Loop) -> list[Node]:
        """Fill the vector carries. Returns those that trade buffers with their next values."""
        vectors = [x for x in self._program.carries(loop) if x.length]
        for x in vectors:
            if self._liveness.borrows_buffer(x, self._is_masked(loop.parent)):
                self.buffers[x] = self.buffers[loop.starts[x]]
            else:
                self.buffers[x] = self._allocate(x)
                self._memory.write(self.buffers[x], self.read(loop.starts[x]))
        return [x for x in vectors if self._liveness.trades_buffers(x, self._is_masked(loop))]

    def _place(self, stacked: Node) -> Buffer:
        """A row that only fills a larger buffer is written straight into that."""
        for whole in self._program.users(stacked):
            if whole.op == "stacked" and whole.detail is stacked.scope:
                number = self.values.get(whole.operands[1])
                if number is not None:
                    return self._memory.row(self.buffers[whole], number, stacked.length)
        return self._allocate(stacked)

    def _stack(self, stacked: Node) -> None:
        (row, position), buffer = stacked.operands, self.buffers[stacked]
        if not row.length:
            is_in_range = position.is_within(buffer.length)
            self._memory.store(buffer, self.values[position], self.values[row], is_in_range)
        elif not self._memory.is_row_of(self.buffers[row], buffer):
            place = self._memory.row(buffer, self.values[position], row.length)
            self._memory.write(place, self.buffers[row])

    def _update(self, carry: Node, goes_on: Value | None) -> None:
        loop, buffer = carry.scope, self.buffers[carry]
        new, is_traded = (
            self.read(loop.nexts[carry]),
            self._liveness.trades_buffers(carry, goes_on is not None),
        )
        if new != buffer and not is_traded:
            self._memory.write(buffer, new, goes_on)
        for corner, source, condition, sizes, strides in loop.writes.get(carry, ()):
            mask = goes_on if condition.known else self.values[condition]
            if goes_on is not None and mask is not goes_on:
                mask = self._code.apply("and", goes_on, mask)
            window = list(zip(sizes, strides, strict=True))
            self._memory.write(buffer, self.read(source), mask, self.values[corner], window)

    def _along_data(self, loop: Loop) -> None:
        """Take a vector of steps at once. The last one steps back, to end where the loop does."""
        code, program, width = self._code, self._program, self._vector_loops[loop]
        self._width = width
        counter, scalars, steps = program.counter(loop), self.scalars(loop), loop.steps or 0
        self._wide = program.dependents([counter, *scalars]).intersection(program.within(loop))

        def step(state: list[Value]) -> list[Value]:
            done, *old = state
            first = code.apply("min", done, steps - width) if steps % width else done
            self.values[counter] = code.apply("add", first, lane_numbers(width, INT32))._replace(
                first=first
            )
            nexts = self.step(loop, old)
            if steps % width and old:
                is_new = code.apply("ge", self.values[counter], done)
                nexts = [
                    code.apply("select", is_new, *pair) for pair in zip(nexts, old, strict=True)
                ]
            return [code.emit(f"add nuw nsw {done}, {width}", INT32), *nexts]

        starts = [code.widen(self.values[loop.starts[x]], width) for x in scalars]
        _, *parts = code.loop([constant(0, INT32), *starts], self._test(loop), step)
        self._wide, ops = set(), loop.reductions or {}
        pairs = zip(scalars, parts, strict=True)
        self.finish(
            loop, [code.across_lanes(ops[x], part) if x in ops else part for x, part in pairs]
        )
