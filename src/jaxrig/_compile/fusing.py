"""Whether a program can be fused, as `"lanes"` or as `"triton"`, and whether that pays."""

from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn

from jaxrig._compile import executables
from jaxrig._compile.kernel.arrays import LONGEST_UNROLLED
from jaxrig._compile.kernel.graph import Unsupported
from jaxrig._compile.kernel.indexing import is_long_scatter
from jaxrig._compile.kernel.program import KernelProgram
from jaxrig._compile.kernel.unroll import unroll
from jaxrig._compile.lanes.evaluate import OPERATIONS
from jaxrig._compile.program import Program
from jaxrig._compile.triton.launch import FusedKernel
from jaxrig._jaxpr.traversal import equations, split_loop_operands, split_scan_operands

# In operations. XLA takes about 2 ms for each. Triton takes 8 s for 2,700, and 84 s for 9,000.
_LARGEST_UNASKED = {"lanes": 5500, "triton": 3300}
_LARGEST = 20_000
_HIDDEN_LOOPS = frozenset(("random_gamma", "random_poisson"))
_MOST_SHARED_SCALARS = 200
_MOST_BYTES_PER_LANE = 2**17
_MOST_WORK_PER_LANE = 300_000_000
_THREAD_WORK_PER_LAUNCH = 1000


class Fused(NamedTuple):
    flat: KernelProgram
    kernel: FusedKernel | None

    @property
    def source(self) -> str:
        return self.kernel.source.text if self.kernel else self.flat.listing()


@executables.cached
def attempt(program: Program, lowering: str) -> Fused | str:
    """The fused program, or a phrase for what it cannot express."""
    body, count = program.body, program.num_item_leaves
    try:
        if lowering == "lanes":
            fused = Fused(unroll(body, count, OPERATIONS, is_serial=True), None)
        else:
            fused = Fused((kernel := FusedKernel(body, count)).flat, kernel)
    except Unsupported as error:
        return str(error)
    if fused.flat.size > _LARGEST:
        return f"{fused.flat.size:,} operations once it is unrolled, where the most is {_LARGEST:,}"
    return fused


def fused(program: Program, lowering: str) -> Fused:
    """For a program that `attempt` has accepted."""
    found = attempt(program, lowering)
    assert isinstance(found, Fused), found
    return found


def has_steps(program: Program) -> bool:
    """Whether there is anything to gain: XLA is good at code with no loop or factorisation."""
    cost = program.cost
    return bool(cost.launches or cost.lapack_work or cost.primitives & _HIDDEN_LOOPS)


@executables.cached
def objection(program: Program, lowering: str) -> str | None:
    """Why `"auto"` should not take this lowering, as a phrase."""
    # This is seen at a glance, and spares unrolling a sampler.
    if lowering == "lanes" and any(map(_has_long_state, equations(program.body))):
        return f"a loop's state has an axis over {LONGEST_UNROLLED} long, which XLA vectorises well"
    if lowering == "lanes" and any(map(is_long_scatter, equations(program.body))):
        return "it would write at a long list of indices one by one"
    if isinstance(found := attempt(program, lowering), str):
        return f"it cannot express {found}"
    flat, kernel = found
    if flat.size > _LARGEST_UNASKED[lowering]:
        return f"its {flat.size:,} operations would take too long to compile"
    if kernel:
        # One thread may go along long vectors, if that takes less time than XLA's launches would.
        is_brief = flat.likely_work < _THREAD_WORK_PER_LAUNCH * program.cost.launches
        is_slow = kernel.has_long_vectors and not (kernel.source.widest == 1 and is_brief)
        return "XLA is as fast for vectors of this length" if is_slow else None
    if _count_shared_scalars(flat) > _MOST_SHARED_SCALARS:
        return "it multiplies by shared matrices, which XLA does as fast"
    if flat.vector_bytes > _MOST_BYTES_PER_LANE:
        return "a batch of its long arrays would not stay in the cache"
    if flat.likely_work > _MOST_WORK_PER_LANE:
        return "a batch would keep Ctrl-C waiting for seconds"
    return None


def _has_long_state(eqn: JaxprEqn) -> bool:
    state: list[Any] = []
    if eqn.primitive is lax.while_p:
        _, _, state = split_loop_operands(eqn, eqn.invars)
    elif eqn.primitive is lax.scan_p:
        _, state, _ = split_scan_operands(eqn, eqn.invars)
    return any(max(getattr(x.aval, "shape", ()), default=0) > LONGEST_UNROLLED for x in state)


def _count_shared_scalars(flat: KernelProgram) -> int:
    return sum(
        x.op == "take" and x not in flat.varying and x.scope is flat.root for x in flat.nodes
    )
