"""Single fits of other kinds than least squares, and what follows them. Each gives a call to time."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrig
from workloads.fits import peak

X = np.linspace(-5, 5, 150)
START = np.array([8, 0, 1.2, 0.5])


def counts():
    return np.random.default_rng(0).poisson(peak([10, 0.5, 0.9, 1], X, np))


def unbinned():
    random = np.random.default_rng(0)
    events = np.r_[random.normal(1, 0.3, 400), random.uniform(-5, 5, 1600)]

    def nll(p, events):
        line = jnp.exp(-0.5 * ((events - p[1]) / p[2]) ** 2) / (p[2] * np.sqrt(2 * np.pi))
        return p[0] + p[3] - jnp.sum(jnp.log(p[0] * line + p[3] / 10))

    start, bounds = [300, 0.9, 0.4, 1500], ([0, None, 0, 0], None)
    return lambda: jaxrig.minimize(nll, start, args=(events,), bounds=bounds).params


def joint():
    ys = {"north": counts(), "south": counts()[::2] + 1.0}

    def model(p, x):
        return {"north": peak(p, x), "south": peak(p, x[::2]) + p[4]}

    options = {"likelihood": {"north": "poisson", "south": "gaussian"}, "sigma": {"south": 2}}
    return lambda: jaxrig.fit(model, X, ys, np.r_[START, 0], **options).params


def w_stat():
    background = np.random.default_rng(1).poisson(4, len(X))
    y, statistic = counts() + 1, jaxrig.likelihoods.WStat(background, 0.25)
    return lambda: jaxrig.fit(peak, X, y, START, likelihood=statistic).params


def student_t():
    from numpyro import distributions

    def scatter(mean, p):
        return distributions.StudentT(4, mean, p[4])

    y = counts()
    return lambda: jaxrig.fit(peak, X, y, np.r_[START, 1], likelihood=scatter).params


def ode():
    """Lotka and Volterra's equations, by Runge-Kutta steps."""

    def model(p, step):
        def rate(z):
            return z * jnp.array([p[0] - p[1] * z[1], p[2] * z[0] - p[3]])

        def advance(z, _):
            a = rate(z)
            b = rate(z + step / 2 * a)
            c = rate(z + step / 2 * b)
            return z + step / 6 * (a + 2 * b + 2 * c + rate(z + step * c)), z

        return jax.lax.scan(advance, jnp.array([2.0, 1.0]), length=100)[1]

    y = np.random.default_rng(0).normal(model(np.array([1, 0.6, 0.4, 0.9]), 0.1), 0.05)
    return lambda: jaxrig.fit(model, 0.1, y, [0.95, 0.57, 0.42, 0.93], sigma=0.05).params


def fft():
    response = np.fft.rfft(np.fft.ifftshift(np.exp(-(X**2) / 0.2)))
    y = counts()

    def blurred(p, x):
        return jnp.fft.irfft(jnp.fft.rfft(peak(p, x)) * response / response[0], len(x))

    return lambda: jaxrig.fit(blurred, X, y, START).params


def likelihood_ratio():
    y = counts()

    def test():
        flat = jaxrig.fit(lambda p, x: p + 0 * x, X, y, 3, likelihood="poisson")
        bounds = [0, -3, 0.3, 0], [np.inf, 3, 3, np.inf]
        line = jaxrig.fit(peak, X, y, START, likelihood="poisson", bounds=bounds)
        return flat.likelihood_ratio(line, 500, key=0).estimate

    return test


def statistic():
    data = np.random.default_rng(0).exponential(size=1000)
    return lambda: jaxrig.bootstrap(jnp.std, data, n=9999, key=0).interval(0.95, "bca")


def many_minimisations():
    times = np.random.default_rng(0).gamma(2, 3, (10_000, 100))

    def nll(p, times):
        logs = (p[0] - 1) * jnp.log(times) - times / p[1] - p[0] * jnp.log(p[1])
        return -jnp.sum(logs - jax.lax.lgamma(p[0]))

    return lambda: jaxrig.minimize_many(nll, [1.5, 2], times, bounds=(0, None)).params


ALL = (
    unbinned,
    joint,
    w_stat,
    student_t,
    ode,
    fft,
    likelihood_ratio,
    statistic,
    many_minimisations,
)
