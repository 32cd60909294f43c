"""A model file holds no path, and still finds its pretrained weights."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import fedjax_dp
import helpers
import hub_folders
from fedjax_dp import InputError
from fedjax_dp.config.schema import ModelConfig
from fedjax_dp.run.model.network import ELSEWHERE, portable
from fedjax_dp.storage import export

SECRET = "ward_7"  # In every local path.
IMAGES = helpers.image_arrays()["test_x"]


@pytest.mark.parametrize(
    ("given", "backbone", "weights"),
    [
        (ModelConfig("resnet18"), "resnet18", ""),
        (ModelConfig("resnet18", "timm/resnet18.a2_in1k"), "resnet18", "timm/resnet18.a2_in1k"),
        (ModelConfig("resnet18", f"{SECRET}/here"), "resnet18", ELSEWHERE),
        (ModelConfig("resnet18", f"~/{SECRET}.npz"), "resnet18", ELSEWHERE),
        (ModelConfig("google/vit", start=SECRET), "google/vit", ""),
        (ModelConfig(f"{SECRET}/here"), ELSEWHERE, ""),
        (ModelConfig(f"{SECRET}.py:make", f"{SECRET}/prefix"), "custom", ELSEWHERE),
        (ModelConfig("none", SECRET), "none", ""),
    ],
)
def test_only_a_name_on_the_hub_is_kept(tmp_path, monkeypatch, given, backbone, weights):
    (tmp_path / SECRET / "here").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert portable(given) == ModelConfig(backbone, weights)


@pytest.mark.parametrize("parent", ["plain", "12:30"])
def test_local_weights_are_found_through_the_run_or_a_flag(tmp_path, monkeypatch, parent):
    folder = hub_folders.vit(tmp_path / parent / SECRET)
    monkeypatch.chdir(folder.parent)
    config = {"model.backbone": f"./{SECRET}", "model.image_size": 8, "seed": 0, "rounds": 1}
    config |= {"cohort_size": 4, "privacy.epsilon": "inf", "engine.num_devices": 1}
    fedjax_dp.train(config, tmp_path / "run", data=helpers.image_arrays())
    monkeypatch.chdir(tmp_path)
    wanted = fedjax_dp.predict("run", IMAGES)
    alone = shutil.copy("run/model.safetensors", "alone.safetensors")
    with pytest.raises(InputError, match="Give their place with --weights"):
        fedjax_dp.predict(alone, IMAGES)
    assert fedjax_dp.predict(alone, IMAGES, weights=folder) == wanted
    assert fedjax_dp.predict(alone, IMAGES, backbone=str(folder)) == wanted

    # A search's release lies beside its trials.
    shutil.copytree("run", "search/trials/best")
    (tmp_path / "search/release").mkdir()
    shutil.copy(alone, "search/release/model.safetensors")
    assert fedjax_dp.predict("search/release", IMAGES) == wanted
    if parent != "plain":
        return

    # Format 3 kept the path in the file itself.
    tensors, description = export.load_model(tmp_path / alone)
    old = description | {
        "format_version": 3,
        "model": description["model"] | {"backbone": str(folder)},
    }
    safetensors.numpy.save_file(tensors, "old.safetensors", {"fedjax_dp": json.dumps(old)})
    assert fedjax_dp.predict("old.safetensors", IMAGES) == wanted
    for model in ("run", "old.safetensors"):
        fedjax_dp.export(model, format="torch", out=f"out/{model}")
    for file in [tmp_path / alone, *filter(lambda p: p.is_file(), tmp_path.glob("out/*/*"))]:
        assert SECRET.encode() not in file.read_bytes()


def test_a_model_beside_a_damaged_record_is_on_its_own(tmp_path):
    run = shutil.copytree(helpers.ROOT / "tests/storage/format_1/finished", tmp_path / "run")
    wanted = fedjax_dp.predict(run, np.ones((2, 4)))
    (run / "run.json").write_text("{")
    assert fedjax_dp.predict(run, np.ones((2, 4))) == wanted
    faults = export.load_model(run / "model.safetensors")[1]["privacy"]["faults"]
    assert "only its run folder can tell" in faults[0]
