"""A config.json of transformers or timm -> the architecture that it describes."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from fedjax_dp.models import mobile, resnet, transformer
from fedjax_dp.models.hub import Entries
from fedjax_dp.models.mobile import in_eights

_MAX_DEPTH = 256
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_ACTIVATIONS = {name: name for name in ("gelu", "quick_gelu", *_TANH_GELUS)}
# Bookkeeping, initialisation, the heads that are dropped, and outputs other than the features.
_HARMLESS = (
    r"_.*|architectures|model_type|transformers_version|(torch_)?dtype|name_or_path|use_cache"
    r"|id2label|label2id|num_labels|problem_type|finetuning_task|gradient_checkpointing"
    r"|initializer_(range|factor)|layerscale_value|encoder_stride|use_mask_token|return_dict"
    r"|output_(attentions|hidden_states)|out_(features|indices)|stage_names|apply_layernorm"
    r"|reshape_hidden_states|chunk_size_feed_forward|\w+_token_id|attn_implementation"
    r"|num_classes|num_features|labels|label_(names|descriptions|offset)|pretrained_cfg"
    r"|logit_scale_init_value|projection_dim|dynamic_img_size|bn_momentum"
    r"|\w*dropout(_prob)?|drop_(path_)?rate"  # Backbones run without dropout.
    # Older versions of transformers wrote their defaults for generating text into each tower.
    r"|add_cross_attention|is_(encoder_)?decoder|tie_\w+|\w+_penalty|\w*no_repeat_ngram_size"
    r"|(max|min)_length|num_(beams|beam_groups|return_sequences)|do_sample|early_stopping"
    r"|temperature|top_[kp]|typical_p|output_scores|return_dict_in_generate|remove_invalid_values"
    r"|pruned_heads|torchscript|use_bfloat16|tf_legacy_loss"
)
_DEPTHS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}
_CHANNELS, _WIDTHS = resnet.R18.widths, resnet.BIT_R50.widths
_VIT_SIZES = {  # Width, depth and heads.
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}
_TIMM_VIT = rf"vit_({'|'.join(_VIT_SIZES)})_patch(8|14|16|32)_(224|384)"
_MOBILE = {
    "mobilenetv3_small_050": mobile.mobilenet(is_large=False, wider=0.5),
    "mobilenetv3_small_075": mobile.mobilenet(is_large=False, wider=0.75),
    "mobilenetv3_small_100": mobile.mobilenet(is_large=False, wider=1.0),
    "mobilenetv3_large_075": mobile.mobilenet(is_large=True, wider=0.75),
    "mobilenetv3_large_100": mobile.mobilenet(is_large=True, wider=1.0),
    "efficientnet_b0": mobile.efficientnet(wider=1.0, deeper=1.0),
    "efficientnet_b1": mobile.efficientnet(wider=1.0, deeper=1.1),
    "efficientnet_b2": mobile.efficientnet(wider=1.1, deeper=1.2),
    "efficientnet_b3": mobile.efficientnet(wider=1.2, deeper=1.4),
    "efficientnet_b4": mobile.efficientnet(wider=1.4, deeper=1.8),
    "efficientnet_b5": mobile.efficientnet(wider=1.6, deeper=2.2),
    "efficientnet_b6": mobile.efficientnet(wider=1.8, deeper=2.6),
    "efficientnet_b7": mobile.efficientnet(wider=2.0, deeper=3.1),
}


class Design(NamedTuple):
    """A network's shape, the image size that it is for, and a transformer's `vit.load` terms."""

    arch: (
        resnet.Architecture
        | resnet.BitArchitecture
        | mobile.Architecture
        | transformer.Architecture
    )
    side: int = 224
    family: str = ""
    grid: int = 0

    def description(self) -> dict[str, object]:
        """Leaves out defaults, so that a new field changes no digest."""
        values = dataclasses.asdict(self.arch)
        fields = dataclasses.fields(self.arch)
        return {f.name: values[f.name] for f in fields if values[f.name] != f.default}


def design(config: Entries) -> Design:
    if "architecture" in config and "model_type" not in config:
        (read, pool), options = _timm_family(config), config.section("model_args")
        config.require(global_pool=pool)
        options.require(in_chans=3, global_pool=pool, output_stride=32)
    else:
        read, options = config.choice("model_type", None, _TRANSFORMERS), config
        options.require(num_channels=3)
    described = read(options)
    options.finish(_HARMLESS)
    config.finish(_HARMLESS)
    return described


def text_tower(config: Entries) -> transformer.Text:
    """Of a config whose model_type is siglip or clip."""
    text = _tower(config, "text")
    if config.get("model_type") == "clip":
        arch = dataclasses.replace(_blocks(text, 0, 1e-5, "quick_gelu", 512, heads=8), causal=True)
        vocabulary, length, features = 49408, 77, config.size("projection_dim", 512)
    else:
        arch = _blocks(text, 0, 1e-6, "gelu_pytorch_tanh")
        vocabulary, length, features = 32000, 64, text.size("projection_size", arch.width)
        if features != _tower(config, "vision").size("hidden_size", 768):
            text.refuse("projection_size", "the vision tower's hidden_size")
    sizes = text.size("vocab_size", vocabulary), text.size("max_position_embeddings", length)
    text.finish(_HARMLESS)
    return transformer.Text(arch, *sizes, features)


def _tower(config: Entries, name: str) -> Entries:
    """Returns a tower's section. An older CLIP has two, of which upstream takes the `_dict`."""
    usual, older = f"{name}_config", f"{name}_config_dict"
    section = config.section(usual)
    has_two = older in config and config.get("model_type") == "clip"
    return config.section(older) if has_two else section


