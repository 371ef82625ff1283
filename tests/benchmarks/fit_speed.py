"""`fit_many` and `bootstrap` beside their peers, and the memory of a million fits.

Each figure is from a fresh process. It needs ../shared, optimistix and iminuit.
"""

import importlib
import json
import sys

import costs
import harness
import jax
import numpy as np
import workloads
from scipy import stats

import jaxrig

sys.path.insert(0, str(workloads.SHARED))
problems = importlib.import_module("problems")

SPECTRA = 65_536
# The peers' time is in proportion to the number of spectra, so a part shows it.
PEER_SPECTRA = {"optimistix": 8192, "iminuit": 1024}


def fit_many(counts):
    return jaxrig.fit_many(
        problems.spectrum, problems.ENERGY, counts, problems.TRUTH, likelihood="poisson"
    )


def with_jaxrig():
    jaxrig.configure(cache_dir="off")
    counts = problems.spectra(SPECTRA)
    return lambda: fit_many(counts).params


def with_optimistix():
    jax.config.update("jax_enable_x64", True)
    fit_one, counts = problems.solver_fits(PEER_SPECTRA["optimistix"])
    fit_all = jax.jit(lambda counts: jax.lax.map(fit_one, counts))
    return lambda: fit_all(counts)


def with_iminuit():
    from iminuit import Minuit

    def fit_one(counts):
        def nll(p):
            rate = problems.spectrum(p, problems.ENERGY, np)
            return np.sum(rate - counts * np.log(rate))

        minuit = Minuit(nll, problems.TRUTH)
        minuit.errordef = Minuit.LIKELIHOOD
        return np.array(minuit.migrad().values)

    counts = problems.spectra(PEER_SPECTRA["iminuit"])
    return lambda: np.array([fit_one(row) for row in counts])


def speed(name):
    run = globals()[f"with_{name}"]()
    first, _ = harness.timed(run)
    warm, params = harness.timed(run, repeats=3)
    return {
        "first": first,
        "each": warm / len(params),
        "params": np.asarray(params)[:1024].tolist(),
    }


def memory():
    """The peak, less the input and the output. So it counts Python, JAX and the compiler."""
    jaxrig.configure(cache_dir="off")
    counts = np.empty((1_000_000, len(problems.ENERGY)))
    for seed, part in enumerate(np.split(counts, 100)):
        part[:] = problems.spectra(len(part), seed)
    seconds, fits = harness.timed(lambda: fit_many(counts))
    held = (counts.nbytes + sum(x.nbytes for x in jax.tree.leaves(fits))) / 1e6
    return (
        f"{int(fits.converged.sum()):,} of a million spectra converged in {seconds:.1f} s, with "
        f"{costs.peak_megabytes() - held:.0f} MB beyond the {held:.0f} MB of input and output."
    )


def bootstrap():
    jaxrig.configure(cache_dir="off")
    data = np.random.default_rng(0).exponential(size=1000)

    def ours():
        return jaxrig.bootstrap(jax.numpy.std, data, n=9999, key=0).interval(0.95, "bca")

    def theirs():
        return tuple(stats.bootstrap((data,), np.std, rng=0).confidence_interval)

    first, _ = harness.timed(ours)
    warm, peer = (harness.timed(call, repeats=3)[0] for call in (ours, theirs))
    return (
        f"A BCa interval of the sd of 1,000 values, from 9,999 replicates: {first:.2f} s at first "
        f"and {warm:.3f} s warm. scipy.stats.bootstrap takes {peer:.3f} s."
    )


def main():
    found = {
        name: harness.in_fresh_process(__file__, "speed", name)
        for name in ("jaxrig", *PEER_SPECTRA)
    }
    ours = found["jaxrig"]
    print(f"JAX {jax.__version__}")
    harness.print_header("solver", "first call, s", "warm, us a fit", "ratio", "differs by")
    for name, its in found.items():
        difference = float(np.abs(np.subtract(its["params"], ours["params"])).max())
        ratio = its["each"] / ours["each"]
        harness.print_row(name, its["first"], its["each"] * 1e6, ratio, difference)
    for measure in ("memory", "bootstrap"):
        print(f"\n{harness.in_fresh_process(__file__, measure)}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
