"""LoRA with A frozen. All data is synthetic."""

import flax.linen as nn
import numpy as np
import pytest

import fedjax_dp
import helpers
import hub_folders
from fedjax_dp.engine.executors.shared import SharedBatches
from fedjax_dp.models import transformer, tuning, vit


class Adapted(nn.Module):
    @nn.compact
    def __call__(self, images):
        return transformer.Dense(4, False, False, name="layer")(images.mean(axis=(1, 2)))


def test_private_rounds_equal_numpys(tmp_path):
    rng, arrays, clip = np.random.default_rng(0), helpers.image_arrays(), 0.9
    kernel, a = np.float32(rng.normal(size=(3, 4))), np.float32(rng.normal(size=(3, 2)))
    adapter = {"lora_a": a, "lora_b": np.zeros((2, 4), np.float32)}
    variables = {"params": {"layer": {"kernel": kernel}}, "lora": {"layer": adapter}}
    backbone = fedjax_dp.Backbone(Adapted(), variables, mean=(0.0,) * 3, std=(1.0,) * 3)
    model = {"tune": "custom", "trainable": tuning.trainable_pattern(backbone, "ffa_lora")}
    config = {
        "model": model | {"image_size": 8},
        "rounds": 2,
        "seed": 0,
        "client": {"epochs": 2, "learning_rate": 0.5},
        "server": {"optimizer": "sgd", "learning_rate": 1},
        "privacy": {"sampling": "full", "noise_multiplier": 0, "clip": clip, "clip_quantile": 0},
        "engine.num_devices": 1,
    }
    fedjax_dp.train(config, tmp_path, data=arrays, backbone=backbone)

    inputs = (arrays["train_x"].mean(axis=(1, 2)) / 255).reshape(8, 2, 3)
    server = [np.zeros((2, 4)), np.zeros((4, 3)), np.zeros(3)]
    for _ in range(2):
        total = 0
        for x, y in zip(inputs, arrays["train_y"].reshape(8, 2), strict=True):
            b, head, bias = server
            for _ in range(2):
                features = x @ (kernel + a @ b)
                step = 0.5 * helpers.softmax_error(features @ head + bias, y) / 2
                b = b - (x @ a).T @ step @ head.T
                head, bias = head - features.T @ step, bias - step.sum(0)
            delta = helpers.flat([b, head, bias]) - helpers.flat(server)
            total += delta * min(1, clip / np.linalg.norm(delta))
        parts = np.split(total / 8, [8, 20])
        server = [old + part.reshape(old.shape) for old, part in zip(server, parts, strict=True)]
    found = helpers.tensors(tmp_path)
    names = "backbone/layer/lora_b", "head/kernel", "head/bias"
    assert found.keys() == set(names) and np.abs(server[0]).max() > 0.01
    np.testing.assert_allclose(
        helpers.flat([found[n] for n in names]), helpers.flat(server), atol=1e-4
    )


def test_a_transformer_trains_only_b_in_shared_batches(tmp_path):
    model = {"backbone": hub_folders.vit(tmp_path / "vit"), "tune": "ffa_lora", "image_size": 8}
    data = helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays())
    setup = helpers.set_up({"model": model, "data.path": data, "cohort_size": 4, "seed": 0})
    trained = {name.rsplit("/", 1)[1] for name in setup.params}
    assert trained == {"lora_b", "kernel", "bias"}
    assert isinstance(setup.executors[0], SharedBatches)


def test_the_draw_of_a_never_changes():
    """A model file holds only B, so another draw would ruin every stored model."""
    shape = transformer.Architecture(width=4, heads=2, patch=4, depth=1)
    first = next(iter(vit._lora(shape, rank=2)["block0"].values()))["lora_a"]
    assert first[0] * 2 == pytest.approx([1.117622, -1.3871249])
