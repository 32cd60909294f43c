"""Turns a PIL image of any kind into upright RGB pixels of 8 bits.

The pixels depend on that image and the window alone, so no user's images change how another's are
read. This file imports only NumPy and Pillow, because exported models take it along.
"""

import contextlib
import io
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

MAX_PIXELS = 2**26  # An 8,192 x 8,192 image.
SMALL_PIXELS = 256 * 256  # Images up to this size may reach the device as they are.
_SLACK = 1e-3  # What rounding may add to floats.
WHITE = 1 + _SLACK  # Floats below this are in 0..1.
DIMMEST_BYTE = 16  # Floats that stay below this are not taken to be in 0..255.
# An image keeps its contrast with this many shades. A window that was given may leave fewer.
_SHADES, _SHADES_IN_A_WINDOW = 32, 8
_SAMPLED_PIXELS = 2**14
_NARROWEST_FOR_COLOUR = 2**14 - 1  # The upper 8 bits of 14 leave 64 shades.
_TAG, _TURN = ExifTags.Base, Image.Transpose
_TURNS = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}


class UnreadableError(ValueError):
    """A sound image cannot be made into RGB pixels. The message says why."""


class Window(NamedTuple):
    """The values of an image of more than 8 bits that become black and white.

    A window that does not clip stands for a bit depth. It is for whole numbers only, and values
    outside it are an error.
    """

    low: float
    high: float
    clips: bool = True


class Picture(NamedTuple):
    """An image's pixels, uint8 [H, W, 3], and words for what they lose of it, if anything."""

    pixels: np.ndarray
    kind: str = "plain"  # Or "deep" or "animated".
    loss: str = ""


def read(image: Image.Image, window: Window | None = None) -> Picture:
    """Reads an image, which should not have been loaded yet. Raises ValueError if it cannot."""
    # Of 16-bit colour, Pillow keeps the upper 8 bits. That shows only until the image is loaded.
    has_16_bits = bool(re.search(";16[BLN]", str(getattr(image, "tile", ""))))
    if is_deep(image):
        values = values_of(image)
    elif has_16_bits:
        if window and window.high - window.low < _NARROWEST_FOR_COLOUR:
            raise UnreadableError(
                "it has 16-bit colour, of which only the upper 8 bits are read, and they hold too "
                "little of so narrow a window or bit depth. Save it in 8 bits, or scale it to 16"
            )
        is_whole_range = not window or window[:2] == (0, 65535)
        values = values_of(image).astype(np.uint16) * (257 if is_whole_range else 256)
    elif image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False):
        return Picture(values_of(image), "animated", "only one of its frames is read")
    else:
        return Picture(values_of(image))
    pixels = to_uint8(values, window)
    loss = lost_contrast(values, pixels, window, coarse=not is_deep(image))
    if is_negative(image):
        pixels = 255 - pixels
    return Picture(pixels if pixels.ndim == 3 else np.dstack([pixels] * 3), "deep", loss)


def drafted(image: Any, side: int) -> Image.Image:
    """Opens a large JPEG again at a smaller scale, which decodes faster and suffices for `side`."""
    if image.format in ("JPEG", "MPO") and image.tile and image.width * image.height > SMALL_PIXELS:
        image.fp.seek(0)  # The caller's image must keep its size.
        image = Image.open(io.BytesIO(image.fp.read()))
        image.draft(None, (2 * side, 2 * side))
    return image


def to_uint8(values: np.ndarray, window: Window | None = None) -> np.ndarray:
    """Brings one image's values to 8 bits.

    Without a window, whole numbers have 16 bits, and floats are in 0..1 or else in 0..255.
    """
    if values.dtype == np.uint8:
        return values
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise UnreadableError("it holds NaN or infinite pixels")
    if window is None or not is_windowed(values, window):
        white = 1 if high < DIMMEST_BYTE else 255
        window = Window(0, 65535 if values.dtype.kind in "iu" else white, clips=False)
    if not window.clips and (low < -_SLACK or high > window.high + _SLACK):
        raise UnreadableError(
            f"it has {'negative ' if low < 0 else ''}values from {low:,g} to {high:,g}, outside 0 "
            f"to {window.high:,g} (see data.bit_depth). Set data.window=LOW,HIGH to the values "
            "that are to be black and white"
        )
    shifted = (values - np.float64(window.low)).astype(np.float32)
    return np.rint(np.clip(shifted * (255 / (window.high - window.low)), 0, 255)).astype(np.uint8)


def is_windowed(values: np.ndarray, window: Window | None) -> bool:
    """Tells whether there is a window for values of this type."""
    return window is not None and (window.clips or values.dtype.kind in "iu")


