"""Finds the image file that a manifest's cell stands for."""

import collections
import functools
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

from fedjax_dp.data import images
from fedjax_dp.data.readers import companions
from fedjax_dp.data.source import split_in
from fedjax_dp.errors import InputError, some

_DEPTHS = ("*", "*/*", "*/*/*")
_Way = Callable[[str], list[Path]]


class ImagePaths:
    """A cell is a path from the manifest's `folder` or from `root`, or a name below `root`.

    It may lack its extension. The first cell decides among the three for all, so that no file of
    the same name elsewhere takes the place of a missing one.
    """

    def __init__(self, folder: Path, root: Path, first: str) -> None:
        self._folder, self._root = folder, root
        self._listing = functools.cache(lambda folder: _by_name(folder.glob("*")))
        ways: list[_Way] = [functools.partial(self._from, each) for each in (folder, root)]
        working = next((way for way in (*ways, self._below) if way(first)), None)
        self.finds_first, self._way = working is not None, working or ways[0]

    def __call__(self, text: str, split: str, where: str) -> Path:
        found = self._way(text)
        if len(found) > 1:
            found = [
                p
                for p in found
                if p.is_relative_to(self._root) and split_in(p, self._root) == split
            ] or found
        if len(found) > 1:
            raise InputError(f"{where}: {text!r} could be {some(sorted(found))}. Give its path.")
        if not found:
            raise InputError(
                f"{where}: there is no file {text!r}. Paths are relative to {self._folder}."
            )
        return found[0]

    def _from(self, folder: Path, text: str) -> list[Path]:
        """Allows for Windows's backslashes, and for macOS's way of spelling accents."""
        forward = text.replace("\\", "/")
        spellings = (text, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD")))
        try:
            if found := next((folder / s for s in spellings if (folder / s).is_file()), None):
                return [found]
            inner, _, name = unicodedata.normalize("NFC", forward).rpartition("/")
            return self._listing(folder / inner).get(name, [])
        except (OSError, ValueError):  # Not a possible name.
            return []

    def _below(self, text: str) -> list[Path]:
        found = self._everything.get(unicodedata.normalize("NFC", text), [])
        return [path for path in found if not companions.is_annotation(path.parent.name)]

    @functools.cached_property
    def _everything(self) -> dict[str, list[Path]]:
        paths = (path for depth in _DEPTHS for path in self._root.glob(depth))
        return _by_name(p for p in paths if "/." not in f"/{p.relative_to(self._root).as_posix()}")


def _by_name(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """The images among `paths`, by their names with and without the extension."""
    found = collections.defaultdict(list)
    for path in paths:
        for name in (path.name, path.stem) if path.suffix.lower() in images.SUFFIXES else ():
            found[unicodedata.normalize("NFC", name)].append(path)
    return dict(found)
