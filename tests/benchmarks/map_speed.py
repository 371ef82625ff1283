"""`jaxrig.map` beside `jit(vmap)` in stock JAX, each in a fresh process with an empty cache.

python tests/benchmarks/map_speed.py [--rounds N] [workload ...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

SHARED = Path(__file__).resolve().parents[3] / "shared"
REFERENCE = ("likelihood_grid", "solver_fits", "stragglers", "gaussian_process")
WARM_CALLS = 5


def stock_vmap():
    import jax

    jax.config.update("jax_enable_x64", True)
    return lambda fn: jax.jit(jax.vmap(fn))


def jaxrig_map():
    import jaxrig

    jaxrig.configure(cache_dir="off")
    return lambda fn: lambda xs: jaxrig.map(fn, xs)


CONTENDERS = {"jit(vmap)": stock_vmap, "jaxrig": jaxrig_map}


def measure(contender, workload):
    """Runs in the fresh process."""
    wrap = CONTENDERS[contender]()
    import jax
    import numpy as np

    sys.path.insert(0, str(SHARED))
    import problems

    fn, xs = getattr(problems, workload)()
    call, seconds = wrap(fn), []
    jax.devices()
    for _ in range(1 + WARM_CALLS):
        started = time.perf_counter()
        result = jax.block_until_ready(call(xs))
        seconds.append(time.perf_counter() - started)
    checksum = float(np.sum(np.abs(result)))
    print(json.dumps({"first": seconds[0], "warm": min(seconds[1:]), "checksum": checksum}))


def in_fresh_process(contender, workload):
    ours = ("JAX", "_JAXRIG", "XLA_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    command = [sys.executable, "-B", __file__, "--measure", contender, workload]
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


def compare(workload, rounds):
    """The median over rounds that alternate the contenders, so that noise falls on both."""
    runs = [{name: in_fresh_process(name, workload) for name in CONTENDERS} for _ in range(rounds)]
    for run in runs:
        if not abs(run["jaxrig"]["checksum"] / run["jit(vmap)"]["checksum"] - 1) < 1e-8:
            raise SystemExit(f"{workload}: the results differ: {run}")
    return {
        (name, call): statistics.median(run[name][call] for run in runs)
        for name in CONTENDERS
        for call in ("warm", "first")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=REFERENCE)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.measure, *arguments.workloads)
    if not (SHARED / "problems.py").exists():
        raise SystemExit("The workloads are in ../shared/problems.py, which is not there.")

    print("| workload | jit(vmap), s | jaxrig, s | speed-up, warm | speed-up, first call |")
    print("| --- | --- | --- | --- | --- |")
    ratios = []
    for workload in arguments.workloads:
        t = compare(workload, arguments.rounds)
        warm, first = (t["jit(vmap)", call] / t["jaxrig", call] for call in ("warm", "first"))
        ratios.append((warm, first))
        times = f"{t['jit(vmap)', 'warm']:.3f} | {t['jaxrig', 'warm']:.3f}"
        print(f"| {workload} | {times} | {warm:.2f} | {first:.2f} |", flush=True)
    warm, first = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"| geometric mean | | | {warm:.2f} | {first:.2f} |")
    return None


if __name__ == "__main__":
    main()
