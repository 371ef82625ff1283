"""Heuristics that size batches and chunks from a program's estimated cost.

A *batch* is the items that one worker vectorises at once. A *chunk* is the whole number of batches
that it takes in one dispatch, and a *slice* is the items whose results `imap` yields together. Work
is in the units of `Cost.work`, about one cheap operation on one element.
"""

import math

from jaxrig._compile import backends, lowering
from jaxrig._compile.program import Program
from jaxrig._config import state
from jaxrig._jaxpr.cost import Cost
from jaxrig._parallel.options import Options
from jaxrig._support import versions

TINY_WORK = 1_000_000  # about the cost of starting a second device
BRIEF_WORK = 30_000_000  # over before anyone could want progress or press Ctrl-C
CPU_CACHE_BYTES = 128 * 2**10  # for a batch's largest intermediate; several live at once
PIECE_BYTES = 2**25  # pieces of this size reach a GPU four times as fast as one large array
NOMINAL_WORKERS = 16  # under `deterministic`, no size may depend on the real number of workers

# Ctrl-C waits for a batch, so none should take much over a tenth of a second.
_MAX_CPU_BATCH_WORK = 300_000_000
_MAX_ACCELERATOR_BATCH_WORK = 500_000_000_000
_TICKS_PER_CALL = 2_000_000  # one call of a native kernel should take a third of a millisecond
_ITEMS_PER_LANE = 4  # in one such call, if the items' costs are unknown
_TINY_SECONDS = 0.001  # about the cost of starting and stopping the workers
_MAX_CPU_BATCH = 4096
_MAX_SCAN_BATCH = 512
# The range for a batch's largest intermediate. The lower end just keeps an accelerator busy.
_ACCELERATOR_BATCH_BYTES = (2**22, 2**30)
_BUSY_KERNEL_THREADS = 2**16
# jaxlib hands a LAPACK batch to its thread pool, and blocks, from 200,000 operations. Its costliest
# routines count many operations for each unit of `lapack_work`.
_BLOCKING_LAPACK_WORK = 200_000 // 64

MAX_SLICE = 2**16
_SLICE_BYTES = 64 * 2**20

_BUCKET_SIZES = (256, 8192)  # chunks are padded to these, so that a new length seldom recompiles
_CHUNK_WORK = 100_000_000  # enough to hide the cost of dispatching a chunk
_QUEUE_CHUNK_BYTES = (2**18, 2**22)  # every chunk is copied whole, however few items it holds
_CHUNKS_PER_WORKER = 4  # at the least, since the last ones are only partly filled
_MESH_CHUNK_BYTES = 2**24
_LOOP_CHUNK_BYTES = 2**28
_ACCELERATOR_CHUNK_BYTES = 2**30


