"""The names that a piece of Python code reads and writes, from its bytecode."""

import dis
import functools
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_LOADS = (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS, "LOAD_DEREF")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_APPENDS = frozenset(("add", "append", "extend"))
_TYPES_BY_NAME = {"True": bool, "False": bool, "bool": bool, "int": int, "Integral": int}


class Names(NamedTuple):
    """The names in a function's code, and in the functions that are defined inside it."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]
    """The modules that it imports, with leading dots if they are relative."""
    words: frozenset[str]
    """Every global and attribute that it reads."""
    strings: frozenset[str]
    logs: frozenset[str]
    """The variables and attributes that it only appends to."""
    written: frozenset[str]
    """The variables and attributes that it assigns, appends to, or sets an element of."""
    attributes: Mapping[str, set[str | None]]
    """For each variable, the attribute that is taken of it at each use, or `None`."""
    tested_types: frozenset[type]
    """`int` and `bool`, if it tests for them in a way that is silently false of a tracer."""


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> Names:
    steps = [step for step in _instructions(code) if step.opname != "EXTENDED_ARG"]

    def operands(*operations: str) -> list[str]:
        return list(dict.fromkeys(step.argval for step in steps if step.opname in operations))

    uses: dict[str, set[str | None]] = {}
    for step, following in itertools.pairwise(steps):
        if step.opname in _LOADS:
            attribute = following.argval if following.opname in _ATTRIBUTE_LOADS else None
            uses.setdefault(step.argval, set()).add(attribute)
    # The level of an import is loaded two steps before it.
    imports = (
        "." * a.argval + b.argval
        for a, b in zip(steps, steps[2:], strict=False)
        if b.opname == "IMPORT_NAME"
    )
    targets = {_start(step) for step in steps if step.opname == "STORE_SUBSCR"}
    indexed = (step.argval for step in steps if step.opname in _LOADS and _start(step) in targets)
    appended = (name for name, attributes in uses.items() if attributes & _APPENDS)
    strings = (x for step in steps if step.opname == "LOAD_CONST" for x in _strings(step.argval))
    words = frozenset(operands(*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS))
    if operands("MATCH_CLASS"):  # it takes attributes by `__match_args__`
        words |= {"getattr"}
    return Names(
        globals=tuple(operands(*_GLOBAL_LOADS)),
        imports=tuple(imports),
        words=words,
        strings=frozenset(strings),
        logs=frozenset(name for name, attributes in uses.items() if attributes <= _APPENDS),
        written=frozenset((*operands(*_STORES), *indexed, *appended)),
        attributes=uses,
        tested_types=frozenset(filter(None, map(_type_named_by, _operands_of_tests(steps)))),
    )


def _operands_of_tests(steps: list[dis.Instruction]) -> Iterator[dis.Instruction]:
    """The loads in `x is True`, `type(x) is int`, `isinstance(x, int)` and `case int()`."""
    for i, step in enumerate(steps):
        if step.opname == "IS_OP":
            yield steps[i - 1]
        elif step.opname == "MATCH_CLASS":
            yield steps[i - 2]
        elif step.opname in _GLOBAL_LOADS and step.argval == "isinstance":
            for later in steps[i:]:
                if later.opname == "CALL" and _start(later) == _start(step):
                    break
                if later.opname in _LOADS:
                    yield later


def _type_named_by(step: dis.Instruction) -> type | None:
    return _TYPES_BY_NAME.get(str(step.argval))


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
