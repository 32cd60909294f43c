"""Tells the format of a file or folder, and which of its files are the data."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from fedjax_dp import placeholders
from fedjax_dp.data import images
from fedjax_dp.data.reading import flag
from fedjax_dp.errors import InputError, some
from fedjax_dp.ingest import layout, names, roles
from fedjax_dp.ingest.archives import HDF5_SUFFIXES
from fedjax_dp.ingest.examples import Source, from_tables
from fedjax_dp.ingest.image_files import ImageIndex, is_image, stem
from fedjax_dp.ingest.readers import arrays, paper, parquet, text_tables
from fedjax_dp.ingest.reading import Reading
from fedjax_dp.ingest.table import Table, joined, one_to_one

# A reader is given a scratch folder, which lasts until the conversion ends.
Reader = Callable[[Reading, Path], Source]
Detected = tuple[list[str], Reader]  # The files that hold the data, and their reader.

_FOLDERS = "image folders"
_CONTAINERS = (*parquet.SUFFIXES, *HDF5_SUFFIXES, ".sqlite", ".sqlite.lzma", ".tar.bz2", ".npz")
_KNOWN = "an .npz, Parquet, a CSV manifest, image folders, the files of LEAF, TFF or FLAIR"
_COCO = "COCO JSON, which is not read. List each file_name with its categories in a CSV file"
_WEBDATASET = "a tar file. WebDataset is not read: run `tar -xf`, and list the images in a CSV file"
_TABLES = (*text_tables.CSV_SUFFIXES, ".jsonl", *parquet.SUFFIXES)
_MAYBE_TABLES = (".txt", ".json")  # Most such files are no tables.
# How sure it is that a table is meant to give the rows: a CSV file at the top with a column such
# as "path"; one at the top or named for a split, with a well-known column; another; a mere list.
SURE, LIKELY, POSSIBLE, LIST = range(4)
_TRAIN_AND_VAL = re.compile("(?i)train(ing)?[ _-]?(and[ _-]?)?val")


class Candidate(NamedTuple):
    """A table that names images in `column`, as far as the `sample` of its first rows tells."""

    path: Path
    split: str | None
    sample: Table
    column: str
    labelled: bool
    trust: int


def detect(root: Path, paths: list[str], reading: Reading) -> Detected:
    """Finds the data among `paths`, which are all the files in `root`, or `root` itself."""
    reading.index = ImageIndex(root, paths) if root.is_dir() else ImageIndex(root.parent)
    others = [Path(path) for path in paths if not is_image(path)]
    likely = [path for path in others if not _is_stray(path, reading)]
    detected = _container(root, paths, likely, reading) or _loose_files(root, others, reading)
    if not detected:
        for path in others or map(Path, paths):
            _refuse_by_name(path, root)
        # Where there is no other data, a stray file's own reader says best what is wrong with it.
        detected = _container(root, paths, others, reading)
    if not detected:
        if tables := _ending(others, *_TABLES):
            raise InputError(f"{tables[0]} needs a header row, and a column that names images.")
        raise InputError(f"data.path: {root} is in no known format. Give {_KNOWN}, or tfds:NAME.")
    _note_unused(root, paths, detected[0], reading)
    return detected


def _container(
    root: Path, paths: list[str], others: list[Path], reading: Reading
) -> Detected | None:
    """Finds files that hold the inputs themselves. They are read only if the cache lacks them."""
    ending = functools.partial(_ending, others)

    def only(hits: list[Path]) -> Path:
        if len(hits) > 1:
            raise InputError(f"data.path: {root} holds {some(hits)}. Name the one to use.")
        return hits[0]

    def read_as(name: str, used: Iterable[object], read: Reader) -> Detected:
        reading.note(format=name)
        return [*map(str, used)], read

    for path in ending(*_CONTAINERS, paper.FLAIR_LIST):
        placeholders.refuse(path)
    if hits := ending(*parquet.SUFFIXES):
        tables = functools.partial(parquet.read, root, hits)
        return read_as("Parquet", hits, lambda r, _: from_tables(str(root), tables(r), r))
    if hits := ending(paper.FLAIR_LIST):
        return read_as("FLAIR", paths, lambda r, _: paper.read_flair(only(hits), paths, r))
    if (hits := ending(*HDF5_SUFFIXES)) and paper.is_tff_hdf5(hits[0]):
        return read_as("TFF's HDF5", hits, lambda r, _: paper.read_tff_hdf5(hits, r))
    if hits:
        return read_as("FLAIR's HDF5", hits, lambda r, _: paper.read_flair_hdf5(only(hits), r))
    if hits := ending(".sqlite") or ending(".sqlite.lzma"):
        return read_as(
            "TFF's SQLite", hits, lambda r, tmp: paper.read_tff_sqlite(only(hits), tmp, r)
        )
    if hits := ending(".tar.bz2"):
        return read_as(
            "TFF's HDF5", hits, lambda r, tmp: paper.read_tff_archive(only(hits), tmp, r)
        )
    if hits := ending(".npz"):
        return read_as("NumPy arrays", hits, lambda r, _: arrays.read_npz(only(hits), r))
    return None


def _loose_files(root: Path, others: list[Path], reading: Reading) -> Detected | None:
    """Finds manifests, LEAF's files or image folders. Only a table's rows tell its files."""
    candidates = _ending(others, *_TABLES, *_MAYBE_TABLES)
    tables, lists = _manifests(root, candidates, reading)
    reading.note(format="a manifest" if tables else _FOLDERS)
    if not tables:
        if leaf := arrays.find_leaf(root, _ending(others, ".json")):
            reading.note(format="LEAF's JSON")
            return [*map(str, leaf)], lambda r, tmp: arrays.read_leaf(root, leaf, tmp, r)
        if not (root.is_dir() and reading.index.images):
            return None
        if not reading.config.layout and (coco := next(filter(_is_coco, others), None)):
            raise InputError(f"{coco} is {_COCO}, or set data.layout to go by the folders.")
    source = from_tables(str(root), tables or [layout.folders_as_table(reading)], reading, lists)
    used = source.files if tables else reading.index.images
    return [*(table.name for table in tables + lists), *used], lambda *_: source


def _manifests(root: Path, paths: list[Path], reading: Reading) -> tuple[list[Table], list[Table]]:
    """Gives the manifests among `paths`, which give the rows, and the lists of some images."""
    candidates = _candidates(root, paths, reading)
    if candidates and root.is_file():  # A file that is named is trained on, even if it is test.csv.
        split = "train" if candidates[0].split == "train" else None
        return [_whole(candidates[0]._replace(split=split), reading)], []
    candidates = _by_their_names(candidates)
    labelled_lists = [c for c in candidates if c.trust == LIST and c.labelled and c.column]
    useful = [c for c in candidates if _gives_a_role(c.sample, reading)]
    if labelled_lists and _repeat_the_folders(labelled_lists, reading):
        useful = [c for c in useful if c not in labelled_lists]
    chosen = _chosen(useful)
    config, taken = reading.config, {c.split for c in chosen}
    told = config.layout or "source_file" in (config.client_column, config.split_column)
    shards = all(c.path.suffix in parquet.SUFFIXES for c in chosen)
    if len(taken - {None}) < len(chosen) > 1 and not (told or shards):
        raise InputError(
            f"data.path: {root} holds {some(c.path for c in chosen)}. Name the one to use. "
            f"To join them, add a setting such as {flag('client_column', 'source_file')}."
        )
    others = [c for c in candidates if c not in chosen and c.column]
    lists = [c for c in others if (c.split not in taken if c.split else len(c.sample.columns) == 1)]
    return [_whole(c, reading) for c in chosen], [_whole(c, reading) for c in lists]


def _candidates(root: Path, paths: list[Path], reading: Reading) -> list[Candidate]:
    tables = [path for path in paths if path.suffix.lower() in _TABLES or path == root]
    splits = names.splits_of(tables, root)
    if others := [path for path in paths if path not in splits]:
        stems = set(map(stem, reading.index.images))  # 1.txt is the caption of 1.png.
        splits |= names.splits_of([path for path in others if path.stem not in stems], root)
    candidates, chosen = [], names.plain(reading.config.input_column)
    for path in filter(splits.__contains__, paths):
        split, on_top = splits[path], root in (path, path.parent)
        is_csv = path.suffix.lower() in text_tables.CSV_SUFFIXES
        try:
            if not (sample := _table_at(path, reading, sample=True)):
                continue
            is_list = path.suffix.lower() == ".txt" or len(sample.columns) == 1
            columns = roles.path_columns(sample, "" if is_list else chosen, reading)
        except InputError:
            if path == root or (is_csv and (on_top or split)) or path.stem == "metadata":
                raise
            continue  # It may well be about something else.
        has_path_name = sample.named(*([chosen] if chosen else names.PATHS))
        is_known = columns and (chosen or names.role_of(columns[0]) == "input")
        if is_list:
            trust = LIST
        elif has_path_name and is_csv and on_top:
            trust = SURE
        else:
            trust = LIKELY if is_known and (on_top or split) else POSSIBLE
        if columns or trust == SURE or path == root:
            labels = roles.candidates("label", sample, reading)
            labelled = bool(labels or roles.class_columns(sample, columns, reading))
            column = columns[0] if len(columns) == 1 else ""
            candidates.append(Candidate(path, split, sample, column, labelled, trust))
    return candidates


def _by_their_names(candidates: list[Candidate]) -> list[Candidate]:
    """Drops a competition's sample answers. A "trainval" beside only a test table trains."""
    candidates = [c for c in candidates if "submission" not in c.path.stem.lower()]
    both = [c for c in candidates if _TRAIN_AND_VAL.search(c.path.stem)]
    trains = {c.split for c in candidates if c.split and c not in both} == {"test"}
    return [c._replace(split="train") if trains and c in both else c for c in candidates]


