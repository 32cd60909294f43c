"""Words how data was read, and what is against it. The command line imports it without NumPy."""

import csv
import io
import shlex
from collections.abc import Iterable

from fedjax_dp.aliases import Json

FEW_USERS = 5  # In a run for release, it takes this many to decide anything for all users.
# What the account says of each role until the reading says more.
ROLES = {"input": "", "label": "", "user": "none", "split": "none, so all is training data"}


def flag(setting: str, value: str) -> str:
    """Writes a setting of the data as a shell takes it."""
    return f"--config.data.{setting}={shlex.quote(value)}"


def csv_row(names: Iterable[str]) -> str:
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(names)
    return row.getvalue()


def classes_flag(names: Iterable[str]) -> str:
    return flag("classes", csv_row(names))


def objection(problem: str, *answers: str) -> str:
    """Words a problem, with a line for each flag that would settle it."""
    if answers:
        problem += "\nAdd the line that is right, or one like it:"
    return "\n  ".join([problem, *answers])


def sentences(account: Json) -> list[str]:
    """Says what took each role, and what was left out."""
    parts = {role: account.get(role) for role in (*ROLES, "silo")}
    parts["left out"] = "; ".join(account["left_out"])
    told = [f"{name.capitalize()}: {text}." for name, text in parts.items() if text]
    return [f"Read {account['source']} as {account['format']}.", *told]
