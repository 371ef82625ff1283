"""The five posteriordb models in PyMC, for nutpie. Each is called inside a `pm.Model`."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def eight_schools(y, sigma, **_):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=len(y)))
    pm.Normal("y", theta, sigma, observed=y)


def kidiq(kid_score, mom_hs, mom_iq, **_):
    b = pm.Flat("beta", shape=4)
    mean = b[0] + b[1] * mom_hs + b[2] * mom_iq + b[3] * (mom_hs * mom_iq)
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=kid_score)


def ar5(y, K, **_):
    lags = np.stack([y[K - k : -k] for k in range(1, K + 1)], axis=1)
    mean = pm.Normal("alpha", 0, 10) + pt.dot(lags, pm.Normal("beta", 0, 10, shape=K))
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=y[K:])


def garch(y, sigma1, **_):
    mu, a0, a1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1")
    b1 = pm.Deterministic("beta1", (1 - a1) * pm.Uniform("share"))
    pm.Potential("flat_in_beta1", pt.log1p(-a1))
    first = pt.constant(sigma1**2, dtype="float64")
    later, _ = pytensor.scan(
        lambda shock, variance, b1: shock + b1 * variance,
        sequences=[a0 + a1 * (y[:-1] - mu) ** 2],
        outputs_info=[first],
        non_sequences=[b1],
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=y)


def mixture(y, **_):
    mu = pm.Normal(
        "mu", 0, 2, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1]
    )
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, sigma, observed=y)
