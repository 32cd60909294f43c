"""Expands a config and a grid into a sweep's members, each as the settings that it changes."""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from fedjax_dp import files
from fedjax_dp.aliases import Value
from fedjax_dp.config import own_settings, schema
from fedjax_dp.config.applies import NEED_PRIVACY
from fedjax_dp.config.loading import ConfigSource, grid_words, resolve
from fedjax_dp.config.rules import NON_NEGATIVE, Role
from fedjax_dp.config.schema import Config, SweepConfig
from fedjax_dp.errors import InputError, explained, log
from fedjax_dp.run import settings

MAX_MEMBERS = 10_000
_BUDGET = ("epsilon", "noise_multiplier", "delta", "population", "trust")
_NOT_COMPARED = ("seed", *(f"privacy.{name}" for name in _BUDGET))

Grid: TypeAlias = Mapping[str, Iterable[object]] | Sequence[str]
Axes: TypeAlias = dict[str, list[Value]]
Point: TypeAlias = dict[str, Value]  # The settings in which one member differs from the config.


def axes_of(config: Config, grid: Grid = ()) -> Axes:
    """Reads the values of each key from `sweep.grid`, and then from `grid`, which overrides it."""
    axes = _parsed(grid_words(config)) | _parsed(grid)
    if not axes:
        raise InputError("There is nothing to sweep. Pass --grid KEY=V1,V2, or set sweep.grid.")
    if "privacy.epsilon" in axes and config.privacy.noise_multiplier is not None:
        raise InputError("privacy.noise_multiplier overrides the grid's epsilons. Set it to none.")
    size = math.prod(map(len, axes.values())) * max(1, len(private_rates(config)))
    if size > MAX_MEMBERS:
        raise InputError(f"The grid has {size:,} members; the most is {MAX_MEMBERS:,}. Split it.")
    return axes


def checked_axes(source: ConfigSource, grid: Grid = ()) -> Axes:
    """Checks a sweep without its data, warns of members that cannot run, and returns its axes."""
    axes = axes_of(config := resolve(source), grid)
    members, _ = skip_impossible(points(config, axes), lambda point: conflict(config, point))
    settings.warn_of_idle_in_sweep(config, axes, [config.changed(point) for point in members])
    return axes


def conflict(config: Config, point: Point) -> str:
    """Says why a member's settings do not go together, as far as that shows without data, or ""."""
    try:
        settings.check(config.changed(point))
    except InputError as error:
        return str(error)
    return ""


def skip_impossible(
    members: list[Point], fault: Callable[[Point], str]
) -> tuple[list[Point], list[str]]:
    """Returns the members without a `fault`, and a line for each reason to skip the others."""
    faults = [fault(point) for point in members]
    if all(faults):
        with named_in_errors(members[0]):
            raise InputError(faults[0])
    skipped = []
    for reason in dict.fromkeys(filter(None, faults)):
        alike = [point for point, why in zip(members, faults, strict=True) if why == reason]
        telling = _shared(alike).items() - _shared(members).items()
        which = _as_text(dict(sorted(telling)))
        who = f"{len(alike):,} members" if len(alike) > 1 else "the member"
        skipped.append(f"Skipped {who}{f' with {which}' if which else ''}: {reason}")
        log.warning("%s", skipped[-1])
    return [point for point, why in zip(members, faults, strict=True) if not why], skipped


def _shared(members: list[Point]) -> Point:
    return {k: v for k, v in members[0].items() if all(point.get(k) == v for point in members)}


def named_in_errors(point: Point) -> contextlib.AbstractContextManager[None]:
    """Says which member an InputError is about."""
    return explained(f"With {_as_text(point)}", InputError)


def _as_text(point: Point) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items())


def private_rates(config: Config) -> list[float]:
    if not (texts := config.sweep.private_rates.strip()):
        return []
    return [NON_NEGATIVE.check(text, "Each of sweep.private_rates") for text in texts.split(",")]


def points(config: Config, axes: Axes) -> list[Point]:
    """Lists every combination that gives another run. Without privacy, its settings do not vary."""
    combinations = [dict(zip(axes, v, strict=True)) for v in itertools.product(*axes.values())]
    plain = [p if is_private(config, p) else without_privacy(config, p) for p in combinations]
    return distinct(config, _with_own_settings(config, plain))


