"""Gives out the roles: a setting wins, then the layout or the format, then a well-known name.

A row's split may come from its columns, its file's name, its image's folders, or lists.
"""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fedjax_dp.data import spelling
from fedjax_dp.data.reading import flag
from fedjax_dp.errors import InputError, some
from fedjax_dp.ingest import layout, names
from fedjax_dp.ingest.reading import SKIP, Reading, UnsuitedSetting
from fedjax_dp.ingest.table import Column, Place, Table, joined, truth

LABEL_WORD = re.compile("(?i)label|class|categor|diagnos|dx|finding|species")
_IMAGE_WORD = re.compile("(?i)image|img|photo|pic|file|frame")
_SETTINGS = {role: f"{role}_column" for role in ("input", "label", "split", "silo")}
_SETTINGS["user"] = "client_column"
NO_FLAGS = ("", "t", "f", "y", "n", "yes", "no")  # These alone are more often notes than classes.
_KINDS = {"label": ("values", "bytes", "lists", "vectors")}  # The others are values or bytes.

# The split that each column flags, or None for a column of the splits' names.
SplitColumns = Mapping[str, str | None]


class Roles(NamedTuple):
    """The columns for each role. `labels` is one column, or a 0/1 column for each class."""

    input: str
    labels: list[str]
    user: str | None
    coarse: str | None
    split: SplitColumns
    silo: str | None

    def taken(self) -> list[str | None]:
        return [self.input, *self.labels, self.user, self.coarse, self.silo, *self.split]


def assign(table: Table, input_name: str, reading: Reading) -> Roles:
    """Finds and notes the other roles than the input's. It refuses a lack or a tie."""
    labels, users, coarses, silos = (
        _checked(role, candidates(role, table, reading), table, reading)
        for role in ("label", "user", "coarse", "silo")
    )
    user, coarse, silo = (min(columns, default=None) for columns in (users, coarses, silos))
    roles = Roles(input_name, labels, user, coarse, {}, silo)
    roles = roles._replace(split=split_columns(table, roles.taken(), reading))
    roles = roles._replace(labels=labels or class_columns(table, roles.taken(), reading))
    if not roles.labels:
        raise _asking("label", "there is no label column", label_answers(table, roles), table)
    _require_in_all_parts(roles.labels, table)
    how = " of 0 and 1 (data.label_column takes a list)" if len(roles.labels) > 1 else ""
    reading.note(input=table.described([input_name]), label=table.described(roles.labels) + how)
    if users:
        reading.note(user=table.described(users))
    if silos:
        reading.note(silo=table.described(silos))
    if unused := [*table.spare(roles.taken())]:
        reading.leave_out(table.described(unused))
    return roles


def candidates(role: str, table: Table, reading: Reading) -> list[str]:
    """Lists the columns that are named for a role, without checking that they can have it."""
    if chosen := _chosen(role, table, reading):
        exact = [name for name in chosen if name in table.columns]
        return exact if exact == chosen else table.named(*map(names.plain, chosen))
    if role in table.roles:
        return [table.roles[role]]
    if (known := table.named(*names.KNOWN[role])) or role != "label":
        return known
    return [name for name, column in table.columns.items() if column.classes]


def input_column(table: Table, reading: Reading) -> str:
    """Finds the column that holds the inputs, or else the one that names their files."""
    keys = candidates("input", table, reading)
    kinds = {name: column.kind for name, column in table.columns.items()}
    if not (reading.config.input_column or "input" in table.roles):
        keys = (
            [name for name in keys if kinds[name] != "values"]
            or [name for name, kind in kinds.items() if kind in ("images", "bytes")]
            or path_columns(table.parts[0], "", reading)
            or table.named(*names.PATHS)[:1]
            or keys
        )
    if not _checked("input", keys, table, reading):
        answers = [flag("input_column", name) for name in kinds if kinds[name] == "vectors"]
        problem = f"no column holds inputs, or names images in {reading.index.root}"
        raise _asking("input", problem, answers, table)
    _require_in_all_parts(keys, table)
    return keys[0]


