import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig
from jaxrig._hardware import devices, vendors


def test_the_devices_are_jaxs():
    found = jaxrig.devices()
    assert [info.device for info in found] == jax.devices()
    assert found[0].vendor == "CPU"
    assert found[0].memory > 2**28


@pytest.mark.parametrize(
    "name",
    ["fp64", "FP32", "fp16", "bf16", "int8", "int32", "int64", np.complex128, jnp.bfloat16, bool],
)
def test_a_cpu_supports_every_type_whatever_x64_is(name):
    with jaxrig.override(x64=False):
        assert jaxrig.devices()[1].supports(name) is True


@pytest.mark.parametrize("name", ["fp65", str, None, 3])
def test_a_name_that_is_no_type(name):
    with pytest.raises(ValueError, match=r"not a number type.*fp64"):
        jaxrig.devices()[0].supports(name)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("wide", "narrow"), [("float64", "float32"), ("int64", "int32")])
def test_the_probe_exposes_a_narrower_stand_in(monkeypatch, wide, narrow):
    monkeypatch.setattr(jnp, "add", lambda a, b: (a.astype(narrow) + b.astype(narrow)).astype(wide))
    assert not devices._probe(jax.devices()[0], np.dtype(wide))


@pytest.mark.parametrize(
    ("description", "name", "lacks_fp64"),
    [
        ("cuda NVIDIA H100 80GB HBM3", "NVIDIA", False),
        ("cuda Tesla V100", "NVIDIA", False),
        ("rocm AMD Instinct MI300X", "AMD", False),
        ("cuda Iluvatar BI-V150", "Iluvatar", True),
        ("tpu TPU v5 lite", "Google", True),
        ("METAL Metal", "Apple", True),
        ("npu Ascend910B", "Ascend", True),
        ("ptpu S2", "Sunrise", True),
        ("oneapi Intel(R) Data Center GPU Max", "Intel", False),
        ("input device", "unknown", False),
    ],
)
def test_vendors(description, name, lacks_fp64):
    vendor = vendors.identify(description)
    assert (vendor.name, "float64" in vendor.lacks) == (name, lacks_fp64)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
def test_affinity_bounds_the_budget(fresh):
    fresh("""
        os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
        found = jaxrig.configure()
        assert (found.cores, found.cpu_devices, found.source("cores")) == (1, 1, "default (affinity)")
    """)
