"""Divides a call among the processes of a cluster, and gives each of them the whole result."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jaxrig._compile.executables import cached
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._jaxpr.cost import Cost
from jaxrig._parallel import meshes
from jaxrig._parallel.options import Options
from jaxrig._parallel.planning import sizes
from jaxrig._support import peers

_GATHER_BYTES = 2**26  # the most that all processes together send in one round
_MIN_GATHER_BYTES = 2**12
# Neighbouring items tend to cost the same, so uneven ones are dealt out block-cyclically.
_UNEVEN_ROUNDS = 8


def is_divided(cost: Cost, options: Options) -> bool:
    """Return whether a map's items are divided among the processes.

    They are not if `args` is sharded over the processes, which then compute each item together.
    """
    if not options.spans_cluster:
        refuse_local(cost.mesh_devices)
        return False
    is_everywhere = meshes.spans_processes(cost.mesh_devices)
    if is_everywhere and options.checkpoint is not None:
        raise ValueError(
            "checkpoint cannot be used when args hold data that is sharded over several "
            "processes. Leave it out, or give the data unsharded."
        )
    return not is_everywhere


def refuse_local(devices: tuple[Device, ...]) -> None:
    """Raise if a call that keeps to this process needs data on another process's devices."""
    if meshes.spans_processes(devices):
        raise ValueError(
            "devices='local' was given, but the data from jaxrig.shard lies in other processes "
            "too. Leave it out here, or give it to jaxrig.shard as well."
        )


def divide(spans: list[range], weights: Sequence[int], is_uneven: bool) -> list[list[range]]:
    """Return each process's spans of items, in proportion to its weight."""
    total = sum(map(len, spans))
    rounds = min(_UNEVEN_ROUNDS if is_uneven else 1, max(total // sum(weights), 1))
    stops = [
        total * so_far // (rounds * sum(weights))
        for so_far in itertools.accumulate(rounds * [*weights])
    ]
    shares: list[list[range]] = [[] for _ in weights]
    pending, taken = spans[::-1], 0
    for share, stop in zip(itertools.cycle(shares), stops):
        while taken < stop:
            span = pending.pop()
            share.append(span[: stop - taken])
            pending += [rest] if (rest := span[stop - taken :]) else []
            taken += len(share[-1])
    return shares


def missing_anywhere(missing: list[range]) -> list[range]:
    """Return the spans that any process lacks, since a shared file system can lag for some."""
    message = [(span.start, span.stop) for span in missing]
    return [range(*pair) for pairs in peers.barrier(message, list) for pair in pairs]


@contextlib.contextmanager
def scaled_progress(
    advance: Callable[[int], None], own: int, total: int
) -> Iterator[Callable[[int], None]]:
    """Yield a callback that scales this process's progress to the whole, and polls for failures."""
    done = shown = 0

    def on_progress(count: int) -> None:
        nonlocal done, shown
        done, before = done + count, shown
        shown = done * total // own
        advance(shown - before)
        peers.check()

    yield on_progress
    advance(total - shown)


def gather(results: list[list[np.ndarray]]) -> None:
    """All-gather in place: `results[rank]` is sent by that process, and filled in on the others.

    The arrays travel as bytes, in rounds of a bounded size.
    """
    parts = [[y.reshape(-1).view(np.uint8) for y in arrays] for arrays in results]
    longest = max(sum(map(len, own)) for own in parts)
    width = min(sizes.round_up(longest), sizes.round_down(_GATHER_BYTES / peers.count))
    width = max(width, _MIN_GATHER_BYTES)
    for start in range(0, longest, width):
        row = np.zeros(width, np.uint8)
        for offset, piece in _pieces(parts[peers.rank], start, width):
            row[offset : offset + len(piece)] = piece
        for own, received in zip(parts, _all_gather(row), strict=True):
            for offset, piece in _pieces(own, start, width):
                piece[:] = received[offset : offset + len(piece)]


def _pieces(parts: list[np.ndarray], start: int, width: int) -> list[tuple[int, np.ndarray]]:
    """Return the offsets and views that make up one window of the concatenated parts."""
    offsets = itertools.accumulate(map(len, parts), initial=-start)
    return [
        (max(offset, 0), part[max(-offset, 0) : max(width - offset, 0)])
        for offset, part in zip(offsets, parts, strict=False)
    ]


def _all_gather(row: np.ndarray) -> np.ndarray:
    # Use one device of each process, since they may have unequal numbers.
    devices = _first_devices(hardware.default_devices()[0].platform)
    own = jax.device_put(row[None], devices[peers.rank])
    return np.asarray(meshes.all_gather(meshes.stack([own], devices)))


@cached
def _first_devices(platform: str) -> tuple[Device, ...]:
    firsts = {device.process_index: device for device in jax.devices(platform)[::-1]}
    return tuple(firsts[rank] for rank in range(peers.count))
