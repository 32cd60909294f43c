"""Images as cameras and scanners write them."""

import io
import json
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import helpers
from fedjax_dp import InputError
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data import images, store
from fedjax_dp.data.columns import EncodedImages, fitted
from fedjax_dp.data.dataset import federate
from fedjax_dp.data.images import Fit
from fedjax_dp.ingest import loading
from layouts import put, tiff
from numbered_images import warnings

SHADES = np.random.default_rng(0).integers(0, 256, (12, 16, 16), np.uint8)
LABELS = ["a"] * 6 + ["b"] * 6
RGB = np.dstack([SHADES[0, :9]] * 3)


def folder(root, contents, suffix="tif"):
    for i, content in enumerate(contents):
        put(root / LABELS[i] / f"{i:02}.{suffix}", content)
    return root


def greys(converted):
    return converted.splits["train"].x[np.arange(12)][..., 0]


@pytest.mark.parametrize("way", ["files", "encoded", "PIL", "array", "arrays"])
@pytest.mark.parametrize(
    ("dtype", "low", "step"),
    [("u2", 29_950, 1), ("u2", 31_744, 8), ("i2", -1000, 8), ("i4", 10**6, 3), ("f4", 293, 0.125)],
)
def test_a_window_gives_what_is_refused_without_it(tmp_path, way, dtype, low, step):
    scans = (low + step * SHADES.astype(float)).astype(dtype)

    def read(window):
        if way in ("files", "encoded"):
            root = folder(tmp_path / "d", (tiff(scan, deflated=True) for scan in scans))
            return helpers.store_at(root, window=window, mixed_sizes=way == "encoded")
        cells = [Image.open(io.BytesIO(tiff(scan))) for scan in scans] if way == "PIL" else scans
        columns = {"image": cells, "label": LABELS}
        return helpers.store_of(columns, window=window, mixed_sizes=way == "arrays")

    with pytest.raises(InputError, match=r"data\.window=LOW,HIGH"):
        read("")
    converted = read(f"{low},{low + 255 * step}")
    x = converted.splits["train"].x
    assert isinstance(x, EncodedImages) == (way in ("encoded", "arrays"))
    np.testing.assert_array_equal(fitted(x, Fit(16))[np.arange(12)][..., 0], SHADES)
    assert not warnings(converted)


def test_a_window_clips_and_leaves_8_bits_alone():
    window = images.window_of("-100, 155")
    scan = np.int16([[-1000, -100, 0, 155, 3000]])
    assert images.decode(tiff(scan), window=window)[0, :, 0].tolist() == [0, 0, 100, 255, 255]
    np.testing.assert_array_equal(images.decode(helpers.encoded(RGB), window=window), RGB)


@pytest.mark.parametrize("window", ["4095", "5,5", "9,1", "0,inf", "nan,1", "a,b", "0,1,2"])
def test_what_is_no_window(window):
    with pytest.raises(InputError, match="must be LOW,HIGH"):
        helpers.store_of(helpers.image_arrays(), window=window)


def test_a_window_must_fit_the_bit_depth_and_the_images(tmp_path):
    with pytest.raises(InputError, match="disagree"):
        images.window_of("0,1023", 12)
    root = folder(tmp_path / "d", map(tiff, SHADES.astype("u2") + 30_000))
    with pytest.raises(InputError, match="contrast of 12 of 12"):
        helpers.store_at(root, window="0,4095")


def test_hot_pixels_and_borders_do_not_hide_lost_contrast(tmp_path):
    scans = SHADES.astype("u2") + 30_000
    scans[:, 0], scans[:, 5, 5] = 0, 65_535
    with pytest.raises(InputError, match="contrast of 12 of 12"):
        helpers.store_at(folder(tmp_path / "d", map(tiff, scans)))


def test_one_dark_frame_neither_stops_nor_changes_the_others(tmp_path):
    scans = SHADES.astype("u2") * 257
    scans[0] = SHADES[0]
    converted = helpers.store_at(folder(tmp_path / "d", map(tiff, scans)))
    np.testing.assert_array_equal(greys(converted)[1:], SHADES[1:])
    assert "contrast of 1 of 12" in warnings(converted)
    scans[1] = SHADES[1]
    with pytest.raises(InputError, match="contrast of 2 of 12"):
        helpers.store_at(folder(tmp_path / "d", map(tiff, scans)))


@pytest.mark.parametrize("deflated", [False, True])
@pytest.mark.parametrize(
    ("dtype", "low"),
    [("i1", -128), (">u2", 9), (">i2", -99), (">i4", -99), (">f4", -99), ("u4", 2**31 - 99)],
)
def test_signs_and_byte_orders(dtype, low, deflated):
    content = tiff((SHADES[0].astype(int) + low).astype(dtype), deflated=deflated)
    pixels = images.decode(content, window=images.window_of(f"{low},{low + 255}"))
    np.testing.assert_array_equal(pixels[..., 0], SHADES[0])


