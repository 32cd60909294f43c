"""Pairs a model with the data in the form that it takes: features for a head, or images."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

import jax
import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Params
from fedjax_dp.data.columns import Column, Joined, Reindexed, fitted
from fedjax_dp.data.dataset import Dataset
from fedjax_dp.data.pixels import cached
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import hosts, memory
from fedjax_dp.engine.forward import Forward
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.engine.packing import Limits
from fedjax_dp.methods.method import Workload
from fedjax_dp.models import rewriting, tuning
from fedjax_dp.models.transformer import VisionTransformer
from fedjax_dp.run.model import features
from fedjax_dp.run.model.network import Network

Splits = dict[str, ClientData]
Extract = Callable[[Column, Mapping[int, object], features.BuildExtractor], dict[int, np.ndarray]]

_MEMBERS = (12, 6, 3, 1)
_MOST_LOGITS = 2**23  # In one batch that is scored.


def feature_width(dataset: Dataset, network: Network | None) -> int:
    if network:
        return sum(network.widths())
    return next(iter(dataset.splits.values())).x.shape[1]


def on_features(dataset: Dataset, width: int, whitens: bool = False) -> Workload:
    """Builds a linear head on `width` features."""
    model = tuning.linear_head(width, len(dataset.class_names), whitens)

    def logits(frozen: Params, params: Params, x: jax.Array, keys: jax.Array) -> jax.Array:
        return model.apply(frozen, params, x)

    y = _largest_user(dataset.splits["train"], dataset.splits["train"].y)
    return Workload(model, logits, (width,), jax.ShapeDtypeStruct((y.shape[0], width), "f4"), y)


def on_images(dataset: Dataset, network: Network, whitens: bool = False) -> Workload:
    """Builds the backbone with a linear head, on images as they are decoded."""
    steps, train = network.preprocessing, decoded(dataset.splits, network)["train"]
    model = tuning.classifier(network.body(), steps.size, len(dataset.class_names), whitens)

    def logits(frozen: Params, params: Params, x: jax.Array, keys: jax.Array) -> jax.Array:
        return model.apply(frozen, params, steps.augmented(x, keys))

    x, y = _largest_user(train, train.x), _largest_user(train, train.y)
    return Workload(preprocessing_first(model, network), logits, network.row, x, y)


def preprocessing_first(model: tuning.Model, network: Network) -> tuning.Model:
    """Makes a model of normalised images take them as they are decoded."""

    def apply(frozen: Params, params: Params, x: jax.Array) -> jax.Array:
        return model.apply(frozen, params, network.preprocessing.plain(x))

    return model._replace(apply=apply)


def _largest_user(users: ClientData, column: Column) -> jax.ShapeDtypeStruct:
    row = column[users.rows[:1]]
    return jax.ShapeDtypeStruct((int(users.sizes.max()), *row.shape[1:]), row.dtype)


def decoded(splits: Splits, network: Network | None) -> Splits:
    """Has the splits' image files decoded at the size that the network takes."""
    if network is None:
        return splits
    fit = network.preprocessing.fit
    return {
        name: dataclasses.replace(data, x=fitted(data.x, fit(training=name == "train")))
        for name, data in splits.items()
    }


def decoded_once(splits: Splits, network: Network | None) -> Splits:
    """The same with the pixel cache, for images that are read in round after round."""
    return {
        name: data if name == "test" else dataclasses.replace(data, x=cached(data.x, data.x_digest))
        for name, data in decoded(splits, network).items()
    }


