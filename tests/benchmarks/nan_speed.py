"""What finding a NaN costs, and what `debug_nans` costs when there is none."""

import functools
import json
import sys
import time

import harness
import jax
import jax.numpy as jnp
import numpy as np
from costs import alternately
from jax.experimental import checkify
from workloads import maps

import jaxrig


def long_scan():
    def simulate(rates):
        def step(level, rate):
            level = 0.99 * level + jnp.log(rate)
            return level, level

        return jax.lax.scan(step, 0.0, rates)

    rates = np.where(np.arange(100_000) == 90_000, -1.0, 2.0)
    started = time.perf_counter()
    assert jaxrig.find_nan(simulate, (rates,)).iteration == (90_000,)
    ours = time.perf_counter() - started
    theirs, _ = harness.timed(lambda: checkify.checkify(simulate, checkify.nan_checks)(rates))
    case = "a NaN at step 90,000 of 100,000"
    return case + " | {:.2f} s; checkify, which gives no step, takes {:.2f} s", ours, theirs


def overhead(name):
    fn, xs = maps.load(name)
    plain = functools.partial(jaxrig.map, fn, xs)
    off, on = alternately(plain, jaxrig.override(debug_nans=True)(plain))
    return f"`debug_nans` on {name}" + " | {:.2f} times the time", on / off


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        jaxrig.configure(cache_dir="off")
        print(json.dumps(overhead(sys.argv[2]) if sys.argv[2:] else long_scan()))
    else:
        harness.print_header("case", "figure")
        for words in [(), *((name,) for name in ("likelihood_grid", "fft", "small_solve"))]:
            harness.print_row(harness.in_words(__file__, *words))
