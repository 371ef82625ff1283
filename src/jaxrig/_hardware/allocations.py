"""The cores, memory and GPUs that a batch scheduler has allocated to this job on this machine."""

import os
import platform
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxrig._hardware import cgroups

Cores = tuple[int, str]
"""A number of cores, and the environment variable that gave it."""

_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_SLURM_GPUS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE", "CUDA_VISIBLE_DEVICES")
# SLURM numbers a batch script's step, and an interactive one, down from 2**32.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def cores() -> Iterator[Cores]:
    """Yield, for each scheduler in use, its most specific count of this process's cores."""
    for counts in (_slurm(), _pbs(), _grid_engine(), _lsf()):
        yield from [found for found in counts if found[0]][:1]


def is_per_task(variable: str) -> bool:
    """Return whether a variable counts one task's cores, and not those that all tasks share."""
    return variable == "SLURM_CPUS_PER_TASK" or (variable == "NCPUS" and _is_mpi_rank())


def memory() -> int | None:
    """Return the SLURM allocation in bytes, if any. Only some sites enforce it."""
    megabytes = int_variable("SLURM_MEM_PER_NODE")
    megabytes = megabytes or int_variable("SLURM_MEM_PER_CPU") * int_variable("SLURM_CPUS_ON_NODE")
    return megabytes * 2**20 or None


def excludes_gpus() -> bool:
    """Return whether this is a SLURM job without GPUs, though its node may have some."""
    return "SLURM_JOB_ID" in os.environ and not any(map(os.environ.get, _SLURM_GPUS))


def int_variable(variable: str) -> int:
    """Return a variable's value as a whole number, or 0 if it is unset or is not one."""
    return _total([os.environ.get(variable, "").strip()])


def _slurm() -> list[Cores]:
    step = os.environ.get("SLURM_STEP_ID", "")
    is_task = _is_mpi_rank() or (step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP)
    counts = _counts("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")
    return counts if is_task else counts[::-1]  # a batch script gets all the node's cores


def _pbs() -> list[Cores]:
    """Return PBS's counts. `NCPUS` is for one rank, and the node file has a line for each rank."""
    ranks = len(_on_this_host((row[0], "1") for row in _rows("PBS_NODEFILE")))
    whole = int_variable("NCPUS") * ranks if ranks > 1 and not _is_mpi_rank() else 0
    return [(whole, "PBS_NODEFILE"), *_counts("NCPUS", "PBS_NUM_PPN", "PBS_NP")]


def _grid_engine() -> list[Cores]:
    """Return Grid Engine's counts. `NSLOTS` comes last, since it covers all the job's machines."""
    slots = _on_this_host((row[0], row[1]) for row in _rows("PE_HOSTFILE") if row[1:])
    return [(_total(slots), "PE_HOSTFILE"), *_counts("NSLOTS")]


def _lsf() -> list[Cores]:
    """Return LSF's counts. `LSB_DJOB_NUMPROC` is last, as it covers all the job's machines."""
    words = os.environ.get("LSB_MCPU_HOSTS", "").split()
    slots = _on_this_host(zip(words[::2], words[1::2], strict=False))
    return [(_total(slots), "LSB_MCPU_HOSTS"), *_counts("LSB_DJOB_NUMPROC")]


def _is_mpi_rank() -> bool:
    return any(variable in os.environ for variable in _MPI_RANKS)


def _counts(*variables: str) -> list[Cores]:
    return [(int_variable(variable), variable) for variable in variables]


def _total(texts: Iterable[str]) -> int:
    return sum(int(text) for text in texts if text.isdecimal())


def _rows(variable: str) -> list[list[str]]:
    """Return the words of each line of the file that a variable names."""
    text = cgroups.read_or_empty(Path(os.environ[variable])) if variable in os.environ else ""
    return [row for row in map(str.split, text.splitlines()) if row]


def _on_this_host(slots: Iterable[tuple[str, str]]) -> list[str]:
    """Return the counts of the (host, count) pairs that name this machine."""

    def short(host: str) -> str:
        return host.partition(".")[0].lower()

    return [count for host, count in slots if short(host) == short(platform.node())]