def batch_size(program: Program, options: Options, on_accelerator: bool) -> tuple[int, str]:
    """Return the batch size for a long job with memory to spare, and the reason for it."""
    cost = program.cost
    if options.batch_size and not cost.needs_batch_of_one:
        return options.batch_size, "batch_size was given."
    if reason := _unbatchable_reason(program, cost, on_accelerator):
        return 1, reason
    if options.lowering == "lanes" and not on_accelerator:
        return _native_call_size(program, options), "A batch is one call of the native kernel."
    if on_accelerator or options.lowering == "triton":
        most = _ACCELERATOR_BATCH_BYTES[1] / cost.largest_intermediate
        batch = min(most, _max_accelerator_batch(program, options))
        return round_down(batch), "On an accelerator, batches are as wide as memory allows."
    if cost.is_uneven:
        if cost.is_mostly_overhead and not cost.lapack_work:
            return 64, "Items are batched: fn's many tiny steps cost more than its uneven loops."
        return 1, "Items go one by one: in a batch, each would loop as long as the slowest."
    # A batch reads a large shared matrix once, which repays leaving the cache.
    budget = max(CPU_CACHE_BYTES, cost.largest_factor // 4)
    batch = min(budget / cost.largest_intermediate, _MAX_CPU_BATCH_WORK / (cost.work + 1))
    if "scan" in cost.primitives:  # its carry is read at every step, so should stay in cache
        batch = min(batch, _MAX_SCAN_BATCH)
    if cost.lapack_work and versions.LAPACK_BATCHES_BLOCK:
        batch = min(batch, _BLOCKING_LAPACK_WORK / cost.lapack_work)
    reason = "Batches are sized so that fn's intermediate arrays stay in the processor's cache."
    return round_down(min(batch, _MAX_CPU_BATCH)), reason


def lockstep_batch_size(program: Program) -> int:
    """Return the batch size for uneven loops on devices that synchronise at every iteration."""
    return round_down(_MESH_CHUNK_BYTES / program.cost.largest_intermediate)


def _native_call_size(program: Program, options: Options) -> int:
    """Return the number of items for each call that an XLA program makes to a native kernel.

    A derivative takes the same batches, but computes them with `vmap`.
    """
    layout = backends.of(program, "lanes").native.layouts.choose(_MAX_CPU_BATCH)
    if program.cost.is_uneven:  # with more items, lanes spend less of the call idle at its end
        rows = min(_TICKS_PER_CALL / (layout.ticks + 1), CPU_CACHE_BYTES / _row_bytes(program))
    else:
        rows, _ = batch_size(program, options._replace(lowering="vmap"), on_accelerator=False)
    return max(layout.items, round_down(min(rows, _MAX_CPU_BATCH)))


def _unbatchable_reason(program: Program, cost: Cost, on_accelerator: bool) -> str | None:
    """Return the reason why the items cannot be batched, or `None` if they can."""
    if cost.needs_batch_of_one:
        return "Items go one by one: a batch would change fn's effects or rbg draws."
    if cost.mesh_devices:
        return "Items go one by one, since each uses every device."
    if cost.is_foreign and not (on_accelerator and lowering.can_batch_foreign_calls(program)):
        return "Items go one by one, since fn calls code outside XLA that may not batch."
    return None


def one_batch(program: Program, options: Options, length: int, on_accelerator: bool) -> int | None:
    """Return the size of one batch that holds the whole job, or `None` if the job is too long."""
    cost = program.cost_with_prologue
    if _unbatchable_reason(program, cost, on_accelerator):
        return None
    if on_accelerator:
        return length if length <= _max_accelerator_batch(program, options) else None
    if options.lowering == "lanes":  # a kernel takes any number of items
        seconds = length * backends.of(program, "lanes").estimate(length).each_item
        return length if seconds < _TINY_SECONDS and not cost.is_uneven else None
    rows = _bucket(length, options)
    return rows if rows and is_below(TINY_WORK, cost, rows) else None


def _bucket(length: int, options: Options) -> int | None:
    """Return the length to which a short job on a CPU is padded, to share others' executables."""
    if options.lowering == "triton":  # it is interpreted, so padding costs more than compiling
        return length if length <= _BUCKET_SIZES[-1] else None
    return next((rows for rows in _BUCKET_SIZES if rows >= length), None)


def on_cpu(
    program: Program, options: Options, length: int, backend: str, workers: int
) -> tuple[int, int, str]:
    """Return the batch size and the chunk size for CPU workers, and the reason."""
    cost, row_bytes = program.cost, _row_bytes(program)
    if backend == "queue" and options.lowering == "lanes":
        return _for_native_workers(program, options, _share(length, workers))
    if backend == "queue":
        least, most = _QUEUE_CHUNK_BYTES
        chunk_bytes = min(max(_CHUNK_WORK / (cost.work + 1) * row_bytes, least), most)
        rounds = 1 if workers == 1 or is_below(BRIEF_WORK, cost, length) else _CHUNKS_PER_WORKER
        longer = max(_BUCKET_SIZES[-1], round_up(length / (workers * rounds)))
        enough = _bucket(length, options) or longer
    else:  # a chunk is copied for every device, so it is no longer than it must be
        chunk_bytes, enough = _MESH_CHUNK_BYTES, round_up(length / workers)
    rows = min(round_down(chunk_bytes / row_bytes), enough)

    batch, reason = batch_size(program, options, on_accelerator=False)
    if options.batch_size:
        batch = min(batch, _share(length, workers))
    elif options.lowering == "lanes" and cost.is_uneven:  # Ctrl-C waits for XLA's call of a kernel
        lanes = backends.of(program, "lanes").native.layouts.choose(batch).items
        batch = min(batch, rows, _ITEMS_PER_LANE * lanes, _share(length, workers))
    elif workers == 1 and is_below(TINY_WORK / 4, cost, min(batch, rows)):
        batch = min(batch, rows)  # computing padding costs less than compiling for each length
    else:
        # A long item holds up its whole batch, so uneven work is cut finer.
        batch = min(batch, rows, _share(length / (32 if cost.is_uneven else 1), workers))
    return batch, math.ceil(rows / batch) * batch, reason


def _for_native_workers(program: Program, options: Options, share: int) -> tuple[int, int, str]:
    """Size the batches and chunks for workers that call a native kernel, with no copy or pad."""
    batch, reason = min(options.batch_size or 0, share), "batch_size was given."
    if not batch:
        batch = backends.of(program, "lanes").native.layouts.choose(share).items
        reason = "Each item of a batch has a vector lane."
        reason = reason if batch > 1 else "Items go one by one, with vectors along their data."
    rows = min(round_down(_MESH_CHUNK_BYTES / _row_bytes(program)), share)
    return batch, math.ceil(rows / batch) * batch, reason


def on_accelerator(
    program: Program, options: Options, length: int, workers: int, sent_bytes: int
) -> tuple[int, int, str]:
    """Return the batch size and the chunk size for accelerators, and the reason.

    `sent_bytes` is the part of an item that must be uploaded from the host.
    """
    # A loop's launches cost the same for any batch, so a wider one repays a longer upload.
    upload = _LOOP_CHUNK_BYTES if program.cost.launches else PIECE_BYTES
    rows = round_down(
        min(upload / max(1, sent_bytes), _ACCELERATOR_CHUNK_BYTES / _row_bytes(program))
    )
    rows = min(rows, _share(length, workers))

    batch, reason = batch_size(program, options, on_accelerator=True)
    batch = min(batch, _share(length, workers) if options.batch_size else rows)
    if options.batch_size or batch == 1:
        return batch, math.ceil(rows / batch) * batch, reason
    if not state.current("deterministic"):
        # The last batch is padded to full size, so equalise the batches, in steps of an eighth.
        even, step = length / (workers * math.ceil(length / (workers * batch))), -(-batch // 8)
        batch = math.ceil(even / step) * step
    return batch, batch, reason


def slice_size(program: Program, max_memory: int | None) -> int:
    """Return the default number of items in a slice of `imap`."""
    budget = min(_SLICE_BYTES, (max_memory or 4 * _SLICE_BYTES) // 4)
    return max(1, min(budget // max(program.result_bytes, 1), MAX_SLICE))


def scaled(size: int, factor: float) -> int:
    """Scale a size, and round down to a power of two so that similar jobs share an executable."""
    return round_down(size * factor)


def for_large_sums(batch: int, sum_bytes: int) -> int:
    """Widen the batch if the sums exceed the cache, since each batch reads and writes them all."""
    growth = sum_bytes // CPU_CACHE_BYTES
    return scaled(batch, growth) if growth > 1 and batch > 1 else batch


def would_deadlock(cost: Cost, batch: int = 1) -> bool:
    """Return whether batched LAPACK calls on every core at once could deadlock this jaxlib."""
    is_blocking = versions.LAPACK_BATCHES_BLOCK and (batch > 1 or cost.has_lapack_batch)
    return is_blocking and batch * cost.lapack_work > _BLOCKING_LAPACK_WORK


def is_below(work: float, cost: Cost, length: int) -> bool:
    """Return whether `length` items are known to take less than this much work."""
    return not (cost.is_uneven or cost.is_foreign) and cost.work * length < work


def round_up(size: float) -> int:
    """Round up to a power of two."""
    return 1 << (max(1, math.ceil(size)) - 1).bit_length()


def round_down(size: float) -> int:
    """Round down to a power of two, and to at least 1."""
    return 1 << (max(1, int(size)).bit_length() - 1)


def _row_bytes(program: Program) -> int:
    return max(1, program.item_bytes + program.result_bytes)


def _share(length: float, workers: int) -> int:
    """Return one worker's share of the items, rounded up to a power of two.

    Under `deterministic` the real number of workers is ignored, since a batch's width can change
    the last bits of its results.
    """
    return round_up(length / (NOMINAL_WORKERS if state.current("deterministic") else workers))


def _max_accelerator_batch(program: Program, options: Options) -> float:
    """Return the widest batch that an accelerator ends promptly, or that just keeps it busy."""
    busy, work = _ACCELERATOR_BATCH_BYTES[0] / program.cost.largest_intermediate, program.cost.work
    if options.lowering == "triton":
        kernel = backends.of(program, "triton").kernel
        busy = _BUSY_KERNEL_THREADS * kernel.source.items / (32 * kernel.source.warps)
        work = kernel.flat.work_of_long_loops
    return max(busy, _MAX_ACCELERATOR_BATCH_WORK / (work + 1))
