"""Problems whose curvature is the Hessian."""

import abc

import jax
import jax.numpy as jnp

from jaxrig._compile import routines
from jaxrig._compile.runners import Runner
from jaxrig._fitting.problems import derivatives
from jaxrig._fitting.problems.problem import Problem
from jaxrig._fitting.solver import conclusions, hessians
from jaxrig._fitting.solver.conclusions import Solution, Survey
from jaxrig._fitting.solver.hessians import Derivatives
from jaxrig._fitting.solver.quadratics import Orthogonal
from jaxrig._fitting.solver.search import Expansion, Refinement, Search, begin
from jaxrig._parallel.inputs import Array, PyTree


class NewtonProblem(Problem):
    @abc.abstractmethod
    def _derivatives(self, free: jax.Array, basis: jax.Array) -> PyTree:
        """Half the deviance, its gradient, and its Hessian times `basis` or `None`."""

    def begin(self, start: Array) -> Search:
        return begin(start, Orthogonal, has_hessian=True)

    def expand(self, run: Runner, search: Search, survey: Survey) -> tuple[Expansion, Refinement]:
        found = run(NewtonProblem._with_hessian, self, search.trial, search.refinement)
        return run(hessians.expand, found, search, survey.bounds, survey.noise)

    def conclude(self, run: Runner, search: Search, survey: Survey) -> Solution:
        is_contradicted = run(NewtonProblem._is_contradicted, self, search)
        return run(conclusions.by_hessian, search, is_contradicted, survey)

    def _with_hessian(self, free: jax.Array, refinement: Refinement) -> Derivatives:
        value, gradient, product = self._derivatives(free, refinement.basis)
        eps = jnp.finfo(free.dtype).eps
        if product is not None:
            least_accurate = box.noise.least_accurate_eigenvalue if (box := self.box) else eps**0.4
            return Derivatives(value, gradient, product, jnp.asarray(least_accurate, free.dtype))
        product = derivatives.hessian_by_differences(
            lambda free: self._derivatives(free, refinement.basis)[1],
            *(free, refinement.basis, self.free_bounds, hessians.unit_of(value, refinement)),
        )
        return Derivatives(value, gradient, product, eps**0.25)

    @routines.compact
    def _is_contradicted(self, search: Search) -> Array:
        return hessians.is_contradicted(search, self.deviance, self.free_bounds)
