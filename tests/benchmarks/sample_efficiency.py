"""What a posterior costs in gradients and in seconds, with jaxrig, NumPyro's warm-up and nutpie.

    python tests/benchmarks/sample_efficiency.py [posterior ...]

The figure is the least bulk ESS of the sampled sites, for 4 chains of 1,000 + 1,000 steps in
float64. Per gradient it is a geometric mean over seeds, and per second a median. Gradients and
seconds include the warm-up, and the seconds are those of a whole call once it has been compiled.
Divergences are the mean of a run.
"""

import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from harness import in_fresh_process, print_header, print_row

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "shared"))

SEEDS = {"funnel": 200, "hierarchical": 4, "gaussian": 3}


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


def with_jaxrig(model, data, adaptation="auto"):
    import jaxrig

    def run(seed, draws=1000):
        found = jaxrig.sample(model, kwargs=data, key=seed, draws=draws, adaptation=adaptation)
        return found.samples, found.latent, found.gradients, found.divergences

    run(0, draws=1)
    return run


def with_numpyro(model, data):
    return with_jaxrig(model, data, "numpyro")


def with_nutpie(model, data):
    """It takes no NumPyro model, so it calls the jitted log density, as it does for PyMC's JAX."""
    import jax
    import nutpie
    from jax.flatten_util import ravel_pytree
    from numpyro.infer.util import initialize_model
    from nutpie.compiled_pyfunc import from_pyfunc

    start, potential, constrain, _ = initialize_model(jax.random.key(0), model, model_kwargs=data)
    flat, unravel = ravel_pytree(start.z)
    density = jax.jit(jax.value_and_grad(lambda z: -potential(unravel(z))))
    constrain_all = jax.jit(jax.vmap(jax.vmap(lambda z: constrain(unravel(z)))))

    def logp(z):
        value, gradient = density(z)
        return float(value), np.asarray(gradient)

    def keep(z):
        return {"z": z}

    types = [np.dtype(float)], [flat.shape], ["z"]
    compiled = from_pyfunc(flat.size, lambda: logp, lambda *_: keep, *types)

    def run(seed):
        options = {"chains": 4, "tune": 1000, "draws": 1000, "adaptation": "low_rank"}
        trace = nutpie.sample(compiled, seed=seed + 1, progress_bar=False, **options)
        samples = jax.device_get(constrain_all(trace.posterior["z"].values))
        steps = trace.warmup_sample_stats["n_steps"].sum() + trace.sample_stats["n_steps"].sum()
        divergences = trace.sample_stats["diverging"].sum()
        return samples, list(start.z), int(steps), int(divergences)

    logp(np.asarray(flat))
    constrain_all(np.zeros((4, 1000, flat.size)))
    return run


def measure(name, sampler):
    import jaxrig
    from jaxrig._sampling import mixing

    jaxrig.configure()
    if name in OWN:
        model, data = OWN[name](), {}
    else:
        import problems

        reference = problems.posterior(name)
        model, data = reference.model, reference.data
    run, runs = globals()[f"with_{sampler}"](model, data), []
    for seed in range(SEEDS.get(name, 10)):
        started = time.perf_counter()
        samples, latent, gradients, divergences = run(seed)
        seconds = time.perf_counter() - started
        sites = map(samples.get, latent)
        elements = (np.moveaxis(x.reshape(*x.shape[:2], -1), -1, 0) for x in sites)
        ess = min(mixing.measure(x)["ess_bulk"].min() for x in elements)
        error = np.nan if name in OWN else reference.worst_error(samples)
        runs.append((1000 * ess / gradients, ess / seconds, divergences, error))
    per_gradient, per_second, divergences, errors = np.transpose(runs)
    typical = np.exp(np.log(per_gradient).mean()), np.median(per_second)
    return [*typical, divergences.mean(), errors.max()]


def main(names):
    import problems

    titles = ("ESS per 1,000 gradients", "ESS per second", "divergences", "worst mean, sd")
    print_header("posterior", "sampler", *titles)
    for name in names or (*problems.POSTERIORS, *OWN):
        for sampler in ("jaxrig", "numpyro", *(() if name in OWN else ("nutpie",))):
            print_row(name, sampler, *in_fresh_process(__file__, name, sampler))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        warnings.simplefilter("ignore")
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        sys.dont_write_bytecode = True
        main(sys.argv[1:])
