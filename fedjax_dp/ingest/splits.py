"""Tells each row's split: from its columns, its file's name, its image's folders, or lists."""

import functools
import itertools
from collections.abc import Sequence

from fedjax_dp.data import spelling
from fedjax_dp.data.reading import flag
from fedjax_dp.errors import InputError, some
from fedjax_dp.ingest import names
from fedjax_dp.ingest.reading import SKIP, Reading
from fedjax_dp.ingest.roles import SplitColumns, candidates
from fedjax_dp.ingest.table import Place, Table, truth


def assign(table: Table, columns: SplitColumns, places: list[Place], reading: Reading) -> list[str]:
    """Gives each row, whose folders are in `places`, its split or `SKIP`, and notes how."""
    if reading.config.split_values and not columns:
        problem = f"{table.name}: data.split_values needs a column. Name it with data.split_column."
        raise InputError(table.question(problem))
    splits = stated(table, columns, reading)
    origins = [table.described(list(columns))] if columns else []
    if any(part.split for part in table.parts):
        origins.append("the names of the files or their folders")
        if None in splits:
            fix = "put train, val or test in the file's name, as in the others"
            raise InputError(f"{table.where(splits.index(None))}: {fix}, or set data.split_column.")
    if not origins and table.images:
        in_folders = functools.cache(lambda place: names.split_in(map(names.unglued, place)))
        if {"train"} < (named := set(map(in_folders, places))) and None not in named:
            splits, origins = [*map(in_folders, places)], ["the folders of the images"]
    # Where something else gives the splits, a list can only hold out more.
    wanted = names.HELD_OUT if origins else spelling.SPLITS
    lists = {name: c.split for name, c in table.columns.items() if c.split in wanted}
    if lists and not reading.config.split_column:
        training = [split in (None, "train") for split in splits]
        splits = _marked(table, lists, splits, training, reading)
        origins.insert(0, table.described(list(lists)))
    if origins:
        reading.note(split=", or else ".join(origins))
    if skipped := splits.count(SKIP):
        what = f"{skipped:,} rows, the first at {table.where(splits.index(SKIP))}"
        reading.leave_out(what, "" if reading.config.split_values else "they are in no split")
    return [split or "train" for split in splits]


def stated(table: Table, columns: SplitColumns, reading: Reading) -> list[str | None]:
    """Gives the split that each row's own columns or file state, or None."""
    named = bool(candidates("split", table, reading))  # Otherwise no row of a test file obeys them.
    in_files = [name for name in columns if table.columns[name].origin == "table"]
    rows = []
    for part in table.parts:
        obeys = named or part.split not in names.HELD_OUT
        rows += [obeys and all(name in part.columns for name in in_files)] * part.rows
    return _marked(table, columns, table.file_splits(), rows, reading)


def _marked(
    table: Table, flags: SplitColumns, splits: list[str | None], rows: list[bool], reading: Reading
) -> list[str | None]:
    """Replaces the `splits` of the rows for which `rows` is true with what the columns say."""
    splits, known = list(splits), dict[tuple[str, ...], str]()
    cells = zip(*(table.columns[name].texts() for name in flags), strict=True)
    for row, texts in itertools.compress(enumerate(cells), rows):
        if texts not in known:
            by_name = None in flags.values() and _named(table, min(flags), texts[0], row, reading)
            known[texts] = by_name or _flagged(table, flags, texts, row)
        splits[row] = known[texts]
    return splits


def _named(table: Table, name: str, text: str, row: int, reading: Reading) -> str:
    """The split that a cell of the column `name` stands for."""
    meanings, column = reading.meanings("split_values"), table.columns[name]

    def meaning(text: str) -> str | None:
        if (given := meanings.get(spelling.canonical(text))) is not None:
            return SKIP if given == SKIP else names.require_split(given, "data.split_values")
        if column.origin != "place":
            return names.split_meant(text)
        unlabelled = SKIP if names.says_unlabelled(text) else None
        return names.split_in([text, names.unglued(text)]) or unlabelled

    if split := meaning(text):
        return split
    unknown = [value for value in column.few or [text] if not meaning(value)]
    # Codes are offered in their usual order, and a stray word beside proper names as skipped.
    usual = spelling.SPLITS if len(unknown) == len(column.few) else ()
    offers = zip(sorted(unknown), itertools.chain(usual, itertools.repeat(SKIP)), strict=False)
    pairs = meanings | {value: names.split_in([value]) or offer for value, offer in offers}
    problem = (
        f"{table.where(row)}: the split {text!r} is not train, val or test. Say with "
        f"data.split_values whether each value in {table.described([name])} is one of those or "
        f"{SKIP}, or name another column with data.split_column."
    )
    answer = flag("split_values", ",".join(f"{value}={split}" for value, split in pairs.items()))
    raise InputError(table.question(problem, [answer]))


def _flagged(table: Table, flags: SplitColumns, texts: Sequence[str], row: int) -> str:
    """The split of a row whose columns, such as is_valid and is_test, hold these `texts`."""
    raised = {split for split, text in zip(flags.values(), texts, strict=True) if truth(text)}
    others = [split for split in ("train", "test", "val") if split not in flags.values()]
    if "train" not in others and table.columns[next(iter(flags))].origin == "list":
        others = [SKIP]
    if len(raised) > 1 or not (raised or others):
        problem = f"{table.where(row)}: exactly one of {some(map(repr, flags))} must be true."
        one_each = ",".join({split: name for name, split in flags.items()}.values())
        raise InputError(table.question(problem, [flag("split_column", one_each)]))
    return str(raised.pop()) if raised else others[0]
