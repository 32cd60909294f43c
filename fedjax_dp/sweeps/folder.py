"""A sweep's folder, and the training of its members.

    sweep.json    each member's folder and changed settings, and what was skipped
    secret_seed   unless the seeds are given: the members' secrets and their count follow from it
    NAME/         a run folder for each member, which a random search keeps under trials/
    results.csv, report.html, tables/, figures/

A process takes the members whose folders no other holds, so any number can work on one sweep.
"""

import contextlib
import dataclasses
import itertools
import logging
import os
import secrets
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import jax

from fedjax_dp import files
from fedjax_dp.aliases import Json, Value
from fedjax_dp.config.schema import Config
from fedjax_dp.data.store import Store
from fedjax_dp.engine import hardware
from fedjax_dp.errors import InputError, log, some
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.ingest.loading import InMemory, load_store, reading_settings
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.privacy.count import Count, count_epsilon
from fedjax_dp.reporting import pages, results
from fedjax_dp.run import build, claim, resume, settings
from fedjax_dp.run.build import Data, Setup
from fedjax_dp.run.model import workloads
from fedjax_dp.run.train import train_together
from fedjax_dp.storage import export, migrate, runs
from fedjax_dp.storage.checkpoints import saved_rounds
from fedjax_dp.storage.rundir import BusyError, RunDir, open_run, read_secret, write_secret
from fedjax_dp.storage.runs import RELEASE, TRIALS
from fedjax_dp.sweeps import grid as grids
from fedjax_dp.sweeps.grid import Point

_SECRET = "secret_seed"


