"""Checks jaxrig on a GPU, with no network and nothing installed: `python3 tests/gpu_check.py`.

Packages that the machine lacks may be on PYTHONPATH. The benchmarks' reports are written to
gpu-bench.json and gpu-speed.json, in the folder that $OUT names or else in the working folder.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NOISE = 0.05
H100_SPEED_UP, H100_SHARE_OF_COPY = 1.6, 0.8


def python_that_finds_jaxrig(folder):
    """Tests start processes with a PYTHONPATH of their own, so ours goes into a .pth file."""
    venv.create(folder, symlinks=True)
    paths = [ROOT / "src", *(Path(entry).resolve() for entry in sys.path[1:])]
    (packages,) = Path(folder).glob("lib/python*/site-packages")
    (packages / "jaxrig.pth").write_text("".join(f"{path}\n" for path in paths))
    return Path(folder, "bin", "python")


def passes(python, *words, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= variables
    return subprocess.run([python, *map(str, words)], cwd=ROOT, env=env).returncode == 0


def pytest_passes(python, most_workers, *words, **variables):
    # pytest-benchmark, if the machine has it, warns under xdist, and warnings are errors here.
    options = ["-p", "no:benchmark"]
    if importlib.util.find_spec("xdist"):
        options += ["-n", "auto", "--maxprocesses", most_workers]
    return passes(python, "-m", "pytest", *options, *words, **variables)


def report_path(name):
    return Path(os.environ.get("OUT", "."), name).resolve()


def one_gpu():
    names = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    return {name: os.environ.get(name, "0").partition(",")[0] for name in names}


def gpu(python):
    """The kernels' tests on the GPU, and every other test that is marked for one."""
    return pytest_passes(python, 4, "--gpu", "-k", "kernels or gpu")


def calls(python):
    """The tests of `map`, fits, chains and NaNs on one GPU."""
    folders = (f"tests/{name}" for name in ("compile", "parallel", "fitting", "sampling", "nans"))
    return pytest_passes(python, 8, "--gpu", "-m", "not fresh", *folders, **one_gpu())


def speed(python):
    script, path = "tests/benchmarks/gpu_speed.py", report_path("gpu-speed.json")
    return passes(python, script, "--json", path, **one_gpu())


def bench(python):
    path = report_path("gpu-bench.json")
    settings = {"JAXRIG_PLATFORM": "gpu", "JAXRIG_CACHE_DIR": "off"}
    if not passes(python, "-m", "jaxrig", "bench", "--json", path, **settings):
        return False
    missed = misses(json.loads(path.read_text()))
    print(*missed or ["Every target is met."], sep="\n", flush=True)
    return not missed


def suite(python):
    """The whole suite, which expects several devices and so runs on the CPU."""
    return pytest_passes(python, 8, CUDA_VISIBLE_DEVICES="", ROCR_VISIBLE_DEVICES="")


def misses(report):
    found = []
    for name, entry in report["kernels"].items():
        speed_up, share = entry["speed_up"]["auto"], entry["share_of_copy"]["auto"]
        has_target = name.startswith("glm_loglike") and "H100" in report["device"]["kind"]
        if entry["why_not_triton"]:
            found.append(f"{name}: Triton did not run: {entry['why_not_triton']}")
        if speed_up < (least := H100_SPEED_UP if has_target else 1 - NOISE):
            found.append(f"{name}: auto is {speed_up:.2f} times as fast as XLA, not {least}.")
        if has_target and share < H100_SHARE_OF_COPY:
            found.append(
                f"{name}: auto has {share:.2f} of a copy's speed, not {H100_SHARE_OF_COPY}."
            )
    return found


def main():
    steps = {step.__name__: step for step in (gpu, calls, bench, speed, suite)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(steps)}; by default all")
    names = parser.parse_args().steps or list(steps)
    if unknown := set(names) - set(steps):
        parser.error(f"{min(unknown)} is not one of {', '.join(steps)}")
    with tempfile.TemporaryDirectory() as folder:
        python = python_that_finds_jaxrig(folder)
        outcomes = {name: steps[name](python) for name in names}
    for name, has_passed in outcomes.items():
        print(f"{name}: {'passed' if has_passed else 'FAILED'}")
    return 0 if all(outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