def path_columns(table: Table, chosen: str, reading: Reading) -> list[str]:
    """Lists the column, `chosen` or not, whose first cells name images. Several are a tie."""
    wanted = [chosen] if chosen else [*names.PATHS, *names.IMAGE_IDS]
    for name in table.named(*wanted):
        if reading.index.way_for(table, name):
            return [name]
    if chosen:
        return []
    scores = {}
    for name, column in table.columns.items():
        # Any column of numbers would name the files 1.png and 2.png.
        texts = {text for text in column.sample if _IMAGE_WORD.search(name) or not text.isdigit()}
        if texts and "mask" not in name.lower() and (way := reading.index.way_for(table, name)):
            scores[name] = sum(bool(way(text)) for text in texts)
    return [name for name, score in scores.items() if score == max(scores.values()) > 0]


def class_columns(table: Table, taken: Sequence[str | None], reading: Reading) -> list[str]:
    """Lists the columns of 0 and 1, if there are several. A stray word in one is refused later."""
    meanings = reading.meanings("label_values")

    def fits(rows: Mapping[str, int]) -> bool:
        others = [t for t in rows if truth(t) is None and spelling.canonical(t) not in meanings]
        stray = all(spelling.means_nothing(t) or not t.replace(".", "").isdigit() for t in others)
        flags = sum(rows[t] for t in rows if t not in others and t.lower() not in NO_FLAGS)
        return stray and flags > sum(rows[text] for text in others)

    keys = [name for name, column in table.spare(taken).items() if fits(column.few)]
    return keys if len(keys) > 1 and not reading.config.label_column else []


def label_answers(table: Table, roles: Roles) -> list[str]:
    """Suggests flags for the label: the likeliest unused columns of categories, and the folders."""
    sizes = {name: len(column.counts) for name, column in table.spare(roles.taken()).items()}
    keys = [name for name, size in sizes.items() if 1 < size < table.rows]
    keys.sort(key=lambda name: (not LABEL_WORD.search(name), sizes[name]))
    by_folders = layout.answers(table, with_users=False)
    return [flag("label_column", name) for name in keys[:3]] + by_folders


def _chosen(role: str, table: Table, reading: Reading) -> list[str]:
    """The columns in a role's setting. Those for labels and splits may list several."""
    text = getattr(reading.config, _SETTINGS.get(role, ""), "")
    if role in ("label", "split") and text not in table.columns:
        return [name.strip() for name in text.split(",") if name]
    return [text] if text else []


def _checked(role: str, keys: list[str], table: Table, reading: Reading) -> list[str]:
    """Refuses a tie, a setting that names no column, and a column of the wrong kind."""
    chosen = _chosen(role, table, reading)
    if missing := [n for n in chosen if names.plain(n) not in map(names.plain, keys)]:
        question = _asking(role, f"there is no {missing[0]!r} column for the {role}", [], table)
        raise UnsuitedSetting(question, _SETTINGS[role])
    if len(keys) > max(1, len(chosen)):
        answers = [flag(_SETTINGS[role], name) for name in keys if role in _SETTINGS]
        raise _asking(role, f"{some(map(repr, keys))} could each be the {role}", answers, table)
    for part, name in itertools.product(table.parts, keys):
        column = part.columns.get(name)
        if not column or (role == "input" and column.inputs):
            continue
        if (kind := column.kind) not in _KINDS.get(role, ("values", "bytes")):
            raise InputError(f"{part.name}: {name!r} cannot be the {role}, since it holds {kind}.")
    return keys


def _require_in_all_parts(keys: list[str], table: Table) -> None:
    for part, name in itertools.product(table.parts, table.spare(()).keys() & keys):
        if getattr(part.columns.get(name), "classes", None) != table.columns[name].classes:
            raise InputError(f"{part.name} lacks the others' column {name!r}, or its classes.")


