"""What each kernel takes of a GPU, counted in its machine code. The counts never vary by run."""

import importlib

import jax
import numpy as np
import pytest
from jax import lax

import jaxrig
from jaxrig._parallel.options import Options
from jaxrig._parallel.planning import sizes

from helpers import ROOT, SHARED

# The plugin's environment has the newest Triton, and it spares the others these compilations.
pytestmark = [pytest.mark.slow, pytest.mark.cpu, pytest.mark.usefixtures("with_plugin")]

WARPS_TO_FILL_AN_H100 = 132 * 4

# Registers, spilled bytes, and float64 instructions in the longest loop.
BUDGETS = {
    "fixed_step_ode": (40, 0, 294),
    "kalman_scan": (56, 0, 60),
    "stragglers": (56, 0, 72),
    "adaptive_ode": (216, 0, 283),
    "pendulum": (56, 0, 105),
    "kalman_matrices": (168, 0, 378),
    "fixed_points": (32, 0, 6),
    "small_solve": (216, 0, 51),
    "solver_fits": (255, 256, 1250),
    "spectra17": (208, 0, 790),
    "spots5": (255, 256, 1240),
    "spots11": (255, 256, 1820),
    "spectra128": (208, 0, 1130),
    "spectra512": (208, 0, 1150),
    "spectra2048": (255, 800, 2340),
    "chi2": (104, 0, 110),
    "cstat": (176, 0, 640),
    "glm_loglike": (152, 0, 206),
    "normal_equations": (136, 0, 34),
}


@pytest.fixture
def resources(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "benchmarks")
    return importlib.import_module("kernel_resources")


@pytest.mark.parametrize("name", BUDGETS)
def test_a_kernel_keeps_to_its_budget(resources, name):
    is_shared = name in (*resources.maps.REFERENCE, *resources.FITS)
    if is_shared and not (SHARED / "problems.py").exists():
        pytest.skip("../shared is not there")
    for architecture in 80, 90:
        found = resources.measure(name, architecture)
        assert np.less_equal(found[:3], BUDGETS[name]).all(), (architecture, found)
        assert found.float64 > BUDGETS[name][2] / 2  # or else the loop was not found
    items = 1
    if name not in resources.HANDWRITTEN:
        options = Options(None, "triton", None, None, None, None, None)
        items, _ = sizes.batch_size(resources.program_of(name), options, on_accelerator=True)
    assert items * found.warps_per_item >= WARPS_TO_FILL_AN_H100


def ptx_of(fn, xs, architecture):
    with jaxrig.kernels.target("cuda", architecture) as target:
        (code,) = target.compile(lambda xs: jaxrig.map(fn, xs, lowering="triton"), xs)
    return code["ptx"]


@pytest.mark.parametrize(
    ("architecture", "version"), [(80, 8.5), (90, 8.5), (100, 8.7), (120, 8.7)]
)
def test_cuda_12_can_assemble_a_kernel(resources, architecture, version):
    ptx = ptx_of(lambda x: lax.fori_loop(0, 50, lambda _, y: y * y, x), np.ones(99), architecture)
    assert f".version {version}" in ptx
    assert resources.assemble(ptx)[0] > 0


def test_a_short_vector_beside_many_scalars_does_not_spill(resources):
    def fn(y):
        def step(_, state):
            y, scalars = state
            return y * scalars[0], jax.numpy.roll(scalars, 1) * scalars + y.sum()

        return lax.fori_loop(0, 99, step, (y, y[:16]))

    _, spilled_bytes, _ = resources.assemble(ptx_of(fn, np.ones((99, 25)), 90))
    assert spilled_bytes == 0
