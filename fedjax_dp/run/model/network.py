"""The model settings -> a loaded backbone, and how it is used."""

import dataclasses
import functools
import os
import re
from typing import NamedTuple

import jax

from fedjax_dp.config.schema import AugmentConfig, ModelConfig
from fedjax_dp.data.preprocess import Preprocessing
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.errors import InputError, log
from fedjax_dp.models import registry, tuning
from fedjax_dp.models.backbone import Backbone, Layered, Options, blank_images, cut
from fedjax_dp.plugins import Code

ELSEWHERE = "./pretrained"  # In a model file, this stands for any local file or folder.
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Network(NamedTuple):
    """A loaded backbone and how it is used.

    Attributes:
        name: the built-in backbone's, "checkpoint", or a digest of what the user's own computes.
        digest: of its weights. A checkpoint's also covers its architecture and preprocessing.
        trainable: a regular expression for the paths of the parameters that are trained.
        dtype: what its products compute in.
        code: of a backbone of the user's own.
        on_cpu: whether it takes the CPU's forms of convolution and pooling.
        layers: the numbers of those whose features it gives, end to end. A head reads one.
    """

    name: str
    backbone: Backbone
    digest: str
    trainable: str
    preprocessing: Preprocessing
    dtype: str
    code: Code | None = None
    on_cpu: bool = False
    layers: tuple[int, ...] = (1,)

    @property
    def depth(self) -> int:
        """The number of its last layer. A backbone of the user's own has only that."""
        module = self.backbone.module
        return module.depth if isinstance(module, Layered) else 1

    @property
    def layer(self) -> int | str:
        """The value of `model.layer` that names where it is cut."""
        return "last" if self.layers[-1] == self.depth else self.layers[-1]

    def at(self, layer: int | str | None) -> "Network":
        """Returns the network for a value of `model.layer`. For `auto`, it is whole."""
        number = layer if isinstance(layer, int) else self.depth
        if number > self.depth:
            raise InputError(
                f"model.layer is {number}, and this backbone's last layer is number {self.depth}."
            )
        return self._replace(layers=(number,))

    def used(self) -> Backbone:
        """Returns the backbone as far as it is computed."""
        if self.layers == (self.depth,):
            return self.backbone
        return cut(self.backbone, self.layers, self.preprocessing.size)

    def widths(self) -> list[int]:
        """Counts the features of each of its `layers`."""
        backbone = self.used()
        method = "by_layer" if isinstance(backbone.module, Layered) else None
        apply = functools.partial(backbone.module.apply, method=method)
        shapes = jax.eval_shape(apply, backbone.variables, blank_images(self.preprocessing.size))
        return [features.shape[-1] for features in jax.tree.leaves(shapes)]

    @property
    def runs_once(self) -> bool:
        """Whether an image's features stay the same throughout training."""
        return self.trainable == tuning.NOTHING and not self.preprocessing.augments

    @property
    def row(self) -> tuple[int, ...]:
        """The shape of one preprocessed image."""
        return self.preprocessing.size, self.preprocessing.size, 3

    def as_pretrained(self) -> "Network":
        """Returns the network that fills the feature cache: nothing trained, nothing augmented."""
        plain = dataclasses.replace(self.preprocessing, crop=False, flip="none")
        return self._replace(trainable=tuning.NOTHING, preprocessing=plain)

    def body(self) -> tuning.Model:
        """Normalised images -> features."""
        size, trusted = self.preprocessing.size, self.code is None
        return tuning.feature_extractor(
            self.used(), self.trainable, size, self.dtype, trusted, self.on_cpu
        )


def portable(model: ModelConfig) -> ModelConfig:
    """Returns the settings as a model file keeps them: with no path, and naming no code to run."""

    def place(text: str) -> str:
        is_local = os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111
        return text if _HUB_ID.fullmatch(text) and not is_local else ELSEWHERE

    backbone, weights = model.backbone_name, model.weights and place(model.weights)
    if backbone == "checkpoint":
        backbone = place(model.backbone)
    elif backbone == "custom" and weights:  # Its own code may take anything for a path.
        weights = ELSEWHERE
    elif backbone == "none":
        weights = ""
    return dataclasses.replace(
        model, backbone=backbone, weights=weights, start="", start_is_public=False
    )


def load_network(
    model: ModelConfig,
    augment: AugmentConfig,
    hardware: Hardware,
    remat: bool = False,
    own: str | Backbone | None = None,
    trained_on: str = "",
) -> Network | None:
    """Loads the backbone that the settings name.

    Args:
        model, augment, hardware, remat: how it is set up.
        own: takes the place of `model.backbone`.
        trained_on: the digest in a model file, whose preprocessing is to be kept.

    Returns:
        The network, or None for `model.backbone=none`.
    """
    if model.backbone == "none":
        return None
    if model.backbone == "custom" and own is None:
        raise InputError(
            "model.backbone=custom needs train(config, workdir, backbone=Backbone(...))."
        )
    size, source = model.image_size, own or model.backbone
    tune = "lora" if model.has_lora else model.tune  # Both kinds have the same adapters.
    options = Options(size, tune, model.lora_rank, model.pre_logits, hardware.is_cpu, remat)
    backbone, digest = registry.load_backbone(source, model.weights, options, trained_on=trained_on)
    is_own = model.backbone_name == "custom"
    code = registry.code(source, backbone, size) if is_own else None
    center_crop = backbone.center_crop if model.resize == "auto" else model.resize == "center_crop"
    mean, std = (tuple(map(float, values)) for values in (backbone.mean, backbone.std))
    how = backbone.interpolation, center_crop, augment.crop, augment.flip, backbone.crop_share
    preprocessing = Preprocessing(size, mean, std, *how)
    name = code.lowered if code else model.backbone_name
    dtype = model.dtype
    if dtype != "float32" and not hardware.has_bfloat16_units:
        log.info("This CPU has no bfloat16 units, so float32 is faster and is used instead.")
        dtype = "float32"
    parts = name, backbone, digest, tuning.NOTHING, preprocessing, dtype, code, hardware.is_cpu
    network = Network(*parts).at(model.layer)
    trainable = tuning.trainable_pattern(network.used(), model.tune, model.trainable)
    return network._replace(trainable=trainable)
