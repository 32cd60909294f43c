"""Reads where rows lie: image folders as a table, and folders' levels and keys as columns."""

import collections
import functools
import itertools
import re
import urllib.parse
from collections.abc import Callable, Iterable

from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data import spelling
from fedjax_dp.data.reading import flag
from fedjax_dp.errors import InputError, some
from fedjax_dp.ingest import names
from fedjax_dp.ingest.image_files import stem
from fedjax_dp.ingest.reading import Reading, UnsuitedSetting
from fedjax_dp.ingest.table import Column, Place, Table

_LEVELS = ("{split}", "{label}", "{user}", "{silo}")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
_MASK_OF = re.compile(r"(.+?)[ _.-](masks?|seg|segmentation|gt)([ _-]?\d+)?", re.IGNORECASE)
_MASK_FIRST = re.compile(r"(?:mask|seg|gt)[ _.-](.+)", re.IGNORECASE)
_IMAGE_WORD = re.compile(r"^(img|image)[ _.-]|[ _.-](img|image)$", re.IGNORECASE)

Places = dict[str, Place]  # For each image.


def folders_as_table(reading: Reading) -> Table:
    """Gives a row for each image that is no mask, and a column for each KEY of KEY=VALUE."""
    index = reading.index
    places = {path: index.folders_of(path) for path in index.images}
    masks, folders = _mask_files(places), _mask_folders(places, reading.config)
    masks |= {path: f"{folders[at][-1]}/" for path, at in places.items() if at in folders}
    if masks:
        shown = some(map(repr, sorted(set(masks.values()))), 3)
        reading.leave_out(shown, "they look like the images' masks or copies")
    paths = [path for path in places if path not in masks]
    # A folder only wraps if it is alone in its parent, and is named "images" or had masks beside.
    had_masks = {folder[:-1] for folder in folders.values()}
    children = _children(places[path] for path in paths)
    lone = [(*at, *children[at]) for at in children if len(children[at]) == 1]
    wrappers = {at for at in lone if at[-1].lower() in _IMAGE_FOLDERS or at[:-1] in had_masks}
    columns = _key_columns([places[path] for path in paths])
    columns["{file}"] = Column(lambda: paths, origin="place")
    table = Table(str(index.root), len(paths), columns, paths.__getitem__, images=paths)
    table.roles, table.wrappers = {"input": "{file}"}, wrappers
    return table


def _key_columns(places: list[Place], rows_each: int = 1) -> dict[str, Column]:
    """Makes a column for each KEY of the KEY=VALUE folders. Each place has `rows_each` rows."""
    pairs = {place: _pairs(place) for place in dict.fromkeys(places)}
    keys = dict.fromkeys(key for values in pairs.values() for key in values)
    return {k: Column(([pairs[p].get(k) for p in places] * rows_each).__iter__) for k in keys}


def with_its_place(part: Table, reading: Reading) -> Table:
    """Adds the columns for the name of a table's file, and for its KEY=VALUE folders."""
    if not part.rows:
        raise InputError(f"{part.name} is empty. Fill it or leave it out.")
    if path := part.path:
        added = _key_columns([reading.index.folders_of(str(path))], part.rows)
        added["source_file"] = Column(lambda: [path.stem] * part.rows, origin="place")
        part.columns |= {key: column for key, column in added.items() if key not in part.columns}
    return part


def add_levels(table: Table, places: list[Place], reading: Reading) -> None:
    """Adds the columns folder_1, folder_2 and so on, and gives them the roles in data.layout."""
    depth, text = max(map(len, places)), reading.config.layout
    for level in range(depth):
        table.columns.setdefault(f"folder_{level + 1}", _column(places, _at(level)))
    levels = _levels_in(text)
    named = [level for level in levels if level != "*"]
    if len(named) > len({*named} & {*_LEVELS}):
        raise InputError(f"Each level of data.layout is *, or once one of {some(_LEVELS)}: {text}")
    if levels and len(levels) != depth and (depth or levels != ["*"]):
        where = table.where([*map(len, places)].index(depth))
        problem = f"{where} lies {depth} folders deep, and data.layout has {len(levels)} levels."
        raise UnsuitedSetting(table.question(f"{problem} Write * for a level to skip."), "layout")
    for name in named:
        _give_role(table, name, _column(places, _at(levels.index(name))))


