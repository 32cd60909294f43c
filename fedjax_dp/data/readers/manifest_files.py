"""Which tables in a folder are its manifests: the only one, or one for each split."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path

from fedjax_dp import placeholders
from fedjax_dp.data.readers import csv_table, manifest, parquet, roles
from fedjax_dp.data.readers.manifest import Listing
from fedjax_dp.data.readers.table import plain
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import Columns, rows_of, splits_in, text_of
from fedjax_dp.errors import InputError, explained, some

CSV_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*CSV_SUFFIXES, ".jsonl", *parquet.SUFFIXES)


def find(root: Path, tables: list[Path], how: Columns) -> dict[Path, Listing]:
    """`tables` are under the folder `root`, or just `root` itself."""
    on_top = [path for path in tables if root in (path, path.parent)]
    split_of = splits_in(tables, root, how.format_1)
    found = {
        path: listing._replace(split=split_of[path])
        for path in on_top
        if path.suffix.lower() in CSV_SUFFIXES
        if (listing := _read(path, root, how, manifest.PATH_NAMES))
    }
    splits = {listing.split for listing in found.values()}
    if None not in splits and not how.format_1:
        others = {path: split_of[path] for path in tables if path not in found}
        found |= {
            path: listing
            for path, split in others.items()
            if split not in splits and (split or (path in on_top and not splits))
            if (listing := _proven(path, split, root, how))
        }
    named = {path: listing for path, listing in found.items() if listing.split}
    if len(found) == 1 and (how.format_1 or root in found or not named):
        # A file that is named for training is trained on, even if it is called test.csv.
        return {p: t if t.split == "train" else t._replace(split=None) for p, t in found.items()}
    has_training = any(listing.split == "train" for listing in named.values())
    if not has_training and not found.keys() & set(on_top):
        return {}
    usable = named if has_training else found
    marks = [listing.split for listing in usable.values()]
    if None in marks or len(set(marks)) < len(marks):
        raise InputError(f"data.path: {root} holds {some(usable)}. Name the one to use.")
    return usable


def _proven(path: Path, split: str | None, root: Path, how: Columns) -> Listing | None:
    """Any table but a CSV of paths at the top may well be about something else.

    It counts if its first row names an image and, unless it is for testing, it has labels.
    """
    try:
        read = functools.partial(_read, path, root, how)
        listing = read(manifest.PATH_NAMES) or read(manifest.ID_NAMES)
    except InputError:
        if (
            path == root
            or (split and path.suffix.lower() in CSV_SUFFIXES)
            or path.stem == "metadata"
        ):
            raise
        return None
    if not listing or not listing.image_paths().finds_first:
        return None
    listing = listing._replace(split=split)
    try:
        if path != root and split not in ("val", "test"):
            roles.find([listing.heading()], Reading(how))
    except InputError:
        return None
    return listing


def _read(path: Path, root: Path, how: Columns, names: tuple[str, ...]) -> Listing | None:
    """None if it has no column with one of these `names`, or with the user's."""
    placeholders.refuse(path)
    wanted = (plain(how.input),) if how.input else names

    def is_header(row: list[str]) -> bool:
        return len(row) > 1 and any(plain(cell) in wanted for cell in row)

    if path.suffix.lower() in CSV_SUFFIXES:
        if not (table := csv_table.read(path, is_header)):
            return None
        header, rows = table.header, [(f"{path}, line {n}", cells) for n, cells in table.rows]
    else:
        read = _json_lines if path.suffix.lower() == ".jsonl" else _parquet_rows
        if not (records := read(path, is_header)):
            return None
        header = list(dict.fromkeys(key for record in records.values() for key in record))
        rows = [(at, [text_of(row.get(key)) for key in header]) for at, row in records.items()]
    column = next(name for each in wanted for name in header if plain(name) == each)
    top = path.parent if root == path else root
    return Listing(str(path), None, header, rows, column, path.parent, top)


def _json_lines(path: Path, is_header: csv_table.IsHeader) -> dict[str, Mapping[str, object]]:
    """Each row by its place, or none if the first is no manifest's."""
    records: dict[str, Mapping[str, object]] = {}
    for number, line in enumerate(re.split("\r\n?|\n", csv_table.text_in(path)), 1):
        if line.strip():
            where = f"{path}, line {number}"
            with explained(f"{where} is not a JSON object", ValueError, TypeError, RecursionError):
                record = {**json.loads(line)}
            if not records and not is_header(list(record)):
                break
            records[where] = record
    return records


def _parquet_rows(path: Path, is_header: csv_table.IsHeader) -> dict[str, Mapping[str, object]]:
    table = parquet.table_at(path, path, trusting=False)
    batches = table.batches(table.schema.names) if is_header(table.schema.names) else ()
    records = (record for batch in batches for record in batch.to_pylist())
    return {rows_of(path)(row): record for row, record in enumerate(records)}
