"""The translation of a jaxpr into a kernel program, by applying a rule to each equation."""

import collections
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxrig._compile.kernel.arrays import (
    LONGEST_UNROLLED,
    LONGEST_VECTOR,
    Unrolled,
    long_axes,
    longest_unrolled,
    map_cells,
    result_types,
)
from jaxrig._compile.kernel.graph import Graph, Node, Unsupported
from jaxrig._compile.kernel.loops import LoopBuilder
from jaxrig._compile.kernel.nests import Nests
from jaxrig._compile.kernel.program import KernelProgram
from jaxrig._compile.kernel.rules import (
    calls,
    elementwise,
    indexing,
    keys,
    large_linalg,
    linalg,
    movement,
    qr,
    reductions,
)
from jaxrig._compile.kernel.rules.control import ControlFlow
from jaxrig._jaxpr import source
from jaxrig._jaxpr.traversal import CALLS, equations, variables, walk
from jaxrig._support import jax_internals
from jaxrig._support.collector import without_collecting

_MAX_OPERATIONS = 20_000
_PRODUCTS = ("integer_pow", "mul", "square")
_IDENTITIES = frozenset(
    """copy device_put name optimization_barrier random_clone stage stop_gradient
    """.split()  # noqa: SIM905
)
_RULES = calls.RULES | keys.RULES | linalg.RULES | movement.RULES | qr.RULES | reductions.RULES
_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))  # noqa: SIM905


def unroll(
    jaxpr: Jaxpr,
    num_item_leaves: int,
    native: Collection[str],
    *,
    is_serial: bool,
    has_buffers: bool = False,
    longest: int = LONGEST_UNROLLED,
) -> KernelProgram:
    """Translate the jaxpr of one item into a kernel program.

    Args:
        jaxpr: what to compute. It takes the item's leaves first, and then the shared inputs.
        num_item_leaves: how many of its inputs differ from item to item.
        native: the elementwise operations that the back end has.
        is_serial: whether to reduce and store vectors in loops over their elements. Otherwise the
            back end operates on whole vectors, as Triton does on a tile.
        has_buffers: whether an item has memory that is cheap to index, as on a CPU. Then every
            vector that remains is a buffer, and arrays may have any number of long axes.
        longest: the longest axis to unroll. Loops compile sooner, and run more slowly.

    Raises:
        Unsupported: naming the operation that cannot be translated, and the user's line.
    """
    graph = Graph(has_multiply_add="multiply_add" in native)
    nests = Nests(
        graph, is_serial=is_serial, has_buffers=has_buffers, is_single_item=not num_item_leaves
    )
    unroller, token = _Unroller(native, nests), longest_unrolled.set(longest)
    try:
        with without_collecting():
            program = unroller.translate(jaxpr, num_item_leaves)
    finally:
        longest_unrolled.reset(token)
    if (size := program.size) > _MAX_OPERATIONS:
        raise Unsupported(
            f"{size:,} operations once it is unrolled, where the most is {_MAX_OPERATIONS:,}"
        )
    return program


def rough_size(jaxpr: Jaxpr, longest: int = LONGEST_UNROLLED) -> int:
    """Estimate the number of operations in a jaxpr's kernel program, without building it."""
    size = 0
    for eqn in equations(jaxpr):
        name, avals = eqn.primitive.name, list[Any](x.aval for x in (*eqn.invars, *eqn.outvars))
        if name in movement.RULES or name in CALLS or name in indexing.RULES or not avals:
            continue
        *shapes, result = ([n for n in getattr(x, "shape", ()) if n <= longest] for x in avals)
        if name == "dot_general":
            sizes = (avals[0].shape[axis] for axis in eqn.params["dimension_numbers"][0][0])
            size += math.prod(result) * math.prod(n for n in sizes if n <= longest)
        elif name in linalg.RULES:
            size += math.prod(shapes[-1]) * max(shapes[0], default=1)
        else:
            size += math.prod(result) // 2  # about half are folded or shared
    return size


class _UnsupportedEquation(Unsupported):
    """An `Unsupported` that names the primitive, and the user's line once that is found."""

    def __init__(self, primitive: str, detail: str, line: source.Line | None) -> None:
        self._what, self.line = f"`{primitive}`" + f" with {detail}" * bool(detail), line

    def __str__(self) -> str:
        return self._what + (f", at {self.line}" if self.line else "")


