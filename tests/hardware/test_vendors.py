import os
from types import SimpleNamespace

import jax
import pytest

from jaxrig._hardware import devices, vendors
from jaxrig._triton import gpus


@pytest.fixture(autouse=True)
def drivers(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    for name, (_, *variables) in vendors._DRIVERS.items():
        monkeypatch.setitem(vendors._DRIVERS, name, (__file__, *variables))


@pytest.mark.parametrize(
    ("platform", "variables", "count"),
    [
        ("cuda", {}, None),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "2, 3"}, 2),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "GPU-8932f937,MIG-41b3359c"}, 2),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "0,2,-1,1"}, 2),
        *(("cuda", {"CUDA_VISIBLE_DEVICES": x}, 0) for x in ("", "-1", "-1,0", "NoDevFiles")),
        ("rocm", {"HIP_VISIBLE_DEVICES": "-1"}, 0),
        ("rocm", {"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "1"}, 1),
    ],
)
def test_which_gpus_can_be_seen(platform, variables, count):
    os.environ.update(variables)
    found = vendors.visible_gpus(platform)
    assert (None if found is None else len(found)) == count
    assert bool(vendors.why_no_gpu(platform)) == (count == 0)


def test_under_wsl_the_makers_libraries_are_the_sign(monkeypatch, tmp_path):
    monkeypatch.setattr(vendors, "_DRIVERS", dict.fromkeys(("cuda", "rocm"), (tmp_path / "no",)))
    monkeypatch.setattr(vendors, "_WSL_LIBRARIES", {"cuda": tmp_path / "no", "rocm": tmp_path})
    monkeypatch.setattr(vendors, "_WSL_DEVICE", tmp_path / "dxg")
    assert vendors.why_no_gpu("rocm")
    (tmp_path / "dxg").touch()
    assert vendors.why_no_gpu("cuda")
    assert not vendors.why_no_gpu("rocm")


@pytest.mark.parametrize(("name", "found"), [("cuda", "cuda"), ("rocm", "rocm"), ("oneapi", None)])
def test_triton_takes_no_other_gpu_for_cuda(monkeypatch, name, found):
    device = SimpleNamespace(platform="gpu", device_kind="a GPU", compute_capability="9.0")
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(devices, "platform_name", lambda device: name)
    assert getattr(gpus.attached.__wrapped__(), "platform", None) == found
