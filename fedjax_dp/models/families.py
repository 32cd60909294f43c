"""A config.json of transformers or timm -> the architecture that it describes."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fedjax_dp.errors import log
from fedjax_dp.models import bit, resnet, transformer, vit
from fedjax_dp.models.backbone import Loaded, Options
from fedjax_dp.models.entries import Entries

_MAX_DEPTH = 256
_TANH_GELU = {"gelu": False, "gelu_pytorch_tanh": True, "gelu_new": True, "gelu_fast": True}
_DROPOUTS = (
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "attention_dropout"),
    *("drop_path_rate", "drop_rate"),
)
# Bookkeeping, initialisation, the heads that are dropped, and outputs other than the features.
_HARMLESS = (
    r"_.*|architectures|model_type|transformers_version|(torch_)?dtype|name_or_path|use_cache"
    r"|id2label|label2id|num_labels|problem_type|finetuning_task|gradient_checkpointing"
    r"|initializer_(range|factor)|layerscale_value|encoder_stride|use_mask_token|return_dict"
    r"|output_(attentions|hidden_states)|out_(features|indices)|stage_names|apply_layernorm"
    r"|reshape_hidden_states|chunk_size_feed_forward|\w+_token_id|attn_implementation"
    r"|num_classes|num_features|labels|label_(names|descriptions|offset)|pretrained_cfg"
)
_DEPTHS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}
_CHANNELS = (64, 128, 256, 512)


class Design(NamedTuple):
    """`side` is the image size that the config names, where the processor's does not say."""

    arch: resnet.Architecture | bit.Architecture | transformer.Architecture
    load: Callable[[Path, Options], Loaded]
    side: int = 224

    def description(self) -> dict[str, object]:
        """Leaves out defaults, so that a new field changes no digest."""
        values = dataclasses.asdict(self.arch)
        fields = dataclasses.fields(self.arch)
        return {f.name: values[f.name] for f in fields if values[f.name] != f.default}


def design(config: Entries) -> Design:
    if "architecture" in config and "model_type" not in config:
        config.require(global_pool="avg")
        read, options = config.choice("architecture", None, _TIMM), config.section("model_args")
        options.require(in_chans=3, global_pool="avg", output_stride=32)
    else:
        read, options = config.choice("model_type", None, _TRANSFORMERS), config
        options.require(num_channels=3)
    found = read(options)
    _finish(options)
    config.finish(_HARMLESS)
    return found


def text_tower(config: Entries) -> transformer.Text:
    """Of a config whose model_type is siglip."""
    text = config.section("text_config")
    arch = _siglip_blocks(text, patch=0)
    found = transformer.Text(
        arch,
        text.size("vocab_size", 32000),
        text.size("max_position_embeddings", 64),
        text.size("projection_size", arch.width),
    )
    _finish(text)
    return found


def _finish(config: Entries) -> None:
    for key in _DROPOUTS:
        if config.get(key):
            log.warning("%s: %s is not applied. Backbones run without dropout.", config.where, key)
    config.finish(_HARMLESS)


