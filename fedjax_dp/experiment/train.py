"""One run, from its config to its summary."""

import contextlib
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax

from fedjax_dp import __version__, files
from fedjax_dp import config as configs
from fedjax_dp.data.dataset import Dataset, describe, rare_classes
from fedjax_dp.engine import hosts
from fedjax_dp.errors import DivergedError, log, some
from fedjax_dp.experiment import parts
from fedjax_dp.experiment.communication import communication
from fedjax_dp.experiment.driver import Cadence, follow, run_to_end
from fedjax_dp.experiment.group import Group
from fedjax_dp.experiment.journal import Journal
from fedjax_dp.experiment.task import Network
from fedjax_dp.guarantee import one_line, seed_warning
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.models.tuning import count_parameters
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.reporting.pages import write_run_page
from fedjax_dp.storage import export, format_1
from fedjax_dp.storage.rundir import FORMAT_VERSION, RunDir, open_run

_FEW_USERS = 5
_UNPROTECTED = ("val", "test", "dropped_users", "throughput")


def describe_data(config: configs.ConfigSource) -> dict[str, Any]:
    """Converts and partitions a config's data, and returns what `fedjax-dp data --json` prints."""
    return describe(parts.dataset_for(configs.load_config(config)))


def train(
    config: configs.ConfigSource,
    workdir: str | os.PathLike[str],
    *,
    backbone: Backbone | None = None,
) -> dict[str, Any]:
    """Trains, or carries on the run in `workdir`, and returns the content of summary.json.

    Args:
        config: anything that `load_config` takes or returns.
        workdir: the run folder. A finished run is not trained again.
        backbone: a network of your own, in place of `model.backbone`.
    """
    loaded = configs.for_training(config, own_backbone=backbone is not None)
    devices = parts.devices_for(loaded)
    with contextlib.ExitStack() as stack, jax.default_device(devices[0]):
        hosts.require_same(configs.defining_settings(loaded))
        with hosts.together():
            folder = stack.enter_context(open_run(workdir)) if hosts.leads() else None
            if folder:
                folder.require_same("settings", configs.defining_settings(loaded))
        version = hosts.share(folder and folder.record.get("format_version", FORMAT_VERSION))
        group = Group(loaded, backbone, devices, format_version=version)
        train_together(group, [loaded], [folder])
        if folder and folder.diverged:
            raise DivergedError(folder.diverged)
        return hosts.share(folder and folder.summary())


def train_together(group: Group, members: Sequence[Any], folders: Sequence[RunDir | None]) -> None:
    """Trains configs of one seed side by side. A member without a folder only keeps its lane."""
    plans, records = _checked_plans(group, members, folders)
    wanted = {i: folder for i, folder in enumerate(folders) if folder and not folder.finished}
    if not hosts.share(bool(wanted)):
        log.info("The run is finished already.")
        return
    claims = [_privacy(group, config, plan) for config, plan in zip(members, plans, strict=True)]
    for line in dict.fromkeys(map(one_line, claims)):
        log.info("%s users; %s.", f"{plans[0].population:,}", line)
    if line := seed_warning(claims[0]):
        log.warning("%s", line)
    if "faults" in claims[0]:
        log.warning("%s", claims[0]["statement"])
    if claims[0]["guarantee"] != "none" and (rare := rare_classes(group.dataset, _FEW_USERS)):
        log.warning(
            "Fewer than %d training users hold the class %s. The model file names every class, and "
            "no epsilon hides that one exists. Merge or remove any that could give a user away.",
            _FEW_USERS,
            some(map(repr, rare)),
        )
    if "test" not in group.dataset.splits:
        log.warning("The data has no test split. data.test_clients=N holds out users as one.")

    with hosts.together():
        task = group.tasks(plans[0])[-1]
    config, earlier = members[0], records[min(wanted, default=0)]
    layouts = earlier["layouts"] if earlier.get("placement") == group.placement else ()
    seed = config.seed
    if config.privacy.secret_seed:
        seed = hosts.share(folders[0] and folders[0].secret_seed())
    run = group.run(members, plans, seed, layouts)
    if not hosts.leads():
        follow(run, task.model.params)
        return

    with contextlib.ExitStack() as stack:
        journals = {}
        for i, folder in wanted.items():
            record = {
                "format_version": group.format_version,
                "settings": configs.defining_settings(members[i]),
                "contents": group.contents,
                "noise_multipliers": plans[i].noise_multipliers,
                "rounds": [stage.rounds for stage in plans[i].stages],
                "correlation": plans[i].stages[-1].correlation,
                "placement": group.placement,
                "layouts": [stage.layout for stage in run.stages],
            }
            folder.begin(members[i].to_dict(), record)
            journal = Journal(folder, plans[i], config.tensorboard)
            journals[i] = stack.enter_context(contextlib.closing(journal))
        validate = functools.partial(group.score, "val") if "val" in task.splits else None
        cadence = Cadence(config.eval_every, config.checkpoint_every)
        trained = run_to_end(run, task.model.params, journals, validate, cadence)
    for i, journal in journals.items():
        if i in trained:
            _finish(group, members[i], journal, trained[i])
        else:
            write_run_page(journal.folder.path)


