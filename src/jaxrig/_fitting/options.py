"""The options that fits pass on to `map` and to `sample`."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

from jaxrig._errors import did_you_mean
from jaxrig._parallel.options import BackendName, BatchSize, Devices, Folder, Lowering, Size


class MapOptions(TypedDict, total=False):
    """Those of `jaxrig.map`."""

    backend: BackendName
    lowering: Lowering
    batch_size: BatchSize
    devices: Devices
    max_memory: Size
    progress: bool | str | None
    checkpoint: Folder


class SampleOptions(TypedDict, total=False):
    """Those of `jaxrig.sample`."""

    chains: int
    warmup: int
    draws: int
    ess: float | None
    keep: str | Iterable[str] | None
    thin: int
    kernel: Callable[..., Any]
    adaptation: Literal["auto", "numpyro"]
    devices: Devices
    progress: bool | str | None
    checkpoint: Folder


def check_options(options: Mapping[str, Any], kind: type = MapOptions) -> None:
    known = kind.__annotations__
    for name in options.keys() - known.keys():
        raise TypeError(f"{name} is not an option.{did_you_mean(name, known)}")


def for_later(options: MapOptions) -> MapOptions:
    """The options that also suit a job that follows from this one."""
    return {"devices": options.get("devices"), "max_memory": options.get("max_memory")}


def in_subfolder(options: MapOptions, name: str) -> MapOptions:
    """The options for one of several jobs of a call, each of which has its own checkpoint."""
    folder = options.get("checkpoint")
    return options if folder is None else options | {"checkpoint": Path(folder) / name}
