"""Arrays of inputs, labels and ids: an .npz, a dict like one, and LEAF.

An .npz has SPLIT_x and SPLIT_y, and optionally SPLIT_client and SPLIT_coarse. LEAF's JSON files
(Caldas et al. 2018) have "users", and "user_data" with each one's x and y.
"""

import contextlib
import functools
import json
import mmap
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from fedjax_dp import files, placeholders
from fedjax_dp.data import images
from fedjax_dp.data.rgb import Window
from fedjax_dp.data.spelling import SPLITS, split_named
from fedjax_dp.errors import InputError, explained, some
from fedjax_dp.ingest import checks, names
from fedjax_dp.ingest.examples import Source, from_tables
from fedjax_dp.ingest.readers.text_tables import MAX_BYTES
from fedjax_dp.ingest.reading import Reading
from fedjax_dp.ingest.table import Column, Table, is_missing, rows_of

_FEMNIST_SIDE = 28
# The first name of each field goes before its others.
_FIELDS = {
    "x": ("x", "images", "image", "imgs", "features", "embeddings", "inputs", "data"),
    "y": ("y", "labels", "label", "targets", "target"),
    "client": tuple(who + end for who in ("client", "user") for end in ("", "s", "_id", "_ids")),
    "coarse_label": ("coarse",),
}
_Arrays = dict[str, np.ndarray]
_Chosen = dict[tuple[str, str], str]  # The name of the array for each split and field.


def read_npz(paths: list[Path], reading: Reading) -> Source:
    (path,) = paths

    def array(name: str) -> np.ndarray:
        try:
            return np.lib.format.read_array(file.open(entries[name]), allow_pickle=False)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            cause = "holds Python objects, which could run code. Save it as numbers or as text"
            raise InputError(f"{path}: {name} {cause}.") from error

    with _as_npz(path), zipfile.ZipFile(path) as file:
        files.check_unpacked(path, sum(e.file_size for e in file.infolist()), "Use Parquet.")
        entries = {name.removesuffix(".npy"): name for name in file.namelist()}
        chosen = _chosen(str(path), list(entries), reading)
        arrays = {name: array(name) for name in chosen.values()}
    return _source(str(path), chosen, arrays, reading)


def holds_splits(path: Path) -> bool:
    with _as_npz(path), zipfile.ZipFile(path) as file:
        meanings = (split_and_field(name.removesuffix(".npy")) for name in file.namelist())
        return any(meaning[1] == "x" for meaning in meanings if meaning)


def _as_npz(path: Path) -> contextlib.AbstractContextManager[None]:
    return explained(f"{path} is not a complete .npz file", Exception)  # There are many kinds.


def in_memory(name: str, arrays: Mapping[str, object], reading: Reading) -> Source:
    """Reads `arrays` as if they had been saved. Python objects are taken as text."""

    def array(key: str) -> np.ndarray:
        with explained(f"{name}: {key} is not an array", ValueError, TypeError, RuntimeError):
            given = arrays[key]
            cells = given if isinstance(given, list | tuple) else np.asarray(given)
            if isinstance(cells, np.ndarray) and (cells.dtype != object or not cells.ndim):
                return cells
            return np.array(["" if is_missing(cell) else cell for cell in cells])

    chosen = _chosen(name, list(arrays), reading)
    return _source(name, chosen, {key: array(key) for key in chosen.values()}, reading)


def split_and_field(name: str, *columns: str) -> tuple[str, str] | None:
    """Parses a name such as "train_x", Keras's "X_train" or MedMNIST's "train_images".

    The `columns` that settings name are fields too.
    """
    words = _words(name)
    fields = {column: ("_".join(_words(column)),) for column in columns if column}
    for word, rest in ((words[0], words[1:]), (words[-1], words[:-1])):
        for field, spellings in (*fields.items(), *_FIELDS.items()):
            if (split := split_named(word)) and "_".join(rest) in spellings:
                return split, field
    return None


