"""Images are decoded once, and sent to a device once a run or once a round."""

import dataclasses
import shutil
import types

import numpy as np
import pytest

import fedjax_dp
import helpers
import tiny_backbone
from fedjax_dp.data import images, pixels
from fedjax_dp.data.columns import EncodedImages
from fedjax_dp.engine.feeding import RowCache
from fedjax_dp.engine.hardware import Hardware

PHOTOS = np.random.default_rng(0).integers(256, size=(6, 5, 5, 3), dtype=np.uint8)


@pytest.fixture
def decoded(monkeypatch):
    calls, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *given: calls.append(1) or decode(*given))
    return calls


@pytest.fixture
def column(tmp_path):
    contents = [helpers.encoded(photo) for photo in PHOTOS]
    (tmp_path / "x.bin").write_bytes(b"".join(contents))
    return EncodedImages(tmp_path / "x.bin", np.cumsum([0, *map(len, contents)]), (5, 5, 3))


def test_an_image_is_decoded_when_first_needed_and_not_by_the_next_run(column, decoded):
    for rows, total in (([[1, 4], [4, 1]], 2), ([4, 0, 1], 3), ([0, 1, 4], 3)):
        np.testing.assert_array_equal(pixels.cached(column, "a")[np.array(rows)], PHOTOS[rows])
        assert len(decoded) == total


def test_other_images_or_another_size_get_other_pixels(column, decoded):
    resized = dataclasses.replace(column, native=())
    found = [
        pixels.cached(*each)[np.arange(1)]
        for each in ((column, "a"), (column, "b"), (resized, "a"))
    ]
    assert len(decoded) == 3 and found[2].shape == (1, 224, 224, 3)


def test_an_image_that_a_crash_left_half_written_is_decoded_again(column, decoded, cache):
    pixels.cached(column, "a")[np.arange(6)]
    (file,) = cache.rglob("pixels.bin")
    file.write_bytes(file.read_bytes()[:-100])
    np.testing.assert_array_equal(pixels.cached(column, "a")[np.arange(6)], PHOTOS)
    assert len(decoded) == 6 + 2


def test_the_cache_gives_way_when_the_disk_is_short(column, decoded, monkeypatch, capsys):
    cached = pixels.cached(column, "a")
    cached[np.arange(2)]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=10**6))
    for _ in range(2):
        np.testing.assert_array_equal(cached[np.arange(6)], PHOTOS)
    assert len(decoded) == 2 + 4 + 4 and capsys.readouterr().err.count("nearly full") == 1


@pytest.mark.parametrize("room", [0, 9, 14, 1000])
def test_every_call_gets_its_rows_whatever_the_room(room, monkeypatch):
    monkeypatch.setattr(Hardware, "row_cache_bytes", 8 * room)
    rng, x = np.random.default_rng(room), np.arange(60, dtype=np.float32).reshape(30, 2)
    cache, calls = RowCache(x, helpers.hardware(2), 8), rng.integers(30, size=(40, 2, 4, 2))
    requests = [cache.request(rows) for rows in calls]  # They run ahead of the devices.
    for rows, request in zip(calls, requests, strict=True):
        loaded = None if request.missing is None else x[request.missing]
        np.testing.assert_array_equal(cache.fetch(request, loaded), x[rows])


@pytest.mark.parametrize(("room", "times"), [(0, 6), (60, 2), (1000, 1)])
def test_an_image_is_sent_once_a_round_or_once_a_run(room, times, tmp_path, monkeypatch):
    """Without room it is sent in each of 3 epochs of 2 rounds."""
    sent, fetch = [], RowCache.fetch

    def counting(self, request, loaded):
        padding = 0 if request.destinations is None else request.destinations == self._length
        sent.append(0 if loaded is None else request.missing.size - np.sum(padding))
        return fetch(self, request, loaded)

    monkeypatch.setattr(RowCache, "fetch", counting)
    monkeypatch.setattr(Hardware, "row_cache_bytes", room * 8 * 8 * 3)
    monkeypatch.setattr(Hardware, "useful_limits", lambda *_: helpers.Limits(8, 8))
    config = tiny_backbone.CONFIG | {"model.tune": "film", "rounds": 2, "client.epochs": 3}
    fedjax_dp.train(config, tmp_path, data=helpers.image_arrays(users=80))
    assert sum(sent) == pytest.approx(times * 160, rel=0.1 * (room < 160))
