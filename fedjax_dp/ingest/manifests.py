"""Tells which tables in a folder are about its images, and which of those give the rows."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

from fedjax_dp import placeholders
from fedjax_dp.data.reading import flag
from fedjax_dp.errors import InputError, some
from fedjax_dp.ingest import image_files, names, roles
from fedjax_dp.ingest.readers import parquet, text_tables
from fedjax_dp.ingest.reading import Reading
from fedjax_dp.ingest.table import Table, joined, one_to_one

SUFFIXES = (*text_tables.CSV_SUFFIXES, ".jsonl", *parquet.SUFFIXES)
OTHER_SUFFIXES = (".txt", ".json")  # Most such files are no tables.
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


def find(root: Path, paths: list[Path], reading: Reading) -> tuple[list[Table], list[Table]]:
    """Gives the manifests among `paths`, which give the rows, and the lists of some images."""
    candidates = _candidates(root, paths, reading)
    if candidates and root.is_file():  # A file that is named is trained on, even if it is test.csv.
        split = "train" if candidates[0].split == "train" else None
        return [_whole(candidates[0]._replace(split=split), reading)], []
    candidates = _by_their_names(candidates)
    texts = [c for c in candidates if c.trust == LIST and c.labelled and c.column]
    only_list = texts if texts and _repeat_the_folders(texts, reading) else []
    chosen = _chosen(
        [c for c in candidates if c not in only_list and _gives_a_role(c.sample, reading)]
    )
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
    tables = [path for path in paths if path.suffix.lower() in SUFFIXES or path == root]
    splits = names.splits_of(tables, root)
    if others := [path for path in paths if path not in splits]:
        stems = set(map(image_files.stem, reading.index.images))  # 1.txt is the caption of 1.png.
        splits |= names.splits_of([path for path in others if path.stem not in stems], root)
    candidates, chosen = [], names.plain(reading.config.input_column)
    for path in filter(splits.__contains__, paths):
        split, on_top = splits[path], root in (path, path.parent)
        is_csv = path.suffix.lower() in text_tables.CSV_SUFFIXES
        try:
            if not (sample := _read(path, reading, sample=True)):
                continue
            is_list = path.suffix.lower() == ".txt" or len(sample.columns) == 1
            columns = roles.path_columns(sample, "" if is_list else chosen, reading)
        except InputError:
            if path == root or (is_csv and (on_top or split)) or path.stem == "metadata":
                raise
            continue  # It may well be about something else.
        named = {*map(names.plain, sample.columns)} & {*([chosen] if chosen else names.PATHS)}
        known = columns and (on_top or split) and (chosen or names.role_of(columns[0]) == "input")
        trust = SURE if named and is_csv and on_top else LIKELY if known else POSSIBLE
        trust = LIST if is_list else trust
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


def _read(path: Path, reading: Reading, sample: bool) -> Table | None:
    placeholders.refuse(path)
    if path.suffix.lower() in parquet.SUFFIXES:
        return parquet.table_at(path)
    return text_tables.read(path, reading.config.input_column, sample)


def _whole(candidate: Candidate, reading: Reading) -> Table:
    table = _read(candidate.path, reading, sample=False) or candidate.sample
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
