"""NIST's certified nonlinear regressions, from both starts, with default settings."""

import pytest

import jaxrig

# Those that share a model and a shape are together, so that they share a program.
GROUPS = """Bennett5 BoxBOD Chwirut1 Chwirut2 DanWood ENSO Eckerle4 Gauss1,Gauss2,Gauss3 Hahn1 Kirby2
Lanczos1,Lanczos2,Lanczos3 MGH09 MGH10 MGH17 Misra1a Misra1b Misra1c Misra1d Nelson Rat42 Rat43
Roszman1 Thurber"""


def test_every_problem_is_listed(problems):
    assert sorted(GROUPS.replace(",", " ").split()) == sorted(problems.NIST_MODELS)


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS.split())
def test_certified_values(problems, group):
    for name in group.split(","):
        problem = problems.nist(name)
        for start in problem.starts:
            found = jaxrig.fit(problem.model, problem.x, problem.y, start)
            assert found.converged, name
            assert problems.digits(found.params, problem.certified) >= 8, name
            if name != "Lanczos1":  # its residuals are rounding errors
                assert problems.digits(found.stderr, problem.certified_stderr) >= 4, name
                assert problems.digits(found.deviance, problem.certified_rss) >= 8, name