class SweepFolder:
    """Checks, trains and reports the members of a sweep, each a `Point` on top of `base`.

    Args:
        base: the sweep's config.
        root: its folder, in which nothing is written until `begin`.
        points: all that it may train. They decide whether it has a secret, and its count's epsilon.
        backbone, data: as for `train`.
    """

    def __init__(
        self,
        base: Config,
        root: Path,
        points: Sequence[Point],
        backbone: Backbone | None = None,
        data: InMemory | None = None,
    ) -> None:
        if base.engine.coordinator:
            raise InputError("This needs no engine.coordinator: run the same command on each host.")
        self.base, self.root, self._backbone, self._in_memory = base, root, backbone, data
        self.path = root / TRIALS if base.sweep.trials else root
        stored = next(_records(self.path), {})
        self._configs = members = list(map(base.changed, points))
        machine = hardware.start(base.engine, any(config.trains_on_images for config in members))
        self._hardware = resume.with_stored_devices(machine, base, stored)
        self._stores: dict[Hashable, Store] = {}
        self._latest_data: dict[str, Data] = {}
        self._said: dict[str, logging.LogRecord] = {}
        configs = [config for config in members if config.secret]
        budgets = (count_epsilon(config.privacy) for config in configs)
        self._count_epsilon = min(filter(None, budgets), default=0.0)
        self.secret = (_stored_secret(root) or secrets.randbits(256)) if configs else 0

    def config(self, point: Point) -> Config:
        return grids.member_config(self.base, point)

    def place(self, point: Point) -> Path:
        return self.path / grids.folder_name(point)

    def store(self, config: Config) -> Store:
        """Returns a member's converted data."""
        key = config.data.name, config.data.path, reading_settings(config.data)
        if key not in self._stores:
            self._stores[key] = load_store(config.data, self._in_memory)
        return self._stores[key]

    def data(self, point: Point) -> Data:
        """Returns a member's data, with the sweep's count, or as it was when the member began."""
        config = self.config(point)
        if (key := grids.setup_key(config)) not in self._latest_data:
            secret = self._derived("count", dataclasses.asdict(config.data))
            data = build.load_data(
                config, self.store(config), secret=secret, count_epsilon=self._count_epsilon
            )
            self._latest_data = {key: data}
        data = self._latest_data[key]
        record = self._record(point)
        return data.as_stored(record) if record else data

    def apply_own_val(self, members: list[Point]) -> None:
        """Applies `sweep.own_val`, unless the sweep has begun without it."""
        if not (self.base.sweep.own_val and self.base.data.val_clients):
            return
        held_out = any(record["settings"]["data.val_clients"] for record in _records(self.path))
        if not held_out and all("val" in self.store(self.config(p)).splits for p in members):
            log.info("sweep.own_val: the data's validation split replaces data.val_clients.")
            self.base = self.base.changed({"data.val_clients": 0})

    def skip_impossible(
        self, members: list[Point], chooses: bool = False
    ) -> tuple[list[Point], list[str]]:
        """Leaves out members that cannot be trained, chosen among or refitted, and says why."""
        ordered = list(itertools.chain(*self._by_setup(members)))
        faults = {grids.folder_name(point): self._obstacle(point, chooses) for point in ordered}
        if self.base.sweep.refit:
            for point in ordered:
                name, (refit, _) = grids.folder_name(point), grids.refit(self.base, point)
                if not faults[name] and (why := self._obstacle(refit, chooses=False)):
                    faults[name] = f"sweep.refit puts the validation users back in training. {why}"
        return grids.skip_impossible(members, lambda point: faults[grids.folder_name(point)])

    def guarantees(self, members: list[Point], chooses: bool) -> list[Guarantee]:
        """Returns the members' guarantees, grouped by setup, or refuses an impossible member."""
        claims = []
        for point in itertools.chain(*self._by_setup(members)):
            with grids.named_in_errors(point):
                settings.check(self.config(point))
                claims.append(self._guarantee(point, chooses))
            if self._record(point) and not self._has_ended(point):
                migrate.require_resumable(RunDir(self.place(point)))
        return claims

    def begin(self, search: str = "") -> None:
        """Makes the folder, or checks that it holds this random `search` (a digest) or none."""
        files.private_dir(self.root, ours=not any(self.root.glob("*")))
        with self.lock():
            index, is_new = runs.read_index(self.root), not (self.root / runs.INDEX).exists()
            if not is_new and (index["search"] or "") != search:
                raise InputError(
                    f"{self.root} holds {'a random search' if index['search'] else 'a grid'} of "
                    "other settings. A search is drawn and accounted once, so its grid, settings "
                    "and sweep.trials cannot change. Undo the change, or use a new --workdir."
                )
            draws = self.secret and not index["secret_id"]
            names = [_SECRET] if draws else []
            if is_new:
                names += ["run.json", *pages.OUTPUTS]
            if is_new and search:
                names += [TRIALS, RELEASE]
            if taken := [name for name in names if os.path.lexists(self.root / name)]:
                raise InputError(
                    f"{self.root} has {some(taken)}, which a sweep needs and did not write. Move "
                    "that away, or choose another --workdir."
                )
            if draws:
                write_secret(self.root / _SECRET, self.secret)
                runs.write_index(self.root, None, search=search, secret_id=_id_of(self.secret))
            elif is_new:
                runs.write_index(self.root, None, search=search)
            elif self.secret and _id_of(self.secret) != index["secret_id"]:
                # Another process has stored its own since this one began.
                self.secret, self._latest_data = _stored_secret(self.root), {}

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Lets one process at a time write the index and the results."""
        return files.locked(self.root / ".sweep")

    def train(self, members: list[Point], wait: bool, compared: bool = False) -> bool:
        """Trains the members, last those that others hold, and returns whether all have ended.

        The guarantees of members that are `compared`, or follow from a comparison, will say so.
        """
        log.info("Sweeping %d members.", len(members))
        with self.lock():
            listed = runs.read_index(files.private_dir(self.path))["members"] or ()
            if any(grids.folder_name(point) not in listed for point in members):
                runs.write_index(self.path, None)  # The results are out of date.
        with jax.default_device(self._hardware.devices[0]), self._notes_once():
            busy = []
            for alike in self._by_stages(members):
                busy += self._train_alike(alike, False, compared)
            if wait:
                for alike in self._by_stages(busy):
                    log.info("Waiting for another process that has %s.", self.place(alike[0]).name)
                    self._train_alike(alike, True, compared)
        if not (ended := all(map(self._has_ended, busy))):
            log.info("Other processes have the remaining members. The last one writes the results.")
        return ended

    def load(self, members: list[Point]) -> list[runs.SavedRun]:
        return [runs.load_run(self.place(point)) for point in members]

    def finish(
        self,
        members: list[Point],
        refits: Sequence[tuple[Point, Value]] = (),
        skipped: Sequence[str] = (),
    ) -> None:
        """Lists the members in the index. A refit comes with the users held out to choose it."""
        index = {
            grids.folder_name(point): {"settings": point, "tuned_without": held_out}
            for point, held_out in [*((point, None) for point in members), *refits]
        }
        with self.lock():
            runs.write_index(self.path, index, skipped=skipped)

    def report(self) -> list[Json]:
        with self.lock():
            return pages.write_report([self.root], None, refuse=False)

    @contextlib.contextmanager
    def _notes_once(self) -> Iterator[None]:
        """Drops the log's repeats, since every member would say the same of its data and terms."""

        def is_new(record: logging.LogRecord) -> bool:
            return self._said.setdefault(record.getMessage(), record) is record

        log.addFilter(is_new)
        try:
            yield
        finally:
            log.removeFilter(is_new)

    def _record(self, point: Point) -> Json:
        return export.run_record(self.place(point) / export.NAME)

    def _has_ended(self, point: Point) -> bool:
        run = runs.SavedRun(self.place(point) / export.NAME)
        return bool(run.record and (run.summary or run.diverged))

    def _derived(self, *purpose: object) -> int:
        return int(files.digest([self.secret, *purpose]), 16)

    def _draws(self, point: Point) -> tuple[int, Count | None, bool]:
        """Returns a member's seed, count and kind of clipping. Side by side, all must agree.

        Members of one `seed` setting share a secret only on the same data. On other users, one
        user's coins would be another's, and the accounting of shared cohorts would not hold.
        """
        config, data, stored = self.config(point), self.data(point), self.place(point) / _SECRET
        if not config.secret:
            seed = config.seed or 0
        elif self._record(point) and stored.exists():
            seed = read_secret(stored)
        else:
            users = dataclasses.asdict(config.data), data.dataset.digests
            seed = self._derived("member", config.seed, *users)
        return seed, data.count, config.privacy.enabled

    def _by_setup(self, members: list[Point]) -> list[list[Point]]:
        """Groups the members that can share their data and model, possible or not."""
        return results.grouped(members, lambda point: grids.setup_key(self.config(point)))

    def _by_stages(self, members: list[Point]) -> Iterator[list[Point]]:
        """Groups the members that can share a `Setup`. With much noise, one chooses no layer."""

        def chooses_layer(point: Point) -> bool:
            return build.stages_of(self.config(point), self.data(point))[0].chooses_layer

        for alike in self._by_setup(members):
            yield from results.grouped(alike, chooses_layer)

    def _guarantee(self, point: Point, chooses: bool) -> Guarantee:
        """Plans a member, or refuses it as `train` would."""
        config, data = self.config(point), self.data(point)
        claim.check(config, data, resumes=bool(self._record(point)))
        if chooses and "val" not in data.dataset.splits:
            raise InputError(
                "sweep.refit, sweep.private_rates and sweep.trials choose on validation data, and "
                "there is none. Set data.val_clients."
            )
        return claim.guarantee_of(config, build.make_plan(config, data), data)

    def _obstacle(self, point: Point, chooses: bool) -> str:
        """Says why a member cannot be trained, or returns "". An unusable file raises instead."""
        if conflict := grids.conflict(self.base, point):
            return conflict
        config = self.config(point)
        with grids.named_in_errors(point):
            self.store(config)
            self._record(point)
        try:
            self._guarantee(point, chooses)
        except InputError as error:
            return str(error)
        return ""

    def _train_alike(self, members: list[Point], wait: bool, compared: bool) -> list[Point]:
        """Trains members that share a `Setup`, and returns those that other processes hold."""
        first = members[0]
        config = self.config(first)
        layers = {m.layer for m in self._configs if m.model.backbone == config.model.backbone}
        setup = build.set_up(config, self.data(first), self._hardware, self._backbone, layers)
        width, busy = _members_at_once(setup), []
        for paired in results.grouped(members, self._draws):
            for batch in (paired[i : i + width] for i in range(0, len(paired), width)):
                try:
                    self._train_batch(setup, batch, wait, compared)
                except BusyError:
                    busy += batch
        return busy

    def _train_batch(self, setup: Setup, batch: list[Point], wait: bool, mark: bool) -> None:
        configs, names = list(map(self.config, batch)), list(map(grids.folder_name, batch))
        with contextlib.ExitStack() as stack:
            held = {n: stack.enter_context(open_run(self.path / n, wait)) for n in sorted(names)}
            log.info("Members: %s", some(names, 1))
            # Together, all would go back to the earliest checkpoint. And until now, another process
            # could have begun a member with other draws.
            states = {}
            for point, name, config in zip(batch, names, configs, strict=True):
                held[name].require_same("settings", config.defining())
                if not held[name].diverged:
                    reached = max(saved_rounds(self.path / name / "checkpoints"), default=0)
                    states[name] = *self._draws(point), reached
            for part in results.grouped(states, states.get):
                seed, count, *_ = states[part[0]]
                data = setup.data._replace(count=count)
                planned = [
                    resume.planned(setup, config, held[name] if name in part else None, seed, data)
                    for name, config in zip(names, configs, strict=True)
                ]
                train_together(setup, planned)
            for name, run in held.items():
                if run.diverged:
                    log.warning("%s: %s", name, run.diverged.partition(". ")[0])
                elif mark:
                    _mark_as_chosen(run)


