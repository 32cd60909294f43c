"""Data and a backbone -> the inputs, model and local training that the rounds work on."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_dp import files
from fedjax_dp.data.columns import Column, Reindexed, fitted
from fedjax_dp.data.dataset import Dataset
from fedjax_dp.data.preprocess import Preprocessing
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import hosts, memory
from fedjax_dp.engine.constants import Precompute
from fedjax_dp.engine.forward import Forward
from fedjax_dp.engine.packing import Limits
from fedjax_dp.experiment import features
from fedjax_dp.methods.fedopt import LocalTraining
from fedjax_dp.methods.linear_sgd import gram_matrices, linear_sgd
from fedjax_dp.methods.local_sgd import Logits, local_sgd
from fedjax_dp.models import tuning
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.models.transformer import VisionTransformer

Extract = Callable[[Column, Any, Callable[[], Forward]], np.ndarray]  # As `cached_features`.

# Past these, a larger block is no faster on a CPU: it only falls out of the caches.
_CPU_FEATURE_ROWS = 2048
_CPU_PIXELS, _CPU_IMAGES = 16 * 224**2, 128
_CPU_LANE_PARAMETERS = 2**24
_ACCELERATOR_FACTOR = 16
_MEMBERS = (12, 6, 3, 1)


class Network(NamedTuple):
    """A loaded backbone and how it is used.

    `name` stands for its code, `digest` for its weights, and `trainable` is a pattern of paths.
    """

    name: str
    backbone: Backbone
    digest: str
    trainable: str
    preprocessing: Preprocessing
    dtype: str
    built_in: bool = True

    @property
    def runs_once(self) -> bool:
        """Whether an image's features stay the same throughout training."""
        return self.trainable == tuning.NOTHING and not self.preprocessing.augments

    def as_pretrained(self) -> "Network":
        """With nothing trained and no augmentation."""
        plain = dataclasses.replace(self.preprocessing, crop=False, flip="none")
        return self._replace(trainable=tuning.NOTHING, preprocessing=plain)


class Task(NamedTuple):
    """`model.apply` scores inputs as they are in `splits`; `logits` also augments them."""

    splits: dict[str, ClientData]
    model: tuning.Model
    logits: Logits
    train_locally: LocalTraining
    limits: Limits
    precompute: Precompute | None = None

    @property
    def multi_label(self) -> bool:
        return len(self.splits["train"].y.shape) == 2

    def forward(self, devices: list[Any]) -> Forward:
        return Forward(self.model.apply, self.model.frozen, devices, self.limits.examples)


def make_task(
    dataset: Dataset,
    network: Network | None,
    devices: list[Any],
    extract: Extract = features.cached_features,
    whitens: bool = False,
) -> Task:
    num_classes = len(dataset.class_names)
    splits = dataset.splits
    if network is not None:
        if not network.runs_once:
            return on_images(splits, network, num_classes, devices, whitens)
        splits = _extracted(splits, network, devices, extract)
    width = next(iter(splits.values())).x.shape[1]
    return on_features(splits, width, num_classes, devices, whitens)


def on_features(
    splits: dict[str, ClientData],
    width: int,
    num_classes: int,
    devices: list[Any],
    whitens: bool = False,
) -> Task:
    model = tuning.linear_head(width, num_classes, whitens)

    def logits(frozen: Any, params: Any, x: jax.Array, keys: jax.Array) -> jax.Array:
        return model.apply(frozen, params, x)

    return Task(splits, model, logits, linear_sgd, _limits(model, (width,), devices), gram_matrices)


def on_images(
    splits: dict[str, ClientData],
    network: Network,
    num_classes: int,
    devices: list[Any],
    whitens: bool = False,
) -> Task:
    steps = network.preprocessing
    model = tuning.classifier(
        network.backbone,
        network.trainable,
        steps.size,
        num_classes,
        network.dtype,
        whitens,
        network.built_in,
    )

    def logits(frozen: Any, params: Any, x: jax.Array, keys: jax.Array) -> jax.Array:
        return model.apply(frozen, params, steps.augmented(x, keys))

    def apply(frozen: Any, params: Any, x: jax.Array) -> jax.Array:
        return model.apply(frozen, params, steps.plain(x))

    decoded = {
        name: dataclasses.replace(data, x=fitted(data.x, steps.fit(training=name == "train")))
        for name, data in splits.items()
    }
    limits = _limits(model, (steps.size, steps.size, 3), devices)
    train_locally = functools.partial(local_sgd, logits)
    return Task(decoded, model._replace(apply=apply), logits, train_locally, limits)


def _extracted(
    splits: dict[str, ClientData], network: Network, devices: list[Any], extract: Extract
) -> dict[str, ClientData]:
    """The splits with cached features in place of their images.

    Each of several processes extracts its own users, and the leader what it will evaluate on.
    """
    steps = network.preprocessing

    @functools.cache
    def forward() -> Forward:
        body = tuning.feature_extractor(
            network.backbone, tuning.NOTHING, steps.size, trusted=network.built_in
        )

        def apply(frozen: Any, params: Any, x: jax.Array) -> jax.Array:
            with jax.default_matmul_precision("highest"):  # The cache outlives this backend.
                return body.apply(frozen, params, steps.plain(x))

        rows = _limits(body, (steps.size, steps.size, 3), devices).examples
        if devices[0].platform == "cpu" and isinstance(network.backbone.module, VisionTransformer):
            rows = -(-rows // 4)  # Its activations are wider, and would fall out of the caches.
        return Forward(apply, body.frozen, devices, rows)

    def extracted(name: str, data: ClientData) -> ClientData:
        how = [steps.size, steps.mean, steps.std, steps.interpolation, steps.center_crop]
        identity = [data.x_digest, network.name, network.digest, how]
        images = fitted(data.x, steps.fit())
        if jax.process_count() == 1 or features.rows_missing(images, identity) == 0:
            return dataclasses.replace(data, x=extract(images, identity, forward))
        rows = data.rows
        if name == "train":
            users = np.arange(data.num_clients)
            rows = data.select(np.isin(users, hosts.own_users(users))).rows
        rows = rows if len(rows) else data.rows[:1]
        own = extract(Reindexed(images, rows), [identity, files.digest(rows.tolist())], forward)
        position = np.zeros(images.shape[0], np.int64)
        position[rows] = np.arange(len(rows))
        return dataclasses.replace(data, x=Reindexed(own, position))

    return {
        name: extracted(name, data)
        for name, data in splits.items()
        if name == "train" or hosts.leads()
    }


def members_at_once(head: Task, devices: list[Any]) -> int:
    """How many runs of a head on features fit side by side, each with the blocks of a solo run."""
    row = head.splits["train"].x.shape[1:]
    return next(n for n in _MEMBERS if _limits(head.model, row, devices, n) == head.limits)


def _limits(
    model: tuning.Model, row: tuple[int, ...], devices: list[Any], members: int = 1
) -> Limits:
    """For a model whose inputs have the shape `row`."""
    factor = 1 if devices[0].platform == "cpu" else _ACCELERATOR_FACTOR
    rows = _CPU_FEATURE_ROWS if len(row) == 1 else min(_CPU_IMAGES, _CPU_PIXELS // row[0] ** 2)
    trained = tuning.trained(model.params)
    trainable = sum(value.size for value in trained.values())
    useful = Limits(factor * _CPU_LANE_PARAMETERS // max(1, trainable), factor * rows)
    per_example = memory.activation_bytes(model.apply, model.frozen, model.params, row)
    room = memory.capacity(devices) // members
    return memory.limits(room, model.frozen, trained, per_example, useful)
