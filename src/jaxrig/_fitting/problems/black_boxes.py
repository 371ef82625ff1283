"""The problems whose function is a black box, in the form in which the host solves them.

The host calls the function itself, so nothing is compiled for it, and its errors pass unchanged.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrig._compile.runners import OnHost, Runner
from jaxrig._fitting.problems.objective import Objective
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.solver import hessians
from jaxrig._fitting.solver.hessians import Derivatives
from jaxrig._fitting.solver.state import NEGLIGIBLE_FALL, Expansion, Refinement, SearchState, Setup
from jaxrig._support.type_aliases import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class BlackBoxRegression(Regression):
    """The fit of a black-box model, which skips the differences at a trial sure to be rejected."""

    def expand(
        self, run: Runner, search: SearchState, setup: Setup
    ) -> tuple[Expansion, Refinement | None]:
        return self._expand_at(run, search.trial, setup, False, search.here), None

    def _expand_at(
        self, run: Runner, free: Array, setup: Setup, is_last: bool, here: Any = None
    ) -> Expansion:
        assert isinstance(run, OnHost)
        box, layout, dtype = self.box, self.layout, self.layout.vector_type.dtype
        assert box is not None
        no_slopes = np.zeros((len(layout.free), *self.data_layout.shape), dtype)
        # Without the model, all black boxes share one routine.
        data: Any = vars(self) | dict.fromkeys(("model", "linearised", "x"))
        given = Regression(**data), free, setup, np.bool_(is_last)

        def evaluate(free: Array, start: Array, x: Any) -> tuple[Array, Array]:
            (precise,) = box.value(layout.put_free(free, start), x)
            return precise, precise.astype(dtype)

        def differentiate(inputs: Any, bounds: Any, mean: Array, deviance: Any, last: Any) -> Array:
            is_worse = last and deviance > last[0] + NEGLIGIBLE_FALL * last[1] + 100 * last[2]
            if is_worse or not np.isfinite(deviance):
                return no_slopes + np.nan
            return box.slopes(layout.put_free(*inputs[:2]), inputs[2], bounds, mean).astype(dtype)

        precise, mean = run.by_row(evaluate, *(inputs := (free, self.start, self.x)))
        # Only the deviance is needed here, but a routine for that alone would have to be compiled.
        deviance = run(_expansion, *given, mean, no_slopes).deviance
        last = here and (here.deviance, here.unit, here.rounding)
        slopes = run.by_row(differentiate, inputs, self.bounds, precise, deviance, last)
        return run(_expansion, *given, mean, slopes)


def _expansion(
    problem: Regression, free: Array, setup: Setup, is_last: Array, mean: Array, slopes: Array
) -> Expansion:
    margin = problem.margin(setup, is_last)
    sums = problem.sums(free, margin, lambda _: (mean, list(slopes)), repairs=False)
    return problem.expansion_of(sums, setup)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class BlackBoxObjective(Objective):
    """The minimisation of a black box, whose derivatives are central differences on the host."""

    def expand(
        self, run: Runner, search: SearchState, setup: Setup
    ) -> tuple[Expansion, Refinement]:
        assert isinstance(run, OnHost)
        assert search.refinement is not None
        box, layout = self.box, self.layout
        assert box is not None

        def differentiate(free: Array, start: Array, *rest: Any) -> Derivatives:
            found = box.derivatives(layout.put_free(free, start), *rest)
            return Derivatives(*found, box.dtype.type(box.noise.least_accurate_eigenvalue))  # type: ignore[call-arg]

        inputs = search.trial, self.start, self.arguments, self.bounds, search.refinement.basis
        found = run.by_row(differentiate, *inputs)
        return run(hessians.expand, found, search, setup.bounds, setup.noise)
