"""Loads the user's own code: a config file, a backbone or an algorithm."""

import contextlib
import importlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from fedjax_dp import files
from fedjax_dp.errors import InputError

_LIBRARIES = ("fedjax_dp", "flax", "jax", "optax")
IN_MEMORY = "<python>:custom"  # What a config.json has for an object that was passed from Python.


class Code(NamedTuple):
    """Holds two digests of the user's own code.

    `lowered` is of the program that JAX makes of it. That shows any edit, in whichever file, but
    also changes with JAX's version. `written` is of its source text, and survives an upgrade.
    """

    lowered: str
    written: str


class InMemory(str):
    """The text `IN_MEMORY` with an object attached, so that a config can carry that object."""

    target: object

    def __new__(cls, target: object) -> Self:
        source = super().__new__(cls, IN_MEMORY)
        source.target = target
        return source

    def __deepcopy__(self, memo: object) -> Self:
        return self  # `dataclasses.asdict` would copy the object, and all that it holds.


def load_object(source: str) -> Any:
    """Loads the object that "FILE.py:NAME", "MODULE:NAME" or an `InMemory` stands for."""
    if isinstance(source, InMemory):
        return source.target
    if source == IN_MEMORY:
        raise InputError("it was an object in Python, which no config file holds. Pass it again")
    place, _, name = source.rpartition(":")
    file = files.user_path(place) if place.endswith(".py") else None
    beside = str(file.parent if file else Path.cwd())  # Where Python itself would look.
    sys.path.append(beside)
    try:
        names = runpy.run_path(str(file)) if file else vars(importlib.import_module(place))
    finally:
        del sys.path[-1 - sys.path[::-1].index(beside)]
    if name not in names:
        raise InputError(f"{place} defines no {name}")
    return names[name]


def source_digest(source: str, functions: Iterable[object], extra: object = None) -> str:
    """Digests `extra`, the file of `source`, and the files or cells that define `functions`."""
    place, _, name = source.rpartition(":")
    texts = [name, files.file_digest(files.user_path(place)) if place.endswith(".py") else ""]
    for function in functions:
        function = inspect.unwrap(getattr(function, "func", function))  # type: ignore[arg-type]
        if not str(getattr(function, "__module__", "")).startswith(_LIBRARIES):
            with contextlib.suppress(OSError, TypeError):  # Typed at a prompt, or not a function.
                texts += inspect.findsource(function)[0]
    return files.digest([texts, extra])


@contextlib.contextmanager
def user_errors(what: str, source: str = "") -> Iterator[None]:
    """Reports whatever is raised as the user's mistake, with its line in the file of `source`."""
    try:
        yield
    except Exception as error:
        file = str(files.user_path(source.rpartition(":")[0]))
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == file]
        cause = f"there is no key {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{what}{lines[-1] if lines else ''}: {cause}") from error
