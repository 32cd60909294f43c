"""Parquet files, as Hugging Face, pandas or Spark write them."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedjax_dp.data import images
from fedjax_dp.errors import InputError, some
from fedjax_dp.ingest import layout, names
from fedjax_dp.ingest.examples import Source, from_tables
from fedjax_dp.ingest.reading import Reading
from fedjax_dp.ingest.table import Column, Kind, Table, named_columns, rows_of

SUFFIXES = (".parquet", ".pq")
MAX_LIST = 2**20
MAX_RATIO = 50
_BATCH_ROWS, _BATCH_BYTES = 512, 2**26
_VALUE_BYTES = 16  # While it is decoded, with its levels and the room that buffers grow into.
# A count of shards and a size in pixels tell versions apart, so they are kept.
_PART_NUMBER = re.compile(r"(-of-\d+|\d+px)|=[^/]*|[0-9a-f][0-9a-f-]{15,}|\d+")


def read(paths: list[Path], reading: Reading) -> Source:
    """Reads one file, or the shards below a folder."""
    root = reading.index.root
    splits = names.splits_of(paths, root)
    if not reading.config.layout:
        _check_one_data_set(root, splits, reading)
    _check_shards(paths, reading)
    unnamed = [path for path in paths if not splits[path]] if any(splits.values()) else []
    if bare := [path for path in unnamed if names.says_unlabelled(str(path.relative_to(root)))]:
        reading.leave_out(some((repr(path.name) for path in bare), 3), "it has no labels")
    tables = [table_at(path, splits[path]) for path in paths if path not in bare]
    return from_tables(str(root if len(paths) > 1 else paths[0]), tables, reading)


def holds_inputs(path: Path, reading: Reading) -> bool:
    """Tells a file with images or features in it from one that lists images, or from a log."""
    chosen = names.plain(reading.config.input_column)
    table = table_at(path)
    named = table.named(*([chosen] if chosen else names.KNOWN["input"]))
    pictures = [n for n, c in table.columns.items() if c.kind != "vectors" and not chosen]
    return any(table.columns[name].inputs for name in named + pictures)


def table_at(path: Path, split: str | None = None) -> Table:
    """Reads a file's schema. Each column is streamed when it is needed."""

    def stream(name: str, cells: Callable[[pa.Array], list]) -> Iterator[object]:
        with _opened(path) as file:
            for batch in batches(path, file, name):
                yield from cells(batch)

    def column(name: str, kind: Kind) -> Column:
        reader = {"images": _embedded, "bytes": inputs_in, "vectors": inputs_in}.get(kind)
        inputs = functools.partial(stream, name, reader) if reader else None
        return Column(functools.partial(stream, name, _cells), kind, inputs, declared.get(name, ()))

    with _opened(path) as file:
        rows, schema = file.metadata.num_rows, file.schema_arrow
        declared = class_names(schema.metadata)
        columns = named_columns((f.name, column(f.name, _kind(f.type))) for f in schema)
    return Table(str(path), rows, columns, rows_of(path), split, path)


def class_names(metadata: dict[bytes, bytes] | None) -> dict[str, list[str]]:
    """Gives the names of the classes for each ClassLabel column in Hugging Face's metadata."""
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        inner = {k: v[0] if type(v) is list else v.get("feature", v) for k, v in features.items()}
        return {k: list(v["names"]) for k, v in inner.items() if "names" in v}
    except (TypeError, LookupError, ValueError, AttributeError):
        return {}


def _kind(dtype: pa.DataType) -> Kind:
    if pa.types.is_struct(dtype) and dtype.get_field_index("bytes") >= 0:
        return "images" if _kind(dtype.field("bytes").type) == "bytes" else "nested cells"
    if isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        if pa.types.is_floating(dtype.value_type) or pa.types.is_integer(dtype.value_type):
            return "vectors"
        return "lists" if _kind(dtype.value_type) in ("values", "bytes") else "nested cells"
    if pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype):
        return "bytes"
    return "nested cells" if pa.types.is_nested(getattr(dtype, "storage_type", dtype)) else "values"


def _cells(column: pa.Array) -> list[object]:
    """Dates and decimals become text, as in a CSV file."""
    as_text = pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type)
    return (column.cast(pa.string()) if as_text else column).to_pylist()


def _embedded(column: pa.Array) -> list[bytes | None]:
    """Gives the files in a column of images. A file's paths are not followed."""
    return pc.struct_field(column, "bytes").to_pylist()


def inputs_in(column: pa.Array) -> list:
    """Gives a column's cells, with vectors as arrays."""
    if _kind(column.type) != "vectors":
        return getattr(column, "storage", column).to_pylist()
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    vectors = np.split(column.flatten().to_numpy(zero_copy_only=False), np.cumsum(lengths)[:-1])
    return [vector if len(vector) else None for vector in vectors]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a complete Parquet file: {error}") from error


