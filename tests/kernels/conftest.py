import pytest

import jaxrig


@pytest.fixture(
    params=[
        "xla",
        pytest.param("interpret", marks=pytest.mark.triton),
        pytest.param("triton", marks=pytest.mark.gpu),
    ]
)
def mode(request):
    """Each way to run a kernel. `deterministic` spares a GPU the tuning."""
    if request.param == "interpret":
        request.getfixturevalue("with_triton")
    with jaxrig.override(kernels=request.param, deterministic=request.param == "triton"):
        yield request.param
