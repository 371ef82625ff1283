"""What a fit warns of. Any warning that a test does not expect is an error."""

import jax
import numpy as np
import pytest

import jaxrig
from jaxrig import FitStatus, JaxrigWarning
from jaxrig.likelihoods import PGStat, WStat

pytestmark = pytest.mark.slow

COUNTS = np.array([3.0, 0, 5, 4])
WEIGHTED = np.array([3.0, 0, 5, 4.25])


def level(p, x):
    return p


def the_warning(call, *args, **options):
    with pytest.warns(JaxrigWarning) as caught:
        found = call(*args, **options)
    (warning,) = caught
    assert warning.filename == __file__
    return found, str(warning.message)


def test_a_failed_fit_gives_its_message():
    found, text = the_warning(jaxrig.fit, level, None, COUNTS, 99, max_steps=1)
    assert "MAX_STEPS" in text
    assert found.message in text


def test_many_fits_give_one_warning_with_the_counts():
    ys = np.array([COUNTS, COUNTS * np.nan, COUNTS, -COUNTS, COUNTS])
    given = {"likelihood": "poisson", "per_set": "p0"}
    _, text = the_warning(jaxrig.fit_many, level, None, ys, [1, 1, -1, 1, 1], **given)
    assert text.startswith("3 of 5 fits failed: 1 BAD_START, 2 BAD_DATA.")


def test_nothing_warns_from_inside_a_trace():
    def fit(start):
        return jaxrig.fit(level, None, WEIGHTED, start, likelihood="poisson").status

    assert jax.jit(fit)(-1.0) == FitStatus.BAD_START


def test_a_bootstrap_warns_if_many_refits_fail():
    best = jaxrig.fit(lambda p, x: jax.nn.sigmoid(p), None, [0, 1, 1], 0, likelihood="bernoulli")
    refits, text = the_warning(best.bootstrap, 90, key=0)
    assert text.startswith(f"{refits.failed} of 90 refits failed")


@pytest.mark.parametrize(
    ("y", "likelihood", "words"),
    [
        (WEIGHTED, "poisson", "y holds counts that are not whole numbers, such as 4.25"),
        (COUNTS * 1e-15, "poisson", "such as 3e-15"),
        (WEIGHTED, PGStat(COUNTS, 1, 0.1), "y holds"),
        (COUNTS, WStat(WEIGHTED, 0.1), "background holds"),
    ],
)
def test_counts_that_are_not_whole(y, likelihood, words):
    found, text = the_warning(jaxrig.fit, level, None, y, y.mean() * 2, likelihood=likelihood)
    assert found.converged
    assert words in text
    assert "variance equal to its mean" in text


def test_counts_that_are_whole_to_rounding_or_masked_or_not_counts():
    jaxrig.fit(level, None, COUNTS * (1 + 1e-7), 1, likelihood="poisson")
    jaxrig.fit(level, None, WEIGHTED, 1, likelihood="poisson", mask=[1, 1, 1, 0])
    assert jaxrig.fit(level, None, COUNTS, 1, likelihood=PGStat(WEIGHTED, 1, 0.1)).converged


def test_one_set_of_weighted_counts_among_many_and_in_a_joint_fit():
    ys = {"a": [WEIGHTED] * 3, "b": [COUNTS, WEIGHTED, COUNTS]}
    given = {"likelihood": {"a": "gaussian", "b": "poisson"}, "sigma": {"a": 1}}
    _, text = the_warning(jaxrig.fit_many, lambda p, x: {"a": p, "b": p}, None, ys, 1, **given)
    assert text.startswith("y['b'] holds")
