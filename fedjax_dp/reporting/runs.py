"""Reads run folders and sweep folders."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fedjax_dp import files
from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.compat import claims, stored
from fedjax_dp.config.schema import NEED_PRIVACY, SETTINGS
from fedjax_dp.errors import InputError, explained, log, some
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.storage.rundir import FORMAT_VERSION, RunDir, read_versioned

INDEX = "sweep.json"
_INDEX_PARTS = ("members", "skipped", "search", "secret_id", "outcome")
DERIVED = "derived"  # The value of a setting that was left unset.
# run.json leaves out where data and code came from, and a report tells runs apart by that.
_COLUMNS = ("data.input_column", "data.label_column", "data.client_column", "data.label_separators")
_MODEL_SOURCES = ("model.backbone", "model.weights", "head.public_data", "model.start")
_SOURCES = ("algorithm", *_COLUMNS, *_MODEL_SOURCES)


class SavedRun(NamedTuple):
    """Holds a stored run. `summary` is empty until it ends, and `diverged` unless it diverged.

    Attributes:
        record: the content of run.json.
        config: that of config.json, by dotted key.
        settings: those that decide the result, with "data" for the data set's name or path.
            Those that have no effect in this run are None.
        tuned_without: for a refit, the validation users that its settings were chosen on.
    """

    path: Path
    record: Json
    config: Json
    settings: Json
    summary: Json
    diverged: str = ""
    tuned_without: int | None = None

    @property
    def guarantee(self) -> Guarantee:
        """Returns the guarantee of a finished run."""
        return Guarantee.from_json(self.summary["privacy"])

    @property
    def draws(self) -> int | str:
        """Names the run's random draws: runs with the same are paired, or copies of each other."""
        if not self.record["settings"]["privacy.secret_seed"]:
            return int(self.settings["seed"])
        return (self.summary and self.summary["privacy"].get("secret_id")) or str(self.path)

    def metrics(self) -> list[Json]:
        """Reads the complete rows of metrics.jsonl, since the run may be writing the last."""
        path = self.path / "metrics.jsonl"
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        with explained(f"{path} is damaged", ValueError):
            rows = [json.loads(line) for line in lines]
        return [claims.corrected_row(row, self.record) for row in rows]


def load_run(path: Path, tuned_without: int | None = None) -> SavedRun:
    folder = RunDir(path)
    if not folder.record:
        raise InputError(f"{path} is neither a run folder nor a sweep folder.")
    with explained(f"{path / 'config.json'} is damaged", KeyError, TypeError, cause=repr):
        config = _by_dotted_key(stored.config(files.read_json(path / "config.json")))
        sources = {"data": config["data.path"] or config["data.name"]}
        sources |= {key: config[key] for key in _SOURCES}
        sources["data.silo_column"] = config.get("data.silo_column", "")  # Older runs have none.
    settings = sources | folder.record["settings"] | sources  # They come first, and they win.
    settings["privacy.epsilon"] = float(settings["privacy.epsilon"])  # It may be "inf".
    if settings["privacy.noise_multiplier"] is None and math.isinf(settings["privacy.epsilon"]):
        settings |= dict.fromkeys([*NEED_PRIVACY, "privacy.secret_seed"])
    else:
        unset = [key for key, value in settings.items() if value is None and key != "seed"]
        if "privacy.noise_multiplier" not in unset:
            settings["privacy.epsilon"] = None
        settings |= dict.fromkeys(unset, DERIVED)
    settings |= dict.fromkeys(folder.record["unread"])
    if settings["privacy.delta"] != DERIVED:
        settings["privacy.paper_delta"] = None
    summary = folder.summary() if folder.finished else {}
    return SavedRun(path, folder.record, config, settings, summary, folder.diverged, tuned_without)


def non_default(settings: Json) -> Json:
    """Picks the settings that differ from their defaults, but for those of the seed."""
    return {
        key: value
        for key, value in settings.items()
        if key not in ("seed", "privacy.secret_seed")
        if key not in SETTINGS or value != SETTINGS[key].default
    }


def _by_dotted_key(tree: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for name, value in tree.items():
        key = prefix + name
        flat |= _by_dotted_key(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat


def find_runs(folders: Iterable[PathLike]) -> list[SavedRun]:
    """Loads each run folder, and the members of each sweep folder."""
    found: dict[Path, Json] = {}  # What a sweep's index says of the run.
    for folder in (files.user_path(each).resolve() for each in folders):
        if not (folder / INDEX).exists():
            found.setdefault(folder, {})
        elif outcome := (index := read_index(folder))["outcome"]:
            log.warning("%s: %s", folder, outcome)
        elif index["members"] is not None:
            found |= {folder / name: each for name, each in index["members"].items()}
            present = (path.parent for path in sorted(folder.glob("*/run.json")))
            if others := [path.name for path in present if path not in found]:
                log.warning("Left out, as they are not in the latest grid: %s.", some(others, 3))
        else:
            log.warning("The sweep in %s has not finished.", folder)
            found |= {path.parent: {} for path in sorted(folder.glob("*/config.json"))}
    if not found:
        raise InputError("There is no run to report on.")
    return [_member(path, entry) for path, entry in found.items()]


def _member(path: Path, entry: Json) -> SavedRun:
    """Loads a run. The best of a random search gets the search's guarantee, which is weaker."""
    run = load_run(path, entry.get("tuned_without"))
    if "privacy" not in entry or not run.summary:
        return run
    claim = claims.read(run.summary["privacy"] | entry["privacy"], run.record).to_json()
    return run._replace(summary=run.summary | {"privacy": claim})


def read_index(folder: Path) -> Json:
    """Reads a sweep's index. What it leaves out, or all of it in a new folder, is empty."""
    empty: Json = {"format_version": FORMAT_VERSION} | dict.fromkeys(_INDEX_PARTS)
    if not (folder / INDEX).exists():
        return empty
    return empty | stored.index(read_versioned(folder / INDEX, ("members",)), folder)


def write_index(folder: Path, members: dict[str, Json] | None, **parts: object) -> None:
    """Writes a sweep's index in the format that it began with. `members` is None until it ends."""
    stored = read_index(folder)
    parts = {"search": stored["search"], "secret_id": stored["secret_id"]} | parts
    content = {"format_version": stored["format_version"], "members": members}
    files.write_json(folder / INDEX, content | {name: part for name, part in parts.items() if part})
