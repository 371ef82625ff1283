import os
import shutil

import pytest

# `MPIRUN` may list several, as `PATH` does.
LAUNCHERS = os.environ.get("MPIRUN", "mpirun").split(os.pathsep)
ON_LOOPBACK = {"OMPI_MCA_oob_tcp_if_include": "lo"}  # Open MPI 4 passes it over unless told


@pytest.mark.parametrize("mpirun", LAUNCHERS)
@pytest.mark.parametrize("coordinator", ["auto", "127.0.0.1:7000"])
def test_two_processes(job, mpirun, coordinator):
    assert shutil.which(mpirun), "Install Open MPI, or name its mpirun in MPIRUN."
    options = "--allow-run-as-root --oversubscribe --bind-to none -n 2"
    reports = job(mpirun, *options.split(), JAXRIG_COORDINATOR=coordinator, **ON_LOOPBACK)
    assert [(r["launcher"], r["process_id"], r["total"]) for r in reports] == [
        ("Open MPI", 0, 7),
        ("Open MPI", 1, 7),
    ]
    assert sum(r["cores"] for r in reports) == max(2, len(os.sched_getaffinity(0)))
