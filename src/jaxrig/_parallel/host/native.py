"""Workers that call a native kernel directly, so that XLA compiles nothing and copies nothing."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxrig._compile import backends, executables
from jaxrig._compile.kernel.graph import Unsupported
from jaxrig._compile.llvm.launch import NativeKernel, NativeProgram
from jaxrig._compile.program import Program
from jaxrig._hardware.devices import Device
from jaxrig._jaxpr.cost import size_in_bytes
from jaxrig._parallel import meshes
from jaxrig._parallel.host.buffers import HostResults, Items, Results
from jaxrig._parallel.host.workers import Outcome, xla_prologue
from jaxrig._parallel.planning import sizes
from jaxrig._parallel.planning.plan import Plan
from jaxrig._support.type_aliases import Array

_HEAVY_PROLOGUE_WORK = 100_000_000  # above this, XLA's libraries repay its compile time
_MAX_UNOPTIMISED_TICKS = 100_000  # some microseconds


@dataclasses.dataclass(frozen=True)
class NativeWorker:
    """A worker that calls a native kernel. It has the interface of `workers.QueueWorker`."""

    names: tuple[str, ...]
    devices: tuple[Device, ...]
    kernel: NativeKernel
    body_consts: list[np.ndarray]
    scratch: np.ndarray
    is_preemptible = True
    shortest_chunk_seconds = 0.001

    def cut(self, items: Items, spans: list[range]) -> list[list[Array]]:
        here = meshes.on_all(self.devices)
        return [items.chunk(span, len(span), here) for span in spans]

    def start(
        self, spans: list[range], chunks: list[list[Array]], now: int, clock: Array, buffer: Results
    ) -> list[Outcome]:
        (span,), (chunk,) = spans, chunks
        in_place = buffer.view(span) if isinstance(buffer, HostResults) else None
        results = self.kernel.new_results(len(span)) if in_place is None else in_place
        inputs = [*chunk, *self.body_consts]
        done = self.kernel.run(len(span), inputs, results, self.scratch, clock, now)
        return [Outcome(done, results if in_place is None else None)]


def is_used(plan: Plan) -> bool:
    """Return whether a plan runs on native workers, rather than through XLA."""
    return (
        plan.lowering == "lanes" and plan.backend == "queue" and plan.devices[0].platform == "cpu"
    )


def load(program: Program, plan: Plan, broadcast_args: list[Array]) -> list[NativeWorker]:
    kernel, consts = _kernel(program, plan), body_consts(program, _device(plan), broadcast_args)
    return [
        NativeWorker((f"cpu:{k}",), plan.devices[:1], kernel, consts, kernel.new_scratch())
        for k in range(plan.workers)
    ]


def evaluate(
    program: Program, plan: Plan, items: Sequence[np.ndarray], broadcast_args: list[Array]
) -> list[np.ndarray]:
    """Compute all of a short job's results in this thread."""
    inputs = [*items, *body_consts(program, _device(plan), broadcast_args)]
    return _kernel(program, plan).evaluate(len(items[0]), inputs)


def working_memory(program: Program, plan: Plan) -> int:
    """Return the bytes of scratch space, of a converted copy of each chunk, and of the prologue."""
    each = _kernel(program, plan).scratch_bytes + plan.chunk_size * program.item_bytes
    if not program.prologue.eqns:
        return plan.workers * each
    if prologue := _native_prologue(program):
        once = prologue.scratch_bytes + sum(size_in_bytes(y.aval) for y in program.prologue.outvars)
    else:
        once = xla_prologue(program, _device(plan)).working_bytes
    return plan.workers * each + once


def _kernel(program: Program, plan: Plan) -> NativeKernel:
    native: NativeProgram = backends.of(program, "lanes").native
    return native.kernel(plan.batch_size, is_whole_job=plan.route == "direct")


def _device(plan: Plan) -> Device:
    return meshes.local(plan.devices)[0]


def body_consts(program: Program, device: Device, broadcast_args: list[Array]) -> list[np.ndarray]:
    """Run the prologue, natively or with XLA on `device`, and return the kernel's constants."""
    consts = [_on_host(broadcast_args[i]) for i in program.body_inputs]
    inputs = [broadcast_args[i] for i in program.prologue_inputs]
    if not program.prologue.eqns:
        return consts
    if prologue := _native_prologue(program):
        return consts + [y[0, ...] for y in prologue.evaluate(1, list(map(_on_host, inputs)))]
    inputs = [meshes.place(x, meshes.on_all((device,))) for x in inputs]
    return consts + list(map(_on_host, xla_prologue(program, device).call(*inputs)))


def _on_host(x: Array) -> np.ndarray:
    return np.ascontiguousarray(backends.as_words(x))


@executables.cached
def _native_prologue(program: Program) -> NativeKernel | None:
    """Return the prologue as a native kernel, or `None` if it is heavy or cannot be expressed."""
    if not sizes.is_below(_HEAVY_PROLOGUE_WORK, program.prologue_cost, 1):
        return None
    try:
        native = NativeProgram(program.prologue, 0)
    except Unsupported:
        return None
    layout = native.layouts.for_whole_job(1)
    return NativeKernel(native.program, layout, is_optimised=layout.ticks > _MAX_UNOPTIMISED_TICKS)
