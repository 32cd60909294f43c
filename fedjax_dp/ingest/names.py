"""What the names of columns, files and folders say about their roles and splits."""

import re
from collections.abc import Iterable
from pathlib import Path

from fedjax_dp.data.spelling import split_named
from fedjax_dp.errors import InputError

KNOWN = {
    "input": ("image", "img", "pixels", "features", "embedding", "x"),
    "label": ("label", "labels", "fine_label", "character", "class", "target", "y"),
    "user": ("client", "client_id", "user", "user_id", "writer", "writer_id"),
    "coarse": ("coarse_label",),
    "split": ("split", "partition"),
    "silo": (),  # Only a setting names it.
}
# The columns that name image files, in order of preference.
PATHS = ("path", "file", "filename", "file_name", "filepath", "file_path", "image_path", "image")
IMAGE_IDS = (
    *("img_path", "image_file", "image_name", "img_name", "fname", "img"),
    *("image_id", "imageid", "img_id", "name", "id"),
)
HELD_OUT = ("val", "test")
_GLUED_ON = re.compile("^(is|my)(?=.)|(?<=.)(set|data|split|labels|images)$")
_FILLERS = {"is", "in", "for", "set", "split", "data", "img", "image", "flag", "public", "private"}
_ANNOTATION = r"masks?|labels?|annotations?|seg|segmentations?|gt|groundtruth|truth|thumbnails?"


def plain(name: str) -> str:
    """Drops a column name's case and spacing."""
    return "_".join(name.lower().replace("-", " ").split())


def role_of(name: str) -> str | None:
    """Gives the role for which a column's name is well known."""
    known = KNOWN | {"input": (*KNOWN["input"], *PATHS, *IMAGE_IDS)}
    return next((role for role, names in known.items() if plain(name) in names), None)


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Za-z]+", name)]


def unglued(name: str) -> str:
    """Sets the split's word apart in a name such as "testset", "mytest" or "TestFiles"."""
    words = words_of(re.sub("(?<=[a-z])(?=[A-Z])", " ", name))
    return re.sub("h[oe]ld ?out", "holdout", " ".join(_GLUED_ON.sub("", word) for word in words))


def require_split(text: object, where: str) -> str:
    if split := split_named(str(text)):
        return split
    raise InputError(f"{where}: the split {text!r} is not train, val or test.")


def split_meant(text: str) -> str | None:
    """Gives the split of a text that says nothing else, such as "is_valid" or "PublicTest"."""
    words = [word for word in unglued(text).split() if word not in _FILLERS]
    return split_named(words[0]) if len(words) == 1 else None


def splits_mentioned(name: str) -> set[str]:
    """Gives the splits that are words of a name such as "cifar-train-00000-of-00005"."""
    return {split for word in words_of(name) if (split := split_named(word))}


def split_in(names: Iterable[str]) -> str | None:
    """Gives the split of the first name that mentions exactly one."""
    return next((min(splits) for splits in map(splits_mentioned, names) if len(splits) == 1), None)


def splits_of(paths: list[Path], root: Path) -> dict[Path, str | None]:
    """Tells each file's split from its name or, failing that, from the nearest folder."""
    strict, glued = {}, {}
    for path in paths:
        nearest_first = [path.stem, *reversed(path.relative_to(root).parts[:-1])]
        values = [name.rpartition("=")[2] for name in nearest_first]
        strict[path] = split_in(values)
        glued[path] = strict[path] or split_in(map(unglued, values))
    # A name such as "testdata" counts only beside one for training: a lone one is a sample.
    return glued if {"train"} < set(glued.values()) - {None} else strict


def hints_held_out(name: str) -> bool:
    """Tells whether a name suggests rows that are not for training, even if it is no split's."""
    hints = ("eval", "evaluation", "holdout")
    return any(word in hints or split_named(word) in HELD_OUT for word in unglued(name).split())


def says_unlabelled(name: str) -> bool:
    return not {"unlabeled", "unlabelled", "unsupervised"}.isdisjoint(words_of(name))


def is_annotation(name: str) -> bool:
    """Tells whether a folder is named like "masks" or "lung_masks". A class may be so too."""
    return any(re.fullmatch(_ANNOTATION, word) for word in words_of(name)[-1:])
