"""Prints a kernel: the loop that loads a batch's items into the lanes, and stores their results.

The kernel is `i64 kernel(i64 count, ptr arrays, ptr clock, i32 now)`. `arrays` points to the
addresses of the inputs, the program's constant tables, the results and the scratch space. Items and
results are in row-major order. The kernel takes no more items once the int32 at `clock` has passed
`now`. It returns how many items it has computed: always the first ones, and at least one.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrig._compile.kernel import arrays
from jaxrig._compile.kernel.graph import Loop, Node
from jaxrig._compile.kernel.program import KernelProgram
from jaxrig._compile.llvm.layout import Layout
from jaxrig._compile.llvm.machine import Processor
from jaxrig._compile.llvm.printer.body import Body
from jaxrig._compile.llvm.printer.ir import INT32, INT64, POINTER, Value, constant
from jaxrig._compile.llvm.printer.memory import Buffer, Memory
from jaxrig._compile.llvm.printer.operations import Operations

_ZERO = constant(0, INT64)
_COUNT = Value("%count", INT64)
_MAX_UNROLLED_COPIES = 4
_FLUSH_TO_ZERO = {"x86_64": 0x8040, "aarch64": 1 << 24}  # the bits of MXCSR and of FPCR


class KernelSource(NamedTuple):
    """A kernel's LLVM IR, with the constant tables and the scratch space that it must be passed."""

    text: str
    tables: list[np.ndarray]
    scratch_bytes: int


def print_kernel(program: KernelProgram, layout: Layout, processor: Processor) -> KernelSource:
    num_inputs = len(program.input_types)
    code = Operations(None if processor.has_masks else np.dtype(f"i{program.float_bytes}"))
    tables = [x for x in program.nodes if x.op == "constant" and x.length]
    *pointers, scratch = (
        code.load(code.offset(Value("%arrays", POINTER), constant(k, INT64), POINTER), POINTER)
        for k in range(num_inputs + len(tables) + len(program.results) + 1)
    )
    body = Body(program, layout, code, memory := Memory(code, scratch))
    for table, pointer in zip(tables, pointers[num_inputs:], strict=False):
        body.buffers[table] = Buffer(pointer, table.dtype, table.length)
    results = pointers[num_inputs + len(tables) :]
    batch = _BatchLoop(body, pointers[:num_inputs], results)
    with _flushing_to_zero(code, processor.architecture):
        done = batch.refilling(layout.refilled_loop) if layout.refilled_loop else batch.in_groups()
    code.write_line(f"ret {done}")
    text = code.text("i64 @kernel(i64 %count, ptr %arrays, ptr %clock, i32 %now)")
    return KernelSource(text, [x.detail for x in tables], memory.scratch_bytes)


@contextlib.contextmanager
def _flushing_to_zero(code: Operations, architecture: str) -> Iterator[None]:
    """Flush subnormal numbers to zero inside, as XLA does. They would be a hundred times slower."""
    if architecture == "x86_64":
        before, during = code.alloca(INT32, 1), code.alloca(INT32, 1)
        code.call_void("llvm.x86.sse.stmxcsr", before)
        code.store(during, code.apply("or", code.load(before, INT32), _FLUSH_TO_ZERO[architecture]))
        name = "llvm.x86.sse.ldmxcsr"
    else:
        before = code.call("llvm.aarch64.get.fpcr", [], INT64)
        during = code.apply("or", before, _FLUSH_TO_ZERO[architecture])
        name = "llvm.aarch64.set.fpcr"
    code.call_void(name, during)
    yield
    code.call_void(name, before)


