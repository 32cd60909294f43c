"""Data in memory converts as its file does."""

import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import helpers
import layouts
from fedjax_dp import InputError
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data.dataset import federate
from fedjax_dp.data.images import Fit
from fedjax_dp.data.loose_images import ImageFiles
from fedjax_dp.ingest.unlabelled import read_inputs

IMAGES, FEATURES = helpers.image_arrays(), helpers.feature_arrays()


def identity(store):
    """All that a run's fingerprint takes from its data."""
    return federate(store, DataConfig()).digests


def in_memory(data, **columns):
    return identity(helpers.store_of(data, **columns))


def in_a_file(tmp_path, arrays):
    return identity(helpers.store_at(helpers.save_npz(tmp_path / "a.npz", arrays)))


def as_columns(arrays, cell=lambda x: x):
    tested = len(arrays["test_y"])
    return {
        "x": [cell(x) for x in (*arrays["train_x"], *arrays["test_x"])],
        "label": [*arrays["train_y"], *arrays["test_y"]],
        "user": [*arrays["train_client"], *[None] * tested],
        "split": ["train"] * len(arrays["train_y"]) + ["test"] * tested,
    }


def by_split(columns):
    frame = pd.DataFrame(columns)
    return {name: part.drop(columns="split") for name, part in frame.groupby("split")}


@pytest.mark.parametrize("arrays", [IMAGES, FEATURES])
def test_arrays(tmp_path, arrays):
    expected = in_a_file(tmp_path, arrays)
    assert in_memory(arrays) == in_memory(np.load(tmp_path / "a.npz")) == expected
    assert in_memory({key: value.tolist() for key, value in arrays.items()}) == expected
    ids = pd.Series(arrays["train_client"].astype(str))
    assert in_memory(arrays | {"train_client": ids}) == expected


@pytest.mark.parametrize("arrays", [IMAGES, FEATURES])
@pytest.mark.parametrize(
    "table",
    [
        dict,
        pd.DataFrame,
        by_split,
        lambda columns: pd.DataFrame(columns).set_index("user"),
        lambda columns: pd.DataFrame(columns).to_dict("records"),
        lambda columns: columns | {"x": np.stack(columns["x"])},
        lambda columns: pa.table(columns | {"x": np.stack(columns["x"]).tolist()}),
        lambda columns: pa.table(
            columns | {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(columns["x"]))}
        ),
    ],
)
def test_tables_of_arrays(tmp_path, arrays, table):
    assert in_memory(table(as_columns(arrays))) == in_a_file(tmp_path, arrays)


def test_every_kind_of_image_cell_in_one_column(tmp_path):
    def saved(x):
        return layouts.put(tmp_path / f"{x.sum()}.png", helpers.encoded(x))

    kinds = [
        Image.fromarray,
        helpers.encoded,
        saved,
        lambda x: str(saved(x)),
        lambda x: Image.open(io.BytesIO(helpers.encoded(x))).convert("RGBA"),
        lambda x: {"bytes": None, "path": str(saved(x))},
        lambda x: x.transpose(2, 0, 1) / 255,
    ]
    columns = as_columns(IMAGES)
    columns["photo"] = [kinds[i % len(kinds)](x) for i, x in enumerate(columns.pop("x"))]
    assert in_memory(pd.DataFrame(columns)) == in_a_file(tmp_path, IMAGES)


def test_a_table_of_paths_is_a_manifest(tmp_path, monkeypatch):
    rows = layouts.manifest_rows(tmp_path)
    rows[1][1] = "red|blue"
    path = layouts.put(tmp_path / "a.csv", layouts.csv_text(rows).encode())
    monkeypatch.chdir(tmp_path)
    frame, expected = pd.read_csv(path, dtype=str), identity(helpers.store_at(path))
    assert in_memory(frame) == in_memory(pa.table(frame)) == expected
    assert in_memory(frame.assign(label=frame["label"].str.split("|"))) == expected


