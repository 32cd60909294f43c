"""Arrow tables, from Parquet files or from memory: inputs, labels, and user ids in columns."""

import collections
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_dp.data.labels import MAX_CLASSES
from fedjax_dp.data.readers import label_cells, roles, split_columns
from fedjax_dp.data.readers.table import find_column
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import Chunk, Columns, Source, Where, rows_of, text_of
from fedjax_dp.errors import InputError

_ROWS_TO_TELL = 512  # Lists of classes from 0/1 vectors.
_LONGEST_MARK = 64  # A longer text is no split or flag.
Inputs = Callable[[np.ndarray, Where], np.ndarray | list[bytes]]  # Row numbers -> a `Chunk.x`.


class Table(NamedTuple):
    """One table of a data set.

    Attributes:
        split: the split that the table's name gives it, if any. A split column goes before it.
        batches: streams the columns with these names.
        inputs: gives the inputs where they are Python objects, which no Arrow column can hold.
        input_name: what the column of those is called.
    """

    name: str
    split: str | None
    rows: int
    schema: pa.Schema
    batches: Callable[[list[str]], Iterator[pa.RecordBatch]]
    inputs: Inputs | None = None
    input_name: str = ""


class _Part(NamedTuple):
    table: Table
    heading: roles.Heading
    roles: roles.Roles


def read(name: str, tables: list[Table], reading: Reading) -> Source:
    values = functools.cache(functools.partial(_few_values, tables))
    headings = [_heading(table, values, reading.columns) for table in tables]
    found = zip(tables, headings, roles.find(headings, reading), strict=True)
    parts = [_Part(*each) for each in found if each[2].labels]
    if not parts:
        raise InputError(f"{name} has no label column. Name it with data.label_column.")
    default = None if any(table.split for table in tables) else "train"
    for part in parts:
        _check(part, default)
    chunks = (chunk for part in parts for chunk in _chunks(part, part.table.split or default))
    labelled, class_names = _with_classes(chunks, parts, reading)
    return Source(name, labelled, class_names, sum(part.table.rows for part in parts))


def may_hold_inputs(schema: pa.Schema) -> bool:
    return any(_is_image(field.type) or _is_vector(field.type) for field in schema)


def _heading(table: Table, values: split_columns.Values, columns: Columns) -> roles.Heading:
    name, schema = table.name, table.schema
    pictures = [field.name for field in schema if _is_image(field.type)]
    column = (
        table.input_name
        if table.inputs
        else find_column("input", schema.names, name, columns.input, pictures)
    )
    coarse, declared = find_column("coarse", schema.names, name), list(_class_names(schema))
    return roles.Heading(name, table.split, schema.names, values, str(column), declared, coarse)


def _few_values(tables: list[Table], name: str) -> dict[str, int]:
    """Over all tables, so that a shard with one value is read as the others are."""
    counts: collections.Counter[str] = collections.Counter()
    for table in (table for table in tables if table.schema.names.count(name) == 1):
        dtype = table.schema.field(name).type
        if _is_image(dtype) or not _is_scalar(dtype):
            return {}
        declared = _class_names(table.schema).get(name, [])
        for batch in table.batches([name]):
            counts.update(map(text_of, _named(batch[0].to_pylist(), declared)))
            if len(counts) > split_columns.FEW_VALUES or any(
                len(t) > _LONGEST_MARK for t in counts
            ):
                return {}
    return counts


def _named(cells: list[object], declared: list[str]) -> list[object]:
    """A ClassLabel column holds numbers, even where they stand for the names of splits."""
    return [declared[c] if isinstance(c, int) and 0 <= c < len(declared) else c for c in cells]


def _check(part: _Part, default_split: str | None) -> None:
    table, heading, own = part
    if not (table.split or default_split or own.marks):
        raise InputError(
            f"{table.name}: put train, val or test in its name, as in the other files."
        )
    if table.rows == 0:
        raise InputError(f"{table.name} is empty. Fill it or leave it out.")
    named = {
        "input": None if table.inputs else heading.input,
        "client": own.client,
        "coarse": heading.coarse,
    }
    pairs = [
        *named.items(),
        *(("label", n) for n in own.labels),
        *(("split", n) for n in own.marks),
    ]
    for role, name in ((role, name) for role, name in pairs if name is not None):
        if table.schema.names.count(name) > 1:
            raise InputError(f"{table.name} has two columns named {name!r}. Remove one.")
        dtype = table.schema.field(name).type
        if role == "input":
            fits = _is_image(dtype) or _is_vector(dtype)
        else:
            fits = _is_scalar(dtype.value_type if role == "label" and _is_list(dtype) else dtype)
        if not fits:
            raise InputError(
                f"{table.name}: the {role} column {name!r} cannot be of the type {dtype}."
            )