def lost_contrast(
    values: np.ndarray, pixels: np.ndarray, window: Window | None, coarse: bool = False
) -> str:
    """Says how many values have become few shades as `pixels`, or gives "" if they have not.

    Shades are counted, since a hot pixel or a border would make any range look wide. `coarse`
    values have lost their lower bits already.
    """
    sample = np.linspace(0, values.size - 1, min(values.size, _SAMPLED_PIXELS)).astype(int)
    seen, shades = np.unique(values.flat[sample]), np.unique(pixels.flat[sample])
    if len(shades) >= (_SHADES_IN_A_WINDOW if is_windowed(values, window) else _SHADES):
        return ""
    too_dark = not window and values.dtype.kind in "iu" and seen[-1] > 0 and shades[-1] < _SHADES
    if not (too_dark or coarse or len(seen) >= 2 * len(shades)):
        return ""
    loss = f"its values from {seen[0]:,g} to {seen[-1]:,g} become {len(shades)} of 256 shades"
    return loss + (", and of 16-bit colour only the upper 8 bits are read" if coarse else "")


def is_deep(image: Image.Image) -> bool:
    """Tells whether an image is grey and needs a window: it has more than 8 bits, or a sign."""
    signed = _tiff_tags(image).get(_TAG.SampleFormat) == (2,)
    return image.mode == "F" or image.mode.startswith("I") or signed


def is_negative(image: Image.Image) -> bool:
    """Tells whether a deep image's low values are white. Pillow sees to that only in 8 bits."""
    return is_deep(image) and _tiff_tags(image).get(_TAG.PhotometricInterpretation) == 0


def values_of(image: Image.Image) -> np.ndarray:
    """Gives the upright values: [H, W] as stored if the image is deep, or else uint8 [H, W, 3]."""
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableError(f"{image.width} x {image.height} is over {MAX_PIXELS:,} pixels")
    if not image.width * image.height:
        raise UnreadableError("it has no pixels")
    deep, tags = is_deep(image), _tiff_tags(image)
    if tags:
        _prepare_tiff(image, tags)
    image.load()
    # Only the orientation is taken from EXIF, whose other tags cameras often get wrong.
    with contextlib.suppress(Exception):
        image = image.transpose(_TURNS[int(image.getexif()[_TAG.Orientation])])
    if deep:
        values = np.asarray(image)
        if image.mode == "L":
            return values.view(np.int8)
        unsigned = image.mode == "I" and tags and tags.get(_TAG.SampleFormat, (1,)) == (1,)
        return values.view(np.uint32) if unsigned else values
    if image.has_transparency_data:
        image = image.convert("LA") if image.mode == "La" else image  # Its only conversion.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def check_bands(tags: Mapping[int, Any]) -> None:
    """Refuses a TIFF with bands that are neither colour nor transparency."""
    colours = {2: 3, 5: 4, 6: 3, 8: 3}.get(tags.get(_TAG.PhotometricInterpretation, 1), 1)
    has_alpha = bool(np.any(tags.get(_TAG.ExtraSamples, 0)))
    if (bands := tags.get(_TAG.SamplesPerPixel, 1)) > colours + has_alpha:
        raise UnreadableError(
            f"it is a TIFF of {bands} bands, which are not just grey or colour channels. Save one "
            "band as grey, or three as RGB"
        )


def _tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    return getattr(image, "tag_v2", {})


def _prepare_tiff(image: Any, tags: Mapping[int, Any]) -> None:
    """Refuses or mends the TIFFs of which Pillow would silently give a part, or noise."""
    check_bands(tags)
    if image.tile:  # With this hook Pillow does not map the file, which scrambles a turned image.
        image.load_seek = image.fp.seek
    if image.tile and image.is_animated and not image.tell():
        width = image.width
        for page in range(1, image.n_frames):
            image.seek(page)
            is_preview_or_mask = image.tag_v2.get(_TAG.NewSubfileType, 0) & 0b101
            if not is_preview_or_mask and image.width > (width + 1) // 2:
                raise UnreadableError(
                    f"it is a stack of {image.n_frames} pages. Save the pages to use as one file "
                    "each, or save their projection"
                )
        image.seek(0)
    in_planes = tags.get(_TAG.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    if in_planes and max(tags[_TAG.BitsPerSample]) > 8:
        raise UnreadableError("its 16-bit colours lie in separate planes. Save them interleaved")
    for i, tile in enumerate(image.tile):
        if tile[0] == "libtiff":  # It swaps big-endian numbers, which Pillow would swap back.
            layout, *others = tile.args
            image.tile[i] = tile._replace(args=(re.sub(r"B(?=[SF]$)", "N", layout), *others))
