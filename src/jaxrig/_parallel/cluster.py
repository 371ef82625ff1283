"""Divides a call among the processes of a cluster, and gives each of them the whole result."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrig import _peers
from jaxrig._hardware.devices import Device
from jaxrig._parallel import agreeing, compiling, meshes, options, rules
from jaxrig._parallel.buffers import Buffers
from jaxrig._parallel.layout import Layout, PerProcessLayout

_GATHER_BYTES = 2**26  # what all processes together send at once
_LEAST_GATHER_BYTES = 2**12
# If items differ in cost, neighbours tend to be alike, so each process takes several runs of them.
_UNEVEN_TURNS = 8


def spanning(devices: Any, is_sum: bool = False) -> contextlib.AbstractContextManager[None]:
    """For all of a call, so that even a bad argument in one process reaches the rest."""
    return _peers.together() if options.is_shared(devices, is_sum) else contextlib.nullcontext()


def spans_processes(devices: Sequence[Device]) -> bool:
    return len(meshes.local(tuple(devices))) < len(devices)


def refuse_local(devices: Sequence[Device]) -> None:
    if spans_processes(devices):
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


def gather(data: Buffers, shares: list[list[range]]) -> None:
    """Fill in the results that the others computed. They travel as bytes, whatever their types."""
    parts = [
        [y.reshape(-1).view(np.uint8) for s in share for y in data.view(s)] for share in shares
    ]
    longest = max(sum(map(len, own)) for own in parts)
    width = min(rules.round_up(longest), rules.round_down(_GATHER_BYTES / _peers.count))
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
    devices = _first_devices(options.default_devices()[0].platform)
    own = jax.device_put(row[None], devices[_peers.rank])
    shape = (len(devices), len(row))
    rows = jax.make_array_from_single_device_arrays(shape, meshes.by_row(devices), [own])
    return np.asarray(meshes.replicate(rows))


@compiling.cached
def _first_devices(platform: str) -> tuple[Device, ...]:
    firsts = {device.process_index: device for device in jax.devices(platform)[::-1]}
    return tuple(firsts[rank] for rank in range(_peers.count))


def lay_out(
    call: str, length: int, own: Sequence[Device], *, per_process: bool = False, **terms: Any
) -> Layout:
    """Agree on a call, and spread its items over the devices that the processes offer."""
    offers = agreeing.agree(call, [length, [device.id for device in own]], **terms)
    by_id = {device.id: device for device in jax.devices(own[0].platform)}
    devices = tuple(by_id[number] for _, ids in offers for number in ids)
    _connect(devices)
    if not per_process:
        return Layout(length, devices)
    counts = [(count + i) // len(ids) for count, ids in offers for i in range(len(ids))]
    return PerProcessLayout(sum(counts), devices, tuple(counts))


@compiling.cached
def _connect(devices: tuple[Device, ...]) -> None:
    """A group's first collective waits only 30 s for a late process, so have it at a meeting."""
    with jax.core.eval_context():
        rows = meshes.place(np.zeros(len(devices), np.int32), meshes.by_row(devices))
        meshes.replicate(rows).block_until_ready()