class _BatchLoop:
    """The printer of the loop over a batch, in one of two ways: `in_groups` or `refilling`.

    A lane with no item of its own copies a real one, since made-up values could loop forever.
    """

    def __init__(self, body: Body, inputs: Sequence[Value], results: Sequence[Value]) -> None:
        program, memory = body.program, body.memory
        self._program, self._code, self._memory = program, body.code, memory
        self._body, self._results, self._lanes = body, results, body.layout.items
        self._item_pointers: dict[Node, Value] = {}
        for x in (x for x in program.nodes if x.op == "input"):
            body.buffers[x] = Buffer(inputs[x.detail], x.dtype, x.length)
            if x in program.varying:
                self._item_pointers[x] = inputs[x.detail]
                if self._lanes > 1:
                    body.buffers[x] = memory.allocate(x.dtype, x.length, self._lanes, reuses=False)

    def in_groups(self) -> Value:
        """Print a loop in which all lanes start together. Return the number of items done."""
        code, lanes = self._code, self._lanes

        def group(state: list[Value]) -> list[Value]:
            (first,) = state
            count = code.apply("min", code.apply("sub", _COUNT, first), lanes)
            last = code.apply("sub", _COUNT, 1)

            def load_item(lane: Value) -> None:
                self._load_item(lane, code.apply("min", code.apply("add", first, lane), last))

            code.repeat(lanes, load_item) if lanes > 1 else load_item(_ZERO)
            self._body.run(self._program.steps(self._program.root))
            store_results = self._stage_results()
            code.repeat(count, lambda lane: store_results(lane, code.apply("add", first, lane)))
            return [code.apply("add", first, count)]

        return code.loop([_ZERO], lambda state: self._has_more(state[0]), group)[0]

    def refilling(self, loop: Loop) -> Value:
        """Print a loop in which a lane that leaves `loop` takes the next item, while others go on.

        The code before and after that while loop runs for all lanes at each refill. Sets of lanes
        are bit masks. Return the number of items done.
        """
        code, body, program, lanes = self._code, self._body, self._program, self._lanes
        steps, scalars = program.steps(program.root), body.scalars(loop)
        lane_items, place = code.alloca(INT64, lanes), steps.index(loop)
        for x in (x for x in program.carries(loop) if x.length):
            body.buffers[x] = self._memory.allocate(x.dtype, x.length, lanes, reuses=False)
        code.repeat(lanes, lambda lane: self._load_item(lane, _ZERO))

        def refill_and_run(state: list[Value]) -> list[Value]:
            taken, running, *old = state
            taken, fresh = self._fill_idle_lanes(taken, running, lane_items)
            body.run(steps[:place])
            starts = self._restart_lanes(loop, code.mask(fresh, lanes), old)
            never = constant(2**62, INT64)  # with no items left, there is nothing to stop for
            limit = code.apply("select", self._has_more(taken), body.layout.max_idle_steps, never)
            going, finals = self._until_lanes_idle(loop, starts, limit)
            body.finish(loop, finals)
            finished = code.apply("xor", code.apply("or", running, fresh), going)
            body.mask = code.mask(finished, lanes)
            body.run(steps[place + 1 :])
            store_results = self._stage_results()

            def from_lane(lane: Value) -> None:
                store_results(lane, code.load(code.offset(lane_items, lane, INT64), INT64))

            self._for_each_lane(finished, from_lane)
            return [taken, going, *finals]

        def continues(state: list[Value]) -> Value:
            return code.apply("or", self._has_more(state[0]), code.apply("ne", state[1], 0))

        zeros = [code.broadcast(constant(0, x.dtype), lanes) for x in scalars]
        return code.loop([_ZERO, _ZERO, *zeros], continues, refill_and_run)[0]

    def _has_more(self, taken: Value) -> Value:
        """Print the test of whether to take another item, which the clock can forbid."""
        code = self._code
        clock = code.emit("load volatile i32, ptr %clock", INT32)
        is_early = code.apply("le", clock, Value("%now", INT32))
        may_go_on = code.apply("or", is_early, code.apply("eq", taken, 0))
        return code.apply("and", may_go_on, code.apply("lt", taken, _COUNT))

    def _fill_idle_lanes(
        self, taken: Value, running: Value, lane_items: Value
    ) -> tuple[Value, Value]:
        """Load items into idle lanes. Return the count taken so far, and the newly filled lanes."""
        code, all_lanes = self._code, 2**self._lanes - 1
        stop = code.apply("select", self._has_more(taken), _COUNT, taken)

        def continues(state: list[Value]) -> Value:
            item, idle = state
            return code.apply("and", code.apply("lt", item, stop), code.apply("ne", idle, 0))

        def fill(state: list[Value]) -> list[Value]:
            item, idle = state
            lane, rest = self._first_lane(idle)
            self._load_item(lane, item)
            code.store(code.offset(lane_items, lane, INT64), item)
            return [code.apply("add", item, 1), rest]

        idle = code.apply("xor", running, all_lanes)
        taken, still_idle = code.loop([taken, idle], continues, fill)
        return taken, code.apply("xor", idle, still_idle)

    def _restart_lanes(self, loop: Loop, is_fresh: Value, old: Sequence[Value]) -> list[Value]:
        """Reset the loop's carries in the fresh lanes, and return its scalar state."""
        code, body = self._code, self._body
        for x in (x for x in self._program.carries(loop) if x.length):
            self._memory.write(body.buffers[x], body.read(loop.starts[x]), is_fresh)
        starts = {x: body.values[loop.starts[x]] for x in body.scalars(loop)}
        if loop.active is not None and loop.continues is not None:
            starts[loop.continues] = code.apply(
                "and", starts[loop.continues], body.values[loop.active]
            )
        return [
            code.apply("select", is_fresh, *pair) for pair in zip(starts.values(), old, strict=True)
        ]

    def _until_lanes_idle(
        self, loop: Loop, starts: list[Value], limit: Value
    ) -> tuple[Value, list[Value]]:
        """Step until no lane goes on, or the idle lanes have lost `limit` steps in all.

        Return the lanes that go on, and the scalar state.
        """
        code, place = self._code, self._body.condition_index(loop)

        def continues(state: list[Value]) -> Value:
            going, lost = state[:2]
            return code.apply("and", code.apply("ne", going, 0), code.apply("lt", lost, limit))

        def step(state: list[Value]) -> list[Value]:
            updates = self._body.step(loop, state[2:])
            going = code.bits(updates[place])
            idle = code.apply("sub", self._lanes, code.call("llvm.ctpop.i64", [going], INT64))
            return [going, code.apply("add", state[1], idle), *updates]

        going, _, *finals = code.loop([code.bits(starts[place]), _ZERO, *starts], continues, step)
        return going, finals

    def _first_lane(self, bits: Value) -> tuple[Value, Value]:
        """Return the index of the lowest bit that is set, and `bits` without that bit."""
        code = self._code
        lane = code.call("llvm.cttz.i64", [bits, constant(1, bool)], INT64)
        return lane, code.apply("and", bits, code.apply("sub", bits, 1))

    def _for_each_lane(self, bits: Value, visit: Callable[[Value], None]) -> None:
        def step(state: list[Value]) -> list[Value]:
            lane, rest = self._first_lane(state[0])
            visit(lane)
            return [rest]

        self._code.loop([bits], lambda state: self._code.apply("ne", state[0], 0), step)

    def _load_item(self, lane: Value, item: Value) -> None:
        """Copy an item's leaves into a lane. With one lane, they are read in place instead."""
        for x, pointer in self._item_pointers.items():
            buffer = self._body.buffers[x]
            code, dtype = self._code, buffer.storage_type
            source = code.offset(pointer, code.apply("mul", item, x.length), dtype)
            if self._lanes == 1:
                self._body.buffers[x] = buffer._replace(pointer=source)
            else:
                target = code.offset(buffer.pointer, lane, dtype)
                self._copy(source, target, dtype, [(x.length, 1, self._lanes)])

    def _stage_results(self) -> Callable[[Value, Value], None]:
        """Put the results in buffers. Return a function that copies a lane's to an item's row."""
        parts = [
            (pointer, math.prod(y.shape), *part)
            for pointer, y in zip(self._results, self._program.results, strict=True)
            for part in self._result_parts(y)
        ]

        def store_results(lane: Value, item: Value) -> None:
            code = self._code
            for pointer, size, buffer, start, window in parts:
                dtype = buffer.storage_type
                index = code.apply("add", code.apply("mul", item, size), start)
                source = code.offset(buffer.pointer, lane if buffer.lanes > 1 else _ZERO, dtype)
                self._copy(source, code.offset(pointer, index, dtype), dtype, window)

        return store_results

    def _result_parts(
        self, y: arrays.Unrolled
    ) -> Iterator[tuple[Buffer, int, list[tuple[int, int, int]]]]:
        """Yield the buffers of a result, each with its offset there and its `_copy` window."""
        if not y.cells.size:
            return
        dtype, strides = y.cells.flat[0].dtype, arrays.strides(y.shape)
        new = functools.partial(self._memory.allocate, dtype, lanes=self._lanes, reuses=False)
        if not y.long_axes:
            buffer = new(y.cells.size)
            for k, cell in enumerate(y.cells.flat):
                self._memory.store(buffer, constant(k, INT32), self._body.values[cell], True)
            yield buffer, 0, [(buffer.length, buffer.lanes, 1)]
            return
        for place in np.ndindex(y.cells.shape):
            if isinstance(found := self._body.read(y.cells.item(place)), Buffer):
                buffer, steps = found, [found.lanes * step for step in arrays.strides(y.extents)]
            else:
                buffer, steps = new(1), [0] * len(y.extents)
                self._memory.store(buffer, constant(0, INT32), found, True)
            window = zip(y.extents, steps, (strides[axis] for axis in y.long_axes), strict=True)
            yield buffer, int(np.dot(place, strides)), list(window)

    def _copy(
        self,
        source: Value,
        target: Value,
        dtype: np.dtype[Any],
        window: Sequence[tuple[int, int, int]],
    ) -> None:
        """Print a strided copy. `window` has each axis's size, source stride and target stride."""
        code = self._code
        if not window:
            return code.store(target, code.load(source, dtype))
        (size, *strides), *rest = window
        if strides == [1, 1] and not rest:
            return code.memcpy(target, source, size * dtype.itemsize)

        def step(i: Value) -> None:
            ends = zip((source, target), strides, strict=True)
            here, there = (
                code.offset(p, code.apply("mul", i, stride), dtype) for p, stride in ends
            )
            self._copy(here, there, dtype, rest)

        if size > _MAX_UNROLLED_COPIES:
            return code.repeat(size, step)
        for i in range(size):
            step(constant(i, INT64))
        return None
