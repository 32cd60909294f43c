"""One run, from its config to its summary."""

import contextlib
import functools
import os
from typing import Any

import jax

from fedjax_dp import __version__, assembly, export, files
from fedjax_dp import config as configs
from fedjax_dp.data.dataset import Dataset, describe
from fedjax_dp.engine import hosts, loop
from fedjax_dp.engine.packing import Shape
from fedjax_dp.errors import log
from fedjax_dp.evaluation import evaluate
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.models.tuning import count_parameters
from fedjax_dp.privacy.plan import Plan, one_line
from fedjax_dp.rundir import RunDir, open_run
from fedjax_dp.task import Network, make_task
from fedjax_dp.training import Cadence, Outcome, follow, run_to_end

_SCORED = ("the val data", "the test data")
_UNPROTECTED = ("val", "test", "dropped_users", "throughput")


def describe_data(config: configs.ConfigSource) -> dict[str, Any]:
    """Converts and partitions a config's data, and returns what `fedjax-dp data --json` prints."""
    return describe(assembly.dataset_for(configs.load_config(config)))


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
    devices = assembly.devices_for(loaded)
    with contextlib.ExitStack() as stack, jax.default_device(devices[0]):
        hosts.require_same(configs.defining_settings(loaded))
        with hosts.together():
            folder = stack.enter_context(open_run(workdir)) if hosts.leads() else None
            if folder:
                folder.require_same("settings", configs.defining_settings(loaded))
        _train(loaded, backbone, folder, devices)
        return hosts.share(folder and folder.summary())


def _train(
    config: Any, backbone: Backbone | None, folder: RunDir | None, devices: list[Any]
) -> None:
    """Only the leading process has a `folder`."""
    earlier = hosts.share(folder and folder.record)
    with hosts.together():
        dataset, plan, network = assembly.inputs_for(
            config, backbone, earlier.get("noise_multipliers")
        )
        contents = {f"the {name} data": digest for name, digest in dataset.digests.items()}
        contents["the weights"] = network.digest if network else ""
        contents["the backbone's code"] = network.name if network else ""
        if folder:
            folder.require_same("contents", contents)
    hosts.require_same(contents)
    if hosts.share(folder and folder.finished):
        log.info("The run is finished already.")
        return
    log.info("%s users; %s.", f"{plan.population:,}", one_line(plan.summary()))
    if "test" not in dataset.splits:
        log.warning("The data has no test split. data.test_clients=N holds out users as one.")

    with hosts.together():
        task = make_task(dataset, network, devices)
    stages = assembly.stages_for(config, task, plan, len(devices))
    placement = {
        "devices": len(devices),
        "processes": jax.process_count(),
        "block_size": config.engine.block_size,
    }
    if earlier.get("placement") == placement:  # Other shapes would round differently.
        layouts = [tuple(Shape(*shape) for shape in each) for each in earlier["layouts"]]
        stages = [s._replace(layout=layout) for s, layout in zip(stages, layouts, strict=True)]
    seed = (
        hosts.share(folder and folder.secret_seed()) if config.privacy.secret_seed else config.seed
    )
    multipliers = [stage.noise_multiplier for stage in plan.stages]
    hosts.require_same({"the noise multipliers": multipliers})
    trained_on = {key: value for key, value in contents.items() if key not in _SCORED}
    fingerprint = configs.fingerprint(config, [trained_on, multipliers])
    run = loop.Run(
        stages, [loop.Member(plan, assembly.hypers_for(config), fingerprint)], seed, devices
    )
    if not folder:
        follow(run, task.model.params)
        return

    record = {
        "settings": configs.defining_settings(config),
        "contents": contents,
        "noise_multipliers": multipliers,
        "placement": placement,
        "layouts": [stage.layout for stage in stages],
    }
    folder.begin(config.to_dict(), record)
    score = functools.partial(evaluate, task.forward(devices))
    validate = functools.partial(score, data=task.splits["val"]) if "val" in task.splits else None
    cadence = Cadence(config.eval_every, config.checkpoint_every)
    outcome = run_to_end(run, task.model.params, folder, validate, cadence)

    description = _description(config, dataset, network, plan)
    export.save_model(folder.path / "model.safetensors", outcome.params, description)
    summary: dict[str, Any] = {"privacy": description["privacy"]}
    if "test" in task.splits:
        summary["test"] = score(outcome.params, task.splits["test"])
    if validate:
        summary["val"] = outcome.rows[-1]["unprotected"].get("val") or validate(outcome.params)
    summary |= _costs(outcome, network, devices)
    folder.finish(summary | {"unprotected": [key for key in _UNPROTECTED if key in summary]})


def _costs(outcome: Outcome, network: Network | None, devices: list[Any]) -> dict[str, Any]:
    if dropped := sum(row["unprotected"]["dropped"] for row in outcome.rows):
        log.warning("%d updates were NaN or infinite, and counted as zero.", dropped)
    parameters = count_parameters(network.backbone if network else None, outcome.params)
    sent = parameters["trainable"]
    return {
        "parameters": parameters,
        # Per user and round, as float32. The frozen backbone is sent once, beforehand.
        "communication": {"parameters": sent, "upload_bytes": 4 * sent, "download_bytes": 4 * sent},
        "throughput": outcome.throughput,
        "dropped_users": dropped,
        "system": {
            "backend": devices[0].platform,
            "devices": [device.device_kind for device in hosts.all_devices(devices)],
            "versions": {"fedjax_dp": __version__, "jax": jax.__version__},
        },
    }


def _description(
    config: Any, dataset: Dataset, network: Network | None, plan: Plan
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
        "privacy": assembly.privacy_summary(config, plan),
    }
