"""Pins the public names and signatures. A released line of public_api.txt may only gain options.

After adding to the interface, run this file to write the list again.
"""

import dataclasses
import enum
import inspect
import re
from pathlib import Path

import jaxrig

PINNED = Path(__file__).with_name("public_api.txt")


def signature(fn):
    found = inspect.signature(fn)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r"<(?:class '[\w.]*\.|function )(\w+).*?>", r"\1", text)


def describe(name, thing):
    if inspect.ismodule(thing):
        own = [n for n, x in vars(thing).items() if getattr(x, "__module__", "") == thing.__name__]
        for member in getattr(thing, "__all__", None) or own:
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(thing, member))
    elif isinstance(thing, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in thing)
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"{name}({', '.join(base.__name__ for base in thing.__bases__)})"
    elif inspect.isclass(thing):
        fields = (
            [f.name for f in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        )
        for member in sorted({*fields, *vars(thing)}):
            if not member.startswith("_"):
                value = vars(thing).get(member)
                yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"
    else:
        yield f"{name}{signature(thing)}"


def interface():
    lines = [line for name in jaxrig.__all__ for line in describe(name, getattr(jaxrig, name))]
    return lines + [f"env.{variable}" for variable in dir(jaxrig.env)]


def test_the_interface_is_the_pinned_one():
    assert interface() == PINNED.read_text().splitlines()


def test_the_reference_has_every_name():
    page = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    names = {*jaxrig.__all__, *(f"kernels.{name}" for name in jaxrig.kernels.__all__)}
    assert set(re.findall(r"::: jaxrig\.(\S+)", page)) == names - {
        "kernels",
        "load_ipython_extension",
    }


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
