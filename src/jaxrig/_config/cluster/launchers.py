"""Detection of this process's rank in a job that `srun` or `mpirun` started, from their variables.

JAX's own detection would go on to query cloud metadata servers.
"""

import importlib.util
import os
import re
import socket
import zlib
from collections.abc import Callable
from typing import NamedTuple

from jaxrig._hardware.allocations import int_variable
from jaxrig._support.errors import ConfigError

_LOOPBACK = "127.0.0.1"
_ORTE_ADDRESS = "OMPI_MCA_orte_hnp_uri"
_PORTS = range(2**16 - 2**12, 2**16)  # the range that JAX chooses from


class Launch(NamedTuple):
    """A process's place in a job, as the launcher's variables give it."""

    launcher: str
    num_processes: int
    process_id: int
    local_process_id: int
    job: str
    """An identifier that all the job's processes share, from which they derive the same port."""
    first_host: Callable[[], str]

    def coordinator(self) -> str:
        port = (
            int_variable("JAX_COORDINATOR_PORT")
            or _PORTS[zlib.crc32(self.job.encode()) % len(_PORTS)]
        )
        return f"{self.first_host()}:{port}"


def find() -> Launch | None:
    """Return this process's launch, if any. Open MPI wins, since `mpirun` may run inside SLURM."""
    return _open_mpi() or _slurm()


def _open_mpi() -> Launch | None:
    if not (count := int_variable("OMPI_COMM_WORLD_SIZE")):
        return None
    # Open MPI 4 sets the first variable, and Open MPI 5 only the second.
    job = os.environ.get(_ORTE_ADDRESS) or os.environ.get("PMIX_NAMESPACE", "")
    is_on_one_host = int_variable("OMPI_COMM_WORLD_LOCAL_SIZE") == count
    ranks = int_variable("OMPI_COMM_WORLD_RANK"), int_variable("OMPI_COMM_WORLD_LOCAL_RANK")
    return Launch(
        "Open MPI", count, *ranks, job, lambda: _LOOPBACK if is_on_one_host else _mpi_host(job)
    )


def _mpi_host(job: str) -> str:
    """Return the host of process 0.

    Open MPI's variables name only the host of `mpirun`, which is where process 0 runs by default.
    """
    if address := re.search(r"tcp://([^,:]+)|tcp6://\[([^,\]]+)", job):
        return address[1] or f"[{address[2]}]"
    if importlib.util.find_spec("mpi4py"):
        from mpi4py import MPI

        return str(MPI.COMM_WORLD.bcast(socket.gethostname()))
    if namespace := re.fullmatch(r"(?:prterun|mpirun|mpiexec)-(.+)-\d+@\d+", job):
        return namespace[1]
    raise ConfigError(
        "coordinator='auto' found Open MPI, but its variables do not name the host of process 0. "
        "Install mpi4py, or set coordinator='host:port' to that host."
    )


def _slurm() -> Launch | None:
    count = int_variable("SLURM_STEP_NUM_TASKS") or int_variable("SLURM_NTASKS")
    hosts = os.environ.get("SLURM_STEP_NODELIST")  # unset in the batch script itself
    if not (count and hosts and "SLURM_PROCID" in os.environ):
        return None
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]  # "n[03-09],m" -> "n03"
    job = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    ranks = int_variable("SLURM_PROCID"), int_variable("SLURM_LOCALID")
    return Launch("SLURM", count, *ranks, job, lambda: _LOOPBACK if first == hosts else first)
