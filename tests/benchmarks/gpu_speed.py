"""`map`, `fit_many` and `sample` on one GPU, each beside stock JAX in the same process.

It fails if `map` on device arrays has under 0.9 times the speed of `jit(vmap)`, on any workload
that takes that over a millisecond, or on an H100 under `FUSED_ON_H100` or `FITS_ON_H100`. With
`--as-gpu`, one CPU device is planned for as a GPU is and jaxrig's compiler tuning is off, which
shows the plan's own overhead and nothing about a GPU.

Each workload has a process of its own, so that one which hangs or fails costs only its own figures.
Several compile at once, and then each is timed while the others wait.
"""

import argparse
import functools
import json
import multiprocessing
import sys
import time
import traceback
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions
from numpyro.infer import MCMC, NUTS
from workloads import fits, maps

import jaxrig
from jaxrig._hardware import devices

LEAST_RATIO, SHORTEST_JUDGED_SECONDS = 0.9, 1e-3
FUSED_ON_H100 = {"fixed_step_ode": 30, "adaptive_ode": 30, "stragglers": 30, "kalman_scan": 10}
# The most seconds, with the data on the device: 15 ns for each of 2^20 sets, and 10^7 points.
FITS_ON_H100 = {"spectra": 15e-9 * 2**20, "spots": 15e-9 * 2**20, "one_peak": 0.01}
ROUNDS, SECONDS_PER_CASE = 25, 2


def side_by_side(**calls):
    """The first result of each call, and a function that gives the least time of each, by turns."""

    def measure():
        rounds = []
        while len(rounds) < ROUNDS and (len(rounds) < 2 or np.sum(rounds) < SECONDS_PER_CASE):
            rounds.append([harness.timed(call)[0] for call in calls.values()])
        return dict(zip(calls, np.min(rounds, axis=0).tolist(), strict=True))

    return [harness.timed(call)[1] for call in calls.values()], measure


def prepare_map(workload):
    fn, items = maps.load(workload)
    stock = jax.jit(jax.vmap(fn))

    def prepare(xs):
        results, measure = side_by_side(
            jaxrig=functools.partial(jaxrig.map, fn, xs), stock=functools.partial(stock, xs)
        )
        np.testing.assert_allclose(*(float(abs(y).sum()) for y in results), rtol=1e-6)
        plan = jaxrig.explain(fn, xs)
        words = f"{plan.lowering}, {plan.route} on {plan.devices[0].platform}"
        return lambda: measure() | {"plan": words}

    places = {"on the device": jnp.asarray(items), "from the host": np.asarray(items)}
    return {f"map, {place}: {workload}": prepare(xs) for place, xs in places.items()}


def prepare_fits(workload, size):
    """Stock JAX is the careful solver under `jit`, and under `vmap` for many sets."""
    (model, x, y, start), options = getattr(fits, workload)(size)
    x, y = jax.block_until_ready(jax.device_put((x, y)))
    is_many = y.ndim > 1

    def params(fit, x, y):
        return fit(model, x, y, start, **options).params

    one = functools.partial(params, jaxrig.fit)
    results, measure = side_by_side(
        jaxrig=functools.partial(params, jaxrig.fit_many if is_many else jaxrig.fit, x, y),
        stock=functools.partial(jax.jit(jax.vmap(one, (None, 0)) if is_many else one), x, y),
    )
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-5)
    call = f"fit_many, {size:,} sets" if is_many else f"fit, {size:,} points"
    return {f"{call}: {workload}": measure}


def prepare_sample(chains):
    return {f"sample, {chains} chains": functools.partial(time_sample, chains)}


def time_sample(chains):
    """One whole call each, compiling included."""

    def model(y):
        mean = numpyro.sample("mean", distributions.Normal(0, 10))
        spread = numpyro.sample("spread", distributions.HalfNormal(5))
        numpyro.sample("y", distributions.Normal(mean, spread), obs=y)

    def stock():
        sizes = {"num_warmup": 500, "num_samples": 500, "num_chains": chains}
        mcmc = MCMC(NUTS(model), chain_method="vectorized", progress_bar=False, **sizes)
        mcmc.run(jax.random.key(0), y)
        return mcmc.get_samples()["mean"]

    def ours():
        return jaxrig.sample(model, (y,), key=0, chains=chains, warmup=500, draws=500).samples[
            "mean"
        ]

    y = np.random.default_rng(0).normal(3, 2, 100)
    timings = {"jaxrig": harness.timed(ours), "stock": harness.timed(stock)}
    for _, draws in timings.values():
        np.testing.assert_allclose(np.mean(draws), y.mean(), atol=0.05)
    return {name: seconds for name, (seconds, _) in timings.items()}


