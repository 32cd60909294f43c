"""Tells the format of a file or folder, and which of its files are the data."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable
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

Reader = Callable[[Reading], Source]
Detected = tuple[list[str], Reader]  # The files that hold the data, and their reader.


class Container(NamedTuple):
    """A format whose files hold the inputs themselves. They are read only for a conversion."""

    name: str
    suffixes: tuple[str, ...]
    holds_data: Callable[[Path], bool]  # Models, logs and results come in the same kinds of file.
    read: Callable[[list[Path], Reading], Source]
    in_parts: bool = False


_FOLDERS = "image folders"
_KNOWN = "an .npz, Parquet, a CSV manifest, image folders, the files of LEAF, TFF or FLAIR"
_COCO = "COCO JSON, which is not read. List each file_name with its categories in a CSV file"
_WEBDATASET = "a tar file. WebDataset is not read: run `tar -xf`, and list the images in a CSV file"
_TABLES = (*text_tables.CSV_SUFFIXES, ".jsonl", *parquet.SUFFIXES)
_MAYBE_TABLES = (".txt", ".json")  # Most such files are no tables.
_TRAIN_AND_VAL = re.compile("(?i)train(ing)?[ _-]?(and[ _-]?)?val")


def _containers(reading: Reading) -> list[Container]:
    """Lists the formats, with the unpacked ones before their archives."""
    holds_inputs = functools.partial(parquet.holds_inputs, reading=reading)
    return [
        Container("Parquet", parquet.SUFFIXES, holds_inputs, parquet.read, in_parts=True),
        Container("FLAIR", (paper.FLAIR_LIST,), Path.exists, paper.read_flair),
        Container("TFF's HDF5", HDF5_SUFFIXES, paper.is_tff, paper.read_tff, in_parts=True),
        Container("FLAIR's HDF5", HDF5_SUFFIXES, paper.is_flair_hdf5, paper.read_flair_hdf5),
        Container("TFF's SQLite", (".sqlite",), paper.is_tff, paper.read_tff),
        Container("TFF's SQLite", (".sqlite.lzma",), Path.exists, paper.read_tff),
        Container("TFF's HDF5", (".tar.bz2",), paper.is_tff, paper.read_tff),
        Container("NumPy arrays", (".npz",), arrays.holds_splits, arrays.read_npz),
    ]


def detect(root: Path, paths: list[str], reading: Reading) -> Detected:
    """Finds the data among `paths`, which are all the files in `root`, or `root` itself."""
    reading.index = ImageIndex(root, paths) if root.is_dir() else ImageIndex(root.parent)
    others = [Path(path) for path in paths if not is_image(path)]
    detected = _container(root, paths, others, reading) or _loose_files(root, others, reading)
    if not detected:
        for path in others or map(Path, paths):
            _refuse_by_name(path, root)
        # Where there is no other data, a stray file's own reader says best what is wrong with it.
        detected = _container(root, paths, others, reading, strays=True)
    if not detected:
        if tables := _ending(others, *_TABLES):
            raise InputError(f"{tables[0]} needs a header row, and a column that names images.")
        raise InputError(f"data.path: {root} is in no known format. Give {_KNOWN}, or tfds:NAME.")
    _note_unused(root, paths, detected[0], reading)
    return detected


def _container(
    root: Path, paths: list[str], others: list[Path], reading: Reading, strays: bool = False
) -> Detected | None:
    for kind in _containers(reading):
        hits = [p for p in _ending(others, *kind.suffixes) if strays or _holds_data(kind, p)]
        for path in hits:
            placeholders.refuse(path)
        if len(hits) > 1 and not kind.in_parts:
            raise InputError(f"data.path: {root} holds {some(hits)}. Name the one to use.")
        if hits:
            reading.note(format=kind.name)
            used = paths if kind.name == "FLAIR" else [*map(str, hits)]
            return used, functools.partial(kind.read, hits)
    return None


def _holds_data(kind: Container, path: Path) -> bool:
    try:
        return kind.holds_data(path)
    except InputError:  # A damaged file may well be the data, unless it is named like a model.
        return not re.search("model|weight|checkpoint", path.stem.lower())


def _loose_files(root: Path, others: list[Path], reading: Reading) -> Detected | None:
    """Finds manifests, LEAF's files or image folders. Only a table's rows tell its files."""
    naming, nameless = _samples(root, _ending(others, *_TABLES, *_MAYBE_TABLES), reading)
    tables, lists = _manifests(root, naming, reading)
    reading.note(format="a manifest" if tables else _FOLDERS)
    if not tables:
        if leaf := arrays.find_leaf(root, _ending(others, ".json")):
            reading.note(format="LEAF's JSON")
            return [*map(str, leaf)], functools.partial(arrays.read_leaf, root, leaf)
        if not (root.is_dir() and reading.index.images):
            return None
        if not reading.config.layout and (coco := next(filter(_is_coco, others), None)):
            raise InputError(f"{coco} is {_COCO}, or set data.layout to go by the folders.")
        for sample in nameless:
            _check_not_needed(sample, reading)
    source = from_tables(str(root), tables or [layout.folders_as_table(reading)], reading, lists)
    used = source.files if tables else reading.index.images
    return [*(table.name for table in tables + lists), *used], lambda _: source


def _samples(root: Path, paths: list[Path], reading: Reading) -> tuple[list[Table], list[Table]]:
    """Gives the first rows of the tables that name images, and of those that do not."""
    tables = [path for path in paths if path.suffix.lower() in _TABLES or path == root]
    splits = names.splits_of(tables, root)
    if others := [path for path in paths if path not in splits]:
        stems = set(map(stem, reading.index.images))  # 1.txt is the caption of 1.png.
        splits |= names.splits_of([path for path in others if path.stem not in stems], root)
    naming, nameless, chosen = [], [], names.plain(reading.config.input_column)
    for path in filter(splits.__contains__, paths):
        is_csv = path.suffix.lower() in text_tables.CSV_SUFFIXES
        try:
            if not (sample := _table_at(path, reading, sample=True)):
                continue
            columns = roles.path_columns(sample, "" if _is_list(sample) else chosen, reading)
        except InputError as error:
            is_meant = is_csv and (path.parent == root or splits[path])
            is_garbled = isinstance(error.__cause__, UnicodeError)
            if is_meant or is_garbled or path == root or path.stem == "metadata":
                raise
            continue  # It may well be about something else.
        sample.split = splits[path]
        sample.roles = {"input": columns[0]} if len(columns) == 1 else {}
        # A column such as "path" is meant to name images, even if they are missing.
        has_paths = sample.named(*([chosen] if chosen else names.PATHS)) and not _is_list(sample)
        if columns or path == root or (has_paths and is_csv and path.parent == root):
            naming.append(sample)
        elif path in tables:
            nameless.append(sample)
    return naming, nameless


def _check_not_needed(sample: Table, reading: Reading) -> None:
    """Refuses to go by the folders if a table that names no images has what they lack."""
    how = reading.config
    settings = filter(None, (how.label_column, how.client_column))
    wanted = bool(sample.named(*map(names.plain, settings)))
    if not wanted and not how.layout:
        telling = stem(sample.name) == "metadata" or _is_labelled(sample, reading)
        wanted = telling and _whole(sample, reading).rows >= len(reading.index.images)
    if wanted:
        raise sample.question(
            f"{sample.name} has no column of file names, so its rows cannot be matched with the "
            "images. Add a column 'path'. To go by the folders alone, set data.layout."
        )


def _manifests(
    root: Path, samples: list[Table], reading: Reading
) -> tuple[list[Table], list[Table]]:
    """Gives the manifests, which give the rows, and the lists of some images."""
    if samples and root.is_file():  # A file that is named is trained on, even if it is test.csv.
        samples[0].split = "train" if samples[0].split == "train" else None
        return [_whole(samples[0], reading)], []
    samples = [s for s in samples if "submission" not in stem(s.name).lower()]  # Sample answers.
    both = [sample for sample in samples if _TRAIN_AND_VAL.search(stem(sample.name))]
    if {sample.split for sample in samples if sample.split and sample not in both} == {"test"}:
        for sample in both:
            sample.split = "train"
    useful = [sample for sample in samples if _gives_a_role(sample, reading)]
    lists = [s for s in useful if _is_list(s) and s.roles and roles.candidates("label", s, reading)]
    if lists and _repeat_the_folders(lists, reading):
        useful = [sample for sample in useful if sample not in lists]
    chosen = _chosen(useful, reading)
    config, taken = reading.config, {sample.split for sample in chosen}
    told = config.layout or "source_file" in (config.client_column, config.split_column)
    shards = all(sample.name.endswith(parquet.SUFFIXES) for sample in chosen)
    if len(taken - {None}) < len(chosen) > 1 and not (told or shards):
        raise InputError(
            f"data.path: {root} holds {some(sample.name for sample in chosen)}. Name the one to "
            "use, or its column with data.label_column. To join them, add a setting such as "
            f"{flag('client_column', 'source_file')}."
        )
    others = [sample for sample in samples if sample not in chosen and sample.roles]
    lists = [s for s in others if (s.split not in taken if s.split else len(s.columns) == 1)]
    return [_whole(s, reading) for s in chosen], [_whole(s, reading) for s in lists]


def _table_at(path: Path, reading: Reading, sample: bool) -> Table | None:
    placeholders.refuse(path)
    if path.suffix.lower() in parquet.SUFFIXES:
        return parquet.table_at(path)
    return text_tables.read(path, reading.config, sample)


def _whole(sample: Table, reading: Reading) -> Table:
    table = _table_at(Path(sample.name), reading, sample=False) or sample
    return dataclasses.replace(table, split=sample.split, roles=sample.roles)


def _is_list(table: Table) -> bool:
    return table.name.lower().endswith(".txt") or len(table.columns) == 1


def _is_labelled(table: Table, reading: Reading) -> bool:
    """Whether a table has the label, or a column such as "Finding Labels" that may be it."""
    taken = [*table.roles.values()]
    if roles.candidates("label", table, reading) or roles.class_columns(table, taken, reading):
        return True
    return not reading.config.label_column and any(map(roles.LABEL_WORD.search, table.spare(taken)))


def _repeat_the_folders(lists: list[Table], reading: Reading) -> bool:
    """Whether the labels in lists of "path label" only number the images' class folders."""
    table = joined("", [_whole(sample, reading) for sample in lists])
    paths = reading.index.find(table, table.roles["input"], required=False)
    folders = ("".join(reading.index.folders_of(path)[-1:]) if path else "" for path in paths)
    return one_to_one(folders, table.columns[roles.candidates("label", table, reading)[0]].texts())


