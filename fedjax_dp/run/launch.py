"""Starts or resumes runs in their folders, in one process or in several.

All that has to do with locks, hosts and what a folder holds already is here, around the steps of
`build.py` and the loop of `train.py`. Of several processes, only the leader has folders.
"""

import contextlib
import dataclasses
import functools
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from fedjax_dp import files
from fedjax_dp.aliases import Json, Params, PathLike
from fedjax_dp.config.loading import ConfigSource, resolve
from fedjax_dp.config.schema import Config
from fedjax_dp.data.dataset import describe, federate
from fedjax_dp.engine import hardware, hosts
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.engine.packing import Layout, Shape
from fedjax_dp.engine.round import Job, initial_state, run_rounds
from fedjax_dp.errors import DivergedError, log
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.ingest.loading import InMemory
from fedjax_dp.methods.own import Algorithm
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.reporting.pages import write_run_page
from fedjax_dp.run import build, claim, effects, identity, settings, summary
from fedjax_dp.run.build import Inputs, Setup
from fedjax_dp.run.journal import Callback, Journal
from fedjax_dp.run.train import Cadence, finish, restore, train_rounds, validation_scores
from fedjax_dp.storage import migrate
from fedjax_dp.storage.rundir import RunDir, open_run


class Run(NamedTuple):
    """A member of a job. `contents` is from `identity`, and `record` is its run.json, if any."""

    config: Config
    plan: Plan
    guarantee: Guarantee
    contents: dict[str, str]
    record: Json


def describe_data(config: ConfigSource) -> Json:
    """Converts and partitions a config's data, without training.

    Args:
        config: anything that `load_config` takes or returns.

    Returns:
        What `fedjax-dp data --json` prints: how the data was read, its classes and its splits.
    """
    loaded = resolve(config)
    return describe(federate(settings.store_of(loaded), loaded.data))


def train(
    config: ConfigSource,
    workdir: PathLike,
    *,
    data: InMemory | None = None,
    backbone: Backbone | None = None,
    algorithm: Algorithm | None = None,
    callback: Callback | None = None,
) -> Json:
    """Trains a model, or carries on the run in `workdir`.

    Args:
        config: anything that `load_config` takes or returns.
        workdir: the run folder. A finished run is not trained again.
        data: a mapping with the keys of an .npz, or a table, in place of `data.path`.
        backbone: a network of your own, in place of `model.backbone`.
        algorithm: an algorithm of your own, in place of the setting.
        callback: gets each new row of metrics.jsonl, as it is written.

    Returns:
        The content of summary.json, with the guarantee under "privacy" and the scores under "test".
    """
    loaded = settings.checked_config(config, backbone, algorithm)
    effects.warn_of_idle(loaded, () if data is None else ("data.name", "data.path"))
    machine = hardware.start(loaded.engine)
    with hosts.watched(), contextlib.ExitStack() as stack, jax.default_device(machine.devices[0]):
        with hosts.share_errors():  # Only now, since the user's file may start JAX.
            loaded = settings.with_own_defaults(loaded)
        hosts.require_same(loaded.defining())
        with hosts.share_errors():
            folder = stack.enter_context(open_run(workdir)) if hosts.leads() else None
        record = hosts.broadcast(folder.record if folder else {})
        loaded = migrate.config_to_resume(loaded, record)
        with hosts.share_errors():
            if folder:
                folder.require_same("settings", loaded.defining())
                migrate.require_resumable(folder)
        if hosts.broadcast(bool(folder and folder.finished and migrate.is_older(record))):
            log.info("The run is finished already. An earlier release read its data.")
            return hosts.broadcast(folder.summary() if folder else {})
        with hosts.share_errors():
            seed = _seed(loaded, folder)
        seed = hosts.broadcast(seed)
        with hosts.share_errors():
            store = settings.store_of(loaded, data)
            read = build.load_data(loaded, store, secret=seed, record=record)
            setup = build.set_up(
                loaded, read, with_stored_devices(machine, loaded, record), backbone
            )
        train_together(setup, [loaded], [folder], seed, callback)
        if folder and folder.diverged:
            raise DivergedError(folder.diverged)
        return hosts.broadcast(folder.summary() if folder else {})


def _seed(config: Config, folder: RunDir | None) -> int:
    """Returns the given seed, the secret of a run that resumes, or a new secret."""
    if not config.secret:
        return config.seed or 0
    if folder and folder.record and not folder.finished:
        return folder.secret_seed()
    return secrets.randbits(256)


def with_stored_devices(machine: Hardware, config: Config, record: Json) -> Hardware:
    """Divides a CPU into no more devices than a stored run had, so that it keeps its shapes."""
    if not record or not machine.is_cpu or config.engine.num_devices or config.engine.coordinator:
        return machine
    return Hardware(machine.devices[: record["placement"]["devices"]])


