"""A config's devices, data and backbone."""

from typing import Any, TypeVar

import jax

from fedjax_dp import files
from fedjax_dp.data.catalog import load_store
from fedjax_dp.data.dataset import Dataset, Partitioning, federate
from fedjax_dp.data.preprocess import Preprocessing
from fedjax_dp.data.source import Columns
from fedjax_dp.data.store import Store
from fedjax_dp.engine import hosts
from fedjax_dp.engine.devices import cache_compilations, select_devices
from fedjax_dp.errors import InputError, log
from fedjax_dp.experiment.task import Network
from fedjax_dp.models import registry, tuning
from fedjax_dp.models.backbone import Backbone, Options
from fedjax_dp.privacy.plan import Plan

T = TypeVar("T")


def devices_for(config: Any) -> list[Any]:
    """This process's devices, once it has joined any others."""
    engine = config.engine
    hosts.connect(engine.coordinator, engine.num_processes, engine.process_id)
    devices = select_devices(engine.backend, engine.num_devices)
    if engine.compilation_cache:
        cache_compilations()
    log.info("Backend %s, devices: %s.", devices[0].platform, ", ".join(map(str, devices)))
    return devices


def store_for(config: Any) -> Store:
    data = config.data
    columns = Columns(
        data.input_column, data.label_column, data.client_column, data.label_separators
    )
    return load_store(data.name, data.path, columns)


def dataset_for(config: Any, format_1: bool = False) -> Dataset:
    return federate(store_for(config), fill(Partitioning, config.data), format_1)


def privacy_summary(config: Any, plan: Plan) -> dict[str, Any]:
    partition = config.data.partition
    summary = plan.summary() | {"partition": partition, "secret_seed": config.privacy.secret_seed}
    if partition != "natural" and plan.guarantee != "none":
        summary["statement"] += f" Its users are the simulated ones of the {partition} partition."
    return summary


def check_inputs(config: Any, dataset: Dataset) -> None:
    if dataset.holds_images and config.model.backbone == "none":
        raise InputError("The data holds images, so it needs a model.backbone other than none.")
    if not dataset.holds_images and config.model.backbone != "none":
        raise InputError(
            "The data holds feature vectors, not images. Pass --config.model.backbone=none and "
            "--config.model.tune=head, or save images with the shape [N, H, W, C]."
        )


def network_for(config: Any, own: str | Backbone | None = None) -> Network | None:
    """`own` is a backbone of the user's that takes the place of `model.backbone`."""
    model = config.model
    if model.backbone == "none":
        return None
    if model.backbone == "custom" and own is None:
        raise InputError(
            "model.backbone=custom needs train(config, workdir, backbone=Backbone(...))."
        )
    on_cpu = (
        config.engine.backend if config.engine.backend != "auto" else jax.default_backend()
    ) == "cpu"
    options = fill(Options, model, fast=on_cpu, remat=config.engine.remat)
    backbone, digest = registry.load_backbone(own or model.backbone, model.weights, options)
    built_in = model.backbone in registry.BACKBONES
    name = (
        model.backbone
        if built_in
        else files.digest([registry.program(backbone, model.image_size), backbone.film])
    )
    center_crop = backbone.center_crop if model.resize == "auto" else model.resize == "center_crop"
    mean, std = (tuple(map(float, values)) for values in (backbone.mean, backbone.std))
    preprocessing = Preprocessing(
        model.image_size, mean, std, backbone.interpolation, center_crop, **config.augment
    )
    trainable = tuning.trainable_pattern(backbone, model.tune, model.trainable)
    dtype = "float32" if model.tune == "head" else model.dtype  # As the feature cache is.
    return Network(name, backbone, digest, trainable, preprocessing, dtype, built_in)


def fill(kind: type[T], section: Any, **others: Any) -> T:
    """A NamedTuple from the settings that have its fields' names."""
    fields: tuple[str, ...] = kind._fields  # type: ignore[attr-defined]
    return kind(**{name: section[name] for name in fields if name not in others}, **others)
