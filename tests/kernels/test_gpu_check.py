"""The check for a GPU ends, and keeps what it has found, when a part of it hangs or fails."""

import functools
import importlib
import os
import sys
import time

import gpu_check
import psutil
import pytest

from helpers import ROOT

HANGS = """
import pathlib, signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
pathlib.Path(sys.argv[1]).write_text(str(worker.pid))
time.sleep(60)
"""


@pytest.mark.slow
def test_a_hung_step_is_killed_with_its_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "SECONDS_TO_REPORT", 0.1)
    python = gpu_check.Python(sys.executable, seconds=3, workers=1)
    assert not python.passes("-c", HANGS, tmp_path / "pid")
    deadline = time.monotonic() + 10
    while is_alive(int((tmp_path / "pid").read_text())):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_workload_that_fails_costs_only_its_own_figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "benchmarks")
    jobs = {
        "raises": functools.partial(int, "no number"),
        "dies": functools.partial(os._exit, 1),
        "works": functools.partial(dict, case=functools.partial(dict, jaxrig=1.0)),
    }
    found = dict(importlib.import_module("gpu_speed").time_in_turn(jobs, as_gpu=True, seconds=120))
    assert "ValueError" in found["raises"]
    assert found["dies"] == "Its process died."
    assert found["works"] == {"case": {"jaxrig": 1.0}}
