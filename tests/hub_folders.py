"""Writes tiny checkpoints with random weights, in the layouts of the Hugging Face hub."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

from fedjax_dp.models import backbone, checkpoints, families, hub, mobile

BLOCKS = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
VISION = BLOCKS | {"intermediate_size": 12, "image_size": 8, "patch_size": 4}
MLP = {"mlp.fc1.": (12, 8), "mlp.fc2.": (8, 12)}
WORDS = ("</s>", "<unk>", "a", "photo", "of", "blue", "green", "red", "sky")


def write(folder, config, shapes, processor=None, by_fan_in=False):
    """`shapes` is by key. A key that ends in a dot stands for a weight and its bias.

    `by_fan_in` scales the kernels so that a deep network's activations stay near 1, and shrinks the
    offsets, which would drown its input.
    """
    rng, tensors = np.random.default_rng(0), {}
    for key, shape in shapes.items():
        parts = {f"{key}weight": shape, f"{key}bias": shape[:1]} if key[-1] == "." else {key: shape}
        for name, each in parts.items():
            near_one = name.endswith(("weight", "var", "lambda1")) and len(each) == 1
            tensors[name] = np.float32(near_one + rng.uniform(-0.5, 0.5, each))
            if by_fan_in and len(each) > 1:
                tensors[name] *= np.float32(24 / np.prod(each[1:])) ** 0.5
            elif by_fan_in and not near_one:
                tensors[name] /= 10
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    if processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def edit(file, changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def under(prefix, shapes):
    return {prefix + key: shape for key, shape in shapes.items()}


def resnet(folder):
    """timm's, of two bottlenecks."""
    config = {
        "architecture": "resnet50",
        "model_args": {"layers": [1, 1], "channels": [2, 4]},
        "pretrained_cfg": {"input_size": [3, 8, 8], "crop_pct": 0.75, "std": [0.2, 0.3, 0.4]},
    }
    layers = [("conv1", "bn1", 64, 3, 7)]
    for block, inputs, inner in (("layer1.0.", 64, 2), ("layer2.0.", 8, 4)):
        layers += [
            (f"{block}conv1", f"{block}bn1", inner, inputs, 1),
            (f"{block}conv2", f"{block}bn2", inner, inner, 3),
            (f"{block}conv3", f"{block}bn3", 4 * inner, inner, 1),
            (f"{block}downsample.0", f"{block}downsample.1", 4 * inner, inputs, 1),
        ]
    shapes = {"fc.": (5, 16)}
    for conv, norm, outputs, inputs, size in layers:
        shapes[f"{conv}.weight"] = (outputs, inputs, size, size)
        shapes |= {f"{norm}.{end}": (outputs,) for end in ("", "running_mean", "running_var")}
    return write(folder, config, shapes)


def bit(folder):
    """timm's, of one block."""
    config = {
        "architecture": "resnetv2_50x3_bit",
        "model_args": {"layers": [1], "channels": [128], "stem_chs": 32},
        "pretrained_cfg": {"input_size": [3, 8, 8], "crop_pct": 1.0, "interpolation": "bilinear"},
    }
    block = {f"norm{i}.": (96,) for i in (1, 2, 3)}
    block |= {"conv1.weight": (96, 96, 1, 1), "conv2.weight": (96, 96, 3, 3)}
    block |= dict.fromkeys(("conv3.weight", "downsample.conv.weight"), (384, 96, 1, 1))
    shapes = {"stem.conv.weight": (96, 3, 7, 7), "norm.": (384,)}
    return write(folder, config, shapes | under("stages.0.blocks.0.", block))


def mobilenet(folder):
    """timm's smallest MobileNetV3. It takes its tensors' names and shapes from our module."""
    name, shapes = "mobilenetv3_small_050", {}
    arch = families.design(hub.Entries({"architecture": name}, "")).arch
    for path, shape in backbone.variable_shapes(mobile.MobileNet(arch), 8).items():
        key = checkpoints.key_of(path, mobile.keys(arch))
        shapes[key] = (shape[3], shape[2], *shape[:2]) if len(shape) == 4 else shape
    config = {"architecture": name, "pretrained_cfg": {"input_size": [3, 8, 8]}}
    return write(folder, config, shapes, by_fan_in=True)


def _with_class_token(block):
    attention = ("attention.query.", "attention.key.", "attention.value.", "output.dense.")
    block |= under("attention.", dict.fromkeys(attention, (8, 8)))
    return under("encoder.layer.0.", block) | {
        "embeddings.cls_token": (1, 1, 8),
        "embeddings.position_embeddings": (1, 5, 8),
        "embeddings.patch_embeddings.projection.": (8, 3, 4, 4),
        "layernorm.": (8,),
    }


