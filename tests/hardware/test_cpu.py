import os
import platform

import pytest

from jaxrig._hardware import cpu

V1 = "4:memory:/job\n3:cpu,cpuacct:/job\n"
SLURM = {"SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "32"}


@pytest.fixture(autouse=True)
def large_node(monkeypatch):
    monkeypatch.setattr(cpu, "visible_cores", lambda: 64)
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/a/b\n", {"a/cpu.max": "400000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 4),
        (V1, {"cpu/job/cpu.cfs_quota_us": "200000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, 2),
        # In a container the group's own folder is mounted as the top.
        (V1, {"cpu/cpu.cfs_quota_us": "500000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 5),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ("", {}, 64),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, cores):
    tree = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu.core_budget(tmp_path) == (cores, "affinity" if cores == 64 else "cgroup quota")


@pytest.mark.parametrize(
    ("variables", "budget"),
    [
        (SLURM | {"SLURM_STEP_ID": "0"}, (4, "SLURM_CPUS_PER_TASK")),
        (SLURM | {"OMPI_COMM_WORLD_RANK": "0"}, (4, "SLURM_CPUS_PER_TASK")),
        (SLURM, (32, "SLURM_CPUS_ON_NODE")),
        (SLURM | {"SLURM_STEP_ID": "4294967290"}, (32, "SLURM_CPUS_ON_NODE")),
        ({"NCPUS": "2", "PBS_NODEFILE": "n1\nn1.site\nN1\nn1\nn2\n"}, (8, "PBS_NODEFILE")),
        ({"NCPUS": "2", "PBS_NODEFILE": "n1\nn1\n", "PMI_RANK": "1"}, (2, "NCPUS")),
        (
            {"NSLOTS": "48", "PE_HOSTFILE": "n10 40 q UNDEFINED\nn1 8 q UNDEFINED\n"},
            (8, "PE_HOSTFILE"),
        ),
        ({"LSB_DJOB_NUMPROC": "48", "LSB_MCPU_HOSTS": "n2 40 n1 8 "}, (8, "LSB_MCPU_HOSTS")),
        ({"LSB_DJOB_NUMPROC": "48", "LSB_MCPU_HOSTS": "other 48"}, (48, "LSB_DJOB_NUMPROC")),
        ({"SLURM_CPUS_PER_TASK": "", "SLURM_CPUS_ON_NODE": "32"}, (32, "SLURM_CPUS_ON_NODE")),
        ({"NCPUS": "6"}, (6, "NCPUS")),
        ({"PBS_NUM_PPN": "8", "PBS_NP": "16"}, (8, "PBS_NUM_PPN")),
        ({"NSLOTS": " 2 "}, (2, "NSLOTS")),
        ({"LSB_DJOB_NUMPROC": "12"}, (12, "LSB_DJOB_NUMPROC")),
        ({"NSLOTS": "512", "NCPUS": "0", "SLURM_CPUS_PER_TASK": "4(x2)"}, (64, "affinity")),
    ],
)
def test_scheduler_allocations(tmp_path, monkeypatch, variables, budget):
    monkeypatch.setattr(platform, "node", lambda: "n1.site")
    os.environ.update(variables)
    for name in variables.keys() & {"PBS_NODEFILE", "PE_HOSTFILE"}:
        (tmp_path / name).write_text(variables[name])
        os.environ[name] = str(tmp_path / name)
    assert cpu.core_budget(tmp_path) == budget
