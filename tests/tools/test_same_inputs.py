"""Whatever uses a model reads files as its training did. Each seed draws pixels and settings."""

import csv
import json
import runpy
import shutil
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import Image

import fedjax_dp
import helpers
import hub_folders
import tiny_backbone
from fedjax_dp import InputError
from fedjax_dp.cli import main
from fedjax_dp.config.loading import resolve
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data import images
from fedjax_dp.exporting.to_pixels import code as to_pixels_code
from fedjax_dp.ingest.unlabelled import read_inputs
from fedjax_dp.run.model import public_data
from fedjax_dp.run.model.network import load_network
from fedjax_dp.storage.export import load_model

USERS, EACH, TESTED = 12, 3, 4


class Encoding(NamedTuple):
    """How 8-bit pixels are saved: as `dtype` from `black` to `white`, read by `settings`."""

    dtype: str
    black: float
    white: float
    suffix: str
    settings: dict


ENCODINGS = [
    Encoding("u2", 0, 4095, ".png", {"bit_depth": 12}),
    Encoding("i4", -1000, 400, ".tif", {"window": "-1000,400"}),
    Encoding("u1", 0, 255, ".png", {}),
    Encoding("u2", 29800, 30310, ".tif", {"window": "29800,30310"}),
    Encoding("f4", 0, 1, ".tif", {}),
    Encoding("u2", 0, 65535, ".png", {}),
    Encoding("f4", -2.5, 7, ".tif", {"window": "-2.5,7"}),
    Encoding("u2", 1023, 0, ".tif", {"bit_depth": 10}),  # WhiteIsZero.
    Encoding("u1", 0, 255, ".png", {"bit_depth": 12}),
    Encoding("u1", 0, 255, ".jpg", {}),  # Large, so that they are decoded at a smaller scale.
]


def save(pixels, path, encoding, turned=False):
    low, high = encoding.black, encoding.white
    values = low + (np.rot90(pixels) if turned else pixels) / 255 * (high - low)
    values = (values if encoding.dtype == "f4" else np.rint(values)).astype(encoding.dtype)
    tags = Image.Exif()
    tags.update({274: 6 if turned else 1} | ({262: 0} if low > high else {}))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path, exif=tags)
    return path


def write_table(path, rows, encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


class Placed(nn.Module):
    """Its features depend on where each pixel is."""

    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.LayerNorm()(nn.Dense(12)(x.reshape(len(x), -1))))


