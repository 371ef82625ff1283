"""Finds the names that Python code reads and writes, by scanning its bytecode."""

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
    """The globals and built-ins that the code loads."""
    imports: tuple[str, ...]
    """The modules that the code imports, with leading dots if they are relative."""
    read: frozenset[str]
    """Every global and attribute that the code reads."""
    strings: frozenset[str]
    """The code's string constants, any of which may name an attribute or a key."""
    append_only: frozenset[str]
    """The variables and attributes that the code only appends to, as it would to a log."""
    written: frozenset[str]
    """The variables and attributes that the code assigns, appends to, or sets an element of."""
    attributes: Mapping[str, set[str | None]]
    """For each variable, the attributes that are read from it, with `None` for any other use."""
    tested_kinds: frozenset[str]
    """Each `dtype.kind` that the code tests for in a way that is silently false for a tracer."""
    catches_errors: bool
    """Whether the code has an `except` clause or uses `contextlib.suppress`."""
    formats_text: bool
    """Whether the code may turn a value into text, as with an f-string, `str` or `%`."""
    may_branch_on_shape: bool
    """Whether the code both reads a length or shape, and has a branch or a dict's `get`."""


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> Names:
    ops = [op for op in _all_instructions(code) if op.opname != "EXTENDED_ARG"]

    def operands(*operations: str) -> list[str]:
        return list(dict.fromkeys(op.argval for op in ops if op.opname in operations))

    uses: dict[str, set[str | None]] = {}
    for op, following in itertools.pairwise(ops):
        if op.opname in _LOADS:
            attribute = following.argval if following.opname in _ATTRIBUTE_LOADS else None
            uses.setdefault(op.argval, set()).add(attribute)
    # The level of an import is loaded two steps before it.
    imports = (
        "." * a.argval + b.argval
        for a, b in zip(ops, ops[2:], strict=False)
        if b.opname == "IMPORT_NAME"
    )
    targets = {_start(op) for op in ops if op.opname == "STORE_SUBSCR"}
    indexed = (op.argval for op in ops if op.opname in _LOADS and _start(op) in targets)
    appended = (name for name, attributes in uses.items() if attributes & _APPENDS)
    strings = {x for op in ops if op.opname == "LOAD_CONST" for x in _strings(op.argval)}
    read = frozenset(operands(*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS))
    pairs = {(a.opname, b.opname) for a, b in itertools.pairwise(ops)}
    has_bare_except = ("PUSH_EXC_INFO", "POP_TOP") in pairs
    has_if = any(op.opname.endswith(("_IF_TRUE", "_IF_FALSE", "CONTAINS_OP")) for op in ops)
    if operands("MATCH_CLASS"):  # a class pattern reads attributes by `__match_args__`
        read |= {"getattr"}
    return Names(
        globals=tuple(operands(*_GLOBAL_LOADS)),
        imports=tuple(imports),
        read=read,
        strings=frozenset(strings),
        append_only=frozenset(name for name, attributes in uses.items() if attributes <= _APPENDS),
        written=frozenset((*operands(*_STORES), *indexed, *appended)),
        attributes=uses,
        catches_errors=bool(operands("CHECK_EXC_MATCH")) or has_bare_except or "suppress" in read,
        formats_text=any(op.opname.startswith("FORMAT_") for op in ops)
        or not read.isdisjoint(("ascii", "format", "format_map", "repr", "str"))
        or any("%" in text for text in strings),
        may_branch_on_shape=(has_if or "get" in read)
        and not read.isdisjoint(("len", "shape", "size")),
        tested_kinds=frozenset("".join(_tested_kinds(ops))),
    )


def _tested_kinds(ops: list[dis.Instruction]) -> Iterator[str]:
    """Yield the kinds of number named on lines that test a type, as `isinstance` does.

    A test such as `is True` counts as one for a bool.
    """
    tests = {_start(x) for x in ops if x.opname in _LOADS and x.argval in _TYPE_TESTS}
    typed = [x for x in ops if x.opname == "MATCH_CLASS" or (tests and _start(x) in tests)]
    typed_lines = {line for op in typed for line in _lines(op)}
    identity_lines = {line for op in ops if op.opname == "IS_OP" for line in _lines(op)}
    for op in ops if typed_lines or identity_lines else ():
        if op.opname in _LOADS and typed_lines.intersection(_lines(op)):
            yield _KINDS_BY_NAME.get(op.argval, "")
        elif type(op.argval) is bool and op.opname == "LOAD_CONST":
            yield "b" if identity_lines.intersection(_lines(op)) else ""


def _lines(op: dis.Instruction) -> range:
    first, last, *_ = op.positions or (None, None)
    return range(first, last + 1) if first and last else range(0)


def _all_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of some code, and of all the code that is nested in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _all_instructions(constant)


def _start(op: dis.Instruction) -> tuple[int | None, int | None] | None:
    """Return the line and the column at which an instruction's expression begins."""
    return op.positions and (op.positions.lineno, op.positions.col_offset)


def _strings(constant: object) -> list[str]:
    parts = constant if isinstance(constant, tuple | frozenset) else [constant]
    return [part for part in parts if isinstance(part, str)]
