"""A job with concrete values from start to end: in slices, with its checkpoint and progress."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxrig import _jax_internals, _peers
from jaxrig._config import state
from jaxrig._errors import warn
from jaxrig._parallel import agreeing, cluster, debugging, digests, memory, options, progress
from jaxrig._parallel.buffers import Buffers
from jaxrig._parallel.checkpoints import Checkpoint
from jaxrig._parallel.chunks import Chunks, merge
from jaxrig._parallel.inputs import Job, PyTree
from jaxrig._parallel.options import Options
from jaxrig._parallel.running import Runner
from jaxrig._parallel.tracing import Trace

_SLICE_BYTES = 64 * 2**20
_LONGEST_SLICE = 2**16


class Stream:
    """Making one plans and compiles, so what can be refused is refused at once."""

    def __init__(self, trace: Trace, job: Job, chosen: Options, slice_size: int | None) -> None:
        self._trace, self._job, self._chosen = trace, job, chosen
        self._home = options.default_devices()[0]
        item_bytes = trace.program.result_bytes
        if slice_size is None:
            room = min(_SLICE_BYTES, (chosen.max_memory or 4 * _SLICE_BYTES) // 4)
            slice_size = max(1, min(room // max(item_bytes, 1), _LONGEST_SLICE))
        self.slice_size = slice_size
        memory.check_results(min(slice_size, job.length), item_bytes, self._home)
        self._is_divided = _can_divide(trace, chosen)
        # The length sizes batches, and a batch's width can change the last bits.
        parts = _peers.count if self._is_divided and not state.current("deterministic") else 1
        self.runner = Runner(trace, job, chosen, math.ceil(job.length / parts))

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[range], PyTree]]:
        """Yield a function from a span of items to their results."""
        weights = self._agree() if self._chosen.is_shared else []
        with contextlib.ExitStack() as stack:
            saved = self._open_checkpoint(stack)
            advance = stack.enter_context(progress.report(self._job.length, self._chosen.progress))
            yield functools.partial(self._evaluate, weights, saved, advance)

    def _agree(self) -> list[int]:
        """Returns each process's number of workers."""
        chosen = f"checkpoint={self._chosen.checkpoint is not None}"
        chosen += f", chunk_size={self.slice_size}" * (self.slice_size < self._job.length)
        terms = digests.across_processes(self._trace, self._job)
        return agreeing.agree("map", self.runner.plan.workers, options=chosen, **terms)

    def _open_checkpoint(self, stack: contextlib.ExitStack) -> Chunks | None:
        if (folder := self._chosen.checkpoint) is None:
            return None
        if self._is_divided and _peers.rank:
            return Chunks(folder, _peers.meet(), self._trace.program.result_types).follow()
        saved = stack.enter_context(Checkpoint(folder, self._trace, self._job, self._compute))
        if self._is_divided:
            _peers.meet(decide=lambda _: saved.run)
        return saved

    def _evaluate(
        self, weights: list[int], saved: Chunks | None, advance: Callable[[int], None], span: range
    ) -> PyTree:
        data = self.runner.allocate(span)
        missing = saved.restore(data) if saved else [span] * bool(span)
        if self._is_divided:
            missing = _missing_anywhere(missing) if saved else missing
            shares = cluster.divide(missing, weights, self._trace.program.cost.is_uneven)
            advance(len(span) - _count(missing))
            own = shares[_peers.rank]
            with _as_if_for_all(advance, _count(own), _count(missing)) as advance_all:
                self._fill(data, own, saved, advance_all)
                _peers.meet()
            cluster.gather(data, shares)
        else:
            advance(len(span) - _count(missing))
            self._fill(data, missing, saved, advance)
        debugging.check(self._job, span, data.results, self.runner.plan.batch_size)
        arrays = [_jax_internals.uncommitted(y, self._home) for y in data.results]
        return self._trace.rebuild(arrays)

    def _fill(
        self,
        data: Buffers,
        spans: list[range],
        saved: Chunks | None,
        advance: Callable[[int], None],
    ) -> None:
        def report(finished: list[range]) -> None:
            if saved:
                saved.add(data, finished)
            advance(_count(finished))

        try:
            self.runner.fill(data, spans, report)
        finally:
            if saved:
                saved.flush(data)

    def _compute(self, span: range) -> list[np.ndarray]:
        data = self.runner.allocate(span)
        self.runner.fill(data, [span], lambda finished: None)
        return data.results


def _can_divide(trace: Trace, chosen: Options) -> bool:
    """If the data of every item lies in all processes, they go through the items together."""
    holders = trace.program.cost.mesh_devices
    if not chosen.is_shared:
        cluster.refuse_local(holders)
    elif cluster.spans_processes(holders) and chosen.checkpoint is not None:
        raise ValueError(
            "checkpoint cannot be used when args hold data that is sharded over several "
            "processes. Leave it out, or give the data unsharded."
        )
    return chosen.is_shared and not cluster.spans_processes(holders)


def _missing_anywhere(missing: list[range]) -> list[range]:
    """A shared file system may show one process a chunk that it does not yet show another."""

    def union(messages: list[Any]) -> list[tuple[int, int]]:
        spans = merge([range(*pair) for pairs in messages for pair in pairs])
        return [(span.start, span.stop) for span in spans]

    return [range(*pair) for pair in _peers.meet([(s.start, s.stop) for s in missing], union)]


@contextlib.contextmanager
def _as_if_for_all(
    advance: Callable[[int], None], own: int, total: int
) -> Iterator[Callable[[int], None]]:
    """Take this process's progress for that of all, and meanwhile watch for their failures."""
    done = shown = 0

    def on_progress(count: int) -> None:
        nonlocal done, shown
        done, before = done + count, shown
        shown = done * total // own
        advance(shown - before)
        _peers.check()

    yield on_progress
    advance(total - shown)


def _count(spans: list[range]) -> int:
    return sum(map(len, spans))


class EagerStream:
    """The same under the `eager` setting: a plain loop, for a debugger."""

    def __init__(self, job: Job, chosen: Options, slice_size: int | None) -> None:
        self._job, self.slice_size = job, slice_size or _LONGEST_SLICE
        if chosen.checkpoint is not None:
            warn("Under eager=True, the checkpoint is neither read nor written.")

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[range], PyTree]]:
        yield lambda span: debugging.loop(self._job, span)


def make(
    trace: Trace | None, job: Job, chosen: Options, slice_size: int | None
) -> Stream | EagerStream:
    """Under `eager` there is no trace."""
    return Stream(trace, job, chosen, slice_size) if trace else EagerStream(job, chosen, slice_size)
