"""What needs no checkpoint. `slow/test_parity.py` compares with the upstream models."""

import re

import jax
import numpy as np
import pytest

from fedjax_dp.models import resnet, transformer, tuning, vit
from fedjax_dp.models.backbone import Backbone, blank_images, flatten, unflatten

SMALL = transformer.Architecture(width=8, heads=2, patch=4, depth=2, layer_scale=True)
IMAGES = np.float32(np.random.default_rng(0).normal(size=(3, 8, 8, 3)))


@pytest.mark.parametrize(
    ("module", "total", "film"),
    [
        (transformer.VisionTransformer(vit.VIT_B16), 85_798_656, 38_400),
        (resnet.BiT(), 23_500_352, 11_648),
    ],
)
def test_the_papers_parameter_counts(module, total, film):
    variables = jax.eval_shape(module.init, jax.random.key(0), blank_images(224))
    sizes = {path: leaf.size for path, leaf in flatten(variables["params"]).items()}
    pattern = resnet.BIT_FILM if isinstance(module, resnet.BiT) else Backbone.film
    assert sum(sizes.values()) == total
    assert sum(size for path, size in sizes.items() if re.fullmatch(pattern, path)) == film


def test_lora_on_activations_equals_adding_it_to_the_kernels():
    module = transformer.VisionTransformer(SMALL)
    variables = jax.jit(module.init)(jax.random.key(0), IMAGES)
    backbone = Backbone(module, variables | {"lora": vit._lora(SMALL, rank=3)})
    model = tuning.feature_extractor(backbone, tuning.trainable_pattern(backbone, "lora"), 8)
    assert tuning.count_parameters(backbone, model.params)["adapter"] == 2 * 4 * 2 * 8 * 3
    adapted, plain = jax.jit(model.apply), jax.jit(module.apply)
    before = plain(variables, IMAGES)
    np.testing.assert_allclose(adapted(model.frozen, model.params, IMAGES), before, atol=1e-6)

    rng, merged = np.random.default_rng(0), flatten(variables)
    params = {name: np.float32(rng.normal(0, 0.3, v.shape)) for name, v in model.params.items()}
    for name in (name.removesuffix("/lora_a") for name in params if name.endswith("lora_a")):
        update = params[f"{name}/lora_a"] @ params[f"{name}/lora_b"]
        merged[name.replace("backbone/", "params/") + "/kernel"] += update
    after = plain(unflatten(merged), IMAGES)
    np.testing.assert_allclose(adapted(model.frozen, params, IMAGES), after, atol=1e-5)
    assert np.abs(after - before).max() > 0.1
