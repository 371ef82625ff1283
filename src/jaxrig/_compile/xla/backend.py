"""`Xla`: the back end that can express any program, and its cost model."""

import functools
from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr

from jaxrig._compile.interface import Backend, BatchFunction, Estimate
from jaxrig._compile.target import CompileTarget
from jaxrig._compile.xla import cpu_rewrites, guards
from jaxrig._jaxpr.cost import HIDDEN_LOOPS, Cost
from jaxrig._support.type_aliases import Array


class Xla(Backend):
    """The back end that applies `jax.vmap` to the program's body."""

    def estimate(self, count: int) -> Estimate:
        """Estimate the times for a worker that has `count` items."""
        program = self.program
        seconds = item_seconds(program.cost, count, program.item_bytes + program.result_bytes)
        return Estimate(compile_seconds(program.cost_with_prologue), seconds)

    def lower(self, target: CompileTarget, may_be_transformed: bool) -> BatchFunction:
        source = self.program.body
        body = functools.cache(lambda: cpu_rewrites.apply(source) if target.is_tuned else source)
        guarded = functools.cache(lambda: guards.apply(body()))

        def on_batch(batch: Sequence[Array], body_consts: Sequence[Array]) -> list[Array]:
            def on_item(jaxpr: Jaxpr, item: Sequence[Array]) -> list[Array]:
                return jax.core.eval_jaxpr(jaxpr, (), *item, *body_consts)

            if len(batch[0]) > 1:
                return jax.vmap(functools.partial(on_item, guarded()))(batch)
            # Without vmap, branches stay branches and callbacks need no batching rule.
            item = [jax.lax.squeeze(x, (0,)) for x in batch]
            results = on_item(guarded() if may_be_transformed else body(), item)
            return [jax.lax.expand_dims(y, (0,)) for y in results]

        return on_batch


def compile_seconds(cost: Cost) -> float:
    """Estimate how long XLA takes to compile a program."""
    expanded = cost.primitives & {*HIDDEN_LOOPS, "random_bits"}
    samplers = cost.primitives & {"random_gamma", "random_poisson"}
    return 0.06 + 0.002 * cost.num_equations + 0.3 * len(expanded) + 0.7 * len(samplers)


def item_seconds(cost: Cost, count: int, moved_bytes: int = 0) -> float:
    """Estimate how long XLA's code takes for each item of a batch of `count`."""
    is_scalar = count * cost.largest_intermediate < 256  # too little to fill its vectors
    work = cost.work * (1 if not cost.launches else 6 if is_scalar else 2)
    return (work + moved_bytes / 2) * 3e-10