class _Unroller:
    """An interpreter of jaxprs whose values are `Unrolled` arrays."""

    def __init__(self, native: Collection[str], nests: Nests) -> None:
        self.graph, self._nests, self._native = nests.graph, nests, native
        self._loops = LoopBuilder(nests)
        self._single_use_products: set[Var] = set()
        flow = ControlFlow(self._loops, self.run)
        self._control = {"cond": flow.cond, "scan": flow.scan, "while": flow.while_loop}

    def translate(self, jaxpr: Jaxpr, num_item_leaves: int) -> KernelProgram:
        inputs = [self._input(place, var.aval) for place, var in enumerate(jaxpr.invars)]
        typed = zip(self.run(jaxpr, inputs), result_types(jaxpr), strict=True)
        results = [keys.unwrap(y) if keys.is_key(aval.dtype) else y for y, aval in typed]
        if self._nests.is_serial:
            results = list(map(self._stored, results))
        ins, outs = ([keys.as_words(x.aval) for x in xs] for xs in (jaxpr.invars, jaxpr.outvars))
        return KernelProgram(self.graph, num_item_leaves, ins, results, outs)

    def _input(self, place: int, aval: Any) -> Unrolled:
        _check_type(aval)
        if keys.is_key(aval.dtype):
            return keys.wrap(self._input(place, keys.as_words(aval)))
        if not aval.size:
            return Unrolled.of_constant(self.graph, np.empty(aval.shape, aval.dtype))
        return Unrolled(aval.shape, table=self.graph.new("input", (), aval.dtype, aval.size, place))

    def _stored(self, x: Unrolled) -> Unrolled:
        """Return a result of the program with each of its vectors stored in a buffer."""

        def store(cell: Node) -> Node:
            if self._nests.has_buffers:
                return self._nests.as_buffer(cell, x.extents) if cell.length else cell
            is_stored = cell.op == "stacked" and cell.length == x.length
            return cell if is_stored else self._nests.store(cell, x.extents)

        return map_cells(store, x.shape, x) if x.length else x

    def run(self, callee: Any, inputs: Sequence[Unrolled]) -> list[Unrolled]:
        """Translate a jaxpr, open or closed, and return its results."""
        self._single_use_products |= _single_use_products(getattr(callee, "jaxpr", callee))
        return walk(
            callee,
            inputs,
            self._apply_or_explain,
            constant=lambda var, value: self._constant(var.aval, value),
            literal=lambda atom: self._constant(atom.aval, atom.val),
        )

    def _constant(self, aval: Any, value: Any) -> Unrolled:
        _check_type(aval)
        if isinstance(value, jax.core.Tracer):
            raise Unsupported("a traced value that a library has captured")
        if not keys.is_key(aval.dtype):
            return Unrolled.of_constant(self.graph, np.asarray(value, aval.dtype))
        with jax.ensure_compile_time_eval():
            data = np.asarray(jax.random.key_data(value))
        return keys.wrap(Unrolled.of_constant(self.graph, data))

    def _apply_or_explain(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        """Translate an equation, and turn any failure into an `_UnsupportedEquation`."""
        try:
            return self._apply(eqn, operands)
        except _UnsupportedEquation as obstacle:
            obstacle.line = obstacle.line or source.line_of(eqn)
            raise
        except Exception as error:  # a later JAX may give a primitive parameters that no rule knows
            detail = str(error) if isinstance(error, Unsupported) else f"a form unknown ({error!r})"
            raise _UnsupportedEquation(eqn.primitive.name, detail, source.line_of(eqn)) from error

    def _apply(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        """Translate an equation by the first rule that fits, or else by JAX's own definition."""
        name, params, results = eqn.primitive.name, eqn.params, result_types(eqn)
        for aval in results:
            _check_type(aval)
        if name in CALLS and name != "jaxrig_loop":
            return self.run(params[CALLS[name].callee], operands)
        if name in _IDENTITIES:
            return operands
        if not self._nests.has_buffers:
            _check_long_axes(eqn)
        if name in self._control:
            return self._control[name](eqn, operands)
        if name in ("empty", "empty2"):
            return [keys.zeros(self.graph, y) for y in results]
        if name == "platform_index":
            return [self._constant(results[0], _default_branch(params["platforms"]))]
        if rule := self._contracted_sum(eqn) or self._elementwise_rule(name):
            aligned = movement.aligned(self._nests, results[0].shape, operands)
            return [map_cells(functools.partial(rule, **params), results[0].shape, *aligned)]
        if (
            name in large_linalg.DEFINITIONS
            and self._nests.has_buffers
            and linalg.has_long_side(eqn)
        ):
            return self.run(_traced(large_linalg.DEFINITIONS[name], eqn), operands)
        if name in indexing.RULES:
            return indexing.RULES[name](self._loops, eqn, *operands)
        if name in _RULES:
            return _RULES[name](self._nests, eqn, *operands)
        return self.run(_definition(eqn), operands)

    def _contracted_sum(self, eqn: JaxprEqn) -> Callable[..., Node] | None:
        """Return a rule that contracts this sum with a product among its operands, if any.

        Only a product that nothing else reads is contracted. Otherwise it would have two values,
        one rounded and one not.
        """
        if eqn.primitive.name not in ("add", "add_any", "sub"):
            return None
        left, right = (isinstance(x, Var) and x in self._single_use_products for x in eqn.invars)
        add, is_negated = self.graph.add_product, eqn.primitive.name == "sub"
        if right:
            return lambda x, y, **_: add(x, y, is_negated=is_negated)
        if left and self.graph.has_multiply_add:
            return lambda x, y, **_: (
                x - y if is_negated and x is y else add(-y if is_negated else y, x)
            )
        return None

    def _elementwise_rule(self, name: str) -> Callable[..., Node] | None:
        """Return the rule of an elementwise primitive, or `None` for any other primitive."""
        if name in self._native and name not in elementwise.RULES:
            return lambda *nodes, **_: self.graph.apply(name, *nodes)
        if name in elementwise.FALLBACKS:
            return lambda *nodes, **_: elementwise.FALLBACKS[name](*nodes)
        return elementwise.RULES.get(name)


def _single_use_products(jaxpr: Jaxpr) -> set[Var]:
    """Return the results of multiplications that are read just once."""
    reads = collections.Counter(
        variables([*(x for eqn in jaxpr.eqns for x in eqn.invars), *jaxpr.outvars])
    )
    products = (eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name in _PRODUCTS)
    return {var for var in products if reads[var] == 1}


def _check_type(aval: Any) -> None:
    dtype = getattr(aval, "dtype", None)
    if not isinstance(aval, jax.core.ShapedArray):
        raise Unsupported("a value that is not an array, such as a mutable reference")
    if not (dtype in _DTYPES or keys.is_default(dtype)):
        raise Unsupported(f"values of type {dtype}")
    if math.prod(aval.shape) > LONGEST_VECTOR:
        raise Unsupported(f"an array of over {LONGEST_VECTOR:,} elements")


def _check_long_axes(eqn: JaxprEqn) -> None:
    """Refuse an array with several long axes, unless it is only indexed or passed on."""
    is_look_up = eqn.primitive.name in ("dynamic_slice", "gather", "scan", "slice", "while", "cond")
    avals: list[Any] = [x.aval for x in (*eqn.outvars, *([] if is_look_up else eqn.invars))]
    for aval in avals:
        if len(long_axes(aval.shape)) > 1:
            raise Unsupported(
                f"an array of shape {aval.shape}, with two axes over {LONGEST_UNROLLED} long"
            )


def _traced(fn: Callable[..., Any], eqn: JaxprEqn) -> Any:
    return jax.make_jaxpr(functools.partial(fn, **eqn.params))(*(x.aval for x in eqn.invars))


def _default_branch(platforms: Sequence[Any]) -> int:
    """Return the default branch of `lax.platform_dependent`, whose branches must all agree."""
    if None not in platforms:
        raise Unsupported("no default branch")
    return platforms.index(None)


def _definition(eqn: JaxprEqn) -> Any:
    """Return the jaxpr that JAX itself would compile in place of this equation."""
    if eqn.primitive.name == "pure_callback":
        raise Unsupported("a call to Python, which solvers make unless they are given throw=False")
    fn = keys.DEFINITIONS.get(eqn.primitive.name) or jax_internals.definition(eqn.primitive)
    if fn is None or eqn.effects:
        raise Unsupported
    closed = _traced(fn, eqn)
    if any(
        inner.primitive is eqn.primitive and inner.params == eqn.params for inner in closed.eqns
    ):
        raise Unsupported
    return closed
