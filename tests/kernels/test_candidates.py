"""Every candidate of every kernel agrees with its reference, over several rounds of blocks."""

import jax
import numpy as np
import pytest

import jaxrig
from jaxrig import kernels
from jaxrig._triton import gpus
from jaxrig.kernels import _define, _tuning
from jaxrig.kernels._instance import Instance
from jaxrig.kernels._trials import Trial

SHAPES = {
    "chi2": lambda n, p: [(n * p,)] * 3,
    "cstat": lambda n, p: [(n * p,)] * 2,
    "glm_loglike": lambda n, p: [(p,), (n, p), (n,)],
    "normal_equations": lambda n, p: [(n, p), (n,), (n,)],
}


def check_each(name, shapes, dtype, runner, candidates):
    kernel = _define.defined[name]
    options = (("family", "poisson"),) if name == "glm_loglike" else ()
    types = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    trial = Trial(Instance(kernel, options, types, 0, bool(kernel.slopes)), runner)
    for candidate in candidates:
        function = trial.checked(candidate)
        for once, again in zip(function(*trial.arrays), function(*trial.arrays), strict=True):
            np.testing.assert_array_equal(once, again)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_few_programs_and_the_last_candidate(with_triton, name):
    from jaxrig._triton import interpreter

    last = _tuning.candidates(name, _define.defined[name].space)[-1] | {"PROGRAMS": 2}
    check_each(name, SHAPES[name](260, 19), np.float64, interpreter.run, [last])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", SHAPES)
def test_every_candidate_on_the_gpu(name, dtype):
    candidates = _tuning.candidates(name, _define.defined[name].space)
    check_each(name, SHAPES[name](1_000_003, 19), dtype, gpus.attached().runner, candidates)


@pytest.mark.gpu
def test_past_two_to_the_31_on_the_gpu():
    if jaxrig.devices()[0].memory < 55 * 2**30:
        pytest.skip("needs a GPU with 80 GB")
    rate = jax.jit(lambda: jax.numpy.zeros(2**31 + 5, np.float32).at[-1].set(3))()
    with jaxrig.override(kernels="triton", deterministic=True):
        assert kernels.cstat(rate, 0) == 6
