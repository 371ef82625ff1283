"""The registry of back ends, by the names that `lowering=` takes."""

from typing import Any

from jaxrig._compile.interface import Backend, BatchFunction, Estimate
from jaxrig._compile.llvm.backend import Llvm
from jaxrig._compile.program import Program
from jaxrig._compile.triton.backend import Triton
from jaxrig._compile.xla.backend import Xla
from jaxrig._jaxpr.key_arrays import key_bits as as_words

__all__ = ["BatchFunction", "Estimate", "Llvm", "Xla", "as_words"]

BY_NAME: dict[str, type[Backend]] = {
    "vmap": Xla,
    "lanes": Llvm,
    "triton": Triton,
}


def of(program: Program, lowering: str) -> Any:
    """Return the named back end for a program, or raise `Unsupported`."""
    return BY_NAME[lowering](program)
