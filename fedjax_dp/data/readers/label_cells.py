"""Cells of text that hold several labels: "cat|dog", or a list as some program printed it."""

import itertools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fedjax_dp.data import spelling
from fedjax_dp.data.reading import Reading

# [...], (...) and {...}; NumPy's array([...], dtype=...), PyTorch's tensor([...]) and R's c(...).
_BRACKETED = re.compile(
    r"(?:array|tensor)\(\[(.*)\](?:,[^\]]*)?\)|\[(.*)\]|\{(.*)\}|(?:c|set)?\((.*)\)", re.S
)
_QUOTED = re.compile(r"""[bu]?'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
_ESCAPE = re.compile(r"""\\(x[0-9a-f]{2}|u[0-9a-fA-F]{4}|[nrt'"\\])""")
_NUMPY_SCALAR = re.compile(r"""np\.\w+\(('[^']*'|"[^"]*"|[^()]*)\)""")
_LIKELY_SEPARATORS = " |;,+/&"


class Parsed(NamedTuple):
    """`labels` has each cell's label or list of them, or else its 0/1 vector of length `width`."""

    labels: dict[str, str | list[str]]
    width: int = 0


def is_list(cell: str) -> bool:
    return bool(_BRACKETED.fullmatch(cell))


def parse(cells: Iterable[str], separators: str, reading: Reading) -> Parsed:
    """If any cell has several labels, every cell becomes a list, and an empty one means none."""
    distinct = list(dict.fromkeys(cells))
    if not reading.columns.separators:
        return Parsed({cell: cell for cell in distinct})
    if reading.columns.format_1:
        lists = {cell: _as_in_format_1(cell, separators) for cell in distinct}
    else:
        all_lists = all(is_list(cell) for cell in distinct if cell)
        lists = {cell: _labels(cell, separators, all_lists) for cell in distinct}
    widths = {*map(len, lists.values())}
    if len(widths) == 1 and max(widths) > 1 and {*itertools.chain(*lists.values())} <= {"0", "1"}:
        return Parsed({**lists}, max(widths))
    if several := next((cell for cell, names in lists.items() if len(names) > 1), None):
        how = f"with several in a cell such as {several[:60]!r} (see data.label_separators)"
        reading.note(label=f"{reading.found['label']}, {how}")
        return Parsed({**lists})
    unquoted = all(is_list(cell) and not _QUOTED.search(cell) for cell in distinct if cell)
    _warn_of_combinations({name for names in lists.values() for name in names}, unquoted, reading)
    return Parsed({cell: "".join(names) for cell, names in lists.items()})


def _labels(cell: str, separators: str, all_lists: bool) -> list[str]:
    if match := _BRACKETED.fullmatch(cell):
        inside = _NUMPY_SCALAR.sub(r"\1", match[match.lastindex or 0])
        if not _QUOTED.sub("", inside).strip(f" \n,;{separators}"):
            names = (single or double for single, double in _QUOTED.findall(inside))
            return [_unescaped(name) for name in names if name]
        if len(flags := _split(inside.lower(), " \n,")) > 1 and {*flags} <= {"true", "false"}:
            return [str(int(flag == "true")) for flag in flags]
        if re.fullmatch(r"[\d\s.,;|-]+", inside):
            return _split(inside, " \n,;|")
        if all_lists or re.match(r"\[\s*['\"\d]", cell):  # Otherwise a name, such as "(none)".
            return [name.strip("'\"") for name in _split(inside, f",{separators}")]
    return _split(cell, separators)


def _unescaped(name: str) -> str:
    """Undoes the escapes of Python and JSON. The latter writes an emoji as two halves."""
    name = _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), name)
    return name.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _split(text: str, separators: str) -> list[str]:
    parts = re.split(f"[{re.escape(separators)}]", text) if separators else [text]
    return [spelling.canonical(name) for part in parts if (name := part.strip())]


def _as_in_format_1(cell: str, separators: str) -> list[str]:
    bracketed = re.fullmatch(r"""\[(\s*['"\d].*|)\]""", cell)
    parts = re.split(f"[{re.escape(separators)}]", bracketed[1] if bracketed else cell)
    return [name for part in parts if (name := part.strip(" '\"" if bracketed else None))]


def _warn_of_combinations(classes: Collection[str], in_lists: bool, reading: Reading) -> None:
    """Names like "sea lion" bring words of their own. Combinations reuse the same few.

    Less evidence is needed for a bar, or if the classes came `in_lists` without quotes.
    """
    for separator in _LIKELY_SEPARATORS:
        parts = {name: _split(name, separator) for name in sorted(classes)}
        joined = [name for name in parts if len(parts[name]) > 1]
        of_classes = [name for name in joined if all(part in classes for part in parts[name])]
        words = {part for name in joined for part in parts[name]}
        if (
            of_classes
            or 1 < len(words) <= len(joined)
            or (joined and (in_lists or separator == "|"))
        ):
            reading.warn(
                f"Labels such as {(of_classes or joined)[0]!r} look like several, and each "
                f"combination counts as a class. To split them, set data.label_separators to "
                f"{separator!r}."
            )
            return
