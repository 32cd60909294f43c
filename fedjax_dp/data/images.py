"""Turns image files and arrays, however they were saved, into uint8 pixels of one size."""

import collections
import contextlib
import io
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from fedjax_dp import placeholders
from fedjax_dp.data import rgb
from fedjax_dp.data.rgb import Picture, Window
from fedjax_dp.errors import InputError, explained, strerror

if TYPE_CHECKING:
    import jax

MAX_FILE_BYTES = 2**28
MAGIC_BYTES = 132
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm"),
    *(".heic", ".heif", ".avif"),  # These get an error, rather than being taken for stray files.
)
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_PNG = b"\x89PNG\r\n\x1a\n"
_TIFF_METADATA = (282, 283, 296, 700, 34665, 34675, 34853)  # Resolution, XMP, EXIF, ICC, GPS.
_DARK = 32
_CHECKED_ARRAYS = 200  # The images of an array whose contrast is looked at.
_ArrayT = TypeVar("_ArrayT", np.ndarray, "jax.Array")

# Pillow warns of metadata, which is not used, and of sizes, of which rgb.MAX_PIXELS is the limit.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.(Tiff|Jpeg)ImagePlugin")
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


def encoded(pixels: np.ndarray, kind: str, **options: object) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, **options)
    return buffer.getvalue()


def read_file(path: Path) -> bytes:
    with explained(f"Cannot read {path}", OSError, end=".", cause=strerror):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, too large for an image.")
        return path.read_bytes()


def window_of(text: str, bit_depth: int = 0) -> Window | None:
    """Parses the settings data.window and data.bit_depth."""
    if not text:
        return Window(0, 2**bit_depth - 1, clips=False) if bit_depth else None
    try:
        low, high = map(float, text.strip("()[] ").split(","))
    except ValueError:
        low = high = math.nan
    if not 0 < high - low < math.inf:
        raise InputError(f"data.window must be LOW,HIGH, as in -1000,400, not {text!r}.")
    if bit_depth and (low, high) != (0, 2**bit_depth - 1):
        raise InputError("data.window and data.bit_depth disagree. Set only one of them.")
    return Window(low, high)


def decode(content: bytes, fit: Fit | None = None, window: Window | None = None) -> np.ndarray:
    """Decodes an image file to upright RGB pixels [H, W, 3], resized if `fit` is given."""
    pixels = picture(content, window, fit).pixels
    return resized(pixels, fit) if fit else pixels


def picture(
    source: bytes | Image.Image, window: Window | None = None, fit: Fit | None = None
) -> Picture:
    """Reads an image file or a PIL image. A large JPEG decodes faster if it is to `fit`."""
    try:
        image = _opened(source) if isinstance(source, bytes) else source
        return rgb.read(rgb.drafted(image, fit.side) if fit else image, window)
    except Exception as error:  # Pillow's decoders raise a dozen kinds for damaged files.
        if isinstance(source, bytes) and (bare := _without_metadata(source)) != source:
            return picture(bare, window, fit)
        damage = "" if isinstance(error, rgb.UnreadableError) else "the image cannot be decoded: "
        raise InputError(f"{damage}{error}") from error


class Losses:
    """Counts the images that lose contrast or frames as they are read.

    A few such images are a data set's odd ones, such as dark frames. Many are misread. If it is
    `strict`, as where each image gets an answer of its own, not one may lose its contrast.
    """

    def __init__(self, window: Window | None, strict: bool = False) -> None:
        self._window, self._strict = window, strict
        self._read, self._lossy = collections.Counter[str](), collections.Counter[str]()
        self._first: dict[str, str] = {}
        self._brightest = 0

    def add(self, read: Picture, where: str) -> None:
        self._read[read.kind] += 1
        self._brightest = max(self._brightest, int(read.pixels.max()))
        if read.loss:
            self._lossy[read.kind] += 1
            self._first.setdefault(read.kind, f"{where}: {read.loss}")

    def check(self) -> list[str]:
        """Refuses the images if many have a loss, and otherwise returns what to warn of."""
        notes = []
        for kind, lossy in self._lossy.items():
            if kind == "deep":
                # A window that was given may rightly leave slices of air or background blank.
                among = self._read[kind]
                bearable = among / 2 if self._window else max(among / 100, min(1, among / 2))
                problem = (
                    f"The contrast of {lossy:,} of {among:,} images is lost in 8 bits, as in "
                    f"{self._first[kind]}. Set data.window=LOW,HIGH to the values that are to be "
                    "black and white, or data.bit_depth to the bits that the camera gives."
                )
            else:
                among = self._read.total()
                bearable = among / 10
                problem = (
                    f"{lossy:,} of {among:,} images are animations or stacks, as "
                    f"{self._first[kind]}. Save the frames to use as one file each."
                )
            if lossy > bearable or (self._strict and kind == "deep"):
                raise InputError(problem)
            notes.append(problem)
        if self._read and self._brightest < _DARK:
            notes.append(
                f"The images are nearly black: the brightest pixel is {self._brightest} of 255. "
                "Save them with the whole range, or set data.window if they have more than 8 bits."
            )
        return notes


def unread_format(content: bytes) -> str | None:
    """Names a format of images that is not read and says how to convert it, or gives None."""
    if content[128:MAGIC_BYTES] == b"DICM":
        return "DICOM, which is not read. Convert each file, as with `dcmj2pnm +on2 a.dcm a.png`"
    if content[4:8] == b"ftyp" and content[8:11] in (b"hei", b"hev", b"mif", b"avi"):
        return "HEIC or AVIF, which is not read. Convert them, as with `mogrify -format jpg *.heic`"
    return None


