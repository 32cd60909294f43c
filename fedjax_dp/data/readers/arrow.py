"""Arrow tables, from Parquet files or from memory: inputs, labels, and user ids in columns."""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_dp.data.readers.table import find_column
from fedjax_dp.data.source import Chunk, Columns, Source, Where, require_split, rows_of
from fedjax_dp.errors import InputError

Inputs = Callable[[np.ndarray, Where], np.ndarray | list[bytes]]  # Row numbers -> a `Chunk.x`.


class Table(NamedTuple):
    """One table of a data set.

    Attributes:
        split: the split that the table's name gives it, if any. A split column goes before it.
        batches: streams the columns with these names.
        inputs: gives the inputs where they are Python objects, which no Arrow column can hold.
    """

    name: str
    split: str | None
    rows: int
    schema: pa.Schema
    batches: Callable[[list[str]], Iterator[pa.RecordBatch]]
    inputs: Inputs | None = None


def read(name: str, tables: list[Table], columns: Columns) -> Source:
    first, rows = tables[0], sum(table.rows for table in tables)
    label = _roles(first, columns)["label"]
    names = _class_names(first.schema).get(label)
    for table in tables:
        if _class_names(table.schema).get(_roles(table, columns)["label"]) != names:
            raise InputError(
                f"{first.name} and {table.name} declare different classes for {label!r}."
            )
    default = None if any(table.split for table in tables) else "train"
    chunks = (c for table in tables for c in _chunks(table, table.split or default, columns))
    if width := 0 if names else _matrix_width(first, label):
        matrices = (_as_matrix(chunk, width) for chunk in chunks)
        return Source(name, matrices, [*map(str, range(width))], rows)
    return Source(name, chunks, names or _flair_names(tables, label), rows)


def _matrix_width(table: Table, label: str) -> int:
    """The length of the label lists if they are 0/1 vectors rather than lists of classes, or 0."""
    if not _is_list(table.schema.field(label).type) or not table.rows:
        return 0
    cells = next(table.batches([label]))[0].to_pylist()
    width = len(cells[0] or ())
    vectors = all(cell and len(cell) == width and set(cell) <= {0, 1} for cell in cells)
    return width if vectors and width > 1 else 0


def _as_matrix(chunk: Chunk, width: int) -> Chunk:
    """Stacks a chunk's 0/1 label lists into a matrix [N, width]."""
    for row, cell in enumerate(chunk.y):
        if not isinstance(cell, list) or len(cell) != width:
            raise InputError(f"{chunk.where(row)}: the label is not {width} values of 0 or 1.")
    return chunk._replace(y=np.array(chunk.y, float))


def _flair_names(tables: list[Table], label: str) -> list[str] | None:
    """FLAIR defines its classes as the sorted names in all splits. None for other data."""
    names: set[str] = set()
    for table in tables:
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


def _roles(table: Table, columns: Columns) -> dict[str, str]:
    """Role -> column, for the roles that the table has."""
    schema, names, path = table.schema, table.schema.names, table.name
    pictures = [field.name for field in schema if _is_image(field.type)]
    found = {
        "input": None
        if table.inputs
        else find_column("input", names, path, columns.input, pictures),
        "label": find_column("label", names, path, columns.label, list(_class_names(schema))),
        "client": find_column("client", names, path, columns.client),
        "coarse": find_column("coarse", names, path),
    }
    found["split"] = find_column("split", [n for n in names if n not in found.values()], path)
    roles = {role: name for role, name in found.items() if name is not None}
    for role, name in roles.items():
        dtype = schema.field(name).type
        if role == "input":
            fits = _is_image(dtype) or _is_vector(dtype)
        else:
            fits = _is_scalar(dtype.value_type if role == "label" and _is_list(dtype) else dtype)
        if not fits:
            raise InputError(f"{path}: the {role} column {name!r} cannot be of the type {dtype}.")
    return roles


def _chunks(table: Table, split: str | None, columns: Columns) -> Iterator[Chunk]:
    roles = _roles(table, columns)
    if split is None and "split" not in roles:
        raise InputError(
            f"{table.name}: put train, val or test in its name, as in the other files."
        )
    if table.rows == 0:
        raise InputError(f"{table.name} is empty. Fill it or leave it out.")
    start = 0
    for batch in table.batches(list(set(roles.values()))):
        splits = [split] * len(batch)
        if "split" in roles:
            named, where = batch[roles["split"]].to_pylist(), rows_of(table.name, start)
            splits = [require_split(name, where(row)) for row, name in enumerate(named)]
        for name in dict.fromkeys(splits):
            rows = np.flatnonzero([each == name for each in splits])
            yield _chunk(str(name), batch, roles, table, start, rows)
        start += len(batch)


def _chunk(
    split: str,
    batch: pa.RecordBatch,
    roles: dict[str, str],
    table: Table,
    start: int,
    rows: np.ndarray,
) -> Chunk:
    """The `rows` of a batch that begins at the table's row `start`."""

    def where(row: int) -> str:
        return rows_of(table.name, start)(rows[row])

    whole = {role: batch[name].to_pylist() for role, name in roles.items() if role != "input"}
    cells = {role: [values[row] for row in rows] for role, values in whole.items()}
    if table.inputs:
        x = table.inputs(start + rows, where)
    else:
        x = _inputs(batch[roles["input"]].take(rows), where)
    return Chunk(split, x, cells["label"], where, cells.get("client"), cells.get("coarse"))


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
