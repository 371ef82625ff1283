"""Many fits and large ones beside their peers, and their memory.

Each figure is from a fresh process. It needs ../shared and the peers. With `--release`,
the source tree of an earlier jaxrig is a peer too.
"""

import argparse
import functools
import json
import statistics
import sys

import costs
import harness
import jax
import numpy as np
from scipy import optimize
from workloads import fits

import jaxrig

problems = fits.problems()

SIZES = {"spectra": 2**16, "spots": 2**16, "bounded_peaks": 2**16, "rough_starts": 2**16}
SIZES |= {"decays": 2**16, "stars": 2**13, "three_lines": 2**13, "six_lines": 2**12}
SIZES |= {"one_peak": 10**6, "linear": 1000}
CALLS = "first", "warm"
PEERS = {
    "spectra": ("optimistix", "iminuit"),
    "bounded_peaks": ("curve_fit", "lmfit"),
    "rough_starts": ("curve_fit", "lmfit"),
    "decays": ("curve_fit", "lmfit"),
    "one_peak": ("curve_fit", "lmfit"),
    "linear": ("curve_fit", "trf"),
}
# The peers' time is in proportion to the number of sets, so a part shows it.
PEER_SETS = {"optimistix": 8192, "iminuit": 1024, "curve_fit": 1024, "lmfit": 1024}


def with_jaxrig(workload):
    jaxrig.configure(cache_dir="off")
    given, options = getattr(fits, workload)(SIZES[workload])
    fit = jaxrig.fit_many if given[2].ndim > 1 else jaxrig.fit
    return lambda: fit(*given, **options).params


def set_by_set(workload, peer, fit_one):
    """A loop over the first sets, or the one fit of a workload that has no sets."""
    size = SIZES[workload]
    (model, x, y, start), options = getattr(fits, workload)(size)
    bounds = options.get("bounds", (-np.inf, np.inf))

    def fit(y, start):
        try:
            return fit_one(lambda p: model(p, x, np), x, bounds, y, start)
        except (RuntimeError, ValueError):  # it ran out of steps, or met a NaN
            return np.full_like(start, np.nan)

    if y.ndim == 1:
        return lambda: fit(y, start)
    starts = np.broadcast_to(start, (size, start.shape[-1]))
    return lambda: np.array([fit(y[i], starts[i]) for i in range(PEER_SETS[peer])])


def with_curve_fit(workload, method=None):
    """It is given the Jacobian where that is the design matrix."""
    jac = (lambda design, *_: design) if workload == "linear" else None

    def fit_one(curve, x, bounds, y, start):
        options = {"bounds": bounds, "jac": jac, "method": method}
        return optimize.curve_fit(lambda _, *p: curve(p), x, y, start, **options)[0]

    return set_by_set(workload, "curve_fit", fit_one)


def with_lmfit(workload):
    import lmfit

    def values(params):
        return np.array([parameter.value for parameter in params.values()])

    def fit_one(curve, _, bounds, y, start):
        params = lmfit.Parameters()
        for i, (value, low, high) in enumerate(np.broadcast(start, *bounds)):
            params.add(f"p{i}", value, min=low, max=high)
        return values(lmfit.minimize(lambda p: curve(values(p)) - y, params).params)

    return set_by_set(workload, "lmfit", fit_one)


def with_trf(workload):
    return with_curve_fit(workload, "trf")


def with_optimistix(_):
    jax.config.update("jax_enable_x64", True)
    fit_one, counts = problems.solver_fits(PEER_SETS["optimistix"])
    fit_all = jax.jit(lambda counts: jax.lax.map(fit_one, counts))
    return lambda: fit_all(counts)


def with_iminuit(_):
    from iminuit import Minuit

    def fit_one(counts):
        def nll(p):
            rate = problems.spectrum(p, problems.ENERGY, np)
            return np.sum(rate - counts * np.log(rate))

        minuit = Minuit(nll, problems.TRUTH)
        minuit.errordef = Minuit.LIKELIHOOD
        return np.array(minuit.migrad().values)

    counts = problems.spectra(PEER_SETS["iminuit"])
    return lambda: np.array([fit_one(row) for row in counts])


def speed(workload, solver):
    run = globals()[f"with_{solver}"](workload)
    first, _ = harness.timed(run)
    warm, params = harness.timed(run, repeats=3)
    scale = SIZES[workload] / len(params) if np.ndim(params) > 1 else 1
    first += (scale - 1) * warm
    return {"first": first, "warm": scale * warm, "params": np.asarray(params)[:1024].tolist()}


def leak():
    """A new function, with a new array in it, at every call."""
    jaxrig.configure(cache_dir="off")
    (model, x, y, start), _ = fits.one_peak(50)

    def peak_after(count):
        for gain in np.linspace(1, 2, count):
            jaxrig.fit(
                functools.partial(lambda g, p, x: g * model(p, x), gain + 0 * x), x, y, start
            )
        return costs.peak_megabytes()

    before, (seconds, after) = peak_after(200), harness.timed(lambda: peak_after(5000))
    return "5,000 small fits took {:.1f} ms each, and {:.0f} MB more.", seconds / 5, after - before


def memory():
    """The peak, less the input and the output. So it counts Python, JAX and the compiler."""
    jaxrig.configure(cache_dir="off")
    counts = np.empty((1_000_000, len(problems.ENERGY)))
    for seed, part in enumerate(np.split(counts, 100)):
        part[:] = problems.spectra(len(part), seed)
    given = problems.spectrum, problems.ENERGY, counts, problems.TRUTH
    seconds, best = harness.timed(lambda: jaxrig.fit_many(*given, likelihood="poisson"))
    held = (counts.nbytes + sum(x.nbytes for x in jax.tree.leaves(best))) / 1e6
    template = (
        "{:,} of a million spectra converged in {:.1f} s, with {:.0f} MB beyond the {:.0f} MB of "
        "input and output."
    )
    return template, int(best.converged.sum()), seconds, costs.peak_megabytes() - held, held


def compare(workload, peers, release, rounds):
    measure = functools.partial(harness.in_fresh_process, __file__, "speed", workload)
    names = "jaxrig", *peers
    solvers = {name: functools.partial(measure, name) for name in names}
    if release:
        solvers["release"] = functools.partial(measure, "jaxrig", PYTHONPATH=release)
    found = [{name: run() for name, run in solvers.items()} for _ in range(rounds)]
    for name in solvers:
        times = [statistics.median(x[name][call] for x in found) for call in CALLS]
        ratios = [
            statistics.median(x[name][call] / x["jaxrig"][call] for x in found) for call in CALLS
        ]
        difference = np.subtract(found[0][name]["params"], found[0]["jaxrig"]["params"])
        typical = float(np.nanquantile(abs(difference), 0.99))  # a fit that fails may end anywhere
        harness.print_row(workload, name, *times, *ratios, typical)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"some of {', '.join(SIZES)}")
    parser.add_argument("--release", help="the src folder of an earlier jaxrig")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--rounds", type=int, default=harness.ROUNDS)
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__}")
    titles = "first call, s", "warm, s", "first, ratio", "warm, ratio", "99% within"
    harness.print_header("workload", "solver", *titles)
    for workload in arguments.workloads or SIZES:
        peers = () if arguments.alone else PEERS.get(workload, ())
        compare(workload, peers, arguments.release, arguments.rounds)
    for measure in () if arguments.workloads else ("memory", "leak"):
        print(f"\n{harness.in_words(__file__, measure)}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
