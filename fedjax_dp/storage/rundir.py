"""The run folder. Only its owner can read it, and all that is read comes in today's format.

run.json            what a resumed run must match. It is written first, and marks a run folder.
secret_seed         unless the run is an experiment
config.json         the complete config
metrics.jsonl       a row per round
checkpoints/
model.safetensors   the trained tensors
report.html
diverged.json       why the run was given up, if it was
summary.json        written last, so it marks the run as finished
"""

import contextlib
import dataclasses
import json
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

import filelock

from fedjax_dp import files
from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.errors import InputError, explained, log, some
from fedjax_dp.guarantee import DAMAGE, Guarantee
from fedjax_dp.storage import export, migrate
from fedjax_dp.storage.migrate import FORMAT_VERSION, read_versioned

_EARLY_OUTPUTS = ("secret_seed", "config.json", "metrics.jsonl", "checkpoints", "diverged.json")
_OUTPUTS = (*_EARLY_OUTPUTS, export.NAME, "report.html", "summary.json")
_PRIVATE = 0o600  # A folder that a user made, and keeps other files in, may be open to others.


class BusyError(InputError):
    """Another process holds the folder."""


class RunDir:
    """Reads and writes a run folder. `record` is its run.json, and empty until the run begins."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = export.run_record(path / export.NAME)
        taken = [name for name in _OUTPUTS if os.path.lexists(path / name)]
        if taken and not self.record:
            raise InputError(
                f"{path} is not a run folder, and a run would overwrite its {some(taken)}. "
                "Choose another --workdir."
            )

    def require_same(self, part: str, now: Json) -> None:
        """Refuses to carry on a run whose record differs in `part`, "settings" or "contents"."""
        if not self.record:
            return
        then, now = self.record[part], json.loads(files.to_json(now))
        now = migrate.comparable(now, self.record)
        changed = [key for key in sorted(then | now) if then.get(key) != now.get(key)]
        if not changed:
            return
        difference = f"{some(changed)} changed"
        if part == "settings":
            difference = "; ".join(
                f"{k} was {then.get(k)} and is now {now.get(k)}" for k in changed
            )
        elif migrate.is_older(self.record):
            difference += ", or this release reads that differently"
            if not self.finished:
                raise migrate.cannot_resume(self.path, difference)
            log.warning("%s is from an earlier release, and %s.", self.path, difference)
            return
        raise InputError(
            f"{self.path} holds a different run: {difference}. Its noise was calibrated for that "
            "run, so it cannot be changed or extended. Undo the change, or use a new --workdir."
        )

    def begin(self, config: Json, record: Json, secret: int | None = None) -> None:
        """Starts or resumes the run. `secret` is its seed, unless it is an experiment."""
        path = self.path / "secret_seed"
        if secret and self._has_secret and secret != self.secret_seed():
            raise InputError(f"{path} holds another secret than the one to train with.")
        self.record = record | {
            "format_version": FORMAT_VERSION,
            "began_in": self.record.get("began_in", FORMAT_VERSION),
            "secret": files.digest(secret) if secret else self.record.get("secret"),
            "places": {key: _place(config["model"][key]) for key in ("backbone", "weights")},
        }
        self._write("run.json", self.record)
        if secret and not path.exists():
            write_secret(path, secret)
        files.write_json(self.path / "config.json", config, _PRIVATE)
        (self.path / "diverged.json").unlink(missing_ok=True)

    def secret_seed(self) -> int:
        """Returns the run's secret, or a new one to give to `begin` if it has none yet."""
        path = self.path / "secret_seed"
        if not self._has_secret:
            return secrets.randbits(256)
        secret = read_secret(path)
        if self.record.get("secret") not in (None, files.digest(secret)):
            raise InputError(
                f"{path} is not the secret that the run began with. Restore the file, or use a new "
                "--workdir."
            )
        return secret

    def config(self) -> Json:
        path = self.path / "config.json"
        with explained(f"{path} is damaged", *DAMAGE, cause=repr):
            return migrate.config(files.read_json(path))

    def guarantee(self) -> Guarantee:
        """Returns the guarantee of all the planned rounds, also of a run that has not finished."""
        with explained(f"The guarantee in {self.path}/run.json is damaged", *DAMAGE, cause=repr):
            if "privacy" in self.record:
                return Guarantee.from_json(self.record["privacy"])
            return migrate.rebuilt_guarantee(self.record, self.intact_metrics(), self._start())

    def intact_metrics(self) -> list[Json]:
        """Reads the rows of metrics.jsonl, up to the first that is cut short or damaged."""
        path, rows = self.path / "metrics.jsonl", list[Json]()
        with contextlib.suppress(ValueError, TypeError, KeyError, FileNotFoundError):
            for line in path.read_bytes().splitlines():
                if (row := json.loads(line))["round"] != len(rows) + 1:
                    break
                rows.append(migrate.row(row, self.record))
        return rows

    def truncate_metrics(self, rounds: int) -> list[Json]:
        """Cuts metrics.jsonl back to a checkpoint, and returns the rows that remain."""
        path, rows = self.path / "metrics.jsonl", self.intact_metrics()[:rounds]
        if len(rows) < rounds:
            raise InputError(
                f"{path} lacks some of the {rounds} rounds that are checkpointed. Restore it, or "
                f"move {self.path / 'checkpoints'} away to train again from the start."
            )
        lines = "".join(f"{files.to_json(row)}\n" for row in rows)
        files.write_atomically(path, lines.encode(), _PRIVATE)
        return rows

    def add_metrics(self, row: Json) -> None:
        path = self.path / "metrics.jsonl"
        with files.writing(path), path.open("a") as file:
            file.write(files.to_json(row) + "\n")

    def finish(self, summary: Json) -> None:
        self._write("summary.json", summary)

    def mark_diverged(self, cause: str) -> None:
        self._write("diverged.json", {"cause": cause})

    @property
    def diverged(self) -> str:
        """Says why the run was given up, or returns ""."""
        path = self.path / "diverged.json"
        return read_versioned(path, ("cause",))["cause"] if path.exists() else ""

    @property
    def finished(self) -> bool:
        """Says whether the summary and the model are intact. If not, the run can resume."""
        try:
            files.read_json(self.path / "summary.json")
        except InputError:
            return False
        return export.is_intact(self.path / export.NAME)

    def summary(self) -> Json:
        path = self.path / "summary.json"
        with explained(f"The guarantee in {path} is damaged", *DAMAGE, cause=repr):
            return migrate.summary(read_versioned(path, ("privacy",)), self.record)

    @property
    def _has_secret(self) -> bool:
        """A run that was killed within its first `begin` has none, and has drawn nothing."""
        return any((self.path / name).exists() for name in _EARLY_OUTPUTS)

    def _start(self) -> Guarantee | None:
        """Reads the guarantee of the run's `model.start` from that file, unless it is public."""
        model = self.config()["model"]
        if not model["start"] or model["start_is_public"]:
            return None
        file, digest = export.model_file(model["start"]), self.record["contents"]["the start"]
        if not file.is_file() or files.file_digest(file) != digest:
            raise InputError(
                f"The guarantee of {self.path} includes its start, which is no longer {file}. Put "
                f"its place under model.start in {self.path / 'config.json'}."
            )
        claim = Guarantee.from_json(export.load_model(file)[1]["privacy"])
        return dataclasses.replace(claim, model=digest)

    def _write(self, name: str, content: Json) -> None:
        files.write_json(self.path / name, {"format_version": FORMAT_VERSION} | content, _PRIVATE)


