"""`jaxrig demo`: fit a logistic regression to simulated data, and bootstrap it on every device."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxrig

_TRUTH = {"age": -0.7, "dose": 1.2, "intercept": -0.5}
_OBSERVATIONS = 1000
_REPLICATES = 4000


def _probability(p: dict[str, float], x: dict[str, np.ndarray]) -> jax.Array:
    return jax.nn.sigmoid(p["intercept"] + p["dose"] * x["dose"] + p["age"] * x["age"])


def main() -> int:
    print(jaxrig.configure())
    devices = jaxrig.devices()
    print(f"\nFound {len(devices)} x {devices[0].kind}.")

    random = np.random.default_rng(0)
    x = {name: random.normal(size=_OBSERVATIONS) for name in ("age", "dose")}
    outcome = random.random(_OBSERVATIONS) < _probability(_TRUTH, x)
    truth = ", ".join(f"{name} = {value}" for name, value in _TRUTH.items())
    print(f"\njaxrig.fit, to {_OBSERVATIONS:,} outcomes simulated with {truth}:\n")
    best = jaxrig.fit(_probability, x, outcome, dict.fromkeys(_TRUTH, 0.0), likelihood="bernoulli")
    print(best, "\n\nFit.bootstrap, on resamples of them:\n", sep="")

    seconds = []
    for key in range(2):
        started = time.perf_counter()
        refits = best.bootstrap(_REPLICATES, key=key, method="pairs")
        seconds.append(time.perf_counter() - started)
    print(refits)
    print(f"That took {seconds[0]:.2f} s with compilation, and {seconds[1]:.2f} s a second time.")

    low, high = refits.apply(lambda p: jnp.exp(p["dose"])).interval(0.95)
    print(f"\nA unit of dose multiplies the odds by {low:.2f} to {high:.2f}, at 95% confidence.")
    return 0
