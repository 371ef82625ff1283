"""The devices that JAX found, and what each can compute with."""

from __future__ import annotations

import dataclasses
import functools
import logging
from typing import Any, TypeAlias

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrig._hardware import cpu, memory, vendors
from jaxrig._support import jax_internals, peers

Device: TypeAlias = Any  # JAX has no static type for its devices

_TYPE_NAMES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class DeviceInfo:
    """One of JAX's devices.

    Attributes:
        device: the `jax.Device`.
        vendor: its maker, such as "NVIDIA"; "CPU" for host devices.
        kind: its model.
        memory: its memory in bytes, or `None` if it does not say. Host devices share the host's.
    """

    device: Device
    vendor: str
    kind: str
    memory: int | None

    def supports(self, dtype: DTypeLike) -> bool:
        """Test whether the device computes correctly in a type of number.

        Args:
            dtype: a dtype, or one of "fp64", "fp32", "fp16", "bf16", "int8", "int32" and "int64".

        Returns:
            Whether a sum that needs every bit of that type comes out right.

        Examples:
            >>> jaxrig.devices()[0].supports("fp32")
            True
        """
        return supports(self.device, as_dtype(dtype))


def devices() -> list[DeviceInfo]:
    """List the devices of the platform in use. This starts JAX if it is not running.

    Returns:
        A `DeviceInfo` for each device. In a cluster, these are the process's own.

    Examples:
        >>> [info.device for info in jaxrig.devices()] == jax.devices()
        True
    """
    return [
        DeviceInfo(
            device=device,
            vendor=_vendor(device).name,
            kind=cpu.model() if device.platform == "cpu" else device.device_kind,
            memory=_memory(device),
        )
        for device in (jax.local_devices() if peers.count > 1 else jax.devices())
    ]


def default_devices() -> tuple[Device, ...]:
    """Return the local devices of the default device's platform, with the default device first."""
    first = jax_internals.option("jax_default_device")
    if first is None or isinstance(first, str):
        return tuple(jax.local_devices(backend=first))
    return (first, *(d for d in jax.local_devices(backend=first.platform) if d != first))


def host_devices() -> tuple[Device, ...]:
    """Return this process's CPU devices, or none if `JAX_PLATFORMS` left the CPU out."""
    client = jax.extend.backend.backends().get("cpu")
    return tuple(client.local_devices()) if client else ()


def is_accelerator(device: Device) -> bool:
    """Return whether a device has its own memory. Tests patch this to plan for a GPU on a CPU."""
    return bool(device.platform != "cpu")


def is_on_accelerator(x: Any) -> bool:
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_concrete and is_accelerator(next(iter(x.devices())))


def platform_name(device: Device) -> str:
    """Return the name that selects a device's platform: "cuda" where `device.platform` is "gpu"."""
    backends = jax.extend.backend.backends()
    return next((n for n, client in backends.items() if client is device.client), device.platform)


def as_dtype(name: DTypeLike) -> np.dtype[Any]:
    if isinstance(name, str):
        name = name.strip().lower()
        name = _TYPE_NAMES.get(name, name)
    try:
        dtype = None if name is None else jnp.dtype(name)
    except TypeError:
        dtype = None
    if dtype is None or not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
        raise ValueError(
            f"{name!r} is not a number type. Give a dtype, or one of "
            "fp64, fp32, fp16, bf16, int8, int32, int64."
        )
    return dtype


@functools.cache
def supports(device: Device, dtype: np.dtype[Any]) -> bool:
    """Return whether a device computes in a dtype, by a probe or else by the vendors' table."""
    vendor = _vendor(device)
    listed = dtype.name not in vendor.lacks
    if device.process_index != device.client.process_index():
        return listed
    try:
        found = _probe(device, dtype)
    except Exception as error:  # a plugin may raise anything for a type that it lacks
        if "RESOURCE_EXHAUSTED" in str(error):
            return listed
        logger.info("%s refused %s: %s", device, dtype, error)
        found = False
    if found != listed:
        logger.info("%s differs from the table for %s in %s", device, vendor.name, dtype)
    return found


jax.extend.backend.register_backend_cache(supports, "jaxrig's probes of devices")


def _probe(device: Device, dtype: np.dtype[Any]) -> bool:
    """Check a sum that needs every bit of the dtype, to expose a narrower substitute."""
    if jnp.issubdtype(dtype, jnp.inexact):
        limits = jnp.finfo(dtype)
        left, right = [1, limits.max / 4], [limits.eps, limits.max / 4]
    elif dtype == np.bool_:
        left, right = [True], [False]
    else:
        left, right = [jnp.iinfo(dtype).max - 1], [1]
    terms = np.array(left, dtype), np.array(right, dtype)
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        total = jnp.add(*jax.device_put(terms, device))
    return total.dtype == dtype and np.array_equal(total, np.add(*terms))


def _vendor(device: Device) -> vendors.Vendor:
    return vendors.identify(f"{platform_name(device)} {device.device_kind}")


def _memory(device: Device) -> int | None:
    if device.platform == "cpu":
        return memory.host_total()
    if device.process_index != device.client.process_index():
        return None
    return (device.memory_stats() or {}).get("bytes_limit")
