"""A static cost model: rough estimates of one item's work, memory and traits, from its jaxpr."""

import dataclasses
import math
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.sharding import Mesh

CHEAP = frozenset(
    """abs add and broadcast_in_dim convert_element_type copy eq ge gt integer_pow iota le lt max
    min mul ne neg not or reshape select_n slice square squeeze stop_gradient sub transpose
    """.split()  # noqa: SIM905
)
"""The primitives that cost one unit of work for each element."""
HIDDEN_LOOPS = {
    "igamma": 1200,
    "igamma_grad_a": 1200,
    "igammac": 1200,
    "random_gamma": 2400,
    "random_poisson": 2400,
    "regularized_incomplete_beta": 600,
    "zeta": 600,
}
"""The primitives that XLA expands into a loop or a long series, with the work of one element."""
_LAPACK = frozenset(
    """cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    triangular_solve tridiagonal tridiagonal_solve""".split()  # noqa: SIM905
)
EFFECTFUL_CALLBACKS = frozenset(("debug_callback", "debug_print", "io_callback"))
_FOREIGN = EFFECTFUL_CALLBACKS | {"ffi_call", "pure_callback"}

# The unit of work is one cheap operation on one element, a few tenths of a nanosecond.
_DEFAULT_ELEMENT_WORK = 8
_MULTIPLY_ADDS_PER_UNIT = 4
_GUESSED_ITERATIONS = 16
_COSTLY_BRANCH = 1000

SELDOM_REPEATS = "seldom_repeats"
"""The name of the scope of a `while_loop` that usually takes one step or none."""

# On an accelerator XLA launches kernels for every step of a loop, each fused from several
# equations. A `while` must also wait for its test to reach the host, until its slowest item ends.
_EQUATIONS_PER_LAUNCH = 8
_LAUNCHES_PER_STEP = {"scan": 1, "while": 32}
# A GPU computes these factorisations, or applies their Q, one matrix at a time.
_UNBATCHED = frozenset(("eig", "geqp3", "geqrf", "qr"))
_LAUNCHES_PER_MATRIX = 30


@dataclasses.dataclass
class Cost:
    """The estimated cost of a jaxpr, and the traits that limit how it can be batched."""

    work: float = 0
    """The running time, in units of one cheap operation on one element."""
    launches: float = 0
    """The number of kernels that its loops launch on an accelerator, for a batch of any size."""
    launches_per_item: float = 0
    """The number of further kernels that its loops launch for each item of the batch."""
    largest_intermediate: int = 1
    """The bytes of the largest result of any equation."""
    all_intermediates: int = 0
    """The bytes of all equations' results, as if none were fused or freed."""
    largest_factor: int = 0
    """The bytes of the largest operand of a matrix product."""
    lapack_work: int = 0
    """The work of the largest LAPACK call, as rows * columns * min(rows, columns)."""
    has_lapack_batch: bool = False
    """Whether any LAPACK call is given several matrices."""
    num_equations: int = 0
    primitives: set[str] = dataclasses.field(default_factory=set)
    is_uneven: bool = False
    """Whether items can differ in cost, through a `while_loop` or a costly branch."""
    is_foreign: bool = False
    """Whether the jaxpr calls code outside XLA, which may not batch and may count its calls."""
    calls_sequentially: bool = False
    """Whether a foreign call's `vmap_method` goes through a batch item by item."""
    needs_batch_of_one: bool = False
    """Whether batching would change the results, or repeat an effect."""
    mesh_devices: tuple[Any, ...] = ()
    """The devices of any mesh that the jaxpr itself uses, as a sum over sharded data does."""

    @property
    def is_mostly_overhead(self) -> bool:
        """Whether XLA will spend longer starting the jaxpr's steps than computing them."""
        return self.num_equations > 100 and self.largest_intermediate <= 512


def estimate(jaxpr: Jaxpr) -> Cost:
    cost = Cost()
    cost.work = _visit_all(jaxpr, cost, 1)
    return cost


def of_equation(eqn: JaxprEqn) -> Cost:
    cost = Cost()
    cost.work = _visit(eqn, cost, 1)
    return cost