def _with_classes(
    chunks: Iterator[Chunk], parts: list[_Part], reading: Reading
) -> tuple[Iterator[Chunk], list[str] | None]:
    """The chunks with their labels in a form of `Chunk.y`, and the classes if they are declared."""
    first, labels = parts[0].table, parts[0].roles.labels
    if len(labels) > 1:
        return chunks, labels
    columns = [(part.table, part.roles.labels[0]) for part in parts]
    names = _class_names(first.schema).get(labels[0])
    for table, label in columns:
        if _class_names(table.schema).get(label) != names:
            raise InputError(
                f"{first.name} and {table.name} declare different classes for {label!r}."
            )
    if names:
        return chunks, names
    width = next(
        (_matrix_width(t, label) for t, label in columns if _is_list(t.schema.field(label).type)), 0
    )
    if not reading.columns.format_1 and (texts := _label_texts(columns)):
        # Here a list has a type of its own, so a comma is part of a name unless the user says so.
        separators = reading.columns.separators
        parsed = label_cells.parse(
            texts, "" if separators == Columns().separators else separators, reading
        )
        chunks, width = (_with_parsed_cells(chunk, parsed.labels) for chunk in chunks), parsed.width
    if width:
        return (_as_matrix(chunk, width) for chunk in chunks), [*map(str, range(width))]
    return chunks, _flair_names(columns)


def _label_texts(columns: list[tuple[Table, str]]) -> list[str]:
    """The different cells of label columns of text."""
    texts: dict[str, None] = {}
    for table, label in columns:
        for batch in table.batches([label]):
            cells = [cell for cell in batch[0].to_pylist() if cell is not None]
            if not all(isinstance(cell, str) for cell in cells) or len(texts) > 10 * MAX_CLASSES:
                return []
            texts |= dict.fromkeys(cell.strip() for cell in cells)
    return list(texts)


def _with_parsed_cells(chunk: Chunk, labels: dict[str, str | list[str]]) -> Chunk:
    return chunk._replace(y=[labels[c.strip()] if isinstance(c, str) else c for c in chunk.y])


def _matrix_width(table: Table, label: str) -> int:
    """The length of the label lists if they are 0/1 vectors rather than lists of classes, or 0."""
    column = (cell for batch in table.batches([label]) for cell in batch[0].to_pylist())
    cells = list(itertools.islice(column, _ROWS_TO_TELL))
    width = len(cells[0] or ())
    vectors = all(cell and len(cell) == width and set(cell) <= {0, 1} for cell in cells)
    return width if vectors and width > 1 else 0


def _as_matrix(chunk: Chunk, width: int) -> Chunk:
    """Stacks a chunk's 0/1 label lists into a matrix [N, width]."""
    if all(cell is None for cell in chunk.y):  # An unlabelled split.
        return chunk
    for row, cell in enumerate(chunk.y):
        if not isinstance(cell, list) or len(cell) != width:
            raise InputError(f"{chunk.where(row)}: the label is not {width} values of 0 or 1.")
    return chunk._replace(y=np.array(chunk.y, float))


def _flair_names(columns: list[tuple[Table, str]]) -> list[str] | None:
    """FLAIR defines its classes as the sorted names in all splits. None for other data."""
    names: set[str] = set()
    for table, label in columns:
        schema = table.schema
        if "fine_grained_labels" not in schema.names or not _is_list(schema.field(label).type):
            return None
        for batch in table.batches([label]):
            names |= set(pc.unique(pc.list_flatten(batch[0])).drop_null().to_pylist())
    return sorted(names) if all(isinstance(name, str) for name in names) else None


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The ClassLabel columns of the Hugging Face metadata, with their names."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {
            k: v[0] if isinstance(v, list) else v.get("feature", v) for k, v in features.items()
        }
        return {k: list(v["names"]) for k, v in inner.items() if "names" in v and k in schema.names}
    except (TypeError, LookupError, ValueError, AttributeError):
        return {}


