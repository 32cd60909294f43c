"""Which of a checkpoint's files are read, and how. The hub is a loopback server."""

import json

import huggingface_hub.constants
import pytest
from fake_hub import NEW, OLD, FakeHub

import helpers
import hub_folders
from fedjax_dp import InputError
from fedjax_dp.models import hub, processors, registry
from fedjax_dp.models.backbone import Options

OWN, SHARED = "preprocessor_config.json", "processor_config.json"


def inputs(backbone, weights="", older=False):
    checkpoint = hub.Checkpoint(str(backbone), str(weights))
    return processors.inputs(checkpoint, registry.read_config(checkpoint), older)


def load(backbone, trained_on=""):
    return registry.load_backbone(str(backbone), "", Options(8), trained_on)


def test_the_shared_file_comes_first_within_each_place(tmp_path):
    folder, other = hub_folders.vit(tmp_path / "a"), hub_folders.vit(tmp_path / "b")
    (folder / SHARED).write_text(json.dumps({"processor_class": "ViTProcessor"}))
    assert inputs(folder).side == 8
    hub_folders.edit(folder / SHARED, {"image_processor": {"size": 12}})
    assert (inputs(folder).side, inputs(folder, other).side) == (12, 8)


@pytest.mark.parametrize(
    ("family", "settings", "whole", "was_whole"),
    [
        ("vit", {"size": 8}, True, True),
        ("vit", {"size": 8, "default_to_square": False}, False, True),
        ("siglip", {"size": 8}, False, True),
        ("siglip", {"size": 8, "default_to_square": True}, True, True),
        ("dinov2", {"size": 8, "default_to_square": True}, True, False),
        ("dinov2", {"size": [8, 8]}, True, False),
        ("dinov2", {"size": {"shortest_edge": 8}, "default_to_square": True}, False, False),
    ],
)
def test_whether_a_size_is_a_square(tmp_path, family, settings, whole, was_whole):
    """`slow/test_families.py` holds these to transformers. Format 2 read some otherwise."""
    folder = getattr(hub_folders, family)(tmp_path / family)
    hub_folders.edit(folder / OWN, settings | {"do_center_crop": True, "crop_size": 8})
    assert (inputs(folder).whole, inputs(folder, older=True).whole) == (whole, was_whole)


def test_a_stored_model_keeps_the_preprocessing_that_it_was_trained_with(tmp_path):
    folder = hub_folders.vit(tmp_path / "vit")
    then = load(folder)
    (folder / SHARED).write_text(json.dumps({"image_processor": {"size": 8, "image_mean": 0.1}}))
    now = load(folder)
    assert now.backbone.mean == pytest.approx((0.1,) * 3) and now.digest != then.digest
    for stored in (then, now):
        again = load(folder, trained_on=stored.digest)
        assert (again.digest, again.backbone.mean) == (stored.digest, stored.backbone.mean)
    assert load(folder, trained_on="another model's").digest == now.digest


@pytest.fixture
def served(tmp_path, monkeypatch):
    fake = FakeHub({OLD: {}, NEW: {}})
    with helpers.serving(fake) as url:
        constants = huggingface_hub.constants
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield fake


def test_later_files_come_from_the_cached_commit(served):
    served.commits[OLD] |= {"a.json": b"old a", "b.json": b"old b"}
    served.commits[NEW] |= {"a.json": b"new a", "b.json": b"new b"}
    first = hub.find("me/tiny", "a.json")
    assert not first.with_name("b.json").exists()
    served.main = NEW
    assert hub.find("me/tiny", "absent.json") is None
    served.refusal = 404, {"X-Error-Code": "RevisionNotFound"}
    with pytest.raises(InputError, match="no longer has the cached commit"):
        hub.find("me/tiny", "b.json")
    served.refusal = None
    assert hub.find("me/tiny", "b.json").read_text() == "old b"
    asked = served.requests
    assert hub.find("me/tiny", "a.json") == first and served.requests == asked


@pytest.mark.parametrize(
    "refusal",
    [(401, {}), (401, {"X-Error-Code": "GatedRepo"}), (403, {"X-Error-Code": "GatedRepo"})],
)
def test_a_refusal_is_not_blamed_on_the_network(served, refusal):
    served.refusal = refusal
    with pytest.raises(InputError, match="mistyped, or the repository is gated") as error:
        hub.locate("me/tiny")
    assert "network" not in str(error.value)


def test_a_partial_cache_works_offline_but_never_with_guessed_preprocessing(
    served, tmp_path, monkeypatch
):
    """The cache is one that another library filled, a file at a time."""
    folder = hub_folders.vit(tmp_path / "vit")
    served.commits[OLD] |= {file.name: file.read_bytes() for file in folder.iterdir()}

    def offline():
        with monkeypatch.context() as patch:
            patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
            return load("me/tiny")

    with pytest.raises(InputError, match="with a network"):
        offline()
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("me/tiny", name)
    with pytest.raises(InputError, match=f"gives no {OWN}.* with a network"):
        offline()
    huggingface_hub.hf_hub_download("me/tiny", OWN)
    assert offline().digest == load(folder).digest
