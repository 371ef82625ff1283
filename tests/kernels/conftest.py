import importlib.util
import os

import pytest

import jaxrig

MISSING = [
    name
    for name in ("triton", "jax_triton", "jax_cuda13_plugin")
    if not importlib.util.find_spec(name)
]
if MISSING and os.environ.get("REQUIRE_TRITON") == "1":
    raise pytest.UsageError(f"REQUIRE_TRITON=1, but tests would skip for want of {MISSING}.")


@pytest.fixture
def with_triton(monkeypatch, tmp_path):
    if {"triton", "jax_triton"} & set(MISSING):
        pytest.skip("needs the triton extra")
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))


@pytest.fixture
def with_plugin(with_triton):
    if MISSING:
        pytest.skip("needs jax-cuda13-plugin")


@pytest.fixture(params=["xla", "interpret", pytest.param("triton", marks=pytest.mark.gpu)])
def mode(request):
    """Each way to run a kernel. `deterministic` spares a GPU the tuning."""
    if request.param == "interpret":
        request.getfixturevalue("with_triton")
    with jaxrig.override(kernels=request.param, deterministic=request.param == "triton"):
        yield request.param
