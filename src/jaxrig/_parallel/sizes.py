"""The rules that size batches and chunks, from a program's cost. Work is in `Cost`'s units."""

import math

from jaxrig import _versions
from jaxrig._compile import backends, lowering
from jaxrig._compile.program import Program
from jaxrig._config import state
from jaxrig._jaxpr.cost import Cost
from jaxrig._parallel.options import Options

TINY_WORK = 1_000_000  # about what it costs to set a second device going
BRIEF_WORK = 30_000_000  # over before anyone could want progress or press Ctrl-C
CPU_CACHE_BYTES = 128 * 2**10  # for a batch's largest intermediate; several live at once
PIECE_BYTES = 2**25  # pieces of this size reach a GPU four times as fast as one large array
NOMINAL_WORKERS = 16  # under `deterministic`, no size may depend on the real number

# Ctrl-C waits for a batch, so none should take much over a tenth of a second.
_LONGEST_CPU_BATCH = 300_000_000
_LONGEST_ACCELERATOR_BATCH = 500_000_000_000
_TICKS_OF_A_CALL = 2_000_000  # of a native kernel: a third of a millisecond
_TURNS_OF_A_CALL = 4  # items for each lane, where there is no telling how long they take
_TINY_SECONDS = 0.001  # about what it costs to start and end the workers
_LARGEST_CPU_BATCH = 4096
_LARGEST_SCAN_BATCH = 512
# Of a batch's largest intermediate: the least that keeps an accelerator busy, and the most.
_ACCELERATOR_BATCH_BYTES = (2**22, 2**30)
_BUSY_KERNEL_THREADS = 2**16
# jaxlib's own threshold is 200,000 operations, and its costliest routines count many times our
# `lapack_work`.
_BLOCKING_LAPACK_WORK = 200_000 // 64

LONGEST_SLICE = 2**16
_SLICE_BYTES = 64 * 2**20

_FEW_SIZES = (256, 8192)  # of chunks, so that a new length seldom needs a new executable
_CHUNK_WORK = 100_000_000  # hides the dispatch of a chunk
_QUEUE_CHUNK_BYTES = (2**18, 2**22)  # every chunk is copied whole, however few items it holds
_CHUNKS_PER_WORKER = 4  # at the least, since the last ones are only partly filled
_MESH_CHUNK_BYTES = 2**24
_LOOP_CHUNK_BYTES = 2**28
_ACCELERATOR_CHUNK_BYTES = 2**30


