"""Workloads, each giving `(fn, xs)`. The first four are the reference ones in ../shared."""

import importlib
import sys
from pathlib import Path

SHARED = Path(__file__).resolve().parents[4] / "shared"
REFERENCE = ("likelihood_grid", "solver_fits", "stragglers", "gaussian_process")
OWN = ("kalman_scan", "small_solve", "fixed_step_ode", "adaptive_ode", "fft", "regression")
OWN += ("pendulum", "kalman_matrices", "fixed_points")


def load(name):
    if name in OWN:
        return globals()[name](*map(importlib.import_module, ("jax", "jax.numpy", "numpy")))
    sys.path.insert(0, str(SHARED))
    return getattr(importlib.import_module("problems"), name)()


def kalman_scan(jax, jnp, np):
    """The likelihood of a noisy AR(1) series: a long scan over scalars."""
    random = np.random.default_rng(0)
    series = random.normal(size=1000)

    def fn(p):
        def step(state, y):
            mean, variance, total = state
            mean, variance = p[0] * mean, p[0] ** 2 * variance + p[1]
            spread = variance + p[2]
            total += jnp.log(spread) + (y - mean) ** 2 / spread
            gain = variance / spread
            return (mean + gain * (y - mean), (1 - gain) * variance, total), None

        return jax.lax.scan(step, (0 * p[0], p[1], 0 * p[0]), series)[0][2]

    return fn, random.uniform(0.1, 0.9, (32_768, 3))


def small_solve(jax, jnp, np):
    """A ridge regression with six coefficients."""
    random = np.random.default_rng(1)
    design, y = random.normal(size=(40, 6)), random.normal(size=40)

    def fn(weights):
        weighted = design.T * weights
        return jnp.linalg.solve(weighted @ design + np.eye(6), weighted @ y)

    return fn, random.uniform(size=(131_072, 40))


def _predator_prey(jnp, state, p):
    prey, predators = state
    return jnp.stack([prey * (p[0] - predators), predators * (p[1] * prey - 1)])


def fixed_step_ode(jax, jnp, np):
    """400 Runge-Kutta steps."""

    def fn(p):
        def step(_, y, h=0.02):
            k1 = _predator_prey(jnp, y, p)
            k2 = _predator_prey(jnp, y + h / 2 * k1, p)
            k3 = _predator_prey(jnp, y + h / 2 * k2, p)
            k4 = _predator_prey(jnp, y + h * k3, p)
            return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

        return jax.lax.fori_loop(0, 400, step, 1 + p)

    return fn, np.random.default_rng(2).uniform(0.5, 2, (32_768, 2))


def adaptive_ode(jax, jnp, np):
    """The same system by Dormand-Prince, whose number of steps varies with the item."""
    from jax.experimental.ode import odeint

    def fn(p):
        return odeint(lambda y, t, p: _predator_prey(jnp, y, p), 1 + p, np.array([0.0, 8]), p)[-1]

    return fn, np.random.default_rng(3).uniform(0.2, 4, (8192, 2))


def fft(jax, jnp, np):
    """A Whittle likelihood of a windowed series."""
    random = np.random.default_rng(4)
    t, series = np.linspace(-1, 1, 1024), random.normal(size=1024)

    def fn(p):
        power = jnp.abs(jnp.fft.rfft(series * jnp.exp(-p[0] * t**2))) ** 2
        model = p[1] * (100 + np.arange(513.0))
        return jnp.sum(jnp.log(model) + power / model)

    return fn, random.uniform(0.5, 2, (16_384, 2))


def regression(jax, jnp, np):
    """A logistic likelihood with a 2,000 x 50 design, which a batch makes a matrix product."""
    random = np.random.default_rng(5)
    design, y = random.normal(size=(2000, 50)), random.integers(0, 2, 2000).astype(float)

    def fn(beta):
        eta = design @ beta
        return jnp.sum(y * eta - jax.nn.softplus(eta))

    return fn, 0.1 * random.normal(size=(8192, 50))


def pendulum(jax, jnp, np):
    """The misfit of a driven pendulum's whole path, over 500 steps."""
    t = np.arange(500) * 0.01

    def fn(p):
        def step(state, now):
            angle, speed = state
            speed += 0.01 * (jnp.cos(now) - p[0] * jnp.sin(angle) - p[1] * speed)
            return (angle + 0.01 * speed, speed), angle

        _, path = jax.lax.scan(step, (p[2], 0 * p[2]), t)
        return jnp.sum((path - np.sin(2 * t)) ** 2)

    return fn, np.random.default_rng(6).uniform(0.5, 2, (32_768, 3))


def kalman_matrices(jax, jnp, np):
    """The likelihood of a track of 100 points, with a state of four numbers."""
    random = np.random.default_rng(7)
    track, sees = random.normal(size=(100, 2)).cumsum(0), np.eye(2, 4)

    def fn(p):
        moves = jnp.eye(4) + p[0] * jnp.eye(4, k=2)

        def step(state, y):
            mean, spread = moves @ state[0], moves @ state[1] @ moves.T + p[1] * jnp.eye(4)
            total, miss = sees @ spread @ sees.T + p[2] * jnp.eye(2), y - sees @ mean
            gain = jnp.linalg.solve(total, sees @ spread).T
            cost = miss @ jnp.linalg.solve(total, miss) + jnp.log(jnp.linalg.det(total))
            return (mean + gain @ miss, spread - gain @ total @ gain.T), cost

        return jax.lax.scan(step, (jnp.zeros(4), jnp.eye(4)), track)[1].sum()

    return fn, random.uniform(0.1, 1, (4096, 3))


def fixed_points(jax, jnp, np):
    """Of the logistic map. Most items converge in tens of steps, and a few take thousands."""

    def fn(rate):
        def step(state):
            count, x, _ = state
            return count + 1, rate * x * (1 - x), x

        def continues(state):
            count, x, before = state
            return (count < 5000) & (abs(x - before) > 1e-10)

        return jax.lax.while_loop(continues, step, (0, 0.3 + 0 * rate, 0 * rate))[1]

    return fn, np.random.default_rng(8).uniform(1, 3, 2**16)