def as_begun(config: Config, folder: Path) -> Config:
    """Returns the config with the defaults under which the sweep in `folder` was begun."""
    older = filter(migrate.began_earlier, _records(folder))
    return migrate.config_to_resume(config, next(older, {}))


def copy_model(run: Path, folder: Path, guarantee: Guarantee) -> None:
    """Saves the run's model into `folder`, with this guarantee in place of its own."""
    params, description = export.load_model(run / export.NAME)
    description["privacy"] = guarantee.to_json()
    export.save_model(folder / export.NAME, params, description)


def _mark_as_chosen(run: RunDir) -> None:
    """Marks a member whether it wins or not, since the mark itself must not tell."""
    summary = run.summary()
    if (guarantee := Guarantee.from_json(summary["privacy"])).fit_for_release:
        guarantee = dataclasses.replace(guarantee, chosen=True)
        summary["privacy"] = guarantee.to_json()
        record = files.read_json(run.path / "run.json")  # From which `train` restores a model.
        record.get("privacy", {})["chosen"] = True
        files.write_json(run.path / "run.json", record, 0o600)
        copy_model(run.path, run.path, guarantee)
        pages.write_run_page(run.path, summary)
        run.finish(summary)


def _records(folder: Path) -> Iterator[Json]:
    return (migrate.read_record(path) for path in sorted(folder.glob("*/run.json")))


def _id_of(secret: int) -> str:
    return files.digest([secret, "id"])[:32]


def _stored_secret(root: Path) -> int:
    """Returns the sweep's secret, or 0 if it has none yet. Its index vouches for the file."""
    if not (secret_id := runs.read_index(root)["secret_id"]):
        return 0
    if _id_of(secret := read_secret(root / _SECRET)) != secret_id:
        raise InputError(
            f"{root / _SECRET} is not the secret that this sweep drew. Restore the file, or use a "
            "new --workdir."
        )
    return secret


def _members_at_once(setup: Setup) -> int:
    """Counts the members to train side by side. Only a head of one stage gains from company."""
    executor, *others = setup.executors
    computation = executor.computation
    is_special = computation.code or computation.init_user or computation.inputs
    if others or is_special or not setup.whole.on_features:
        return 1
    return workloads.members_at_once(setup.whole, setup.hardware)
