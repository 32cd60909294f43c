"""The model settings -> a loaded backbone, and how it is used."""

import dataclasses
from typing import NamedTuple

from fedjax_dp.config.schema import AugmentConfig, ModelConfig
from fedjax_dp.data.preprocess import Preprocessing
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.errors import InputError
from fedjax_dp.models import registry, tuning
from fedjax_dp.models.backbone import Backbone, Options
from fedjax_dp.plugins import Code


class Network(NamedTuple):
    """A loaded backbone and how it is used.

    Attributes:
        name: the built-in backbone's, or a digest of what the user's own computes.
        digest: of its weights.
        trainable: a regular expression for the paths of the parameters that are trained.
        code: of a backbone of the user's own.
    """

    name: str
    backbone: Backbone
    digest: str
    trainable: str
    preprocessing: Preprocessing
    dtype: str
    code: Code | None = None

    @property
    def runs_once(self) -> bool:
        """Whether an image's features stay the same throughout training."""
        return self.trainable == tuning.NOTHING and not self.preprocessing.augments

    def as_pretrained(self) -> "Network":
        """With nothing trained and no augmentation, and in float32 as the feature cache is."""
        plain = dataclasses.replace(self.preprocessing, crop=False, flip="none")
        return self._replace(trainable=tuning.NOTHING, preprocessing=plain, dtype="float32")

    def body(self) -> tuning.Model:
        """Normalised images -> features."""
        size, trusted = self.preprocessing.size, self.code is None
        return tuning.feature_extractor(self.backbone, self.trainable, size, self.dtype, trusted)


def load_network(
    model: ModelConfig,
    augment: AugmentConfig,
    hardware: Hardware,
    remat: bool = False,
    own: str | Backbone | None = None,
) -> Network | None:
    """None for `model.backbone=none`. `own` takes the place of `model.backbone`."""
    if model.backbone == "none":
        return None
    if model.backbone == "custom" and own is None:
        raise InputError(
            "model.backbone=custom needs train(config, workdir, backbone=Backbone(...))."
        )
    size, source = model.image_size, own or model.backbone
    options = Options(size, model.tune, model.lora_rank, model.pre_logits, hardware.is_cpu, remat)
    backbone, digest = registry.load_backbone(source, model.weights, options)
    code = None if model.backbone in registry.BACKBONES else registry.code(source, backbone, size)
    center_crop = backbone.center_crop if model.resize == "auto" else model.resize == "center_crop"
    mean, std = (tuple(map(float, values)) for values in (backbone.mean, backbone.std))
    preprocessing = Preprocessing(
        size, mean, std, backbone.interpolation, center_crop, augment.crop, augment.flip
    )
    trainable = tuning.trainable_pattern(backbone, model.tune, model.trainable)
    name, dtype = (
        code.lowered if code else model.backbone,
        "float32" if model.tune == "head" else model.dtype,
    )
    return Network(name, backbone, digest, trainable, preprocessing, dtype, code)