def vit(folder):
    block = {"layernorm_before.": (8,), "layernorm_after.": (8,)}
    block |= {"intermediate.dense.": (12, 8), "output.dense.": (8, 12)}
    return write(folder, VISION | {"model_type": "vit"}, _with_class_token(block), {"size": 8})


def vit_of_two_blocks(folder):
    edit(vit(folder) / "config.json", {"num_hidden_layers": 2})
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors |= {key.replace("layer.0.", "layer.1."): x.copy() for key, x in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def timm_vit(folder):
    config = {
        "architecture": "vit_small_patch16_224",
        "global_pool": "token",
        "model_args": {"embed_dim": 8, "depth": 1, "num_heads": 2, "patch_size": 4, "img_size": 8},
        "pretrained_cfg": {"input_size": [3, 8, 8], "crop_pct": 0.9, "classifier": "head"},
    }
    block = {"norm1.": (8,), "norm2.": (8,), "attn.qkv.": (24, 8), "attn.proj.": (8, 8)}
    block |= {"mlp.fc1.": (32, 8), "mlp.fc2.": (8, 32)}
    shapes = {"cls_token": (1, 1, 8), "pos_embed": (1, 5, 8), "patch_embed.proj.": (8, 3, 4, 4)}
    shapes |= {"norm.": (8,), "head.": (5, 8)}
    return write(folder, config, shapes | under("blocks.0.", block))


def dinov2(folder, registers=0):
    """With SwiGLU, as the largest has."""
    block = dict.fromkeys(
        ("norm1.", "norm2.", "layer_scale1.lambda1", "layer_scale2.lambda1"), (8,)
    )
    block |= {"mlp.weights_in.": (48, 8), "mlp.weights_out.": (8, 24)}
    config = VISION | {"model_type": "dinov2", "use_swiglu_ffn": True}
    processor = {"size": {"shortest_edge": 10}, "crop_size": 8}
    shapes = _with_class_token(block)
    if registers:
        config |= {"model_type": "dinov2_with_registers", "num_register_tokens": registers}
        shapes["embeddings.register_tokens"] = (1, registers, 8)
    return write(folder, config, shapes, processor)


def registers(folder):
    return dinov2(folder, registers=2)


def _towers(folder, config, vision, text, rest, processor, words):
    """Adds what SigLIP and CLIP share: the blocks, and a tokeniser of `words`."""
    block = {f"self_attn.{name}_proj.": (8, 8) for name in ("q", "k", "v", "out")}
    block = under("encoder.layers.0.", block | MLP | {"layer_norm1.": (8,), "layer_norm2.": (8,)})
    text = {"embeddings.token_embedding.weight": (len(words), 8)} | text
    config["vision_config"] = VISION
    config["text_config"] = BLOCKS | {"intermediate_size": 12, "vocab_size": len(words)}
    shapes = under("vision_model.", block | vision) | under("text_model.", block | text)
    write(folder, config, shapes | rest, processor)
    ids = {word: i for i, word in enumerate(words)}
    tokeniser = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    tokeniser.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokeniser.save(str(folder / "tokenizer.json"))
    return folder


def clip(folder):
    """With a text tower that knows `WORDS`."""
    vision = {
        "embeddings.class_embedding": (8,),
        "embeddings.patch_embedding.weight": (8, 3, 4, 4),
        "embeddings.position_embedding.weight": (5, 8),
        "pre_layrnorm.": (8,),
        "post_layernorm.": (8,),
    }
    text = {"embeddings.position_embedding.weight": (77, 8), "final_layer_norm.": (8,)}
    rest = {
        "logit_scale": (1,),
        "visual_projection.weight": (6, 8),
        "text_projection.weight": (6, 8),
    }
    config, processor = {"model_type": "clip", "projection_dim": 6}, {"size": 8, "crop_size": 8}
    return _towers(folder, config, vision, text, rest, processor, (*WORDS, "<|endoftext|>"))


def siglip(folder):
    """With a text tower that knows `WORDS`."""
    pool = {"probe": (1, 1, 8), "layernorm.": (8,), "attention.out_proj.": (8, 8)}
    pool |= {"attention.in_proj_weight": (24, 8), "attention.in_proj_bias": (24,)}
    vision = under("head.", pool | MLP) | {
        "embeddings.patch_embedding.": (8, 3, 4, 4),
        "embeddings.position_embedding.weight": (4, 8),
        "post_layernorm.": (8,),
    }
    text = {
        "embeddings.position_embedding.weight": (64, 8),
        "final_layer_norm.": (8,),
        "head.": (8, 8),
    }
    rest, processor = {"logit_scale": (1,), "logit_bias": (1,)}, {"size": {"height": 8, "width": 8}}
    return _towers(folder, {"model_type": "siglip"}, vision, text, rest, processor, WORDS)
