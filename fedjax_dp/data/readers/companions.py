"""Masks and other pictures that come with a data set's images, and are not examples themselves."""

import collections
import re
from pathlib import Path

from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import split_named, words_of
from fedjax_dp.errors import some

Places = dict[Path, tuple[str, ...]]  # An image -> the folders between the root and it.

_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
_ANNOTATION = r"masks?|labels?|annotations?|seg|segmentations?|gt|groundtruth|truth|thumbnails?"
_MASK_OF = re.compile(r"(.+?)[ _.-](masks?|seg|segmentation|gt)([ _-]?\d+)?", re.IGNORECASE)
_MASK_FIRST = re.compile(r"(?:mask|seg|gt)[ _.-](.+)", re.IGNORECASE)
_IMAGE_WORD = re.compile(r"^(img|image)[ _.-]|[ _.-](img|image)$", re.IGNORECASE)


def is_annotation(folder: str) -> bool:
    """Whether a folder is named like "masks" or "lung_masks". A class may be named so too."""
    return any(re.fullmatch(_ANNOTATION, word) for word in words_of(folder)[-1:])


def without(places: Places, reading: Reading) -> Places:
    """Leaves out the companions, and takes folders such as CLASS/images/ out of the places."""
    stems: dict[tuple[str, ...], set[str]] = collections.defaultdict(set)  # Of all in or below.
    children: dict[tuple[str, ...], set[str]] = collections.defaultdict(set)
    direct = {(place, path.stem) for path, place in places.items()}
    for place, stem in direct:
        for depth, name in enumerate(place):
            children[place[:depth]].add(name)
            stems[place[: depth + 1]].add(stem)

    def accompanies(folder: tuple[str, ...], main: tuple[str, ...]) -> bool:
        return folder != main and (is_annotation(folder[-1]) or stems[folder] == stems[main])

    wrappers = [folder for folder in stems if folder[-1].lower() in _IMAGE_FOLDERS]
    if not wrappers and (views := parallel_folders(places)):
        # One person's photos with and without a "mask" may have the same name.
        mains = [n for n in views if not is_annotation(n) or n.lower().endswith("mask")]
        wrappers = [folder for folder in stems if [folder[-1]] == mains]
    beside = {
        main: {(*main[:-1], name) for name in children[main[:-1]]} - {main} for main in wrappers
    }
    if not all(accompanies(other, main) for main in wrappers for other in beside[main]):
        beside = {}  # Then "images" is one class or user among others.
    dropped = {other for others in beside.values() for other in others} - set(beside)
    # As in CLASS/1.png with CLASS/masks/1.png.
    dropped |= {
        folder
        for folder in stems
        if is_annotation(folder[-1])
        and all((folder[:-1], _masked(s) or s) in direct for s in stems[folder])
    }
    kept, masks = {}, []
    originals = direct | {(place, _IMAGE_WORD.sub("", stem)) for place, stem in direct}
    for path, place in places.items():
        folders = [place[: depth + 1] for depth in range(len(place))]
        if dropped.intersection(folders):
            continue
        # In a class such as "with_mask", any image may well be called "mask_1".
        first = None if "mask" in "/".join(place).lower() else _MASK_FIRST.fullmatch(path.stem)
        if (place, first[1] if first else _masked(path.stem)) in originals:
            masks.append(path.name)
        else:
            kept[path] = tuple(folder[-1] for folder in folders if folder not in beside)
    if names := [*sorted({f"{folder[-1]}/" for folder in dropped}), *masks]:
        reading.leave_out(some(map(repr, names), 3), "they look like the images' masks or copies")
    return kept


def parallel_folders(places: Places) -> list[str]:
    """Innermost folders that hold the same examples, as cat/rgb/ and cat/depth/ do.

    Classes may each count their files from 1, but then the names recur in other folders too.
    """
    names = {place[-1] for place in places.values() if place}
    homes: dict[str, set[tuple[str, ...]]] = collections.defaultdict(set)
    for path, place in places.items():
        homes[path.stem].add(place)
    parents = {place[:-1] for place in places.values()}
    if len(names) < 2 or len(parents) < 2 or any(not p or split_named(p[-1]) for p in parents):
        return []
    for found in homes.values():
        if len(found) != len(names) or len({place[:-1] for place in found}) > 1:
            return []
    return sorted(names)


def _masked(stem: str) -> str | None:
    """The name of the image that a file such as "12_mask" is the mask of."""
    return match[1] if (match := _MASK_OF.fullmatch(stem)) else None
