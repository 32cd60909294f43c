"""An .npz file of SPLIT_x, SPLIT_y and optionally SPLIT_client and SPLIT_coarse."""

import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from fedjax_dp import files
from fedjax_dp.data import images
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import SPLITS, Chunk, Source, is_missing, rows_of, split_named, words_of
from fedjax_dp.errors import InputError, explained, some

# The first name of each field goes before its others.
_FIELDS = {
    "x": ("x", "images", "image", "imgs", "features", "embeddings", "inputs", "data"),
    "y": ("y", "labels", "label", "targets", "target"),
    "client": (
        "client",
        "clients",
        "client_id",
        "client_ids",
        "user",
        "users",
        "user_id",
        "user_ids",
    ),
    "coarse": ("coarse",),
}
_CHUNK_BYTES = 2**26

_SplitArrays = dict[str, dict[str, np.ndarray]]  # split -> field -> array


def read(path: Path, reading: Reading) -> Source:
    return _source(str(path), _load(path, reading), reading)


def holds_splits(path: Path) -> bool:
    with explained(f"{path} is not a complete .npz file", Exception), zipfile.ZipFile(path) as file:
        meanings = (split_and_field(name.removesuffix(".npy")) for name in file.namelist())
        return any(meaning[1] == "x" for meaning in meanings if meaning)


def from_arrays(name: str, arrays: Mapping[str, object], reading: Reading) -> Source:
    """As if `arrays` had been saved. Python objects are no risk here, and are taken as text."""

    def array(key: str) -> np.ndarray:
        with explained(f"{name}: {key} is not an array", ValueError, TypeError, RuntimeError):
            given = arrays[key]
            cells = given if isinstance(given, list | tuple) else np.asarray(given)
            if isinstance(cells, np.ndarray) and (cells.dtype != object or not cells.ndim):
                return cells
            return np.array(["" if is_missing(cell) else cell for cell in cells])

    return _source(name, _by_split(name, list(arrays), array, reading), reading)


def _source(path: str, splits: _SplitArrays, reading: Reading) -> Source:
    for split in ("val", "test"):
        if "train" in splits and "x" in splits.get(split, ()) and "y" not in splits[split]:
            reading.leave_out_unlabelled(split)
            del splits[split]
    for split, arrays in splits.items():
        _check(path, split, arrays)
    widths = {arrays["y"].shape[1:] for arrays in splits.values()}
    if len(widths) > 1:
        shapes = ", ".join(f"{split}_y {arrays['y'].shape}" for split, arrays in splits.items())
        raise InputError(f"{path}: the labels differ in form: {shapes}.")
    width = widths.pop()
    class_names = [str(i) for i in range(width[0])] if width else None
    rows = sum(len(arrays["y"]) for arrays in splits.values())
    return Source(path, _chunks(path, splits, reading.columns.bit_depth), class_names, rows)


def _load(path: Path, reading: Reading) -> _SplitArrays:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
            files.check_unpacked(path, size, "Use Parquet.")  # NumPy reads an array whole.
            entries = {e.filename.removesuffix(".npy"): e for e in archive.infolist()}
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            return _by_split(str(path), names, lambda name: _array(archive, entries[name]), reading)
    except InputError:
        raise
    except Exception as error:  # From zipfile, its decompressors and NumPy's header parser.
        raise InputError(f"{path} is not a complete .npz file: {error}") from error


def _array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    try:
        with archive.open(entry) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            f"{archive.filename}: {entry.filename.removesuffix('.npy')} holds Python objects, and "
            "reading those could run code. Save it as numbers, or as text with .astype(str)."
        ) from error


def _by_split(
    path: str, names: list[str], load: Callable[[str], np.ndarray], reading: Reading
) -> _SplitArrays:
    meanings = [(name, meaning) for name in names if (meaning := split_and_field(name))]
    plain = [
        (name, meaning)
        for name, meaning in meanings
        if meaning[1] in words_of(name) and len(words_of(name)) == 2
    ]
    taken = {meaning for _, meaning in plain}
    others = [] if reading.columns.format_1 else [pair for pair in meanings if pair[1] not in taken]
    chosen: dict[tuple[str, str], str] = {}
    for name, (split, field) in plain + others:
        if (split, field) in chosen:
            raise InputError(f"{path} has two arrays for {split}_{field}. Remove one.")
        chosen[split, field] = name
    if not chosen:
        raise InputError(f"{path} needs train_x and train_y. It has: {some(names) or 'nothing'}.")
    if unused := [name for name in names if name not in chosen.values()]:
        reading.leave_out(f"the arrays {some(map(repr, unused))}", "their names have no known role")
    for role, field in (("input", "x"), ("label", "y"), ("user", "client")):
        if own := [name for meaning, name in chosen.items() if meaning[1] == field]:
            reading.note(**{role: some(own)}, split="the names of the arrays")
    splits: _SplitArrays = {split: {} for split in SPLITS}
    for (split, field), name in chosen.items():
        splits[split][field] = load(name)
    return {split: arrays for split, arrays in splits.items() if arrays}


def split_and_field(name: str) -> tuple[str, str] | None:
    """Those of a name such as "train_x", Keras's "X_train" or MedMNIST's "train_images"."""
    words = re.split(r"[_-]", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    for word, rest in ((words[0], words[1:]), (words[-1], words[:-1])):
        for field, spellings in _FIELDS.items():
            if (split := split_named(word)) and "_".join(rest) in spellings:
                return split, field
    return None


def _check(path: str, split: str, arrays: dict[str, np.ndarray]) -> None:
    """Checks the shapes and types of a split, and flattens labels and ids saved as [N, 1]."""
    for field in ("x", "y"):
        if field not in arrays:
            raise InputError(f"{path} lacks the array {split}_{field}.")
    for field, array in arrays.items():
        if field != "x" and array.shape[1:] == (1,):
            array = arrays[field] = array[:, 0]
        dimensions = {"x": (2, 3, 4), "y": (1, 2)}.get(field, (1,))
        kinds = "biuf" if array.ndim > 1 else "biufSU"
        if array.ndim not in dimensions or array.dtype.kind not in kinds:
            raise InputError(
                f"{path}: {split}_{field} cannot be {array.dtype} of the shape {array.shape}. "
                "x holds images or feature vectors, y a label or a 0/1 row, and client one id "
                "for each example."
            )
    lengths = {f"{split}_{field}": len(array) for field, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(f"{path}: the numbers of rows differ: {found}.")
    if arrays["x"].size == 0:
        raise InputError(f"{path}: {split}_x is empty. Fill that split or leave it out.")


def _chunks(path: str, splits: _SplitArrays, bit_depth: int) -> Iterator[Chunk]:
    pictures = [arrays["x"] for arrays in splits.values() if arrays["x"].ndim > 2]
    scale = images.pixel_scale(pictures, path, bit_depth) if pictures else 1.0
    for split, arrays in splits.items():
        step = max(1, _CHUNK_BYTES // arrays["x"][0].nbytes)
        for start in range(0, len(arrays["x"]), step):
            part = {field: array[start : start + step] for field, array in arrays.items()}
            x = part["x"]
            if x.ndim > 2:
                x = images.to_uint8(images.channels_last(x, f"{path}: {split}_x"), scale)
            where = rows_of(f"{path}, split {split}", start)
            yield Chunk(split, x, part["y"], where, part.get("client"), part.get("coarse"))
