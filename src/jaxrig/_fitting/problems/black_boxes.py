"""The problems whose function is a black box, as the host solves them.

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
from jaxrig._fitting.solver.conclusions import Survey
from jaxrig._fitting.solver.hessians import Derivatives
from jaxrig._fitting.solver.search import SLIGHT, Expansion, Refinement, Search
from jaxrig._parallel.inputs import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class BlackBoxRegression(Regression):
    """The fit of a black-box model, which skips the differences at a trial sure to be rejected."""

    def expand(
        self, run: Runner, search: Search, survey: Survey
    ) -> tuple[Expansion, Refinement | None]:
        return self._expand_at(run, search.trial, survey, False, search.here), None

    def _expand_at(
        self, run: Runner, free: Array, survey: Survey, is_last: bool, here: Any = None
    ) -> Expansion:
        assert isinstance(run, OnHost)
        box, layout, dtype = self.box, self.layout, self.layout.vector_type.dtype
        assert box is not None
        no_slopes = np.zeros((len(layout.free), *self.data_layout.shape), dtype)
        # Without the model, all black boxes share one routine.
        data: Any = vars(self) | dict.fromkeys(("model", "linearised", "x"))
        given = Regression(**data), free, survey, np.bool_(is_last)

        def evaluate(free: Array, start: Array, x: Any) -> tuple[Array, Array]:
            (precise,) = box.value(layout.put_free(free, start), x)
            return precise, precise.astype(dtype)

        def differentiate(inputs: Any, bounds: Any, mean: Array, trial: Any, last: Any) -> Array:
            is_worse = last and trial[0] > last[0] + SLIGHT * last[1] + 100 * last[2]
            if is_worse or not np.isfinite(trial[0]):
                return no_slopes + np.nan
            return box.slopes(layout.put_free(*inputs[:2]), inputs[2], bounds, mean).astype(dtype)

        precise, mean = run.by_row(evaluate, *(inputs := (free, self.start, self.x)))
        trial = run(_expansion, *given, mean, no_slopes)
        deviances = [x and (x.deviance, x.unit, x.rounding) for x in (trial, here)]
        slopes = run.by_row(differentiate, inputs, self.bounds, precise, *deviances)
        return run(_expansion, *given, mean, slopes)


def _expansion(
    problem: Regression, free: Array, survey: Survey, is_last: Array, mean: Array, slopes: Array
) -> Expansion:
    margin = problem.margin(survey, is_last)
    sums = problem.sums(free, margin, lambda _: (mean, list(slopes)), mends=False)
    return problem.expansion_of(sums, survey)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class BlackBoxObjective(Objective):
    def expand(self, run: Runner, search: Search, survey: Survey) -> tuple[Expansion, Refinement]:
        assert isinstance(run, OnHost)
        assert search.refinement is not None
        box, layout = self.box, self.layout
        assert box is not None

        def differentiate(free: Array, start: Array, *rest: Any) -> Derivatives:
            found = box.derivatives(layout.put_free(free, start), *rest)
            return Derivatives(*found, box.dtype.type(box.noise.least_accurate_eigenvalue))  # type: ignore[call-arg]

        inputs = search.trial, self.start, self.arguments, self.bounds, search.refinement.basis
        found = run.by_row(differentiate, *inputs)
        return run(hessians.expand, found, search, survey.bounds, survey.noise)
