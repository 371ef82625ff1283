"""The process's record of the settings asked for and applied, and what its children inherit."""

import dataclasses
import json
import os
from typing import Any

from jaxrig._config.declarations import DECLARATIONS, MEMBERSHIP, Choice, Choices, Rank, choose_all

_INHERITANCE = "_JAXRIG_INHERITED"


@dataclasses.dataclass
class Record:
    given: Choices = dataclasses.field(default_factory=dict)
    """The choices given as arguments, in this process or in a parent."""
    preferred: Choices = dataclasses.field(default_factory=dict)
    file: str | None = None
    """The settings file that was last read, here or by the parent."""
    exported: dict[str, tuple[str | None, str | None]] = dataclasses.field(default_factory=dict)
    """The (value, user's earlier value) of each environment variable that jaxrig set."""
    applied: Choices = dataclasses.field(default_factory=dict)
    """The values that jaxrig put into effect, with no "auto" left."""
    written: dict[str, tuple[Any, Rank]] = dataclasses.field(default_factory=dict)
    """The (value, rank of the choice) of each JAX option that jaxrig set."""
    flags_read: dict[str, str] | None = None
    """The flags that XLA read, if it is known to have started."""
    is_member: bool = False
    """Whether this process has joined a cluster. Its children must not join under its rank."""

    def user_variable(self, variable: str) -> str | None:
        """Return a variable as the user set it, before jaxrig's export, or `None` if blank."""
        value = os.environ.get(variable)
        if variable in self.exported and value == self.exported[variable][0]:
            value = self.exported[variable][1]
        return value if value and value.strip() else None

    def export(self, variable: str, value: str | None) -> None:
        """Set an environment variable, or unset it for `None`, and remember the user's value."""
        self.exported[variable] = (value, self.user_variable(variable))
        if value is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = value

    def publish(self) -> None:
        """Write the part that child processes inherit to an environment variable."""
        given = {name: choice.value for name, choice in self.given.items()}
        os.environ[_INHERITANCE] = json.dumps(
            {
                "given": given | dict.fromkeys(MEMBERSHIP if self.is_member else ()),
                "preferred": {name: choice.value for name, choice in self.preferred.items()},
                "file": self.file,
                "exported": self.exported,
            }
        )


def _inherit() -> Record:
    parent = json.loads(os.environ.get(_INHERITANCE) or "{}")

    def choices(part: str, source: str, rank: Rank) -> dict[str, Choice]:
        # The parent may be a later release, with more settings.
        known = {name: raw for name, raw in parent.get(part, {}).items() if name in DECLARATIONS}
        return choose_all(known, source, rank)

    return Record(
        given=choices("given", "inherited", Rank.INHERITED),
        preferred=choices("preferred", "prefer", Rank.PREFERRED),
        file=parent.get("file"),
        exported={name: tuple(pair) for name, pair in parent.get("exported", {}).items()},
    )


record = _inherit()