def _opened(content: bytes) -> Image.Image:
    with contextlib.suppress(Image.UnidentifiedImageError):
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    if content.startswith(tuple(TiffImagePlugin.PREFIXES)):
        tags = Image.Exif()
        tags.load_from_fp(io.BytesIO(content))
        rgb.check_bands(tags)
        bits = tags.get(ExifTags.Base.BitsPerSample, "no")
        raise rgb.UnreadableError(
            f"it is a damaged TIFF, or one whose samples of {bits} bits are in a form that is not "
            "read. Save it as PNG, or as grey float32"
        )
    kind = placeholders.described(content) or unread_format(content)
    kind = kind or f"not an image in any of {', '.join(_FORMATS)}. Replace or remove it"
    raise rgb.UnreadableError(f"it is {kind}")


def _without_metadata(content: bytes) -> bytes:
    """Drops the profile, texts and so on, for whose size or faults Pillow refuses a file whole."""
    if content[:4] in (b"II*\0", b"MM\0*"):
        order: Literal["little", "big"] = "little" if content[:1] == b"I" else "big"
        bare, first = bytearray(content), int.from_bytes(content[4:8], order) + 2
        count = int.from_bytes(content[first - 2 : first], order)
        for start in range(first, first + 12 * count, 12):
            if int.from_bytes(content[start : start + 2], order) in _TIFF_METADATA:
                bare[start : start + 2] = b"\xfe\xfe"  # A private tag, which nothing reads.
        return bytes(bare)
    if not content.startswith(_PNG):
        return content
    chunks, start = [_PNG], len(_PNG)
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 4], "big")
        name = content[start + 4 : start + 8]
        if name[:1].isupper() or name in (b"tRNS", b"eXIf", b"acTL", b"fcTL", b"fdAT"):
            chunks.append(content[start:end])
        start = end
    return b"".join(chunks)


def as_file(image: Image.Image) -> bytes:
    """Gives the file that a PIL image came from, if it is unchanged, or else a lossless one."""
    with explained("the image cannot be decoded", Exception):
        values = rgb.values_of(image)
    with contextlib.suppress(Exception):
        content = read_file(Path(os.fsdecode(getattr(image, "filename", ""))))
        if np.array_equal(rgb.values_of(_opened(content)), values):
            return content
    if not rgb.is_deep(image):
        return encoded(values, "PNG", compress_level=1)
    tags = {ExifTags.Base.PhotometricInterpretation: int(not rgb.is_negative(image))}
    kind = np.float32 if values.dtype.kind == "f" else np.int32
    values = values.astype(np.uint16 if values.dtype.char == "H" else kind)
    return encoded(values, "TIFF", tiffinfo=tags)


def array_inputs(
    x: np.ndarray, name: str, window: Window | None, splits: Sequence[np.ndarray] = ()
) -> Iterator[np.ndarray]:
    """Streams features [N, D] or images. Those must be on one scale with all `splits`' images."""
    if x.size and x.dtype.kind in "SU":
        raise InputError(
            f"{name} holds text, such as {str(x.flat[0])[:40]!r}, and not images or feature "
            "vectors. File names are followed only in a manifest: list them in a CSV file, with "
            "the columns path, label and user."
        )
    if x.ndim < 2 or not x.size or x.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold images or feature vectors, not {x.dtype} {x.shape}.")
    if x.ndim == 2:
        return iter(x)
    batch = channels_last(x, name)
    if x.dtype == np.uint8:
        return iter(batch)
    scale, is_given = window, rgb.is_windowed(x, window) and x.dtype != bool
    if not is_given:
        scale = _usual_window([split for split in splits if split.ndim > 2] or [x], name)

    def pixels(row: int) -> np.ndarray:
        with explained(f"{name}, row {row}", ValueError, end="."):
            return rgb.to_uint8(batch[row], scale)

    # Whole numbers in 0..255 lose nothing, and one image alone may rightly lie outside a window.
    if (is_given and len(x) > 1) or (not is_given and x.dtype.kind == "f"):
        losses = Losses(scale)
        for row in range(0, len(x), math.ceil(len(x) / _CHECKED_ARRAYS)):
            read = pixels(row)
            loss = rgb.lost_contrast(batch[row], read, window)
            losses.add(Picture(read, "deep", loss), f"{name}, row {row}")
        losses.check()
    return map(pixels, range(len(x)))


def _usual_window(arrays: list[np.ndarray], name: str) -> Window:
    """Tells whether these images are in 0..1 or in 0..255.

    Every image that is not black must agree, so no user can change the others' scale.
    """
    low = float(np.min([array.min() for array in arrays]))
    high = float(np.max([array.max() for array in arrays]))
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} holds NaN or infinite pixels.")
    fractional = [array for array in arrays if array.dtype.kind in "fb"]
    if len(fractional) == len(arrays) and low > 1 - rgb.WHITE and high < rgb.WHITE:
        return Window(0, 1)
    if low >= 0 and high <= 255 and (high >= rgb.DIMMEST_BYTE or not fractional):
        peaks = [array.max(axis=tuple(range(1, array.ndim))) for array in fractional]
        if any(((peak > 0) & (peak < rgb.WHITE)).any() for peak in peaks):
            raise InputError(f"{name} mixes images in 0..1 and in 0..255. Save them all as uint8.")
        return Window(0, 255)
    raise InputError(
        f"{name} has pixels from {low:g} to {high:g}. Save images as 0..255 or as floats in 0..1, "
        "without normalising them: the backbone's own normalisation is applied in training. For "
        "a camera's or scanner's values, set data.window=LOW,HIGH or data.bit_depth."
    )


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
