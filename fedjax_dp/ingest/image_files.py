"""Lists a folder's files, and finds the image that a table's cell stands for.

Paths are text here, since half a million of pathlib's take seconds for each step.
"""
# ruff: noqa: PTH113, PTH114, PTH118, PTH122, PTH206

import collections
import functools
import os
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from fedjax_dp.data import images
from fedjax_dp.errors import InputError, some
from fedjax_dp.ingest import names
from fedjax_dp.ingest.table import Place, Table

_SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
_Splits = Callable[[], Sequence[str | None]]
Way = Callable[[str], list[str]]  # A cell -> the files that it could mean.


def visible_files(root: Path, strict: bool = True) -> list[str]:
    """Lists the files below `root` in a portable order. Unless `strict`, it overlooks faults."""

    def visible(entries: list[str]) -> list[str]:
        return [n for n in entries if not n.startswith(".") and n.lower() not in _SYSTEM_NAMES]

    def fail(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    paths = []
    for folder, inner, files in os.walk(root, onerror=fail if strict else None, followlinks=True):
        inner[:] = visible(inner)
        for link in [Path(folder, n) for n in inner if os.path.islink(os.path.join(folder, n))]:
            if Path(folder).resolve().is_relative_to(link.resolve()):
                if strict:
                    raise InputError(f"{link} links back to a folder that holds it. Remove it.")
                inner.remove(link.name)
        prefix = os.path.join(folder, "")
        paths += [prefix + name for name in visible(files)]
    return sorted(paths, key=lambda path: unicodedata.normalize("NFC", path).replace("/", "\0"))


def is_image(path: str) -> bool:
    return path.lower().endswith(images.SUFFIXES)


def stem(path: str) -> str:
    return path.rpartition(os.sep)[2].rpartition(".")[0]


class ImageIndex:
    """The images below `root`, by path, name and stem. They are listed only if that is needed."""

    def __init__(self, root: Path, files: list[str] | None = None) -> None:
        self.root, self.files = root, files
        self._levels = functools.cache(self._levels_of)
        self._by_tail = functools.cache(self._index_by_tail)
        self._listing = functools.cache(lambda folder: _by_tail(map(str, Path(folder).glob("*"))))

    @functools.cached_property
    def images(self) -> list[str]:
        return list(filter(is_image, self.files or visible_files(self.root, strict=False)))

    def folders_of(self, path: str) -> Place:
        """Gives the folders between the root and a file, or the last two if it lies elsewhere."""
        return self._levels(path.rpartition(os.sep)[0])

    def find(
        self, table: Table, column: str, splits: _Splits | None = None, required: bool = True
    ) -> list[str]:
        """Finds the image file of each row of a joined table, which `column` names.

        The rows' `splits` tell train/1.png from test/1.png. A missing image is an error, or an
        empty path if it is not `required`.
        """
        paths: list[str] = []
        splits = functools.cache(splits or table.file_splits)
        for part in table.parts:
            way = self.way_for(part, column)
            for text in part.columns[column].texts():
                hits, row = way(text) if way else [], len(paths)
                if len(hits) > 1:
                    split = splits()[row] or "train"
                    places = ((p, (stem(p), *self.folders_of(p)[::-1])) for p in hits)
                    hits = [p for p, place in places if names.split_in(place) == split] or hits
                if len(hits) > 1:
                    problem = f"{text!r} could be {some(sorted(hits))}. Give its path."
                    raise InputError(f"{table.where(row)}: {problem}")
                if not hits and required:
                    folder = part.path.parent if part.path else self.root
                    raise InputError(f"{table.where(row)}: there is no file {text!r} in {folder}.")
                paths.append(hits[0] if hits else "")
        return paths

    def way_for(self, table: Table, column: str) -> Way | None:
        """Gives the way in which a column names images, or None if its first cells name none.

        One way serves all rows, so that no file of the same name elsewhere takes the place of a
        missing one.
        """
        folder = table.path.parent if table.path else self.root
        cells = filter(None, table.columns[column].sample)
        return next((way for cell in cells for way in self._ways(folder, cell) if way(cell)), None)

    def _ways(self, folder: Path, cell: str) -> list[Way]:
        """Lists the ways to read such a cell of a table in `folder`, the plainest first."""
        exact: list[Way] = [functools.partial(self._at, str(base)) for base in (folder, self.root)]

        def shortened(way: Way, start: int, extension: bool) -> Way:
            cut = (lambda text: text) if extension else (lambda text: os.path.splitext(text)[0])
            return lambda text: way(cut(_spelled(text).split("/", start)[-1]))

        # The table may have been written from another folder, or before the images were converted.
        starts = range(1, _spelled(cell).count("/") + 1)
        ways = [*exact, self._anywhere, *(shortened(way, n, True) for n in starts for way in exact)]
        converted = is_image(cell) or cell.lower().endswith(".dcm")
        return ways + [shortened(way, 0, False) for way in ways if converted]

    def _anywhere(self, text: str) -> list[str]:
        """Finds the images whose path ends in `text`, outside folders of masks."""
        tail = _spelled(text).removeprefix("./").removeprefix("/")
        return self._by_tail(tail.count("/") + 1).get(tail, [])

    def _at(self, folder: str, text: str) -> list[str]:
        """Allows for Windows's backslashes, macOS's way of spelling accents, and no extension."""
        spelled = _spelled(text)
        for variant in dict.fromkeys((text, spelled, unicodedata.normalize("NFD", spelled))):
            if os.path.isfile(path := os.path.join(folder, variant)):
                return [path]
        try:
            inner, name = os.path.split(spelled)
            return self._listing(os.path.join(folder, inner)).get(name, [])
        except (OSError, ValueError):  # Not a possible name.
            return []

    def _levels_of(self, folder: str) -> Place:
        path, root = Path(os.path.normpath(folder)), os.path.normpath(self.root)
        return path.relative_to(root).parts if path.is_relative_to(root) else path.parts[-2:]

    def _index_by_tail(self, depth: int) -> dict[str, list[str]]:
        is_mask = functools.cache(names.is_annotation)
        return _by_tail((p for p in self.images if not is_mask(p.split(os.sep)[-2])), depth)


def _spelled(path: str) -> str:
    return unicodedata.normalize("NFC", path.replace("\\", "/"))


def _by_tail(paths: Iterable[str], depth: int = 1) -> dict[str, list[str]]:
    """Indexes images by the last `depth` parts of their paths, with and without the extension."""
    index = collections.defaultdict(list)
    for path in filter(is_image, paths):
        tail = "/".join(_spelled(path).split("/")[-depth:])
        index[tail].append(path)
        index[tail.rpartition(".")[0]].append(path)
    return index