def _table_at(path: Path, reading: Reading, sample: bool) -> Table | None:
    placeholders.refuse(path)
    if path.suffix.lower() in parquet.SUFFIXES:
        return parquet.table_at(path)
    return text_tables.read(path, reading.config.input_column, sample)


def _whole(candidate: Candidate, reading: Reading) -> Table:
    table = _table_at(candidate.path, reading, sample=False) or candidate.sample
    given = {"input": candidate.column} if candidate.column else {}
    return dataclasses.replace(table, split=candidate.split, roles=given)


def _repeat_the_folders(lists: list[Candidate], reading: Reading) -> bool:
    """Whether the labels in lists of "path label" only number the images' class folders."""
    table = joined("", [_whole(c, reading) for c in lists])
    paths = reading.index.find(table, table.roles["input"], required=False)
    folders = ("".join(reading.index.folders_of(path)[-1:]) if path else "" for path in paths)
    return one_to_one(folders, table.columns[roles.candidates("label", table, reading)[0]].texts())


def _gives_a_role(table: Table, reading: Reading) -> bool:
    """Any table is meant to give the label, unless data.layout takes that from the folders."""
    if "{label}" in reading.config.layout:
        return any(roles.candidates(role, table, reading) for role in ("user", "split"))
    return len(table.columns) > 1


