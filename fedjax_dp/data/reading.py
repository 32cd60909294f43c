"""The account of how an input was read: its label, user and split, and what was left out."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedjax_dp.aliases import Json
from fedjax_dp.errors import log

if TYPE_CHECKING:  # The command line imports this module, and must start without NumPy.
    from fedjax_dp.data.source import Columns

_ROLES = {"input": "", "label": "", "user": "none", "split": "none, so all is training data"}


@dataclasses.dataclass
class Reading:
    """The settings that readers go by, and their notes, which are kept with the converted data."""

    columns: "Columns"
    found: dict[str, str] = dataclasses.field(default_factory=dict)
    left_out: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def note(self, **found: str) -> None:
        """Says what the `source` and its `format` are, or where one of `_ROLES` came from."""
        self.found |= found

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def leave_out(self, what: str, why: str = "") -> None:
        """With a reason, it is a warning too."""
        self.left_out.append(what)
        if why:
            self.warn(f"Left out, since {why}: {what}.")

    def leave_out_unlabelled(self, split: str) -> None:
        self.leave_out(f"the {split} split", "it has no labels")

    def notes(self) -> Json:
        return {"found": self.found, "left_out": self.left_out, "warnings": self.warnings}

    def take(self, notes: Json) -> None:
        """Adds another reading's `notes`."""
        self.found |= notes["found"]
        self.left_out += map(str, notes["left_out"])
        self.warnings += map(str, notes["warnings"])

    def account(self) -> Json:
        """What `fedjax-dp data --json` shows as "reading"."""
        lists = {"left_out": self.left_out, "warnings": self.warnings}
        once = {key: list(dict.fromkeys(texts)) for key, texts in lists.items()}
        return {"source": "", "format": ""} | _ROLES | self.found | once

    @contextlib.contextmanager
    def logged(self) -> Iterator[None]:
        """Logs the warnings at the end, also before an error, which they may explain."""
        try:
            yield
        finally:
            for text in dict.fromkeys(self.warnings):
                log.warning("%s", text)


def sentences(account: Json) -> list[str]:
    parts = {role: account[role] for role in _ROLES} | {"left out": "; ".join(account["left_out"])}
    told = [f"{name.capitalize()}: {text}." for name, text in parts.items() if text]
    return [f"Read {account['source']} as {account['format']}.", *told]
