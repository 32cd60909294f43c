"""Compares what was read with the data, and refuses, objects or warns where it looks misread."""

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from fedjax_dp.data import spelling
from fedjax_dp.data.reading import FEW_USERS, classes_flag, csv_row, flag
from fedjax_dp.errors import some
from fedjax_dp.ingest import layout, names
from fedjax_dp.ingest.image_files import stem
from fedjax_dp.ingest.reading import SKIP, Reading
from fedjax_dp.ingest.roles import LABEL_WORD, NO_FLAGS, Roles, label_answers
from fedjax_dp.ingest.table import Column, Table, one_to_one, truth

_PEOPLE = (
    "patient|subject|subj|owner|person|participant|individual|volunteer|donor|customer|member|"
    "author|photographer|uploader|contributor|speaker|signer|driver|student|user|client|writer|"
    "employee|child|account|e ?mail|mrn"
)
_PERSON_COLUMN = re.compile(
    rf"(^pid|{_PEOPLE})s? ?(u*ids?|identifier|name|no|nr|num|number|code|key|hash)?$"
)
_ID_COLUMN = re.compile(r" (u*id|identifier)$")
_PERSON_FOLDER = re.compile(rf"(?i)({_PEOPLE}|sub|case)[ _-]?\w?\d")
_PART_NAMES = {"split", "subset", "fold", "kfold", "partition"}
_SPLIT_FIX = "Say what each value means with data.split_column and data.split_values."
_SIZE = re.compile(r"\d ?px$|(^|\D)(\d{2,4})x\2$")
_BOX = re.compile(r"(?i)(?<![a-z])(x(min|max|c|center)?|w|b?box|left)(?![a-z])")
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_NO_CLASS = re.compile(r"(?i)^(masks|labels|annotations)$|(^|[ _-])(gt|ground[ _]?truth|seg)$")


def check_roles(table: Table, roles: Roles, splits: list[str], reading: Reading) -> None:
    """Checks the roles against the cells and the rows' `splits`. A setting is never refused."""
    train = [split == "train" for split in splits]
    # Where users are to be simulated, any two rows may go to different ones.
    owners = table.columns[roles.user].texts() if roles.user else map(str, range(table.rows))
    users = [*itertools.compress(owners, train)]
    if roles.labels == ["{label}"] and not reading.config.layout:
        _check_guessed_layout(table, roles, train, users, reading)
    elif not reading.config.label_column:
        _check_label(table, roles)
        if len(roles.labels) > 1:
            _check_class_columns(table, roles, train, users, reading)
    _check_people(table, roles, train, users, reading)
    if table.images and len({*table.images}) < table.rows:
        _check_repeated_images(table, table.images, splits, users, reading)
    if not reading.config.split_column:
        _check_splits(table, roles, splits, reading)


def _check_guessed_layout(
    table: Table, roles: Roles, train: list[bool], users: list[str], reading: Reading
) -> None:
    """USER/CLASS/file looks just like CLASS/USER/file, and like folders of copies or masks."""
    labels = [*itertools.compress(table.columns["{label}"].texts(), train)]
    classes = sorted(set(labels))
    if "images" in map(str.lower, classes):
        problem = f"In {table.name}, the folders {some(map(repr, classes))} would be the classes."
        raise table.question(f"{problem} Set data.layout.", layout.answers(table))
    if masks := [*filter(_NO_CLASS.search, classes)]:  # A lone "mask" is as often a class.
        problem = f"The folder {masks[0]!r} counts as a class. If it holds masks, remove it."
        reading.object_to(f"{problem} If not, set data.layout.", *layout.answers(table))
    if roles.user != "{user}":
        return
    like_people = any(users) and all(map(_PERSON_FOLDER.match, classes))
    if like_people or _share_no_class(users, labels):
        why = "the classes are named like people" if like_people else "those users share no class"
        problem = (
            f"In {table.name}, {table.described(['{user}'])} would be the users and "
            f"{table.described(['{label}'])} the classes, but {why}. Set data.layout."
        )
        raise table.question(problem, layout.answers(table))
    # Classes may each count their files from 1, but then the names recur in other users too.
    stems = [*map(stem, itertools.compress(table.images or (), train))]
    in_each = set(collections.Counter(stems).values()) == {len(classes)}
    views = classes if in_each and len({*users}) > 1 and not _spread(stems, users) else []
    for folders, role in ((views, "classes"), (sorted(filter(_SIZE.search, {*users})), "users")):
        if len(folders) > 1:
            reading.object_to(
                f"The folders {some(map(repr, folders), 3)} count as {role}. If they are versions "
                "of the same images, keep one. If not, set data.layout.",
                *layout.answers(table),
            )


def _share_no_class(users: Iterable[object], labels: Iterable[object]) -> bool:
    """Whether nearly every class belongs to one user, given both for each training row."""
    rows = collections.Counter(zip(users, labels, strict=True))
    holders = collections.Counter(label for _, label in rows)
    count, unshared = len({user for user, _ in rows}), sum(n == 1 for n in holders.values())
    telling = len(holders) > count or rows.total() > len(holders)
    return count > 1 and telling and unshared >= 0.8 * len(holders)


