"""The solver's own numerical routines, against NumPy and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxrig._compile import routines, runners
from jaxrig._compile.routines import Batched
from jaxrig._fitting.inference.levels import squared_t
from jaxrig._fitting.solver import linear_algebra


@routines.compact
def eigh(matrix):
    return linear_algebra.eigh(matrix)


@pytest.mark.parametrize("size", [1, 2, 3, 6, 11, 31])
def test_jacobis_method_finds_any_spectrum(size):
    random = np.random.default_rng(size)
    spectra = [random.normal(size=size) * 10.0**k for k in (-200, 0, 200)]
    spectra += [np.zeros(size), np.ones(size), np.arange(size) % 2, np.geomspace(1, 1e-18, size)]
    turns = np.linalg.qr(random.normal(size=(len(spectra), size, size)))[0]
    matrices = turns * np.array(spectra)[:, None] @ turns.mT
    matrices = np.r_[(matrices + matrices.mT) / 2, np.full((1, size, size), np.nan)]
    values, vectors = map(np.asarray, runners.OnHost(len(matrices))(eigh, matrices.view(Batched)))
    assert np.isnan(values[-1]).all()
    for matrix, own, columns in zip(matrices[:-1], values, vectors, strict=False):
        error = 2e-14 * abs(matrix).max() * size
        assert_allclose(np.sort(own), np.linalg.eigvalsh(matrix), rtol=0, atol=error)
        assert_allclose(columns * own @ columns.T, matrix, rtol=0, atol=error)
        assert_allclose(columns.T @ columns, np.eye(size), atol=1e-13)


@pytest.mark.parametrize("dof", [1, 2, 3, 10, 155, 10**4, 10**6])
def test_students_quantile(dof):
    for level in 1e-3, 0.5, 0.6827, 0.917, 0.95, 0.9973, 1 - 1e-9:
        assert_allclose(squared_t(dof, level), stats.t.isf((1 - level) / 2, dof) ** 2, rtol=1e-8)
