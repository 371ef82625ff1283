"""What a posterior costs in gradients and in seconds, with jaxrig's adaptation and with NumPyro's.

    python tests/benchmarks/sample_efficiency.py [posterior ...]

The figure is the least bulk ESS of the sampled sites, for 4 chains of 1,000 + 1,000 steps in
float64, as a geometric mean over seeds. Gradients and seconds include the warm-up, and the seconds
are those of a whole call once it has been compiled. Divergences are the mean of a run.
"""

import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from harness import in_fresh_process, print_header, print_row

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "shared"))

SEEDS = {"funnel": 200, "hierarchical": 4, "gaussian": 2}


def hierarchical(groups=300):
    import numpyro
    import numpyro.distributions as dist

    rng = np.random.default_rng(0)
    group, x = rng.integers(0, groups, 5 * groups), rng.normal(1, 1, 5 * groups)
    y = rng.normal(1 + rng.normal(0, 0.7, groups)[group] + x / 2)

    def model():
        mean, slope = (numpyro.sample(name, dist.Normal(0, 5)) for name in ("mean", "slope"))
        spread, noise = (numpyro.sample(name, dist.HalfNormal(2)) for name in ("spread", "noise"))
        level = mean + spread * numpyro.sample("offset", dist.Normal().expand([groups]))
        numpyro.sample("y", dist.Normal(level[group] + slope * x, noise), obs=y)

    return model


def funnel():
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    def model():
        scale = jnp.exp(numpyro.sample("v", dist.Normal(0, 3)) / 2)
        numpyro.sample("x", dist.Normal(0, scale).expand([9]))

    return model


def gaussian():
    import numpyro
    import numpyro.distributions as dist

    scales = np.random.default_rng(0).lognormal(size=5000)
    return lambda: numpyro.sample("x", dist.Normal(0, scales))


OWN = {make.__name__: make for make in (hierarchical, funnel, gaussian)}


def measure(name, adaptation):
    import jaxrig

    jaxrig.configure()
    if name in OWN:
        model, data, worst_error = OWN[name](), {}, lambda _: np.nan
    else:
        import problems

        reference = problems.posterior(name)
        model, data, worst_error = reference.model, reference.data, reference.worst_error
    jaxrig.sample(model, kwargs=data, key=0, draws=1, adaptation=adaptation)
    runs = []
    for seed in range(SEEDS.get(name, 10)):
        started = time.perf_counter()
        found = jaxrig.sample(model, kwargs=data, key=seed, adaptation=adaptation)
        seconds = time.perf_counter() - started
        ess = min(x["ess_bulk"].min() for x in found.summary(found.latent).values())
        error = worst_error(found.samples)
        runs.append((1000 * ess / found.gradients, ess / seconds, found.divergences, error))
    runs = np.array(runs)
    return [*np.exp(np.log(runs[:, :2]).mean(axis=0)), runs[:, 2].mean(), runs[:, 3].max()]


def main(names):
    import problems

    titles = ("ESS per 1,000 gradients", "ESS per second", "divergences", "worst mean, sd")
    print_header("posterior", *(x for title in titles for x in (title, "NumPyro's")))
    for name in names or (*problems.POSTERIORS, *OWN):
        ours, theirs = (in_fresh_process(__file__, name, way) for way in ("auto", "numpyro"))
        print_row(name, *(x for pair in zip(ours, theirs, strict=True) for x in pair))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        warnings.simplefilter("ignore")
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        sys.dont_write_bytecode = True
        main(sys.argv[1:])
