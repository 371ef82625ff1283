"""Checks errors, intervals and convergence on seeded toys of every family: `make calibration`.

It prints the manual's table, and exits with 1 if any family misses a target.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from calibration import checks
from calibration.families import FAMILIES

import jaxrig

COLUMNS = (
    "family",
    "likelihood",
    "pulls",
    "profiles",
    "bands",
    "bootstraps",
    "change",
    "jaxrig",
    "SciPy",
    "Minuit",
    "false",
)


def set_up():
    jaxrig.configure(platform="cpu", cpu_devices=1, progress=False)
    warnings.simplefilter("ignore", jaxrig.JaxrigWarning)  # failures are counted instead


def study(name):
    return checks.everything(FAMILIES[name], checks.Sizes(toys=1000, bootstraps=400, starts=200))


def as_row(name, found):
    def span(values, form):
        ends = dict.fromkeys(format(x, form) for x in (min(values), max(values)))
        return " to ".join(ends)

    covered = [span(100 * x.shares, ".0f") if x else "" for x in found.coverages.values()]
    cells = name.replace("_", " "), FAMILIES[name].noise.name, span(found.pull_widths, ".2f")
    return *cells, *covered, f"{max(found.changes.values()):.0e}", *found.minima, found.false


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"some of {', '.join(FAMILIES)}")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments, misses = parser.parse_args(), []
    names = arguments.families or list(FAMILIES)
    for row in COLUMNS, ["---"] * len(COLUMNS):
        print("|", " | ".join(row), "|")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(arguments.processes, context, set_up) as pool:
        for name, found in zip(names, pool.map(study, names), strict=True):
            print("|", " | ".join(map(str, as_row(name, found))), "|", flush=True)
            misses += [f"{name}: {miss}" for miss in found.misses()]
    print("", *misses or ["Every target is met."], sep="\n")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
