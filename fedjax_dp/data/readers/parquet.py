"""Parquet files in the Hugging Face layout. `arrow` makes sense of their columns."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fedjax_dp.data import images
from fedjax_dp.data.readers import arrow
from fedjax_dp.data.source import Columns, Source, splits_mentioned
from fedjax_dp.errors import InputError, some

_BATCH_ROWS, _BATCH_BYTES = 512, 2**26


def read(root: Path, paths: list[Path], columns: Columns) -> Source:
    """`paths` are the Parquet files under the folder `root`, or just `root` itself."""
    _check_shards(paths)
    return arrow.read(str(root), [_table(path, root) for path in paths], columns)


def _table(path: Path, root: Path) -> arrow.Table:
    def batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        with _opened(path) as file:
            yield from file.iter_batches(_batch_rows(path, file), columns=names)

    with _opened(path) as file:
        _batch_rows(path, file)  # Refuses huge rows before any are read.
        rows, schema = file.metadata.num_rows, file.schema_arrow
    return arrow.Table(str(path), _split_of(path, root), rows, schema, batches)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a complete Parquet file: {error}") from error


def _batch_rows(path: Path, file: pq.ParquetFile) -> int:
    """How many rows to read at once. Values are counted too, as repeats take no room on disk."""
    row_bytes = 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        columns = map(group.column, range(group.num_columns))
        size = sum(max(each.total_uncompressed_size, 4 * each.num_values) for each in columns)
        row_bytes = max(row_bytes, size // max(1, group.num_rows))
    if row_bytes > images.MAX_FILE_BYTES:
        raise InputError(f"{path} has rows of over {images.MAX_FILE_BYTES >> 20} MiB. Shrink them.")
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))


def _check_shards(paths: list[Path]) -> None:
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


def _split_of(path: Path, root: Path) -> str | None:
    """From the file's name or, failing that, from the nearest folder below `root`."""
    for name in (path.stem, *reversed(path.relative_to(root).parts[:-1])):
        if len(found := splits_mentioned(name)) == 1:
            return found.pop()
    return None
