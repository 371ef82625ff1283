"""Device vendors, the dtypes that each is said to lack, and the detection of GPU drivers.

The rows from Hygon to Sunrise follow the FlagGems project's table of its back ends, and those for
Google and Apple follow JAX's issue tracker. A probe of the live device overrules them.
"""

import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

# Per platform: its driver's device file, and the variables that list the visible devices.
_DRIVERS = {
    "cuda": ("/dev/nvidiactl", "CUDA_VISIBLE_DEVICES"),
    "rocm": ("/dev/kfd", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
}
# Under WSL all vendors share one device file, so their libraries tell them apart.
_WSL_DEVICE = "/dev/dxg"
_WSL_LIBRARIES = {"cuda": "/usr/lib/wsl/lib/libcuda.so.1", "rocm": "/opt/rocm"}

GPU_PLATFORMS = tuple(_DRIVERS)


class Vendor(NamedTuple):
    name: str
    aliases: tuple[str, ...] = ()
    """Other words for the vendor in a platform's name or a device's kind."""
    lacks: tuple[str, ...] = ()


VENDORS = (
    Vendor("Hygon", ("dcu",)),
    Vendor("MetaX", ("maca",)),
    Vendor("Cambricon", ("mlu",), lacks=("float64",)),
    Vendor("Iluvatar", ("corex",), lacks=("float64",)),
    Vendor("Moore Threads", ("musa", "mthreads"), lacks=("float64",)),
    Vendor("Kunlunxin", lacks=("float64",)),
    Vendor("Ascend", ("npu",), lacks=("float64",)),
    Vendor("TsingMicro", lacks=("float64", "int64")),
    Vendor("Enflame", ("gcu",), lacks=("float64", "int64")),
    Vendor("AIPU", lacks=("float64", "bfloat16", "int64")),
    Vendor("Sunrise", ("ptpu",), lacks=("float64", "bfloat16", "int64")),
    Vendor("Google", ("tpu",), lacks=("float64",)),
    Vendor("Apple", ("metal", "mps"), lacks=("float64",)),
    Vendor("Intel", ("oneapi", "sycl", "xpu")),
    # Last, because other makers' devices also run under the names cuda and rocm.
    Vendor("NVIDIA", ("cuda",)),
    Vendor("AMD", ("rocm",)),
    Vendor("CPU"),
)


def identify(description: str) -> Vendor:
    """Return the first vendor that a description of a device names."""
    for vendor in VENDORS:
        words = "|".join((vendor.name, *vendor.aliases))
        if re.search(rf"(?<![a-z])({words})(?![a-z])", description, re.IGNORECASE):
            return vendor
    return Vendor("unknown")


def why_no_gpu(platform: str) -> str | None:
    """Return the reason that no GPU of a platform is visible, or `None` if one is."""
    file, *variables = _DRIVERS[platform]
    is_in_wsl = Path(_WSL_DEVICE).exists() and Path(_WSL_LIBRARIES[platform]).exists()
    if not (Path(file).exists() or is_in_wsl):
        return f"{file} does not exist"
    for variable in variables:
        if _listed(variable) == []:
            return f"{variable}={os.environ[variable]!r} hides it"
    return None


def visible_gpus(platform: str) -> list[str] | None:
    """Return the GPUs that a platform's variables list, or `None` if no variable is set."""
    lists = [_listed(variable) for variable in _DRIVERS[platform][1:]]
    return min((names for names in lists if names is not None), key=len, default=None)


def _listed(variable: str) -> list[str] | None:
    """Return the devices that a variable lists, or `None` if it allows all.

    Like the drivers, stop at an entry that names no device, such as -1 or SLURM's NoDevFiles.
    """
    if os.environ.get(variable, "all") == "all":  # NVIDIA's containers use "all"
        return None
    entries = map(str.strip, os.environ[variable].split(","))
    return list(itertools.takewhile(re.compile(r"\d|GPU-|MIG-").match, entries))
