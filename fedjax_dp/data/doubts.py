"""Warnings about data that can be trained on, but is unlikely to be what its owner meant."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from fedjax_dp.data import spelling
from fedjax_dp.data.source import hints_held_out
from fedjax_dp.errors import some

_DARK_16_BITS, _DARK_8_BITS = 2**14, 2**5


def about_places(names: Iterable[str]) -> Iterator[str]:
    """`names` are of files or folders that training rows come from, and that name no split."""
    if doubtful := sorted(filter(hints_held_out, set(names))):
        yield (
            f"The rows from {some(map(repr, doubtful), 3)} train, although that is named like "
            "held-out data. If it is, call the parts train, val and test, or add a split column."
        )


def about_users(rows: Mapping[str, int]) -> Iterator[str]:
    """`rows` is the number of training examples for each user id."""
    if twins := spelling.near_twins(rows):
        yield (
            f"These user ids count as different users: {_pairs(twins)}. If they are one person, "
            "spell them alike: epsilon holds for each id, and not for a person who has two."
        )
    if rounded := [*filter(spelling.is_rounded, rows)]:
        yield (
            f"The user ids {some(map(repr, rounded), 3)} look like long numbers that were rounded, "
            "which mixes people up and gives some a second id. Export the ids again, as text."
        )
    for name in filter(spelling.means_nothing, rows):
        yield (
            f"The user id {name!r} looks like a missing value. Its {rows[name]:,} training rows "
            "count as one user. If they belong to others, give them their ids or remove them."
        )


def about_classes(names: Sequence[str]) -> Iterator[str]:
    if twins := spelling.near_twins(names):
        yield f"These labels count as different classes: {_pairs(twins)}. Spell one class one way."
    # The other words for no value, such as "none" and "unknown", are often meant as classes.
    for name in (name for name in names if name.lower() in ("nan", "<na>", "#n/a", "n/a", "null")):
        yield f"The label {name!r} looks like a missing value, and counts as a class."


def about_pixels(brightest: int, deep_peaks: Sequence[int], bit_depth: int) -> Iterator[str]:
    """`brightest` is of all images as they are stored, and `deep_peaks` of each 16-bit image."""
    if deep_peaks and not bit_depth and np.median(deep_peaks) < _DARK_16_BITS:
        usual, bits = int(np.median(deep_peaks)), max(8, max(deep_peaks).bit_length())
        yield (
            f"The 16-bit images are read as nearly black: their brightest pixel is typically "
            f"{usual:,} of 65,535, and the brightest of all needs {bits} bits. Set data.bit_depth "
            "to the bits that the camera or scanner gives."
        )
    elif brightest < _DARK_8_BITS:
        yield (
            f"The images are nearly black: the brightest pixel is {brightest} of 255. Save them "
            "with the whole range, or check data.bit_depth if they have 16 bits."
        )


def _pairs(twins: list[list[str]]) -> str:
    return some(" and ".join(map(repr, group[:3])) for group in twins)
