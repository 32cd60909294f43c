import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import helpers
from fedjax_dp import InputError
from fedjax_dp.data import images, writing
from fedjax_dp.data.columns import EncodedImages, fitted
from fedjax_dp.data.images import Fit
from fedjax_dp.ingest.readers import parquet

ARRAYS = helpers.image_arrays()


def columns(split):
    found = {
        "img": [{"bytes": helpers.encoded(x), "path": None} for x in ARRAYS[f"{split}_x"]],
        "fine_label": ARRAYS[f"{split}_y"].tolist(),
    }
    return found | ({"writer_id": ARRAYS["train_client"].tolist()} if split == "train" else {})


def write(path, columns, names=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns)
    if names:
        features = {"img": {"_type": "Image"}} | {
            column: {"names": each, "_type": "ClassLabel"} for column, each in names.items()
        }
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = table.replace_schema_metadata(metadata)
    pq.write_table(table, path)
    return path


@pytest.fixture
def expected(tmp_path):
    return helpers.content(helpers.store_at(helpers.save_npz(tmp_path / "same.npz", ARRAYS)))


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00002", "data/train-00001-of-00002", "data/test-00000-of-00001"),
        ("Train/0000", "Train/0001", "Test/0000"),
    ],
)
def test_shards_equal_the_same_data_in_an_npz(tmp_path, expected, names):
    root = tmp_path / "my test set"
    for name, rows in zip(names[:2], (slice(7), slice(7, None)), strict=True):
        write(root / f"{name}.parquet", {k: v[rows] for k, v in columns("train").items()})
    write(root / f"{names[2]}.parquet", columns("test"))
    (root / "._train.parquet").write_bytes(b"macOS")
    assert helpers.content(helpers.store_at(root)) == expected


def test_one_file_with_a_split_column_and_other_names(tmp_path):
    train, test = columns("train"), columns("test")
    table = {
        "Photo": [cell["bytes"] for cell in train["img"] + test["img"]],
        "LABEL": pa.array(map(str, train["fine_label"] + test["fine_label"])).dictionary_encode(),
        "who": train["writer_id"] + [99] * 6,
        "Split": ["train"] * 16 + ["Test"] * 6,
    }
    store = helpers.store_at(write(tmp_path / "all.parquet", table), client="who")
    np.testing.assert_array_equal(store.splits["test"].x, ARRAYS["test_x"])
    np.testing.assert_array_equal(store.splits["train"].client, ARRAYS["train_client"])


