"""CSV as people and spreadsheets save it -> a header and rows of text."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from bs4.dammit import UnicodeDammit

from fedjax_dp.errors import InputError

MAX_BYTES = 2**30
QUOTE_HINT = "Look for an unclosed quote."
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 50  # The header is looked for among this many rows.
_ENCODINGS = ["utf-8", "windows-1252"]  # In this order, for text without a byte-order mark.

IsHeader = Callable[[list[str]], bool]


class Table(NamedTuple):
    """`rows` gives (line number, cells), without blank rows and repeats of the header."""

    header: list[str]
    rows: Iterator[tuple[int, list[str]]]


def read(path: Path, is_header: IsHeader) -> Table | None:
    """None if no row near the top is a header, whichever the delimiter."""
    text = text_in(path)
    for delimiter in _DELIMITERS:
        # Titles above the header need not be valid CSV, so the header is sought line by line.
        stream = io.StringIO(text, None)
        for number, line in enumerate(itertools.islice(stream, _TITLE_ROWS), 1):
            reader = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
            header = _cells(next(reader, []))
            if is_header(header):
                return Table(header, _rows(path, stream, delimiter, header, number))
    return None


def text_in(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 30} GiB. Use Parquet.")
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=_ENCODINGS)
    known = (decoded.original_encoding or "").startswith(("utf", *_ENCODINGS))
    if decoded.markup and (decoded.contains_replacement_characters or not known):  # No guesses.
        raise InputError(f"{path} is in an unknown encoding. Save it as UTF-8.")
    return (decoded.unicode_markup or "").replace("\ufeff", "").rstrip("\x1a")


def _cells(row: list[str]) -> list[str]:
    return [cell.replace("\u200b", "").strip() for cell in row]


def _rows(
    path: Path, stream: io.StringIO, delimiter: str, header: list[str], offset: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    line = offset + 1
    try:
        for cells in map(_cells, reader):
            where = f"{path}, line {line}"
            if any(cells[len(header) :]):
                raise InputError(
                    f"{where} has {len(cells)} cells and the header has {len(header)}. "
                    f"Put quotes around any cell that holds {delimiter!r}."
                )
            if any("\n" in cell and cell.count(delimiter) >= len(header) - 1 for cell in cells):
                raise InputError(f"{where}: a cell takes in later rows. {QUOTE_HINT}")
            if any(cells) and cells != header:
                yield line, cells + [""] * (len(header) - len(cells))
            line = offset + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. {QUOTE_HINT}") from error