def forward(model: tuning.Model, row: tuple[int, ...], hardware: Hardware, count: int) -> Forward:
    """Prepares to score about `count` inputs. Without gradients, a useful batch always fits."""
    rows = min(hardware.useful_limits(row, 0).examples, -(-count // len(hardware.devices)))
    rows = min(rows, _MOST_LOGITS // len(model.params["head/bias"]))
    return Forward(model.apply, model.frozen, hardware, max(1, rows))


def training_limits(workload: Workload, hardware: Hardware, members: int = 1) -> Limits:
    """What a device can train at once, with so many members side by side."""
    (frozen, params, apply), trained = workload.model, tuning.trained(workload.model.params)
    per_example = memory.activation_bytes(apply, frozen, params, workload.row)
    count = sum(value.size for value in trained.values())
    useful = hardware.useful_limits(workload.row, count, per_example)
    if hardware.is_cpu and not workload.on_features:
        useful = useful._replace(users=rewriting.useful_lanes(frozen, trained, useful.users))
    return memory.limits(hardware.capacity // members, frozen, trained, per_example, useful)


def members_at_once(head: Workload, hardware: Hardware) -> int:
    """How many runs of a head on features fit side by side, each with the blocks of a solo run."""
    alone = training_limits(head, hardware)
    return next(n for n in _MEMBERS if training_limits(head, hardware, n) == alone)


def extractor(network: Network, hardware: Hardware) -> Forward:
    """Images -> the features that the cache holds."""
    body, steps = network.body(), network.preprocessing

    def apply(frozen: Params, params: Params, x: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):  # The cache outlives this backend.
            return body.apply(frozen, params, steps.plain(x))

    rows = hardware.useful_limits((steps.size, steps.size, 3), 0).examples
    if hardware.is_cpu and isinstance(network.backbone.module, VisionTransformer):
        rows = -(-rows // 2)  # Its activations are wider, and would fall out of the caches.
    return Forward(apply, body.frozen, hardware, rows)


def feature_identity(images_digest: str, network: Network, layer: int) -> list[object]:
    """All that one layer's features of some images depend on."""
    steps = network.preprocessing
    how = [steps.size, steps.mean, steps.std, steps.interpolation, steps.center_crop]
    how += [] if network.dtype == "float32" else [network.dtype]
    how += [] if layer == network.depth else [layer]
    return [images_digest, network.name, network.digest, how]


class FeatureCache:
    """Gives the pretrained network's features, and extracts those that the cache lacks.

    Args:
        network: its `layers` are the ones that are given, end to end.
        spare: layers that a later run may want. Any pass over the images extracts them too.
        extract: takes the place of `cached_features`.
    """

    def __init__(
        self,
        network: Network,
        hardware: Hardware,
        spare: Collection[int] = (),
        extract: Extract = features.cached_features,
    ) -> None:
        self._network, self._spare, self._extract = network.as_pretrained(), spare, extract

        @functools.cache
        def built(layers: tuple[int, ...]) -> features.Extractor:
            cut = self._network._replace(layers=layers)
            return features.Extractor(extractor(cut, hardware), cut.widths())

        self._extractor = built

    def of_images(self, images: Column, digest: str) -> Column:
        wanted = self._network.layers
        layers = {*wanted, *self._spare}
        if len(layers) > len(wanted) and self._has(images, digest):  # Looking reads all the rows.
            layers = set(wanted)
        identities = {layer: feature_identity(digest, self._network, layer) for layer in layers}
        found = self._extract(images, identities, self._extractor)
        return Joined([found[layer] for layer in wanted]) if len(wanted) > 1 else found[wanted[0]]

    def of_splits(self, splits: Splits) -> Splits:
        """Replaces the splits' images with their features.

        Each of several processes extracts its own users, and the leader what it will evaluate on.
        """
        wanted = [name for name in splits if name == "train" or hosts.leads()]
        return {name: self._of_split(splits[name], name == "train") for name in wanted}

    def _of_split(self, data: ClientData, is_shared: bool) -> ClientData:
        images = fitted(data.x, self._network.preprocessing.fit())
        if jax.process_count() == 1 or self._has(images, data.x_digest):
            return dataclasses.replace(data, x=self.of_images(images, data.x_digest))
        rows = data.select(hosts.owns(data.ids)).rows if is_shared else data.rows
        rows = rows if len(rows) else data.rows[:1]
        own = self.of_images(Reindexed(images, rows), files.digest([data.x_digest, rows.tolist()]))
        position = np.zeros(images.shape[0], np.int64)
        position[rows] = np.arange(len(rows))
        return dataclasses.replace(data, x=Reindexed(own, position))

    def _has(self, images: Column, digest: str) -> bool:
        identities = (feature_identity(digest, self._network, n) for n in self._network.layers)
        return not any(features.rows_missing(images, identity) for identity in identities)
