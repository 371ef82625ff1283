"""Changing JAX's options and the environment in a transaction, which rolls back on failure."""

import contextlib
import copy
import os
import threading
from collections.abc import Iterator
from typing import Any

from jaxrig._config import pools, state, values
from jaxrig._config.declarations import Rank
from jaxrig._config.record import record
from jaxrig._support import jax_internals

_lock = threading.RLock()
_earlier_options: dict[str, Any] = {}


def set_option(option: str, value: Any, rank: Rank = Rank.DEFAULT) -> None:
    """Set one of JAX's options, for this process."""
    import jax

    _earlier_options.setdefault(option, jax_internals.global_option(option))
    jax.config.update(option, value)
    record.written[option] = (value, rank)


def write_option(option: str, value: Any, rank: Rank = Rank.DEFAULT) -> None:
    """Set one of JAX's options, for this process and for children that know nothing of jaxrig."""
    set_option(option, value, rank)
    record.export(option.upper(), values.as_variable(value))


@contextlib.contextmanager
def transaction() -> Iterator[contextlib.ExitStack]:
    """Roll back every change in the block if it raises. Yield a stack for more rollback steps."""
    with _lock, contextlib.ExitStack() as undo:
        _earlier_options.clear()
        undo.callback(state.unapplied.cache_clear)
        undo.callback(vars(record).update, copy.deepcopy(vars(record)))
        undo.callback(_restore_environment, environment := dict(os.environ))
        undo.callback(jax_internals.snapshot_compile_cache())
        undo.callback(jax_internals.snapshot_backends(_restore_options))
        yield undo
        record.publish()
        state.unapplied.cache_clear()
        if environment != os.environ:
            pools.invalidate()
        undo.pop_all()


def _restore_options() -> None:
    import jax

    for option, value in _earlier_options.items():
        jax.config.update(option, value)


def _restore_environment(before: dict[str, str]) -> None:
    for variable in os.environ.keys() - before.keys():
        del os.environ[variable]
    os.environ.update({name: text for name, text in before.items() if os.environ.get(name) != text})