def size_in_bytes(aval: Any) -> int:
    return _size(aval) * getattr(getattr(aval, "dtype", None), "itemsize", 0)


def _size(aval: Any) -> int:
    return math.prod(getattr(aval, "shape", ()))  # tokens have no shape


def _visit_all(jaxpr: Jaxpr, cost: Cost, repeats: int) -> float:
    return sum(_visit(eqn, cost, repeats) for eqn in jaxpr.eqns)


def _visit(eqn: JaxprEqn, cost: Cost, repeats: int) -> float:
    """Add an equation's traits to `cost`, and return the work of one of its `repeats`."""
    name = eqn.primitive.name
    operands: list[Any] = [x.aval for x in eqn.invars]
    results = [x.aval for x in eqn.outvars]
    cost.largest_intermediate = max([cost.largest_intermediate, *map(size_in_bytes, results)])
    cost.all_intermediates += sum(map(size_in_bytes, results))
    if name == "shard_map" and isinstance(eqn.params["mesh"], Mesh):
        cost.mesh_devices = tuple(eqn.params["mesh"].devices.flat)
    cost.num_equations += 1
    cost.primitives.add(name)
    cost.launches += (repeats > 1) * repeats / _EQUATIONS_PER_LAUNCH
    cost.launches_per_item += (repeats > 1 and name in _UNBATCHED) * repeats * _LAUNCHES_PER_MATRIX
    cost.is_foreign |= name in _FOREIGN
    cost.calls_sequentially |= str(eqn.params.get("vmap_method")).startswith("sequential")
    # Under vmap, rbg keys draw every item's numbers from the first item's key.
    is_rbg = name.startswith("random_") and any("rbg" in str(x.dtype) for x in operands)
    cost.needs_batch_of_one |= is_rbg or name in EFFECTFUL_CALLBACKS
    elements = sum(map(_size, results))

    if name == "jaxrig_loop":  # its loops have run-time bounds, which are equal for all items
        was_uneven, spec = cost.is_uneven, eqn.params["spec"]
        work = _visit_all(eqn.params["call_jaxpr"].jaxpr, cost, repeats) / _GUESSED_ITERATIONS
        cost.mesh_devices = spec.devices or cost.mesh_devices
        cost.is_uneven = was_uneven or spec.options.batch_size == 1
        return work * float(max(1, spec.options.layout.length / spec.options.batch_size))
    if name in _LAUNCHES_PER_STEP:
        guess = 1 if SELDOM_REPEATS in str(eqn.source_info.name_stack) else _GUESSED_ITERATIONS
        steps = int(eqn.params.get("length", guess))
        cost.is_uneven |= name == "while"
        cost.launches += repeats * steps * _LAUNCHES_PER_STEP[name]
        parts = jaxprs_in_params(eqn.params)
        return steps * sum(_visit_all(part, cost, repeats * steps) for part in parts)
    if inner := [_visit_all(jaxpr, cost, repeats) for jaxpr in jaxprs_in_params(eqn.params)]:
        if name == "cond" and not eqn.params.get("branches_platforms"):
            cost.is_uneven |= max(inner) > _COSTLY_BRANCH
        return max(inner)
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        cost.largest_factor = max(cost.largest_factor, *map(size_in_bytes, operands))
        depth = math.prod(operands[0].shape[axis] for axis in contracted)
        return elements * depth / _MULTIPLY_ADDS_PER_UNIT
    if name == "conv_general_dilated":
        features = operands[1].shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return float(elements * _size(operands[1]) / max(features, 1))
    if name in _LAPACK:
        shape = operands[0].shape
        work = max(map(_size, operands)) * min(shape[-2:], default=1)
        cost.lapack_work = max(cost.lapack_work, work)
        cost.has_lapack_batch |= math.prod(shape[:-2]) > 1
        return work / _MULTIPLY_ADDS_PER_UNIT + elements
    return elements * (1 if name in CHEAP else HIDDEN_LOOPS.get(name, _DEFAULT_ELEMENT_WORK))