def batch_size(program: Program, options: Options, on_accelerator: bool) -> tuple[int, str]:
    """The size for a long job with memory to spare, and the reason for it."""
    cost = program.cost
    if options.batch_size and not cost.must_go_singly:
        return options.batch_size, "batch_size was given."
    if reason := _why_singly(program, cost, on_accelerator):
        return 1, reason
    if options.lowering == "lanes" and not on_accelerator:
        return _for_a_native_call(program, options), "A batch is one call of the native kernel."
    if on_accelerator or options.lowering == "triton":
        most = _ACCELERATOR_BATCH_BYTES[1] / cost.largest_intermediate
        batch = min(most, _longest_batch(program, options))
        return round_down(batch), "On an accelerator, batches are as wide as memory allows."
    if cost.is_uneven:
        if cost.is_mostly_overhead and not cost.lapack_work:
            return 64, "Items are batched: fn's many tiny steps cost more than its uneven loops."
        return 1, "Items go one by one: in a batch, each would loop as long as the slowest."
    # A batch reads a large shared matrix once, which repays leaving the cache.
    room = max(CPU_CACHE_BYTES, cost.largest_factor // 4)
    batch = min(room / cost.largest_intermediate, _LONGEST_CPU_BATCH / (cost.work + 1))
    if "scan" in cost.primitives:  # its state is read at every step, so it should stay near
        batch = min(batch, _LARGEST_SCAN_BATCH)
    if cost.lapack_work and _versions.LAPACK_BATCHES_BLOCK:
        batch = min(batch, _BLOCKING_LAPACK_WORK / cost.lapack_work)
    reason = "Batches are sized so that fn's intermediate arrays stay in the processor's cache."
    return round_down(min(batch, _LARGEST_CPU_BATCH)), reason


def batch_size_in_step(program: Program) -> int:
    """The batch for uneven loops on devices that must agree at each step whether to go on."""
    return round_down(_MESH_CHUNK_BYTES / program.cost.largest_intermediate)


def _for_a_native_call(program: Program, options: Options) -> int:
    """From XLA's program. A derivative takes the same batches, but with `vmap`."""
    layout = backends.of(program, "lanes").native.layouts.choose(_LARGEST_CPU_BATCH)
    if program.cost.is_uneven:  # the more items, the less it matters that the last ones wait
        rows = min(_TICKS_OF_A_CALL / (layout.ticks + 1), CPU_CACHE_BYTES / _row_bytes(program))
    else:
        rows, _ = batch_size(program, options._replace(lowering="vmap"), on_accelerator=False)
    return max(layout.items, round_down(min(rows, _LARGEST_CPU_BATCH)))


def _why_singly(program: Program, cost: Cost, on_accelerator: bool) -> str | None:
    if cost.must_go_singly:
        return "Items go one by one: a batch would change fn's effects or rbg draws."
    if cost.mesh_devices:
        return "Items go one by one, since each uses every device."
    if cost.is_foreign and not (on_accelerator and lowering.can_batch_foreign_calls(program)):
        return "Items go one by one, since fn calls code outside XLA that may not batch."
    return None


def one_batch(program: Program, options: Options, length: int, on_accelerator: bool) -> int | None:
    """The size of a batch that holds the whole job, if the job is short enough for one."""
    cost = program.cost_with_prologue
    if _why_singly(program, cost, on_accelerator):
        return None
    if on_accelerator:
        return length if length <= _longest_batch(program, options) else None
    if options.lowering == "lanes":  # a kernel takes any number of items
        seconds = length * backends.of(program, "lanes").estimate(length).each_item
        return length if seconds < _TINY_SECONDS and not cost.is_uneven else None
    rows = next((rows for rows in _FEW_SIZES if rows >= length), None)
    return rows if rows and is_below(TINY_WORK, cost, rows) else None


def on_cpu(
    program: Program, options: Options, length: int, backend: str, workers: int
) -> tuple[int, int, str]:
    """The sizes of a batch and a chunk, and the reason."""
    cost, row_bytes = program.cost, _row_bytes(program)
    if backend == "queue" and options.lowering == "lanes":
        return _for_native_workers(program, options, _share(length, workers))
    if backend == "queue":
        least, most = _QUEUE_CHUNK_BYTES
        chunk_bytes = min(max(_CHUNK_WORK / (cost.work + 1) * row_bytes, least), most)
        turns = 1 if workers == 1 or is_below(BRIEF_WORK, cost, length) else _CHUNKS_PER_WORKER
        longer = max(_FEW_SIZES[-1], round_up(length / (workers * turns)))
        enough = next((rows for rows in _FEW_SIZES if rows >= length), longer)
    else:  # a chunk is copied for every device, so it is no longer than it must be
        chunk_bytes, enough = _MESH_CHUNK_BYTES, round_up(length / workers)
    rows = min(round_down(chunk_bytes / row_bytes), enough)

    batch, reason = batch_size(program, options, on_accelerator=False)
    if options.batch_size:
        batch = min(batch, _share(length, workers))
    elif options.lowering == "lanes" and cost.is_uneven:  # Ctrl-C waits for XLA's call of a kernel
        lanes = backends.of(program, "lanes").native.layouts.choose(batch).items
        batch = min(batch, rows, _TURNS_OF_A_CALL * lanes, _share(length, workers))
    elif workers == 1 and is_below(TINY_WORK / 4, cost, min(batch, rows)):
        batch = min(batch, rows)  # computing padding costs less than compiling for each length
    else:
        # A long item holds up its whole batch, so uneven work is cut finer.
        batch = min(batch, rows, _share(length / (32 if cost.is_uneven else 1), workers))
    return batch, math.ceil(rows / batch) * batch, reason


def _for_native_workers(program: Program, options: Options, share: int) -> tuple[int, int, str]:
    """They neither copy nor pad a chunk, so only the work in it counts."""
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
    """The same, given how many of an item's bytes come from the host."""
    # A loop's launches are paid for by the batch, which repays a longer wait for its items.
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
        # The last batch is computed whole, so even them out, in steps of an eighth.
        even, step = length / (workers * math.ceil(length / (workers * batch))), -(-batch // 8)
        batch = math.ceil(even / step) * step
    return batch, batch, reason


def slice_size(program: Program, max_memory: int | None) -> int:
    room = min(_SLICE_BYTES, (max_memory or 4 * _SLICE_BYTES) // 4)
    return max(1, min(room // max(program.result_bytes, 1), LONGEST_SLICE))


def scaled(size: int, factor: float) -> int:
    """A size made wider or narrower, as a power of two so that near cases share an executable."""
    return round_down(size * factor)


def for_large_sums(batch: int, sum_bytes: int) -> int:
    """Every batch adds to every sum, so large sums want fewer and wider batches."""
    growth = sum_bytes // CPU_CACHE_BYTES
    return scaled(batch, growth) if growth > 1 and batch > 1 else batch


def would_deadlock(cost: Cost, batch: int = 1) -> bool:
    """Whether running this on every core at once can hang."""
    is_blocking = _versions.LAPACK_BATCHES_BLOCK and (batch > 1 or cost.has_lapack_batch)
    return is_blocking and batch * cost.lapack_work > _BLOCKING_LAPACK_WORK


def is_below(work: float, cost: Cost, length: int) -> bool:
    """Whether a job is known to take less than this work."""
    return not (cost.is_uneven or cost.is_foreign) and cost.work * length < work


def round_up(size: float) -> int:
    return 1 << (max(1, math.ceil(size)) - 1).bit_length()


def round_down(size: float) -> int:
    return 1 << (max(1, int(size)).bit_length() - 1)


def _row_bytes(program: Program) -> int:
    return max(1, program.item_bytes + program.result_bytes)


def _share(length: float, workers: int) -> int:
    """A worker's items. A batch's width can change the last bits of its results."""
    return round_up(length / (NOMINAL_WORKERS if state.current("deterministic") else workers))


def _longest_batch(program: Program, options: Options) -> float:
    """On an accelerator, where one narrower than what keeps it busy would end no sooner."""
    busy, work = _ACCELERATOR_BATCH_BYTES[0] / program.cost.largest_intermediate, program.cost.work
    if options.lowering == "triton":
        kernel = backends.of(program, "triton").kernel
        busy = _BUSY_KERNEL_THREADS * kernel.source.items / (32 * kernel.source.warps)
        work = kernel.flat.work_of_long_loops
    return max(busy, _LONGEST_ACCELERATOR_BATCH / (work + 1))
