"""Snapshots a function by tracing it, so that later edits to what it reads cannot change it.

This is closure conversion. A `Frozen` is a pytree whose leaves are the arrays that the function
captured, and whose static part is its jaxpr. So `jit` and `map` compile once for all functions that
compute the same.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from jaxrig._inputs import key_order
from jaxrig._inputs.arrays import is_numeric
from jaxrig._inputs.key_order import KeyOrder
from jaxrig._jaxpr import caught_errors, digest, tracing
from jaxrig._jaxpr.cost import Cost, estimate
from jaxrig._jaxpr.fingerprint import Fingerprint
from jaxrig._jaxpr.tracing import Traced
from jaxrig._jaxpr.traversal import prune
from jaxrig._parallel import traces
from jaxrig._parallel.inputs import Template, type_of
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array, PyTree


@dataclasses.dataclass(frozen=True)
class Computation:
    """The static part of a `Frozen`. Two are equal if their jaxprs compute the same."""

    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    """A jaxpr that takes the captured arrays, and then the numeric leaves of the arguments."""
    fingerprint: Fingerprint
    results: PyTreeDef
    order: KeyOrder
    live: Callable[..., PyTree] | None
    """Under the `eager` setting, the Python function of those leaves, for a debugger to enter."""

    @classmethod
    def of(cls, jaxpr: Jaxpr, results: PyTreeDef, order: KeyOrder = (), live: Any = None) -> Self:
        return cls(jaxpr, Fingerprint([jaxpr], None), results, order, live)

    @functools.cached_property
    def cost(self) -> Cost:
        return estimate(self.jaxpr)

    @functools.cached_property
    def derived(self) -> dict[Any, Any]:
        """A cache for values derived from this computation. It lasts as long as the trace does."""
        return {}

    def unflatten(self, leaves: Sequence[Any]) -> PyTree:
        return key_order.restore(self.results.unflatten(leaves), self.order)

    def part(self, choose: Callable[[PyTree], PyTree]) -> "Computation":
        """Return the computation of only the results that `choose` selects, with no dead code."""
        outvars = choose(self.unflatten(self.jaxpr.outvars))
        leaves, structure = jax.tree.flatten(outvars)
        jaxpr = self.jaxpr.replace(outvars=leaves, eqns=prune(self.jaxpr.eqns, leaves)[0])
        live = (whole := self.live) and (lambda *arrays: choose(whole(*arrays)))
        return Computation.of(jaxpr, structure, key_order.of(outvars), live)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["captured"],
    meta_fields=["computation"],
    drop_fields=["recipe"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    """A traced function, callable on arguments of the traced types. Static leaves are ignored."""

    captured: list[Array]
    computation: Computation
    recipe: tuple[Any, ...] = dataclasses.field(default=(), compare=False)
    """The function, its `examples` and x64. These are pickled, since a jaxpr cannot be."""

    def __call__(self, *args: PyTree) -> PyTree:
        if live := self.computation.live:
            return live(*numeric_leaves(args))
        return self.evaluate(self.computation.jaxpr, *args)

    def evaluate(self, jaxpr: Jaxpr, *args: PyTree) -> PyTree:
        """Call the function through `jaxpr`, a rewritten form of its own jaxpr."""
        return self.computation.unflatten(jax.core.eval_jaxpr(jaxpr, (), *self.inputs(*args)))

    def rewritten(self, jaxpr: Jaxpr) -> "Frozen":
        """Return a function of the same inputs that gives the first result of another jaxpr."""
        first = jaxpr.replace(outvars=jaxpr.outvars[:1])
        return Frozen(self.captured, Computation.of(first, jax.tree.structure(0)))

    def inputs(self, *args: PyTree) -> list[Array]:
        return [*self.captured, *numeric_leaves(args)]

    @functools.cached_property
    def result_types(self) -> PyTree:
        avals: list[Any] = [y.aval for y in self.computation.jaxpr.outvars]
        return self.computation.unflatten([jax.ShapeDtypeStruct(y.shape, y.dtype) for y in avals])

    @property
    def function(self) -> Any:
        return self.recipe[0]

    @property
    def examples(self) -> tuple[PyTree, ...]:
        """The arguments that the function was traced with, each array replaced by its type."""
        return self.recipe[1]  # type: ignore[no-any-return]

    def again(self) -> "Frozen":
        """Trace the original function again, with its globals and attributes as they are now."""
        return _freeze_again(*self.recipe)

    def is_same_as(self, other: "Frozen") -> bool:
        """Return whether both functions are known to compute the same. False proves nothing."""
        return self.computation == other.computation and (
            self.captured is other.captured
            or [*map(digest.of_array, self.captured)] == [*map(digest.of_array, other.captured)]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _freeze_again, self.recipe


def freeze(fn: Callable[..., PyTree], *args: PyTree, is_strict: bool = False) -> Frozen:
    """Trace `fn(*args)` as it is now. A `jax.ShapeDtypeStruct` may stand for an array.

    With `is_strict`, refuse a function that draws outside JAX, or that swallows a tracer's error.
    """
    leaves, template = Template.partition(args, is_array)
    types, results = tuple(map(_type, leaves)), []

    def call(*arrays: Array) -> PyTree:
        return fn(*template.fill(arrays))

    def flat_call(*arrays: Array) -> list[Array]:
        outputs, structure = jax.tree.flatten(result := call(*arrays))
        results.append((structure, key_order.of(result)))
        return outputs

    def build(traced: Traced) -> tuple[list[Array], Computation]:
        if is_strict:
            caught_errors.refuse(fn, lambda: tracing.attempt(flat_call, types, fn))
        live = call if jax_internals.option("jax_disable_jit") else None
        return traced.captured, Computation.of(traced.jaxpr, *results[0], live)

    # Equal computations may have different custom derivatives, which JAX traces only on use.
    rules = tuple(x.computation.fingerprint.rules for x in functions_in(args))
    static = template.static_by_index()
    reads = fn, template.structure, *static.values()
    key = (tuple(static), template.order, rules, traces.nested.value)
    captured, computation = tracing.trace(
        flat_call, types, reads, key, build, refuses_draws=is_strict
    )
    examples = key_order.map_leaves(_as_example, args, is_leaf=_is_frozen)
    return Frozen(captured, computation, (fn, examples, jax_internals.option("jax_enable_x64")))


def numeric_leaves(tree: PyTree) -> list[Array]:
    return [x for x in jax.tree.leaves(tree) if is_numeric(x)]


def without_static_leaves(tree: PyTree) -> PyTree:
    """Replace each static leaf by `None`, which leaves all that a frozen function reads."""
    return key_order.map_leaves(lambda x: x if is_array(x) else None, tree)


def functions_in(tree: PyTree) -> list[Frozen]:
    """Return the frozen functions that a pytree holds."""
    return list(filter(_is_frozen, jax.tree.leaves(tree, _is_frozen)))


def captured_flags(tree: PyTree) -> list[bool]:
    """Return, for each numeric leaf of a pytree, whether a frozen function captured it."""
    nodes = jax.tree.leaves(tree, _is_frozen)
    return [_is_frozen(node) for node in nodes for _ in numeric_leaves(node)]


def _type(leaf: Any) -> Any:
    is_plain = isinstance(leaf, jax.ShapeDtypeStruct) and jax.sharding.get_abstract_mesh().empty
    return _type_of_struct(leaf, jax_internals.trace_context()) if is_plain else type_of(leaf)


@functools.lru_cache(256)
def _type_of_struct(struct: jax.ShapeDtypeStruct, context: Any) -> Any:
    """Return `type_of(struct)`. The trace context is an argument only to key the cache."""
    return type_of(struct)


def is_array(leaf: Any) -> bool:
    """Return whether `freeze` traces a leaf: it is numeric, or a `jax.ShapeDtypeStruct`."""
    return isinstance(leaf, jax.ShapeDtypeStruct) or is_numeric(leaf)


def _is_frozen(node: Any) -> bool:
    return isinstance(node, Frozen)


def _freeze_again(fn: Callable[..., PyTree], args: tuple[PyTree, ...], x64: bool) -> Frozen:
    with jax.enable_x64(x64):
        return freeze(fn, *args)


def _as_example(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct) or not is_numeric(leaf):
        return leaf
    aval = type_of(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