def _with_own_settings(config: Config, members: list[Point]) -> list[Point]:
    """Leaves each member the `own.NAME` that its algorithm has, and refuses one that none has."""
    given = config.changed(members[0]).own
    if not given:
        return members
    configs = [member_config(config, point) for point in members]
    declared = {name: value for member in configs for name, value in member.own.items()}
    unknown = {name: value for name, value in given.items() if name not in declared}
    own_settings.applied(declared, unknown, ",".join(dict.fromkeys(c.algorithm for c in configs)))
    pairs = zip(members, map(Config.flat, configs), strict=True)
    return [{key: values[key] for key in point if key in values} for point, values in pairs]


def is_private(config: Config, point: Point) -> bool:
    return config.changed(point).privacy.enabled


def without_privacy(config: Config, point: Point) -> Point:
    kept = {key: value for key, value in point.items() if key not in NEED_PRIVACY}
    if config.privacy.noise_multiplier is not None:
        kept["privacy.noise_multiplier"] = None
    return kept | {"privacy.epsilon": math.inf}


def refit(config: Config, point: Point) -> tuple[Point, Value]:
    """Returns the member on all users, and how many were held out to choose its settings."""
    held_out = point.get("data.val_clients", config.data.val_clients)
    return point | ({"data.val_clients": 0} if held_out else {}), held_out or None


def has_rivals(members: list[Point]) -> bool:
    """Says whether any two members have one seed and one budget, so that scores decide between."""
    return len({tuple(map(point.get, _NOT_COMPARED)) for point in members}) < len(members)


def distinct(config: Config, members: Iterable[Point]) -> list[Point]:
    """Keeps the first valid one of members that differ only in settings that have no effect."""
    kept: dict[str, Point] = {}
    for point in members:
        idle = settings.idle(config.changed(point), in_sweep=True).keys() - {"privacy.epsilon"}
        name = folder_name({k: v for k, v in point.items() if k not in idle})
        if name not in kept or (conflict(config, kept[name]) and not conflict(config, point)):
            kept[name] = point
    return list(kept.values())


def member_config(config: Config, point: Point) -> Config:
    """Returns the config with which `train` gives the same run."""
    member = dataclasses.replace(config, sweep=SweepConfig()).changed(point)
    with named_in_errors(point):
        if "algorithm" in point:  # The settings of its own may be another algorithm's.
            names = settings.own_defaults(member.algorithm)
            declared = {name: value for name, value in member.own.items() if name in names}
            member = dataclasses.replace(member, own=declared)
        return settings.with_own_defaults(member)


def folder_name(point: Point) -> str:
    """Names a member's folder: readably, safely, and the same whatever else the grid holds."""
    pairs = sorted(point.items())
    words = "_".join(f"{key.replace('learning_rate', 'lr')}={value}" for key, value in pairs)
    words = re.sub(r"\b(model|privacy|data)\.|(?<=_)(model|privacy|data)\.", "", words)
    return f"{re.sub(r'[^A-Za-z0-9.=_+-]+', '-', words)[:120]}_{files.digest(pairs)[:8]}"


def setup_key(config: Config) -> str:
    """Digests a config, alike for those that can share data, model and compiled rounds."""

    def shaping(role: Role, value: Value) -> Value:
        if Role.OFF_AT_ZERO in role:
            return value == 0
        return None if Role.TRACED in role else value

    traced = dict.fromkeys(own_settings.traced(config.own))
    flat = dataclasses.replace(config, own={**config.own, **traced}).flat()
    shapes = [shaping(schema.known(key).role, value) for key, value in flat.items()]
    return files.digest([config.secret, shapes])


def _parsed(grid: Grid) -> Axes:
    if isinstance(grid, Mapping):
        pairs = list(grid.items())
    else:
        words = [grid] if isinstance(grid, str) else grid
        if bare := [word for word in words if "=" not in word]:
            raise InputError(f"A grid is made of KEY=V1,V2, which {bare[0]!r} is not.")
        pairs = [(key, text.split(",")) for key, _, text in (w.partition("=") for w in words)]
    axes: Axes = {}
    for key, values in pairs:
        if key in axes:
            raise InputError(f"The grid has {key} twice. Give all of its values together.")
        if Role.INCIDENTAL in schema.known(key).role:
            raise InputError(f"{key} does not change a result, so it cannot be swept.")
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"The grid needs a list of values for {key}, not {values!r}.")
        trimmed = (value.strip() if isinstance(value, str) else value for value in values)
        axes[key] = list(dict.fromkeys(schema.checked(key, value) for value in trimmed))
        if not axes[key]:
            raise InputError(f"The grid has no value for {key}.")
    return axes
