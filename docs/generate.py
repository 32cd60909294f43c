"""Writes the parts of the manual that the code declares: python docs/generate.py

A page marks each part with the lines `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import argparse
import ast
import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path

import fedjax_dp
from fedjax_dp import cli
from fedjax_dp.config.loading import named_configs
from fedjax_dp.config.schema import SETTINGS

PAGES = sorted(Path(__file__).parent.glob("*.md"))
Entries = Iterator[tuple[str, str]]  # Each name, and what it means.


def settings() -> Entries:
    """Gives a setting's choices too. The ranges of numbers are left to `--help`."""
    for key, setting in SETTINGS.items():
        default = "" if setting.default in (None, "") else f"={json.dumps(setting.default)}"
        choices = setting.rule.text().partition("one of ")[2]
        name = f"`{key}{default}`".replace('"', "")
        yield f"{name} ({choices})" if choices else name, setting.meaning


def configs() -> Entries:
    for name, path in named_configs().items():
        yield f"`{name}`", _first_line(ast.get_docstring(ast.parse(path.read_text())))


def commands() -> Entries:
    for name, parser in _parsers().items():
        own = [action for action in parser._actions if action.dest not in ("help", "json")]
        own.sort(key=lambda action: bool(action.option_strings))
        usage = " ".join([name, *map(_argument, own)])
        yield (
            f"`{usage}` or `{_signature(parser.get_default('function'))}`",
            parser.description or "",
        )


def api() -> Entries:
    """Lists the public names that `commands` does not."""
    of_commands = {parser.get_default("function") for parser in _parsers().values()}
    for name in fedjax_dp.__all__:
        if name not in of_commands:
            yield f"`{_signature(name)}`", _first_line(getattr(fedjax_dp, name).__doc__)


def _parsers() -> dict[str, argparse.ArgumentParser]:
    (parsers,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    return parsers.choices


def _argument(action: argparse.Action) -> str:
    """Writes one argument as a usage line would."""
    value = "|".join(action.choices or ()) or str(action.metavar or action.dest.upper())
    value += "..." if action.nargs == "+" else ""
    if not action.option_strings:
        return value
    flag = action.option_strings[0]
    if action.nargs != 0:
        flag += f"={value}" if action.choices or action.metavar else "=…"
    return flag if action.required else f"[{flag}]"


def _signature(name: str) -> str:
    """Leaves out the annotations, and any default that is made of functions."""
    value = getattr(fedjax_dp, name)
    if isinstance(value, type) and issubclass(value, Exception):
        return name
    parameters = [
        each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()
    ]
    text = re.sub(r"<function .*? at 0x\w+>|<factory>", "...", str(inspect.Signature(parameters)))
    return name + re.sub(r"\w+\(init=\.\.\., update=\.\.\.\)", "...", text)


def _first_line(docstring: str | None) -> str:
    return (docstring or "").strip().partition("\n")[0]


def _list(entries: Entries) -> str:
    return "".join(f"- {name}: {meaning}\n" for name, meaning in entries)


PARTS = {part.__name__: part for part in (settings, configs, commands, api)}


def current(text: str) -> str:
    """Returns a page's text with its generated parts brought up to date."""
    return re.sub(
        r"(?s)(<!-- generated: (\w+) -->\n).*?(?=<!-- end -->)",
        lambda found: f"{found[1]}\n{_list(PARTS[found[2]]())}\n",
        text,
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(current(page.read_text()))