def draw(root, seed):
    """Writes a data set. Gives its settings, and each test image's file, pixels and class."""
    rng, encoding = np.random.default_rng(seed), ENCODINGS[seed % len(ENCODINGS)]
    sized, coded, declared, foreign, named = rng.permutation([0, 0, 1, 1, 1])
    names = ["норма", "очаг"] if foreign else ["normal", "covid"]
    settings = encoding.settings | {"path": root / "scans.csv", "label_column": "finding"}
    settings |= {"client_column": "patient", "silo_column": "site", "mixed_sizes": bool(sized)}
    settings |= {"split_column": "fold", "split_values": "0=train,1=test"}
    settings |= {"label_values": f"0={names[0]},1={names[1]}"} if coded else {}
    settings |= {"classes": ",".join(names)} if declared else {}
    settings |= {"encoding": "cp1251"} if foreign else {}
    settings |= {"input_column": "scan"} if named else {}
    rows, tested = [], []
    for i in range(USERS * EACH):
        user, label = i // EACH, i % 2
        shape = tuple(rng.integers(9, 30, 2)) if sized else (13, 10)
        shape += (3,) if encoding.dtype == "u1" else ()
        pixels = (rng.integers(0, 200, shape) + 55 * label).astype(np.uint8)
        if encoding.suffix == ".jpg":
            pixels = pixels.repeat(31, axis=0).repeat(31, axis=1)
        path = save(pixels, root / f"{i}{encoding.suffix}", encoding, turned=rng.random() < 0.3)
        is_other = declared and i % 7 == 0
        finding = "other" if is_other else label if coded else names[label]
        row = {"scan": path.name, "finding": finding, "target": i // 2 % 2, "patient": f"p{user}"}
        rows.append(row | {"site": f"s{user % 2}", "fold": int(user < TESTED)})
        if user < TESTED and not is_other:
            tested.append((path, pixels, names[label]))
    write_table(root / "scans.csv", rows, settings.get("encoding", "utf-8"))
    return settings, *zip(*tested, strict=True)


def probabilities(model, inputs, **options):
    rows = fedjax_dp.predict(model, inputs, **options)
    return np.array([list(row["probabilities"].values()) for row in rows])


@pytest.mark.parametrize(
    ("seed", "with_exports"),
    [(0, False), (1, False), *(pytest.param(s, True, marks=pytest.mark.slow) for s in range(20))],
)
def test_the_summary_evaluate_predict_and_the_exports_agree(tmp_path, seed, with_exports):
    data, paths, truths, labels = draw(tmp_path, seed)
    rng, run = np.random.default_rng([seed, 1]), tmp_path / "run"
    variables = Placed().init(jax.random.key(0), np.zeros((1, 8, 8, 3)))
    how = {"interpolation": str(rng.choice(["bilinear", "bicubic"])), "center_crop": seed % 3 == 0}
    own = fedjax_dp.Backbone(Placed(), variables, mean=tuple(rng.uniform(0.3, 0.7, 3)), **how)
    config = tiny_backbone.CONFIG | {"data": data, "rounds": 3}
    config["model.tune"] = "film" if seed % 4 == 3 else "head"
    if family := {2: hub_folders.resnet, 4: hub_folders.vit_of_two_blocks}.get(
        seed % 7
    ):  # Cut short.
        own, folder = None, str(family(tmp_path / "hub"))
        config["model"] = {"backbone": folder, "image_size": 8, "layer": 1}
        config["server.learning_rate"] = 0.002 if family is hub_folders.resnet else 0.1
    summary = fedjax_dp.train(config, run, backbone=own)
    options = {"backbone": own} if own else {"weights": folder}

    renamed = shutil.copy(data["path"], tmp_path / "copy.csv")
    scores = fedjax_dp.evaluate(run, renamed, backbone=own)
    assert {key: scores[key] for key in summary["test"]} == pytest.approx(summary["test"], 1e-5)
    assert scores["breakdown"] == summary["breakdown"]["test"] and "silos" in scores["breakdown"]

    alone = shutil.copy(run / "model.safetensors", tmp_path / "alone.safetensors")
    found = probabilities(alone, paths, **options)
    is_photo = paths[0].suffix == ".jpg"
    plain = [*map(Image.open, paths)] if is_photo else [*map(Image.fromarray, truths)]
    np.testing.assert_allclose(found, probabilities(alone, plain, **options), atol=1e-6)
    assert [image.width * image.height for image in plain] == [np.prod(x.shape[:2]) for x in truths]
    assert np.ptp(found[:, 0]) > 0.02  # So that the tolerances tell the images apart.
    columns = [load_model(alone)[1]["class_names"].index(label) for label in labels]
    loss = -np.log(found[np.arange(len(found)), columns]).mean()
    is_rounded = is_photo or data["mixed_sizes"]  # Training keeps those resized, in 8 bits again.
    assert loss == pytest.approx(summary["test"]["loss"], abs=5e-3 if is_rounded else 1e-5)

    if with_exports:
        torch, onnxruntime = map(pytest.importorskip, ("torch", "onnxruntime"))
        for kind in ("onnx", "torch"):
            said = fedjax_dp.export(alone, format=kind, out=tmp_path, no_guarantee=True, **options)
        assert said["layer"] == (1 if family else "last")
        module, transform = runpy.run_path(tmp_path / "model.py")["load"](tmp_path)
        to_pixels = runpy.run_path(tmp_path / "pixels.py")["to_pixels"]
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        for path, expected in zip(paths, found, strict=True):
            with Image.open(path) as first, Image.open(path) as second, torch.no_grad():
                in_torch = module(transform(first)[None]).softmax(-1)
                (in_onnx,) = session.run(None, {"images": to_pixels(second)[None]})
            np.testing.assert_allclose([in_torch[0], in_onnx[0]], [expected] * 2, atol=1e-4)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """A run on 8-bit images, from a table that needs many settings, with held-out patients."""
    root, rng, rows = tmp_path_factory.mktemp("clinic"), np.random.default_rng(0), []
    for i in range(USERS * EACH):
        pixels = (rng.integers(0, 100, (8, 8)) + 150 * (i % 2)).astype(np.uint8)
        save(pixels, root / f"{i}.png", ENCODINGS[2])
        finding = "rare_pox" if i == 5 else ("normal", "covid")[i % 2]
        row = {"path": f"{i}.png", "finding": finding, "target": 1 - i % 2}
        rows.append(row | {"patient": f"p{i // EACH}", "ward": "St Anne"})
    data = {"path": write_table(root / "a.csv", rows), "test_clients": TESTED}
    data |= {"label_column": "finding", "client_column": "patient", "classes": "covid,normal"}
    data |= {"label_values": "rare_pox=skip,covid=covid"}
    data |= {"split_column": "ward", "split_values": "St Anne=train"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDJAX_DP_CACHE", str(root / "cache"))
        summary = fedjax_dp.train(tiny_backbone.CONFIG | {"data": data}, root / "run")
    assert summary["test"]["accuracy"] == 1
    return root, [row for row in rows if row["finding"] != "rare_pox"]


def evaluate(model, data, **settings):
    return fedjax_dp.evaluate(model, data, backbone=tiny_backbone.SPEC, **settings)


def only(rows, *keys, **renamed):
    return [{k: row[k] for k in keys} | {k: row[v] for k, v in renamed.items()} for row in rows]


def test_the_record_holds_nothing_private(clinic):
    root, _ = clinic
    assert load_model(root / "run/model.safetensors")[1]["inputs"] == {
        "label_column": "finding",
        "client_column": "patient",
        "classes": "covid,normal",
        "label_values": "covid=covid",
    }
    for secret in ("rare_pox", "St Anne", "a.csv", root.name):
        assert secret.encode() not in (root / "run/model.safetensors").read_bytes()


def test_other_data_is_read_with_the_settings_that_suit_it(clinic, tmp_path):
    root, rows = clinic
    alone = shutil.copy(root / "run/model.safetensors", tmp_path / "alone.safetensors")
    for row in rows:
        (tmp_path / "folders" / row["finding"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(root / row["path"], tmp_path / "folders" / row["finding"])
    pixels = np.stack([np.asarray(Image.open(root / row["path"])) for row in rows])
    others = [
        write_table(root / "no_patients.csv", only(rows, "path", "finding", "target")),
        write_table(root / "renamed.csv", only(rows, "path", label="finding")),
        tmp_path / "folders",
        {"test_x": pixels, "test_y": np.array([row["finding"] for row in rows])},
    ]
    for model, other in zip([alone, *[root / "run"] * 3], others, strict=True):
        scores = evaluate(model, other)
        assert (scores["accuracy"], scores["examples"]) == (1, len(rows))


def test_a_copy_of_the_runs_own_table_gives_its_held_out_users(clinic):
    root, _ = clinic
    scores = evaluate(root / "run", shutil.copy(root / "a.csv", root / "copy.csv"))
    assert scores["scored"] == f"the {TESTED} users that the run held out"


def test_a_label_is_never_guessed(clinic, head_config, tmp_path):
    root, rows = clinic
    numbered = write_table(root / "numbered.csv", only(rows, "path", "target"))
    with pytest.raises(InputError, match="covid,normal"):
        evaluate(root / "run", numbered)
    assert evaluate(root / "run", numbered, label_values="0=covid,1=normal")["accuracy"] == 1
    shouted = [row | {"finding": row["finding"].replace("covid", "COVID")} for row in rows]
    with pytest.raises(InputError, match="no class 'COVID'"):
        evaluate(root / "run", write_table(root / "shouted.csv", shouted))
    blank = write_table(root / "blank.csv", [rows[0] | {"finding": ""}, *rows[1:]])
    with pytest.raises(InputError, match=r"(?s)label is missing.*label_column=finding"):
        evaluate(root / "run", blank)  # And `target` does not take its place.
    with pytest.raises(InputError, match="no 'verdict' column"):
        evaluate(root / "run", numbered, label_column="verdict")

    arrays = helpers.feature_arrays()
    fedjax_dp.train(head_config, tmp_path / "run", data=helpers.named(arrays, ["a", "b", "c"]))
    with pytest.raises(InputError, match=r"no class '0'.*knows a, b, c.*--label_values"):
        fedjax_dp.evaluate(tmp_path / "run", arrays)


def test_one_splits_folder_keeps_the_runs_layout(tmp_path):
    for i in range(16):
        place = tmp_path / "data" / ("train", "test")[i // 12] / "ab"[i % 2] / f"u{i // 2}"
        save(np.full((8, 8), 200 * (i % 2) + i, np.uint8), place / f"{i}.png", ENCODINGS[2])
    data = {"path": tmp_path / "data", "layout": "{split}/{label}/{user}"}
    summary = fedjax_dp.train(tiny_backbone.CONFIG | {"data": data}, tmp_path / "run")
    scores = evaluate(tmp_path / "run", tmp_path / "data/test")
    assert scores["breakdown"] == summary["breakdown"]["test"]


def test_deep_files_for_an_8_bit_model_need_a_window(clinic, tmp_path, capsys):
    root, _ = clinic
    pixels = np.asarray(Image.open(root / "1.png"))
    deep = save(pixels, tmp_path / "covid/scan.png", ENCODINGS[0])
    run, own = root / "run", tiny_backbone.SPEC
    sound = save(np.arange(64).reshape(8, 8) * 4, root / "sound/16.png", ENCODINGS[5])
    for inputs in (deep, [root / "0.png", deep], [sound, deep], Image.open(deep)):
        with pytest.raises(InputError, match=r"--window.*contrast"):
            fedjax_dp.predict(run, inputs, backbone=own)
    with pytest.raises(InputError, match="contrast"):
        evaluate(run, tmp_path)
    assert evaluate(run, tmp_path, window="0,4095")["accuracy"] == 1
    capsys.readouterr()
    command = ["predict", str(run), str(deep), f"--backbone={own}", "--window=0,4095", "--json"]
    assert main(command) == 0
    (expected,) = fedjax_dp.predict(run, root / "1.png", backbone=own)
    assert json.loads(capsys.readouterr().out)[0]["probabilities"] == expected["probabilities"]

    said = fedjax_dp.export(run, format="torch", out=tmp_path, backbone=own, no_guarantee=True)
    exec(to_pixels_code(said["input"]), scope := {})
    with Image.open(deep) as image, pytest.raises(ValueError, match="window="):
        scope["to_pixels"](image)
    with Image.open(deep) as image:
        np.testing.assert_equal(scope["to_pixels"](image, (0, 4095))[..., 0], pixels)


def test_no_image_may_lose_its_contrast_in_the_models_window(tmp_path):
    sound = np.arange(64, dtype=np.uint16).reshape(8, 8) * 64
    batch, window = np.stack([sound, sound // 64]), images.window_of("", 12)
    assert read_inputs(batch, window)[1].shape == (2, 8, 8, 1)
    with pytest.raises(InputError, match=r"contrast of row 1.*--window"):
        read_inputs(batch, window, strict=True)
    with pytest.raises(InputError, match="contrast of row 0"):
        read_inputs(sound[None] / 4096, images.window_of("-1000,400"), strict=True)
    takes = {"window": window._asdict(), "resize": 8}
    exec(to_pixels_code(takes), scope := {})
    with pytest.raises(ValueError, match="window="):
        scope["to_pixels"](Image.fromarray(batch[1]))


def test_labels_that_are_classes_already_are_not_renamed_unasked(head_config, tmp_path):
    arrays = helpers.feature_arrays()
    from_one = {key: value + 1 if key.endswith("_y") else value for key, value in arrays.items()}
    config, run = head_config | {"data.label_values": "1=0,2=1,3=2"}, tmp_path / "run"
    accuracy = fedjax_dp.train(config, run, data=from_one)["test"]["accuracy"]
    plain, coded = ({key: of[key] for key in ("test_x", "test_y")} for of in (arrays, from_one))
    with pytest.raises(InputError, match="--label_values=''"):
        fedjax_dp.evaluate(run, plain)
    assert fedjax_dp.evaluate(run, plain, label_values="")["accuracy"] == accuracy
    assert fedjax_dp.evaluate(run, coded)["accuracy"] == accuracy


def test_the_statement_names_the_layer(clinic, tmp_path):
    assert fedjax_dp.statement(clinic[0] / "run", tmp_path)["settings"]["model.layer"] == "last"


def test_channels_are_not_taken_for_images(clinic):
    run, own = clinic[0] / "run", tiny_backbone.SPEC
    for channels in (3, 4):
        with pytest.raises(InputError, match=r"one image.*image\[None\]"):
            fedjax_dp.predict(run, np.zeros((channels, 8, 8), np.uint8), backbone=own)
    assert len(fedjax_dp.predict(run, np.zeros((3, 8, 8, 1), np.uint8), backbone=own)) == 3
    assert len(fedjax_dp.predict(run, np.zeros((1, 3, 8, 8), np.uint8), backbone=own)) == 1


def test_public_images_take_the_runs_window(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 8, 8), np.uint8)
    for i, image in enumerate(pixels):
        save(image, tmp_path / f"deep/{i}.png", ENCODINGS[0])
    with pytest.raises(InputError, match=r"head\.public_data.*contrast"):
        public_data.read(str(tmp_path / "deep"), DataConfig())
    public = public_data.read(str(tmp_path / "deep"), DataConfig(bit_depth=12))
    config = resolve(tiny_backbone.CONFIG)
    network = load_network(config.model, config.augment, helpers.hardware())
    in_order = np.stack([pixels[int(path.stem)] for path in public.x])[..., None]
    features = [
        public_data.features_of(inputs, network, helpers.hardware(), 12)
        for inputs in (public, public_data.PublicInputs(in_order, "8 bits", None))
    ]
    np.testing.assert_allclose(*features, atol=1e-6)