def _check_one_data_set(root: Path, splits: dict[Path, str | None], reading: Reading) -> None:
    """Tells the parts of a split from versions of a data set, such as its sizes.

    Parts lie in one folder, or below one that is named for the split or KEY=VALUE. Their names
    differ only in a number or a hash.
    """
    for split in dict.fromkeys(splits.values()):
        files = [path.relative_to(root) for path in splits if splits[path] == split]
        homes = set()
        for file in files:
            folders = (name for name in file.parts[:-1] if "=" not in name)
            outer = itertools.takewhile(
                lambda n: not names.splits_mentioned(names.unglued(n)), folders
            )
            homes.add("/".join(outer) or ".")
        if len(homes) > 1:
            raise InputError(
                f"data.path: {root} holds a data set in each of the sub-folders "
                f"{some(map(repr, sorted(homes)), 20)}. Name the one to use. If they are parts of "
                "one, set data.layout, as to '*' or '{user}'."
            )
        versions = {_PART_NUMBER.sub(r"\1", str(file)): repr(str(file)) for file in files}
        if split and len(versions) > 1:
            reading.object_to(
                f"The {split} split joins {some(versions.values(), 3)}. If they are versions of "
                "one data set, keep one. If they are parts, data.layout confirms it.",
                layout.no_roles(max(len(path.relative_to(root).parts) for path in splits) - 1),
            )


def _check_shards(paths: list[Path], reading: Reading) -> None:
    """A folder with train-00000-of-00005 must have the other four too."""
    shards: dict[tuple[Path, int], set[int]] = {}
    for path in paths:
        if match := re.fullmatch(r"(.*)-(\d{1,6})-of-(\d{1,6})(-\w+)?", path.stem):
            shards.setdefault((path.parent / match[1], int(match[3])), set()).add(int(match[2]))
    for (prefix, total), numbers in shards.items():
        if len(numbers) < total and len(paths) > 1:
            raise InputError(
                f"{prefix}-*: only the shards {some(sorted(numbers))} of {total} are there. Fetch "
                "the others, or drop '-of-N' from the file names to use a part on purpose."
            )
        if len(numbers) < total:
            reading.warn(f"{paths[0]} is one shard of {total}. For all, name their folder.")


def batches(path: Path, file: pq.ParquetFile, name: str) -> Iterator[pa.Array]:
    """Streams a column in batches of a bounded size, since a small file can unpack to gigabytes.

    Arrow decodes a row whole, and a file tells only the total for each column of a row group.
    """
    leaves = [file.schema.column(i) for i in range(len(file.schema))]
    wanted = [i for i, leaf in enumerate(leaves) if f"{leaf.path}.".startswith(f"{name}.")]
    # Lists of text stay as indices, so that a long text that repeats is there once.
    lists = [leaves[i] for i in wanted if leaves[i].max_repetition_level]
    texts = [leaf.path for leaf in lists if leaf.physical_type == "BYTE_ARRAY"]
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    chunks = [[(group.column(i), group.num_rows) for i in wanted] for group in groups]
    sizes = [sum(_row_bytes(path, *chunk) for chunk in group) for group in chunks]
    if max(sizes, default=0) > images.MAX_FILE_BYTES:
        raise _too_large(path)
    options = {"buffer_size": 2**20, "pre_buffer": False, "metadata": file.metadata}
    options["page_checksum_verification"] = True  # Where the writer added them.
    with pq.ParquetFile(path, read_dictionary=texts, **options) as reader:
        for index, group in enumerate(chunks):
            most = sizes[index] + sum(_repeatable_bytes(column) for column, _ in group)
            rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(1, most)))
            for batch in reader.iter_batches(rows, row_groups=[index], columns=[name]):
                batch.validate(full=True)  # Damaged text would raise only when it is used.
                _check_lists(path, batch[name])
                yield batch[name]


def _row_bytes(path: Path, column: pq.ColumnChunkMetaData, rows: int) -> int:
    """The mean, after refusing a column in which one huge row could hide behind it.

    That is a large one that packs far better than real data does, unless it has the same count
    of numbers for each row, as sparse 0/1 vectors do.
    """
    rows, count = max(1, rows), column.num_values
    size = max(column.total_uncompressed_size, _VALUE_BYTES * count)
    even = count % rows == 0 and count // rows <= MAX_LIST
    even &= column.total_uncompressed_size <= _VALUE_BYTES * count
    packed = max(images.MAX_FILE_BYTES, MAX_RATIO * column.total_compressed_size)
    if size > packed and not even:
        raise InputError(
            f"{path}: {column.path_in_schema!r} unpacks to {size >> 20:,} MiB in one row group, "
            f"over {MAX_RATIO} times its size, so it may have rows of over "
            f"{images.MAX_FILE_BYTES >> 20} MiB. Shrink those, or save it in smaller row groups."
        )
    return max(column.total_uncompressed_size, 4 * count) // rows


def _repeatable_bytes(column: pq.ColumnChunkMetaData) -> int:
    """How long a text or file can be that is stored once, and then stands in any number of rows."""
    if column.physical_type != "BYTE_ARRAY":
        return 0
    if "DELTA_BYTE_ARRAY" in column.encodings:
        return column.total_uncompressed_size
    if not column.has_dictionary_page:
        return 0
    dictionary = column.data_page_offset - column.dictionary_page_offset
    return max(0, column.total_uncompressed_size - column.total_compressed_size) + dictionary


def _check_lists(path: Path, column: pa.Array) -> None:
    if not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return
    if (longest := pc.max(pc.list_value_length(column)).as_py() or 0) > MAX_LIST:
        raise InputError(f"{path} has a row with a list of {longest:,}. The most is {MAX_LIST:,}.")
    if isinstance(texts := column.flatten(), pa.DictionaryArray):
        lengths = pc.binary_length(texts.dictionary).take(texts.indices)
        if (pc.sum(lengths).as_py() or 0) > images.MAX_FILE_BYTES:
            raise _too_large(path)


def _too_large(path: Path) -> InputError:
    return InputError(f"{path} has rows of over {images.MAX_FILE_BYTES >> 20} MiB. Shrink them.")
