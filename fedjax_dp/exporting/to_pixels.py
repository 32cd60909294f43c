"""The code with which an exported model reads images. It is training's own, copied as it is."""

import inspect

from fedjax_dp.aliases import Json
from fedjax_dp.data import rgb

_ENTRY = '''

WINDOW = {window!r}  # As the model was trained.


def to_pixels(image, window=None):
    """A PIL image, as it was opened -> upright uint8 [H, W, 3].

    `window` is (low, high), for images of more than 8 bits that differ from the model's.
    """
    picture = read(drafted(image, {side}), Window(*window) if window else WINDOW)
    if picture.loss and not window:
        raise ValueError(
            f"This image cannot be read in 8 bits: {{picture.loss}}. Give one frame, and "
            "window=(LOW, HIGH) with the values that are to be black and white."
        )
    return picture.pixels
'''


def description(window: rgb.Window | None) -> Json:
    """Says in export.json how an image of more than 8 bits becomes uint8."""
    return {
        "window": window and {"low": window.low, "high": window.high, "clips": window.clips},
        "to_uint8": (
            "8-bit images stay as they are. Others become round(255 * (value - low) / (high - "
            "low)), within 0 and 255. A window that does not clip is only for whole numbers within "
            "it. Without a window, those are in 0..65535, and floats in 0..1 or else in 0..255."
        ),
    }


def code(takes: Json) -> str:
    """Writes a module with the function `to_pixels`, for the "input" of export.json."""
    window = takes["window"] and rgb.Window(**takes["window"])
    return inspect.getsource(rgb) + _ENTRY.format(window=window, side=takes["resize"])
