"""With the real weights, which are downloaded on first use."""

import json

import jax
import numpy as np
import pytest

import helpers
from fedjax_dp import cli
from fedjax_dp.models import checkpoints, hub, registry, tuning
from fedjax_dp.models.backbone import Options
from oracles import resnet

pytestmark = pytest.mark.slow


def test_resnet_features_match_numpy_at_224():
    images = np.float32(np.random.default_rng(0).normal(size=(2, 224, 224, 3)))
    backbone, _ = registry.load_backbone("resnet18", "", Options(224, on_cpu=True))
    model = tuning.feature_extractor(backbone, tuning.NOTHING, 224, on_cpu=True)
    found = jax.jit(model.apply)(model.frozen, model.params, images)
    tensors = checkpoints.read_tensors(hub.locate("timm/resnet18.a1_in1k"))
    expected = resnet.features(tensors, images)
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


def test_the_quickstart_gives_a_model_that_is_fit_for_release(tmp_path):
    command = ["train", "--config=quickstart", f"--workdir={tmp_path / 'run'}", "--json"]
    summary = json.loads(helpers.finish(helpers.launch(*command, XLA_FLAGS=""))[0])
    assert summary["test"]["accuracy"] >= 0.78  # Eight secrets gave 0.87, with a deviation of 0.02.
    assert summary["privacy"]["epsilon"] <= 8
    assert summary["privacy"]["guarantee"] == "formal"
    assert summary["parameters"]["adapter"] == 7808
    assert summary["privacy"]["fit_for_release"] and summary["privacy"]["delta"] == 1e-5
    assert cli.main(["export", f"{tmp_path}/run", "--format=torch", f"--out={tmp_path}/out"]) == 0
    exported = json.loads((tmp_path / "out/export.json").read_text())["privacy"]
    assert exported == summary["privacy"]