def _is_list(dtype: pa.DataType) -> bool:
    types = pa.types
    return types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype)


def _is_image(dtype: pa.DataType) -> bool:
    if pa.types.is_struct(dtype) and dtype.get_field_index("bytes") >= 0:
        dtype = dtype.field("bytes").type
    return pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype)


def _is_vector(dtype: pa.DataType) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer)
    return _is_list(dtype) and any(test(dtype.value_type) for test in tests)


def _is_scalar(dtype: pa.DataType) -> bool:
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    tests = ("integer", "floating", "boolean", "string", "large_string", "string_view", "binary")
    return any(getattr(pa.types, f"is_{test}")(dtype) for test in (*tests, "null"))


def _chunks(part: _Part, split: str | None) -> Iterator[Chunk]:
    table, heading, own = part
    small = [
        name for name in (*own.labels, *own.marks, own.client, heading.coarse) if name is not None
    ]
    start, declared = 0, _class_names(table.schema)
    for batch in table.batches([*{*small, *([] if table.inputs else [heading.input])}]):
        cells = {name: batch[name].to_pylist() for name in small}
        cells |= {name: _named(cells[name], declared.get(name, [])) for name in own.marks}
        splits = [str(split)] * len(batch)
        if own.marks:
            marks, where = _texts(cells, list(own.marks)), rows_of(table.name, start)
            splits = [split_columns.split_of(own.marks, m, where(i)) for i, m in enumerate(marks)]
        for name in dict.fromkeys(splits):
            rows = np.flatnonzero([each == name for each in splits])
            where = _places(table, start + rows)
            if table.inputs:
                x = table.inputs(start + rows, where)
            else:
                x = _inputs(batch[heading.input].take(rows), where)
            taken = {name: [values[row] for row in rows] for name, values in cells.items()}
            ids = (None if name is None else taken[name] for name in (own.client, heading.coarse))
            yield Chunk(name, x, _labels(taken, own.labels, where), where, *ids)
        start += len(batch)


def _places(table: Table, rows: np.ndarray) -> Where:
    return lambda row: rows_of(table.name)(rows[row])


def _texts(cells: dict[str, list], names: list[str]) -> list[list[str]]:
    """Each row's texts in the columns `names`."""
    return [[*map(text_of, row)] for row in zip(*(cells[name] for name in names), strict=True)]


def _labels(cells: dict[str, list], names: list[str], where: Where) -> np.ndarray | list:
    if len(names) == 1:
        return cells[names[0]]
    rows = enumerate(_texts(cells, names))
    return np.array([roles.class_flags(names, texts, where(i)) for i, texts in rows])


def _inputs(column: pa.Array, where: Where) -> np.ndarray | list[bytes]:
    if pa.types.is_struct(column.type):
        column = pc.struct_field(column, "bytes")
    if column.null_count:
        row = column.is_null().index(True).as_py()
        raise InputError(f"{where(row)}: the input is missing. Images must be embedded as bytes.")
    if not _is_list(column.type):
        return column.to_pylist()
    lengths = pc.list_value_length(column).to_numpy()
    if (odd := np.flatnonzero(lengths != lengths[0])).size:
        raise InputError(f"{where(odd[0])}: {lengths[odd[0]]} features, not {lengths[0]}.")
    return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), lengths[0])


def tensors(column: pa.ChunkedArray) -> np.ndarray | list[object] | pa.ChunkedArray:
    """A column of lists as one array if its cells have one shape, or else as cells.

    Any other column stays as it is.
    """
    if isinstance(column.type, pa.FixedShapeTensorType) and not column.null_count:
        return column.combine_chunks().to_numpy_ndarray()
    if not _is_list(getattr(column.type, "storage_type", column.type)):
        return column
    column = pa.chunked_array([getattr(chunk, "storage", chunk) for chunk in column.chunks])
    values, shape = column, [len(column)]
    while _is_list(values.type):
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            return column.to_pylist()
        values, shape = pc.list_flatten(values), shape + lengths
    return values.to_numpy().reshape(shape)
