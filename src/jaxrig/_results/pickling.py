"""Lets any result be pickled. A user's function travels apart, and may be left behind."""

import contextlib
import logging
import pickle
from typing import Any

logger = logging.getLogger(__name__)


def dumps(value: Any) -> bytes:
    """It takes lambdas, and classes that a notebook has defined."""
    import cloudpickle

    return cloudpickle.dumps(value)  # type: ignore[no-any-return]


def try_dumps(value: Any) -> bytes | None:
    """`None` if it holds something like an open file."""
    with contextlib.suppress(Exception):
        return dumps(value)
    return None


def try_loads(pickled: bytes | None) -> Any:
    """`None` if a function's module is not here, or it no longer runs."""
    try:
        return pickled and pickle.loads(pickled)
    except Exception:
        logger.info("A pickled function could not be restored.", exc_info=True)
        return None
