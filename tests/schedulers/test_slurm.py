"""The node's four GPUs are device files with nothing behind them: only their binding is seen."""

import os
import shutil
import subprocess
import time

import pytest

CONFIGURATION = """
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1024
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=8192 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    assert shutil.which("slurmctld"), "Install slurmctld, slurmd and slurm-client."
    folder = tmp_path_factory.mktemp("slurm")
    for i in range(4):
        os.mknod(folder / f"gpu{i}", 0o20600, os.makedev(240, i))  # a number kept for local use
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    own = {"SLURM_CONF": str(folder / "slurm.conf")}
    env = os.environ | own
    commands = ["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]
    daemons = [subprocess.Popen(command, env=env) for command in commands]
    try:
        deadline = time.monotonic() + 60
        while b"idle" not in subprocess.run(["sinfo"], env=env, capture_output=True).stdout:
            assert time.monotonic() < deadline, f"SLURM did not start: see {folder}."
            time.sleep(0.5)
        yield own
    finally:
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


@pytest.fixture
def sbatch(fresh):
    """The words that run a command in a batch script, as `job` takes them."""
    script = fresh.write("batch.sh", '#!/bin/sh\nexec "$@"\n')
    return lambda options: ["sbatch", "--wait", *options.split(), script]


@pytest.mark.parametrize("coordinator", ["auto", "127.0.0.1:7000"])
def test_two_tasks_in_a_batch_job(job, slurm, sbatch, coordinator):
    reports = job(*sbatch("-n2 -c1"), "srun", JAXRIG_COORDINATOR=coordinator, **slurm)
    assert [(r["launcher"], r["process_id"], r["cores"], r["total"]) for r in reports] == [
        ("SLURM", 0, 1, 7),
        ("SLURM", 1, 1, 7),
    ]


def test_a_batch_script_has_all_of_its_cores_and_only_its_memory(job, slurm, sbatch):
    [report] = job(*sbatch("-n2 -c1 --mem=2G"), **slurm)
    assert (report["cores"], report["num_processes"]) == (2, None)
    assert 2**30 < report["free"] < 2**31


@pytest.mark.parametrize(
    ("options", "visible", "gpus"),
    [
        ("-n2 --gpus-per-task=1", ["0", "1"], ["all", "all"]),
        ("-n2 --gpus-per-task=2", ["0,1", "2,3"], ["all", "all"]),
        ("-n2 --gres=gpu:4", ["0,1,2,3"] * 2, ["0,1", "2,3"]),
        ("-n1 --gres=gpu:4", ["0,1,2,3"], ["all"]),
    ],
)
def test_each_task_takes_its_gpus(job, slurm, options, visible, gpus):
    reports = job("srun", *options.split(), JAXRIG_COORDINATOR="auto", **slurm)
    assert [(r["visible"], r["gpus"]) for r in reports] == list(zip(visible, gpus, strict=True))
