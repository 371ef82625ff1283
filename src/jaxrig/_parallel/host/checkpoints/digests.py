"""The digests by which a checkpoint identifies its job. They are stable across processes."""

from typing import Any

from jaxrig._jaxpr import callbacks, digest
from jaxrig._parallel import frozen
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.traces import Trace


class JobDigests:
    """A job's digests. Its arrays may be large, so each is hashed once for each length."""

    def __init__(self, job: Job, trace: Trace) -> None:
        self._job, self._trace = job, trace
        self._args = trace.concrete_args(job)
        self._of_args = list(map(digest.of_array, self._args))
        self._of_items: dict[int, str] = {}

    def of_items(self, length: int) -> str:
        """Return the digest of the first `length` items."""
        if length not in self._of_items:
            parts = (digest.of_array(x, aval.dtype, length) for x, aval in self._job.typed_items)
            self._of_items[length] = digest.join(parts)
        return self._of_items[length]

    def of_parts(self, of_callback: digest.OfCallback = callbacks.identity) -> dict[str, str]:
        """Return the digests of `xs`, `args`, the types of the `results` and `fn`, by those names.

        The arrays that a frozen function in `args` has captured count as part of `fn`, as they
        would if it were not frozen.
        """
        job, trace, inputs = self._job, self._trace, self._item_names()
        args: list[str] = []
        is_captured = [True] * len(trace.captured)
        is_captured += frozen.captured_flags(job.template.fill(job.broadcast_args))
        for value, is_of_fn in zip(self._of_args, is_captured, strict=True):
            inputs.append(value if is_of_fn else f"arg {len(args)}")
            args += [] if is_of_fn else [value]
        return {
            "xs": self.of_items(job.length),
            "args": digest.join(args),
            "results": of_types(trace.program.result_types),
            "fn": digest.of_jaxpr(trace.program.source, of_callback, inputs),
        }

    def by_value(self) -> str:
        """Return one digest of `fn` and `args` in which 2.0 and `np.float64(2)` count as equal."""
        trace, inputs = self._trace, list(map(digest.Number.digest_of, self._args, self._of_args))
        values = [x.untyped_digest if isinstance(x, digest.Number) else x for x in inputs]
        source, inputs = trace.program.source, self._item_names() + inputs
        computation = digest.of_jaxpr(source, callbacks.identity, inputs, folds_conversions=True)
        return digest.join([computation, *values[len(trace.captured) :]])

    def _item_names(self) -> list[str]:
        return [f"item {i}" for i in range(len(self._job.items))]


def of_types(types: list[Any]) -> str:
    return digest.join(map(digest.of_type, types))