def _asking(role: str, problem: str, answers: list[str], table: Table) -> InputError:
    setting = _SETTINGS.get(role)
    fix = f"Name it with data.{setting} (for evaluate, --{setting})." if setting else "Remove one."
    return table.question(f"{table.name}: {problem}. {fix}", answers)


def split_columns(table: Table, taken: Sequence[str | None], reading: Reading) -> SplitColumns:
    """Finds the columns that mark the splits: by their names, or else by what they hold."""
    named = [name for name in candidates("split", table, reading) if name not in taken]
    if _checked("split", named, table, reading):
        flags = {name: _split_flagged(name, table.columns[name]) for name in named}
        if all(flags.values()) and not reading.config.split_values:
            return flags
        if len(named) > 1:
            raise InputError(f"data.split_column: not all of {some(named)} flag a split.")
        return {named[0]: None}
    training = [part for part in table.parts if part.split not in names.HELD_OUT]
    spare = joined("", training).spare(taken) if training else {}
    if named := [name for name, column in spare.items() if _holds_splits(column.few)]:
        return dict.fromkeys(_checked("split", named, table, reading))
    # Among columns for classes, a lone "train" is the vehicle.
    lone = sum(bool(spelling.split_named(name)) for name in spare) == 1
    vehicle = table.named("train") if lone and not candidates("label", table, reading) else []
    return {n: s for n, c in spare.items() if n not in vehicle and (s := _split_flagged(n, c))}


def _split_flagged(name: str, column: Column) -> str | None:
    """The split that a column such as is_valid flags, or that a list is named for."""
    is_flag = column.few and None not in map(truth, column.few)
    return column.split or (names.split_meant(name) if is_flag else None)


def _holds_splits(rows: Mapping[str, int]) -> bool:
    """Also with other values beside "train", so that those are refused and none of them trains."""
    splits = {text: split for text in rows if (split := names.split_meant(text))}
    training = sum(rows[text] for text, split in splits.items() if split == "train")
    only_splits = bool(splits) and rows.keys() <= {*splits, ""}
    return only_splits or len(set(splits.values())) > 1 or 2 * training > sum(rows.values())


def splits_of_rows(
    table: Table, columns: SplitColumns, places: list[Place], reading: Reading
) -> list[str]:
    """Gives each row, whose folders are in `places`, its split or `SKIP`, and notes how."""
    if reading.config.split_values and not columns:
        problem = f"{table.name}: data.split_values needs a column. Name it with data.split_column."
        raise UnsuitedSetting(table.question(problem), "split_values")
    splits = stated_splits(table, columns, reading)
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


def stated_splits(table: Table, columns: SplitColumns, reading: Reading) -> list[str | None]:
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
        if texts not in known and None in flags.values():
            known[texts] = _split_of_cell(table, min(flags), texts[0], row, reading)
        elif texts not in known:
            known[texts] = _split_of_flags(table, flags, texts, row)
        splits[row] = known[texts]
    return splits


def _split_of_cell(table: Table, name: str, text: str, row: int, reading: Reading) -> str:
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
    raise table.question(problem, [answer])


def _split_of_flags(table: Table, flags: SplitColumns, texts: Sequence[str], row: int) -> str:
    """The split of a row whose columns, such as is_valid and is_test, hold these `texts`."""
    raised = {split for split, text in zip(flags.values(), texts, strict=True) if truth(text)}
    others = [split for split in ("train", "test", "val") if split not in flags.values()]
    if "train" not in others and table.columns[next(iter(flags))].origin == "list":
        others = [SKIP]
    if len(raised) > 1 or not (raised or others):
        problem = f"{table.where(row)}: exactly one of {some(map(repr, flags))} must be true."
        one_each = ",".join({split: name for name, split in flags.items()}.values())
        raise table.question(problem, [flag("split_column", one_each)])
    return str(raised.pop()) if raised else others[0]
