"""Divides a call among the processes of a cluster, and gives each of them the whole result."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jaxrig import _peers
from jaxrig._compile.executables import cached
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._jaxpr.cost import Cost
from jaxrig._parallel import meshes, sizes
from jaxrig._parallel.options import Options

_GATHER_BYTES = 2**26  # what all processes together send at once
_LEAST_GATHER_BYTES = 2**12
# If items differ in cost, neighbours tend to be alike, so each process takes several runs of them.
_UNEVEN_TURNS = 8


def is_divided(cost: Cost, options: Options) -> bool:
    """Not if the data of every item lies in all processes: they go through the items together."""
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
    if meshes.spans_processes(devices):
        raise ValueError(
            "devices='local' was given, but the data from jaxrig.shard lies in other processes "
            "too. Leave it out here, or give it to jaxrig.shard as well."
        )


def divide(spans: list[range], weights: Sequence[int], is_uneven: bool) -> list[list[range]]:
    """Each process's items, as many as its weight deserves."""
    total = sum(map(len, spans))
    turns = min(_UNEVEN_TURNS if is_uneven else 1, max(total // sum(weights), 1))
    stops = [
        total * sofar // (turns * sum(weights))
        for sofar in itertools.accumulate(turns * [*weights])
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


def of_any_process(missing: list[range]) -> list[range]:
    """A shared file system may show one process a chunk that it does not yet show another."""
    message = [(span.start, span.stop) for span in missing]
    return [range(*pair) for pairs in _peers.barrier(message, list) for pair in pairs]


@contextlib.contextmanager
def as_if_for_all(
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


def gather(results: list[list[np.ndarray]]) -> None:
    """Fill in each other process's results with its own. They travel as bytes."""
    parts = [[y.reshape(-1).view(np.uint8) for y in arrays] for arrays in results]
    longest = max(sum(map(len, own)) for own in parts)
    width = min(sizes.round_up(longest), sizes.round_down(_GATHER_BYTES / _peers.count))
    width = max(width, _LEAST_GATHER_BYTES)
    for start in range(0, longest, width):
        row = np.zeros(width, np.uint8)
        for offset, piece in _pieces(parts[_peers.rank], start, width):
            row[offset : offset + len(piece)] = piece
        for own, received in zip(parts, _all_gather(row), strict=True):
            for offset, piece in _pieces(own, start, width):
                piece[:] = received[offset : offset + len(piece)]


def _pieces(parts: list[np.ndarray], start: int, width: int) -> list[tuple[int, np.ndarray]]:
    """The views that make up a stretch of the parts laid end to end, each with its place in it."""
    offsets = itertools.accumulate(map(len, parts), initial=-start)
    return [
        (max(offset, 0), part[max(-offset, 0) : max(width - offset, 0)])
        for offset, part in zip(offsets, parts, strict=False)
    ]


def _all_gather(row: np.ndarray) -> np.ndarray:
    # One device of each, since processes may have unequal numbers.
    devices = _first_devices(hardware.default_devices()[0].platform)
    own = jax.device_put(row[None], devices[_peers.rank])
    shape = (len(devices), len(row))
    rows = jax.make_array_from_single_device_arrays(shape, meshes.by_row(devices), [own])
    return np.asarray(meshes.replicate(rows))


@cached
def _first_devices(platform: str) -> tuple[Device, ...]:
    firsts = {device.process_index: device for device in jax.devices(platform)[::-1]}
    return tuple(firsts[rank] for rank in range(_peers.count))
