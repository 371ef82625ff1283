"""The pass itself: it walks a jaxpr, and finds a rule for each equation."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from jaxrig import _jax_internals
from jaxrig._compile.kernel import formulas, indexing, keys, linalg, qr, reductions
from jaxrig._compile.kernel.arrays import LONGEST_VECTOR, Unrolled, each
from jaxrig._compile.kernel.control import ControlFlow
from jaxrig._compile.kernel.graph import Graph, Node, Unsupported
from jaxrig._compile.kernel.program import KernelProgram
from jaxrig._jaxpr import source
from jaxrig._jaxpr.traversal import CALLS, walk

_IDENTITIES = frozenset(
    """copy device_put name optimization_barrier random_clone stage stop_gradient
    """.split()  # noqa: SIM905
)
_RULES = indexing.RULES | keys.RULES | linalg.RULES
_RULES_THAT_REDUCE = reductions.RULES | qr.RULES
_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))  # noqa: SIM905


def unroll(
    jaxpr: Jaxpr, num_item_leaves: int, native: Collection[str], *, is_serial: bool
) -> KernelProgram:
    """The flat program of a jaxpr that takes an item's leaves first.

    Args:
        jaxpr: what to compute for one item.
        num_item_leaves: how many of its inputs differ from item to item.
        native: the elementwise operations that the back end has.
        is_serial: whether to go along a long axis in a loop wherever that is possible.

    Raises:
        Unsupported: with the operation that stands in the way, and the user's line.
    """
    unroller = _Unroller(native, is_serial)
    inputs = [unroller.input(place, var.aval) for place, var in enumerate(jaxpr.invars)]
    results = unroller.run(jaxpr, inputs)
    if is_serial:
        results = list(map(unroller.stored, results))
    types: list[Any] = [var.aval for var in jaxpr.outvars]
    return KernelProgram(unroller.graph, num_item_leaves, results, types)


class _Obstacle(Unsupported):
    """The equation that cannot be unrolled, with the user's line if that has been found."""

    def __init__(self, primitive: str, detail: str, line: source.Line | None) -> None:
        self._what, self.line = f"`{primitive}`" + f" with {detail}" * bool(detail), line

    def __str__(self) -> str:
        return self._what + (f", at {self.line}" if self.line else "")


class _Unroller:
    def __init__(self, native: Collection[str], is_serial: bool) -> None:
        self.graph, self._native = Graph(), native
        self._reducer = reductions.Reducer(self.graph, is_serial)
        flow = ControlFlow(self._reducer, self.run)
        self._control = {"cond": flow.cond, "scan": flow.scan, "while": flow.while_loop}

    def input(self, place: int, aval: Any) -> Unrolled:
        _check_type(aval)
        if keys.is_key(aval.dtype):
            return keys.wrap(self.input(place, jax.core.ShapedArray((*aval.shape, 2), np.uint32)))
        if not aval.size:
            return Unrolled.of_constant(self.graph, np.empty(aval.shape, aval.dtype))
        return Unrolled(aval.shape, table=self.graph.new("input", (), aval.dtype, aval.size, place))

    def stored(self, x: Unrolled) -> Unrolled:
        def store(node: Node) -> Node:
            is_stored = node.op == "stacked" and node.length == x.length
            return node if is_stored else self._reducer.store(node, x.length)

        return each(store, x.shape, x) if x.length else x

    def run(self, callee: Any, inputs: Sequence[Unrolled]) -> list[Unrolled]:
        return walk(
            callee,
            inputs,
            self._apply_naming_faults,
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

    def _apply_naming_faults(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        try:
            return self._apply(eqn, operands)
        except _Obstacle as obstacle:
            obstacle.line = obstacle.line or source.line_of(eqn)
            raise
        except Exception as error:  # a later JAX may give a primitive parameters that no rule knows
            detail = str(error) if isinstance(error, Unsupported) else f"a form unknown ({error!r})"
            raise _Obstacle(eqn.primitive.name, detail, source.line_of(eqn)) from error

    def _apply(self, eqn: JaxprEqn, operands: list[Unrolled]) -> list[Unrolled]:
        name, params = eqn.primitive.name, eqn.params
        results: list[Any] = [var.aval for var in eqn.outvars]
        for aval in results:
            _check_type(aval)
        if name in CALLS and name != "jaxrig_loop":
            return self.run(params[CALLS[name].callee], operands)
        if name in self._control:
            return self._control[name](eqn, operands)
        if name in _IDENTITIES:
            return operands
        if name in ("empty", "empty2"):
            return [Unrolled.of_constant(self.graph, np.zeros(y.shape, y.dtype)) for y in results]
        if name == "platform_index":
            return [self._constant(results[0], _default_branch(params["platforms"]))]
        if formula := self._formula(name):
            return [each(functools.partial(formula, **params), results[0].shape, *operands)]
        if indexing.is_long_scatter(eqn):
            in_turn = jax.make_jaxpr(functools.partial(indexing.scatter_in_turn, eqn))
            return self.run(in_turn(*(x.aval for x in eqn.invars)), operands)
        if name in _RULES:
            return _RULES[name](self.graph, eqn, *operands)
        if name in _RULES_THAT_REDUCE:
            return _RULES_THAT_REDUCE[name](self._reducer, eqn, *operands)
        return self.run(_definition(eqn), operands)

    def _formula(self, name: str) -> Callable[..., Node] | None:
        if name in self._native and name not in formulas.FORMULAS:
            return lambda *nodes, **_: self.graph.apply(name, *nodes)
        if name in formulas.STAND_INS:
            return lambda *nodes, **_: formulas.STAND_INS[name](*nodes)
        return formulas.FORMULAS.get(name)


def _check_type(aval: Any) -> None:
    dtype = getattr(aval, "dtype", None)
    if not isinstance(aval, jax.core.ShapedArray):
        raise Unsupported("a value that is not an array, such as a mutable reference")
    if not (keys.is_default(dtype) or dtype in _DTYPES):
        raise Unsupported(f"values of type {dtype}")
    if math.prod(aval.shape) > LONGEST_VECTOR:
        raise Unsupported(f"an array of over {LONGEST_VECTOR:,} elements")


def _default_branch(platforms: Sequence[Any]) -> int:
    """Of `lax.platform_dependent`, whose branches must all give the same values."""
    if None not in platforms:
        raise Unsupported("no default branch")
    return platforms.index(None)


def _definition(eqn: JaxprEqn) -> Any:
    """The jaxpr that JAX itself would compile in place of this equation, if there is one."""
    if eqn.primitive.name == "pure_callback":
        raise Unsupported("a call to Python, which solvers make unless they are given throw=False")
    fn = keys.DEFINITIONS.get(eqn.primitive.name) or _jax_internals.definition(eqn.primitive)
    if fn is None or eqn.effects:
        raise Unsupported
    closed = jax.make_jaxpr(functools.partial(fn, **eqn.params))(*(x.aval for x in eqn.invars))
    if any(
        inner.primitive is eqn.primitive and inner.params == eqn.params for inner in closed.eqns
    ):
        raise Unsupported
    return closed
