"""Helpers for a kernel's first use on a GPU, whether it is handwritten or generated.

Triton's compiler can be wrong, so each kernel is checked against XLA, and the outcome is stored.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxrig._config import state, values
from jaxrig._config.caching import compile_cache, records
from jaxrig._config.logs import logger
from jaxrig._triton.gpus import Gpu, describe_error
from jaxrig._triton.launches import Launch

T = TypeVar("T")


def open_store() -> records.Store:
    """Open the store of outcomes in the cache, or one that keeps nothing if there is no cache."""
    root = compile_cache.root_for(state.current("cache_dir"))
    if root != "off" and not values.is_url(root):
        try:
            return records.Store(compile_cache.prepare_folder(root) / records.FOLDER)
        except OSError as error:
            logger.warning("Tuning results cannot be kept in %s: %s.", root, error)
    return records.Store(None)


def record(
    store: records.Store, gpu: Gpu, launches: Sequence[Launch], **key: Any
) -> contextlib.AbstractContextManager[records.StoredRecord]:
    """Open the record of one outcome, keyed also by GPU model, Triton version and source."""
    from jaxrig._triton import compiler

    return store.record(key | {"gpu": gpu.model} | compiler.identity(launches))


def attempt(run: Callable[[], T]) -> T | str:
    """Return the result of `run`, or its error as text. A lack of memory is raised instead."""
    try:
        return run()
    except Exception as error:  # Triton, its assembler and the driver each raise their own type
        if is_out_of_memory(error):
            raise
        return describe_error(error)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether memory ran out, other than shared memory, which has the same status."""
    is_exhausted = "RESOURCE_EXHAUSTED" in str(error) and "shared memory" not in str(error).lower()
    return is_exhausted or isinstance(error, MemoryError)
