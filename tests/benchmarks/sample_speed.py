"""A whole script that samples a posteriordb posterior, against NumPyro's defaults.

    python tests/benchmarks/sample_speed.py [posterior ...]

Each time is that of a fresh process, imports included: 4 chains of 1,000 + 1,000 steps in float64,
and a summary. jaxrig's first run has an empty compile cache, and its second has what the first left.
NumPyro keeps no cache by default, so its runs are all alike.
"""

import functools
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path

from harness import in_fresh_process, medians, print_header, print_row

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "shared"))


def with_numpyro(name):
    import jax
    import numpyro
    import problems
    from numpyro.infer import MCMC, NUTS

    numpyro.enable_x64()
    posterior = problems.posterior(name)
    mcmc = MCMC(NUTS(posterior.model), num_warmup=1000, num_samples=1000, num_chains=4)
    mcmc.run(jax.random.key(0), **posterior.data)
    samples = jax.device_get(mcmc.get_samples(group_by_chain=True))
    numpyro.diagnostics.summary(samples)
    return posterior.worst_error(samples)


def with_jaxrig(name, cache):
    import problems

    import jaxrig

    jaxrig.configure(cache_dir=cache)
    posterior = problems.posterior(name)
    found = jaxrig.sample(posterior.model, kwargs=posterior.data, key=0)
    found.summary()
    return posterior.worst_error(found.samples)


def run_script(*words):
    started = time.perf_counter()
    error = in_fresh_process(__file__, *words)
    return time.perf_counter() - started, error


def one_round(name):
    with tempfile.TemporaryDirectory() as cache:
        theirs, their_error = run_script(name)
        first, error = run_script(name, cache)
        second, _ = run_script(name, cache)
    return theirs, first, theirs / first, second, theirs / second, their_error, error


def main(names):
    import problems

    print_header(
        "posterior",
        "NumPyro, s",
        "first run, s",
        "ratio",
        "second run, s",
        "ratio",
        "NumPyro's worst mean, sd",
        "jaxrig's",
    )
    for name in names or problems.POSTERIORS:
        print_row(name, *medians(functools.partial(one_round, name)))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        warnings.simplefilter("ignore")
        print(json.dumps((with_jaxrig if sys.argv[3:] else with_numpyro)(*sys.argv[2:])))
    else:
        sys.dont_write_bytecode = True
        main(sys.argv[1:])
