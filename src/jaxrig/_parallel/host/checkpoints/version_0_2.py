"""Reproduces how jaxrig 0.2 identified a job, so that its checkpoints still resume.

That version traced every number in `args`, did not widen narrow integers, and had other digests and
names for what a host callback reads.
"""

import functools
import types
from collections.abc import Sequence
from typing import Any

from jaxrig._inputs import arrays
from jaxrig._jaxpr import digest
from jaxrig._parallel import traces
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.traces import Trace


def narrow_trace(job: Job) -> Trace | None:
    """Trace a job without widening its narrow integers, or return `None` if that fails."""
    try:
        with arrays.left_narrow(True):
            return traces.trace(job, follows_python=False)
    except (OverflowError, TypeError, ValueError):
        return None


def callback_digest(value: Any, depth: int = 0) -> str:
    """Return version 0.2's digest of a callback: its code and the constants that it closes over."""
    parts: Sequence[Any] = value if isinstance(value, tuple) else ()
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = (value.__code__, *cells, *(value.__defaults__ or ()))
    elif isinstance(value, functools.partial):
        parts = (value.func, *value.args, *value.keywords.values())
    if parts and depth < digest.DEEPEST_CODE:
        return digest.join(callback_digest(part, depth + 1) for part in parts)
    return digest.of_constant(value, depth)


def rename_variables(saved: dict[str, str], now: dict[str, str], names: set[str]) -> dict[str, str]:
    """Return a callback's current variables, under the names that version 0.2 saved.

    `names` lists every variable that the callback has now. Version 0.2 took a partial's keywords
    for variables, and left them out of its digest. It wrote `self` for the owner of any method that
    was called.
    """
    renamed = dict(now)
    for name in saved.keys() - names:
        alike = {x for key, x in now.items() if key.partition(".")[2] == name.removeprefix("self.")}
        if name.isidentifier():
            renamed.setdefault(name, "gone")
        elif name.startswith("self.") and len(alike) == 1:
            renamed[name] = alike.pop()
    return renamed
