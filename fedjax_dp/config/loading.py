"""Loads a `Config`, or the ConfigDict that users edit, from a name, a file or a mapping."""

import dataclasses
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from ml_collections import ConfigDict

from fedjax_dp import files, plugins
from fedjax_dp.aliases import PathLike
from fedjax_dp.config.schema import Config
from fedjax_dp.errors import InputError, explained, suggest

_Tree: TypeAlias = Mapping[str, object] | ConfigDict
ConfigSource: TypeAlias = PathLike | _Tree | None


def load_config(
    source: ConfigSource = None, overrides: Mapping[str, object] | None = None
) -> ConfigDict:
    """Loads a config, with defaults for what it leaves out, and checks each value.

    Args:
        source: a config's name, a Python file with `get_config()`, a run's config.json, or a
            mapping. What it leaves out takes the default; None gives all the defaults.
        overrides: values by dotted key, such as {"privacy.epsilon": 2}. They take their keys out of
            the source's `sweep.grid`.

    Returns:
        A locked ConfigDict with every setting, which may be edited and passed to `train`.
    """
    # Types are checked when it is used, with better messages than ConfigDict's.
    config = ConfigDict(dataclasses.asdict(resolve(source, overrides)), type_safe=False).lock()
    config.own.unlock()  # Only the algorithm knows its names.
    return config


def resolve(source: ConfigSource, overrides: Mapping[str, object] | None = None) -> Config:
    """Loads a config as `load_config` does, in the typed form that the package uses."""
    changes = dict(_leaves(overrides or {}))
    values = dict(_leaves(_read(source))) | changes
    if hasattr(values.get("algorithm"), "client"):  # An `Algorithm` itself.
        values["algorithm"] = plugins.InMemory(values["algorithm"])
    config = Config().changed(values)
    if "sweep.grid" in changes:
        return config
    axes = grid_words(config)
    kept = [axis for axis in axes if axis.partition("=")[0] not in changes]
    return config if kept == axes else config.changed({"sweep.grid": shlex.join(kept)})


def grid_words(config: Config) -> list[str]:
    """Splits `sweep.grid` into its KEY=V1,V2 words."""
    with explained("sweep.grid cannot be read", ValueError, end="."):
        return shlex.split(config.sweep.grid)


def named_configs() -> dict[str, Path]:
    """Finds the shipped configs: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def _read(source: ConfigSource) -> _Tree:
    tree: object = {} if source is None else source
    name = "A config"
    if isinstance(source, str | os.PathLike):
        named = named_configs()
        path = named.get(str(source), files.user_path(source))
        if not path.is_file() or path.suffix not in (".py", ".json"):
            raise InputError(
                f"The config {str(source)!r} is not a .py or .json file that exists, nor one of "
                f"{', '.join(named)}. {suggest(str(source), named)}"
            )
        name, function = str(path), f"{path}:get_config"
        if path.suffix == ".json":
            tree = files.read_json(path)
        else:
            with plugins.user_errors(name, function):
                tree = plugins.load_object(function)()
    if not isinstance(tree, Mapping | ConfigDict):
        raise InputError(f"{name} must give a ConfigDict or a dict, not {type(tree).__name__}.")
    return tree


def _leaves(tree: _Tree, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in tree.items():
        if isinstance(value, Mapping | ConfigDict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
