import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import helpers
from fedjax_dp.models import resnet, tuning
from fedjax_dp.models.backbone import Options
from oracles import resnet as oracle


@pytest.fixture(scope="module")
def backbone(resnet_file):
    return resnet.load(resnet_file, Options(32)).backbone


def images(side):
    return np.float32(np.random.default_rng(0).normal(size=(2, side, side, 3)))


@pytest.mark.parametrize(("fast", "side"), [(False, 45), (True, 45)])
def test_features_match_numpy(backbone, resnet_file, fast, side):
    model = tuning.feature_extractor(backbone, tuning.NOTHING, side, on_cpu=fast)
    found = jax.jit(model.apply)(model.frozen, model.params, images(side))
    expected = oracle.features(safetensors.numpy.load_file(resnet_file), images(side))
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize(("tune", "adapter"), [("head", 0), ("film", 7808), ("all", 11_176_512)])
def test_what_each_mode_trains(backbone, tune, adapter):
    model = tuning.classifier(
        tuning.feature_extractor(backbone, tuning.trainable_pattern(backbone, tune), 32), 32, 17
    )
    assert tuning.count_parameters(backbone, model.params) == {
        "backbone": 11_176_512,
        "adapter": adapter,
        "head": 513 * 17,
        "trainable": adapter + 513 * 17,
    }
    assert not model.params["head/kernel"].any()
    assert not any(name.endswith(("mean", "var")) for name in model.params)


@pytest.mark.parametrize("tune", ["film", pytest.param("all", marks=pytest.mark.slow)])
def test_fast_gradients_equal_plain_ones(backbone, tune):
    def gradients(fast):
        frozen, params, apply = tuning.feature_extractor(
            backbone, tuning.trainable_pattern(backbone, tune), 24, on_cpu=fast
        )
        return jax.jit(jax.grad(lambda p, f: jnp.sin(apply(f, p, images(24))).sum()))(
            params, frozen
        )

    fast, plain = gradients(True), gradients(False)
    for name, expected in plain.items():
        assert np.abs(expected).max() > 0
        assert np.linalg.norm(fast[name] - expected) < 1e-3 * np.linalg.norm(expected), name


@pytest.mark.parametrize(
    ("remat", "dtype", "low", "high"), [(True, "float32", 0, 1e-4), (False, "bfloat16", 1e-4, 0.2)]
)
@pytest.mark.slow
def test_remat_and_bfloat16_give_float32_gradients_near_the_usual(
    backbone, remat, dtype, low, high
):
    def gradients(remat, dtype):
        variant = dataclasses.replace(backbone, module=resnet.ResNet(remat))
        frozen, params, apply = tuning.feature_extractor(
            variant, backbone.film, 24, dtype, on_cpu=True
        )
        return jax.jit(jax.grad(lambda p, f: (apply(f, p, images(24)) ** 2).sum()))(params, frozen)

    found, usual = (helpers.flat(gradients(*how)) for how in ((remat, dtype), (False, "float32")))
    assert found.dtype == np.float32
    assert low <= np.linalg.norm(found - usual) / np.linalg.norm(usual) < high
