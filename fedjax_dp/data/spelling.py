"""One label or user id that is spelled in two ways, or that is not a value at all."""

import collections
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

_WHOLE_FLOAT = re.compile(r"(0|-?[1-9][0-9]*)\.0*")
_EXPONENT_FORM = re.compile(r"-?[0-9]\.[0-9]{1,30}[eE][+-][0-9]{2}")  # As numpy.savetxt writes.
_NUMBER = re.compile(r"[+-]?[0-9]{1,15}(\.[0-9]*)?(e[+-]?[0-9]{1,2})?")
_ACCENT_OR_INVISIBLE = re.compile("[\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff]")
_NO_VALUE = {
    *("", "nan", "na", "n/a", "#n/a", "<na>", "nat", "none", "null", "nil", "\\n", "undefined"),
    *("missing", "unknown", "anonymous", "unlabeled", "unlabelled", "?", "-", "-1"),
    *("inf", "infinity", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"),
}


def canonical(text: str) -> str:
    """Drops the ".0" that pandas gives whole numbers in a column with a gap. "007" stays."""
    if _EXPONENT_FORM.fullmatch(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return match[1] if (match := _WHOLE_FLOAT.fullmatch(text)) else text


def means_nothing(text: str) -> bool:
    """Whether programs and people write this for a value that they do not have."""
    return canonical(text).lower() in _NO_VALUE


def near_twins(texts: Iterable[str]) -> list[list[str]]:
    """Groups that differ only in case, width, accents, spacing, end marks or a number's form."""
    groups = collections.defaultdict(list)
    for text in texts:
        groups[_skeleton(text)].append(text)
    return [group for group in groups.values() if len(group) > 1]


def _skeleton(text: str) -> str:
    bare = _ACCENT_OR_INVISIBLE.sub("", unicodedata.normalize("NFKD", text)).casefold()
    bare = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", bare).lstrip("'\"").rstrip(" .,;:!'\"。")
    return repr(float(bare)) if _NUMBER.fullmatch(bare) else bare or text
