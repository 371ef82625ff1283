"""Pickles a user's function apart from its result, so that the result survives if that fails."""

import contextlib
import logging
import pickle
from typing import Any

logger = logging.getLogger(__name__)


def dumps(value: Any) -> bytes:
    """Pickle with cloudpickle, which takes lambdas and classes that a notebook has defined."""
    import cloudpickle

    return cloudpickle.dumps(value)  # type: ignore[no-any-return]


def try_dumps(value: Any) -> bytes | None:
    """Pickle a value, or return `None` if it holds something like an open file."""
    with contextlib.suppress(Exception):
        return dumps(value)
    return None


def try_loads(pickled: bytes | None) -> Any:
    """Unpickle a value, or return `None` if that fails, as when a function's module is missing."""
    try:
        return pickled and pickle.loads(pickled)
    except Exception:
        logger.info("A pickled function could not be restored.", exc_info=True)
        return None
