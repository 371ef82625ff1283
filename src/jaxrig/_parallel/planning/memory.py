"""Parses `max_memory`, and checks working memory and results against what is available."""

import math
import numbers
import re
from typing import Any

from jaxrig._hardware import devices as hardware
from jaxrig._hardware import memory
from jaxrig._hardware.devices import Device
from jaxrig._hardware.memory import ALWAYS_FREE, PREFIXES, describe
from jaxrig._support.errors import MemoryLimitError

_DEFAULT_SHARE = 0.5

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+) *(?:([kmgt])(i)?)?b?")


def parse(size: Any) -> int | None:
    """Return the bytes given by a number, or by text such as "2GB", "500 M" or "1.5GiB"."""
    if size is None:
        return None
    is_number = isinstance(size, numbers.Real) and not isinstance(size, bool)
    match = (
        _SIZE.fullmatch(str(size).strip().lower()) if is_number or isinstance(size, str) else None
    )
    if match:
        count = float(match[1]) * (1024 if match[3] else 1000) ** PREFIXES.index(match[2] or "")
        if 1 <= count < math.inf:
            return int(count)
    raise ValueError(f"max_memory={size!r} must be a number of bytes, or text such as '2GB'.")


def limit(max_memory: int | None, device: Device, need: float, reserved: int = 0) -> float:
    """Return the bound on working memory: `max_memory`, or half of what is free and not `reserved`.

    Asking the system is slow, so a small `need` gets a fixed bound that it is sure to meet.
    """
    if max_memory is not None:
        return max_memory
    return ALWAYS_FREE if need <= ALWAYS_FREE else _DEFAULT_SHARE * (memory.free(device) - reserved)


def sharing(device: Device, workers: int) -> int:
    """Return how many of the workers share one memory: all on a CPU, and one on an accelerator."""
    return 1 if hardware.is_accelerator(device) else workers


def limit_error(need: float, bound: float, batch_size: int, max_memory: int | None) -> Exception:
    """Return the error for a batch that needs more working memory than the bound allows."""
    what = "One item" if batch_size == 1 else f"batch_size={batch_size}"
    allowed = "max_memory is" if max_memory else "by default, max_memory is half of what is free:"
    remedy = "make fn's intermediate arrays smaller" if batch_size == 1 else "lower batch_size"
    return MemoryLimitError(
        f"{what} needs {describe(need)} of working memory, and {allowed} {describe(bound)}. "
        f"Raise max_memory, or {remedy}."
    )


def check_results(count: int, item_bytes: int, through_host: bool) -> None:
    """Check that the results fit on the default device, and on the host if they pass through it."""
    if (need := count * item_bytes) <= ALWAYS_FREE:
        return
    free = memory.free(hardware.default_devices()[0])
    if through_host:
        free = min(free, memory.host_free())
    if need > free:
        raise MemoryLimitError(
            f"The results need {describe(need)} ({count:,} items of {describe(item_bytes)}), and "
            f"{describe(free)} is free. Take them in smaller pieces with jaxrig.imap, add them "
            "up with jaxrig.map_sum, or return less from fn."
        )
