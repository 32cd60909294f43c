"""Backbones from a config.json. `slow/test_families.py` compares them with upstream."""

import contextlib
import json

import numpy as np
import pytest
import safetensors.numpy
from fake_hub import OLD, FakeHub

import fedjax_dp
import helpers
import hub_folders
import layouts
from fedjax_dp import InputError
from fedjax_dp.config.schema import AugmentConfig, ModelConfig
from fedjax_dp.models import families, hub, processors, registry
from fedjax_dp.models.backbone import Options
from fedjax_dp.run.model.network import load_network


def load(folder, weights="", size=8, tune="head"):
    return registry.load_backbone(str(folder), str(weights), Options(size, tune))


def config_for(folder, data, tune):
    return {
        "data.path": layouts.folders(data),
        "model": {"backbone": folder, "tune": tune, "image_size": 8},
        "rounds": 3,
        "seed": 0,
        "privacy": {"sampling": "full", "noise_multiplier": 1e-4, "clip": 1.0, "clip_quantile": 0},
        "client.learning_rate": 0.002,
        "server": {"optimizer": "sgd", "learning_rate": 1},
        "checkpoint_every": 1,
        "engine.num_devices": 1,
    }


@pytest.mark.slow
def test_a_run_resumes_and_predicts_after_its_folder_has_moved(tmp_path, monkeypatch):
    folder, data = hub_folders.siglip(tmp_path / "siglip"), tmp_path / "data"
    monkeypatch.chdir(tmp_path)
    config = config_for("siglip", data, "lora")
    summary = fedjax_dp.train(config, tmp_path / "whole")
    helpers.interrupted(config, tmp_path / "run", monkeypatch, after=2)
    monkeypatch.chdir(data)
    before = fedjax_dp.predict(tmp_path / "whole", data / "test")

    moved = folder.rename(tmp_path / "moved")
    fedjax_dp.train(config_for(moved, data, "lora"), tmp_path / "run")
    np.testing.assert_equal(helpers.tensors(tmp_path / "run"), helpers.tensors(tmp_path / "whole"))
    with pytest.raises(InputError, match="--weights"):
        fedjax_dp.predict(tmp_path / "whole", data / "test")
    assert fedjax_dp.predict(tmp_path / "whole", data / "test", weights=moved) == before
    scores = fedjax_dp.evaluate(tmp_path / "whole", data, weights=moved / "model.safetensors")
    assert scores["loss"] == pytest.approx(summary["test"]["loss"], rel=1e-4)

    hub_folders.edit(moved / "preprocessor_config.json", {"image_mean": 0.4})
    with pytest.raises(InputError, match="other pretrained weights"):
        fedjax_dp.predict(tmp_path / "run", data / "test")
    with pytest.raises(InputError, match="a different run"):
        fedjax_dp.train(config_for(moved, data, "lora"), tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tune"),
    [
        ("resnet", "film"),
        ("resnet", "all"),
        ("bit", "film"),
        ("mobilenet", "film"),
        pytest.param("mobilenet", "all", marks=pytest.mark.thorough),
        ("siglip", "film"),
        ("siglip", "all"),
        ("dinov2", "head"),
        ("bit", "all"),
        ("dinov2", "lora"),
        ("dinov2", "ffa_lora"),
        ("dinov2", "all"),
        *(
            pytest.param(family, tune, marks=pytest.mark.thorough)
            for family in ("registers", "timm_vit", "clip")
            for tune in ("film", "lora")
        ),
    ],
)
def test_training_lowers_the_loss_and_moves_what_it_trains(tmp_path, family, tune):
    folder = getattr(hub_folders, family)(tmp_path / family)
    config = config_for(folder, tmp_path / "data", tune) | {"engine.remat": tune == "all"}
    config["privacy"]["noise_multiplier"] = 0
    fedjax_dp.train(config, tmp_path / "run")
    losses = [row["unprotected"]["train_loss"] for row in helpers.metrics(tmp_path / "run")]
    assert losses[2] < losses[1] < losses[0]
    model = ModelConfig(str(folder), image_size=8, tune=tune)
    start = load_network(model, AugmentConfig(), helpers.hardware()).body().params
    trained = helpers.tensors(tmp_path / "run")
    # The gradient of lora_a is a multiple of lora_b, which is still too small to show in float32.
    # So is that of a bias just before the head, which follows the mean error of balanced classes.
    unseen = ("lora_a", "backbone/norm/bias")
    moved = [(trained[k] != value).any() for k, value in start.items() if not k.endswith(unseen)]
    assert np.mean(moved) > 0.9 if start else tune == "head"  # A key's bias has no gradient.


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config.json", {"num_attention_heads": 4}),
        ("config.json", {"layer_norm_eps": 1e-5}),
        ("config.json", {"hidden_act": "gelu_new"}),
        ("preprocessor_config.json", {"image_std": 0.2}),
        ("preprocessor_config.json", {"resample": 2}),
        ("preprocessor_config.json", {"size": {"shortest_edge": 12}}),
    ],
)
def test_the_digest_follows_what_the_same_tensors_compute(tmp_path, file, change):
    folder = hub_folders.dinov2(tmp_path / "a")
    usual = load(folder).digest
    hub_folders.edit(folder / "config.json", {"id2label": {"0": "x"}, "_name_or_path": "b"})
    assert load(folder, size=12, tune="lora").digest == usual
    hub_folders.edit(folder / file, change)
    assert load(folder).digest != usual


