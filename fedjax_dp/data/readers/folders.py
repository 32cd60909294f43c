"""Image folders: SPLIT/CLASS/file or SPLIT/USER/CLASS/file. Without SPLIT, all is training data."""

import collections
import os
import re
import unicodedata
from pathlib import Path

from fedjax_dp.data import doubts, images, source, spelling
from fedjax_dp.data.readers import companions
from fedjax_dp.data.readers.companions import Places
from fedjax_dp.data.reading import Reading
from fedjax_dp.errors import InputError, log, some

FORMAT = "image folders"
_SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
_SIZE = re.compile(r"\d ?px$|(^|\D)(\d{2,4})x\2$")
_NO_CLASS = re.compile(r"(?i)^(masks|labels|annotations)$|(^|[ _-])(gt|ground[ _]?truth)$")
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


def read(root: Path, paths: list[Path], reading: Reading) -> source.Source:
    places = {path: path.relative_to(root).parts[:-1] for path in paths}
    if not reading.columns.format_1:
        places = _with_the_split_first(root, companions.without(places, reading))
    places = _by_split(places, reading)
    if not reading.columns.format_1:
        places = _without_unlabelled_splits(places, reading)
    if not reading.columns.format_1:
        _refuse_masks_as_a_class({parts[-1] for parts in places.values()}, root)
    depths = collections.Counter((parts[0], len(parts)) for parts in places.values())
    for path, parts in places.items():
        if len(parts) != max((2, 3), key=lambda depth: depths[parts[0], depth]):
            raise InputError(f"{path} is out of place: {_LAYOUT_RULE}.")
    _note(places, reading)
    examples = (
        source.Example(split, images.read_file(path), label, str(path), user[0] if user else None)
        for path, (split, *user, label) in places.items()
    )
    return source.Source(str(root), source.chunked(examples), rows=len(places))


def _with_the_split_first(root: Path, places: Places) -> Places:
    """CLASS/SPLIT/file -> SPLIT/CLASS/file. What lies above SPLIT/CLASS/ is a data set's folder."""
    splits = {source.split_named(parts[1]) if len(parts) > 1 else None for parts in places.values()}
    if None in splits or len(splits) < 2:
        return places
    if all(len(parts) == 2 for parts in places.values()):
        return {path: parts[::-1] for path, parts in places.items()}
    tops = sorted({parts[0] for parts in places.values()})
    if all(len(source.splits_mentioned(top)) == 1 for top in tops):  # Unpacked to train/train/.
        return {path: parts[1:] for path, parts in places.items()}
    raise InputError(
        f"data.path: {root} has splits inside the sub-folders {some(map(repr, tops), 20)}. Name "
        "the one to use. If they are users, lay them out as SPLIT/USER/CLASS/file."
    )


def _by_split(places: Places, reading: Reading) -> Places:
    """Each place with one of `SPLITS` in front."""
    tops = {parts[0] for parts in places.values() if parts}
    mentioned = {top: source.splits_mentioned(top) for top in tops}
    loose = {top: source.splits_mentioned(source.unglued(top)) for top in tops}
    # Folders such as "trainset" may be classes, so they count only as a whole set of splits.
    whole = all(len(found) == 1 for found in loose.values()) and {"train"} < set().union(
        *loose.values()
    )
    if whole and not reading.columns.format_1:
        mentioned = loose
    named = {top: min(found) for top, found in mentioned.items() if len(found) == 1}
    # A "train" that holds its images directly, beside folders that name no split, is a class.
    nested = any(len(parts) > 1 and source.split_named(parts[0]) for parts in places.values())
    if len(named) < len(tops) and not nested:
        reading.warnings += doubts.about_places(name for p in places.values() for name in p[:-1])
        return {path: ("train", *parts) for path, parts in places.items()}
    if bare := sorted(filter(source.names_no_labels, tops - named.keys())):
        reading.leave_out(some(map(repr, bare)), "it has no labels")
    if len(named) + len(bare) < len(tops):
        named = {}
    reading.note(split=_folders(tops - set(bare)))
    found = {}
    for path, parts in places.items():
        if not parts:
            raise InputError(f"{path} is out of place: {_LAYOUT_RULE}.")
        if parts[0] not in bare:
            split = named.get(parts[0]) or source.require_split(parts[0], str(path))
            found[path] = (split, *parts[1:])
    return found


def _without_unlabelled_splits(places: Places, reading: Reading) -> Places:
    """Those whose images lie in no class folder, or in one such as test/unknown/."""
    labels = collections.defaultdict(set)
    for split, *inner in places.values():
        labels[split].add(inner[-1] if inner else "")
    classes = labels["train"] - {""}
    bare = [
        split
        for split, names in labels.items()
        if classes and not names & classes
        if all(spelling.means_nothing(name) or source.splits_mentioned(name) for name in names)
    ]
    for split in bare:
        reading.leave_out_unlabelled(split)
    return {path: parts for path, parts in places.items() if parts[0] not in bare}


def _refuse_masks_as_a_class(classes: set[str], root: Path) -> None:
    if {"images", "masks"} <= {name.lower() for name in classes}:
        raise InputError(
            f"data.path: in {root}, the folders {some(map(repr, sorted(classes)))} would be the "
            "classes. Keep only the images, as SPLIT/CLASS/file, or list them in a manifest."
        )


def _note(places: Places, reading: Reading) -> None:
    classes = {parts[-1] for parts in places.values()}
    reading.note(input="the images", label=_folders(classes))
    if users := {parts[1] for parts in places.values() if len(parts) == 3}:
        reading.note(user=_folders(users))
    if len(sizes := sorted(filter(_SIZE.search, users))) > 1:
        reading.warn(
            f"The folders {some(map(repr, sizes), 3)} count as users. If they are versions of one "
            "data set, name one of them as data.path."
        )
    if views := companions.parallel_folders(places):
        reading.warn(
            f"The folders {some(map(repr, views), 3)} count as classes, but hold files of the same "
            "names. If they show the same examples, call the one to use 'images'."
        )
    # A lone "mask" is as often a class.
    if doubtful := sorted(filter(_NO_CLASS.search, classes)):
        reading.warn(
            f"The folder {doubtful[0]!r} counts as a class. If it holds masks of the other "
            "folders' images, remove it, and put the images in SPLIT/CLASS/file."
        )


def _folders(names: set[str]) -> str:
    return f"the folders {some(map(repr, sorted(names)), 3)}"
