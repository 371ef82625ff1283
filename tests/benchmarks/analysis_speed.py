"""How long one waits for a fit and what follows it, beside lmfit, iminuit and SciPy.

Each figure is from a fresh process with no compile cache, after `import` and `configure`. With
`--release`, the source tree of an earlier jaxrig is a peer too.
"""

import argparse
import functools
import json
import statistics
import sys

import harness
import jax
import jax.numpy as jnp
import numpy as np
from workloads import analyses

import jaxrig

X, SIGMA, REFITS = np.linspace(-5, 5, 160), 0.3, 1000
START = {"height": 8.0, "centre": 0.0, "width": 1.2, "floor": 0.5}


def peak(x, height, centre, width, floor, xp=np):
    return height * xp.exp(-0.5 * ((x - centre) / width) ** 2) + floor


def edited(x, height, centre, width, floor, xp=np):
    return height / (1 + ((x - centre) / width) ** 2) ** 2 + floor * xp.cos(x / 20)


Y = np.random.default_rng(0).normal(peak(X, 10, 0.5, 0.9, 1), SIGMA)


def with_jaxrig():
    jaxrig.configure(cache_dir="off")

    def fit(curve=peak, points=None):
        given = X[:points], Y[:points], START
        return jaxrig.fit(lambda p, x: curve(x, **p, xp=jnp), *given, sigma=SIGMA)

    def analysis():
        best = fit()
        best.band(X), [best.profile(name) for name in START], best.contour("height", "width")
        return best.bootstrap(REFITS, key=0).interval()

    def model(p, x):
        return peak(x, **p, xp=jnp)

    def warm():
        return jaxrig.fit(model, X, Y, START, sigma=SIGMA).params

    return analysis, lambda: fit(edited, -1).params, warm


def with_peers():
    import lmfit
    from iminuit import Minuit, cost
    from scipy import optimize

    def fit(curve=peak, points=None):
        model = lmfit.Model(curve, ["x"], list(START))
        return model.fit(Y[:points], x=X[:points], weights=1 / SIGMA, scale_covar=False, **START)

    def plain(x, height, centre, width, floor):
        return peak(x, height, centre, width, floor)

    def analysis():
        best = fit()
        best.eval_uncertainty()
        minuit = Minuit(cost.LeastSquares(X, Y, SIGMA, plain), **START).migrad().minos()
        minuit.mncontour("height", "width", size=100)
        toys = np.random.default_rng(0).normal(best.best_fit, SIGMA, (REFITS, len(X)))
        found = [optimize.curve_fit(plain, X, y, [*best.values.values()])[0] for y in toys]
        return np.quantile(found, [0.16, 0.84], axis=0)

    def residuals(params):
        return (peak(X, **params.valuesdict()) - Y) / SIGMA

    params = lmfit.create_params(**START)
    return (
        analysis,
        lambda: fit(edited, -1).chisqr,
        lambda: lmfit.minimize(residuals, params).chisqr,
    )


def session(solver):
    analysis, edit, warm = globals()[f"with_{solver}"]()
    calls = {
        "a whole analysis": (analysis, 1),
        "that analysis again": (analysis, 3),
        "a fit of an edited model, to a point fewer": (edit, 1),
        "a warm fit": (warm, 200),
    }
    return {name: harness.timed(*call)[0] for name, call in calls.items()}


def first_fit(solver):
    *_, fit = globals()[f"with_{solver}"]()
    return {"a first fit": harness.timed(fit)[0]}


def other(name):
    jaxrig.configure(cache_dir="off")
    call = getattr(analyses, name)()
    return {f"{name}, first": harness.timed(call)[0], f"{name}, warm": harness.timed(call, 5)[0]}


def compare(solvers, rounds):
    """A row for each case, with jaxrig's time and the ratio of each other solver's."""
    found = [[measure() for measure in solvers] for _ in range(rounds)]
    for case in found[0][0]:
        seconds = np.array([[times[case] for times in each] for each in found])
        ratios = np.median(seconds[:, 1:] / seconds[:, :1], axis=0)
        harness.print_row(case, 1e3 * statistics.median(seconds[:, 0]), *ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", help="the src folder of an earlier jaxrig")
    parser.add_argument("--rounds", type=int, default=harness.ROUNDS)
    parser.add_argument("--session", action="store_true", help="leave out the other kinds of fit")
    arguments = parser.parse_args()
    versions = {"jaxrig, ms": {}}
    if arguments.release:
        versions["release"] = {"PYTHONPATH": arguments.release}

    def measure(*words, **variables):
        return functools.partial(harness.in_fresh_process, __file__, *words, **variables)

    print(f"JAX {jax.__version__}")
    harness.print_header("case", *versions, "peers")
    for case in ("first_fit", "session"):
        ours = [measure(case, "jaxrig", **variables) for variables in versions.values()]
        compare([*ours, measure(case, "peers")], arguments.rounds)
    if not arguments.session:
        harness.print_header("case", *versions)
        for workload in analyses.ALL:
            solvers = [measure("other", workload.__name__, **x) for x in versions.values()]
            compare(solvers, arguments.rounds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