@pytest.mark.parametrize(
    ("family", "digest"),
    [("vit", "5dce4bee8fef996b"), ("dinov2", "d8ef33bb6cb274b7"), ("siglip", "d935a99c4f9f5d23")],
)
def test_digests_are_those_that_format_2_stored(tmp_path, family, digest):
    assert load(getattr(hub_folders, family)(tmp_path / family)).digest.startswith(digest)


def test_an_older_clip_config_gives_the_same_backbone(tmp_path):
    folder = hub_folders.clip(tmp_path / "clip")
    usual = load(folder).digest
    unused = {"num_beams": 1, "dropout": 0.0, "pruned_heads": {}, "top_k": 50, "prefix": None}
    older = {"vision_config": {"hidden_size": 4}, "vision_config_dict": hub_folders.VISION | unused}
    hub_folders.edit(folder / "config.json", older | {"text_config_dict": None})
    assert load(folder).digest == usual


def test_clips_vision_tower_alone_is_the_same_backbone(tmp_path):
    folder = hub_folders.clip(tmp_path / "clip")
    usual = load(folder).digest
    config = hub_folders.VISION | {"model_type": "clip_vision_model", "projection_dim": 6}
    config["architectures"] = ["CLIPVisionModelWithProjection"]
    (folder / "config.json").write_text(json.dumps(config))
    assert load(folder).digest == usual
    hub_folders.edit(folder / "config.json", {"architectures": ["CLIPVisionModel"]})
    with pytest.raises(InputError, match="unexpected visual_projection"):
        load(folder)


def test_shards_and_wrappers_prefixes_give_the_same_backbone(tmp_path):
    folder = hub_folders.resnet(tmp_path / "a")
    usual = load(folder).digest
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shard_of = {f"module._orig_mod.{key}": f"{len(key) % 2}.safetensors" for key in tensors}
    for shard in set(shard_of.values()):
        pairs = zip(shard_of, tensors.values(), strict=True)
        safetensors.numpy.save_file(
            {k: v for k, v in pairs if shard_of[k] == shard}, folder / shard
        )
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shard_of}))
    assert load(folder).digest == usual
    (folder / "1.safetensors").unlink()
    with pytest.raises(InputError, match=r"lacks the shard 1\.safetensors"):
        load(folder)
    index.write_text(json.dumps({"weight_map": {"a": "../0.safetensors"}}))
    with pytest.raises(InputError, match="beside it"):
        load(folder)


def test_timms_preprocessing(tmp_path):
    model = ModelConfig(str(hub_folders.resnet(tmp_path / "a")), image_size=16)
    steps = load_network(model, AugmentConfig(), helpers.hardware()).preprocessing
    assert steps.fit() == (20, "bicubic", True)  # It takes 8 of floor(8 / 0.75) pixels.
    assert steps.std == (0.2, 0.3, 0.4)


