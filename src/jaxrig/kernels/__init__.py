"""Likelihoods that run as Triton kernels on a GPU, and through XLA everywhere else."""

# `_fit_statistics`, `_glm` and `_normal_equations` each pass a kernel to `_define`. A call makes an
# `_instance` and binds the `_primitive`. When that is lowered, `_choice` picks Triton or XLA, for
# which `_trials` checks and times the candidates from `_tuning`.

from jaxrig.kernels._define import define
from jaxrig.kernels._fit_statistics import chi2, cstat
from jaxrig.kernels._glm import glm_loglike
from jaxrig.kernels._normal_equations import normal_equations
from jaxrig.kernels._targets import Target, target
from jaxrig.kernels._tuning import Size

__all__ = ["Size", "Target", "chi2", "cstat", "define", "glm_loglike", "normal_equations", "target"]
