"""`Backend`: the interface behind each value of `lowering=`."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxrig._compile.program import Program
from jaxrig._compile.target import CompileTarget
from jaxrig._support.type_aliases import Array

BatchFunction = Callable[[Sequence[Array], Sequence[Array]], list[Array]]
"""A function from the leaves of a batch of any size, and the body constants, to its results."""


class Estimate(NamedTuple):
    """A back end's predicted times, in seconds on one core, from the program's size alone."""

    compiling: float
    each_item: float

    def total(self, count: int) -> float:
        return self.compiling + count * self.each_item


class Backend(abc.ABC):
    """A way to compute a batch of one program.

    The constructor raises `Unsupported` for a program that the back end cannot express. It is
    called several times for each `map`, so it must cache any costly work.
    """

    def __init__(self, program: Program) -> None:
        self.program = program

    @property
    def source(self) -> str | None:
        """The generated code, if there is any, which `explain` shows."""
        return None

    @abc.abstractmethod
    def lower(self, target: CompileTarget, may_be_transformed: bool) -> BatchFunction:
        """Return the program's body as a function of a batch, which JAX can trace and compile.

        If `may_be_transformed`, the function must be differentiable, and safe under the caller's
        `vmap` even for a batch of one item.
        """
