"""Finds the line of the user's source that an equation came from."""

import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxrig._support.tracebacks import is_frameworks


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{cell_of(self.file) or self.file}:{self.number} in {self.function}"


def cell_of(file: str) -> str | None:
    """Return the name that IPython's tracebacks give a notebook's cell, or `None` for a file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(file)
    return " ".join(cell) if cell else None


def line_of(eqn: JaxprEqn) -> Line | None:
    """Return the user's line that made an equation, if there is one."""
    return users_line(frames_of(eqn))


def frames_of(eqn: JaxprEqn) -> Iterator[Line]:
    """Yield the calls that led to an equation, the innermost first."""
    stack = eqn.source_info.traceback
    frames: list[Any] = stack.frames if stack else []
    return (Line(f.file_name, f.line_num, f.function_name) for f in frames)


def frames_here() -> Iterator[Line]:
    """Yield the calls that are running now, the innermost first."""
    frames = traceback.walk_stack(sys._getframe())
    return (Line(f.f_code.co_filename, number, f.f_code.co_name) for f, number in frames)


def with_traceback_of(caller: JaxprEqn, eqn: JaxprEqn) -> JaxprEqn:
    stack = caller.source_info.traceback
    moved: JaxprEqn = eqn.replace(source_info=eqn.source_info.replace(traceback=stack))
    return moved


def users_line(frames: Iterable[Line]) -> Line | None:
    """Return the innermost of these frames that is in the user's code."""
    for frame in frames:
        function = frame.function.rpartition(".")[2]
        if function == "labelled_log_prob":
            return None  # the outer frames asked for a NumPyro log density, and hold no site's line
        if not is_frameworks(frame.file):
            return frame._replace(function=function)
    return None
