"""The jobs whose checkpoints are in checkpoint_format_1. Never write those folders anew.

Release 66ee4c1 wrote them with JAX 0.12.2, and saved the first `SAVED` items of each. The data are
rounded, so that they have the same bits on any machine.
"""

import jax.numpy as jnp
import numpy as np

import jaxrig

COUNT, SAVED = 40, 30
T = np.arange(24) / 4
EFFICIENCY = 1 - T / 32
WOBBLE = np.sin(np.arange(COUNT * len(T)) ** 2).reshape(COUNT, -1)
COUNTS = np.round(60 * np.exp(-T / 2) * (1 + WOBBLE / 5) + 3)
START = {"height": 40.0, "life": 1.0, "floor": 1.0}


def decay(p, t):
    return p["height"] * jnp.exp(-t / p["life"]) * EFFICIENCY + p["floor"]


def fit(counts, model):
    return jaxrig.fit(model, T, counts, START, likelihood="poisson", bounds=(0, None))


def fit_many(folder, model=decay, counts=COUNTS, start=START, bounds=(0, None)):
    options = {"likelihood": "poisson", "bounds": bounds, "checkpoint": folder}
    return jaxrig.fit_many(model, T, counts, start, **options).params


def fit_many_from_a_fit(folder, model=decay):
    return fit_many(folder, model, start=fit(COUNTS[0], model).params)


def parametric(folder, model=decay, key=1):
    return fit(COUNTS[0], model).bootstrap(COUNT, key=key, checkpoint=folder).replicates


def pairs(folder, model=decay):
    return (
        fit(COUNTS[0], model).bootstrap(COUNT, key=1, method="pairs", checkpoint=folder).replicates
    )


def statistic(folder, model=decay):
    def weighted_mean(data, floor):
        return {"life": jnp.mean(data * model(START, T)) - floor}

    found = jaxrig.bootstrap(weighted_mean, COUNTS[0], n=COUNT, key=1, args=(3,), checkpoint=folder)
    return found.replicates


def statistic_that_fits(folder, model=decay):
    def refit(data):
        return jaxrig.fit(lambda p, t: model(p, T)[t], *data, START, likelihood="poisson")

    data = np.arange(len(T)), COUNTS[0]
    return jaxrig.bootstrap(refit, data, n=COUNT, key=1, checkpoint=folder).replicates


def map_of_fit(folder, model=decay):
    return jaxrig.map(lambda counts: fit(counts, model), COUNTS, checkpoint=folder).params


JOBS = (
    fit_many,
    fit_many_from_a_fit,
    parametric,
    pairs,
    statistic,
    statistic_that_fits,
    map_of_fit,
)