@pytest.mark.parametrize(
    ("family", "file", "key", "value"),
    [
        ("vit", "config", "model_type", "swin"),
        ("vit", "config", "hidden_act", "relu"),
        ("vit", "config", "num_channels", 1),
        ("vit", "config", "patch_size", [4, 2]),
        ("vit", "config", "num_hidden_layers", 10**9),
        ("vit", "config", "num_attention_heads", 3),
        ("vit", "config", "quantization_config", {"bits": 4}),
        ("dinov2", "config", "num_register_tokens", 4),
        ("siglip", "config", "vision_config", {"vision_use_head": False}),
        ("siglip", "config", "vision_config", {"use_rope": True}),
        ("resnet", "config", "architecture", "resnet50d"),
        ("resnet", "config", "global_pool", "max"),
        ("resnet", "config", "architecture", "efficientnet_lite0"),
        ("mobilenet", "config", "model_args", {"bn_eps": 0.1}),
        ("timm_vit", "config", "architecture", "vit_base_patch16_clip_224"),
        ("timm_vit", "config", "architecture", "deit3_small_patch16_224"),
        ("timm_vit", "config", "global_pool", "avg"),
        ("timm_vit", "config", "model_args", {"reg_tokens": 4}),
        ("registers", "config", "interpolate_offset", 0.1),
        ("clip", "config", "vision_config", {"hidden_act": "relu"}),
        ("clip", "preprocessor_config", "use_square_size", True),
        ("resnet", "config", "model_args", {"act_layer": "silu"}),
        ("resnet", "config", "pretrained_cfg", {"interpolation": "lanczos"}),
        ("bit", "config", "model_args", {"output_stride": 8}),
        ("vit", "preprocessor_config", "resample", 0),
        ("vit", "preprocessor_config", "image_std", [1, 0, 1]),
        ("vit", "preprocessor_config", "do_flip_channel_order", True),
        ("vit", "preprocessor_config", "image_processor_type", "BeitImageProcessor"),
        ("dinov2", "preprocessor_config", "crop_size", 12),
        ("dinov2", "preprocessor_config", "do_center_crop", False),
        ("vit", "preprocessor_config", "default_to_square", "no"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, file, key, value):
    folder = getattr(hub_folders, family)(tmp_path / family)
    hub_folders.edit(folder / f"{file}.json", {key: value})
    with pytest.raises(InputError) as error:
        load(folder)
    if key in ("vision_config", "model_args", "pretrained_cfg"):
        ((key, value),) = value.items()
    assert f"{file}.json" in str(error.value)
    assert f"{key}={json.dumps(value)} is not implemented" in str(error.value)


@pytest.mark.parametrize(
    "family", ["resnet", "bit", "vit", "timm_vit", "registers", "siglip", "clip"]
)
def test_wrong_values_in_the_configs_are_the_users_errors(tmp_path, family):
    folder = getattr(hub_folders, family)(tmp_path / family)
    checkpoint, refused = hub.Checkpoint(str(folder)), 0
    for file in folder.glob("*config.json"):
        usual = file.read_text()
        for content in helpers.with_wrong_values(json.loads(usual)):
            file.write_text(json.dumps(content))
            refused += 1
            with contextlib.suppress(InputError):
                config = registry.read_config(checkpoint)
                families.design(config)
                processors.inputs(checkpoint, config)
                refused -= 1
        file.write_text(usual)
    assert refused


def test_mistakes_in_naming_a_backbone(tmp_path):
    folder = hub_folders.resnet(tmp_path / "a")
    with pytest.raises(InputError, match="needs a transformer"):
        load(folder, tune="lora")
    with pytest.raises(InputError, match=r"goes in model\.weights"):
        load(folder / "model.safetensors")
    with pytest.raises(InputError, match="must be one of resnet18"):
        fedjax_dp.load_config("custom", {"model.backbone": "resnet81"})
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickle"):
        load(folder)


def test_warnings(tmp_path, capsys):
    folder = hub_folders.vit(tmp_path / "a")
    load(folder, size=6)
    assert not capsys.readouterr().err
    load(folder, size=5)
    assert "model.image_size=5 is far below the 8 px" in capsys.readouterr().err
    hub_folders.edit(folder / "config.json", {"hidden_dropout_prob": 0.1})
    (folder / "preprocessor_config.json").unlink()
    assert load(folder).backbone.mean == (0.5, 0.5, 0.5)
    (printed,) = capsys.readouterr().err.splitlines()  # No backbone applies its dropout.
    assert "has no preprocessor_config.json" in printed


@pytest.mark.slow
def test_a_sharded_model_from_a_hub_then_offline(tmp_path):
    folder = hub_folders.dinov2(tmp_path / "served")
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    index = {"weight_map": {"layernorm.bias": "model-1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    fake = FakeHub({OLD: files}, refusal=(403, {}), at="preprocessor_config.json")
    data = layouts.folders(tmp_path / "data")
    config = {"data.path": data, "model.backbone": "me/tiny", "model.image_size": 8}
    train = ["train", *helpers.flags(config | {"rounds": 1, "cohort_size": 4, "seed": 0})]
    train += [f"--workdir={tmp_path / 'run'}"]

    def run(arguments, url, status=0):
        place = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        return helpers.finish(helpers.launch(*arguments, **place), status)

    with helpers.serving(fake) as url:
        message = run(train, url, 2)[1]  # No default may take the place of an unreadable file.
        assert "me/tiny is not a folder here, and cannot be downloaded" in message
        fake.refusal = None
        run(train, url)
    assert "1012.png" in run(["predict", tmp_path / "run", data / "test"], url)[0]
