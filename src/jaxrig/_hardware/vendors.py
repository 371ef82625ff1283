"""Who makes a device, and the number types that it is said to lack.

The rows from Hygon to Sunrise follow the FlagGems project's table of its back ends, and those for
Google and Apple follow JAX's issue tracker. A probe of the live device overrules them.
"""

import re
from typing import NamedTuple


class Vendor(NamedTuple):
    name: str
    aliases: tuple[str, ...] = ()
    """Other words for it in a platform's name or a device's kind."""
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
    """The first vendor that a description of a device names."""
    for vendor in VENDORS:
        words = "|".join((vendor.name, *vendor.aliases))
        if re.search(rf"(?<![a-z])({words})(?![a-z])", description, re.IGNORECASE):
            return vendor
    return Vendor("unknown")
