"""Refuses settings that are each valid but do not go together. A method adds checks of its own."""

import importlib.util

from fedjax_dp import files
from fedjax_dp.config.schema import Config
from fedjax_dp.errors import InputError


def check_combination(config: Config) -> None:
    model, server, engine = config.model, config.server, config.engine
    for location in (config.data.path, model.weights, model.start, config.head.public_data):
        files.user_path(location)  # Refuses a URL before any long work.
    if model.backbone == "none" and model.tune != "head":
        raise InputError(f"model.tune={model.tune} needs a backbone. Set model.tune=head.")
    if model.backbone == "none" and config.augment.enabled:
        raise InputError("Features cannot be cropped or flipped. Turn off the augment settings.")
    if model.has_lora and model.backbone_name not in ("vit_b16", "dinov2_s", "checkpoint"):
        raise InputError(
            f"model.tune={model.tune} needs a transformer: model.backbone=vit_b16 or dinov2_s, or "
            "the hub id or folder of a ViT, DINOv2, SigLIP or CLIP."
        )
    if isinstance(model.layer, int) and model.backbone_name in ("none", "custom"):
        raise InputError(
            "model.layer numbers the layers of built-in backbones and checkpoints. Leave it unset, "
            "and have your own backbone or features come from the layer that you want."
        )
    if isinstance(model.layer, int) and config.head.prompt:
        raise InputError("head.prompt compares the class names with model.layer=last. Set that.")
    if (model.tune == "custom") != bool(model.trainable):
        raise InputError("model.tune=custom and model.trainable go together. Set both or neither.")
    if model.start_is_public and not model.start:
        raise InputError("model.start_is_public speaks of model.start, which is empty. Set it.")
    if config.tensorboard and not importlib.util.find_spec("tensorboardX"):
        raise InputError("tensorboard=true needs an extra: pip install tensorboardX.")
    lacks_coordinator = engine.num_processes > 1 and not engine.coordinator
    if lacks_coordinator or engine.process_id >= engine.num_processes:
        raise InputError(
            "Several processes need engine.coordinator=HOST:PORT, engine.num_processes, and an "
            "engine.process_id below that."
        )
    if engine.coordinator and engine.num_devices:
        raise InputError("Several processes use all of their devices. Set engine.num_devices=0.")
    if engine.remat and model.backbone_name == "custom":
        raise InputError("engine.remat is for built-in backbones. Use flax.linen.remat in yours.")
    if config.privacy.trust != "central" and config.privacy.noise != "independent":
        raise InputError(
            f"privacy.noise={config.privacy.noise} needs a server that keeps earlier rounds' "
            f"noise secret, and privacy.trust={config.privacy.trust} trusts none. Change one."
        )
    if server.warmup_rounds > config.rounds:
        raise InputError(f"server.warmup_rounds is over the {config.rounds} rounds. Lower it.")
    if server.momentum and server.optimizer != "sgd":
        raise InputError(f"server.momentum is for sgd, not {server.optimizer}. See server.beta1.")
    if server.eps_placement != "corrected" and server.optimizer in ("yogi", "adagrad"):
        raise InputError("server.eps_placement=uncorrected is for adam. Set it to corrected.")
