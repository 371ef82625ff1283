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
_TYPE_TESTS = ("isinstance", "isscalar", "type")
_KINDS_BY_NAME = {
    **dict.fromkeys(("bool", "bool_"), "b"),
    **dict.fromkeys(("int", "integer", "Integral"), "biu"),
    **dict.fromkeys(("float", "floating"), "f"),
    **dict.fromkeys(("isscalar", "number", "Number", "Real"), "biuf"),
}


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
    tested_kinds: frozenset[str]
    """Each `dtype.kind` that it tests for in a way that is silently false of a tracer."""
    catches_errors: bool
    may_branch_on_shape: bool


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
    pairs = {(a.opname, b.opname) for a, b in itertools.pairwise(steps)}
    has_except = bool(operands("CHECK_EXC_MATCH")) or ("PUSH_EXC_INFO", "POP_TOP") in pairs  # bare
    has_if = any(step.opname.endswith(("_IF_TRUE", "_IF_FALSE", "CONTAINS_OP")) for step in steps)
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
        catches_errors=has_except or "suppress" in words,
        may_branch_on_shape=(has_if or "get" in words)
        and not words.isdisjoint(("len", "shape", "size")),
        tested_kinds=frozenset("".join(_tested_kinds(steps))),
    )


def _tested_kinds(steps: list[dis.Instruction]) -> Iterator[str]:
    """The kinds of number named on a line that tests a type, as `isinstance` or `is True` does."""
    tests = {_start(x) for x in steps if x.opname in _LOADS and x.argval in _TYPE_TESTS}
    typed = [x for x in steps if x.opname == "MATCH_CLASS" or (tests and _start(x) in tests)]
    typed_lines = {line for step in typed for line in _lines(step)}
    identity_lines = {line for step in steps if step.opname == "IS_OP" for line in _lines(step)}
    for step in steps if typed_lines or identity_lines else ():
        if step.opname in _LOADS and typed_lines.intersection(_lines(step)):
            yield _KINDS_BY_NAME.get(step.argval, "")
        elif type(step.argval) is bool and step.opname == "LOAD_CONST":
            yield "b" if identity_lines.intersection(_lines(step)) else ""


def _lines(step: dis.Instruction) -> range:
    first, last, *_ = step.positions or (None, None)
    return range(first, last + 1) if first and last else range(0)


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
