"""A record of when each worker compiled, computed and waited."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from jaxrig._support import display

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Kind = Literal["compile", "compute", "wait"]

_COLOURS: dict[Kind, str] = {"compile": "#E69F00", "compute": "#0072B2", "wait": "#CCCCCC"}


class Event(NamedTuple):
    worker: str
    kind: Kind
    start: float
    """The start in seconds since the timeline began. `end` is on the same clock."""
    end: float
    items: range | None


class Timeline:
    """What the workers did in the parallel calls made inside `with jaxrig.timeline()`.

    It prints as a table of the time that each worker spent.

    Attributes:
        events: a list. Each has a `worker`, a `kind` ("compile", "compute" or "wait"), a `start`
            and an `end` in seconds, and the range of its `items`.
    """

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._origin = time.perf_counter()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the events as Chrome trace JSON, which Perfetto and chrome://tracing open.

        Args:
            path: the file to write.

        Examples:
            >>> with jaxrig.timeline() as timeline:
            ...     sines = jaxrig.map(jnp.sin, jnp.arange(1000.0))
            >>> timeline.save("trace.json")
        """
        rows = {worker: row for row, worker in enumerate(self._workers())}
        trace: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": row, "args": {"name": worker}}
            for worker, row in rows.items()
        ]
        for worker, kind, start, end, items in self.events:
            times = {"ts": start * 1e6, "dur": (end - start) * 1e6}
            args = {"start": items.start, "stop": items.stop} if items else {}
            trace.append(
                {"ph": "X", "name": kind, "pid": 0, "tid": rows[worker], "args": args} | times
            )
        Path(path).expanduser().write_text(json.dumps({"traceEvents": trace}))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw a row of bars for each worker. This needs matplotlib.

        Args:
            ax: the axes to draw on. By default a new figure is made.

        Returns:
            The axes.

        Examples:
            >>> with jaxrig.timeline() as timeline:
            ...     sines = jaxrig.map(jnp.sin, jnp.arange(1000.0))
            >>> timeline.plot().get_xlabel()
            'seconds'
        """
        workers = self._workers()
        if ax is None:
            ax = display.subplots(figsize=(9, 1.3 + 0.35 * len(workers)))
        for row, worker in enumerate(workers):
            for kind, colour in _COLOURS.items():
                bars = [(e.start, e.end - e.start) for e in self._select(worker, kind)]
                ax.broken_barh(bars, (row - 0.4, 0.8), facecolor=colour, edgecolor="white", lw=0.3)
        ax.set_yticks(range(len(workers)), workers)
        ax.set(xlabel="seconds", ylim=(max(len(workers), 1) - 0.5, -0.5))
        keys = [ax.fill([], [], color=colour, label=kind)[0] for kind, colour in _COLOURS.items()]
        ax.legend(handles=keys, ncols=3, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
        return ax

    def __repr__(self) -> str:
        rows = [
            (w, *(f"{sum(e.end - e.start for e in self._select(w, k)):.3f} s" for k in _COLOURS))
            for w in self._workers()
        ]
        return display.as_text([("worker", *_COLOURS), *rows])

    def _workers(self) -> list[str]:
        return sorted({event.worker for event in self.events}, key=lambda name: (len(name), name))

    def _select(self, worker: str, kind: Kind) -> list[Event]:
        return [event for event in self.events if (event.worker, event.kind) == (worker, kind)]


_open: contextvars.ContextVar[tuple[Timeline, ...]] = contextvars.ContextVar(
    "timelines", default=()
)

_wants_tiles = contextvars.ContextVar("tiles", default=False)
# Timestamps arrive on XLA's threads, which see no context.
_open_for_tiles: list[Timeline] = []


@contextlib.contextmanager
def timeline(*, tiles: bool = False) -> Iterator[Timeline]:
    """Record when each worker compiles, computes and waits, in this thread's parallel calls.

    Args:
        tiles: whether to compile Triton kernels anew, so that they record the start and the end of
            each of their programs too.

    Yields:
        The `Timeline`, which fills as the `with` block runs.

    Examples:
        >>> with jaxrig.timeline() as timeline:
        ...     sines = jaxrig.map(jnp.sin, jnp.arange(1000.0))
        >>> sum(len(event.items) for event in timeline.events if event.kind == "compute")
        1000
    """
    recording = Timeline()
    with contextlib.ExitStack() as stack:
        stack.callback(_open.reset, _open.set((*_open.get(), recording)))
        if tiles:
            stack.enter_context(_jit_key()(True))
            stack.callback(_wants_tiles.reset, _wants_tiles.set(True))
            _open_for_tiles.append(recording)
            stack.callback(_open_for_tiles.remove, recording)
        yield recording


@functools.cache
def _jit_key() -> Any:
    """Return a context that is part of `jit`'s cache key, so that `tiles=True` traces again."""
    import jax

    return jax.make_user_context()


def is_recording() -> bool:
    return bool(_open.get())


def record(worker: str, kind: Kind, start: float, end: float, items: range | None = None) -> None:
    """Add an event to every open timeline. `start` and `end` come from `time.perf_counter`."""
    for recording in _open.get():
        origin = recording._origin
        recording.events.append(Event(worker, kind, start - origin, end - origin, items))


def wants_tiles() -> bool:
    return _wants_tiles.get()


def record_tiles(kernel: str, stamps: Sequence[Sequence[int]]) -> None:
    """Add an event for each program of a Triton kernel, from its (start, end, GPU unit) stamps.

    The stamps are nanoseconds on the GPU's clock, so the last program is taken to have just ended.
    """
    now, last = time.perf_counter(), max(end for _, end, _ in stamps)
    for recording in list(_open_for_tiles):
        for program, (*ticks, unit) in enumerate(stamps):
            start, end = (now - recording._origin + (tick - last) / 1e9 for tick in ticks)
            items = range(program, program + 1)
            recording.events.append(Event(f"{kernel}:{unit}", "compute", start, end, items))
