"""The 1,797 handwritten 8x8 digits that come with scikit-learn (Alpaydin and Kaynak 1998)."""

import numpy as np

from fedjax_dp.data import images
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import Chunk, Source, rows_of


def read(reading: Reading) -> Source:
    """Every fifth image is a test image: 1,437 for training and 360 for testing."""
    from sklearn.datasets import load_digits  # Slow to import, and needed only once.

    reading.note(
        format="scikit-learn's images", label="the digit", split="every fifth is for testing"
    )
    digits = load_digits()
    x = images.to_uint8(digits.images[..., None], 255 / 16)
    test = np.arange(len(x)) % 5 == 0
    chunks = [
        Chunk(split, x[rows], digits.target[rows], rows_of("digits"))
        for split, rows in (("train", ~test), ("test", test))
    ]
    return Source("digits", chunks, rows=len(x))
