"""One run, from its config to its summary."""

import functools
import os
from typing import Any

import jax

from fedjax_dp import __version__, assembly, export, files
from fedjax_dp import config as configs
from fedjax_dp.data.dataset import Dataset, describe
from fedjax_dp.engine import loop
from fedjax_dp.engine.devices import select_devices
from fedjax_dp.engine.packing import Shape
from fedjax_dp.errors import log
from fedjax_dp.evaluation import evaluate
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.models.tuning import count_parameters
from fedjax_dp.privacy.plan import Plan, one_line
from fedjax_dp.rundir import RunDir, open_run
from fedjax_dp.task import Network, make_task
from fedjax_dp.training import Cadence, run_to_end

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
    loaded = configs.load_config(config, {} if backbone is None else {"model.backbone": "custom"})
    configs.check_combination(loaded)
    devices = select_devices(loaded.engine.backend, loaded.engine.num_devices)
    log.info("Backend %s, devices: %s.", devices[0].platform, ", ".join(map(str, devices)))
    with open_run(workdir) as folder, jax.default_device(devices[0]):
        folder.require_same("settings", configs.defining_settings(loaded))
        _train(loaded, backbone, folder, devices)
        return folder.summary()


def _train(config: Any, backbone: Backbone | None, folder: RunDir, devices: list[Any]) -> None:
    dataset = assembly.dataset_for(config)
    assembly.check_inputs(config, dataset)
    population = dataset.splits["train"].num_clients
    plan = assembly.plan_for(config, population, folder.record.get("noise_multipliers"))
    network = assembly.network_for(config, backbone)
    contents = {f"the {name} data": digest for name, digest in dataset.digests.items()}
    contents["the weights"] = network.digest if network else ""
    folder.require_same("contents", contents)
    if folder.finished:
        log.info("The run in %s is finished already.", folder.path)
        return
    log.info("%s users; %s.", f"{plan.population:,}", one_line(plan.summary()))
    if "test" not in dataset.splits:
        log.warning("The data has no test split. data.test_clients=N holds out users as one.")

    task = make_task(dataset, network, devices)
    placement = {"devices": len(devices), "block_size": config.engine.block_size}
    stages = assembly.stages_for(config, task, plan, len(devices))
    if folder.record.get("placement") == placement:  # Other shapes would round differently.
        layouts = [tuple(Shape(*shape) for shape in each) for each in folder.record["layouts"]]
        stages = [s._replace(layout=layout) for s, layout in zip(stages, layouts, strict=True)]
    seed = folder.secret_seed() if config.privacy.secret_seed else config.seed
    record = {
        "settings": configs.defining_settings(config),
        "contents": contents,
        "noise_multipliers": [stage.noise_multiplier for stage in plan.stages],
        "placement": placement,
        "layouts": [stage.layout for stage in stages],
    }
    folder.begin(config.to_dict(), record)

    fingerprint = configs.fingerprint(
        config, [dataset.digests["train"], contents["the weights"], record["noise_multipliers"]]
    )
    run = loop.Run(
        stages, [loop.Member(plan, assembly.hypers_for(config), fingerprint)], seed, devices
    )
    score = functools.partial(evaluate, task.forward(devices))
    validate = functools.partial(score, data=task.splits["val"]) if "val" in task.splits else None
    cadence = Cadence(config.eval_every, config.checkpoint_every)
    params, rows, throughput = run_to_end(run, task.model.params, folder, validate, cadence)

    description = _description(config, dataset, network, plan)
    export.save_model(folder.path / "model.safetensors", params, description)
    summary: dict[str, Any] = {}
    if "test" in task.splits:
        summary["test"] = score(params, task.splits["test"])
    if validate:
        summary["val"] = rows[-1]["unprotected"].get("val") or validate(params)
    if dropped := sum(row["unprotected"]["dropped"] for row in rows):
        log.warning("%d updates were NaN or infinite, and counted as zero.", dropped)
    parameters = count_parameters(network.backbone if network else None, params)
    summary |= {
        "privacy": description["privacy"],
        "parameters": parameters,
        # Per user and round, as float32. The frozen backbone is sent once, beforehand.
        "communication": {
            "parameters": parameters["trainable"],
            "upload_bytes": 4 * parameters["trainable"],
            "download_bytes": 4 * parameters["trainable"],
        },
        "throughput": throughput,
        "dropped_users": dropped,
        "system": {
            "backend": devices[0].platform,
            "devices": [device.device_kind for device in devices],
            "versions": {"fedjax_dp": __version__, "jax": jax.__version__},
        },
    }
    folder.finish(summary | {"unprotected": [key for key in _UNPROTECTED if key in summary]})


def _description(
    config: Any, dataset: Dataset, network: Network | None, plan: Plan
) -> dict[str, Any]:
    """What it takes to use the trained tensors. All of it counts as public."""
    privacy = plan.summary() | {
        "partition": config.data.partition,
        "secret_seed": config.privacy.secret_seed,
    }
    if config.data.partition != "natural" and plan.guarantee != "none":
        privacy["statement"] += (
            f" Its users are the simulated ones of the {config.data.partition} partition."
        )
    local = files.user_path(config.model.weights)
    weights = str(local) if config.model.weights and local.exists() else config.model.weights
    return {
        "model": config.model.to_dict()
        | {"backbone": configs.backbone_name(config), "weights": weights},
        "weights_digest": network.digest if network else "",
        "class_names": dataset.class_names,
        "multi_label": dataset.multi_label,
        "privacy": privacy,
    }