def guess(table: Table, places: list[Place], reading: Reading) -> None:
    """Gives image folders the usual layout, [SPLIT/][USER/]CLASS/file."""
    how = reading.config
    chosen = how.client_column + how.split_column + how.silo_column
    if how.layout or how.label_column or "folder" in chosen:
        return  # The user says what the levels are.
    usual = {place: _levels_that_count(table, place, reading) for place in dict.fromkeys(places)}
    splits = {spelling.split_named(_at(1)(inner) or "") for inner in usual.values()}
    if None not in splits and len(splits) > 1:
        tops = some(map(repr, sorted({inner[0] for inner in usual.values()})), 20)
        problem = f"{table.name} has splits inside the sub-folders {tops}."
        raise table.question(f"{problem} Name one, or set data.layout.", answers(table))
    if _begins_with_splits([*usual.values()]):
        _give_role(table, "{split}", _column(places, lambda place: _at(0)(usual[place])))
    else:
        usual = {place: ("train", *inner) for place, inner in usual.items()}
    is_training = {p: names.split_in(map(names.unglued, usual[p][:1])) == "train" for p in usual}
    classes = {inner[-1] for p, inner in usual.items() if is_training[p] and len(inner) > 1}

    @functools.cache
    def label(place: Place) -> str | None:
        name = _at(-1)(usual[place][1:]) or ""
        no_class = spelling.means_nothing(name) or names.splits_mentioned(name)
        return None if no_class and name not in classes and not is_training[place] else name

    # Rows without a label are refused later, unless their whole split has none.
    labelled = {p for p in usual if not usual[p] or label(p) is not None}
    depths = collections.Counter((usual[p][:1], len(usual[p])) for p in places if p in labelled)
    for place, inner in usual.items():
        if place in labelled and len(inner) != max((2, 3), key=lambda n: depths[inner[:1], n]):
            where, rule = table.where(places.index(place)), "[SPLIT/][USER/]CLASS/file"
            problem = f"{where} is out of place for {rule}. Move it, or set data.layout."
            raise table.question(problem, answers(table))
    _give_role(table, "{label}", _column(places, label))
    if any(len(usual[place]) == 3 for place in labelled):
        _give_role(table, "{user}", _column(places, lambda p: _at(1)(usual[p][:-1])))


def answers(table: Table, with_users: bool = True) -> list[str]:
    """Suggests layouts that give the label, and the user, to the levels that are no splits."""
    levels = [column.counts for name, column in table.columns.items() if name.startswith("folder_")]
    texts = [[text for text in level if text] for level in levels]
    splits = [i for i, seen in enumerate(texts) if seen and all(map(names.splits_mentioned, seen))]
    free = [i for i, seen in enumerate(texts) if i not in splits and len(seen) != 1]
    options = [{level: "{label}"} for level in reversed(free)]
    if with_users:
        pairs = itertools.permutations(free[-3:], 2)
        options = [{label: "{label}", user: "{user}"} for label, user in pairs] + options
    options = [dict.fromkeys(splits[:1], "{split}") | option for option in options]
    return [flag("layout", "/".join(o.get(i, "*") for i in range(len(levels)))) for o in options]


def no_roles(depth: int) -> str:
    """Suggests the layout which confirms that folders of this depth mean nothing."""
    return flag("layout", "/".join(["*"] * max(1, depth)))


def _levels_in(layout: str) -> list[str]:
    return layout.replace("\\", "/").strip("/").split("/") if layout else []


def _at(level: int) -> Callable[[Place], str | None]:
    return lambda place: place[level] if -len(place) <= level < len(place) else None


def _column(places: list[Place], cell: Callable[[Place], str | None]) -> Column:
    return Column(lambda: map(functools.cache(cell), places), origin="place")


