"""Kills checkpointed jobs at random moments, and checks that no finished chunk is ever lost.

    python tests/kill_check.py [kills of each job]

After each kill, every chunk that has been seen must be there unchanged, and no item may be in two
chunks. A job that finishes must give the results of one that was never killed.
"""

import hashlib
import itertools
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from helpers import FreshPython

START = """
import jax, jax.numpy as jnp, numpy as np
jaxrig.configure(cpu_devices=2)
warnings.simplefilter("ignore")
folder = sys.argv[1]
"""
JOBS = {
    "map": """
def wander(x):
    return jax.lax.fori_loop(0, 20_000, lambda _, y: jnp.sin(y) + 0.1 * x, x)
result = jaxrig.map(wander, np.linspace(0, 1, 100_000), checkpoint=folder)
""",
    "fit_many": """
def peak(p, x):
    return p[0] * jnp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2) + p[3]
x = np.linspace(-5, 5, 200)
ys = np.asarray(peak([3, 0, 1, 1], x)) + np.random.default_rng(0).normal(0, 0.1, (150_000, 200))
result = jaxrig.fit_many(peak, x, ys, [1.0, 0.5, 2.0, 0.0], sigma=0.1, checkpoint=folder).params
""",
    "sample": """
import numpyro, numpyro.distributions as dist
def model(X, y):
    beta = numpyro.sample("beta", dist.Normal(jnp.zeros(20)))
    numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)
rng = np.random.default_rng(0)
data = rng.normal(size=(40_000, 20)), rng.integers(2, size=40_000)
result = jaxrig.sample(model, data, key=0, checkpoint=folder).samples["beta"]
""",
}
END = 'np.save(f"{folder}.npy", result)'


def chunks_in(folder):
    paths = *folder.glob("chunk-*"), *folder.glob("chains-*")
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in paths}


def check_none_was_repeated(chunks):
    spans = sorted(span for path in chunks for span in spans_in(path))
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans)), "Items were computed twice."


def spans_in(path):
    """Of items, or for chains of their steps."""
    if path.name.startswith("chains"):
        return [[int(step) for step in path.stem.split("-")[1:]]]
    return np.load(path)["spans"].tolist()


def check(name, kills, python, rng):
    script, folder = python.script(START + JOBS[name] + END), python.folder / "run"
    started = time.monotonic()
    whole = python.python(script, "whole")
    assert whole.returncode == 0, whole.stderr
    seconds, expected = time.monotonic() - started, np.load(python.folder / "whole.npy")

    seen, killed, with_chunks, finished = {}, 0, 0, 0
    while killed < kills or seen:
        with python.start(script, "run") as process:
            limit = rng.uniform(0, 0.7 * seconds) if killed < kills else 10 * seconds
            deadline = time.monotonic() + limit
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.005)
            process.kill()
            errors = process.communicate()[1]
        assert process.returncode in (0, -9), errors
        now = chunks_in(folder)
        assert seen.items() <= now.items(), "A finished chunk was lost."
        check_none_was_repeated(seen := now)
        if process.returncode:
            killed, with_chunks = killed + 1, with_chunks + bool(seen)
            continue
        np.testing.assert_allclose(
            np.load(python.folder / "run.npy"), expected, rtol=1e-7, atol=1e-9
        )
        shutil.rmtree(folder)
        seen, finished = {}, finished + 1
    print(f"{name}: {killed} kills, {with_chunks} with chunks saved; {finished} runs ended right")


if __name__ == "__main__":
    for name in JOBS:
        with tempfile.TemporaryDirectory() as root:
            check(
                name,
                int(sys.argv[1]) if sys.argv[1:] else 100,
                FreshPython(Path(root)),
                random.Random(0),
            )