def test_class_names_and_coarse_labels(tmp_path):
    table = columns("train") | {"coarse_label": (ARRAYS["train_y"] // 2).tolist()}
    names = {"fine_label": ["red", "green", "blue", "unused"], "coarse_label": ["warm", "cold"]}
    store = helpers.store_at(write(tmp_path / "a.parquet", table, names))
    assert store.labels.names == names["fine_label"]
    np.testing.assert_array_equal(store.splits["train"].y, ARRAYS["train_y"])
    np.testing.assert_array_equal(store.splits["train"].coarse, ARRAYS["train_y"] // 2)


def test_features_with_lists_of_labels(tmp_path):
    table = {"features": [[0.5, 1], [2, 3], [4, 5]], "labels": [["b", "a"], [], ["b"]]}
    store = helpers.store_at(write(tmp_path / "a.parquet", table))
    assert store.splits["train"].x.tolist() == table["features"]
    assert store.splits["train"].y[np.arange(3)].tolist() == [[1, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize("sides", [(8, 8, 12), (300, 300, 300)])
def test_large_or_mixed_images_stay_encoded(tmp_path, sides):
    files = [helpers.encoded(np.full((s, s, 3), 50 * i, np.uint8)) for i, s in enumerate(sides)]
    path = write(tmp_path / "a.parquet", {"image": files, "label": [0, 1, 0]})
    x = helpers.store_at(path).splits["train"].x
    assert isinstance(x, EncodedImages)
    assert x.file.stat().st_size == sum(map(len, files))
    pixels = fitted(x, Fit(16))[np.array([[2, 0], [2, 1]])]
    assert pixels.shape == (2, 2, 16, 16, 3)
    assert pixels.mean(axis=(2, 3, 4)).tolist() == [[100, 0], [100, 50]]


def test_label_vectors_are_not_taken_for_lists_of_classes(tmp_path):
    table = {"features": [[0.5], [2], [4]], "labels": [[0, 0, 1], [1, 0, 1], [0, 0, 0]]}
    store = helpers.store_at(write(tmp_path / "a.parquet", table))
    assert store.splits["train"].y[np.arange(3)].tolist() == table["labels"]


def test_images_that_stay_encoded_to_save_space_give_the_same_pixels(tmp_path, monkeypatch):
    pixels = np.broadcast_to(np.uint8([0, 90, 200])[:, None, None, None], (3, 40, 30, 3))
    table = {"image": [helpers.encoded(each.copy()) for each in pixels], "label": [0, 1, 0]}
    decoded = helpers.store_at(write(tmp_path / "a.parquet", table))
    monkeypatch.setattr(writing, "_FREE_BYTES", 0)
    encoded = helpers.store_at(write(tmp_path / "b.parquet", table))
    assert isinstance(encoded.splits["train"].x, EncodedImages)
    assert helpers.content(encoded) == helpers.content(decoded)
    np.testing.assert_array_equal(fitted(encoded.splits["train"].x, Fit(8))[np.arange(3)], pixels)


def with_cell(column, row, value):
    table = columns("train")
    table[column][row] = value
    return table


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (with_cell("img", 3, {"bytes": b"text", "path": None}), "row 3: it is not an image"),
        (with_cell("img", 3, {"bytes": None, "path": "a.png"}), "row 3: the input is missing"),
        (with_cell("fine_label", 2, None), "row 2: the label is missing"),
        (with_cell("fine_label", 2, 3), "row 2: the label 3 is past the 3 classes"),
        (with_cell("writer_id", 9, None), "row 9: the user id is missing"),
        (columns("train") | {"user": [0] * 16}, "data.client_column"),
        ({"img": columns("train")["img"], "kind": [0] * 16}, "data.label_column"),
        ({"x": [[1.0], [1.0, 2.0]], "y": [0, 1]}, "row 1: 2 features, not 1"),
        ({"image": ["a.png", "b.png"], "y": [0, 1]}, "row 0: there is no file 'a.png'"),
        ({"x": [{"a": 1}] * 2, "y": [0, 1]}, "'x' cannot be the input"),
    ],
)
def test_bad_tables_are_named(tmp_path, table, message):
    path = write(tmp_path / "bad.parquet", table, {"fine_label": ["r", "g", "b"]})
    with pytest.raises(InputError, match=f"bad.parquet.*{message}"):
        helpers.store_at(path)


def test_a_truncated_file_and_a_missing_shard(tmp_path):
    path = write(tmp_path / "set/train-00000-of-00003.parquet", columns("train"))
    write(tmp_path / "set/train-00002-of-00003.parquet", columns("train"))
    with pytest.raises(InputError, match="only the shards 0, 2 of 3"):
        helpers.store_at(tmp_path / "set")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{path.name} is not a complete"):
        helpers.store_at(path)


def one_long_list(values, rows=200):
    ends = np.r_[0, len(values) - np.arange(rows)[::-1]]
    return pa.ListArray.from_arrays(ends.astype(np.int32), values)


def repeated(value, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [value])


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("x", [bytes(2**21), *[b"a"] * 199]),
        ("x", one_long_list(np.zeros(2**19 + 1))),
        ("y", one_long_list(repeated("a" * 2**12, 2**10))),
    ],
    ids=["bytes", "numbers", "texts"],
)
def test_one_huge_row_among_small_ones_is_refused(tmp_path, monkeypatch, column, cells):
    monkeypatch.setattr(images, "MAX_FILE_BYTES", 2**20)
    table = pa.table({"x": [[1.0]] * 200, "y": [0] * 200} | {column: cells})
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd", store_schema=False)
    with pytest.raises(InputError, match="rows of over 1 MiB"):
        helpers.store_at(tmp_path / "a.parquet")


def test_sparse_vectors_pack_well_and_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_FILE_BYTES", 2**20)
    x = np.eye(200, 2000)
    path = write(tmp_path / "a.parquet", {"x": list(x), "y": [0, 1] * 100})
    np.testing.assert_array_equal(helpers.store_at(path).splits["train"].x, x)


def test_a_large_value_that_repeats_comes_a_few_rows_at_a_time(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": repeated(bytes(2**24), 500)}), path, store_schema=False)
    with pq.ParquetFile(path) as file:
        assert next(parquet.batches(path, file, "x")).nbytes < 2**27
