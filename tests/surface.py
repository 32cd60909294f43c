"""Everything that a user's program can name, as a flat mapping.

At a release, `python tests/surface.py > tests/released_surface.json` stores it.
"""

import argparse
import dataclasses
import inspect
import json
import re

import fedjax_dp
from fedjax_dp import cli
from fedjax_dp.config.loading import named_configs
from fedjax_dp.config.schema import SETTINGS


def _plain(value):
    return "a function" if callable(value) else json.loads(json.dumps(value, default=repr))


def names():
    """Each public name, and each parameter's place and default."""
    for name in fedjax_dp.__all__:
        value = getattr(fedjax_dp, name)
        if not inspect.isfunction(value) and not dataclasses.is_dataclass(value):
            yield f"name {name}", [base.__name__ for base in value.__mro__]
            continue
        yield f"name {name}", "callable"
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            is_required = parameter.default is inspect.Parameter.empty
            default = "required" if is_required else _plain(parameter.default)
            by_place = None if parameter.kind is parameter.KEYWORD_ONLY else place
            yield f"name {name} {parameter.name}", [parameter.kind.name, by_place, default]


def flags():
    """Each command, and the default of each of its flags and positional arguments."""
    (commands,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        yield f"command {name}", True
        for action in command._actions:
            default = "required" if action.required else _plain(action.default)
            for word in action.option_strings or [action.dest]:
                yield f"command {name} {word}", default


def settings():
    """Each setting's default and any choices, and the named configs."""
    for key, setting in SETTINGS.items():
        yield f"setting {key}", _plain(setting.default)
        if listed := re.match(r"one of (\w+(, \w+(?=,|$))*)", setting.rule.text()):
            yield from ((f"setting {key} {choice}", True) for choice in listed[1].split(", "))
    yield from ((f"config {name}", True) for name in named_configs())


def surface():
    return dict([*names(), *flags(), *settings()])


if __name__ == "__main__":
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in surface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
