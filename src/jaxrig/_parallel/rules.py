"""Rules of thumb that turn a function's cost into a batch size. Work is in `cost`'s units."""

import math

import jaxlib.version

from jaxrig._parallel.cost import Cost

TINY_WORK = 1_000_000  # about what it costs to set a second device going
CPU_CACHE_BYTES = 128 * 2**10  # for a batch's largest intermediate; several live at once
FEW_SIZES = (256, 8192)  # of chunks, so that a new length seldom needs a new executable

_LONGEST_BATCH = 300_000_000  # a tenth of a second or so: Ctrl-C waits for a batch
_LARGEST_CPU_BATCH = 4096
_LARGEST_SCAN_BATCH = 512
_ACCELERATOR_BATCH_BYTES = 2**30

# jaxlib 0.10 hands a large LAPACK batch to XLA's thread pool and blocks on it, which deadlocks when
# every thread of the pool is running such a program. Its threshold is 200,000 operations, and the
# costliest routines count many times our `lapack_work`. 0.11.2 is known to be free of it.
_LAPACK_BATCHES_BLOCK = jaxlib.version.__version_info__ < (0, 11, 2)
_BLOCKING_LAPACK_WORK = 200_000 // 64


def batch_size(cost: Cost, on_cpu: bool) -> tuple[int, str]:
    """A power of two, and the reason for it."""
    if cost.is_foreign:
        return 1, "Items go one by one, since fn calls code outside XLA that may not batch."
    if not on_cpu:
        batch = _ACCELERATOR_BATCH_BYTES / cost.largest_intermediate
        return round_down(batch), "On an accelerator, batches are as wide as memory allows."
    if cost.is_uneven:
        if cost.is_mostly_overhead and not cost.lapack_work:
            return 64, "Items are batched: fn's many tiny steps cost more than its uneven loops."
        return 1, "Items go one by one: in a batch, each would loop as long as the slowest."
    # A batch reads a large shared matrix once, which repays leaving the cache.
    room = max(CPU_CACHE_BYTES, cost.largest_factor // 4)
    batch = min(room / cost.largest_intermediate, _LONGEST_BATCH / (cost.work + 1))
    if (
        "scan" in cost.primitives
    ):  # a loop's state is read again and again, so it should fit the nearest cache
        batch = min(batch, _LARGEST_SCAN_BATCH)
    if cost.lapack_work and _LAPACK_BATCHES_BLOCK:
        batch = min(batch, _BLOCKING_LAPACK_WORK / cost.lapack_work)
    reason = "Batches are sized so that fn's intermediate arrays stay in the processor's cache."
    return round_down(min(batch, _LARGEST_CPU_BATCH)), reason


def would_deadlock(cost: Cost, batch: int = 1) -> bool:
    """Whether running this on every core at once can hang."""
    is_batched = batch > 1 or cost.has_lapack_batch
    return _LAPACK_BATCHES_BLOCK and is_batched and batch * cost.lapack_work > _BLOCKING_LAPACK_WORK


def is_below(work: float, cost: Cost, length: int) -> bool:
    """Whether a job is known to take less than this work."""
    return not (cost.is_uneven or cost.is_foreign) and cost.work * length < work


def round_up(size: float) -> int:
    return 1 << (max(1, math.ceil(size)) - 1).bit_length()


def round_down(size: float) -> int:
    return 1 << (max(1, int(size)).bit_length() - 1)
