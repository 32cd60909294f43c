"""The one reader of stored runs and sweeps, for reports, statements and sweeps themselves."""

import functools
from collections.abc import Iterable
from pathlib import Path

from fedjax_dp import files
from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.config.applies import idle_settings
from fedjax_dp.config.schema import SETTINGS
from fedjax_dp.errors import InputError, explained, log, some
from fedjax_dp.guarantee import DAMAGE, Guarantee
from fedjax_dp.storage import export, migrate
from fedjax_dp.storage.rundir import RunDir

INDEX = "sweep.json"
TRIALS, RELEASE = "trials", "release"  # The subfolders of a random search.
_INDEX_PARTS = ("members", "skipped", "search", "secret_id", "outcome")
DERIVED = "derived"  # The value of a setting that was left unset.
# run.json leaves out where data and code came from, and a report tells runs apart by that.
_COLUMNS = [f"data.{role}_column" for role in ("input", "label", "client", "silo")]
_MODEL_SOURCES = ("model.backbone", "model.weights", "head.public_data", "model.start")
_SOURCES = ("algorithm", *_COLUMNS, "data.label_separators", *_MODEL_SOURCES)


class SavedRun:
    """Reads a run folder or a model file, each part when it is first needed.

    Attributes:
        file: the model file, which a run that has not finished lacks. `path` is its folder.
        record: the content of run.json. A model file on its own has none, and offers only its
            `description`, `model` and `claim`.
        entry: what the index of its sweep says of it.
    """

    def __init__(self, path: Path, entry: Json | None = None) -> None:
        self.file, self.entry = export.model_file(path), entry or {}
        self.path, self.record = self.file.parent, export.run_record(self.file)

    @functools.cached_property
    def config(self) -> Json:
        """The content of config.json, by dotted key."""
        flat: Json = {}
        for name, part in RunDir(self.path).config().items():
            is_section = isinstance(part, dict)
            flat |= {f"{name}.{key}": part[key] for key in part} if is_section else {name: part}
        return flat

    @functools.cached_property
    def settings(self) -> Json:
        """The settings that decide the result, with "data" for the data set's name or path.

        Those that have no effect in this run are None.
        """
        sources = {"data": self.config["data.path"] or self.config["data.name"]}
        sources |= {key: self.config[key] for key in _SOURCES}
        settings = sources | self.record["settings"] | sources  # They come first, and they win.
        settings["privacy.epsilon"] = float(settings["privacy.epsilon"])  # Or "inf".
        reasons = idle_settings(self.config, self.record["unread"], in_sweep=True)
        # A refit holds out nobody, and must still match the run that chose its settings.
        idle = [key for key in reasons if key in settings and key != "data.partition_seed"]
        if "privacy.trust" in idle:  # Without privacy, no seed needs to be secret.
            idle.append("privacy.secret_seed")
        unset = [key for key, value in settings.items() if value is None and key != "seed"]
        return settings | dict.fromkeys(unset, DERIVED) | dict.fromkeys(idle)

    @functools.cached_property
    def summary(self) -> Json:
        """Empty until the run ends. The best of a random search has the search's guarantee."""
        if not (folder := RunDir(self.path)).finished:
            return {}
        summary = folder.summary()
        return summary | {"privacy": summary["privacy"] | self.entry.get("privacy", {})}

    @functools.cached_property
    def guarantee(self) -> Guarantee:
        """The guarantee in the summary of a finished run."""
        return Guarantee.from_json(self.summary["privacy"])

    @functools.cached_property
    def description(self) -> Json:
        return export.load_model(self.file)[1]

    @functools.cached_property
    def model(self) -> str:
        """The SHA-256 of the model file, or "" if the run has none."""
        return files.file_digest(self.file) if export.is_intact(self.file) else ""

    @functools.cached_property
    def claim(self) -> Guarantee:
        """The guarantee in the model file or, without one, that of all the planned rounds."""
        if self.record and not self.model:
            return RunDir(self.path).guarantee()
        with explained(f"The guarantee in {self.file} is damaged", *DAMAGE, cause=repr):
            return Guarantee.from_json(self.description["privacy"])

    @property
    def diverged(self) -> str:
        return "" if self.summary else RunDir(self.path).diverged

    @property
    def tuned_without(self) -> int | None:
        """For a refit, the number of validation users that its settings were chosen on."""
        return self.entry.get("tuned_without")

    @property
    def draws(self) -> int | str:
        """Names the run's random draws. Runs with the same are paired, or copies of each other."""
        if self.record["settings"]["privacy.secret_seed"]:
            return self.record.get("secret") or str(self.path)
        return self.record["settings"]["seed"]

    def metrics(self) -> list[Json]:
        return RunDir(self.path).intact_metrics()


def load_run(path: Path, entry: Json | None = None) -> SavedRun:
    """Opens a run folder, and refuses anything else."""
    if not (path / "run.json").exists():
        raise InputError(f"{path} is neither a run folder nor a sweep folder.")
    return SavedRun(path, entry)


def non_default(settings: Json) -> Json:
    """Picks the settings that differ from their defaults, but for those of the seed."""
    changed = (k for k in settings if k not in SETTINGS or settings[k] != SETTINGS[k].default)
    return {key: settings[key] for key in changed if key not in ("seed", "privacy.secret_seed")}


def find_runs(folders: Iterable[PathLike]) -> list[SavedRun]:
    """Loads each run folder, and the members of each sweep folder."""
    entries: dict[Path, Json] = {}  # What a sweep's index says of the run.
    for folder in (files.user_path(name).resolve() for name in folders):
        if not (folder / INDEX).exists():
            entries.setdefault(folder, {})
        elif outcome := (index := read_index(folder))["outcome"]:
            log.warning("%s: %s", folder, outcome)
        elif index["members"] is not None:
            entries |= {folder / name: entry for name, entry in index["members"].items()}
            present = (path.parent for path in sorted(folder.glob("*/run.json")))
            if others := [path.name for path in present if path not in entries]:
                log.warning("Left out, as they are not in the latest grid: %s.", some(others, 3))
        elif index["search"]:
            trials = f"To see its trials, which must stay secret, report on {folder / TRIALS}."
            log.warning("%s %s", about_a_stopped_search(folder), trials)
        else:
            log.warning("The sweep in %s has not finished.", folder)
            entries |= {path.parent: {} for path in sorted(folder.glob("*/config.json"))}
    if not entries:
        raise InputError("There is no run to report on.")
    return [load_run(path, entry) for path, entry in entries.items()]


def about_a_stopped_search(folder: Path) -> str:
    fix = "Run its command again."
    if migrate.began_earlier(read_index(folder)):
        fix = "An earlier release began it, so it cannot go on. Search again in a new --workdir."
    return f"The random search in {folder} has not finished, and has no model. {fix}"


def read_index(folder: Path) -> Json:
    """Reads a sweep's index. What it leaves out, or all of it in a new folder, is None."""
    index = dict.fromkeys(_INDEX_PARTS) | {"began_in": migrate.FORMAT_VERSION}
    return index | migrate.read_index(folder / INDEX) if (folder / INDEX).exists() else index


def write_index(folder: Path, members: dict[str, Json] | None, **parts: object) -> None:
    """Writes a sweep's index, and keeps what it began with. `members` is None until it ends."""
    stored = read_index(folder)
    parts = {name: stored[name] for name in ("began_in", "search", "secret_id")} | parts
    content = {"format_version": migrate.FORMAT_VERSION, "members": members}
    files.write_json(folder / INDEX, content | {name: part for name, part in parts.items() if part})
