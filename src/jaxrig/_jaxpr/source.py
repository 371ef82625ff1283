"""The user's line that an equation came from."""

import functools
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

# A list, since the user's own code may be an installed package too.
_FRAMEWORKS = (
    *("jax", "jaxlib", "jaxrig", "numpyro", "blackjax", "flax", "optax"),
    *("diffrax", "equinox", "jaxtyping", "lineax", "optimistix"),
)


class Line(NamedTuple):
    file: str
    number: int
    function: str


def line_of(eqn: JaxprEqn) -> Line | None:
    traceback = eqn.source_info.traceback
    frames: list[Any] = traceback.frames if traceback else []
    return users_line(Line(f.file_name, f.line_num, f.function_name) for f in frames)


def with_traceback_of(caller: JaxprEqn, eqn: JaxprEqn) -> JaxprEqn:
    traceback = caller.source_info.traceback
    moved: JaxprEqn = eqn.replace(source_info=eqn.source_info.replace(traceback=traceback))
    return moved


def users_line(frames: Iterable[Line]) -> Line | None:
    """The innermost of these frames that is the user's."""
    for frame in frames:
        function = frame.function.rpartition(".")[2]
        if function == "labelled_log_prob":
            return None  # beyond is whoever asked for the log density, not the site's line
        if not is_frameworks(frame.file):
            return frame._replace(function=function)
    return None


@functools.cache
def is_frameworks(file: str) -> bool:
    folders = [f for name in _FRAMEWORKS for f in getattr(sys.modules.get(name), "__path__", ())]
    path = Path(file)
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and not any(
        part.endswith("-packages") for part in path.parts
    )
    return is_standard or file.startswith("<frozen") or any(map(path.is_relative_to, folders))