def _chosen(candidates: list[Candidate]) -> list[Candidate]:
    """The best table for training, and the best for each other split if its name has one."""
    rank = {c.path: (not c.labelled, c.trust) for c in candidates}
    training = [c for c in candidates if c.split not in names.HELD_OUT]
    if not training:  # Such data can be scored. Beside image folders, these are lists.
        return candidates if any(c.labelled and c.trust <= LIKELY for c in candidates) else []
    best = min(training, key=lambda c: (rank[c.path], not c.split))
    if not best.split:
        return [c for c in candidates if rank[c.path] == rank[best.path]]
    named = [c for c in candidates if c.split and (c.trust == LIST) == (best.trust == LIST)]
    lowest = {s: min(rank[c.path] for c in named if c.split == s) for s in {c.split for c in named}}
    return [c for c in named if rank[c.path] == lowest[c.split]]


def _ending(paths: list[Path], *suffixes: str) -> list[Path]:
    return [path for path in paths if path.name.lower().endswith(suffixes)]


def _is_stray(path: Path, reading: Reading) -> bool:
    """Models, logs and results come in the same containers as data. A quick look tells."""
    looks: dict[tuple[str, ...], Callable[[Path], object]] = {
        parquet.SUFFIXES: lambda file: parquet.holds_inputs(file, reading),
        HDF5_SUFFIXES: paper.is_hdf5_of_examples,
        (".sqlite",): paper.is_tff_database,
        (".tar.bz2",): paper.is_tff_archive,
        (".npz",): arrays.holds_splits,
    }
    try:
        return not all(look(path) for suffixes, look in looks.items() if _ending([path], *suffixes))
    except InputError:  # It may well be the data, unless it is named like a model.
        return bool(re.search("model|weight|checkpoint", path.stem.lower()))


def _is_coco(path: Path) -> bool:
    keys = "annotations", "categories", "file_name"
    return path.suffix == ".json" and arrays.has_keys(path, *keys)


def _refuse_by_name(path: Path, root: Path) -> None:
    if path == root or path.suffix.lower() not in (".html", ".htm"):
        placeholders.refuse(path)
    if _is_coco(path):
        raise InputError(f"{path} is {_COCO}.")
    with contextlib.suppress(OSError), path.open("rb") as file:
        is_tar = path.suffix == ".tar"
        if kind := _WEBDATASET if is_tar else images.unread_format(file.read(images.MAGIC_BYTES)):
            raise InputError(f"{path} is {kind}.")


def _note_unused(root: Path, paths: list[str], used: list[str], reading: Reading) -> None:
    """Warns of all that is not used in image folders, and elsewhere of what could be data."""
    known, in_folders = set(map(os.path.normpath, used)), reading.described["format"] == _FOLDERS
    unused = [path for path in paths if os.path.normpath(path) not in known]
    kinds = (*_CONTAINERS, *_TABLES, *images.SUFFIXES, Path(used[0]).suffix)
    hinted = {p for p in unused if not is_image(p) and names.hints_held_out(Path(p).stem)}
    if alarming := [p for p in unused if in_folders or p in hinted or p.lower().endswith(kinds)]:
        source = "the image folders" if in_folders else used[0]
        reading.warn(f"The data is read from {source}, so these are not used: {some(alarming)}.")
    if unused:
        reading.leave_out(some((repr(path.removeprefix(f"{root}{os.sep}")) for path in unused), 3))