@pytest.mark.parametrize(
    ("dtype", "white", "bits"), [("u1", 255, 0), ("u2", 65_535, 0), ("u2", 4095, 12), ("f4", 1, 0)]
)
def test_white_is_zero(dtype, white, bits):
    values = (255 - SHADES[0]) / 255 * white
    content = tiff((values if dtype == "f4" else values.round()).astype(dtype), {262: 0})
    for file in (content, images.as_file(Image.open(io.BytesIO(content)))):
        pixels = images.decode(file, window=images.window_of("", bits))
        np.testing.assert_array_equal(pixels[..., 0], SHADES[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tiff(np.zeros((4, 4, 13), "u2")), "13 bands"),
        (tiff(np.zeros((4, 4, 3), "u1")), "3 bands"),
        (tiff(np.zeros((4, 4, 4), "u1"), {262: 2}), "4 bands"),
        (tiff(np.zeros((4, 4, 4), "u2"), {262: 2, 338: 0}), "4 bands"),
        (tiff(np.zeros((4, 4, 3), "u2"), {262: 2, 284: 2}), "separate planes"),
        (tiff(np.zeros((4, 4), "f8")), "64 bits"),
        (tiff(np.full((4, 4), np.nan, "f4")), "NaN"),
        (tiff(np.float32([[0.2, 1.3]])), "outside 0 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tiffs_that_are_no_picture(content, message):
    with pytest.raises(InputError, match=message):
        images.decode(content)


def pages(kind, *others):
    more = [*map(Image.fromarray, others)]
    return helpers.encoded(SHADES[0], kind, save_all=True, append_images=more)


def test_a_stack_is_refused_and_a_pyramid_is_not():
    for stack in (pages("TIFF", *SHADES[1:5]), pages("TIFF", *[np.zeros((40, 40), "u1")] * 4)):
        with pytest.raises(InputError, match="stack of 5 pages"):
            images.decode(stack)
    pyramid = pages("TIFF", SHADES[0, ::2, ::2], SHADES[0, ::4, ::4])
    np.testing.assert_array_equal(images.decode(pyramid)[..., 0], SHADES[0])
    assert images.picture(pages("MPO", SHADES[1])).kind == "plain"  # A phone's depth map.


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_animations_are_refused_unless_they_are_strays(tmp_path, kind):
    moving = pages(kind, SHADES[1])
    with pytest.raises(InputError, match="12 of 12 images are animations"):
        helpers.store_at(folder(tmp_path / "all", [moving] * 12, "png"))
    root = folder(tmp_path / "one", [moving, *map(helpers.encoded, SHADES[1:])], "png")
    assert "1 of 12 images are animations" in warnings(helpers.store_at(root))


def exif(*entries):
    rows = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + rows + bytes(4)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_no_other_exif_tag_keeps_an_image_from_standing_upright(kind):
    rng = np.random.default_rng(0)
    for orientation in [*range(1, 9)] * 8:
        turn = (274, 3, 1, bytes([orientation]))
        sound = Image.open(io.BytesIO(helpers.encoded(RGB, kind, exif=exif(turn))))
        tag = rng.choice([271, 282, 283, 296, 306, 531, 34665, 34853])
        odd = (tag, rng.integers(14), rng.choice([0, 1, 3, 10**6]), rng.bytes(4))
        content = helpers.encoded(RGB, kind, exif=exif(turn, odd))
        np.testing.assert_array_equal(images.decode(content), ImageOps.exif_transpose(sound))


def test_a_tiff_whose_resolution_is_text():
    sound = helpers.encoded(RGB, "TIFF", tiffinfo={282: 72, 283: 72, 296: 3})
    mistyped = sound.replace(struct.pack("<HH", 282, 5), struct.pack("<HH", 282, 2))
    assert mistyped != sound
    np.testing.assert_array_equal(images.decode(mistyped), RGB)


def test_a_png_s_metadata_may_be_large_or_damaged():
    notes, turned = PngImagePlugin.PngInfo(), exif((274, 3, 1, b"\6"))
    notes.add_text("scanner", "a" * 2**21, zip=True)
    for extra in ({"icc_profile": bytes(2**21)}, {"pnginfo": notes}):
        content = helpers.encoded(np.rot90(RGB), exif=turned, **extra)
        np.testing.assert_array_equal(images.decode(content), RGB)
    damaged = helpers.encoded(RGB, dpi=(72, 72)).replace(b"pHYs\0", b"pHYs\1")
    np.testing.assert_array_equal(images.decode(damaged), RGB)


def test_an_earlier_store_opens_and_is_not_reused(tmp_path, cache, monkeypatch):
    scans = np.rint(np.tile(SHADES, (1, 20, 20)) / 255 * 4095).astype("u2")
    root = folder(tmp_path / "data", map(tiff, scans))
    with monkeypatch.context() as patch:
        patch.setattr(loading, "_CONVERTER_VERSION", 8)
        helpers.store_at(root, bit_depth=12)
    (old,) = cache.glob("data/*/")
    meta = json.loads((old / "meta.json").read_text())
    del meta["splits"]["train"]["window"]
    meta["splits"]["train"]["identities"], meta["format_version"] = [], 2
    (old / "meta.json").write_text(json.dumps(meta))
    (old / "checksums.json").unlink()
    x = store.open_store(old).splits["train"].x
    new = helpers.store_at(root, bit_depth=12).splits["train"].x
    assert new.file != x.file
    np.testing.assert_array_equal(x[np.arange(2)], new[np.arange(2)])


@pytest.mark.parametrize("copies", [0, 2])
def test_held_out_copies_of_training_images_are_counted(capsys, copies):
    arrays = {"train_x": SHADES[:8], "train_y": [0, 1] * 4, "train_client": np.arange(8)}
    test = {"test_x": SHADES[8 - copies : 12 - copies], "test_y": [0] * 4}
    federate(helpers.store_of(arrays | test), DataConfig())
    assert ("2 of the 4 test images are copies" in capsys.readouterr().err) == bool(copies)
    same = {"train_x": SHADES[[0] * 8]} if copies else {}
    federate(helpers.store_of(arrays | same), DataConfig(val_clients=3))
    assert ("3 of the 3 val images are copies" in capsys.readouterr().err) == bool(copies)
