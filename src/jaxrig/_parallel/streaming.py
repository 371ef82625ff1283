"""A job with concrete values from start to end: in slices, with its checkpoint and progress."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from jaxrig import _jax_internals
from jaxrig._errors import warn
from jaxrig._parallel import debugging, memory, options, progress
from jaxrig._parallel.checkpoints import Checkpoint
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
        item_bytes = self._trace.program.result_bytes
        if slice_size is None:
            room = min(_SLICE_BYTES, (chosen.max_memory or 4 * _SLICE_BYTES) // 4)
            slice_size = max(1, min(room // max(item_bytes, 1), _LONGEST_SLICE))
        self._slice_size = slice_size
        memory.check_results(min(slice_size, job.length), item_bytes, self._home)
        self.runner = Runner(self._trace, job, chosen)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[range], PyTree]]:
        """Yield a function from a span of items to their results."""
        job, folder = self._job, self._chosen.checkpoint
        with contextlib.ExitStack() as stack:
            saved = None
            if folder is not None:
                saved = stack.enter_context(Checkpoint(folder, self._trace, job, self._compute))
            advance = stack.enter_context(progress.report(job.length, self._chosen.progress))

            def evaluate(span: range) -> PyTree:
                data = self.runner.allocate(span)
                missing = saved.restore(data) if saved else [span] * bool(span)
                advance(len(span) - sum(map(len, missing)))

                def report(finished: list[range]) -> None:
                    advance(sum(map(len, finished)))
                    if saved:
                        saved.add(data, finished)

                try:
                    self.runner.fill(data, missing, report)
                finally:
                    if saved:
                        saved.flush(data)
                debugging.check(job, span, data.results)
                arrays = [_jax_internals.uncommitted(y, self._home) for y in data.results]
                return self._trace.rebuild(arrays)

            yield evaluate

    def spans(self) -> Iterator[range]:
        return _cut(self._job.length, self._slice_size)

    def _compute(self, span: range) -> list[np.ndarray]:
        data = self.runner.allocate(span)
        self.runner.fill(data, [span], lambda finished: None)
        return data.results


class EagerStream:
    """The same under the `eager` setting: a plain loop, for a debugger."""

    def __init__(self, job: Job, chosen: Options, slice_size: int | None) -> None:
        self._job, self._slice_size = job, slice_size or _LONGEST_SLICE
        if chosen.checkpoint is not None:
            warn("Under eager=True, the checkpoint is neither read nor written.")

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[range], PyTree]]:
        yield lambda span: debugging.loop(self._job, span)

    def spans(self) -> Iterator[range]:
        return _cut(self._job.length, self._slice_size)


def _cut(length: int, size: int) -> Iterator[range]:
    return (range(start, min(start + size, length)) for start in range(0, length, size))


def make(
    trace: Trace | None, job: Job, chosen: Options, slice_size: int | None
) -> Stream | EagerStream:
    """Under `eager` there is no trace."""
    return Stream(trace, job, chosen, slice_size) if trace else EagerStream(job, chosen, slice_size)
