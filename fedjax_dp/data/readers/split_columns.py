"""The columns that mark each row's split: one of split names, or flags such as is_valid."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

from fedjax_dp.data.source import (
    SPLITS,
    hints_held_out,
    require_split,
    split_named,
    unglued,
    words_of,
)
from fedjax_dp.errors import InputError, some

FEW_VALUES = 12
# A column's name -> how many rows have each text, or nothing if it has over `FEW_VALUES` texts.
Values = Callable[[str], Mapping[str, int]]
Marks = dict[str, str | None]  # A column -> the split that it flags, or None if it has names.

_TRUTH = dict.fromkeys(("true", "t", "yes", "y"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", ""), False)
_FILLERS = {"is", "in", "for", "set", "split", "data", "img", "image", "flag", "public", "private"}
_PART_NAMES = {"split", "subset", "fold", "kfold", "partition"}
_SPLIT_NAMES = {*_PART_NAMES, "set", "train", "training"}


def truth(text: str) -> bool | None:
    with contextlib.suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    return _TRUTH.get(text.lower())


def find(table: str, names: Sequence[str], values: Values, bare_flags: bool) -> Marks:
    """Goes by what the columns hold. Without `bare_flags`, a lone column "train" is a class."""
    if named := [name for name in names if holds_splits(values(name))]:
        if len(named) > 1:
            raise InputError(
                f"{table}: {some(map(repr, named))} could each be the split column. "
                "Rename the one to use to 'split'."
            )
        return {named[0]: None}
    bare_flags |= sum(bool(split_named(name)) for name in names) > 1
    flags = {name: _meant(name) for name in names if bare_flags or name.lower() != "train"}
    return {
        name: split
        for name, split in flags.items()
        if split and values(name) and None not in map(truth, values(name))
    }


def _meant(text: str) -> str | None:
    """The split in a text such as "is_valid", "Training set" or "PublicTest"."""
    words = [word for word in unglued(text).split() if word not in _FILLERS]
    return split_named(words[0]) if len(words) == 1 else None


def holds_splits(rows: Mapping[str, int]) -> bool:
    """Also with other values beside "train", so that `split_of` refuses those and none trains."""
    splits = {text: split for text in rows if (split := _meant(text))}
    training = sum(rows[text] for text, split in splits.items() if split == "train")
    only_splits = bool(splits) and rows.keys() <= {*splits, ""}
    return only_splits or len(set(splits.values())) > 1 or 2 * training > sum(rows.values())


def doubtful_rows(name: str, rows: Mapping[str, int]) -> str | None:
    """In words, the rows that may be held out, by their value or by their column's name."""
    if found := next(filter(hints_held_out, rows), None):
        return f"also those with {found!r}"
    if not rows:  # Many values, as in "test_score", are a split's only under a plainer name.
        return None if _PART_NAMES.isdisjoint(words_of(name)) else "whatever they have"
    named = hints_held_out(name) or not _SPLIT_NAMES.isdisjoint(words_of(name))
    rarest = min(rows, key=rows.__getitem__)
    return f"also those with {rarest!r}" if named and len(rows) > 1 else None


def split_of(marks: Marks, cells: Sequence[str], where: str) -> str:
    """`cells` are a row's texts in the columns `marks`."""
    if None in marks.values():
        return _meant(cells[0]) or require_split(cells[0], where, *marks)
    raised = {
        split for split, cell in zip(marks.values(), cells, strict=True) if split and truth(cell)
    }
    unflagged = [split for split in ("train", *SPLITS[::-1]) if split not in marks.values()]
    if len(raised) > 1 or not (raised or unflagged):
        raise InputError(f"{where}: exactly one of {some(map(repr, marks))} must be true.")
    return raised.pop() if raised else unflagged[0]