def test_class_names_come_with_an_arrow_table(tmp_path):
    features = {"label": {"names": ["r", "g", "b"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    cells = as_columns(IMAGES, lambda x: {"bytes": helpers.encoded(x), "path": None})
    table = pa.table(cells, metadata=metadata)
    pq.write_table(table, tmp_path / "a.parquet")
    assert helpers.store_of(table).labels.names == ["r", "g", "b"]
    assert in_memory(table) == identity(helpers.store_at(tmp_path / "a.parquet"))


def test_an_opened_photo_keeps_its_file_unless_it_was_changed(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(300, 300, 3), dtype=np.uint8)
    path = layouts.put(tmp_path / "a.jpg", helpers.encoded(noise, "JPEG"))
    with Image.open(path) as photo:
        table = {"image": [photo, photo], "label": [0, 1]}
        assert helpers.store_of(table).splits["train"].x.file.read_bytes() == 2 * path.read_bytes()
        photo.paste("red", (0, 0, 300, 300))
        assert (helpers.store_of(table).splits["train"].x[np.arange(2)] == (255, 0, 0)).all()


@pytest.mark.parametrize("key", ["train_x", "train_y", "train_client", "test_y"])
def test_a_change_in_place_is_seen_and_equal_data_is_kept_once(cache, key):
    arrays = helpers.feature_arrays()
    before = in_memory(arrays)
    assert in_memory(arrays) == before and len(list(cache.glob("data/*/"))) == 1
    arrays[key][0] += 1
    assert in_memory(arrays) != before


def test_renamed_users_are_other_users():
    assert in_memory(FEATURES | {"train_client": FEATURES["train_client"] + 100}) != in_memory(
        FEATURES
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((3, 2)), "cannot be a ndarray"),
        ({}, "is empty"),
        ({"x": [[1.0], [2.0]], "y": [0]}, "x has 2, y has 1"),
        ({"x": [[1.0], [2.0, 3.0]], "y": [0, 1]}, r"row 1: the features have the shape \(2,\)"),
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, "row 1: a feature is NaN"),
        ({"x": [1.0, 2.0], "y": [0, 1]}, "row 0: the input is a float"),
        ({"x": [[1.0], [2.0]], "y": [0, None]}, "row 1: the label is missing"),
        ({"x": [[1.0], [2.0]], "y": 3}, "'y' must be a column"),
        ({"image": [Image.new("L", (2, 2)), None], "y": [0, 1]}, "row 1: the input is missing"),
        ({"image": ["gone.png"], "y": [0]}, "row 0: there is no file 'gone.png'"),
        ({"train": {"x": [[1.0]], "y": [0]}, "extra": {}}, "the split 'extra'"),
        (FEATURES | {"train_client": [None] + ["a"] * 239}, "row 0: the user id is missing"),
        (FEATURES | {"train_client": [np.nan] + ["a"] * 239}, "row 0: the user id is missing"),
        (FEATURES | {"train_x": [[1], [2, 3]]}, "train_x is not an array"),
    ],
)
def test_bad_data_is_named_and_leaves_no_cache(cache, data, message):
    with pytest.raises(InputError, match=message):
        in_memory(data)
    assert not list(cache.glob("data/*/"))


@pytest.mark.parametrize("mode", Image.MODES)
def test_pil_images_of_any_mode_to_predict_on(tmp_path, mode):
    path = layouts.put(tmp_path / "a.png", helpers.encoded(np.full((5, 7), 255, np.uint8)))
    if mode.startswith("I"):
        white = Image.new(mode, (7, 5), 65535)
    else:
        white = Image.new(
            "LA" if mode == "La" else "RGBA" if mode == "RGBa" else "RGB", (7, 5), "white"
        )
        white = white.convert(mode)
    names, found = read_inputs([white, path])
    assert (names, read_inputs(white)[0]) == ([0, str(path)], [0])
    np.testing.assert_allclose(ImageFiles(found, Fit(4))[np.arange(2)], 255, atol=1)
