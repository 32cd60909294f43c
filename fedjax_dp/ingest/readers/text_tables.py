"""CSV, JSON and lists of file names, as people and spreadsheets save them."""

import collections
import csv
import dataclasses
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data import images
from fedjax_dp.errors import InputError, explained, strerror
from fedjax_dp.ingest import names
from fedjax_dp.ingest.image_files import is_image
from fedjax_dp.ingest.table import SAMPLE_ROWS, Column, Table, named_columns, text_of

CSV_SUFFIXES = (".csv", ".tsv")
MAX_BYTES = 2**30
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 50  # The header is looked for among this many rows.
# A path, which may hold spaces if it has its extension, and then the other cells.
_SUFFIX = "|".join(map(re.escape, images.SUFFIXES))
_LIST_LINE = re.compile(rf"(?i)(.+?(?:{_SUFFIX})|[^\s,]+)(?:[\s,]+(.*))?")
_LIST_NAME = re.compile("(?i)train|val|test|label|annotation")
_reader = functools.partial(csv.reader, skipinitialspace=True)
_Rows = Iterable[tuple[int, Sequence[str]]]  # Each row's line number and cells.


def read(path: Path, how: DataConfig, sample: bool) -> Table | None:
    """Reads a file as a table of text, or gives None if it holds none.

    data.input_column marks the header. A `sample` has the first rows, and overlooks their faults.
    """
    suffix = path.suffix.lower()
    unit = "item" if suffix == ".json" else "line"
    with explained(f"Cannot read {path}", OSError, end=".", cause=strerror), path.open("rb") as f:
        if suffix == ".json" and b"[" not in f.read(64).partition(b"{")[0]:
            return None
        text = _text_in(path, how.encoding)
    limit = SAMPLE_ROWS if sample else None
    if suffix in (".json", ".jsonl"):
        header, rows = _records(path, text, limit)
    else:
        header, rows = _csv(path, text, how.input_column, sample) or _listed(path, text, limit)
    numbered = list(itertools.islice(rows, limit))
    lines = [number for number, _ in numbered]
    cells = ([row[i] if i < len(row) else "" for _, row in numbered] for i in range(len(header)))
    columns = named_columns(zip(header, (Column(c.__iter__) for c in cells), strict=True))
    table = Table(str(path), len(lines), columns, lambda row: f"{path}, {unit} {lines[row]}")
    return dataclasses.replace(table, path=path) if header else None


def _text_in(path: Path, encoding: str) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 30} GiB. Use Parquet.")
    content = path.read_bytes()
    try:
        text = content.decode(encoding)
        if "\0" in text.rstrip("\0"):  # UTF-16 without a byte-order mark is valid as UTF-8.
            raise UnicodeDecodeError(encoding, content, content.index(0), len(content), "NUL")
        return text.replace("\ufeff", "").rstrip("\x1a\0")
    except LookupError:
        raise InputError(f"data.encoding: there is no encoding {encoding!r}.") from None
    except UnicodeDecodeError as error:
        names_images = re.search(_SUFFIX.encode(), content.replace(b"\0", b"").lower())
        if path.suffix.lower() == ".txt" and not (names_images or _LIST_NAME.search(path.stem)):
            return ""  # Such as a README.
        line = len(re.findall(rb"\r\n?|\n", content[: error.start].replace(b"\0", b""))) + 1
        raise InputError(
            f"{path}, line {line} is not {encoding} text. Save the file as UTF-8, or name its "
            "encoding with --config.data.encoding=NAME, such as cp1252, shift_jis or utf-16."
        ) from error


def _records(path: Path, text: str, limit: int | None) -> tuple[list[str], _Rows]:
    """JSON objects, one on each line or all in a list."""
    damage, records = (ValueError, TypeError, RecursionError), {}
    if path.suffix.lower() == ".json":
        with explained(f"{path} is not a list of JSON objects", *damage):
            records = {i: {**item} for i, item in enumerate(json.loads(text)[:limit], 1)}
    else:
        for number, line in _lines(text, limit):
            with explained(f"{path}, line {number} is not a JSON object", *damage):
                records[number] = {**json.loads(line)}
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    return header, ((i, [text_of(row.get(key)) for key in header]) for i, row in records.items())


