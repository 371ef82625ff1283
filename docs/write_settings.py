"""Writes what follows from the settings' declarations: their table, docstring and keywords."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

from jaxrig._config import api, keywords
from jaxrig._config.declarations import DECLARATIONS, Settings

HEADER = "| setting | default | timing | meaning |\n| --- | --- | --- | --- |\n"


def with_table(page):
    rows = (
        f"| `{s.name}` | `{s.default!r}` | {s.timing} | {s.help} |\n" for s in DECLARATIONS.values()
    )
    return re.sub(re.escape(HEADER) + r"(\|.*\n)*", lambda _: HEADER + "".join(rows), page)


def with_docstring(module):
    entries = (
        textwrap.fill(
            f"{s.name}: {s.help} The default is {s.default!r}.",
            width=100,
            initial_indent=" " * 8,
            subsequent_indent=" " * 12,
        )
        for s in DECLARATIONS.values()
    )
    section = "    Keyword Args:\n" + "".join(f"{entry}\n" for entry in entries)
    return re.sub(r"    Keyword Args:\n(.+\n)*", lambda _: section, module)


def with_keywords(module):
    source = inspect.getsource(Settings)
    fields = [node for node in ast.parse(source).body[0].body if isinstance(node, ast.AnnAssign)]
    types = {field.target.id: ast.get_source_segment(source, field.annotation) for field in fields}
    lines = {True: "", False: ""}
    for setting in DECLARATIONS.values():
        line = f"    {setting.name}: {setting.accepts or types[setting.name]}\n"
        lines[setting.timing == "scoped"] += line
    return (
        f"{module.partition('class ')[0]}class ScopedKeywords(TypedDict, total=False):\n"
        f"{lines[True]}\n\nclass Keywords(ScopedKeywords, total=False):\n{lines[False]}"
    )


WRITERS = {
    Path(__file__).with_name("configuration.md"): with_table,
    Path(api.__file__): with_docstring,
    Path(keywords.__file__): with_keywords,
}

if __name__ == "__main__":
    for path, write in WRITERS.items():
        path.write_text(write(path.read_text("utf-8")), "utf-8")
