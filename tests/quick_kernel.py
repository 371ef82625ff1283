"""A NumPyro kernel that compiles at once, for tests of what reaches a model."""

import dataclasses

import jax
from numpyro.infer.mcmc import MCMCKernel

import jaxrig


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Position:
    z: dict


class Still(MCMCKernel):
    """Its every draw is what the model returns."""

    sample_field = "z"

    def __init__(self, model):
        self.model = model

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        return Position({"x": self.model(*model_args, **model_kwargs)})

    def sample(self, state, model_args, model_kwargs):
        return state


OPTIONS = {"key": 0, "chains": 1, "warmup": 0, "draws": 1, "kernel": Still}


def sampled(model, *args, **kwargs):
    return jaxrig.sample(model, args, kwargs, **OPTIONS).samples["x"][0, 0]


def sampled_many(model, data, **options):
    return jaxrig.sample_many(model, data, **OPTIONS, **options).samples["x"][:, 0, 0]