def _check_label(table: Table, roles: Roles) -> None:
    """A "y" may be a coordinate, and columns of 0 and 1 may be a patient's history."""
    labels, spare, why = roles.labels, table.spare(roles.taken()), ""
    if labels == table.named("y"):
        boxes = (name for name in spare if spare[name].sample and _BOX.search(name))
        cells = table.columns[labels[0]].sample if table.images else ()
        fractions = filter(_FRACTION.fullmatch, cells)
        if hint := next(itertools.chain(boxes, fractions), None):
            why = f"beside {hint!r} it looks like a coordinate"
    if len(labels) > 1:
        for name, column in spare.items():
            values = {spelling.canonical(text) for text in column.counts if truth(text) is None}
            words = LABEL_WORD.search(name) or any(re.search(r"[^-+\d.,e]", v) for v in values)
            categories = words and 1 < len(column.counts) <= table.rows // 2
            flags = zip(*(table.columns[key].texts() for key in roles.labels), strict=True)
            if values == {"-1"}:
                why, labels = why or f"{name!r}, which also holds -1, would not", [*labels, name]
            elif categories and not is_person(name) and not one_to_one(column.texts(), flags):
                why = why or f"the categories in {name!r} would not be used"
    if why:
        problem = f"{table.name}: {table.described(roles.labels)} would be the label, but {why}."
        as_read = flag("label_column", ",".join(name for name in table.columns if name in labels))
        answers = [*label_answers(table, roles._replace(labels=labels)), as_read]
        raise table.question(f"{problem} Set data.label_column.", answers)


def _check_class_columns(
    table: Table, roles: Roles, train: list[bool], users: list[str], reading: Reading
) -> None:
    """One cell can keep a column of 0 and 1 from being a class, or make an empty column one."""
    answer = flag("label_column", ",".join(roles.labels))
    for name, column in table.spare(roles.taken()).items():
        numbers = {truth(text) for text in column.counts if text[:1].isdigit()} - {None}
        flags = sum(rows for text, rows in column.counts.items() if truth(text) is not None)
        if (len(numbers) == 2 and column.few) or (numbers and 2 * flags > table.rows):
            problem = f"The column {name!r} is not a class, since it holds more than 0 and 1."
            reading.object_to(f"{problem} Correct it, or name the classes' columns.", answer)
    for name in roles.labels:
        column = table.columns[name]
        if any(text.lower() in NO_FLAGS for text in column.few):
            cells = zip(users, itertools.compress(column.texts(), train), strict=True)
            if len({user for user, text in cells if text.lower() not in NO_FLAGS}) < FEW_USERS:
                problem = f"Fewer than {FEW_USERS} training users make the column {name!r} a class."
                reading.object_to(f"{problem} Name the classes' columns.", answer, warns=False)


def is_person(name: str) -> bool:
    """Tells whether a column is named like people, as "PatientID" is and "patient_age" is not."""
    return bool(_PERSON_COLUMN.search(" ".join(names.words_of(name))))


def object_to_people(what: str, column: str, reading: Reading) -> None:
    reading.object_to_users(
        f"{what} looks like people, and is not the user. Epsilon is for the users, simulated or "
        "not, and does not cover a person who is spread over several.",
        f"{flag('client_column', column)} {flag('partition', 'natural')}",
    )


def _check_people(
    table: Table, roles: Roles, train: list[bool], users: list[str], reading: Reading
) -> None:
    skeleton = functools.cache(spelling.skeleton)
    for name, column in table.spare(roles.taken(), "place").items():
        by_folders = column.origin == "place" and any(map(_PERSON_FOLDER.match, column.sample))
        # Simulated users are formed blindly, so any id that repeats may be that of a person.
        any_id = not roles.user and _ID_COLUMN.search(" ".join(names.words_of(name)))
        if by_folders or ((is_person(name) or any_id) and column.kind in ("values", "bytes")):
            people = map(skeleton, itertools.compress(column.texts(), train))
            is_label = one_to_one(column.texts(), table.columns[roles.labels[0]].texts())
            if not is_label and _spread(people, map(skeleton, users) if roles.user else users):
                object_to_people(f"The column {name!r}", name, reading)


def _spread(things: Iterable[str], groups: Iterable[str]) -> list[str]:
    """Lists the things that are in several groups, given both for each row."""
    counts = collections.Counter(thing for thing, _ in set(zip(things, groups, strict=True)))
    return sorted(thing for thing, count in counts.items() if thing and count > 1)


def _check_repeated_images(
    table: Table, images: list[str], splits: list[str], users: list[str], reading: Reading
) -> None:
    rows = collections.Counter(images)
    twice = [table.where(row) for row, image in enumerate(images) if rows[image] > 1]
    reading.warn(f"An image is listed more than once, and used each time: {some(twice)}.")
    used = [image if split != SKIP else "" for image, split in zip(images, splits, strict=True)]
    if shared := _spread(used, [str(split == "train") for split in splits]):
        reading.object_to(f"{some(shared, 3)} would be trained on and scored. List an image once.")
    trained = (image for image, split in zip(images, splits, strict=True) if split == "train")
    if shared := _spread(trained, users):
        reading.object_to_users(f"{some(shared, 3)} would go to several users. List an image once.")


