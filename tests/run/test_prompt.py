"""On a tiny SigLIP with random weights."""

import functools

import numpy as np
import pytest
import safetensors.numpy
from scipy import special

import fedjax_dp
import helpers
import hub_folders
from fedjax_dp import InputError
from fedjax_dp.models import text

NAMES = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A folder with the data, the checkpoint and a cache, so that features are extracted once."""
    folder = tmp_path_factory.mktemp("prompt")
    helpers.save_npz(folder / "a.npz", helpers.named(helpers.image_arrays(users=30), NAMES))
    hub_folders.siglip(folder / "siglip")
    return folder


@pytest.fixture
def config(shared, cache, monkeypatch):
    monkeypatch.setenv("FEDJAX_DP_CACHE", str(shared / "cache"))
    return {
        "data.path": str(shared / "a.npz"),
        "model.backbone": str(shared / "siglip"),
        "model.image_size": 8,
        "head.prompt": "a photo of {}",
        "rounds": 2,
        "seed": 0,
        "cohort_size": 10,
        "engine.num_devices": 1,
    }


@functools.cache
def class_head(backbone, prompt):
    return text.class_head(backbone, prompt, NAMES)


def from_names(config, split):
    """The split's features and labels, and the logits of the names alone."""
    data = helpers.set_up(config | {"head.prompt": ""}).splits[split]
    kernel, bias = class_head(config["model.backbone"], config["head.prompt"])
    return data.x, np.asarray(data.y[:]), helpers.unit(data.x) @ kernel + bias


def predicted(run):
    found = fedjax_dp.predict(run, helpers.image_arrays(users=30)["test_x"])
    return np.array([[each["probabilities"][name] for name in NAMES] for each in found])


@pytest.mark.parametrize("algorithm", ["fedopt", "mime_lite", "closed_form", "whitened"])
def test_under_endless_noise_the_names_alone_remain(config, tmp_path, algorithm):
    config |= {"algorithm": algorithm, "privacy.noise_multiplier": 1e7, "privacy.clip_quantile": 0}
    config |= {"privacy.clip": 1e-6} if algorithm == "mime_lite" else {}
    fedjax_dp.train(config, tmp_path / "run")
    wanted = special.softmax(from_names(config, "test")[2], axis=1)
    np.testing.assert_allclose(predicted(tmp_path / "run"), wanted, atol=1e-3)


@pytest.mark.parametrize("users", [30, 4], ids=["on the Gram matrix", "with own weights"])
def test_a_round_without_noise_corrects_the_names(config, tmp_path, users):
    config |= {"data.partition": "iid", "data.num_clients": users, "privacy.epsilon": "inf"}
    config |= {"rounds": 1, "cohort_size": users, "privacy.sampling": "full"}
    fedjax_dp.train(config | {"server.optimizer": "sgd", "server.learning_rate": 1}, tmp_path / "r")
    x, y, logits = from_names(config, "train")
    saved = safetensors.numpy.load_file(tmp_path / "r/model.safetensors")
    wanted = -0.1 * x.T @ helpers.softmax_error(logits, y) / len(x)
    np.testing.assert_allclose(saved["head/kernel"], wanted, atol=1e-5)


@pytest.mark.parametrize("tune", ["head", "film"])
def test_the_prompt_stays_with_the_model(config, tmp_path, tune):
    config |= {"algorithm": "whitened", "model.tune": tune, "privacy.epsilon": 100}
    found = fedjax_dp.train(config, tmp_path / "a")
    assert found["test"]["accuracy"] == 1
    scores = fedjax_dp.evaluate(tmp_path / "a", config["data.path"])
    assert scores["loss"] == pytest.approx(found["test"]["loss"], rel=1e-3)
    still = {"model.start": tmp_path / "a", "algorithm": "fedopt", "server.learning_rate": 0}
    fedjax_dp.train(config | still, tmp_path / "b")
    np.testing.assert_allclose(predicted(tmp_path / "b"), predicted(tmp_path / "a"), atol=1e-5)


def test_another_text_tower_is_another_run(config, tmp_path):
    config["model.backbone"] = str(hub_folders.siglip(tmp_path / "siglip"))
    fedjax_dp.train(config, tmp_path / "a")
    file = tmp_path / "siglip/model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file(tensors | {"logit_scale": tensors["logit_scale"] + 1}, file)
    with pytest.raises(InputError, match="the start changed"):
        fedjax_dp.train(config, tmp_path / "a")


def test_refusals(config, head_config, tmp_path):
    with pytest.raises(InputError, match="with a text tower"):
        fedjax_dp.train(head_config | {"head.prompt": "a {}"}, tmp_path / "a")
    numbered = helpers.save_npz(tmp_path / "b.npz", helpers.image_arrays(users=30))
    with pytest.raises(InputError, match="these are numbers"):
        fedjax_dp.train(config | {"data.path": numbered}, tmp_path / "a")