@contextlib.contextmanager
def open_run(workdir: PathLike, wait: bool = False) -> Iterator[RunDir]:
    """Locks a run folder for this process alone. A finished one may be read-only."""
    path = files.user_path(workdir)
    if "\\" in path.as_posix():
        raise InputError(f"Orbax cannot save under {path}: it has a backslash. Rename the folder.")
    lock = filelock.FileLock(path / ".lock")
    held: contextlib.AbstractContextManager[object]
    try:
        files.private_dir(path, ours=not any(path.glob("*")))
        held = lock.acquire(timeout=-1 if wait else 0)
    except filelock.Timeout as error:
        raise BusyError(
            f"Another process is writing to {path}. Wait for it, or use another --workdir."
        ) from error
    except OSError as error:
        if not (os.access(path / "run.json", os.R_OK) and RunDir(path).finished):
            raise InputError(f"Cannot use {path} as the run folder: {error.strerror}.") from error
        held = contextlib.nullcontext()
    with held:
        yield RunDir(path)


def write_secret(path: Path, secret: int) -> None:
    """Stores a secret seed of 256 bits where only its owner can read it."""
    files.write_atomically(path, b"%064x" % secret, _PRIVATE)


def read_secret(path: Path) -> int:
    fix = ". Restore the file, or use a new --workdir."
    with explained(f"The run cannot resume without its {path}", OSError, ValueError, end=fix):
        digits = path.read_text().strip()
        if not re.fullmatch("[0-9a-fA-F]{64}", digits):  # A shorter one could be guessed.
            raise ValueError("it is cut short or damaged, and must be 64 hexadecimal digits")
    return int(digits, 16)


def _place(text: str) -> str:
    """Makes a local path absolute, so that it can be found from any folder."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    return str(path.absolute()) if text and path.exists() else text
