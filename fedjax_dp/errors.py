"""The errors that a user can mend, and warnings for them."""

import difflib
import logging
from collections.abc import Iterable

log = logging.getLogger("fedjax_dp")


class InputError(ValueError):
    """A setting, file or folder cannot be used. The message names the cause and the fix."""


class DivergedError(InputError):
    """Training produced NaN or infinite values."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word."""
    return f"Did you mean {difflib.get_close_matches(word, list(choices), 1, 0)[0]!r}?"


def some(names: Iterable[object], limit: int = 5) -> str:
    """Lists the first few names and counts the rest."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
