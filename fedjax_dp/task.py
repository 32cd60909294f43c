"""Data and a backbone -> the inputs, model and local training that the rounds work on."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax

from fedjax_dp import features
from fedjax_dp.algorithms.fedopt import LocalTraining
from fedjax_dp.algorithms.linear_sgd import linear_sgd
from fedjax_dp.algorithms.local_sgd import local_sgd
from fedjax_dp.data.columns import fitted
from fedjax_dp.data.dataset import Dataset
from fedjax_dp.data.preprocess import Preprocessing
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine.forward import Forward
from fedjax_dp.engine.packing import Limits
from fedjax_dp.models import tuning
from fedjax_dp.models.backbone import Backbone

_FEATURE_ROWS = 2048
_LANE_PARAMETERS = 2**24  # Trainable values in all lanes of a device. Each lane has its own copy.


class Network(NamedTuple):
    """A loaded backbone and how it is used.

    `name` stands for its code, `digest` for its weights, and `trainable` is a pattern of paths.
    """

    name: str
    backbone: Backbone
    digest: str
    trainable: str
    preprocessing: Preprocessing


class Task(NamedTuple):
    """`model.apply` scores inputs as they are in `splits`; training also augments them."""

    splits: dict[str, ClientData]
    model: tuning.Model
    train_locally: LocalTraining
    limits: Limits

    def forward(self, devices: list[Any]) -> Forward:
        return Forward(self.model.apply, self.model.frozen, devices, self.limits.examples)


def make_task(dataset: Dataset, network: Network | None, devices: list[Any]) -> Task:
    num_classes = len(dataset.class_names)
    splits = dataset.splits
    if network is not None:
        if network.trainable != tuning.NOTHING or network.preprocessing.augments:
            return on_images(splits, network, num_classes, devices)
        splits = _extracted(splits, network, devices)
    return on_features(splits, next(iter(splits.values())).x.shape[1], num_classes, devices)


def on_features(
    splits: dict[str, ClientData], width: int, num_classes: int, devices: list[Any]
) -> Task:
    model = tuning.linear_head(width, num_classes)
    return Task(splits, model, linear_sgd, _limits(model, _FEATURE_ROWS, devices))


def on_images(
    splits: dict[str, ClientData], network: Network, num_classes: int, devices: list[Any]
) -> Task:
    steps = network.preprocessing
    model = tuning.classifier(network.backbone, network.trainable, steps.size, num_classes)

    def logits(frozen: Any, params: Any, x: jax.Array, keys: jax.Array) -> jax.Array:
        return model.apply(frozen, params, steps.augmented(x, keys))

    def apply(frozen: Any, params: Any, x: jax.Array) -> jax.Array:
        return model.apply(frozen, params, steps.plain(x))

    decoded = {
        name: dataclasses.replace(data, x=fitted(data.x, steps.fit(training=name == "train")))
        for name, data in splits.items()
    }
    limits = _limits(model, _images_at_once(steps.size), devices)
    return Task(decoded, model._replace(apply=apply), functools.partial(local_sgd, logits), limits)


def _extracted(
    splits: dict[str, ClientData], network: Network, devices: list[Any]
) -> dict[str, ClientData]:
    """The splits with cached features in place of their images."""
    steps = network.preprocessing

    @functools.cache
    def forward() -> Forward:
        body = tuning.feature_extractor(network.backbone, tuning.NOTHING, steps.size)

        def apply(frozen: Any, params: Any, x: jax.Array) -> jax.Array:
            with jax.default_matmul_precision("highest"):  # The cache outlives this backend.
                return body.apply(frozen, params, steps.plain(x))

        rows = _limits(body, _images_at_once(steps.size), devices).examples
        return Forward(apply, body.frozen, devices, rows)

    def extracted(data: ClientData) -> ClientData:
        how = [steps.size, steps.mean, steps.std, steps.interpolation, steps.center_crop]
        identity = [data.x_digest, network.name, network.digest, how]
        images = fitted(data.x, steps.fit())
        return dataclasses.replace(data, x=features.cached_features(images, identity, forward))

    return {name: extracted(data) for name, data in splits.items()}


def _images_at_once(size: int) -> int:
    return max(1, min(128, 16 * 224**2 // size**2))


def _limits(model: tuning.Model, examples: int, devices: list[Any]) -> Limits:
    """Enough to keep a CPU's matrix products busy, and four times that for an accelerator."""
    scale = 1 if devices[0].platform == "cpu" else 4
    trainable = sum(value.size for value in model.params.values())
    return Limits(max(1, scale * _LANE_PARAMETERS // max(1, trainable)), scale * examples)
