import numpy as np
import pytest
import safetensors.numpy
from fake_hub import OLD, FakeHub

import helpers
from fedjax_dp import InputError
from fedjax_dp.models import hub
from fedjax_dp.models.backbone import Options
from fedjax_dp.models.registry import load_backbone


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("layer3.1.bn2.running_var", None, "lacks"),
        ("layer1.2.conv1.weight", np.zeros((64, 64, 3, 3), "f"), "unexpected"),
        ("layer2.0.conv1.weight", np.zeros((128, 64, 1, 1), "f"), "shape"),
        ("bn1.bias", np.full(64, np.nan, "f"), "NaN"),
    ],
)
def test_a_wrong_tensor_is_named(resnet_file, tmp_path, key, value, problem):
    tensors = safetensors.numpy.load_file(resnet_file) | {key: value}
    path = tmp_path / "wrong.safetensors"
    safetensors.numpy.save_file({k: v for k, v in tensors.items() if v is not None}, path)
    with pytest.raises(InputError, match=problem) as error:
        load_backbone("resnet18", str(path), Options(32))
    assert key in str(error.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cut.safetensors", "not a complete"),
        ("cut.npz", "not a complete"),
        ("weights.pth", "pickle"),
    ],
)
def test_unusable_files_are_named(resnet_file, tmp_path, name, message):
    (tmp_path / name).write_bytes(resnet_file.read_bytes()[:100_000])
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_backbone("resnet18", str(tmp_path / name), Options(32))


def test_a_folder_is_searched_and_a_missing_file_is_not_taken_for_a_hub_id(resnet_file):
    assert hub.locate(str(resnet_file.parent)) == resnet_file
    with pytest.raises(InputError, match="does not exist"):
        hub.locate("weights/model.safetensors")


@pytest.mark.slow
@pytest.mark.thorough
def test_downloading_from_a_hub(resnet_file, tmp_path):
    fake = FakeHub({OLD: {"model.safetensors": resnet_file.read_bytes()}}, refusal=(404, {}))
    data = helpers.save_npz(tmp_path / "images.npz", helpers.image_arrays())
    config = {"data.path": data, "model.image_size": 16, "rounds": 1, "cohort_size": 4, "seed": 0}

    def train(url, status):
        arguments = ["train", *helpers.flags(config), f"--workdir={tmp_path / 'run'}"]
        hub = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        return helpers.finish(helpers.launch(*arguments, **hub), status)[1]

    with helpers.serving(fake) as url:
        message = train(url, 2)
        assert "--config.model.weights=" in message
        assert "Traceback" not in message
        fake.refusal = None
        train(url, 0)
        fake.refusal = 404, {}
        assert "finished already" in train(url, 0)  # From the cached copy.
