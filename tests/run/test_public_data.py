"""`head.public_data`, on synthetic data."""

import re
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import fedjax_dp
import helpers
import hub_folders
import tiny_backbone
from fedjax_dp import InputError
from fedjax_dp.engine.computation import Hyper
from fedjax_dp.methods.whitened import moments
from fedjax_dp.run import build, resume
from fedjax_dp.run.model import public_data

WIDTH, USEFUL = 96, 6


def rows(count, seed):
    """Twelve classes that differ in the first few features only."""
    centres = 2.5 * np.random.default_rng(0).normal(size=(12, USEFUL))
    y, x = np.arange(count) % 12, np.random.default_rng(seed).normal(size=(count, WIDTH))
    x[:, :USEFUL] += centres[y]
    return np.float32(x + 1), y


@pytest.fixture
def config(head_config, tmp_path):
    arrays = dict(zip(["train_x", "train_y"], rows(800, 1), strict=True))
    arrays |= dict(zip(["test_x", "test_y"], rows(600, 2), strict=True))
    data = helpers.save_npz(tmp_path / "a.npz", arrays | {"train_client": np.arange(800) // 8})
    np.save(file := tmp_path / "public.npy", rows(500, 3)[0])
    return head_config | {"algorithm": "whitened", "data.path": data, "head.public_data": file}


@pytest.mark.slow
def test_the_basis_follows_the_noise_and_helps(config, tmp_path, capsys):
    few, many = fedjax_dp.sweep(config, tmp_path / "s", {"privacy.epsilon": [1, 50]})
    plain = fedjax_dp.train(config | {"head.public_data": "", "privacy.epsilon": 1}, tmp_path / "r")
    assert few["test_mean"] > plain["test"]["accuracy"] + 0.1
    assert not re.search("are also in|was left out|too few", capsys.readouterr().err)

    small, large = (helpers.tensors(row["runs"][0])["whitening/matrix"] for row in (few, many))
    assert USEFUL < np.linalg.matrix_rank(small, 0.3) < 40 < np.linalg.matrix_rank(large, 0.3)
    kept = np.linalg.pinv(small, 0.1) @ small
    assert np.diagonal(kept)[:USEFUL].min() > 0.8

    summary = fedjax_dp.files.read_json(tmp_path / few["runs"][0] / "summary.json")
    assert [stage["name"] for stage in summary["privacy"]["stages"]] == ["mean", "head"]
    assert summary["privacy"]["epsilon"] == pytest.approx(1, rel=2e-3)
    head, matrix = (WIDTH + 1) * 12, WIDTH * (WIDTH + 1) // 2
    assert summary["communication"]["total_upload_bytes"] == 4 * (WIDTH + 1 + 20 * head)
    assert summary["communication"]["total_download_bytes"] == 4 * (WIDTH + matrix + 20 * head)

    config["head.public_data"].unlink()  # The model stands on its own.
    assert fedjax_dp.evaluate(few["runs"][0], config["data.path"])["accuracy"] == few["test_mean"]
    assert len(fedjax_dp.report(tmp_path / "s", tmp_path / "r", out=tmp_path / "both")) == 3


def test_unsuitable_public_data_is_left_out_with_a_warning(config, tmp_path, capsys):
    np.save(config["head.public_data"], rows(500, 3)[0] - 3 * (np.arange(WIDTH) % 2))
    summary = fedjax_dp.train(config, tmp_path / "r")
    assert "head.public_data was left out" in capsys.readouterr().err
    assert not summary["method"]["public_data_used"] and "self_trained" not in summary["method"]
    np.testing.assert_equal(helpers.tensors(tmp_path / "r")["whitening/matrix"], np.eye(WIDTH))
    assert summary["test"]["accuracy"] > 0.7


@pytest.mark.parametrize("noise", [0.0, 0.05, 1.0])
def test_noise_alone_does_not_make_public_data_unsuitable(noise):
    """The features share a long mean, whose released scale is the least certain."""
    x, rng = rows(500, 3)[0] + 2, np.random.default_rng(0)
    workload = helpers.head_workload(helpers.client_data([2], WIDTH), whitens=True)
    stage, params = moments.mean_and_basis(workload._replace(public=x)), workload.model.params
    exact = helpers.unit(np.append(helpers.unit(rows(500, 1)[0] + 2).mean(axis=0), 0.2))
    released = np.float32(exact + noise * rng.normal(size=(200, WIDTH + 1)))

    def is_used(mean):
        return moments.public_data_used(
            stage.update(params, (), Hyper(noise_on_mean=noise), mean)[0]
        )

    assert jax.jit(jax.vmap(is_used))(released).mean() > 0.97


def test_a_self_trained_head_resumes_exactly_in_cohorts(config, tmp_path, monkeypatch):
    config |= {"head.rounds": 4, "head.cohort_size": 50, "checkpoint_every": 1}
    chosen = fedjax_dp.train(config, tmp_path / "whole")["method"]
    assert chosen["self_trained"] and (chosen["rounds"], chosen["ridge"]) == (4, 0.1)
    helpers.interrupted(config, tmp_path / "run", monkeypatch, after=5)
    assert fedjax_dp.train(config, tmp_path / "run")["method"] == chosen
    assert helpers.results(tmp_path / "run") == helpers.results(tmp_path / "whole")


@pytest.mark.slow
def test_beside_the_class_names_public_data_only_whitens(tmp_path):
    arrays = helpers.named(helpers.image_arrays(users=30), ["blue", "green", "red"])
    np.save(tmp_path / "public.npy", helpers.image_arrays(users=30, seed=1)["train_x"])
    config = {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays), "algorithm": "whitened"}
    config |= {"model.backbone": str(hub_folders.siglip(tmp_path / "s")), "model.image_size": 8}
    config |= {"head.prompt": "a photo of {}", "head.public_data": tmp_path / "public.npy"}
    summary = fedjax_dp.train(config | {"privacy.epsilon": 100}, tmp_path / "r")
    assert summary["method"]["public_data_used"] and "self_trained" not in summary["method"]
    assert summary["test"]["accuracy"] == 1


def test_the_content_defines_the_run_and_the_path_does_not(config, tmp_path):
    def fingerprint(path):
        run = helpers.set_up(config | {"head.public_data": path})
        return resume.fingerprint(
            run.config, resume.contents_of(run, {}), build.make_plan(run.config, run.data)
        )

    np.save(tmp_path / "other.npy", rows(500, 4)[0])
    moved = shutil.copy(config["head.public_data"], tmp_path / "moved.npy")
    assert fingerprint(moved) == fingerprint(config["head.public_data"])
    assert fingerprint(moved) != fingerprint(tmp_path / "other.npy")


def test_image_files_give_their_features_and_overlap_is_reported(tmp_path, capsys):
    arrays, pixels = helpers.image_arrays(), helpers.image_arrays(seed=1)["train_x"] // 2
    pixels[:3] = arrays["train_x"][:3]
    np.save(tmp_path / "public.npy", pixels)
    for folder, names in (("a", range(10, 26)), ("b", range(26, 10, -1))):
        (tmp_path / folder).mkdir()
        for name, image in zip(names, pixels, strict=True):
            Image.fromarray(image).save(tmp_path / folder / f"{name}.png")
    config = tiny_backbone.CONFIG | {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays)}
    array, first, renamed = (
        helpers.set_up(config | {"algorithm": "closed_form", "head.public_data": tmp_path / name})
        for name in ("public.npy", "a", "b")
    )
    assert first.public_overlap and array.public_overlap
    assert first.data.public.digest == renamed.data.public.digest
    found, expected = first.head.public, array.head.public
    np.testing.assert_allclose(np.sort(found, 0), np.sort(expected, 0), atol=1e-5)
    np.testing.assert_allclose(expected[:3], array.splits["train"].x[:3], atol=1e-5)
    assert capsys.readouterr().err.count("3 of the 16 inputs in head.public_data are also") == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "head.public_data=.*public.npy"),
        (np.ones((1, WIDTH)), "from 2 to 50,000 inputs, not 1"),
        (np.ones((public_data.MOST_INPUTS + 1, 1)), "not 50,001"),
        (np.ones((9, 5)), "has 5 features, and the training data 96"),
        (np.full((9, WIDTH), np.nan), "finite numbers"),
        (np.ones((9, 8, 8, 3), np.uint8), "holds images, and the training data features"),
    ],
)
def test_unusable_public_data_is_refused(config, tmp_path, content, message):
    config["head.public_data"].unlink()
    if content is not None:
        np.save(config["head.public_data"], content)
    with pytest.raises(InputError, match=message):
        fedjax_dp.train(config, tmp_path / "r")


def test_a_few_identical_inputs_still_give_a_model(config, tmp_path, capsys):
    np.save(config["head.public_data"], np.zeros((2, WIDTH)))
    summary = fedjax_dp.train(config | {"privacy.epsilon": "inf", "head.rounds": 3}, tmp_path / "r")
    assert summary["test"]["accuracy"] > 0.5 and "too few to whiten" in capsys.readouterr().err
