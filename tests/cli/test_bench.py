import json

import gpu_check
import pytest


@pytest.mark.shares_programs
def test_bench(fresh):
    words = ["--rows", "1,000", "--columns", "3", "--json", "my report.json"]
    done = fresh.python("-m", "jaxrig", "bench", *words, JAXRIG_PLATFORM="cpu", JAXRIG_X64="off")
    assert done.returncode == 0, done.stderr
    assert "1,000 rows of 3 columns in float32" in done.stdout
    report = json.loads((fresh.folder / "my report.json").read_text())
    assert (
        report["format"],
        report["settings"]["x64"],
        report["device"]["device"][:3].lower(),
    ) == (1, False, "cpu")
    assert len(report["kernels"]) == 6
    entry = report["kernels"]["glm_loglike poisson"]
    assert entry["bytes"] == 4 * (3000 + 1000 + 3 + 3 + 1)
    seconds = entry["seconds"]
    assert seconds["triton"] is None
    assert "needs a GPU" in entry["why_not_triton"]
    assert entry["speed_up"]["auto"] == seconds["xla"] / seconds["auto"]
    copy_seconds = entry["bytes"] / report["copy_bytes_per_second"]
    assert entry["share_of_copy"]["xla"] == pytest.approx(copy_seconds / seconds["xla"])
    assert sum("Triton did not run" in miss for miss in gpu_check.misses(report)) == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--rows", "1,5"], "not a whole number"),
        (["--rows", "1e15"], "Give fewer --rows"),
        (["--json", "no/such/folder.json"], "cannot be written"),
    ],
)
def test_bench_refuses_before_it_works(fresh, words, message):
    done = fresh.python("-m", "jaxrig", "bench", *words, JAXRIG_PLATFORM="cpu")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize(
    ("kind", "speed_up", "share", "misses"),
    [
        ("NVIDIA H100", 1.7, 0.85, 0),
        ("NVIDIA H100", 1.5, 0.7, 2),
        ("A10", 1.0, 0.5, 0),
        ("A10", 0.8, 0.5, 1),
    ],
)
def test_the_targets_of_the_gpu_check(kind, speed_up, share, misses):
    entry = {
        "speed_up": {"auto": speed_up},
        "share_of_copy": {"auto": share},
        "why_not_triton": None,
    }
    report = {"device": {"kind": kind}, "kernels": {"glm_loglike poisson": entry}}
    assert len(gpu_check.misses(report)) == misses


def test_the_gpu_check_needs_no_installed_jaxrig(fresh):
    """With -S, the packages are found through PYTHONPATH alone, and jaxrig is not among them."""
    packages = gpu_check.Path(pytest.__file__).parents[1]
    done = fresh.python(
        "-S",
        gpu_check.__file__,
        "bench",
        PYTHONPATH=str(packages),
        CUDA_VISIBLE_DEVICES="",
        ROCR_VISIBLE_DEVICES="",
        OUT=".",
    )
    assert done.returncode == 1
    assert "jaxrig: platform='gpu'" in done.stderr
    assert "bench: FAILED" in done.stdout
