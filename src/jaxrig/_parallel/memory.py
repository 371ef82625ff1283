"""The bound on working memory, and host memory that XLA can use in place."""

import math
import numbers
import re
from typing import Any

import numpy as np

from jaxrig._errors import MemoryLimitError, warn
from jaxrig._hardware import devices as hardware
from jaxrig._hardware import memory
from jaxrig._hardware.devices import Device

_DEFAULT_SHARE = 0.5
# Asking the system what is free takes longer than a small job does.
_ALWAYS_FREE = 16 * 2**20

# XLA adopts a host array that is aligned like this, and copies any other.
_ALIGNMENT = 64

_PREFIXES = ("", "k", "m", "g", "t")
_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+) *(?:([kmgt])(i)?)?b?")


def parse(size: Any) -> int | None:
    """Bytes from a number, or from text such as "2GB", "500 M" or "1.5GiB"."""
    if size is None:
        return None
    is_number = isinstance(size, numbers.Real) and not isinstance(size, bool)
    match = (
        _SIZE.fullmatch(str(size).strip().lower()) if is_number or isinstance(size, str) else None
    )
    if match:
        count = float(match[1]) * (1024 if match[3] else 1000) ** _PREFIXES.index(match[2] or "")
        if 1 <= count < math.inf:
            return int(count)
    raise ValueError(f"max_memory={size!r} must be a number of bytes, or text such as '2GB'.")


def describe(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1000)), len(_PREFIXES) - 1)
    return f"{size / 1000**power:.3g} {_PREFIXES[power].upper().replace('K', 'k')}B"


def limit(max_memory: int | None, device: Device, need: float, reserved: int = 0) -> float:
    """The bound to hold `need` against, if `reserved` bytes of what is free are spoken for."""
    if max_memory is not None:
        return max_memory
    return (
        _ALWAYS_FREE if need <= _ALWAYS_FREE else _DEFAULT_SHARE * (memory.free(device) - reserved)
    )


def sharing(device: Device, workers: int) -> int:
    """How many workers draw on one memory."""
    return 1 if hardware.is_accelerator(device) else workers


def too_large(need: float, bound: float, batch_size: int, max_memory: int | None) -> Exception:
    what = "One item" if batch_size == 1 else f"batch_size={batch_size}"
    allowed = "max_memory is" if max_memory else "by default, max_memory is half of what is free:"
    mend = "make fn's intermediate arrays smaller" if batch_size == 1 else "lower batch_size"
    return MemoryLimitError(
        f"{what} needs {describe(need)} of working memory, and {allowed} {describe(bound)}. "
        f"Raise max_memory, or {mend}."
    )


def check_results(count: int, item_bytes: int, through_host: bool) -> None:
    """They must fit on the default device, and in the host's memory if they pass through it."""
    if (need := count * item_bytes) <= _ALWAYS_FREE:
        return
    free = memory.free(hardware.default_devices()[0])
    if need > (free := min(free, memory.host_free()) if through_host else free):
        raise MemoryLimitError(
            f"The results need {describe(need)} ({count:,} items of {describe(item_bytes)}), and "
            f"{describe(free)} is free. Take them in smaller pieces with jaxrig.imap, add them "
            "up with jaxrig.map_sum, or return less from fn."
        )


def unrolled(numbers: Any, name: str) -> Any:
    """A range as an array, and anything else as it is.

    NumPy would first make a Python object of each number, until memory ran out.
    """
    if not isinstance(numbers, range):
        return numbers
    count = max(0, -((numbers.start - numbers.stop) // numbers.step))  # `len` overflows
    if (need := 8 * count) > _ALWAYS_FREE and need > (free := memory.host_free()):
        raise MemoryLimitError(
            f"{name}={numbers} would take {describe(need)} as an array, and {describe(free)} is "
            "free. Check its ends, or take it in smaller ranges."
        )
    if max(map(abs, (numbers.start, numbers.stop, numbers.step))) >= 2**62:
        return np.asarray(numbers)
    return numbers.start + numbers.step * np.arange(count)


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    room = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.__array_interface__["data"][0] % _ALIGNMENT)


def snapshot(x: Any) -> Any:
    """An array that later writes to `x` cannot reach. A read-only memory map stays in its file."""
    owner = x
    while isinstance(owner, np.ndarray) and not isinstance(owner, np.memmap):
        owner = owner.base
    if not isinstance(x, np.ndarray) or getattr(owner, "mode", None) == "r":
        return x
    if x.nbytes > _ALWAYS_FREE and x.nbytes > memory.host_free() / 2:
        warn(
            f"An array of {describe(x.nbytes)} is too large to copy, so writing to it would change "
            "the results. If it is a memory map, open it with mode='r'."
        )
        return x
    copy = aligned(x.shape, x.dtype)
    copy[...] = x
    return copy
