"""The names that a piece of Python code reads and writes, from its bytecode."""

import collections
import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import NamedTuple

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_LOADS = (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS, "LOAD_DEREF")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_APPENDS = frozenset(("add", "append", "extend"))


class Names(NamedTuple):
    """The names in a function's code, and in the functions that are defined inside it."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]
    words: frozenset[str]
    """Every global and attribute that it reads."""
    strings: frozenset[str]
    logs: frozenset[str]
    """The variables and attributes that it only appends to."""
    written: frozenset[str]
    """The variables and attributes that it assigns, appends to, or sets an element of."""
    may_draw: bool
    """Whether it uses a `random` other than JAX's, as in `np.random.normal`, or SciPy's `rvs`."""


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> Names:
    steps = [step for step in _instructions(code) if step.opname != "EXTENDED_ARG"]

    def operands(*operations: str) -> list[str]:
        return list(dict.fromkeys(step.argval for step in steps if step.opname in operations))

    # For each name, the attribute that is taken of it at each use, or None.
    uses: dict[str, set[str | None]] = collections.defaultdict(set)
    has_random = False
    for step, following in itertools.pairwise(steps):
        attribute = following.argval if following.opname in _ATTRIBUTE_LOADS else None
        has_random |= attribute == "random" and step.argval != "jax"
        if step.opname in _LOADS:
            uses[step.argval].add(attribute)
    targets = {_start(step) for step in steps if step.opname == "STORE_SUBSCR"}
    indexed = (step.argval for step in steps if step.opname in _LOADS and _start(step) in targets)
    appended = (name for name, attributes in uses.items() if attributes & _APPENDS)
    strings = (x for step in steps if step.opname == "LOAD_CONST" for x in _strings(step.argval))
    words = frozenset(operands(*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS))
    return Names(
        globals=tuple(operands(*_GLOBAL_LOADS)),
        imports=tuple(operands("IMPORT_NAME")),
        words=words,
        strings=frozenset(strings),
        logs=frozenset(name for name, attributes in uses.items() if attributes <= _APPENDS),
        written=frozenset((*operands(*_STORES), *indexed, *appended)),
        may_draw=has_random or "rvs" in words,
    )


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _start(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    """The line and the column at which an instruction's expression begins."""
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _strings(constant: object) -> list[str]:
    parts = constant if isinstance(constant, tuple | frozenset) else [constant]
    return [part for part in parts if isinstance(part, str)]
