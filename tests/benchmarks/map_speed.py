"""`jaxrig.map` beside its peers, each in a fresh process with an empty compile cache.

Prints how many times faster jaxrig is than each peer.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess

import harness
from workloads import maps

CORES = os.cpu_count() if not hasattr(os, "sched_getaffinity") else len(os.sched_getaffinity(0))
HAND_BATCHES = (1, 8, 64, 512)
WARM_CALLS = 4
DEADLOCK_SECONDS = 25


def stock_jax(devices=1):
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", devices)
    return jax


def with_vmap(workload):
    jax = stock_jax()
    fn, xs = maps.load(workload)
    return functools.partial(jax.jit(jax.vmap(fn)), xs)


def traced_outside(jax, fn, xs):
    """optimistix cannot be traced under a mesh, so the peers that have one get this help."""
    import jax.extend

    jaxpr = jax.make_jaxpr(fn)(xs[0])
    return lambda x: jax.extend.core.jaxpr_as_fun(jaxpr)(x)[0]


def with_shard_map(batch, workload):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    jax = stock_jax(CORES)
    fn, xs = maps.load(workload)
    loop = functools.partial(
        jax.lax.map, traced_outside(jax, fn, xs), batch_size=batch if batch > 1 else None
    )
    mesh, rows = jax.sharding.Mesh(jax.devices(), ("rows",)), jax.P("rows")
    mapped = jax.shard_map(loop, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    return functools.partial(jax.jit(mapped), xs)


def with_parajax(workload):
    jax = stock_jax(CORES)
    import parajax

    fn, xs = maps.load(workload)
    return functools.partial(
        jax.jit(parajax.parallelize(jax.vmap(traced_outside(jax, fn, xs)))), xs
    )


@functools.cache
def _workers_function(workload):
    jax = stock_jax()
    return jax.jit(jax.vmap(maps.load(workload)[0]))


def _in_worker(workload, xs):
    import numpy as np

    return np.asarray(_workers_function(workload)(xs))


def with_joblib(workload):
    """A process per core, each running `jit(vmap)` on eighths of its share."""
    import joblib
    import map_speed  # by name, so that the workers keep what they have compiled
    import numpy as np

    stock_jax()
    parts, pool = np.array_split(maps.load(workload)[1], 8 * CORES), joblib.Parallel(CORES)
    task = joblib.delayed(map_speed._in_worker)
    return lambda: np.concatenate(pool(task(workload, part) for part in parts))


def with_jaxrig(workload):
    import jaxrig

    jaxrig.configure(cache_dir="off")
    return functools.partial(jaxrig.map, *maps.load(workload))


def with_jaxrig_on_one_core(workload):
    os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
    return with_jaxrig(workload)


CONTENDERS = {
    "jaxrig": with_jaxrig,
    "jit(vmap)": with_vmap,
    **{f"shard_map {b}": functools.partial(with_shard_map, b) for b in HAND_BATCHES},
    "parajax": with_parajax,
    "joblib": with_joblib,
    "one core": with_jaxrig_on_one_core,
    "release": with_jaxrig,
}
PEERS = ("jit(vmap)", "by hand", "parajax", "joblib", "one core")


def measure(contender, workload):
    call = CONTENDERS[contender](workload)
    import jax

    jax.devices()
    first, _ = harness.timed(call)
    warm, result = harness.timed(call, WARM_CALLS)
    print(json.dumps({"first": first, "warm": warm, "checksum": float(abs(result).sum())}))


def compare(workload, names, rounds, release):
    """Medians over rounds that alternate the contenders, so that noise falls on all."""
    runs = {name: [] for name in names}
    for name in names * rounds:
        try:
            if name in runs:
                path = {"PYTHONPATH": release} if name == "release" else {}
                runs[name].append(
                    harness.in_fresh_process(
                        __file__, name, workload, timeout=DEADLOCK_SECONDS, **path
                    )
                )
        except subprocess.TimeoutExpired:  # jaxlib 0.10 hangs on batched LAPACK calls on every core
            del runs[name]
    for name, found in runs.items():
        if not abs(found[0]["checksum"] / runs["jaxrig"][0]["checksum"] - 1) < 1e-6:
            raise SystemExit(f"{workload}: the results of {name} and jaxrig differ")
    return {
        call: {name: statistics.median(run[call] for run in found) for name, found in runs.items()}
        for call in ("first", "warm")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=harness.ROUNDS)
    parser.add_argument("--release", help="the src folder of an earlier jaxrig, as one more peer")
    parser.add_argument("--measure", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure, *arguments.workloads)
        return

    peers = list(dict.fromkeys(["jit(vmap)", *arguments.peers]))
    peers += ["release"] * bool(arguments.release)
    at_first = [peer for peer in peers if peer in ("jit(vmap)", "by hand", "release")]
    by_hand = [f"shard_map {b}" for b in HAND_BATCHES] if "by hand" in peers else []
    names = ["jaxrig", *(peer for peer in peers if peer != "by hand"), *by_hand]
    reference = maps.REFERENCE if maps.SHARED.exists() else ()
    harness.print_header(
        "workload",
        "warm, s",
        "first call, s",
        *peers,
        *(f"{peer}, first call" for peer in at_first),
    )
    ratios = {}
    for workload in arguments.workloads or (*reference, *maps.OWN):
        times = compare(workload, names, arguments.rounds, arguments.release)
        warm, first = times["warm"], times["first"]
        best = min((name for name in ("jit(vmap)", *by_hand) if name in warm), key=warm.get)
        warm["by hand"], first["by hand"] = warm[best], first[best]
        ratios[workload] = [
            warm[peer] / warm["jaxrig"] if peer in warm else "hung" for peer in peers
        ]
        ratios[workload] += [first[peer] / first["jaxrig"] for peer in at_first]
        harness.print_row(workload, warm["jaxrig"], first["jaxrig"], *ratios[workload])
    for label, group in (("reference four", maps.REFERENCE), ("all", ratios)):
        if set(group) <= set(ratios):
            columns = zip(*(ratios[workload] for workload in group), strict=True)
            means = (statistics.geometric_mean(x for x in c if x != "hung") for c in columns)
            harness.print_row(f"**geometric mean, {label}**", "", "", *means)


if __name__ == "__main__":
    main()