def _listed(path: Path, text: str, limit: int | None) -> tuple[list[str], _Rows]:
    """Lines of "path" or "path label". A header is then a row that names no image."""
    matches = ((n, _LIST_LINE.fullmatch(line.strip('"'))) for n, line in _lines(text, limit))
    rows = [(n, [match[1], *(match[2] or "").split()]) for n, match in matches if match]
    width = max((len(cells) for _, cells in rows), default=0)
    # In a file such as scores.txt, the second cell may be anything.
    if width == 2 and _LIST_NAME.search(path.stem):
        return ["path", "label"], rows
    return ["" if i else "path" for i in range(width)], rows


def _lines(text: str, limit: int | None) -> Iterator[tuple[int, str]]:
    numbered = enumerate(map(str.strip, io.StringIO(text, None)), 1)
    return itertools.islice(((number, line) for number, line in numbered if line), limit)


def _csv(path: Path, text: str, input_column: str, lenient: bool) -> tuple[list[str], _Rows] | None:
    """The header is the first row with a known name for images, or else the first full row."""
    # Titles above the header need not be valid CSV, so each line is parsed by itself.
    top = [line[:10_000] for line in itertools.islice(io.StringIO(text, None), _TITLE_ROWS)]
    tops = {d: [_cells(next(_reader([t], delimiter=d), [])) for t in top] for d in _DELIMITERS}
    headers, chosen = [], [[names.plain(input_column)]] if input_column else []
    for wanted in chosen or (names.PATHS, names.IMAGE_IDS):
        for delimiter, rows in tops.items():
            above = itertools.takewhile(lambda row: not any(map(is_image, row)), rows)
            known = (len(row) > 1 and {*map(names.plain, row)} & {*wanted} for row in above)
            headers += [(delimiter, number) for number, hit in enumerate(known) if hit]
    widths = collections.Counter((d, len(r)) for d in tops for r in tops[d] if len(r) > 1)
    if not headers and widths and path.suffix.lower() in CSV_SUFFIXES:
        delimiter, width = max(widths, key=lambda key: (widths[key], key[1]))
        full = (len(r) == width and 2 * r.count("") <= width for r in tops[delimiter])
        headers = [(delimiter, number) for number, hit in enumerate(full) if hit]
    if not headers:
        return None
    delimiter, number = headers[0]
    header = tops[delimiter][number]
    if any(map(is_image, header)):  # It is the first row, and there is no header.
        header, number = [""] * len(header), number - 1
    lines = itertools.islice(io.StringIO(text, None), number + 1, None)
    return header, _rows(path, lines, delimiter, header, number + 1, lenient)


def _cells(row: list[str]) -> list[str]:
    return [cell.replace("\u200b", "").strip() for cell in row]


def _rows(
    path: Path, lines: Iterable[str], delimiter: str, header: list[str], offset: int, lenient: bool
) -> _Rows:
    """The rows below line `offset`, without blank ones and repeats of the header."""
    reader, line, width = _reader(lines, delimiter=delimiter), offset + 1, len(header)
    try:
        for cells in map(_cells, reader):
            if any(cells[width:]) and not lenient:
                raise InputError(
                    f"{path}, line {line} has {len(cells)} cells and the header has {width}. "
                    f"Put quotes around any cell that holds {delimiter!r}."
                )
            if not lenient and any("\n" in c and c.count(delimiter) >= width - 1 for c in cells):
                raise csv.Error("a cell takes in later rows")
            if any(cells) and cells != header:
                yield line, cells
            line = offset + reader.line_num + 1
    except csv.Error as error:
        if not lenient:
            raise InputError(f"{path}, line {line}: {error}. Is there an unclosed quote?") from None
