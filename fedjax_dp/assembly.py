"""Config -> objects. No ConfigDict travels below this module."""

from typing import Any, TypeVar

import numpy as np

from fedjax_dp.algorithms.fedopt import Hyper, fedopt
from fedjax_dp.algorithms.local_sgd import ClientOptions, ClientRates
from fedjax_dp.algorithms.server import ServerOptions, ServerRates
from fedjax_dp.data.catalog import load_store
from fedjax_dp.data.dataset import Dataset, Partitioning, federate
from fedjax_dp.data.preprocess import Preprocessing
from fedjax_dp.data.source import Columns
from fedjax_dp.engine import packing
from fedjax_dp.engine.loop import Stage
from fedjax_dp.errors import InputError
from fedjax_dp.models.backbone import weights_digest
from fedjax_dp.models.registry import load_backbone
from fedjax_dp.privacy.plan import Budget, Plan, StagePlan, make_plan
from fedjax_dp.task import Network, Task

T = TypeVar("T")

_SAMPLE_COHORTS = 32


def dataset_for(config: Any) -> Dataset:
    data = config.data
    columns = Columns(data.input_column, data.label_column, data.client_column)
    return federate(load_store(data.name, data.path, columns), _fill(Partitioning, data))


def plan_for(config: Any, population: int) -> Plan:
    privacy = config.privacy
    stage = StagePlan(
        name=config.algorithm,
        rounds=config.rounds,
        cohort_size=config.cohort_size,
        sampling=privacy.sampling,
        noise_cohort_size=privacy.noise_cohort_size,
        clip=privacy.clip,
        clip_quantile=privacy.clip_quantile,
        clip_learning_rate=privacy.clip_learning_rate,
    )
    return make_plan(population, [stage], _fill(Budget, privacy))


def network_for(config: Any, dataset: Dataset) -> Network | None:
    model = config.model
    if model.backbone == "none":
        if dataset.holds_images:
            raise InputError("The data holds images, so it needs a model.backbone other than none.")
        return None
    if not dataset.holds_images:
        raise InputError(
            "The data holds feature vectors, not images. Pass --config.model.backbone=none and "
            "--config.model.tune=head, or save images with the shape [N, H, W, C]."
        )
    backbone = load_backbone(model.backbone, model.weights, model.image_size)
    preprocessing = Preprocessing(
        model.image_size, backbone.mean, backbone.std, backbone.interpolation, **config.augment
    )
    return Network(model.backbone, backbone, weights_digest(backbone), model.tune, preprocessing)


def stages_for(config: Any, task: Task, plan: Plan, devices: int) -> list[Stage]:
    client, users = config.client, task.splits["train"]
    algorithm = fedopt(
        task.train_locally,
        _fill(ClientOptions, client, clips_gradients=client.clip_norm > 0),
        _fill(ServerOptions, config.server, rounds=config.rounds),
    )
    limits = task.limits
    if block_size := config.engine.block_size:
        limits = packing.Limits(block_size, block_size * client.batch_size)
    # Drawn with a constant seed, so that runs which differ in their seed compile the same shapes.
    cohorts = [plan.cohort(0, t) for t in range(min(plan.rounds, _SAMPLE_COHORTS))]
    sizes = np.minimum(users.sizes, client.max_examples)
    layout = packing.choose_layout(sizes, cohorts, client.batch_size, devices, limits)
    return [Stage(algorithm, task.model.frozen, users, client.max_examples, layout)]


def hypers_for(config: Any) -> list[Hyper]:
    """The traced numbers of each stage of `stages_for`."""
    return [Hyper(_fill(ClientRates, config.client), _fill(ServerRates, config.server))]


def _fill(kind: type[T], section: Any, **others: Any) -> T:
    """A NamedTuple from the settings that have its fields' names."""
    fields: tuple[str, ...] = kind._fields  # type: ignore[attr-defined]
    return kind(**{name: section[name] for name in fields if name not in others}, **others)