def _words(name: str) -> list[str]:
    return re.split(r"[_-]", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _chosen(path: str, keys: list[str], reading: Reading) -> _Chosen:
    reading.refuse_table_settings(path, "client_column", "label_values")
    columns = reading.config.client_column, reading.config.silo_column
    meanings = {key: meaning for key in keys if (meaning := split_and_field(key, *columns))}
    if columns[0] in keys:  # An array such as patient_id, which names no split.
        meanings.setdefault(columns[0], ("train", columns[0]))
    plain = [key for key in meanings if len(_words(key)) == 2 and meanings[key][1] in _words(key)]
    synonyms = [key for key in meanings if meanings[key] not in map(meanings.get, plain)]
    chosen: _Chosen = {}
    for key in plain + synonyms:
        if chosen.setdefault(meanings[key], key) != key:
            raise InputError(f"{path} has two arrays for {'_'.join(meanings[key])}. Remove one.")
    if not chosen:
        raise InputError(f"{path} needs train_x and train_y. It has: {some(keys) or 'nothing'}.")
    if unused := [key for key in keys if key not in chosen.values()]:
        reading.leave_out(f"the arrays {some(map(repr, unused))}", "their names have no known role")
    for key in unused:
        words = [word for word in _words(key) if not split_named(word)]
        field = "_".join(words) if names.split_in([key]) else key
        if checks.is_person(field) and names.split_in([key]) not in names.HELD_OUT:
            checks.object_to_people(f"The array {key!r}", field, reading)
    return chosen


def _source(path: str, chosen: _Chosen, loaded: _Arrays, reading: Reading) -> Source:
    splits = {s: {f: loaded[key] for (at, f), key in chosen.items() if at == s} for s in SPLITS}
    every_x = [arrays["x"] for arrays in splits.values() if {"x", "y"} <= arrays.keys()]
    how = reading.config
    tables = [_table(path, s, splits[s], every_x, reading.window) for s in SPLITS if splits[s]]
    source = from_tables(path, tables, reading)
    fields = {"input": "x", "label": "y", "user": how.client_column or "client"}
    for role, field in (fields | {"silo": how.silo_column}).items():
        if keys := [key for meaning, key in chosen.items() if meaning[1] == field]:
            reading.note(**{role: some(keys)}, split="the names of the arrays")
    return source


def _table(
    path: str, split: str, arrays: _Arrays, every_x: list[np.ndarray], window: Window | None
) -> Table:
    needed = ("x", "y") if split == "train" else ("x",)
    if lacking := [field for field in needed if field not in arrays]:
        raise InputError(f"{path} lacks the array {split}_{lacking[0]}.")
    x, name = np.atleast_1d(arrays["x"]), f"{path}: {split}"
    columns = {key: _column(name, key, array) for key, array in arrays.items() if key != "x"}
    if any(len(arrays[key]) != len(x) for key in columns):
        lengths = ", ".join(f"{split}_{key} has {len(arrays[key])}" for key in columns)
        raise InputError(f"{name}_x has {len(x)} rows, and the numbers of rows differ: {lengths}.")
    inputs = functools.partial(images.array_inputs, x, f"{name}_x", window, every_x)
    columns = {"x": Column(x.__iter__, "vectors", inputs)} | columns
    return Table(f"{name}_x", len(x), columns, rows_of(f"{path}, split {split}"), split)


def _column(name: str, field: str, array: np.ndarray) -> Column:
    """Makes a column of labels or ids."""
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim == 1 and array.dtype.kind in "biufSU":
        return Column(array.tolist)
    if field == "y" and array.ndim == 2 and array.dtype.kind in "biuf":
        return Column(array.__iter__, "vectors", classes=[*map(str, range(array.shape[1]))])
    raise InputError(
        f"{name}_{field} cannot be {array.dtype} of the shape {array.shape}. For each example, y "
        "holds a label or a 0/1 row, and client one id."
    )


def find_leaf(root: Path, paths: list[Path]) -> list[Path]:
    """Lists all JSON files in the folders with LEAF's, so that no damaged one is passed over."""
    sure = {path for path in paths if path == root or has_keys(path, "user_data", "x", "y")}
    folders = {path.parent for path in sure}
    beside = [path for path in paths if path.parent in folders]
    likely = [p for p in beside if p.parent != root or names.split_in([p.stem]) or p in sure]
    # LEAF keeps the data from before its split beside train/ and test/.
    splits = names.splits_of(likely, root)
    likely = [path for path in likely if splits[path]] or likely
    homes = {(splits[path], path.parent) for path in likely}
    if len(homes) > len(dict(homes)):
        raise InputError(f"data.path: {root} holds {some(sorted(folders))}. Name the one to use.")
    return likely


def has_keys(path: Path, *keys: str) -> bool:
    """Tells whether a JSON file has all these keys somewhere, without parsing it."""
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return all(content.find(f'"{key}"'.encode()) >= 0 for key in keys)
    return False


def read_leaf(root: Path, paths: list[Path], reading: Reading) -> Source:
    """Parses each file once. Its inputs wait on disk, so that memory holds only one file."""
    reading.refuse_table_settings(root, "label_values", "layout")
    splits = names.splits_of(paths, root)
    tables = [_leaf_table(path, splits[path], reading) for path in paths]
    homes: dict[str, Table] = {}
    training = [table for table in tables if table.split not in names.HELD_OUT]
    users = ((user, table) for table in training for user in table.columns["user"].cells())
    # LEAF puts each user in one file, and a second run leaves the first's there.
    if repeated := [user for user, table in users if homes.setdefault(user, table) is not table]:
        reading.object_to(
            f"The user {repeated[0]!r} is in several train files. If they come from different runs "
            "of LEAF's scripts, keep one run's, or test rows may train. If not, join the files."
        )
    source = from_tables(str(root), [table for table in tables if table.rows] or tables, reading)
    reading.note(input="x, where 784 numbers are an image", label="y", user="the keys of user_data")
    return source


def _leaf_table(path: Path, split: str | None, reading: Reading) -> Table:
    placeholders.refuse(path)
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 30} GiB. Share its users among more files.")
    damage = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
    with explained(f"{path} is not a complete JSON file in LEAF's layout", *damage, cause=repr):
        content = json.loads(path.read_bytes())
        data = content["user_data"]
        if len(listed := content.get("users", ())) > len(data):
            raise InputError(f"{path} lists {len(listed)} users, and has the data of {len(data)}.")
        held = {user: (np.array(rows["x"]), list(rows["y"])) for user, rows in data.items()}
    labels = [label for _, y in held.values() for label in y]
    users = [user for user, (_, y) in held.items() for _ in y]
    rows = [row for _, y in held.values() for row in range(len(y))]
    with (spill := reading.scratch / files.digest(str(path))).open("wb") as file:
        for user, (x, y) in held.items():
            np.save(file, _leaf_inputs(f"{path}, user {user!r}", x, y, reading.window))

    def inputs() -> Iterator[np.ndarray]:
        with spill.open("rb") as file:
            while file.peek(1):
                yield from np.load(file)

    def where(row: int) -> str:
        return f"{path}, user {users[row]!r}, row {rows[row]}"

    columns = {"x": Column(inputs, "vectors", inputs)}
    columns |= {"y": Column(labels.__iter__), "user": Column(users.__iter__)}
    return Table(str(path), len(labels), columns, where, split, path)


def _leaf_inputs(name: str, x: np.ndarray, y: list, window: Window | None) -> np.ndarray:
    """Gives one user's images [N, H, W, C] or features [N, D]."""
    if x.shape[:1] != (len(y),):
        raise InputError(f"{name}: x and y differ in length.")
    if not all(label is None or isinstance(label, str | int | float) for label in y):
        raise InputError(f"{name}: y must hold one number or text for each example.")
    if x.shape[1:] == (_FEMNIST_SIDE**2,):
        x = x.reshape(-1, _FEMNIST_SIDE, _FEMNIST_SIDE)
    if x.ndim > 2 and x.size and x.dtype.kind in "iu" and x.max() <= 1:
        x = x.astype(float)  # JSON does not tell 1.0 from 1.
    return np.array([*images.array_inputs(x, f"{name}: x", window)]) if y else np.empty(0)
