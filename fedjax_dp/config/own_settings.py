"""The settings `own.NAME`, which an algorithm of the user's own declares by their defaults.

A config holds them as they were given, which may be as text, until the algorithm is loaded. Each
then takes the type of its default.
"""

import numbers
from collections.abc import Mapping

from fedjax_dp.aliases import Value
from fedjax_dp.config import rules
from fedjax_dp.config.rules import Role, Setting
from fedjax_dp.errors import InputError, suggest

PREFIX = "own."
ANY = Setting(object, None, rules.TEXT, "A setting of your own algorithm.", Role.TUNED)
_RULES = {
    bool: rules.FLAG,
    int: rules.Rule(lambda value: abs(value) < 2**31, lambda: "an integer, as its default is"),
    float: rules.Rule(lambda value: abs(value) < 1e38, lambda: "a finite number"),
    str: rules.TEXT,
}


def plain(key: str, value: object) -> Value:
    """Returns a value in a type that JSON can hold, or raises an InputError on `key`."""
    if not key.removeprefix(PREFIX).isidentifier():
        raise InputError(f"{key!r} must be {PREFIX}NAME, with a name that Python could have.")
    if isinstance(value, bool | str):
        return value
    if not isinstance(value, numbers.Real):
        raise InputError(f"{key} must be a number, text, true or false, not {value!r}.")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def declared(defaults: Mapping[str, object]) -> dict[str, Value]:
    """Checks an algorithm's `settings`, and sorts them by name."""
    values = {name: plain(f"{PREFIX}{name}", defaults[name]) for name in sorted(defaults)}
    return applied(values, values, "")


def applied(
    defaults: Mapping[str, Value], given: Mapping[str, Value], algorithm: str
) -> dict[str, Value]:
    """Returns the `defaults` of `algorithm` with the `given` values, each of its default's type."""
    result = dict(defaults)
    for name, value in given.items():
        if name not in defaults:
            known = [PREFIX + declared for declared in defaults]
            fix = suggest(PREFIX + name, known) if known else "It declares none of its own."
            raise InputError(f"algorithm={algorithm} has no setting {PREFIX}{name}. {fix}")
        kind = type(defaults[name])
        setting = ANY._replace(kind=kind, default=defaults[name], rule=_RULES[kind])
        result[name] = setting.checked(value, PREFIX + name)
    return result


def traced(values: Mapping[str, Value]) -> dict[str, float]:
    """Selects the floats, which a sweep compiles once. Any other value may shape the program."""
    return {name: value for name, value in values.items() if isinstance(value, float)}
