"""Reads a checkpoint's JSON strictly, so that an option which we lack cannot pass unnoticed."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn, TypeVar

from fedjax_dp import files
from fedjax_dp.errors import InputError

K = TypeVar("K")
T = TypeVar("T")
_MAX_SIZE = 2**20


class Entries:
    """One JSON object. Each reader checks an entry, and `finish` refuses those that none has read.

    An entry that is absent or null has the `default`, which is that of the library that wrote it.
    """

    def __init__(self, content: object, where: str) -> None:
        if not isinstance(content, dict):
            raise InputError(f"{where} must hold a JSON object.")
        self.where = where
        self._values = {key: value for key, value in content.items() if value is not None}
        self._unread = set(self._values)

    @classmethod
    def of(cls, file: Path) -> "Entries":
        return cls(files.read_json(file), str(file))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: object = None) -> object:
        self._unread.discard(key)
        return self._values.get(key, default)

    def section(self, key: str) -> "Entries":
        return Entries(self.get(key, {}), f"{self.where}, {key}")

    def size(self, key: str, default: int, most: int = _MAX_SIZE) -> int:
        return self._size(key, self.get(key, default), most)

    def sizes(self, key: str, default: tuple[int, ...], most: int = _MAX_SIZE) -> tuple[int, ...]:
        """One for each stage of a network."""
        values = self.get(key, default)
        if not isinstance(values, list | tuple) or not 1 <= len(values) <= 8:
            self.refuse(key, "a list of 1 to 8 integers")
        return tuple(self._size(key, value, most) for value in values)

    def side(self, key: str, default: int) -> int:
        """Of a square: N, [N, N], [3, N, N] or {"height": N, "width": N}."""
        value = self.get(key, default)
        if isinstance(value, dict) and value.keys() == {"height", "width"}:
            value = list(value.values())
        if isinstance(value, list) and len(value) > 1 and value[:-2] in ([], [3]):
            if value[-1] != value[-2]:
                self.refuse(key, "a square")
            value = value[-1]
        return self._size(key, value, 2**14)

    def number(self, key: str, default: float, most: float = 1.0) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 1e-30 < value <= most:
            self.refuse(key, f"a number above 0 and up to {most:g}")
        return float(value)

    def channels(
        self, key: str, default: tuple[float, ...], least: float
    ) -> tuple[float, float, float]:
        """A number for each of red, green and blue."""
        value = self.get(key, default)
        values = value if isinstance(value, list | tuple) else [value] * 3
        usable = [float(v) for v in values if isinstance(v, int | float) and least <= v <= 1e6]
        if not len(usable) == len(values) == 3:
            self.refuse(key, f"one number or three, from {least:g} to 1e6")
        return usable[0], usable[1], usable[2]

    def choice(self, key: str, default: object, meanings: Mapping[K, T]) -> T:
        value = self.get(key, default)
        for option, meaning in meanings.items():
            if value == option:
                return meaning
        self.refuse(key, " or ".join(map(json.dumps, meanings)))

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, default, {True: True, False: False})

    def require(self, **values: object) -> None:
        """For options of which only the default is implemented."""
        for key, value in values.items():
            self.choice(key, value, {value: value})

    def finish(self, harmless: str = "") -> None:
        """`harmless` is a regular expression for the keys that have no bearing on the features."""
        for key in sorted(self._unread):
            if not re.fullmatch(harmless, key):
                self.refuse(key)

    def refuse(self, key: str, wanted: str = "") -> NoReturn:
        value = json.dumps(self._values[key])[:80] if key in self else "null"
        raise InputError(
            f"{self.where}: {key}={value} is not implemented"
            + (f"; it must be {wanted}" if wanted else "")
            + ". Choose another checkpoint, or bring your own backbone as FILE.py:FUNCTION."
        )

    def _size(self, key: str, value: object, most: int) -> int:
        if type(value) is not int or not 1 <= value <= most:
            self.refuse(key, f"whole, from 1 to {most:,}")
        return value
