"""A config and a grid -> the members of a sweep, each as the settings that it changes."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from fedjax_dp import config as configs
from fedjax_dp import files
from fedjax_dp.errors import InputError
from fedjax_dp.settings import SETTINGS, TRACED, checked, is_private, needs_privacy

MAX_MEMBERS = 10_000

Grid: TypeAlias = Mapping[str, Iterable[Any]] | Sequence[str]
Point: TypeAlias = dict[str, Any]


def axes_of(config: Any, grid: Grid = ()) -> dict[str, list[Any]]:
    """The values of each key, from `sweep.grid` and then from `grid`, which takes precedence."""
    axes = _parsed(configs.grid_of(config)) | _parsed(grid)
    if not axes:
        raise InputError("There is nothing to sweep. Pass --grid KEY=V1,V2, or set sweep.grid.")
    if "privacy.epsilon" in axes and config.privacy.noise_multiplier is not None:
        raise InputError("privacy.noise_multiplier overrides the grid's epsilons. Set it to none.")
    size = math.prod(map(len, axes.values())) * max(1, len(private_rates(config)))
    if size > MAX_MEMBERS:
        raise InputError(f"The grid has {size:,} members; the most is {MAX_MEMBERS:,}. Split it.")
    return axes


def checked_axes(config: Any, grid: Grid = ()) -> dict[str, list[Any]]:
    """`axes_of`, once every member's settings are known to go together."""
    axes = axes_of(config, grid)
    for point in points(config, axes):
        with naming(point):
            configs.check_combination(member_config(config, point))
    return axes


@contextlib.contextmanager
def naming(point: Point) -> Iterator[None]:
    """Says which member an InputError is about."""
    try:
        yield
    except InputError as error:
        changes = " ".join(f"{key}={value}" for key, value in point.items())
        raise InputError(f"With {changes}: {error}") from error


def private_rates(config: Any) -> list[float]:
    texts = config.sweep.private_rates.split(",") if config.sweep.private_rates.strip() else []
    return [checked("server.learning_rate", text, "Each of sweep.private_rates") for text in texts]


def points(config: Any, axes: dict[str, list[Any]]) -> list[Point]:
    """Every combination, except that privacy settings are not varied without privacy."""
    combinations = (dict(zip(axes, v, strict=True)) for v in itertools.product(*axes.values()))
    return distinct(p if private(config, p) else without_privacy(config, p) for p in combinations)


def private(config: Any, point: Point) -> bool:
    return is_private(configs.flatten(config) | point)


def without_privacy(config: Any, point: Point) -> Point:
    kept = {key: value for key, value in point.items() if not needs_privacy(key)}
    if config.privacy.noise_multiplier is not None:
        kept["privacy.noise_multiplier"] = None
    return kept | {"privacy.epsilon": math.inf}


def distinct(members: Iterable[Point]) -> list[Point]:
    return list({folder_name(point): point for point in members}.values())


def member_config(config: Any, point: Point) -> Any:
    """The config with which `train` gives the same run."""
    alone = {key: setting.default for key, setting in SETTINGS.items() if key.startswith("sweep.")}
    return configs.load_config(config, alone | point)


def folder_name(point: Point) -> str:
    """Readable, safe on any file system, and the same whatever else the grid holds."""
    pairs = sorted(point.items())
    words = "_".join(f"{key.replace('learning_rate', 'lr')}={value}" for key, value in pairs)
    words = re.sub(r"\b(model|privacy|data)\.|(?<=_)(model|privacy|data)\.", "", words)
    return f"{re.sub(r'[^A-Za-z0-9.=_+-]+', '-', words)[:120]}_{files.digest(pairs)[:8]}"


def program(config: Any) -> str:
    """Equal for configs that can share their data, model and compiled rounds."""
    rest = {key: value for key, value in configs.flatten(config).items() if key not in TRACED}
    return files.digest([rest, config.client.clip_norm > 0])


def _parsed(grid: Grid) -> dict[str, list[Any]]:
    if isinstance(grid, Mapping):
        pairs = list(grid.items())
    else:
        words = [grid] if isinstance(grid, str) else grid
        if bare := [word for word in words if "=" not in word]:
            raise InputError(f"A grid is made of KEY=V1,V2, which {bare[0]!r} is not.")
        pairs = [(key, text.split(",")) for key, _, text in (w.partition("=") for w in words)]
    axes: dict[str, list[Any]] = {}
    for key, values in pairs:
        if configs.known(key) in axes:
            raise InputError(f"The grid has {key} twice. Give all of its values together.")
        if not SETTINGS[key].defining and not key.startswith(("data.", "model.")):
            raise InputError(f"{key} does not change a result, so it cannot be swept.")
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"The grid needs a list of values for {key}, not {values!r}.")
        trimmed = (value.strip() if isinstance(value, str) else value for value in values)
        axes[key] = list(dict.fromkeys(checked(key, value) for value in trimmed))
        if not axes[key]:
            raise InputError(f"The grid has no value for {key}.")
    return axes