def _stages(
    config: Entries, keys: tuple[str, str], depths: tuple[int, ...], widths: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    depths, widths = config.sizes(keys[0], depths, _MAX_DEPTH), config.sizes(keys[1], widths)
    if len(depths) != len(widths):
        config.refuse(keys[0], f"as long as {keys[1]}")
    return depths, widths


def _resnet(config: Entries) -> Design:
    config.require(hidden_act="relu")
    depths, widths = _stages(config, ("depths", "hidden_sizes"), _DEPTHS[50], bit.R50.widths)
    bottleneck = config.choice("layer_type", "bottleneck", {"basic": False, "bottleneck": True})
    arch = resnet.Architecture(
        depths,
        widths,
        inner=tuple(max(1, width // 4) for width in widths) if bottleneck else (),
        stem=config.size("embedding_size", 64),
        first_stride=2 if config.flag("downsample_in_first_stage", False) else 1,
        strides_early=config.flag("downsample_in_bottleneck", False) and bottleneck,
    )
    return Design(arch, functools.partial(resnet.load, arch=arch))


def _timm_resnet(depths: tuple[int, ...], base_width: int, config: Entries) -> Design:
    """A `base_width` of 0 stands for basic blocks."""
    depths, channels = _stages(config, ("layers", "channels"), depths, _CHANNELS)
    arch = resnet.Architecture(depths, channels)
    if base_width:
        base_width = config.size("base_width", base_width)
        inner = tuple(max(1, each * base_width // 64) for each in channels)
        arch = resnet.Architecture(depths, tuple(4 * each for each in channels), inner)
    return Design(arch, functools.partial(resnet.load, arch=arch))


def _bit(config: Entries) -> Design:
    config.require(layer_type="preactivation", hidden_act="relu", embedding_dynamic_padding=False)
    depths, widths = _stages(config, ("depths", "hidden_sizes"), _DEPTHS[50], bit.R50.widths)
    if config.size("output_stride", 32) < 2 << len(depths):  # Later stages would be dilated.
        config.refuse("output_stride", f"at least {2 << len(depths)}")
    factor, stem = config.number("width_factor", 1, 64), config.size("embedding_size", 64)
    return _bit_design(config, depths, widths, factor, stem, config.size("num_groups", 32))


def _timm_bit(depths: tuple[int, ...], factor: float, config: Entries) -> Design:
    depths, widths = _stages(config, ("layers", "channels"), depths, bit.R50.widths)
    factor = config.number("width_factor", factor, 64)
    stem = _in_eights(config.size("stem_chs", 64) * factor)
    return _bit_design(config, depths, widths, factor, stem, 32)


def _bit_design(
    config: Entries,
    depths: tuple[int, ...],
    widths: tuple[int, ...],
    factor: float,
    stem: int,
    groups: int,
) -> Design:
    widths = tuple(_in_eights(width * factor) for width in widths)
    inner = tuple(_in_eights(width / 4) for width in widths)
    if any(width % groups for width in (stem, *widths, *inner)):
        config.refuse("num_groups", "a divisor of every width")
    arch = bit.Architecture(depths, widths, inner, stem, groups)
    return Design(arch, functools.partial(bit.load, arch=arch))


def _in_eights(width: float) -> int:
    """The nearest multiple of 8, or the next if that is over a tenth too low."""
    nearest = max(8, int(width + 4) // 8 * 8)
    return nearest + 8 * (nearest < 0.9 * width)


def _blocks(config: Entries, patch: int, eps: float, activation: str) -> transformer.Architecture:
    width, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    if width % heads:
        config.refuse("num_attention_heads", "a divisor of hidden_size")
    return transformer.Architecture(
        width,
        heads,
        patch and config.side("patch_size", patch),
        config.size("num_hidden_layers", 12, _MAX_DEPTH),
        config.number("layer_norm_eps", eps),
        config.choice("hidden_act", activation, _TANH_GELU),
    )


def _vit(config: Entries) -> Design:
    arch = _blocks(config, 16, 1e-12, "gelu")
    config.require(pooler_act="tanh", pooler_output_size=arch.width)
    mlp, bias = config.size("intermediate_size", 3072), config.flag("qkv_bias", True)
    return _transformer(config, vit.load_vit, dataclasses.replace(arch, mlp=mlp, qkv_bias=bias))


def _dinov2(config: Entries) -> Design:
    arch, gated = _blocks(config, 14, 1e-6, "gelu"), config.flag("use_swiglu_ffn", False)
    config.get("intermediate_size")  # Some configs have it, but upstream reads only the ratio.
    mlp = max(1, int(arch.width * config.number("mlp_ratio", 4, 64)))
    mlp = (mlp * 2 // 3 + 7) // 8 * 8 if gated else mlp
    bias = config.flag("qkv_bias", True)
    arch = dataclasses.replace(arch, mlp=mlp, qkv_bias=bias, gated=gated, layer_scale=True)
    found = _transformer(config, vit.load_dinov2, arch)
    return found._replace(side=min(found.side, 224))  # Its positions are for 518 px.


def _siglip_blocks(config: Entries, patch: int) -> transformer.Architecture:
    arch = _blocks(config, patch, 1e-6, "gelu_pytorch_tanh")
    return dataclasses.replace(arch, mlp=config.size("intermediate_size", 3072))


def _siglip_vision(config: Entries) -> Design:
    config.require(vision_use_head=True, num_channels=3)
    arch = dataclasses.replace(_siglip_blocks(config, 16), attention_pool=True)
    return _transformer(config, vit.load_siglip, arch)


def _siglip(config: Entries) -> Design:
    config.get("text_config")  # `text_tower` checks it, if it is used.
    vision = config.section("vision_config")
    found = _siglip_vision(vision)
    _finish(vision)
    return found


def _transformer(
    config: Entries, load: Callable[..., Loaded], arch: transformer.Architecture
) -> Design:
    side = config.side("image_size", 224)
    if side < arch.patch:
        config.refuse("image_size", "at least patch_size")
    return Design(arch, functools.partial(load, arch=arch, grid=side // arch.patch), side)


_TRANSFORMERS: dict[str, Callable[[Entries], Design]] = {
    "resnet": _resnet,
    "bit": _bit,
    "vit": _vit,
    "dinov2": _dinov2,
    "siglip": _siglip,
    "siglip_vision_model": _siglip_vision,
}
_TIMM: dict[str, Callable[[Entries], Design]] = {
    "resnet18": functools.partial(_timm_resnet, (2, 2, 2, 2), 0),
    "resnet34": functools.partial(_timm_resnet, (3, 4, 6, 3), 0),
    "resnet26": functools.partial(_timm_resnet, (2, 2, 2, 2), 64),
    **{f"resnet{n}": functools.partial(_timm_resnet, each, 64) for n, each in _DEPTHS.items()},
    **{f"wide_resnet{n}_2": functools.partial(_timm_resnet, _DEPTHS[n], 128) for n in (50, 101)},
    **{
        f"resnetv2_{n}x{factor}_bit": functools.partial(_timm_bit, _DEPTHS[n], factor)
        for n, factor in ((50, 1), (50, 3), (101, 1), (101, 3), (152, 2), (152, 4))
    },
}
