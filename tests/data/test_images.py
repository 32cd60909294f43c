import jax
import numpy as np
import pytest
from PIL import Image

import helpers
from fedjax_dp import InputError
from fedjax_dp.data import images
from fedjax_dp.data.preprocess import Preprocessing

GREY = np.random.default_rng(0).integers(0, 256, (6, 9), np.uint8)
RGB = np.dstack([GREY] * 3)


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn it clockwise to show it.
    return helpers.encoded(np.rot90(RGB), exif=exif)


@pytest.mark.parametrize(
    "content",
    [
        helpers.encoded(GREY),
        helpers.encoded(GREY.astype(np.uint16) * 257),
        helpers.encoded(np.float32(GREY / 255), "TIFF"),
        helpers.encoded(Image.fromarray(GREY).convert("P")),
        helpers.encoded(Image.fromarray(RGB).convert("RGBA")),
        helpers.encoded(Image.fromarray(RGB).convert("CMYK"), "TIFF"),
        helpers.encoded(RGB, "WEBP", lossless=True),
        helpers.encoded(RGB, "BMP"),
        rotated(),
    ],
    ids=["grey", "16 bits", "float", "palette", "alpha", "cmyk", "webp", "bmp", "exif"],
)
def test_modes_depths_and_orientations_decode_alike(content):
    np.testing.assert_array_equal(images.decode(content), RGB)


def test_transparency_shows_white():
    assert (images.decode(helpers.encoded(np.zeros((2, 2, 4), np.uint8))) == 255).all()


def test_oversized_and_truncated_images_are_refused():
    with pytest.raises(InputError, match="over 67,108,864 pixels"):
        images.decode(helpers.encoded(Image.new("1", (9000, 9000))))
    with pytest.raises(InputError, match="cannot be decoded"):
        images.decode(helpers.encoded(RGB)[:80])


@pytest.mark.parametrize("size", [5, 20])
def test_resizing_matches_pillow(size):
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.6, 0.7)
    found = Preprocessing(size, mean, std).plain(GREY[None, ..., None])[0]
    resized = Image.fromarray(np.float32(GREY / 255)).resize(
        (size, size), Image.Resampling.BILINEAR
    )
    np.testing.assert_allclose(found, (np.asarray(resized)[..., None] - mean) / std, atol=1e-5)


def test_a_centre_crop_matches_pillow_on_the_host_and_on_the_device():
    image = np.random.default_rng(0).integers(60, 200, (40, 60, 3), np.uint8)
    steps = Preprocessing(28, (0, 0, 0), (1 / 255,) * 3, "bicubic", center_crop=True)
    square = Image.fromarray(image[:, 10:50]).resize((32, 32), Image.Resampling.BICUBIC)
    found = steps.plain(image[None])[0]
    np.testing.assert_allclose(found, np.asarray(square)[2:30, 2:30], atol=1.5)
    on_host = images.resized(np.float32(image), steps.fit())
    np.testing.assert_allclose(steps.plain(on_host[None])[0], found, atol=1e-3)


@pytest.mark.parametrize(("flip", "count"), [("none", 9), ("horizontal", 18), ("both", 36)])
def test_augmentation_gives_every_window_and_flip(flip, count):
    image = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    steps = Preprocessing(14, (0, 0, 0), (1 / 255,) * 3, crop=True, flip=flip)
    keys = jax.random.split(jax.random.key(0), 400)
    found = np.rint(steps.augmented(np.stack([image] * 400), keys)).astype(np.uint8)
    windows = [image[i : i + 14, j : j + 14] for i in range(3) for j in range(3)]
    windows += [w[:, ::-1] for w in windows]
    windows += [w[::-1] for w in windows]
    assert {each.tobytes() for each in found} == {w.tobytes() for w in windows[:count]}