def _give_role(table: Table, level: str, column: Column) -> None:
    table.columns[level], table.roles = column, {**table.roles, level.strip("{}"): level}


def _pairs(place: Place) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in place if "=" in name[1:])
    return {k: None if v == _NO_VALUE else urllib.parse.unquote(v) for k, v in pairs}


def _levels_that_count(table: Table, place: Place, reading: Reading) -> Place:
    """Drops the folders that only wrap, and the KEY=VALUE folders that have a role as columns."""
    chosen = reading.config.client_column, reading.config.split_column, reading.config.silo_column
    keys = [k for k in _pairs(place) if names.role_of(k) or names.split_meant(k) or k in chosen]
    starts = tuple(f"{key}=" for key in keys)
    inner = (name for i, name in enumerate(place, 1) if place[:i] not in table.wrappers)
    return tuple(name for name in inner if not name.startswith(starts))


def _begins_with_splits(places: list[Place]) -> bool:
    tops = {place[0] for place in places if place}
    # Folders such as "trainset" may be classes, so they count only as a whole set of splits.
    glued = {names.split_in([names.unglued(top)]) for top in tops}
    whole = None not in glued and {"train"} < glued
    # A "train" that holds its images directly, beside folders that name no split, is a class.
    nested = any(len(place) > 1 and spelling.split_named(place[0]) for place in places)
    return whole or nested or all(names.split_in([top]) for top in tops)


def _children(places: Iterable[Place]) -> dict[Place, set[str]]:
    children = collections.defaultdict(set)
    for place in set(places):
        for level, name in enumerate(place):
            children[place[:level]].add(name)
    return children


def _mask_folders(places: Places, how: DataConfig) -> dict[Place, Place]:
    """Maps each place that holds masks or copies to the folder that makes it so.

    A place is compared only with those that differ from it at one level, which has no role. So one
    user's odd folder cannot decide whether the others' masks are trained on.
    """
    stated = {level for level, name in enumerate(_levels_in(how.layout)) if name != "*"}
    columns = f"{how.client_column} {how.label_column}"
    stated |= {int(n) - 1 for n in re.findall(r"folder_(\d+)", columns)}
    stems: dict[Place, set[str]] = collections.defaultdict(set)
    for path, place in places.items():
        stems[place].add(_masked(stem(path)) or stem(path))
    children = _children(stems)
    mains = {at: [n for n in children[at] if n.lower() in _IMAGE_FOLDERS] for at in children}
    found = {}
    for place, images in stems.items():
        for level, name in enumerate(place):
            outer, inner, is_mask = place[:level], place[level + 1 :], names.is_annotation(name)
            if is_mask and not inner and images <= stems.get(outer, set()):
                found[place] = place  # As CLASS/masks/1.png is beside CLASS/1.png.
            if level in stated or name in mains[outer]:
                continue
            others = mains[outer]
            # One person's photos with and without a "mask" may have the same name.
            in_a_class = outer and not inner and not spelling.split_named(outer[-1])
            if is_mask and in_a_class and not name.lower().endswith("mask"):
                others = [other for other in children[outer] if not names.is_annotation(other)]
            has_twin = any(stems.get((*outer, other, *inner)) == images for other in others)
            if has_twin or (is_mask and mains[outer]):
                found[place] = (*outer, name)
    return found


def _mask_files(places: Places) -> dict[str, str]:
    """Names the files such as 12_mask.png beside 12.png."""
    originals = {(place, stem(path)) for path, place in places.items()}
    originals |= {(place, _IMAGE_WORD.sub("", image)) for place, image in originals}
    masks = {}
    for path, place in places.items():
        # In a class such as "with_mask", any image may well be called "mask_1".
        first = None if "mask" in "/".join(place).lower() else _MASK_FIRST.fullmatch(stem(path))
        if (place, first[1] if first else _masked(stem(path))) in originals:
            masks[path] = path.rpartition("/")[2]
    return masks


def _masked(name: str) -> str | None:
    """The name of the image that a file such as "12_mask" is the mask of."""
    return match[1] if (match := _MASK_OF.fullmatch(name)) else None
