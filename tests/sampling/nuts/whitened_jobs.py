"""The jobs in whitened_jobs_format_1.zip. Never write that file anew.

Release 0fce20a wrote its two folders with JAX 0.12.2, and gave the draws in its draws.npz.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist

import jaxrig

Y = np.array([0.3, 1.9, 2.2, 0.8, 1.4])
SETS = np.array([Y, Y * np.nan, Y + 10])
OPTIONS = {"key": 7, "chains": 2, "warmup": 60, "draws": 20}


def model(y, width=10.0):
    scale = numpyro.sample("scale", dist.HalfNormal(2))
    levels = numpyro.sample("levels", dist.Normal(0, width).expand([2]))
    mean = numpyro.deterministic("mean", levels.mean())
    numpyro.sample("y", dist.Normal(mean, scale), obs=y)


def finished(folder, model=model, y=Y, **options):
    options = OPTIONS | {"init": {"scale": 1.0}} | options
    return jaxrig.sample(model, (y, 5.0), checkpoint=folder, **options)


def sets(folder, **options):
    return jaxrig.sample_many(model, SETS, checkpoint=folder, **OPTIONS | options)
