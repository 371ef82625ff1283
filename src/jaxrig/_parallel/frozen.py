"""A function as it is at one moment, whatever later happens to the globals and objects it reads.

It is a pytree whose leaves are the arrays that the function captured, and whose static part is what
it computes. So `jit` and `map` compile once for all functions that compute the same.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from jaxrig import _jax_internals
from jaxrig._inputs import key_order
from jaxrig._inputs.arrays import is_numeric
from jaxrig._inputs.key_order import KeyOrder
from jaxrig._jaxpr import digest, tracing
from jaxrig._jaxpr.cost import Cost, estimate
from jaxrig._jaxpr.fingerprint import Fingerprint
from jaxrig._jaxpr.tracing import Traced
from jaxrig._jaxpr.traversal import prune
from jaxrig._parallel import traces
from jaxrig._parallel.inputs import Array, PyTree, type_of


@dataclasses.dataclass(frozen=True)
class Computation:
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    """It takes the captured arrays, and then the numeric leaves of the arguments."""
    fingerprint: Fingerprint
    results: PyTreeDef
    order: KeyOrder
    live: Callable[..., PyTree] | None
    """Under the `eager` setting, the function of those leaves, so that a debugger stops in it."""

    @functools.cached_property
    def cost(self) -> Cost:
        return estimate(self.jaxpr)

    @functools.cached_property
    def derived(self) -> dict[Any, Any]:
        """What its users have worked out from it, for as long as its trace is kept."""
        return {}

    def part(self, choose: Callable[[PyTree], PyTree]) -> "Computation":
        """What computes only those of its results that a function picks out."""
        outvars = choose(key_order.restore(self.results.unflatten(self.jaxpr.outvars), self.order))
        leaves, structure = jax.tree.flatten(outvars)
        jaxpr = self.jaxpr.replace(outvars=leaves, eqns=prune(self.jaxpr.eqns, leaves)[0])
        live = (whole := self.live) and (lambda *arrays: choose(whole(*arrays)))
        return Computation(
            jaxpr, Fingerprint([jaxpr], None), structure, key_order.of(outvars), live
        )


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["captured"],
    meta_fields=["computation"],
    drop_fields=["recipe"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    """Takes arguments of the types that it was traced with. It reads only their numeric leaves."""

    captured: list[Array]
    computation: Computation
    recipe: tuple[Any, ...] = dataclasses.field(default=(), compare=False)
    """A jaxpr cannot be pickled, so the function is, and is traced again on loading."""

    def __call__(self, *args: PyTree) -> PyTree:
        if live := self.computation.live:
            return live(*numeric_leaves(args))
        return self.evaluate(self.computation.jaxpr, *args)

    def evaluate(self, jaxpr: Jaxpr, *args: PyTree) -> PyTree:
        """With a rewritten form of its jaxpr."""
        results = jax.core.eval_jaxpr(jaxpr, (), *self.inputs(*args))
        return key_order.restore(
            self.computation.results.unflatten(results), self.computation.order
        )

    def rewritten(self, jaxpr: Jaxpr) -> "Frozen":
        """The function of the same inputs that gives the first result of another jaxpr."""
        jaxpr, leaf = jaxpr.replace(outvars=jaxpr.outvars[:1]), jax.tree.structure(0)
        return Frozen(self.captured, Computation(jaxpr, Fingerprint([jaxpr], None), leaf, (), None))

    def inputs(self, *args: PyTree) -> list[Array]:
        return [*self.captured, *numeric_leaves(args)]

    @functools.cached_property
    def result_types(self) -> PyTree:
        avals: list[Any] = [y.aval for y in self.computation.jaxpr.outvars]
        types = self.computation.results.unflatten(
            jax.ShapeDtypeStruct(y.shape, y.dtype) for y in avals
        )
        return key_order.restore(types, self.computation.order)

    @property
    def function(self) -> Any:
        return self.recipe[0]

    @property
    def examples(self) -> tuple[PyTree, ...]:
        """The arguments that it was traced with, with a type in the place of each array."""
        return self.recipe[1]  # type: ignore[no-any-return]

    def again(self) -> "Frozen":
        """The function as it is now."""
        return _freeze_again(*self.recipe)

    def is_same_as(self, other: "Frozen") -> bool:
        """Whether it surely computes what the other does. If not, it may all the same."""
        return self.computation == other.computation and (
            self.captured is other.captured
            or [*map(digest.of_array, self.captured)] == [*map(digest.of_array, other.captured)]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _freeze_again, self.recipe


def freeze(fn: Callable[..., PyTree], *args: PyTree, refuses_draws: bool = False) -> Frozen:
    """Trace `fn(*args)` as it is now. A `jax.ShapeDtypeStruct` may stand for an array."""
    structure: Any
    leaves, structure = jax.tree.flatten(args)
    types = {i: _type(x) for i, x in enumerate(leaves) if is_array(x)}
    static, order = [None if i in types else x for i, x in enumerate(leaves)], key_order.of(args)
    results = []

    def call(*arrays: Array) -> PyTree:
        given = dict(zip(types, arrays, strict=True))
        whole = structure.unflatten(given.get(i, x) for i, x in enumerate(static))
        return fn(*key_order.restore(whole, order))

    def flat_call(*arrays: Array) -> list[Array]:
        outputs, results_structure = jax.tree.flatten(found := call(*arrays))
        results.append((results_structure, key_order.of(found)))
        return outputs

    def build(traced: Traced) -> tuple[list[Array], Computation]:
        live = call if _jax_internals.option("jax_disable_jit") else None
        fingerprint = Fingerprint([traced.jaxpr], None)
        computation = Computation(traced.jaxpr, fingerprint, *results[0], live)
        return traced.captured, computation

    # Equal computations may have other custom derivatives, which JAX traces only on use.
    inner = [x.computation for x in _with_frozen(args) if _is_frozen(x)]
    rules = tuple(x.fingerprint.rules for x in inner)
    reads = fn, structure, *(x for x in static if x is not None)
    key = (tuple(types), order, rules, traces.nested.value)
    captured, computation = tracing.trace(
        flat_call, tuple(types.values()), reads, key, build, refuses_draws=refuses_draws
    )
    examples = key_order.map_leaves(_as_example, args, is_leaf=_is_frozen)
    return Frozen(captured, computation, (fn, examples, _jax_internals.option("jax_enable_x64")))


def numeric_leaves(tree: PyTree) -> list[Array]:
    return [x for x in jax.tree.leaves(tree) if is_numeric(x)]


def without_static_leaves(tree: PyTree) -> PyTree:
    """All that a frozen function needs of its arguments."""
    return key_order.map_leaves(lambda x: x if is_array(x) else None, tree)


def is_among(tree: PyTree) -> bool:
    return any(map(_is_frozen, _with_frozen(tree)))


def captured_flags(tree: PyTree) -> list[bool]:
    """For each numeric leaf, whether a frozen function has captured it."""
    return [_is_frozen(node) for node in _with_frozen(tree) for _ in numeric_leaves(node)]


def _type(leaf: Any) -> Any:
    is_plain = isinstance(leaf, jax.ShapeDtypeStruct) and jax.sharding.get_abstract_mesh().empty
    return _type_of_struct(leaf, _jax_internals.trace_context()) if is_plain else type_of(leaf)


@functools.lru_cache(256)
def _type_of_struct(struct: jax.ShapeDtypeStruct, context: Any) -> Any:
    return type_of(struct)


def is_array(leaf: Any) -> bool:
    """Whether a leaf is traced: it is numeric, or the type of an array."""
    return isinstance(leaf, jax.ShapeDtypeStruct) or is_numeric(leaf)


def _is_frozen(node: Any) -> bool:
    return isinstance(node, Frozen)


def _with_frozen(tree: PyTree) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=_is_frozen)


def _freeze_again(fn: Callable[..., PyTree], args: tuple[PyTree, ...], x64: bool) -> Frozen:
    with jax.enable_x64(x64):
        return freeze(fn, *args)


def _as_example(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct) or not is_numeric(leaf):
        return leaf
    aval = type_of(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
