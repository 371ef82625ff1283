"""What the first use of any kernel on a GPU has in common, whether it is written or generated.

It is tried beside XLA, since Triton's compiler can be wrong too, and the outcome is stored.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxrig import _store
from jaxrig._config import cache, state, values
from jaxrig._config.logs import logger
from jaxrig._triton.gpus import Gpu, describe_error
from jaxrig._triton.launches import Launch

T = TypeVar("T")


def open_store() -> _store.Store:
    root = cache.root_for(state.current("cache_dir"))
    if root != "off" and not values.is_url(root):
        try:
            return _store.Store(cache.prepare_folder(root) / _store.FOLDER)
        except OSError as error:
            logger.warning("Tuning results cannot be kept in %s: %s.", root, error)
    return _store.Store(None)


def record(
    store: _store.Store, gpu: Gpu, launches: Sequence[Launch], **key: Any
) -> contextlib.AbstractContextManager[_store.StoredRecord]:
    """The record of an outcome, which holds for one model of GPU and one version of Triton."""
    from jaxrig._triton import compiler

    return store.record(key | {"gpu": gpu.model} | compiler.identity(launches))


def attempt(run: Callable[[], T]) -> T | str:
    """The result of `run`, or what went wrong. A lack of memory is no outcome, and is raised."""
    try:
        return run()
    except Exception as error:  # Triton, its assembler and the driver each have their own
        if is_out_of_memory(error):
            raise
        return describe_error(error)


def is_out_of_memory(error: Exception) -> bool:
    """And not out of shared memory, which XLA reports with the same status."""
    is_exhausted = "RESOURCE_EXHAUSTED" in str(error) and "shared memory" not in str(error).lower()
    return is_exhausted or isinstance(error, MemoryError)
