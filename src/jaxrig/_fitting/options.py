"""The options that fits pass on to `map` and to `sample`."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

from jaxrig._parallel.options import BackendName, BatchSize, Devices, Folder, Lowering, Size
from jaxrig._support.errors import did_you_mean


class MapOptions(TypedDict, total=False):
    """The options of `jaxrig.map` that a fitting or bootstrap call accepts."""

    backend: BackendName
    lowering: Lowering
    batch_size: BatchSize
    devices: Devices
    max_memory: Size
    progress: bool | str | None
    checkpoint: Folder


class SampleOptions(TypedDict, total=False):
    """The options of `jaxrig.sample` that `Fit.sample` accepts."""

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
    """Raise a `TypeError` for an option that the `TypedDict` `kind` does not declare."""
    known = kind.__annotations__
    for name in options.keys() - known.keys():
        raise TypeError(f"{name} is not an option.{did_you_mean(name, known)}")


def inherited(options: MapOptions) -> MapOptions:
    """Return the options that follow-up jobs inherit, such as a jackknife or a prediction."""
    return {"devices": options.get("devices"), "max_memory": options.get("max_memory")}


def in_subfolder(options: MapOptions, name: str) -> MapOptions:
    """Return the options for one of a call's several jobs, with a checkpoint folder of its own."""
    folder = options.get("checkpoint")
    return options if folder is None else options | {"checkpoint": Path(folder) / name}