def _timm_family(config: Entries) -> tuple[Callable[[Entries], Design], str]:
    """Returns what reads the architecture's model_args, and the global_pool that it must have."""
    name = str(config.get("architecture"))
    if match := re.fullmatch(_TIMM_VIT, name):
        return functools.partial(_timm_vit, match[1], int(match[2]), int(match[3])), "token"
    if arch := _MOBILE.get(name.removeprefix("tf_")):
        described = Design(dataclasses.replace(arch, from_tensorflow=name.startswith("tf_")))
        return lambda options: described, "avg"
    if name not in _TIMM:
        names = ", ".join([*_TIMM, *_MOBILE])
        config.refuse("architecture", f"{names} or a ViT like vit_small_patch16_224")
    return _TIMM[name], "avg"


def _stages(
    config: Entries, keys: tuple[str, str], depths: tuple[int, ...], widths: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    depths, widths = config.sizes(keys[0], depths, _MAX_DEPTH), config.sizes(keys[1], widths)
    if len(depths) != len(widths):
        config.refuse(keys[0], f"as long as {keys[1]}")
    return depths, widths


def _resnet(config: Entries) -> Design:
    config.require(hidden_act="relu")
    depths, widths = _stages(config, ("depths", "hidden_sizes"), _DEPTHS[50], _WIDTHS)
    bottleneck = config.choice("layer_type", "bottleneck", {"basic": False, "bottleneck": True})
    arch = resnet.Architecture(
        depths,
        widths,
        inner=tuple(max(1, width // 4) for width in widths) if bottleneck else (),
        stem=config.size("embedding_size", 64),
        first_stride=2 if config.flag("downsample_in_first_stage", False) else 1,
        strides_early=config.flag("downsample_in_bottleneck", False) and bottleneck,
    )
    return Design(arch)


def _timm_resnet(depths: tuple[int, ...], base_width: int, config: Entries) -> Design:
    """A `base_width` of 0 stands for basic blocks."""
    depths, channels = _stages(config, ("layers", "channels"), depths, _CHANNELS)
    arch = resnet.Architecture(depths, channels)
    if base_width:
        base_width = config.size("base_width", base_width)
        inner = tuple(max(1, width * base_width // 64) for width in channels)
        arch = resnet.Architecture(depths, tuple(4 * width for width in channels), inner)
    return Design(arch)


def _bit(config: Entries) -> Design:
    config.require(layer_type="preactivation", hidden_act="relu", embedding_dynamic_padding=False)
    depths, widths = _stages(config, ("depths", "hidden_sizes"), _DEPTHS[50], _WIDTHS)
    if config.size("output_stride", 32) < 2 << len(depths):  # Later stages would be dilated.
        config.refuse("output_stride", f"at least {2 << len(depths)}")
    stem, groups = config.size("embedding_size", 64), config.size("num_groups", 32)
    arch = resnet.BitArchitecture(depths, widths, stem=stem, groups=groups)
    return _widened(config, arch, config.number("width_factor", 1, 64))


def _timm_bit(depths: tuple[int, ...], factor: float, config: Entries) -> Design:
    depths, widths = _stages(config, ("layers", "channels"), depths, _WIDTHS)
    factor = config.number("width_factor", factor, 64)
    stem = in_eights(config.size("stem_chs", 64) * factor)
    return _widened(config, resnet.BitArchitecture(depths, widths, stem=stem), factor)


def _widened(config: Entries, arch: resnet.BitArchitecture, factor: float) -> Design:
    widths = tuple(in_eights(width * factor) for width in arch.widths)
    inner = tuple(in_eights(width / 4) for width in widths)
    if any(width % arch.groups for width in (arch.stem, *widths, *inner)):
        config.refuse("num_groups", "a divisor of every width")
    return Design(dataclasses.replace(arch, widths=widths, inner=inner))


def _blocks(
    config: Entries,
    patch: int,
    eps: float,
    activation: str,
    usual_width: int = 768,
    heads: int = 12,
) -> transformer.Architecture:
    width = config.size("hidden_size", usual_width)
    heads = config.size("num_attention_heads", heads)
    activation = config.choice("hidden_act", activation, _ACTIVATIONS)
    if width % heads:
        config.refuse("num_attention_heads", "a divisor of hidden_size")
    return transformer.Architecture(
        width,
        heads,
        patch and config.side("patch_size", patch),
        config.size("num_hidden_layers", 12, _MAX_DEPTH),
        config.number("layer_norm_eps", eps),
        mlp=config.size("intermediate_size", 4 * usual_width),
        tanh_gelu=activation in _TANH_GELUS,
        quick_gelu=activation == "quick_gelu",
    )


def _vit(config: Entries) -> Design:
    arch = _blocks(config, 16, 1e-12, "gelu")
    config.require(pooler_act="tanh", pooler_output_size=arch.width)
    arch = dataclasses.replace(arch, qkv_bias=config.flag("qkv_bias", True))
    return _transformer(config, "vit", arch)


def _timm_vit(size: str, patch: int, side: int, config: Entries) -> Design:
    width, depth, heads = _VIT_SIZES[size]
    width, heads = config.size("embed_dim", width), config.size("num_heads", heads)
    if width % heads:
        config.refuse("embed_dim", "a multiple of num_heads")
    arch = transformer.Architecture(
        width,
        heads,
        config.side("patch_size", patch),
        config.size("depth", depth, _MAX_DEPTH),
        mlp=max(1, int(width * config.number("mlp_ratio", 4, 64))),
        qkv_bias=config.flag("qkv_bias", True),
        antialias=True,
    )
    return Design(arch, config.side("img_size", side), "timm_vit")


def _dinov2(config: Entries, has_registers: bool = False) -> Design:
    arch = _blocks(config, 16 if has_registers else 14, 1e-6, "gelu")
    if has_registers:
        config.require(interpolate_antialias=True, interpolate_offset=0)
        registers = config.size("num_register_tokens", 4)
        arch = dataclasses.replace(arch, registers=registers, antialias=True)
    gated = config.flag("use_swiglu_ffn", False)
    # Some configs have an intermediate_size, but upstream reads only the ratio.
    mlp = max(1, int(arch.width * config.number("mlp_ratio", 4, 64)))
    mlp = (mlp * 2 // 3 + 7) // 8 * 8 if gated else mlp
    bias = config.flag("qkv_bias", True)
    arch = dataclasses.replace(arch, mlp=mlp, qkv_bias=bias, gated=gated, layer_scale=True)
    described = _transformer(config, "dinov2", arch)
    return described._replace(side=min(described.side, 224))  # Its positions are for 518 px.


def _siglip_vision(config: Entries) -> Design:
    config.require(vision_use_head=True, num_channels=3)
    arch = _blocks(config, 16, 1e-6, "gelu_pytorch_tanh")
    return _transformer(config, "siglip", dataclasses.replace(arch, attention_pool=True))


def _clip_vision(config: Entries, projection: int) -> Design:
    arch = _blocks(config, 32, 1e-5, "quick_gelu")
    arch = dataclasses.replace(arch, pre_norm=True, projection=projection)
    return _transformer(config, "clip", arch)


def _clip_vision_alone(config: Entries) -> Design:
    """Two classes save this model_type, and only the name tells which has the projection."""
    projects = config.get("architectures") == ["CLIPVisionModelWithProjection"]
    return _clip_vision(config, config.size("projection_dim", 512) if projects else 0)


def _two_towers(config: Entries) -> Design:
    _tower(config, "text")  # `text_tower` checks it, if it is used.
    vision = _tower(config, "vision")
    vision.require(num_channels=3)
    if config.get("model_type") == "clip":
        described = _clip_vision(vision, config.size("projection_dim", 512))
    else:
        described = _siglip_vision(vision)
    vision.finish(_HARMLESS)
    return described


def _transformer(config: Entries, family: str, arch: transformer.Architecture) -> Design:
    side = config.side("image_size", 224)
    if side < arch.patch:
        config.refuse("image_size", "at least patch_size")
    return Design(arch, side, family, side // arch.patch)


_TRANSFORMERS: dict[str, Callable[[Entries], Design]] = {
    "resnet": _resnet,
    "bit": _bit,
    "vit": _vit,
    "dinov2": _dinov2,
    "dinov2_with_registers": functools.partial(_dinov2, has_registers=True),
    "clip": _two_towers,
    "clip_vision_model": _clip_vision_alone,
    "siglip": _two_towers,
    "siglip_vision_model": _siglip_vision,
}
_TIMM: dict[str, Callable[[Entries], Design]] = {
    "resnet18": functools.partial(_timm_resnet, (2, 2, 2, 2), 0),
    "resnet34": functools.partial(_timm_resnet, (3, 4, 6, 3), 0),
    "resnet26": functools.partial(_timm_resnet, (2, 2, 2, 2), 64),
    **{f"resnet{n}": functools.partial(_timm_resnet, _DEPTHS[n], 64) for n in _DEPTHS},
    **{f"wide_resnet{n}_2": functools.partial(_timm_resnet, _DEPTHS[n], 128) for n in (50, 101)},
    **{
        f"resnetv2_{n}x{factor}_bit": functools.partial(_timm_bit, _DEPTHS[n], factor)
        for n, factor in ((50, 1), (50, 3), (101, 1), (101, 3), (152, 2), (152, 4))
    },
}