def misses(report, model=""):
    for_model = FUSED_ON_H100 if "H100" in model else {}
    found = []
    for case, times in report.items():
        place, _, name = case.partition(": ")
        least = for_model.get(name, LEAST_RATIO * (times["stock"] > SHORTEST_JUDGED_SECONDS))
        if place == "map, on the device" and (ratio := times["stock"] / times["jaxrig"]) < least:
            found.append(f"{case} has {ratio:.2f} times the speed of jit(vmap), not {least}.")
        most = FITS_ON_H100.get(name, np.inf) if "H100" in model else np.inf
        if times["jaxrig"] > most:
            found.append(f"{case} takes {1e3 * times['jaxrig']:.1f} ms, not {1e3 * most:.1f}.")
    return found


def configure(as_gpu):
    if as_gpu:
        jaxrig.configure(platform="cpu", cpu_devices=1, cache_dir="off", compiler_tuning=False)
        devices.is_accelerator = lambda device: True
    # The platform is left open, as most users leave it, so that a job may go to the CPU.
    elif jaxrig.configure(cache_dir="off").platform == "cpu":
        raise SystemExit("JAX has found no GPU.")


def serve(parent, prepare, as_gpu):
    """Prepares a workload, and times it when the parent says so. A failure is sent as text."""
    try:
        configure(as_gpu)
        cases = prepare()
        parent.send(None)
        parent.recv()
        parent.send({case: measure() for case, measure in cases.items()})
    except Exception:
        parent.send(traceback.format_exc())


def time_in_turn(jobs, as_gpu, seconds):
    """Yields each job's name with its times by case, or with text that says why it has none."""
    context, children = multiprocessing.get_context("spawn"), {}

    def answer(name, deadline):
        process, pipe = children[name]
        try:
            is_in_time = pipe.poll(max(0, deadline - time.monotonic()))
            found = pipe.recv() if is_in_time else f"It gave no answer in {seconds:g} s."
        except EOFError:
            found = "Its process died."
        if found is not None:
            process.kill()
            process.join()
        return found

    for name, prepare in jobs.items():
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, prepare, as_gpu), daemon=True)
        process.start()
        theirs.close()
        children[name] = process, ours
    deadline = time.monotonic() + seconds
    for name, failure in [(name, answer(name, deadline)) for name in jobs]:
        if not failure:
            children[name][1].send("go")
        yield name, failure or answer(name, time.monotonic() + seconds)


def every_job(as_gpu):
    sets, points = (2**14, 10**5) if as_gpu else (2**20, 10**7)
    jobs = {name: functools.partial(prepare_map, name) for name in (*maps.REFERENCE, *maps.OWN)}
    for name in ("spectra", "spots", "bounded_peaks"):
        jobs[name] = functools.partial(prepare_fits, name, sets)
    jobs["one_peak"] = functools.partial(prepare_fits, "one_peak", points)
    jobs |= {f"sample_{n}": functools.partial(prepare_sample, n) for n in (4, 256)}
    if maps.SHARED.exists():
        return jobs
    skipped = *maps.REFERENCE, "spectra", "spots"
    print(f"NOT TIMED, for want of {maps.SHARED}: {', '.join(skipped)}.")
    return {name: job for name, job in jobs.items() if name not in skipped}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of the workloads; by default all")
    parser.add_argument("--json", type=Path, help="also write the times here, as they come")
    parser.add_argument("--workers", type=int, default=4, help="how many compile at once")
    parser.add_argument("--seconds", type=float, default=180, help="to compile, and to be timed")
    parser.add_argument("--as-gpu", action="store_true")
    arguments = parser.parse_args()
    jobs = every_job(arguments.as_gpu)
    if unknown := set(names := arguments.names or list(jobs)) - set(jobs):
        parser.error(f"{min(unknown)} is not one of {', '.join(jobs)}")
    configure(arguments.as_gpu)

    harness.print_header("case", "jaxrig, s", "stock JAX, s", "ratio", "plan")
    report, failures = {}, []
    for start in range(0, len(names), arguments.workers):
        some = {name: jobs[name] for name in names[start : start + arguments.workers]}
        for name, found in time_in_turn(some, arguments.as_gpu, arguments.seconds):
            if isinstance(found, str):
                print(found, file=sys.stderr, flush=True)
                failures.append(f"{name} FAILED.")
                continue
            for case, times in found.items():
                ours, stock = times["jaxrig"], times["stock"]
                harness.print_row(case, ours, stock, stock / ours, times.get("plan", ""))
            report |= found
            if arguments.json:
                arguments.json.write_text(json.dumps(report, indent=2))
    missed = failures + misses(report, jax.devices()[0].device_kind)
    print(*missed or ["Every workload that was timed meets the target."], sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
