"""Turns image files and arrays, however they were saved, into uint8 pixels of one size."""

import contextlib
import io
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps

from fedjax_dp import placeholders
from fedjax_dp.errors import InputError, explained, strerror

if TYPE_CHECKING:
    import jax

MAX_PIXELS = 2**26  # An 8,192 x 8,192 image.
MAX_FILE_BYTES = 2**28
MAGIC_BYTES = 132
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm"),
    *(".heic", ".heif", ".avif"),  # These get an error, rather than being taken for stray files.
)
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_ArrayT = TypeVar("_ArrayT", np.ndarray, "jax.Array")

# MAX_PIXELS is lower than the size that Pillow warns of, and gives a clearer message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


class Fit(NamedTuple):
    """Resize to `side` x `side`: the whole image or, if `square`, its central square."""

    side: int
    interpolation: str = "bilinear"
    square: bool = False


def central(images: _ArrayT, side: int) -> _ArrayT:
    """[..., H, W, C] -> the central window [..., side, side, C]."""
    top, left = ((length - side) // 2 for length in images.shape[-3:-1])
    return images[..., top : top + side, left : left + side, :]


def resized(pixels: np.ndarray, fit: Fit) -> np.ndarray:
    """[H, W, 3] -> [side, side, 3]. Floats are not rounded, so they match the device's resize."""
    if fit.square:
        pixels = central(pixels, min(pixels.shape[:2]))
    planes = [pixels] if pixels.dtype == np.uint8 else np.moveaxis(pixels, 2, 0)
    size, how = (fit.side, fit.side), _FILTERS[fit.interpolation]
    return np.dstack([np.asarray(Image.fromarray(plane).resize(size, how)) for plane in planes])


def encoded(pixels: np.ndarray, kind: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, **options)
    return buffer.getvalue()


def read_file(path: Path) -> bytes:
    with explained(f"Cannot read {path}", OSError, end=".", cause=strerror):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, too large for an image.")
        return path.read_bytes()


def decode(content: bytes, fit: Fit | None = None, bit_depth: int = 0) -> np.ndarray:
    """Decodes an image file to upright RGB pixels [H, W, 3], resized if `fit` is given."""
    image = _opened(content)
    if fit:
        image.draft(None, (2 * fit.side,) * 2)  # A large JPEG decodes faster at a small scale.
    pixels = pixels_of(image, bit_depth)
    return resized(pixels, fit) if fit else pixels


def unread_format(content: bytes) -> str | None:
    """Names a format of images that is not read and says how to convert it, or gives None."""
    if content[128:MAGIC_BYTES] == b"DICM":
        return "DICOM, which is not read. Convert each file, as with `dcmj2pnm +on2 a.dcm a.png`"
    if content[4:8] == b"ftyp" and content[8:11] in (b"hei", b"hev", b"mif", b"avi"):
        return "HEIC or AVIF, which is not read. Convert them, as with `mogrify -format jpg *.heic`"
    return None


def _opened(content: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.UnidentifiedImageError as error:
        kind = placeholders.described(content) or unread_format(content)
        kind = kind or f"not an image in any of {', '.join(_FORMATS)}. Replace or remove it"
        raise InputError(f"it is {kind}") from error
    except Exception as error:  # Pillow's decoders raise a dozen kinds for damaged files.
        raise InputError(f"the image cannot be decoded: {error}") from error


def pixels_of(image: Image.Image, bit_depth: int = 0) -> np.ndarray:
    """Turns a PIL image of any mode into upright RGB pixels [H, W, 3]."""
    with explained("the image cannot be decoded", Exception):
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width} x {image.height} is over {MAX_PIXELS:,} pixels")
        if not image.width * image.height:
            raise ValueError("it has no pixels")
        if image.mode.startswith("I") or (0 < bit_depth < 16 and _is_deep(image)):
            values = _deep_values(image)
            scaled = values * _depth_scale(values, bit_depth or 16, "it")
            image = Image.fromarray(np.rint(scaled).astype(np.uint8))
        return np.asarray(_to_rgb(ImageOps.exif_transpose(image)))


def decode_with_peak(content: bytes, bit_depth: int) -> tuple[np.ndarray, int | None]:
    """Decodes an image file, and gives its highest value if it has 16 bits."""
    image = _opened(content)
    deep = _is_deep(image)
    return pixels_of(image, bit_depth), int(_deep_values(image).max()) if deep else None


def _is_deep(image: Image.Image) -> bool:
    """Colour shows its 16 bits only in how the file is to be decoded, and only until it is."""
    tiles = str(getattr(image, "tile", ""))
    return image.mode.startswith("I") or bool(re.search(";16[BLN]", tiles))


def _deep_values(image: Image.Image) -> np.ndarray:
    """Upright and in 0..65535. Of colour, Pillow keeps only the upper 8 bits."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        return np.asarray(image)
    return np.asarray(image.convert("RGB")).astype(np.uint16) << 8


def _depth_scale(values: np.ndarray, bits: int, name: str) -> float:
    """Never from the values themselves, or one user's pixels would change another's."""
    if values.min() < 0 or values.max() >= 2**bits:
        raise InputError(
            f"{name} has values from {values.min():,} to {values.max():,}, which do not fit in "
            f"{bits} bits (see data.bit_depth)"
        )
    return 255 / (2**bits - 1)


def as_file(image: Image.Image) -> bytes:
    """Gives the file that a PIL image came from, if it is unchanged, or else a lossless one."""
    pixels = pixels_of(image)
    if image.mode.startswith("I"):
        pixels = _deep_values(image).astype(np.uint16)
    with contextlib.suppress(InputError):
        content = read_file(Path(os.fsdecode(getattr(image, "filename", ""))))
        if np.array_equal(decode(content), pixels):
            return content
    return encoded(pixels, "PNG", compress_level=1)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        values = np.asarray(image)
        image = Image.fromarray(to_uint8(values, pixel_scale([values], "it")))
    elif image.has_transparency_data:
        image = image.convert("LA") if image.mode == "La" else image  # Its only conversion.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def array_inputs(
    x: np.ndarray, name: str, bit_depth: int, splits: Sequence[np.ndarray] = ()
) -> Iterator[np.ndarray]:
    """Streams features [N, D] or images. Those get one scale with the images of all `splits`."""
    if x.ndim < 2 or not x.size or x.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold images or feature vectors, not {x.dtype} {x.shape}.")
    if x.ndim == 2:
        return iter(x)
    pixels = channels_last(x, name)
    scale = pixel_scale([split for split in splits if split.ndim > 2] or [x], name, bit_depth)
    return (to_uint8(image, scale) for image in pixels)


def pixel_scale(arrays: list[np.ndarray], name: str, bit_depth: int = 0) -> float:
    """Finds the factor that takes these images to 0..255, decided once for all splits.

    Every image that is not black must agree with it, so no user can change the others' scale.
    """
    deep = [array for array in arrays if array.dtype != np.uint8]
    if bit_depth and deep and all(array.dtype.kind in "iu" for array in deep):
        return min(_depth_scale(array, bit_depth, name) for array in deep)
    low = float(np.min([array.min() for array in arrays]))
    high = float(np.max([array.max() for array in arrays]))
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} holds NaN or infinite pixels.")
    fractional = any(array.dtype.kind in "fb" for array in arrays)
    if fractional and low > -1e-3 and high < 1 + 1e-3:
        return 255.0
    if low >= 0 and high <= 255 and (high >= 16 or not fractional):
        peaks = [array.max(axis=tuple(range(1, array.ndim))) for array in arrays if array.ndim > 2]
        if any(((peak > 0) & (peak < 1 + 1e-3)).any() for peak in peaks if peak.dtype.kind == "f"):
            raise InputError(f"{name} mixes images in 0..1 and in 0..255. Save them all as uint8.")
        return 1.0
    raise InputError(
        f"{name} has pixels from {low:g} to {high:g}. Save images as 0..255 or as floats in 0..1, "
        "without normalising them: the backbone's own normalisation is applied in training. For "
        "whole numbers of more than 8 bits, set data.bit_depth."
    )


def to_uint8(images: np.ndarray, scale: float) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    return np.rint(np.clip(images.astype(np.float32) * scale, 0, 255)).astype(np.uint8)


def channels_last(images: np.ndarray, name: str) -> np.ndarray:
    """Turns [N, H, W], [N, H, W, C] or [N, C, H, W] into [N, H, W, C], where C is 1 or 3."""
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and images.shape[3] in (1, 3):
        return images
    if images.ndim == 4 and images.shape[1] in (1, 3):
        return images.transpose(0, 2, 3, 1)
    raise InputError(
        f"{name} has the shape {images.shape}. Give features [N, D], or images [N, H, W], "
        "[N, H, W, C] or [N, C, H, W] with 1 or 3 channels."
    )
