"""Writes the table of settings in configuration.md, from their declarations."""

import re
from pathlib import Path

from jaxrig._config.declarations import DECLARATIONS

PAGE = Path(__file__).with_name("configuration.md")
HEADER = "| setting | default | timing | meaning |\n| --- | --- | --- | --- |\n"


def table():
    rows = (
        f"| `{s.name}` | `{s.default!r}` | {s.timing} | {s.help} |\n" for s in DECLARATIONS.values()
    )
    return HEADER + "".join(rows)


if __name__ == "__main__":
    old = re.compile(re.escape(HEADER) + r"(\|.*\n)*")
    PAGE.write_text(old.sub(lambda _: table(), PAGE.read_text("utf-8")), "utf-8")
