"""The cache of stores and pixels: private, checked, and no larger than it must be."""

import gc
import os

import numpy as np
import pytest

import helpers
import layouts
from fedjax_dp import InputError
from fedjax_dp.data import pixels, store, writing
from fedjax_dp.ingest import labels

ARRAYS = helpers.feature_arrays()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("always_checked", [0, 2**28])
def test_damage_of_the_same_length_is_named_and_mended(
    tmp_path, cache, monkeypatch, in_memory, always_checked
):
    monkeypatch.setattr(store, "_ALWAYS_CHECKED_BYTES", always_checked)
    path = helpers.save_npz(tmp_path / "a.npz", ARRAYS)
    helpers.store_at(path, ARRAYS if in_memory else None)
    (folder,) = cache.glob("data/*/")
    whole = {file: file.read_bytes() for file in folder.glob("*/*")}
    assert len(whole) == 7
    for file in whole:
        flip_a_bit(file)
        os.utime(file, (0, 0))
        with pytest.raises(InputError, match=f"{file.parent.name}/{file.name} is damaged"):
            store.open_store(folder)
        helpers.store_at(path, ARRAYS if in_memory else None)
        assert {file: file.read_bytes() for file in whole} == whole


def test_a_large_file_that_nothing_has_touched_is_not_read(tmp_path, monkeypatch):
    path = helpers.save_npz(tmp_path / "a.npz", ARRAYS)
    expected = helpers.content(helpers.store_at(path))
    monkeypatch.setattr(store, "_ALWAYS_CHECKED_BYTES", 0)
    monkeypatch.setattr(store, "_crc", lambda path: pytest.fail(f"{path} was read"))
    assert helpers.content(helpers.store_at(path)) == expected


@pytest.mark.parametrize("encoded", [False, True])
def test_a_store_is_replaced_unless_it_is_open(tmp_path, cache, monkeypatch, encoded):
    def changed(grey):
        image = helpers.encoded(np.full((20, 20, 3), grey, np.uint8))
        for name in ("a/1.png", "a/2.png", "b/3.png"):
            layouts.put(tmp_path / "data" / name, image + bytes(grey))
        return helpers.store_at(tmp_path / "data").splits["train"].x

    if encoded:
        monkeypatch.setattr(writing, "_FREE_BYTES", 0)
    helpers.store_of(ARRAYS)  # Of another origin, so it stays.
    first, second = changed(50), changed(60)
    assert len(list(cache.glob("data/*/"))) == 3
    assert (first[np.arange(3)].mean(), second[np.arange(3)].mean()) == (50, 60)
    del first, second
    gc.collect()
    assert changed(70)[np.arange(3)].mean() == 70
    assert len(list(cache.glob("data/*/"))) == 2


def test_stores_and_pixels_are_private(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(writing, "_FREE_BYTES", 0)
    train = helpers.store_at(layouts.flair_raw(tmp_path / "data"), mixed_sizes=True).splits["train"]
    pixels.cached(train.x, train.x_digest)[np.arange(2)]
    made = [*cache.glob("*/*/"), *cache.glob("*/*/**/*")]
    assert {"x.bin", "pixels.bin", "meta.json"} < {path.name for path in made}
    assert not [path for path in made if path.stat().st_mode & 0o077]


def test_the_pixel_cache_maps_no_file_that_could_have_holes(tmp_path, cache):
    """On a full disk, a mapping's holes kill the process, as what was cut off its file does."""
    train = helpers.store_at(layouts.flair_raw(tmp_path / "data"), mixed_sizes=True).splits["train"]
    cached, rows = pixels.cached(train.x, train.x_digest), np.array([5, 1])
    for _ in range(2):
        np.testing.assert_array_equal(cached[rows], train.x[rows])
    for file in cache.glob("pixels/*/*"):
        os.truncate(file, 0)
    np.testing.assert_array_equal(cached[rows], train.x[rows])


@pytest.mark.parametrize(
    ("y", "settings"),
    [(np.arange(4), {}), (np.eye(4), {}), (np.arange(4) % 2, {"classes": "0,1,2,3"})],
)
def test_the_limit_on_classes(monkeypatch, y, settings):
    arrays = {"train_x": np.ones((4, 2)), "train_y": y}
    monkeypatch.setattr(labels, "MAX_CLASSES", 4)
    assert len(helpers.store_of(arrays, **settings).labels.names) == 4
    monkeypatch.setattr(labels, "MAX_CLASSES", 3)
    with pytest.raises(InputError, match="over 3 classes"):
        helpers.store_of(arrays, **settings)
