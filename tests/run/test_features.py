import numpy as np
import pytest
import safetensors.numpy

import fedjax_dp
import helpers
from fedjax_dp.engine.forward import Forward
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.run import build, summary
from fedjax_dp.run.model import features
from oracles import resnet

X = np.arange(46, dtype=np.float32).reshape(23, 2)


class Interrupted:
    """A column that records the rows it gives, and fails at row `limit`."""

    shape = X.shape

    def __init__(self, limit=np.inf):
        self.limit, self.rows = limit, set()

    def __getitem__(self, rows):
        if rows.max() >= self.limit:
            raise KeyboardInterrupt
        self.rows |= set(rows.ravel().tolist())
        return X[rows]


def doubler(devices=1):
    forward = Forward(lambda frozen, params, x: 2 * x, {}, helpers.hardware(devices), 4)
    return lambda layers: features.Extractor(forward, [2])


def cached(x, extractor):
    return features.cached_features(x, {1: "key"}, extractor)[1]


def test_extraction_carries_on_after_an_interruption(monkeypatch):
    monkeypatch.setattr(features, "_SAVE_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        cached(Interrupted(limit=13), doubler())
    rest = Interrupted()
    np.testing.assert_array_equal(cached(rest, doubler(4)), 2 * X)
    assert rest.rows == set(range(12, 23))
    np.testing.assert_array_equal(cached(X, None), 2 * X)


def test_layers_that_are_unequally_far_share_one_pass(monkeypatch):
    monkeypatch.setattr(features, "_SAVE_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        cached(Interrupted(limit=13), doubler())
    forward = Forward(lambda _, __, x: 2 * x[:, [0, 1, 1]], {}, helpers.hardware(), 5)
    both = features.Extractor(forward, [2, 1])
    found = features.cached_features(X, {1: "key", 2: "other"}, lambda layers: both)
    np.testing.assert_equal(found, {1: 2 * X, 2: 2 * X[:, 1:]})
    np.testing.assert_array_equal(cached(X, None), 2 * X)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-8],
        lambda content: content[:-40] + bytes(8) + content[-32:],
        lambda content: content.replace(b"<f4", b"<i4"),
        lambda content: content.replace(b"(23, 2)", b"(2, 23)"),
        lambda content: content.replace(b"}", b"("),
    ],
)
def test_a_damaged_cache_is_rebuilt(cache, damage, capsys):
    cached(X, doubler())
    path = next(cache.glob("features/*/features.npy"))
    path.write_bytes(damage(path.read_bytes()))
    np.testing.assert_array_equal(cached(X, doubler()), 2 * X)
    assert "are damaged" in capsys.readouterr().err
    np.testing.assert_array_equal(cached(X, None), 2 * X)


def test_the_cache_follows_pixels_weights_and_preprocessing_only(
    tmp_path, resnet_file, monkeypatch
):
    def record(identity):
        raise LookupError(repr(identity))

    monkeypatch.setattr(features, "_folder", record)

    def identity(changes, arrays=None, name="a.npz"):
        path = helpers.save_npz(tmp_path / name, arrays or helpers.image_arrays())
        config = {"data.path": path, "model.weights": resnet_file, "privacy.epsilon": "inf"}
        with pytest.raises(LookupError) as error:
            fedjax_dp.train(config | {"cohort_size": 2} | changes, tmp_path / "run")
        return str(error.value)

    safetensors.numpy.save_file(resnet.random_checkpoint(1), tmp_path / "other.safetensors")
    usual = identity({})
    assert identity({"data.partition": "iid", "data.num_clients": 3}, name="moved.npz") == usual
    monkeypatch.setattr(Hardware, "has_bfloat16_units", False)
    assert identity({"model.dtype": "bfloat16"}) == usual
    monkeypatch.setattr(Hardware, "has_bfloat16_units", True)
    assert identity({"model.dtype": "bfloat16"}) != usual
    assert "float32" not in usual  # The keys of caches that are already on disk.
    assert identity({"model.image_size": 64}) != usual
    assert identity({"model.resize": "center_crop"}) != usual
    assert identity({"model.weights": tmp_path / "other.safetensors"}) != usual
    assert identity({}, helpers.image_arrays(seed=1)) != usual


@pytest.mark.parametrize("has_units", [False, True])
def test_bfloat16_is_suggested_only_with_matrix_units(
    has_units, resnet_file, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(Hardware, "has_bfloat16_units", has_units)
    path = helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays())
    setup = helpers.set_up({"data.path": path, "model.weights": resnet_file, "cohort_size": 2})
    summary.announce(setup, [build.make_plan(setup.config, setup.data).claim()])
    assert ("model.dtype=bfloat16" in capsys.readouterr().err) == has_units


@pytest.mark.slow
def test_a_run_that_resumes_keeps_the_mean_that_it_began_with(tmp_path, resnet_file, monkeypatch):
    (weights := tmp_path / "weights").mkdir()
    (weights / "model.safetensors").symlink_to(resnet_file)
    config = {"data.path": helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays()), "seed": 0}
    config |= {"model.weights": weights, "model.image_size": 32, "rounds": 2, "cohort_size": 4}
    fedjax_dp.train(config, tmp_path / "whole")
    helpers.interrupted(config, tmp_path / "stopped", monkeypatch, 1)
    (weights / "preprocessor_config.json").write_text('{"image_mean": [0.1, 0.2, 0.3]}')
    for name in ("stopped", "new"):
        fedjax_dp.train(config, tmp_path / name)
    whole, stopped, new = (helpers.tensors(tmp_path / n) for n in ("whole", "stopped", "new"))
    np.testing.assert_equal(stopped, whole)
    assert not np.allclose(new["head/kernel"], whole["head/kernel"])
