"""`sample` on five posteriordb posteriors: its first call, one after an edit, and warm ones.

Each run has 4 chains of 1,000 + 1,000 steps in float64, and each round a fresh process with empty
caches. The edit adds a site. The warm figure is the least bulk ESS over the seconds of a whole call,
as a median over seeds. A ratio above 1 means that jaxrig is faster. NumPyro's `MCMC` compiles at
every call, so only its first is timed. nutpie runs PyMC's Numba code, with its low-rank adaptation.
"""

import argparse
import functools
import json
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from harness import ROUNDS, in_fresh_process, print_header, print_row

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "shared"))

SEEDS = range(1, 21)


def least_ess(samples):
    from jaxrig._sampling.analysis import mixing

    elements = (np.moveaxis(x.reshape(*x.shape[:2], -1), -1, 0) for x in samples)
    return min(mixing.measure(x)["ess_bulk"].min() for x in elements)


def with_jaxrig(name, posterior):
    import numpyro

    import jaxrig

    def edited(**data):
        posterior.model(**data)
        numpyro.sample("added", numpyro.distributions.Normal())

    def run(model, seed):
        found = jaxrig.sample(model, kwargs=posterior.data, key=seed)
        return [found.samples[site] for site in found.latent]

    warm = functools.partial(run, posterior.model)
    return functools.partial(warm, 0), functools.partial(run, edited, 0), warm


def with_numpyro(name, posterior):
    import jax
    from numpyro.infer import MCMC, NUTS

    def first():
        mcmc = MCMC(
            NUTS(posterior.model),
            num_warmup=1000,
            num_samples=1000,
            num_chains=4,
            progress_bar=False,
        )
        mcmc.run(jax.random.key(0), **posterior.data)
        jax.block_until_ready(mcmc.get_samples())

    return first, None, None


def with_nutpie(name, posterior):
    import nutpie
    import pymc
    from workloads import pymc_models

    @functools.cache
    def compiled():
        with pymc.Model() as model:
            getattr(pymc_models, name)(**posterior.data)
        return nutpie.compile_pymc_model(model), [x.name for x in model.free_RVs]

    def run(seed):
        options = {"chains": 4, "tune": 1000, "draws": 1000, "adaptation": "low_rank"}
        trace = nutpie.sample(compiled()[0], seed=seed + 1, progress_bar=False, **options)
        return [trace.posterior[site].values for site in compiled()[1]]

    return functools.partial(run, 0), None, run


def seconds_of(call, *args):
    started = time.perf_counter()
    result = call(*args)
    return time.perf_counter() - started, result


def measure(name, sampler, cache):
    """The seconds of a first call, of one after an edit, and of a warm effective draw."""
    import jaxrig

    jaxrig.configure(cache_dir=cache)
    import problems

    first, edited, warm = globals()[f"with_{sampler}"](name, problems.posterior(name))
    first = seconds_of(first)[0]
    runs = [seconds_of(warm, seed) for seed in SEEDS] if warm else []
    each = [seconds / least_ess(samples) for seconds, samples in runs]
    return first, seconds_of(edited)[0] if edited else np.nan, statistics.median(each or [np.nan])


def one_round(name, sampler, **variables):
    with tempfile.TemporaryDirectory() as cache:
        caches = {"NUMBA_CACHE_DIR": cache, "PYTENSOR_FLAGS": f"base_compiledir={cache}"}
        return in_fresh_process(__file__, name, sampler, cache, **caches, **variables)


def main():
    import problems

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=problems.POSTERIORS)
    parser.add_argument("--release", help="the src folder of an earlier jaxrig, as one more peer")
    parser.add_argument("--peer-rounds", type=int, default=ROUNDS, help="of NumPyro and nutpie")
    arguments = parser.parse_args()
    samplers = {"jaxrig": ("jaxrig", ROUNDS, {})}
    samplers |= {name: (name.lower(), arguments.peer_rounds, {}) for name in ("NumPyro", "nutpie")}
    if arguments.release:
        samplers["release"] = "jaxrig", ROUNDS, {"PYTHONPATH": arguments.release}
    print_header("posterior", "sampler", "first call", "after an edit", "effective draws")
    ratios = {peer: [] for peer in samplers if peer != "jaxrig"}
    for name in arguments.names:
        times = {
            label: np.median([one_round(name, sampler, **path) for _ in range(rounds)], axis=0)
            for label, (sampler, rounds, path) in samplers.items()
        }
        first, edit, each = ours = times["jaxrig"]
        print_row(name, "jaxrig", f"{first:.2f} s", f"{edit:.2f} s", f"{1 / each:,.0f} a second")
        for peer, found in ratios.items():
            found.append(times[peer] / ours)
            print_row(name, peer, *found[-1].tolist())
    for peer, found in ratios.items():
        print_row("geometric mean", peer, *np.exp(np.log(found).mean(axis=0)).tolist())


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        warnings.simplefilter("ignore")
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        sys.dont_write_bytecode = True
        main()
