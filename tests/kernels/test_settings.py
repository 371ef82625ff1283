"""The setting and the tuning space, with or without Triton."""

import json

import pytest

import jaxrig
from jaxrig.kernels import Size, _tuning

SPACE = {"BLOCK": [4, 8], "num_warps": [2]}


def test_with_no_gpu_and_no_configure(fresh):
    fresh(
        """
        import logging
        from jaxrig import kernels
        assert not is_running()
        logging.basicConfig(level="INFO", filename="log")
        value = kernels.chi2([1, 2], 0, 1)
        assert (value, value.dtype) == (5, "float32") and "triton" not in sys.modules
        assert "chi2 uses XLA: JAX runs on cpu here" in open("log").read()
        with raises("cstat", "needs a GPU", "JAXRIG_KERNEL_CSTAT=auto"):
            kernels.cstat(1, 1)
        with warns_once("Did you mean JAXRIG_KERNEL_NORMAL_EQUATIONS?"):
            kernels.normal_equations([[1]], [1], 1)
        sys.modules["triton"] = None
        with jaxrig.override(kernels="interpret"), raises("Triton cannot be imported", "extra"):
            kernels.chi2([1, 2], 0, 1)
        with kernels.target("cuda", 90) as gpu:
            assert kernels.chi2([1, 2], 0, 1) == 5
            with raises("Triton cannot be imported"):
                gpu.compile(kernels.chi2, 1, 0, 1)
        """,
        JAX_PLATFORMS="cpu",
        JAXRIG_KERNEL_CSTAT="triton",
        JAXRIG_KERNEL_NORMAL_EQUATION="xla",
    )


def test_tritons_own_variable(with_triton, fresh):
    fresh(
        """
        import triton
        with jaxrig.timeline(tiles=True) as timeline:
            assert jaxrig.kernels.chi2([1, 2], 0, 1) == 5
        assert [event.worker for event in timeline.events] == ["chi2:0"]
        with jaxrig.kernels.target("cuda", 90) as gpu, raises("imported under TRITON_INTERPRET"):
            gpu.compile(jaxrig.kernels.chi2, 1, 0, 1)
        """,
        TRITON_INTERPRET="1",
    )


def test_doctor_and_cache_show_the_kernels(fresh):
    fresh("""
        from jaxrig._triton import first_use
        from jaxrig.kernels import _trials
        with first_use.open_store().record({"kernel": "chi2", "gpu": "G"}) as record:
            record.write(_trials.TuningResult({"BLOCK": 8}, 1.0, 3.0)._asdict())
    """)
    done = fresh.python(
        "-m", "jaxrig", "doctor", "--json", JAX_PLATFORMS="cpu", JAXRIG_KERNEL_CHI2="triton"
    )
    report = json.loads(done.stdout)
    assert [row["uses"] for row in report["kernels"]] == ["nothing", "XLA", "XLA", "XLA"]
    assert all("needs a GPU" in row["reason"] for row in report["kernels"])
    assert [row["reason"] for row in report["tuning"]] == [
        "Triton is 3.00 times as fast as XLA, with BLOCK=8"
    ]
    assert (done.returncode, len(report["problems"])) == (1, 1)
    assert "Removed 1 tuning result." in fresh.python("-m", "jaxrig", "cache", "clear").stdout
    assert not list(fresh.folder.rglob("tuning"))


def test_buckets():
    def bucketed(bucket, axis=0):
        return [Size("x", axis, bucket).of({"x": (n, 2)}) for n in (1, 32, 33, 65)]

    assert bucketed("exact") == [1, 32, 33, 65]
    assert bucketed("multiple_of_32") == [32, 32, 64, 96]
    assert bucketed("power_of_two") == [1, 32, 64, 128]
    assert bucketed("exact", None) == [2, 64, 66, 130]
    with pytest.raises(ValueError, match="power_of_two"):
        Size("x", 0, "pow2")


@pytest.fixture
def candidates_with(tmp_path, monkeypatch):
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")

    def candidates(text):
        (tmp_path / "jaxrig-kernels.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return [tuple(c.values()) for c in _tuning.candidates("mine", SPACE)]

    return candidates


def test_a_file_adds_values_after_the_defaults(candidates_with):
    found = candidates_with("[other]\nA = 1\n[mine]\nnum_warps = 1\nBLOCK = [16, 4]")
    assert found == [(4, 2), (4, 1), (8, 2), (8, 1), (16, 2), (16, 1)]
    with pytest.warns(jaxrig.JaxrigWarning, match=r"Did you mean \[mine\]"):
        assert candidates_with("[Mines]\nBLOCK = 16") == [(4, 2), (8, 2)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[mine]\nblock = [1]", "Did you mean 'BLOCK'"),
        ("[mine]\nBLOCK = ['16']", "values such as 4"),
        ("[mine]\nBLOCK = [0]", "values such as 4"),
        ("BLOCK = [16]", "for no kernel"),
        ("[mine]\nBLOCK = 16, 32", "must be TOML"),
        (f"[mine]\nBLOCK = {list(range(1, 300))}", "limit is 256"),
    ],
    ids=range(6),
)
def test_mistakes_in_the_file(candidates_with, text, words):
    with pytest.raises(jaxrig.ConfigError, match=words):
        candidates_with(text)
