"""Parquet files in the Hugging Face layout. `arrow` makes sense of their columns."""

import collections
import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fedjax_dp.data import doubts
from fedjax_dp.data.readers import arrow, parquet_sizes
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import (
    Source,
    names_no_labels,
    split_in,
    splits_in,
    splits_mentioned,
    unglued,
)
from fedjax_dp.errors import InputError, some

SUFFIXES = (".parquet", ".pq")
# A count of shards and a size in pixels tell versions apart, so they are kept.
_PART_NUMBER = re.compile(r"(-of-\d+|\d+px)|=[^/]*|[0-9a-f][0-9a-f-]{15,}|\d+")


def read(root: Path, paths: list[Path], reading: Reading) -> Source:
    """`paths` are the Parquet files under the folder `root`, or just `root` itself."""
    format_1 = reading.columns.format_1
    splits = splits_in(paths, root, format_1)
    if not format_1:
        _check_one_data_set(root, splits)
    _check_shards(paths, reading)
    if any(splits.values()):
        unnamed = (path for path in paths if not splits[path])
        if bare := [path for path in unnamed if names_no_labels(str(path.relative_to(root)))]:
            reading.leave_out(some((repr(path.name) for path in bare), 3), "it has no labels")
            paths = [path for path in paths if path not in bare]
    tables = [table_at(path, root, format_1)._replace(split=splits[path]) for path in paths]
    source = arrow.read(str(root), tables, reading)
    _warn_of_versions(root, {path: split for path, split in splits.items() if split}, reading)
    if "split" not in reading.found:
        reading.warnings += doubts.about_places(n for p in paths for n in p.relative_to(root).parts)
    return source


def holds_inputs(path: Path) -> bool:
    with _opened(path) as file:
        return arrow.may_hold_inputs(file.schema_arrow)


def table_at(path: Path, root: Path, trusting: bool) -> arrow.Table:
    def batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        with _opened(path) as file:
            yield from parquet_sizes.batches(path, file, names, trusting)

    with _opened(path) as file:
        rows, schema = file.metadata.num_rows, file.schema_arrow
    return arrow.Table(str(path), split_in(path, root), rows, schema, batches)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a complete Parquet file: {error}") from error


def _check_one_data_set(root: Path, splits: dict[Path, str | None]) -> None:
    """Sub-folders that each have the same split are versions of a data set, such as its sizes.

    Folders inside a split's folder, and those named KEY=VALUE, are parts of one.
    """
    homes = collections.defaultdict(set)
    for path, split in splits.items():
        folders = [name for name in path.relative_to(root).parts[:-1] if "=" not in name]
        outer = itertools.takewhile(lambda name: not splits_mentioned(unglued(name)), folders)
        homes[split].add("/".join(outer) or ".")
    if any(len(found) > 1 for found in homes.values()):
        names = some(map(repr, sorted(set().union(*homes.values()))), 20)
        raise InputError(
            f"data.path: {root} holds a data set in each of the sub-folders {names}. Name the one "
            "to use. If they are parts of one, move them into a folder called train."
        )


def _warn_of_versions(root: Path, splits: dict[Path, str], reading: Reading) -> None:
    """The parts of a split have names that differ only in a number or a hash."""
    kinds: dict[str, dict[str, Path]] = collections.defaultdict(dict)
    for path, split in splits.items():
        kinds[split].setdefault(_PART_NUMBER.sub(r"\1", path.relative_to(root).as_posix()), path)
    for split, found in kinds.items():
        if len(found) > 1:
            names = some((repr(str(path.relative_to(root))) for path in found.values()), 3)
            reading.warn(
                f"The {split} split joins {names}. If they are versions of one data set, keep "
                "one, or its examples count several times."
            )


def _check_shards(paths: list[Path], reading: Reading) -> None:
    """A folder with train-00000-of-00005 must have the other four too."""
    shards: dict[tuple[Path, int], set[int]] = {}
    for path in paths:
        if match := re.fullmatch(r"(.*)-(\d{1,6})-of-(\d{1,6})(-\w+)?", path.stem):
            shards.setdefault((path.parent / match[1], int(match[3])), set()).add(int(match[2]))
    for (prefix, total), found in shards.items():
        if len(found) < total and len(paths) > 1:
            raise InputError(
                f"{prefix}-*: only the shards {some(sorted(found))} of {total} are there. Fetch "
                "the others, or drop '-of-N' from the file names to use a part on purpose."
            )
        if len(found) < total:
            reading.warn(
                f"{paths[0]} is one shard of {total}. For all, name a folder with them all."
            )
