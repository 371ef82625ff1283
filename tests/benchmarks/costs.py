"""Overheads, scaling, memory, sums and long runs. Each figure is from a fresh process."""

import contextlib
import functools
import io
import json
import os
import resource
import signal
import statistics
import sys
import tempfile
import threading
import time
import timeit

import harness
import jax
import jax.numpy as jnp
import numpy as np
from workloads import maps

import jaxrig


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def alternately(*calls, rounds=9):
    """The median time of each, after a first call."""
    times = [[harness.timed(call)[0] for call in calls] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def tiny_call():
    fn, xs = lambda x: 2 * x + 1, np.arange(8.0)
    calls = functools.partial(jaxrig.map, fn, xs), functools.partial(jax.jit(jax.vmap(fn)), xs)
    ours, theirs = (
        statistics.median(
            timeit.repeat(lambda c=call: c().block_until_ready(), number=200, repeat=15)
        )
        for call in calls
    )
    template = "a warm call on 8 trivial items | {:.0f} us; `jit(vmap)` takes {:.0f} us"
    return template, ours / 200e-6, theirs / 200e-6


def large_capture():
    table, xs = np.ones(12_500_000), np.arange(8)
    call = functools.partial(jaxrig.map, lambda i: jnp.asarray(table)[i], xs)
    (seconds,) = alternately(lambda: call().block_until_ready())
    return "the same, if the function captures a NumPy array of 100 MB | {:.1f} ms", 1e3 * seconds


def ten_times_the_items():
    fn, xs = maps.load("fft")
    sets = xs, np.tile(xs, (10, 1))
    few, many = alternately(*(functools.partial(jaxrig.map, fn, x) for x in sets))
    memory = [jaxrig.explain(fn, x).working_memory for x in sets]
    template = "ten times the items (fft) | {:.1f} times the time, {:.2f} times the working memory"
    return template, many / few, memory[1] / memory[0]


def supervising(label, options):
    """Bars and checkpoints are the calling thread's work, and its CPU time is free of the noise."""
    fn, xs = maps.load("fft")
    xs = np.tile(xs, (25, 1))

    def share(**options):
        started = time.thread_time()
        seconds, _ = harness.timed(lambda: jaxrig.map(fn, xs, **options))
        return (time.thread_time() - started) / seconds

    with contextlib.redirect_stderr(io.StringIO()):
        extra = statistics.median([share(**options()) - share() for _ in range(4)][1:])
    return label + ", in CPU time over the job's duration (fft, 409,600 items) | {:.2%}", extra


def progress_bar():
    return supervising("a progress bar", lambda: {"progress": True})


def checkpoint():
    with tempfile.TemporaryDirectory() as root:
        return supervising("a checkpoint", lambda: {"checkpoint": tempfile.mkdtemp(dir=root)})


def interrupt():
    def spin(steps):
        return jax.lax.fori_loop(0, steps, lambda _, x: jnp.cos(x), 0.0)

    steps, sent = np.repeat([1, 1_000_000], 100_000), []
    jaxrig.explain(spin, steps)
    item, _ = harness.timed(lambda: jaxrig.map(spin, steps[-1:]), 3)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(
        1.1, lambda: [sent.append(time.perf_counter()), os.kill(os.getpid(), signal.SIGINT)]
    ).start()
    with contextlib.suppress(KeyboardInterrupt):
        jaxrig.map(spin, steps)
    template = "Ctrl-C, where items jump from one step to {:.0f} ms | returns in {:.0f} ms"
    return template, item * 1e3, (time.perf_counter() - sent[0]) * 1e3


def log_density(x, theta):
    return jax.scipy.stats.t.logpdf(x, 4, theta[0], jnp.exp(theta[1]))


def gradient_over_1e8_rows(is_ours):
    def total(theta, xs):
        if is_ours:
            return jaxrig.map_sum(log_density, xs, args=(theta,))
        return log_density(xs, theta).sum()

    xs = jax.jit(lambda: jnp.sin(jnp.arange(10**8 + 7, dtype=float)))().block_until_ready()
    before = peak_megabytes()
    data = jaxrig.shard(xs) if is_ours else xs
    call = functools.partial(jax.jit(jax.value_and_grad(total)), np.zeros(2), data)
    seconds, _ = harness.timed(call, 3)
    name = "`map_sum` with `shard`" if is_ours else "plain `jit`"
    case = f"value and gradient over 10^8 rows (800 MB), {name}"
    return case + " | {:.2f} s, {:.0f} MB more at the peak", seconds, peak_megabytes() - before


def reductions():
    methods, times = ("all_reduce", "all_gather", "reduce_scatter"), []
    for size in (1, 2**20):
        fn = functools.partial(jnp.full, size)
        calls = (functools.partial(jaxrig.map_sum, fn, np.ones(2), reduce=m) for m in methods)
        times += [1e3 * seconds for seconds in alternately(*calls, rounds=50)]
    each = "{:.2f}, {:.2f}, {:.2f} ms"
    return f"{', '.join(methods)} | {each} for 8 bytes; {each} for 8 MB", *times


CASES = {
    "tiny_call": tiny_call,
    "large_capture": large_capture,
    "ten_times_the_items": ten_times_the_items,
    "progress_bar": progress_bar,
    "checkpoint": checkpoint,
    "interrupt": interrupt,
    "our_gradient": functools.partial(gradient_over_1e8_rows, True),
    "plain_gradient": functools.partial(gradient_over_1e8_rows, False),
    "reductions": reductions,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        jaxrig.configure(cache_dir="off")
        print(json.dumps(CASES[sys.argv[2]]()))
    else:
        harness.print_header("case", "figure")
        for case in sys.argv[1:] or CASES:
            harness.print_row(harness.in_words(__file__, case))
