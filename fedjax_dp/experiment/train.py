"""Runs and their folders: checking what is there, training, and writing the results."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import jax

from fedjax_dp import files
from fedjax_dp.aliases import Json, Params, PathLike
from fedjax_dp.config.loading import ConfigSource, resolve
from fedjax_dp.config.schema import Config
from fedjax_dp.data.dataset import describe, federate
from fedjax_dp.engine import hardware, hosts
from fedjax_dp.errors import DivergedError, log
from fedjax_dp.experiment import driver, identity, setup, summary
from fedjax_dp.experiment.journal import Journal
from fedjax_dp.experiment.setup import Experiment
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.reporting.pages import write_run_page
from fedjax_dp.storage import export
from fedjax_dp.storage.rundir import FORMAT_VERSION, RunDir, open_run


def describe_data(config: ConfigSource) -> Json:
    """Converts and partitions a config's data, and returns what `fedjax-dp data --json` prints."""
    loaded = resolve(config)
    return describe(federate(setup.store_of(loaded), loaded.data))


def train(config: ConfigSource, workdir: PathLike, *, backbone: Backbone | None = None) -> Json:
    """Trains, or carries on the run in `workdir`, and returns the content of summary.json.

    Args:
        config: anything that `load_config` takes or returns.
        workdir: the run folder. A finished run is not trained again.
        backbone: a network of your own, in place of `model.backbone`.
    """
    loaded = setup.checked_config(config, backbone)
    summary.warn_of_unread_settings(loaded)
    machine = hardware.start(loaded.engine)
    with contextlib.ExitStack() as stack, jax.default_device(machine.devices[0]):
        hosts.require_same(loaded.defining())
        with hosts.together():
            folder = stack.enter_context(open_run(workdir)) if hosts.leads() else None
            if folder:
                folder.require_same("settings", loaded.defining())
        version = hosts.share((folder and folder.record.get("format_version")) or FORMAT_VERSION)
        train_together(Experiment(loaded, machine, backbone, version), [loaded], [folder])
        if folder and folder.diverged:
            raise DivergedError(folder.diverged)
        return hosts.share(folder.summary() if folder else {})


def train_together(
    experiment: Experiment, configs: Sequence[Config], folders: Sequence[RunDir | None]
) -> None:
    """Trains configs of one seed side by side.

    One whose folder is None or finished is computed all the same, and nothing of it is written. In
    a narrower job the others would round differently. Of several processes, only one has folders.
    """
    records = hosts.share([folder.record if folder else {} for folder in folders])
    with hosts.together():
        plans = list(map(experiment.plan, configs, records))
        contents = [identity.contents(experiment, record) for record in records]
        for folder, found in zip(folders, contents, strict=True):
            if folder:
                folder.require_same("contents", found)
    noise = files.digest([(plan.noise_multipliers, plan.correlation) for plan in plans])
    hosts.require_same(contents[0] | {"the noise": noise})
    wanted = {i: folder for i, folder in enumerate(folders) if folder and not folder.finished}
    if not hosts.share(bool(wanted)):
        log.info("The run is finished already.")
        return
    pairs = list(zip(configs, plans, strict=True))
    claims = [summary.privacy(config, plan, experiment.format_version) for config, plan in pairs]
    summary.announce(experiment, claims)

    with hosts.together():
        params = experiment.workload().model.params
        experiment.workload(0)  # Any features are extracted here.
    seed, earlier = configs[0].seed, records[min(wanted, default=0)]
    if configs[0].privacy.secret_seed:
        seed = hosts.share(folders[0].secret_seed() if folders[0] else 0)
    members = [
        setup.member_of(config, plan, identity.fingerprint(config, found, plan))
        for (config, plan), found in zip(pairs, contents, strict=True)
    ]
    placement = _placement(experiment)
    job = experiment.job(
        members, seed, earlier["layouts"] if earlier.get("placement") == placement else ()
    )
    if not hosts.leads():
        driver.follow(job, params)
        return

    with contextlib.ExitStack() as stack:
        journals = {}
        for i, folder in wanted.items():
            record = {
                "format_version": experiment.format_version,
                "settings": configs[i].defining(),
                "unread": setup.unread_keys(configs[i]),
                "contents": contents[i],
                "code": records[i].get("code", {})
                if records[i]
                else identity.code_record(experiment),
                "noise_multipliers": plans[i].noise_multipliers,
                "rounds": [stage.rounds for stage in plans[i].stages],
                "correlation": plans[i].correlation,
                "placement": placement,
                "layouts": [stage.layout for stage in job.stages],
            }
            folder.begin(dataclasses.asdict(configs[i]), record)
            journal = Journal(folder, plans[i], experiment.config.tensorboard)
            journals[i] = stack.enter_context(contextlib.closing(journal))
        has_val = "val" in experiment.dataset.splits
        validate = functools.partial(summary.score, experiment, "val") if has_val else None
        cadence = driver.Cadence(experiment.config.eval_every, experiment.config.checkpoint_every)
        trained = driver.run_to_end(job, params, journals, validate, cadence)
    for i, journal in journals.items():
        if i in trained:
            _finish(experiment, claims[i], journal, trained[i])
        else:
            write_run_page(journal.folder.path)


def _placement(experiment: Experiment) -> Json:
    """A saved layout is used again only where these are the same."""
    return {
        "devices": len(experiment.hardware.devices),
        "processes": jax.process_count(),
        "block_size": experiment.config.engine.block_size,
    }


def _finish(experiment: Experiment, claim: Json, journal: Journal, params: Params) -> None:
    folder = journal.folder
    description = summary.model_description(experiment, claim)
    export.save_model(folder.path / "model.safetensors", params, description)
    content = summary.summarise(experiment, claim, journal, params)
    write_run_page(folder.path, content)
    folder.finish(content)
