"""The features of a network's earlier layers, against NumPy and transformers."""

import jax
import numpy as np
import pytest
import safetensors.numpy

from fedjax_dp.models import registry, tuning
from fedjax_dp.models.backbone import Options, cut, flatten
from oracles import resnet as oracle


def over_a_grid(maps, grid):
    """[N, C, H, H] -> [N, grid * grid * C], with the cells of PyTorch's adaptive pooling."""
    side = maps.shape[2]
    cells = [slice(i * side // grid, -(-(i + 1) * side // grid)) for i in range(grid)]
    return np.hstack([maps[:, :, i, j].mean(axis=(2, 3)) for i in cells for j in cells])


def features(backbone, images):
    model = tuning.feature_extractor(backbone, tuning.NOTHING, images.shape[1], on_cpu=True)
    return jax.jit(model.apply)(model.frozen, model.params, images)


def test_stages_are_averaged_over_grids_that_follow_from_their_channels(resnet_file):
    whole, _ = registry.load_backbone("resnet18", str(resnet_file), Options(40))
    images = np.float32(np.random.default_rng(0).normal(size=(2, 40, 40, 3)))
    tensors, backbone = safetensors.numpy.load_file(resnet_file), cut(whole, (1, 2, 3), 40)
    grids = {1: 4, 2: 2, 3: 2}  # Of maps of 10, 5 and 3 pixels a side.
    expected = np.hstack([over_a_grid(oracle.stage(tensors, images, n), grids[n]) for n in grids])
    assert np.abs(features(backbone, images) - expected).max() < 1e-4 * np.abs(expected).max()
    dropped = flatten(whole.variables).keys() - flatten(backbone.variables).keys()
    assert {path.split("/")[1] for path in dropped} == {"layer4_0", "layer4_1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "patches"),
    [("ViT", np.s_[1:]), ("Dinov2WithRegisters", np.s_[5:]), ("SiglipVision", np.s_[:])],
)
def test_a_block_gives_the_mean_of_its_standardised_patches(tmp_path, family, patches):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    shape = {"hidden_size": 264, "num_attention_heads": 2, "num_hidden_layers": 3}
    config = getattr(transformers, f"{family}Config")(**shape, image_size=12, patch_size=4)
    model = getattr(transformers, f"{family}Model")(config).eval()
    model.save_pretrained(tmp_path)
    images = np.float32(np.random.default_rng(0).normal(size=(2, 12, 12, 3)))
    with torch.no_grad():
        outputs = model(torch.tensor(images).permute(0, 3, 1, 2), output_hidden_states=True)
        tokens = outputs.hidden_states[2][:, patches]
        expected = torch.layer_norm(tokens, [264], eps=config.layer_norm_eps).mean(1)
    whole, _ = registry.load_backbone(str(tmp_path), "", Options(12, "lora", on_cpu=True))
    backbone = cut(whole, (2,), 12)
    np.testing.assert_allclose(features(backbone, images), expected, atol=1e-4)
    assert backbone.variables["lora"].keys() == {"block0", "block1"}