def _check_splits(table: Table, roles: Roles, splits: list[str], reading: Reading) -> None:
    """Names the rows that may be meant as held out, by their value or by their column's name."""
    for name, split in roles.split.items():
        if split in names.HELD_OUT and 2 * splits.count(split) > table.rows:
            problem = f"The column {name!r} puts most rows in the {split} split. {_SPLIT_FIX}"
            reading.object_to(problem, flag("split_column", name))
    if {*splits} & {*names.HELD_OUT} or any(part.split for part in table.parts):
        return
    # A class that is called "train" is common, and one that is called "fold" is not.
    classes = [n for n in roles.labels if len(roles.labels) > 1 and not spelling.split_named(n)]
    for name in [*table.spare(roles.taken(), "list"), *classes]:
        column, words = table.columns[name], set(names.words_of(name))
        rows = column.few
        named = names.hints_held_out(name) or words & {*_PART_NAMES, "set", "train", "training"}
        rarest = [min(rows, key=rows.__getitem__)] if named and len(rows) > 1 else []
        held_out = [*filter(names.hints_held_out, rows)]
        is_flag = names.split_meant(name) or "holdout" in names.unglued(name)
        hinted = held_out or rarest
        which = f"also those with {hinted[0]!r}" if hinted else "whatever they have"
        problem = f"All rows train, {which} in the column {name!r}. {_SPLIT_FIX}"
        if held_out or (is_flag and rarest) or _is_spoilt_split(column, bool(is_flag), table.rows):
            reading.object_to(problem, flag("split_column", name))
        elif hinted or (not rows and words & _PART_NAMES):  # Folds may well all be for training.
            reading.warn(problem)


def _is_spoilt_split(column: Column, is_flag: bool, rows: int) -> bool:
    """Whether a column would give the splits, but for some long or stray cells."""
    if column.few or column.kind != "values":
        return False
    fits = (truth(t) is not None if is_flag else spelling.split_named(t) for t in column.texts())
    return 2 * sum(map(bool, fits)) > rows


def check_places(table: Table, places: Iterable[str], reading: Reading) -> None:
    """Looks for files or folders of training rows that name no split, but hint at one."""
    doubtful = some(map(repr, sorted(filter(names.hints_held_out, places))), 3)
    if doubtful and not reading.config.layout:
        depth = sum(name.startswith("folder_") for name in table.columns)
        reading.object_to(
            f"The rows from {doubtful} train, although named like held-out data. Put train, val or "
            "test in the names, or confirm what the folders are with data.layout.",
            *(layout.answers(table) if "{label}" in table.columns else [layout.no_roles(depth)]),
        )


def check_users(
    ids: list[str], owners: list[int], y: np.ndarray, validating: Iterable[str], reading: Reading
) -> None:
    """Checks the training users' `ids`, given each training row's user's index, and its labels.

    A person must not have another id among the `validating` users, who may choose the model.
    """
    if y.ndim == 1 and _share_no_class(owners, y.tolist()):
        reading.warn("The users share almost no class. Check that they are not groups of classes.")
    if twins := spelling.near_twins(dict.fromkeys([*ids, *validating])):
        reading.object_to_users(
            f"These user ids count as different users: {_pairs(twins)}. Epsilon holds for each id, "
            "and not for a person who has two. data.user_ids=merged takes such ids for one.",
            flag("user_ids", "merged"),
        )
    if rounded := [*filter(spelling.is_rounded, ids)]:
        reading.object_to_users(
            f"The user ids {some(map(repr, rounded), 3)} look like long numbers that were rounded, "
            "which mixes people up and gives some a second id. Export the ids again, as text."
        )
    for name in filter(spelling.means_nothing, ids):
        rows = owners.count(ids.index(name))
        reading.object_to_users(
            f"The user id {name!r} looks like a missing value. Its {rows:,} training rows "
            "count as one user. If they belong to others, give them their ids or remove them."
        )


def check_classes(classes: Sequence[str], reading: Reading) -> None:
    """Checks classes that were taken from the rows."""
    if twins := spelling.near_twins(classes):
        merged = csv_row(f"{name}={group[-1]}" for group in twins for name in group[:-1])
        problem = f"These labels count as different classes: {_pairs(twins)}. Merge or list them."
        reading.object_to(problem, flag("label_values", merged), classes_flag(classes))
    # The other words for no value, such as "none" and "unknown", are often meant as classes.
    if blank := [n for n in classes if n.lower() in ("nan", "<na>", "#n/a", "n/a", "null")]:
        problem = f"The label {blank[0]!r} looks like a missing value, and counts as a class."
        others = classes_flag(name for name in classes if name not in blank)
        reading.object_to(f"{problem} List the classes to keep.", others)


def _pairs(twins: list[list[str]]) -> str:
    return some(" and ".join(map(repr, group[:3])) for group in twins)
