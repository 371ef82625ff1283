"""The jobs in narrow_format_1 and narrow_stable_format_1. Never write those folders anew.

Release 0fce20a wrote them with JAX 0.12.2, and left the int32 groups as they were. The first chain
is chaotic. The second has wide noise, so that it repeats on another JAX.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist

import jaxrig

GROUPS = np.array([0, 1, 1, 0], np.int32)


def model(group, y):
    level = numpyro.sample("level", dist.Normal().expand([2]))
    numpyro.sample("y", dist.Normal(level[group]), obs=y)


def stable_model(group, y):
    level = numpyro.sample("level", dist.Normal().expand([2]))
    numpyro.sample("y", dist.Normal(level[group], 4), obs=y)


def run(folder, model=model):
    given = GROUPS, np.array([1.0, 2, 3, 0])
    return jaxrig.sample(model, given, key=0, chains=1, warmup=0, draws=32, checkpoint=folder)