def _gives_a_role(table: Table, reading: Reading) -> bool:
    """Any table is meant to give the label, unless data.layout takes that from the folders."""
    if "{label}" in reading.config.layout:
        return any(roles.candidates(role, table, reading) for role in ("user", "split"))
    return len(table.columns) > 1


def _chosen(samples: list[Table], reading: Reading) -> list[Table]:
    """The best tables for training, and the best for each other split if their names have one."""
    rank = {}
    for sample in samples:
        is_hidden = not sample.split and bool(reading.index.folders_of(sample.name))
        rank[sample] = not _is_labelled(sample, reading), _is_list(sample), is_hidden
    training = [sample for sample in samples if sample.split not in names.HELD_OUT]
    if not training:  # Such data can be scored. Beside image folders, these are lists.
        return samples if (False, False, False) in rank.values() else []
    best = min(training, key=lambda sample: (rank[sample], not sample.split))
    if not best.split:
        return [sample for sample in samples if rank[sample] == rank[best]]
    named = [sample for sample in samples if sample.split and _is_list(sample) == _is_list(best)]
    return [s for s in named if rank[s] == min(rank[t] for t in named if t.split == s.split)]


def _ending(paths: list[Path], *suffixes: str) -> list[Path]:
    return [path for path in paths if path.name.lower().endswith(suffixes)]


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
    containers = (suffix for kind in _containers(reading) for suffix in kind.suffixes)
    kinds = (*containers, *_TABLES, *images.SUFFIXES, Path(used[0]).suffix)
    hinted = {p for p in unused if not is_image(p) and names.hints_held_out(Path(p).stem)}
    if alarming := [p for p in unused if in_folders or p in hinted or p.lower().endswith(kinds)]:
        source = "the image folders" if in_folders else used[0]
        reading.warn(f"The data is read from {source}, so these are not used: {some(alarming)}.")
    if unused:
        reading.leave_out(some((repr(path.removeprefix(f"{root}{os.sep}")) for path in unused), 3))
