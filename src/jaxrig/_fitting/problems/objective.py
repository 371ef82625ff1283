"""The problem of `minimize`: any negative log-likelihood."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting.inputs.bad_values import BadValues
from jaxrig._fitting.models import callbacks
from jaxrig._fitting.problems.newton import NewtonProblem
from jaxrig._jaxpr.cost import Cost
from jaxrig._parallel.frozen import Frozen
from jaxrig._parallel.traced.layout import Sharded
from jaxrig._support.type_aliases import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Objective(NewtonProblem):
    """The minimisation of `nll(params, *data, *args)`."""

    nll: Frozen
    differentiated: Frozen
    """The value of `nll` and its derivatives, from `derivatives.of_objective`."""
    args: tuple[Any, ...]
    data: tuple[Any, ...] = ()
    """In `minimize_many`, the data of one set, which come before `args`."""

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *self.data, *self.args

    @property
    def function(self) -> Frozen:
        return self.nll

    @property
    def cost(self) -> Cost:
        return self.differentiated.computation.cost

    def refuse_nans(self) -> None:
        """Raise if `args` hold a NaN. Call it only after a failure, since `nll` may skip NaNs."""
        args = jax.tree.map(
            lambda x: x.gather() if isinstance(x, Sharded) else x,
            self.args,
            is_leaf=lambda x: isinstance(x, Sharded),
        )
        for path, leaf in jax.tree.leaves_with_path(args):
            if isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact):
                name, advice = f"args{jax.tree_util.keystr(path)}", "Correct it, or leave it out."
                BadValues(name, leaf, np.isnan(np.asarray(leaf)), advice).refuse()

    def _derivatives(self, free: jax.Array, basis: jax.Array) -> PyTree:
        values = self.whole(free, self.start)
        if box := self.box:
            return box.differentiate(values, self.arguments, self.bounds, basis)
        return callbacks.with_nan_on_error(self.differentiated)(
            self.nll, values, self.arguments, basis
        )

    def deviance_terms_and_slopes(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        basis: Any = None if self.box else jnp.eye(len(free), dtype=free.dtype)
        value, gradient, _ = self._derivatives(free, basis)
        return 2 * value, 2 * gradient

    def deviance(self, free: jax.Array) -> jax.Array:
        value: jax.Array = callbacks.with_nan_on_error(self.nll)(self.params(free), *self.arguments)
        return 2 * value
