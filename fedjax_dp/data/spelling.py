"""Labels, user ids and splits that are spelled in several ways, or are no value at all."""

import collections
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

SPLITS = ("train", "val", "test")
_SPLIT_WORDS = dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_SPLIT_WORDS |= {"train": "train", "training": "train", "test": "test", "testing": "test"}
_WHOLE_FLOAT = re.compile(r"(0|-?[1-9][0-9]*)\.0*")
_EXPONENT_FORM = re.compile(r"-?[0-9]\.[0-9]{1,30}[eE][+-][0-9]{2}")  # As numpy.savetxt writes.
_NUMBER = re.compile(r"[+-]?[0-9]{1,15}(\.[0-9]*)?(e[+-]?[0-9]{1,2})?")
_ACCENT_OR_INVISIBLE = re.compile("[\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff]")
_ROUNDED = re.compile(r"-?[0-9]([.,][0-9]+)?[eE]\+[0-9]{2}")
_PRINTED = re.compile(r"""(?:[bu=]?['"]|(?:tensor|np\.\w+)\(|\[)+(.+?)['")\]]+""")
_UUID = re.compile(r"\{?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\}?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([, '][0-9]{3})+")
_NO_VALUE = {
    *("n.a.", "--"),
    *("", "nan", "na", "n/a", "#n/a", "<na>", "nat", "none", "null", "nil", "\\n", "undefined"),
    *("missing", "unknown", "anonymous", "unlabeled", "unlabelled", "?", "-", "-1"),
    *("inf", "infinity", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"),
}


def split_named(text: str) -> str | None:
    """Gives the split that a word such as "Validation" stands for."""
    return _SPLIT_WORDS.get(text.strip().lower())


def canonical(text: str) -> str:
    """Drops the ".0" that pandas gives whole numbers in a column with a gap. "007" stays."""
    if _EXPONENT_FORM.fullmatch(text) and not is_rounded(text):
        return str(int(number)) if (number := Decimal(text)) == int(number) else text
    return match[1] if (match := _WHOLE_FLOAT.fullmatch(text)) else text


def is_rounded(text: str) -> bool:
    """Tells whether this is a long number that lost digits, as in a spreadsheet's "1.23457E+12"."""
    if not _ROUNDED.fullmatch(text):
        return False
    number = Decimal(text.replace(",", "."))
    return len(number.as_tuple().digits) <= number.adjusted() or abs(number) > 2**53


def means_nothing(text: str) -> bool:
    """Tells whether programs and people write this for a value that they do not have."""
    return canonical(text).lower() in _NO_VALUE


def near_twins(texts: Iterable[str]) -> list[list[str]]:
    """Groups texts that differ only in case, width, accents, spacing, quotes or a number's form."""
    groups = collections.defaultdict(list)
    for text in texts:
        groups[skeleton(text)].append(text)
    return [group for group in groups.values() if len(group) > 1]


def skeleton(text: str) -> str:
    """Gives what a text has in common with its `near_twins`."""
    bare = _ACCENT_OR_INVISIBLE.sub("", unicodedata.normalize("NFKD", text)).casefold()
    bare = match[1] if (match := _PRINTED.fullmatch(bare)) else bare
    bare = bare.lstrip("'\"").rstrip(" .,;:!'\"。")
    if _UUID.fullmatch(bare) or _THOUSANDS.fullmatch(bare):
        bare = re.sub(r"\W", "", bare)
    bare = re.sub(r"(?<=[0-9])[.,]0+$", "", bare)
    if _NUMBER.fullmatch(bare):
        return repr(float(bare))
    # Only a gap between digits counts: "1-12" is not "11-2".
    bare = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", bare)
    bare = re.sub(r"(?<![0-9]) | (?![0-9])", "", bare)
    return re.sub(r"(?<![0-9.])0+(?=[0-9])", "", bare) or text
