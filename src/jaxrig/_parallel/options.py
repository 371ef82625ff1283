"""Validates the options that all parallel calls take."""

import contextlib
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import jax

from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device, DeviceInfo
from jaxrig._parallel import debugging, traces
from jaxrig._parallel.planning import memory
from jaxrig._support import fork, jax_internals, peers
from jaxrig._support.errors import did_you_mean

BackendName: TypeAlias = Literal["auto", "shard_map", "pmap", "queue"]
BatchSize: TypeAlias = int | Literal["auto"]
Devices: TypeAlias = int | Sequence[Device | DeviceInfo] | Literal["local"] | None
Lowering: TypeAlias = Literal["auto", "vmap", "lanes", "triton"]
Reduce: TypeAlias = Literal["auto", "all_reduce", "all_gather", "reduce_scatter"]
Size: TypeAlias = float | str | None
Folder: TypeAlias = str | os.PathLike[str] | None


class Options(NamedTuple):
    """The options of a call. `None` leaves a choice to jaxrig."""

    backend: str | None
    lowering: str | None
    batch_size: int | None
    devices: tuple[Device, ...] | None
    max_memory: int | None
    progress: bool | str | None
    checkpoint: Path | None
    spans_cluster: bool = False
    """Whether the other processes of a cluster take part."""
    reduce: str | None = None
    """The collective that sums the results in `map_sum`, or `None` in a call that stacks them."""
    slice_size: int | Literal["auto"] | None = None
    """The number of items whose results `imap` yields at a time."""
    may_grow: bool = True
    """Whether a checkpoint may come from the same job with fewer or more items."""


def parse(
    backend: Any = "auto",
    lowering: Any = "auto",
    batch_size: Any = "auto",
    devices: Any = None,
    max_memory: Any = None,
    progress: Any = None,
    checkpoint: Any = None,
    *,
    is_sum: bool = False,
    may_grow: bool = True,
) -> Options:
    fork.refuse_if_forked()
    check_choice("backend", backend, BackendName)
    check_choice("lowering", lowering, Lowering)
    if batch_size != "auto":
        batch_size = as_count("batch_size", batch_size, least=1, otherwise=", or 'auto'")
    if not isinstance(progress, bool | str | None):
        raise TypeError(f"progress={progress!r} must be True, False or a label.")
    if not isinstance(checkpoint, str | os.PathLike | None) or checkpoint == "":
        raise TypeError(f"checkpoint={checkpoint!r} must be the path of a folder.")
    return Options(
        backend=None if backend == "auto" else backend,
        lowering=None if lowering == "auto" else lowering,
        batch_size=None if batch_size == "auto" else batch_size,
        devices=_as_devices(devices),
        max_memory=memory.parse(max_memory),
        progress=progress,
        checkpoint=None if checkpoint is None else Path(checkpoint).expanduser().absolute(),
        spans_cluster=spans_cluster(devices, is_sum),
        may_grow=may_grow,
    )


def spans_cluster(devices: Any, is_sum: bool = False) -> bool:
    """Return whether the other processes of a cluster take part in a call made here."""
    if peers.count == 1 or (isinstance(devices, str) and devices == "local"):
        return False
    if jax_internals.is_transforming():  # a traced map stays in its own process
        is_enclosed = traces.nested.value or not jax.sharding.get_abstract_mesh().empty
        return is_sum and not (is_enclosed or debugging.is_replaying())
    return not jax_internals.option("jax_disable_jit")


def cluster_call(devices: Any, is_sum: bool = False) -> contextlib.AbstractContextManager[None]:
    """Return a context for a whole call, in which an error in one process reaches the others."""
    return peers.together() if spans_cluster(devices, is_sum) else contextlib.nullcontext()


def check_choice(name: str, value: Any, literal: Any) -> None:
    """Check that the argument `name` is one of the values of a `Literal` type."""
    if value not in (choices := literal.__args__):
        raise ValueError(
            f"{name}={value!r} is unknown.{did_you_mean(str(value), choices)} "
            f"Choose one of {', '.join(map(repr, choices))}."
        )


def as_count(name: str, value: Any, *, least: int, otherwise: str = "") -> int:
    """Validate an integer argument. `otherwise` names its other valid values in the error."""
    message = f"{name}={value!r} must be a Python int of at least {least}{otherwise}."
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(message) from None
    if isinstance(value, bool):
        raise TypeError(message)
    if count < least:
        raise ValueError(message)
    return count


def _as_devices(devices: Any) -> tuple[Device, ...] | None:
    if devices is None or (isinstance(devices, str) and devices == "local"):
        return None
    if isinstance(devices, jax.Device | DeviceInfo):
        devices = [devices]
    if isinstance(devices, list | tuple):
        return _as_device_list(devices)
    count = as_count("devices", devices, least=1, otherwise=", a list of devices, or 'local'")
    available = hardware.default_devices()
    if count > len(available):
        remedy = f", or call jaxrig.configure(cpu_devices={count}) first"
        raise ValueError(
            f"devices={count} is more than the {len(available)} that JAX has. Pass at most "
            f"{len(available)}{remedy if available[0].platform == 'cpu' else ''}."
        )
    return available[:count]


def _as_device_list(given: Sequence[Any]) -> tuple[Device, ...]:
    devices = tuple(d.device if isinstance(d, DeviceInfo) else d for d in given)
    remedy = "List devices from jaxrig.devices() or jax.local_devices(), or give their number."
    if not all(isinstance(device, jax.Device) for device in devices):
        raise TypeError(f"devices={given!r} holds something that is not a device. {remedy}")
    if not devices:
        problem = "is empty"
    elif len(set(devices)) < len(devices):
        problem = "names a device twice"
    elif not set(devices) <= set(jax.local_devices(backend=devices[0].platform)):
        problem = "mixes platforms, or holds a device of another process or from before a restart"
    else:
        return devices
    raise ValueError(f"devices={given!r} {problem}. {remedy}")