def _checked_plans(
    group: Group, members: Sequence[Any], folders: Sequence[RunDir | None]
) -> tuple[list[Plan], list[dict[str, Any]]]:
    """Each member's Plan and its folder's record, once all that can be checked has been."""
    records = hosts.share([folder.record if folder else {} for folder in folders])
    with hosts.together():
        pairs = zip(members, records, strict=True)
        plans = [group.plan(config, record) for config, record in pairs]
        contents = group.contents
        for folder in filter(None, folders):
            folder.require_same("contents", contents)
    noise = files.digest([(p.noise_multipliers, p.stages[-1].correlation) for p in plans])
    hosts.require_same(contents | {"the noise": noise})
    return plans, records


def _finish(group: Group, config: Any, journal: Journal, params: Any) -> None:
    folder = journal.folder
    description = _description(
        config, group.dataset, group.network, _privacy(group, config, journal.plan)
    )
    export.save_model(folder.path / "model.safetensors", params, description)
    summary: dict[str, Any] = {"privacy": description["privacy"]}
    if "test" in group.dataset.splits:
        summary["test"] = group.score("test", params)
    if "val" in group.dataset.splits:
        summary["val"] = journal.rows[-1]["unprotected"]["val"]
    summary |= _costs(group, journal, params)
    summary["unprotected"] = [key for key in _UNPROTECTED if key in summary]
    write_run_page(folder.path, summary)
    folder.finish(summary)


def _costs(group: Group, journal: Journal, params: Any) -> dict[str, Any]:
    network, devices = group.network, group.devices
    if dropped := sum(row["unprotected"]["dropped"] for row in journal.rows):
        log.warning("%d updates were NaN or infinite, and counted as zero.", dropped)
    parameters = count_parameters(network.backbone if network else None, params)
    own = group.own.sent if group.own else 0
    return {
        "parameters": parameters,
        "communication": communication(journal.plan, params, group.dataset.multi_label, own),
        "throughput": journal.throughput,
        "dropped_users": dropped,
        "system": {
            "backend": devices[0].platform,
            "devices": [device.device_kind for device in hosts.all_devices(devices)],
            "versions": {"fedjax_dp": __version__, "jax": jax.__version__},
        },
    }


def _privacy(group: Group, config: Any, plan: Plan) -> dict[str, Any]:
    faults = format_1.faults(configs.defining_settings(config)) * (group.format_version == 1)
    return format_1.corrected(parts.privacy_summary(config, plan), faults)


def _description(
    config: Any, dataset: Dataset, network: Network | None, privacy: dict[str, Any]
) -> dict[str, Any]:
    """What it takes to use the trained tensors. All of it counts as public."""
    model = config.model.to_dict() | {"backbone": configs.backbone_name(config)}
    if model["weights"] and (local := files.user_path(model["weights"])).exists():
        model["weights"] = str(local)
    return {
        "model": model,
        "weights_digest": network.digest if network else "",
        "class_names": dataset.class_names,
        "multi_label": dataset.multi_label,
        "privacy": privacy,
    }
