"""What easy, hard and large posteriors yield and cost, beside `adaptation="numpyro"`.

Each run has 4 chains of 1,000 + 1,000 steps in float64. The ESS is the least bulk one of the sampled
sites. It, the divergences and the seconds of a warm call are medians over seeds. The ESS per 1,000
gradients is a geometric mean, and counts the warm-up.
"""

import argparse
import json
import sys
import warnings
from pathlib import Path

import numpy as np
from harness import in_fresh_process, print_header, print_row
from sample_speed import least_ess, seconds_of

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "shared"))

FIRST_SEED = 5000  # the warm-up was tuned on lower ones


def measure(name, adaptation):
    import jaxrig

    jaxrig.configure()
    import problems
    from workloads import posteriors

    args, kwargs, seeds = (), {}, 11
    if name in problems.POSTERIORS:
        model, kwargs, seeds = problems.posterior(name).model, problems.posterior(name).data, 200
    elif name in problems.HARD_POSTERIORS:
        model, args = problems.hard_posterior(name)
    else:
        model, seeds = getattr(posteriors, name)(), 1 if name in posteriors.LARGE else seeds

    def run(seed, draws=1000):
        return jaxrig.sample(model, args, kwargs, key=seed, draws=draws, adaptation=adaptation)

    run(0, draws=1)
    runs = []
    for seed in range(FIRST_SEED, FIRST_SEED + seeds):
        seconds, found = seconds_of(run, seed)
        ess = least_ess(found.samples[site] for site in found.latent)
        runs.append((ess, 1000 * ess / found.gradients, found.divergences, seconds))
    ess, per_gradient, divergences, seconds = np.transpose(runs)
    typical = np.exp(np.log(per_gradient).mean()), np.median(divergences), np.median(seconds)
    return [round(np.median(ess)), round(ess.min()), *typical]


def main():
    import problems
    from workloads import posteriors

    names = *problems.POSTERIORS, *problems.HARD_POSTERIORS, *posteriors.HARD, *posteriors.LARGE
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=names)
    parser.add_argument("--adaptations", nargs="+", default=["auto", "numpyro"])
    parser.add_argument("--release", help="the src folder of an earlier jaxrig, as one more peer")
    arguments = parser.parse_args()
    print_header("posterior", "sampler", "ESS", "least", "per 1,000 gradients", "divergences", "s")
    for name in arguments.names:
        for adaptation in arguments.adaptations:
            print_row(name, adaptation, *in_fresh_process(__file__, name, adaptation))
        if path := arguments.release:
            print_row(name, "release", *in_fresh_process(__file__, name, "auto", PYTHONPATH=path))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        warnings.simplefilter("ignore")
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        sys.dont_write_bytecode = True
        main()
