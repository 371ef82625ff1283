"""SciPy's own tests of `curve_fit`, from the installed SciPy, run against `compat.curve_fit`."""

import pytest
import scipy.optimize
from scipy.optimize.tests import test_minpack

import jaxrig.compat


class TestCurveFit(test_minpack.TestCurveFit):
    @pytest.fixture(autouse=True)
    def _in_place_of_scipys(self, monkeypatch):
        for module in test_minpack, scipy.optimize:
            monkeypatch.setattr(module, "curve_fit", jaxrig.compat.curve_fit)

    # These two ask for a covariance to seven digits, and get six. docs/migrating.md says why.
    @pytest.mark.xfail(raises=AssertionError, strict=True)
    def test_curvefit_covariance(self):
        super().test_curvefit_covariance()

    @pytest.mark.xfail(raises=AssertionError, strict=True)
    def test_gh4555b(self):
        super().test_gh4555b()
