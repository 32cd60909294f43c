"""Which of a checkpoint's files are read, and how. The hub is a loopback server."""

import json
import shutil

import huggingface_hub.constants
import pytest
from fake_hub import NEW, OLD, FakeHub

import helpers
import hub_folders
from fedjax_dp import InputError
from fedjax_dp.models import hub, processors, registry, resnet
from fedjax_dp.models.backbone import Backbone, Loaded, Options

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


def test_a_repository_of_pickles_is_refused_as_that(served):
    served.commits[OLD] |= {"config.json": b"{}", "pytorch_model.bin": b"never read"}
    with pytest.raises(InputError, match=r"no model\.safetensors.*\.bin.*Convert") as error:
        hub.locate("me/tiny")
    assert "exist" not in str(error.value)


def test_a_repository_of_an_adapter_is_refused_as_that(served):
    served.commits[OLD] |= {"adapter_config.json": b"{}", "adapter_model.safetensors": b""}
    for name, weights in (("me/tiny", ""), ("resnet18", "me/tiny")):
        with pytest.raises(InputError, match="PEFT adapter"):
            registry.load_backbone(name, weights, Options(8))


def test_an_adapter_is_never_silently_left_out(tmp_path):
    base, adapter = hub_folders.vit(tmp_path / "base"), tmp_path / "adapter"
    digest = load(base).digest
    for folder in (adapter, both := shutil.copytree(base, tmp_path / "both")):
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
        shutil.copy(base / "model.safetensors", folder / "adapter_model.safetensors")
    places = [(adapter, ""), (both, ""), (base, adapter), (base, both / "model.safetensors")]
    for name, weights in [*places, ("vit_b16", adapter), ("vit_b16", both)]:
        with pytest.raises(InputError, match=r"PEFT adapter.*merge_and_unload"):
            registry.load_backbone(str(name), str(weights), Options(16))
    assert load(both, trained_on=digest).digest == digest  # A model that was trained without it.


MEAN, STD = (0.7, 0.5, 0.6), (0.2, 0.3, 0.1)


@pytest.fixture
def named(tmp_path, monkeypatch):
    """Loads `resnet18` with weights that need not be read."""
    loaded = Loaded(Backbone(None, {}), "digest of the tensors")
    monkeypatch.setattr(resnet, "load", lambda *_: loaded)
    (tmp_path / "model.safetensors").touch()
    return lambda weights, trained_on="": registry.load_backbone(
        "resnet18", str(weights), Options(32), trained_on
    )


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", {"pretrained_cfg": {"mean": MEAN, "std": STD, "input_size": [3, 8, 9]}}),
        ("config.json", {"architecture": "resnet18", "mean": MEAN, "std": STD}),
        (OWN, {"image_mean": MEAN, "image_std": STD, "size": 8}),
        (SHARED, {"image_processor": {"image_mean": MEAN, "image_std": STD}}),
    ],
)
def test_a_named_backbone_takes_its_weights_mean(named, tmp_path, file, content):
    before = named(tmp_path)
    (tmp_path / file).write_text(json.dumps(content))
    for weights in (tmp_path, tmp_path / "model.safetensors"):
        now = named(weights)
        assert now.backbone.mean + now.backbone.std == pytest.approx(MEAN + STD)
    assert now.digest != before.digest and named(tmp_path, now.digest) == now
    assert named(tmp_path, before.digest) == before  # A stored model stays as it was trained.
    (tmp_path / "another.npz").touch()
    assert named(tmp_path / "another.npz") == before


def test_a_copy_of_the_default_weights_keeps_their_digest(named, tmp_path):
    before = named(tmp_path)
    (tmp_path / OWN).write_text(json.dumps({"image_mean": Backbone.mean, "resample": 3}))
    assert named(tmp_path) == before
