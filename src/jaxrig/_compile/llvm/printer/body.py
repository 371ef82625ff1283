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
    """The printer of a kernel program, which tracks the value or the buffer of each node.

    Attributes:
        values: the value of each scalar node that has been printed.
        buffers: the buffer of each vector node.
        mask: the lanes whose results count, or `None` if all do. No loop waits for the others.
    """

    def __init__(
        self, program: KernelProgram, layout: Layout, code: Operations, memory: Memory
    ) -> None:
        self.program, self.layout, self.code, self.memory = program, layout, code, memory
        self.values: dict[Node, Value] = {}
        self.buffers: dict[Node, Buffer] = {}
        self.mask: Value | None = None
        self._vectorised = program.varying if layout.items > 1 else set()
        self._width, self._vector_loops = layout.width, dict(layout.vector_loops)
        self._owned: dict[Node, list[Buffer]] = collections.defaultdict(list)
        self._liveness = Liveness(program)

    def lanes(self, node: Node) -> int:
        return self._width if node in self._vectorised else 1

    def read(self, node: Node) -> Buffer | Value:
        return self.buffers[node] if node.length else self.values[node]

    def run(self, steps: Iterable[Step]) -> None:
        """Print these nodes and loops in order, and free each buffer after its last use."""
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
        """Print one step of a loop, and return its next scalar carries.

        The vector carries are read from their buffers, and updated there.
        """
        code, values, scalars = self.code, self.values, self.scalars(loop)
        values.update(zip(scalars, state, strict=True))
        self.run(self.program.steps(loop))
        for y in self.program.after(loop, "stacked"):
            self._store_row(y)
        # An item that has left the loop keeps its state.
        test = loop.continues
        continues = values[test] if test is not None and self._is_masked(loop) else None
        for x in self.program.carries(loop):
            if x.length:
                self._update_carry(x, continues)
        for node in self._liveness.freed_after[EndOfStep(loop)]:
            self._release(node)
        pairs = [(values[loop.updates[x]], values[x]) for x in scalars]
        return [
            new if continues is None or new is old else code.apply("select", continues, new, old)
            for new, old in pairs
        ]

    def scalars(self, loop: Loop) -> list[Node]:
        """Return a loop's scalar carries, which are the state of its LLVM loop."""
        return [x for x in self.program.carries(loop) if not x.length]

    def condition_index(self, loop: Loop) -> int:
        """Return the index of a while loop's `continues` among its scalar carries."""
        assert loop.continues is not None
        return self.scalars(loop).index(loop.continues)

    def finish(self, loop: Loop, state: Sequence[Value]) -> None:
        """Bind a loop's "final" nodes to its last state, and free its other carries."""
        finals = dict(zip(self.scalars(loop), state, strict=True))
        for y in self.program.after(loop, "final"):
            if y.length:
                self.buffers[y] = self.buffers[y.operands[0]]
                self._owned[y] = self._owned.pop(y.operands[0], [])
            else:
                self.values[y] = finals[y.operands[0]]
        for x in self.program.carries(loop):
            self._release(x)

    def _value(self, node: Node) -> Value:
        if node.op == "constant":
            return constant(node.detail, node.dtype)
        if node.op == "take":
            buffer, index = node.operands
            is_in_range = index.is_within(buffer.length)
            return self.memory.load(self.buffers[buffer], self.values[index], is_in_range)
        operands = [self.values[x] for x in node.operands]
        if node.op == "convert" and node.dtype.kind == "f" and node.operands[0].is_within(2**31):
            operands = [self.code.convert(operands[0], INT32)]  # AVX2 cannot convert an int64
        if node in self.layout.outlined:
            return self.code.apply_by_call(node.op, operands)
        return self.code.apply(node.op, *operands, dtype=node.dtype)

    def _call(self, node: Node) -> None:
        """Call the kernel that a `Link` names, copying its vectors in and out."""
        code, (link, x) = self.code, (self.buffers[operand] for operand in node.operands)
        places = (code.offset(link.pointer, constant(k, INT32), POINTER) for k in range(5))
        kernel, arrays, clock, given, found = (code.load(place, POINTER) for place in places)
        self.memory.write(Buffer(given, x.dtype, x.length), x)
        code.write_line(f"call i64 {kernel.name}(i64 1, {arrays}, {clock}, i32 0)")
        self.buffers[node] = self._allocate(node)
        self.memory.write(self.buffers[node], Buffer(found, node.dtype, node.length))

    def _allocate(self, node: Node) -> Buffer:
        # Along the data, a buffer's neighbouring elements fill a vector.
        lanes = self.lanes(node) if self.layout.items > 1 else 1
        self._owned[node].append(buffer := self.memory.allocate(node.dtype, node.length, lanes))
        return buffer

    def _release(self, node: Node) -> None:
        for buffer in self._owned.pop(node, ()):
            self.memory.release(buffer)

    def _loop(self, loop: Loop) -> None:
        program, code = self.program, self.code
        for y in program.after(loop, "stacked"):
            if y not in self.buffers:
                self.buffers[y] = self._stacked_buffer(y)
        if loop in self._vector_loops:
            return self._vectorised_loop(loop)
        swapping, scalars = self._initialise_carries(loop), self.scalars(loop)

        def unpack(state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            """Split the state into counter, scalars and pointers, and rebind the double buffers."""
            counter, *rest = state
            pointers = rest[len(scalars) :]
            for x, old, new in zip(swapping, pointers[::2], pointers[1::2], strict=True):
                self.buffers[loop.updates[x]] = self.buffers[x]._replace(pointer=new)
                self.buffers[x] = self.buffers[x]._replace(pointer=old)
            return counter, rest[: len(scalars)], pointers

        def step(state: list[Value]) -> list[Value]:
            counter, old, pointers = unpack(state)
            self.values[program.counter(loop)] = counter
            updates, flags = self.step(loop, old), "" if loop.steps is None else "nuw nsw"
            swapped = (pointers[k ^ 1] for k in range(len(pointers)))
            return [code.emit(f"add {flags} {counter}, 1", INT32), *updates, *swapped]

        starts = [code.broadcast(self.values[loop.starts[x]], self.lanes(x)) for x in scalars]
        starts += [y.pointer for x in swapping for y in (self.buffers[x], self._allocate(x))]
        last = code.loop([constant(0, INT32), *starts], self._loop_condition(loop), step)
        _, finals, _ = unpack(last)
        return self.finish(loop, finals)

    def _loop_condition(self, loop: Loop) -> Callable[[list[Value]], Value]:
        """Return the function that prints a loop's test, given its counter and then its scalars."""
        code, reached = self.code, self.mask if loop.continues is not None else None
        if loop.active is not None:
            active = self.values[loop.active]
            reached = active if self.mask is None else code.apply("and", self.mask, active)
        if loop.continues is None:
            steps = constant(loop.steps, INT32)
            steps = steps if reached is None else code.apply("select", code.any(reached), steps, 0)
            return lambda state: code.apply("lt", state[0], steps)
        place = 1 + self.condition_index(loop)
        if reached is None:
            return lambda state: code.any(state[place])
        return lambda state: code.any(code.apply("and", state[place], reached))

    def _is_masked(self, loop: Loop | None) -> bool:
        """Return whether the lanes can leave a loop at different steps."""
        return loop is not None and loop.continues in self._vectorised

    def _initialise_carries(self, loop: Loop) -> list[Node]:
        """Give a loop's vector carries their initial values. Return the double-buffered ones."""
        vectors = [x for x in self.program.carries(loop) if x.length]
        for x in vectors:
            if self._liveness.can_alias_outer_carry(x, self._is_masked(loop.parent)):
                self.buffers[x] = self.buffers[loop.starts[x]]
            else:
                self.buffers[x] = self._allocate(x)
                self.memory.write(self.buffers[x], self.read(loop.starts[x]))
        return [x for x in vectors if self._liveness.is_double_buffered(x, self._is_masked(loop))]

    def _stacked_buffer(self, stacked: Node) -> Buffer:
        """Return the buffer for a "stacked" node.

        A node that is a row of a larger stacked buffer is written straight into that row.
        """
        for whole in self.program.users(stacked):
            if whole.op == "stacked" and whole.detail is stacked.scope:
                number = self.values.get(whole.operands[1])
                if number is not None:
                    return self.memory.row(self.buffers[whole], number, stacked.length)
        return self._allocate(stacked)

    def _store_row(self, stacked: Node) -> None:
        """Store one step's element or row of a "stacked" node."""
        (row, position), buffer = stacked.operands, self.buffers[stacked]
        if not row.length:
            is_in_range = position.is_within(buffer.length)
            self.memory.store(buffer, self.values[position], self.values[row], is_in_range)
        elif not self.memory.is_row_of(self.buffers[row], buffer):
            place = self.memory.row(buffer, self.values[position], row.length)
            self.memory.write(place, self.buffers[row])

    def _update_carry(self, carry: Node, continues: Value | None) -> None:
        """Write a vector carry's next value and in-place updates, in the lanes that go on."""
        loop, buffer = carry.scope, self.buffers[carry]
        new = self.read(loop.updates[carry])
        if new != buffer and not self._liveness.is_double_buffered(carry, continues is not None):
            self.memory.write(buffer, new, continues)
        for corner, source, condition, sizes, strides in loop.writes.get(carry, ()):
            mask = continues if condition.known else self.values[condition]
            if continues is not None and mask is not continues:
                mask = self.code.apply("and", continues, mask)
            window = list(zip(sizes, strides, strict=True))
            self.memory.write(buffer, self.read(source), mask, self.values[corner], window)

    def _vectorised_loop(self, loop: Loop) -> None:
        """Print a loop that takes a vector of steps at once, and then reduces its carries' lanes.

        If the width does not divide the number of steps, the last vector overlaps the one before
        it.
        """
        code, program, width = self.code, self.program, self._vector_loops[loop]
        self._width = width
        counter, scalars, steps = program.counter(loop), self.scalars(loop), loop.steps or 0
        self._vectorised = program.dependents([counter, *scalars]) & set(program.within(loop))

        def step(state: list[Value]) -> list[Value]:
            done, *old = state
            first = code.apply("min", done, steps - width) if steps % width else done
            indices = code.apply("add", first, lane_numbers(width, INT32))
            self.values[counter] = indices._replace(first=first)
            updates = self.step(loop, old)
            if steps % width and old:
                is_new = code.apply("ge", indices, done)  # a repeated step must not count twice
                pairs = zip(updates, old, strict=True)
                updates = [code.apply("select", is_new, *pair) for pair in pairs]
            return [code.emit(f"add nuw nsw {done}, {width}", INT32), *updates]

        starts = [code.broadcast(self.values[loop.starts[x]], width) for x in scalars]
        _, *parts = code.loop([constant(0, INT32), *starts], self._loop_condition(loop), step)
        self._vectorised, ops = set(), loop.reductions or {}
        partials = zip(scalars, parts, strict=True)
        self.finish(loop, [code.reduce_lanes(ops[x], y) if x in ops else y for x, y in partials])
