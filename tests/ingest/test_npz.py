import numpy as np
import pytest

import helpers
from fedjax_dp import InputError, files
from fedjax_dp.data.users import grouped

IMAGES, FEATURES = helpers.image_arrays(), helpers.feature_arrays()


def stored(tmp_path, arrays, name="data.npz"):
    return helpers.store_at(helpers.save_npz(tmp_path / name, arrays))


def changed(arrays, suffix, change):
    return {k: change(v) if k.endswith(suffix) else v for k, v in arrays.items()}


def test_the_store_holds_what_the_file_did(tmp_path):
    store = stored(tmp_path, FEATURES)
    train = store.splits["train"]
    np.testing.assert_array_equal(train.x, FEATURES["train_x"])
    np.testing.assert_array_equal(train.y, FEATURES["train_y"])
    users = grouped(train)
    ids = FEATURES["train_client"][users.rows].reshape(60, 4)
    assert (ids == ids[:, :1]).all()
    assert store.labels.names == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("suffix", "change"),
    [
        ("_x", lambda x: x / 255),
        ("_x", lambda x: x.astype(np.float32)),
        ("_x", lambda x: x.astype(">i8")),
        ("_x", lambda x: x.transpose(0, 3, 1, 2)),
        ("_x", np.asfortranarray),
        ("_y", lambda y: y[:, None].astype(np.uint8)),
        ("_y", lambda y: y.astype(float)),
        ("_y", lambda y: y.astype(str)),
        ("_y", lambda y: np.eye(3)[y]),
        ("_client", lambda ids: np.char.add("usér ", ids.astype(str))),
        ("_client", lambda ids: (2**62 - ids).astype(bytes)),
    ],
)
def test_other_ways_to_save_the_same_data(tmp_path, suffix, change):
    other = stored(tmp_path, changed(IMAGES, suffix, change), "other.npz")
    assert helpers.content(other) == helpers.content(stored(tmp_path, IMAGES))


def test_keras_names_and_compression(tmp_path):
    renamed = {"_".join(key.split("_")[::-1]).capitalize(): v for key, v in IMAGES.items()}
    np.savez_compressed(tmp_path / "other.npz", **renamed)
    other = helpers.store_at(tmp_path / "other.npz")
    assert helpers.content(other) == helpers.content(stored(tmp_path, IMAGES))


def test_ids_are_text(tmp_path):
    ids = np.array(["7", "007", "7.5", "NA", "nan", "None", "1e3", "1000"] * 2)
    assert stored(tmp_path, IMAGES | {"train_client": ids}).splits["train"].client.max() == 7


def test_numbers_as_labels_keep_their_order_and_leave_no_empty_classes(tmp_path):
    store = stored(tmp_path, changed(IMAGES, "_y", lambda y: np.array([10, 2, 10**9])[y]))
    assert store.labels.names == ["2", "10", "1000000000"]
    assert store.splits["test"].y.tolist() == [1, 0, 2, 1, 0, 2]


def test_a_multi_hot_matrix(tmp_path):
    rng = np.random.default_rng(0)
    arrays = changed(FEATURES, "_y", lambda y: rng.random((len(y), 11)) < 0.2)
    store = stored(tmp_path, arrays)
    assert store.labels.multi_label
    np.testing.assert_array_equal(store.splits["test"].y[np.arange(90)], arrays["test_y"])


def with_value(key, index, value, dtype=float):
    array = FEATURES[key].astype(dtype)
    array[index] = value
    return FEATURES | {key: array}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (with_value("train_x", (17, 2), np.nan), "split train, row 17: a feature is NaN"),
        (with_value("test_x", (3, 0), 1e300), "split test, row 3: .*too large"),
        (with_value("train_y", 4, 0.5), "row 4: the label 0.5"),
        (with_value("train_y", 4, -1), "row 4: .*negative"),
        (with_value("train_client", 5, np.nan), "row 5: the user id nan"),
        (with_value("train_client", 5, "a", object), "train_client holds Python objects"),
        (FEATURES | {"train_y": FEATURES["train_y"][1:]}, "train_y has 239"),
        (FEATURES | {"test_x": FEATURES["test_x"][:, 1:]}, "test has 7 features"),
        (FEATURES | {"val_x": np.zeros((0, 8)), "val_y": np.zeros(0)}, "val_x is empty"),
        (FEATURES | {"val_y": np.zeros(2)}, "lacks the array val_x"),
        (changed(FEATURES, "_y", lambda y: np.eye(3)[y] / 2), "only 0 and 1"),
        (changed(IMAGES, "_x", lambda x: (x - 128.0) / 64), "without normalising"),
        (changed(IMAGES, "_x", lambda x: x[..., :2]), "1 or 3 channels"),
        (IMAGES | {"test_x": IMAGES["test_x"] / 255}, "mixes images in 0..1 and in 0..255"),
        ({"x": np.zeros(3)}, "needs train_x"),
    ],
)
def test_bad_data_is_named_and_leaves_no_cache(tmp_path, cache, arrays, message):
    with pytest.raises(InputError, match=message):
        stored(tmp_path, arrays)
    assert not [path for path in (cache / "data").iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (with_value("test_y", 8, 7), "label '7' .*split test, row 8"),
        (changed(FEATURES, "_y", lambda y: 0 * y), "1 class"),
        ({"test_x": FEATURES["test_x"], "test_y": FEATURES["test_y"]}, "no training split"),
    ],
)
def test_data_that_can_be_scored_but_not_trained_on(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        helpers.dataset_at(helpers.save_npz(tmp_path / "data.npz", arrays))


def test_damaged_files_are_named(tmp_path):
    path = tmp_path / "data.npz"
    np.savez_compressed(path, **IMAGES)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for length in (0, *rng.integers(len(whole), size=10)):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"data\.npz is not a complete"):
            helpers.store_at(path)


def test_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to over"):
        stored(tmp_path, IMAGES)


def test_conversion_happens_once_and_again_after_a_change(tmp_path, monkeypatch):
    first = stored(tmp_path, FEATURES)
    with monkeypatch.context() as patch:
        patch.setattr("fedjax_dp.ingest.readers.arrays.read_npz", lambda *_: pytest.fail("read"))
        assert helpers.content(helpers.store_at(tmp_path / "data.npz")) == helpers.content(first)
    assert helpers.content(stored(tmp_path, helpers.feature_arrays(seed=1))) != helpers.content(
        first
    )
