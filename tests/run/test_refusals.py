"""Impossible configs and damaged inputs exit with status 2 and their cause, before compiling."""

import jax
import numpy as np
import pytest

import helpers
import tiny_backbone
from fedjax_dp.cli import main
from fedjax_dp.config.schema import SETTINGS


@pytest.fixture(scope="module")
def compilations():
    events = []

    def listen(event, duration_secs, **kwargs):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda x: x + 1)(1.0)
    assert events, "The listener must see a compilation."
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def refused(head_config, tmp_path, capsys, compilations):
    def check(change, message, command=("train",)):
        compilations.clear()
        flags = [*helpers.flags(head_config | change), f"--workdir={tmp_path}/run"]
        assert main([*command, *flags]) == 2
        out, err = capsys.readouterr()
        assert message in err
        assert not out and not compilations
        assert not list(tmp_path.glob("run/[!.]*"))

    return check


def test_a_wrong_type_or_range_in_any_setting(refused):
    wrong = {int: ["x", -1, 2.5, "inf"], float: ["x", -1, "nan"], bool: ["x", 2], str: ["(\0"]}
    wrong[object] = ["x", 0, -1, 2.5]  # A word or a whole number.
    for key, setting in SETTINGS.items():
        for value in wrong[setting.kind]:
            refused({key: value}, f"{key} must be")


@pytest.mark.parametrize("command", [["train"], ["sweep", "--grid=seed=0,1"]])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cohortsize": 5}, "Did you mean 'cohort_size'"),
        ({"cohort_size": 61}, "population is 60"),
        ({"privacy.noise_cohort_size": 61}, "the population (60)"),
        ({"privacy.noise": "blt"}, "only if users take turns"),
        ({"data.val_clients": 60}, "leaves none to train on"),
        ({"data.partition": "pachinko", "data.num_clients": 30}, "needs coarse labels"),
        ({"model.tune": "film"}, "needs a backbone"),
        ({"model.backbone": "resnet18"}, "model.backbone=none"),
        ({"model.backbone": "resnet18", "model.tune": "lora"}, "vit_b16 or dinov2_s"),
        ({"algorithm": "nowhere.py:MINE"}, "nowhere.py"),
        ({"augment.flip": "both"}, "cannot be cropped or flipped"),
        ({"server.momentum": 0.9}, "is for sgd"),
        ({"server.warmup_rounds": 7}, "over the 6 rounds"),
        ({"engine.backend": "tpu"}, "no such device"),
        ({"engine.num_devices": 99}, "there are only"),
        ({"data.path": "nowhere.npz"}, "nowhere.npz does not exist"),
        ({"data.path": "~nobody-at-all/a.npz"}, "does not exist"),
        ({"data.path": ""}, "--config.data.path="),
    ],
)
def test_settings_that_cannot_work(refused, change, message, command):
    refused(change, message, command)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_y": np.zeros(7, int)}, "train_y has 7"),
        ({"train_x": np.full((240, 8), np.nan)}, "row 0: a feature is NaN"),
        ({"test_x": np.zeros((0, 8)), "test_y": np.zeros(0, int)}, "test_x is empty"),
        ({"test_x": np.zeros((90, 9))}, "test has 9 features"),
        ({}, "not a complete .npz"),
    ],
)
def test_damaged_data(refused, tmp_path, change, message):
    path = tmp_path / "a.npz"
    helpers.save_npz(path, helpers.feature_arrays() | change)
    path.write_bytes(path.read_bytes()[: None if change else -100])
    refused({"data.path": path}, message)


def test_images_are_not_run_through_a_backbone_first(refused, tmp_path, resnet_file):
    images = {"data.path": helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays())}
    refused(images | {"model.backbone": tiny_backbone.SPEC}, "population is 8")
    (tmp_path / "cut.safetensors").write_bytes(resnet_file.read_bytes()[:10_000])
    images |= {"model.backbone": "resnet18", "cohort_size": 2}
    refused(images | {"model.weights": tmp_path / "cut.safetensors"}, "not a complete checkpoint")