def train_together(
    setup: Setup,
    configs: Sequence[Config],
    folders: Sequence[RunDir | None],
    seed: int,
    callback: Callback | None = None,
    load_inputs: Callable[[Setup], Inputs] = build.load_inputs,
) -> None:
    """Trains configs of one seed side by side. Nothing is written for a finished folder or None."""
    runs = _checked_runs(setup, configs, folders, seed)
    wanted = {i: folder for i, folder in enumerate(folders) if folder and not folder.finished}
    if not hosts.broadcast(bool(wanted)):
        log.info("The run is finished already.")
        return
    for folder in wanted.values():
        if (folder.path / "summary.json").exists():
            log.warning("The model or the summary in %s is damaged. Restoring it.", folder.path)
    summary.announce(setup.config, setup.data.dataset, [run.guarantee for run in runs])
    if setup.config.model.dtype == "float32":
        summary.suggest_bfloat16(setup.model)
    with hosts.share_errors():
        inputs = load_inputs(setup)
    if inputs.public_overlap:
        runs = [
            run._replace(guarantee=dataclasses.replace(run.guarantee, public_overlap=True))
            for run in runs
        ]
    job = _job(setup, inputs, runs, seed, runs[min(wanted, default=0)].record)
    params, shared = setup.model.whole.model.params, setup.config
    validates = "val" in setup.data.dataset.splits
    cadence = Cadence(runs[0].plan.rounds, shared.eval_every, shared.checkpoint_every, validates)

    def ends(done: int, leader_ends: bool) -> bool:
        """Tells every process whether `patience` has ended the run after `done` rounds."""
        may_end = any(config.patience for config in configs) and cadence.scores_after(done)
        return may_end and hosts.broadcast(leader_ends)

    if not hosts.leads():
        _follow(job, params, cadence, ends)
        return
    with contextlib.ExitStack() as stack:
        journals = {}
        for i, folder in wanted.items():
            record, secret = record_of(setup, runs[i], job), seed if configs[i].secret else None
            folder.begin(dataclasses.asdict(configs[i]), record, secret)
            journal = Journal(folder, runs[i].plan, configs[i], callback)
            journals[i] = stack.enter_context(contextlib.closing(journal))
        state = restore(job, params, journals)
        hosts.broadcast(int(state.round[0]))
        state, validate = (
            hosts.broadcast_arrays(state),
            functools.partial(validation_scores, inputs),
        )
        trained = train_rounds(job, state, journals, validate, cadence, ends)
    for i, journal in journals.items():
        if i in trained:
            finish(setup, inputs, configs[i], runs[i].guarantee, journal, trained[i])
        else:
            write_run_page(journal.folder.path)


def _follow(job: Job, params: Params, cadence: Cadence, ends: Callable[[int, bool], bool]) -> None:
    """The other processes' part: they take the leader's state, and compute their users' rounds."""
    done = hosts.broadcast(0)  # The leader's value takes the place of this one.
    stage = job.members[0].plan.stage_index(max(0, done - 1))
    state = hosts.broadcast_arrays(initial_state(job, params, stage))
    if ends(done, False):
        return
    with contextlib.closing(run_rounds(job, state, cadence.pauses_after)) as results:
        for now, _ in enumerate(results, done + 1):
            if ends(now, False):
                return


def _checked_runs(
    setup: Setup, configs: Sequence[Config], folders: Sequence[RunDir | None], seed: int
) -> list[Run]:
    """Plans each run. It refuses a folder that holds another run, and processes that disagree."""
    runs, records = [], hosts.broadcast([folder.record if folder else {} for folder in folders])
    with hosts.share_errors():
        for config, folder, record in zip(configs, folders, records, strict=True):
            claim.check_held_out(config, setup.data)
            if not record:
                claim.check_safe(config, setup.data)
            plan = build.make_plan(config, setup.data, setup.stages, record)
            contents = identity.contents(setup, record)
            if folder:
                folder.require_same("contents", contents)
            guarantee = claim.guarantee_of(config, plan, setup.data, seed)
            if record:  # It stays as it was checked when it began.
                screened = record.get("privacy", {}).get("screened", False)
                guarantee = dataclasses.replace(guarantee, screened=screened)
            runs.append(Run(config, plan, guarantee, contents, record))
    noise = [(run.plan.noise_multipliers, run.plan.correlation) for run in runs]
    hosts.require_same(runs[0].contents | {"the noise": files.digest(noise)})
    return runs


def _job(setup: Setup, inputs: Inputs, runs: list[Run], seed: int, record: Json) -> Job:
    members = [
        build.member_of(r.config, r.plan, identity.fingerprint(r.config, r.contents, r.plan))
        for r in runs
    ]
    layouts: list[Layout] = []
    if record.get("placement") == _placement(setup):
        layouts = [tuple(Shape(*shape) for shape in layout) for layout in record["layouts"]]
    elif record:
        log.info("The devices or their blocks have changed, so the run will round differently.")
    return build.make_job(setup, inputs, members, seed, layouts)


def record_of(setup: Setup, run: Run, job: Job) -> Json:
    """Returns the content of run.json."""
    return {
        "settings": run.config.defining(),
        "privacy": run.guarantee.to_json(),
        "count": build.used_count(run.config, setup.data),
        "unread": effects.unread_keys(run.config),
        "contents": run.contents,
        "code": identity.code_record(setup),
        "noise_multipliers": run.plan.noise_multipliers,
        "rounds": [stage.rounds for stage in run.plan.stages],
        "correlation": run.plan.correlation,
        "placement": _placement(setup),
        "layouts": [stage.layout for stage in job.stages],
    }


def _placement(setup: Setup) -> Json:
    """Describes where a run is computed. Saved layouts are used again only in the same place."""
    return {
        "devices": len(setup.model.hardware.devices),
        "processes": jax.process_count(),
        "block_size": setup.config.engine.block_size,
        "executors": [type(stage.executor).__name__ for stage in setup.stages],
    }
