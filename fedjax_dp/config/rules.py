"""What a setting is, the values that it may have, and how text from a flag becomes one."""

import dataclasses
import enum
import math
import numbers
import os
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar, cast

from fedjax_dp import files
from fedjax_dp.aliases import Value
from fedjax_dp.errors import InputError

T = TypeVar("T")


class Role(enum.Flag):
    """Says how a setting is treated. Without a role, it defines the run and its compilation."""

    NONE = 0
    TRACED = enum.auto()  # A plain number to the compiled program, so a sweep compiles it once.
    OFF_AT_ZERO = enum.auto()  # Traced, except that 0 compiles a program without its work.
    TUNED = enum.auto()  # A sweep chooses among its values. It reports each value of the others.
    REPORTED = enum.auto()  # A fact of the deployment, so never tuned, even in a tuned section.
    LOCATION = enum.auto()  # It says where something is. What is found there defines the run.
    AFTERWARDS = enum.auto()  # It picks or scores what the rounds gave, so it leaves their noise.
    INCIDENTAL = enum.auto()  # About speed or logging. It changes results by rounding at most.


class Rule(NamedTuple):
    """Restricts a value. `text()` completes "KEY must be ...", late, as a registry can grow."""

    allows: Callable[[Any], bool]
    text: Callable[[], str]
    kind: type = float

    def check(self, value: object, name: str) -> Any:
        """Converts `value`, which may be text from a flag, or raises an InputError on `name`."""
        try:
            result = _converted(value, self.kind)
        except (ValueError, KeyError, OverflowError):
            result = None
        if result is None or not self.allows(result):
            raise InputError(f"{name} must be {self.text()}, not {value!r}.")
        return result


class Setting(NamedTuple):
    kind: type
    default: Value
    rule: Rule
    meaning: str
    role: Role

    @property
    def defining(self) -> bool:
        """Says whether a run must keep it to resume, and gets other noise if it changes."""
        return not self.role & (Role.LOCATION | Role.INCIDENTAL)

    def checked(self, value: object, name: str) -> Any:
        """Checks a value by the rule. A setting that is unset by default may be unset again."""
        if self.default is None and str(value).lower() in ("none", "null", ""):
            return None
        return self.rule._replace(kind=self.kind).check(value, name)


def setting(default: T, rule: Rule, meaning: str, role: Role = Role.NONE) -> T:
    """Declares a field of a config's dataclass."""
    metadata = {"rule": rule, "meaning": meaning, "role": role}
    return dataclasses.field(default=default, metadata=metadata)


def section(kind: type[T], role: Role = Role.NONE) -> T:
    """Declares a dataclass of settings inside another. All of them have `role` as well."""
    return dataclasses.field(default=kind(), metadata={"role": role})


def _converted(value: object, kind: type) -> Value:
    """Converts a value to `kind`, or returns None if it is of the wrong type."""
    if kind is str:
        return os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if kind is object:  # A word or a whole number.
        return value if isinstance(value, str) and not value.isdigit() else _converted(value, int)
    if kind is bool:
        return {"true": True, "false": False, "1": True, "0": False}[str(value).lower()]
    if isinstance(value, str):
        value = int(value) if value.strip().isdigit() else float(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    if kind is float:
        return float(value)
    return whole if value == (whole := cast(int, math.floor(value))) else None


def _rule(allows: Callable[[Any], bool], text: str) -> Rule:
    return Rule(allows, lambda: text)


def integer(low: int, high: int = 10**12) -> Rule:
    text = f"an integer from {low}" + (f" to {high:,}" if high < 10**12 else "")
    return Rule(lambda value: low <= value <= high, lambda: text, int)


def between(low: float, high: float) -> Rule:
    return _rule(lambda value: low <= value <= high, f"a number from {low:g} to {high:g}")


def one_of(choices: Collection[str]) -> Rule:
    return Rule(lambda value: value in choices, lambda: "one of " + ", ".join(choices))


def or_empty(rule: Rule) -> Rule:
    return Rule(lambda value: not value or rule.allows(value), lambda: f"{rule.text()}, or empty")


def or_checkpoint(rule: Rule) -> Rule:
    """Also allows a hub id or a folder. Any other bare word is taken for a mistyped name."""

    def allows(value: str) -> bool:
        is_place = bool(value) and ("/" in value or os.path.isdir(files.user_path(value)))  # noqa: PTH112
        return rule.allows(value) or (is_place and TEXT.allows(value))

    return Rule(allows, lambda: f"{rule.text()}, a Hugging Face id, a folder with a config.json")


def or_own_code(rule: Rule, what: str) -> Rule:
    return Rule(lambda v: ":" in v or rule.allows(v), lambda: f"{rule.text()}, or FILE.py:{what}")


def _is_pattern(text: str) -> bool:
    try:
        return bool(re.compile(text))
    except re.error:
        return False


LAYER = _rule(
    lambda value: value in ("last", "auto") or (isinstance(value, int) and value > 0),
    "last, auto, or the number of a stage or block from 1",
)
TEXT = _rule(lambda value: "\0" not in value, "text")
PATTERN = _rule(_is_pattern, "a regular expression")
FLAG = _rule(lambda value: True, "true or false")
SEED = _rule(lambda value: 0 <= value < 2**256, "an integer from 0")
POSITIVE = _rule(lambda value: 0 < value < 1e38, "a finite number above 0")
NON_NEGATIVE = _rule(lambda value: 0 <= value < 1e38, "a finite number from 0")
FRACTION = _rule(lambda value: 0 <= value < 1, "a number from 0 to below 1")
EPSILON = _rule(lambda value: value > 0, "a number above 0, or inf")
DELTA = _rule(lambda value: 1e-12 <= value < 1, "a number from 1e-12 to below 1")
