"""Checks jaxrig on a GPU, with no network and nothing installed: `python3 tests/gpu_check.py`.

Packages that the machine lacks may be on PYTHONPATH. Each step writes a report, such as
gpu-fits.xml or gpu-speed.json, in the folder that $OUT names or else in the working folder.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NOISE = 0.05
H100_SPEED_UP, H100_SHARE_OF_COPY = 1.6, 0.8
SECONDS_TO_REPORT = 20
FOLDERS = {
    "fusing": ["compile"],
    "maps": ["inputs", "jaxpr", "parallel", "nans"],
    "fits": ["fitting"],
    "chains": ["sampling"],
}
"""The folders of tests that each step runs on one GPU."""


def python_that_finds_jaxrig(folder):
    """Tests start processes with a PYTHONPATH of their own, so ours goes into a .pth file."""
    venv.create(folder, symlinks=True)
    paths = [ROOT / "src", *(Path(entry).resolve() for entry in sys.path[1:])]
    (packages,) = Path(folder).glob("lib/python*/site-packages")
    (packages / "jaxrig.pth").write_text("".join(f"{path}\n" for path in paths))
    return Path(folder, "bin", "python")


@dataclasses.dataclass
class Python:
    """Runs a step's command, within its limits."""

    path: Path
    seconds: float
    workers: int

    def passes(self, *words, **variables):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        env |= {"PYTHONUNBUFFERED": "1"} | variables
        process = subprocess.Popen([self.path, *map(str, words)], cwd=ROOT, env=env)
        try:
            return process.wait(self.seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"\nThe step is stopped, after {self.seconds:g} s.", flush=True)
            stop(process)
            return False

    def pytest_passes(self, step, *words, **variables):
        # pytest-benchmark, if the machine has it, warns under xdist, and warnings are errors here.
        options = ["-p", "no:benchmark", f"--junitxml={report_path(f'gpu-{step}.xml')}"]
        if importlib.util.find_spec("xdist"):
            options += ["-n", "auto", "--maxprocesses", self.workers, "--dist", "worksteal"]
        return self.passes("-m", "pytest", *options, *words, **variables)


def stop(process):
    """Ctrl-C has pytest write its report. A process that waits for a hung kernel must be killed."""
    import psutil

    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(SECONDS_TO_REPORT)
    for member in (*family, process):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def report_path(name):
    return Path(os.environ.get("OUT", "."), name).resolve()


def one_gpu():
    names = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    return {name: os.environ.get(name, "0").partition(",")[0] for name in names}


def gpu(python):
    """The kernels' tests on the GPU, and every other test that is marked for one."""
    return python.pytest_passes("gpu", "--gpu", "-k", "kernels or gpu")


def tests_on_one_gpu(step, *names):
    def run(python):
        folders = (f"tests/{name}" for name in names)
        return python.pytest_passes(step, "--gpu", "-m", "not fresh", *folders, **one_gpu())

    return run


def speed(python):
    script, path = "tests/benchmarks/gpu_speed.py", report_path("gpu-speed.json")
    return python.passes(script, "--json", path, "--workers", python.workers, **one_gpu())


def bench(python):
    path = report_path("gpu-bench.json")
    settings = {"JAXRIG_PLATFORM": "gpu", "JAXRIG_CACHE_DIR": "off"}
    if not python.passes("-m", "jaxrig", "bench", "--json", path, **settings):
        return False
    missed = misses(json.loads(path.read_text()))
    print(*missed or ["Every target is met."], sep="\n", flush=True)
    return not missed


def suite(python):
    """The whole suite, which expects several devices and so runs on the CPU."""
    return python.pytest_passes("suite", CUDA_VISIBLE_DEVICES="", ROCR_VISIBLE_DEVICES="")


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
    steps = {"gpu": gpu} | {step: tests_on_one_gpu(step, *x) for step, x in FOLDERS.items()}
    steps |= {"bench": bench, "speed": speed, "suite": suite}  # the answers come first
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(steps)}; by default all")
    parser.add_argument("--seconds", type=float, default=540, help="the limit for each step")
    parser.add_argument("--workers", type=int, default=16, help="the most processes in a step")
    arguments = parser.parse_args()
    names = arguments.steps or list(steps)
    if unknown := set(names) - set(steps):
        parser.error(f"{min(unknown)} is not one of {', '.join(steps)}")
    with tempfile.TemporaryDirectory() as folder:
        python = Python(python_that_finds_jaxrig(folder), arguments.seconds, arguments.workers)
        outcomes = {name: steps[name](python) for name in names}
    for name, has_passed in outcomes.items():
        print(f"{name}: {'passed' if has_passed else 'FAILED'}")
    return 0 if all(outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
