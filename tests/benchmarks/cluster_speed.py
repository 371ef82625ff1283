"""Two one-core processes against one, and the costs that grow with the number of processes."""

import functools
import json
import os
import statistics
import subprocess
import sys
import time

import harness

JOB_SECONDS = 20


def median_time(call, repeats):
    return statistics.median(harness.timed(call)[0] for _ in range(repeats + 1))


def job(count):
    """Seconds for `count` long scans, once they are compiled."""
    import numpy as np
    from workloads import maps

    import jaxrig

    fn, xs = maps.load("kalman_scan")
    xs = np.resize(xs, (int(count), *xs.shape[1:]))
    jaxrig.map(fn, xs[:20_000])
    return harness.timed(functools.partial(jaxrig.map, fn, xs))[0]


def costs():
    import jax
    import jax.numpy as jnp
    import numpy as np

    import jaxrig
    from jaxrig._support import jax_internals, peers

    store, few, many = jax_internals.coordinator_store(), np.arange(8.0), np.ones((64, 2**17))
    store.key_value_set(f"probe{peers.rank}", "x" * 400)
    read = functools.partial(store.blocking_key_value_get, f"probe{peers.rank}", 1000)
    data, widen = jaxrig.shard(few), lambda x: jnp.full(2**17, x)
    gradient = jax.jit(jax.grad(lambda a, xs: jaxrig.map_sum(jnp.multiply, xs, args=(a,))))

    def megabytes_a_second(fn, xs):
        shared, local = (functools.partial(jaxrig.map, fn, xs, devices=d) for d in (None, "local"))
        return many.nbytes / 1e6 / (median_time(shared, 5) - median_time(local, 5) / peers.count)

    return {
        "a read from the coordinator, ms": 1e3 * median_time(read, 200),
        "a tiny `map`, ms": 1e3 * median_time(lambda: jaxrig.map(jnp.negative, few), 100),
        "a tiny `map_sum`, ms": 1e3 * median_time(lambda: jaxrig.map_sum(jnp.negative, data), 100),
        "its gradient under `jit`, ms": 1e3 * median_time(lambda: gradient(1.0, data), 100),
        "gathering results, MB/s": megabytes_a_second(widen, many[:, 0]),
        "comparing inputs, MB/s": megabytes_a_second(jnp.sum, many),
    }


def on_processes(count, *words):
    """What process 0 measures, and the whole command's time."""
    flags = ["--processes", count, "--cores", count, "--cache-dir", "off", __file__, "--measure"]
    started = time.perf_counter()
    command = [sys.executable, "-B", "-m", "jaxrig", "run", *map(str, [*flags, *words])]
    out = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    (line,) = (line for line in out.splitlines() if line.startswith("[0] result "))
    return json.loads(line.removeprefix("[0] result ")), time.perf_counter() - started


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        import jaxrig

        if hasattr(os, "sched_setaffinity"):  # before JAX starts its threads
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [cores[jaxrig.settings().process_id % len(cores)]])
        jaxrig.configure()
        print("result", json.dumps(job(sys.argv[2]) if sys.argv[2:] else costs()))
    else:
        count = round(200_000 * JOB_SECONDS / on_processes(1, 200_000)[0])
        times = harness.medians(lambda: [*on_processes(1, count), *on_processes(2, count)])
        harness.print_header("case", "one process, s", "two, s", "ratio")
        for row, case in enumerate(("the call", "the whole command")):
            alone, shared = times[row::2]
            harness.print_row(case, alone, shared, alone / shared)
        harness.print_header("cost with two processes", "figure")
        rounds = [on_processes(2)[0] for _ in range(harness.ROUNDS)]
        for cost in rounds[0]:
            harness.print_row(cost, statistics.median(found[cost] for found in rounds))
