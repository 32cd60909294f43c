"""Image folders: SPLIT/CLASS/file or SPLIT/USER/CLASS/file. Without SPLIT, all is training data."""

import collections
import os
import unicodedata
from pathlib import Path

from fedjax_dp.data import images, source
from fedjax_dp.errors import InputError, log, some

_SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
_LAYOUT_RULE = "all images of a split must lie in SPLIT/CLASS/file or SPLIT/USER/CLASS/file"


def visible_files(root: Path) -> list[Path]:
    """Leaves out what systems and tools add, such as .DS_Store. The order is portable."""

    def visible(names: list[str]) -> list[str]:
        return [n for n in names if not n.startswith(".") and n.lower() not in _SYSTEM_NAMES]

    def fail(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    found = []
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        subfolders[:] = visible(subfolders)
        for link in (Path(folder, name) for name in subfolders):
            if link.is_symlink() and Path(folder).resolve().is_relative_to(link.resolve()):
                raise InputError(f"{link} links back to a folder that holds it. Remove the link.")
        found += [Path(folder, name) for name in visible(names)]
    return sorted(found, key=lambda path: [unicodedata.normalize("NFC", p) for p in path.parts])


def images_among(paths: list[Path]) -> list[Path]:
    """The paths whose suffix is an image's. A warning names the others."""
    if others := [path for path in paths if path.suffix.lower() not in images.SUFFIXES]:
        log.warning("Not used, since the name is not an image's: %s.", some(others))
    return [path for path in paths if path.suffix.lower() in images.SUFFIXES]


def read(root: Path, paths: list[Path]) -> source.Source:
    places = [path.relative_to(root).parts[:-1] for path in paths]
    tops = {parts[0] for parts in places if parts}
    mentioned = {top: source.splits_mentioned(top) for top in tops}
    if all(len(found) == 1 for found in mentioned.values()):  # Such as training_set and test_set.
        places = [(min(mentioned[parts[0]]), *parts[1:]) if parts else () for parts in places]
    elif not any(len(parts) > 1 and source.split_named(parts[0]) for parts in places):
        # There are no split folders: a "train" that holds its images directly is a class.
        places = [("train", *parts) for parts in places]
    outermost = (parts[0] if parts else "" for parts in places)
    splits = list(map(source.require_split, outermost, map(str, paths)))
    depths = collections.Counter(zip(splits, map(len, places), strict=True))
    for path, split, parts in zip(paths, splits, places, strict=True):
        usual = max((2, 3), key=lambda depth: depths[split, depth])
        if len(parts) != usual:
            raise InputError(f"{path} is out of place: {_LAYOUT_RULE}.")
    users = [parts[1] if len(parts) == 3 else None for parts in places]
    examples = (
        source.Example(split, images.read_file(path), parts[-1], str(path), user)
        for path, split, parts, user in zip(paths, splits, places, users, strict=True)
    )
    return source.Source(str(root), source.chunked(examples), rows=len(paths))
