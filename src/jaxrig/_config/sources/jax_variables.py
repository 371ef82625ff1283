"""The environment variables of JAX, XLA and Triton that stand for jaxrig's settings.

Each `for_<setting>` function is that setting's `variables` hook.
"""

from collections.abc import Iterator
from typing import Any

from jaxrig._config import flags, values
from jaxrig._config.record import record
from jaxrig._support.errors import warn_once

Variables = Iterator[tuple[str, Any]]
"""(variable, value) pairs, highest precedence first, with `None` for an unset variable."""

# JAX takes this share of a GPU unless it is told otherwise.
JAX_GPU_FRACTION = 0.75
GPU_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
GPU_PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def for_platform() -> Variables:
    return map(with_value, ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"))


def for_cores() -> Variables:
    yield with_value("PJRT_NPROC")


def for_cpu_devices() -> Variables:
    variable, text = with_value("JAX_NUM_CPU_DEVICES")
    yield variable, None if text == "-1" else text  # to JAX, -1 means unset
    yield "XLA_FLAGS", flags.from_user().get(flags.DEVICE_COUNT)


def for_gpu_memory() -> Variables:
    preallocates = _boolean_variable(GPU_PREALLOCATE_VARIABLE)
    yield GPU_PREALLOCATE_VARIABLE, "grow" if preallocates is False else None
    yield from map(with_value, GPU_FRACTION_VARIABLES)
    yield GPU_PREALLOCATE_VARIABLE, JAX_GPU_FRACTION if preallocates else None


def for_cache_dir() -> Variables:
    if _boolean_variable("JAX_ENABLE_COMPILATION_CACHE") is False:
        yield "JAX_ENABLE_COMPILATION_CACHE", "off"
    yield with_value("JAX_COMPILATION_CACHE_DIR")


def for_kernels() -> Variables:
    yield "TRITON_INTERPRET", "interpret" if _boolean_variable("TRITON_INTERPRET") else None


def with_value(variable: str) -> tuple[str, str | None]:
    return variable, record.user_variable(variable)


def _boolean_variable(variable: str) -> bool | None:
    text = record.user_variable(variable)
    try:
        return None if text is None else values.boolean(text)
    except ValueError as allowed:
        warn_once(f"{variable}={text!r} is not valid. Allowed: {allowed}. It is ignored.")
        return None
