"""Files as people have them."""

import json
import sqlite3
import struct
import tracemalloc
import zlib

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import fedjax_dp
import helpers
import layouts
import tiny_backbone
from fedjax_dp import InputError
from fedjax_dp.cli import main
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data import images, writing
from fedjax_dp.data.dataset import federate, for_scoring
from fedjax_dp.ingest.unlabelled import read_inputs
from layouts import put
from numbered_images import (
    ALL,
    BIRDS,
    LABELS,
    ROWS,
    TESTED,
    USERS,
    VALIDATED,
    embedded,
    examples,
    in_folders,
    labels,
    listing,
    marked,
    owners,
    picture,
    warnings,
    write_table,
)

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n"


@pytest.fixture(params=["csv", "parquet", "memory"])
def table(request, tmp_path):
    """Reads columns beside the twelve images, from each kind of table."""

    def read(how=None, **columns):
        columns = {k: v for k, v in ({"label": LABELS} | columns).items() if v is not None}
        if request.param == "memory":
            return helpers.store_of({"image": [*map(picture, ROWS)]} | columns, **how or {})
        write = listing if request.param == "csv" else embedded
        return helpers.store_at(write(tmp_path / f"data/a.{request.param}", **columns), **how or {})

    return read


# The split is marked another way.


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"subset": marked("TRAIN", "Test ")}, TESTED),
        ({"Usage": marked("Training", "PublicTest")}, TESTED),
        ({"phase": marked("train_set", "dev")}, VALIDATED),
        ({"is_valid": marked(False, True)}, VALIDATED),
        ({"isTest": marked("no", "Yes")}, TESTED),
        ({"istest": marked(0, 1)}, TESTED),
        ({"is_training_img": marked(1.0, 0.0)}, TESTED),
        ({"train": marked(1, 0), "val": marked(0, 1)}, VALIDATED),
        ({"fold": marked(0, 1), "vehicle": marked("bus", "train")}, ALL),
    ],
)
def test_a_split_column_by_any_name(table, columns, expected):
    store = table(**columns)
    assert examples(store) == expected
    assert repr(next(iter(columns))) in str(
        store.account["left_out" if expected == ALL else "split"]
    )


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"fold": marked("train", "holdout")}, "the split 'holdout' .* the column 'fold'"),
        ({"fold": marked("", "test")}, "the split '' "),
        ({"a": marked("train", "test"), "b": marked("test", "train")}, "'a', 'b' could each"),
        ({"is_val": marked(0, 1), "is_test": marked(0, 1)}, "exactly one of"),
    ],
)
def test_a_doubtful_split_column_is_refused(table, columns, message):
    with pytest.raises(InputError, match=message):
        table(**columns)


def test_a_column_that_may_be_the_split(table):
    store = table(part=marked("apprentissage", "test"), status=marked("invalid", "ok"))
    assert examples(store) == ALL and "with 'test' in the column 'part'" in warnings(store)


@pytest.mark.parametrize(
    ("name", "cells", "value"),
    [
        ("subset", marked("tr", "te"), "te"),
        ("stage", ["train"] * 4 + ["eval"] * 8, "eval"),
        ("is_held_out", marked(0, 1), "1"),
        ("is_test", marked("", "x"), "x"),
        ("kfold", marked(0, 1), "1"),
    ],
)
def test_a_column_that_hints_at_a_split(table, name, cells, value):
    for others in ({}, {"split": ["train"] * 12}):
        store = table(**{name: cells}, **others)
        assert examples(store) == ALL and f"{value!r} in the column {name!r}" in warnings(store)


def test_a_column_of_many_folds(table, monkeypatch):
    monkeypatch.setattr("fedjax_dp.ingest.table.FEW_VALUES", 5)
    store = table(cv_fold=list(ROWS), test_score=list(ROWS))
    assert examples(store) == ALL and "whatever they have in the column 'cv_fold'" in warnings(
        store
    )
    assert "test_score" not in warnings(store)


def test_a_split_among_class_columns(table):
    one_hot = {bird: [f"{int(label == bird)},0" for label in LABELS] for bird in BIRDS}
    store = table(label=None, **one_hot, test=marked(0, 1))
    assert (examples(store), labels(store)) == (TESTED, LABELS[:8])
    assert "the column 'fold'" in warnings(table(label=None, **one_hot, fold=marked(0, 1)))


def test_a_split_column_of_declared_classes(tmp_path):
    path = embedded(tmp_path / "a.parquet", label=LABELS, part=marked(1, 0))
    info = {"info": {"features": {"part": {"names": ["test", "train"]}}}}
    metadata = {"huggingface": json.dumps(info)}
    pq.write_table(pq.read_table(path).replace_schema_metadata(metadata), path)
    assert examples(helpers.store_at(path)) == TESTED


@pytest.mark.parametrize("name", ["{}set", "my{}", "{}Files"])
def test_a_split_s_word_glued_to_another(tmp_path, name):
    for split, rows in TESTED.items():
        stem = name.format(split)
        embedded(tmp_path / f"a/{stem}.parquet", rows, label=LABELS)
        listing(tmp_path / f"b/{stem}.csv", rows, label=LABELS)
        leaf_file(tmp_path / f"c/{stem}.json", rows)
    in_folders(tmp_path / "d", name.format("{split}") + "/{bird}/{i}.png")
    for folder in "abcd":
        assert examples(helpers.store_at(tmp_path / folder)) == TESTED
    assert examples(helpers.store_at(tmp_path / f"a/{stem}.parquet")) == {"train": TESTED["test"]}


def test_rows_from_a_place_that_is_named_like_held_out_data(tmp_path):
    for name, rows in zip(("data", "holdout"), TESTED.values(), strict=True):
        embedded(tmp_path / f"a/{name}.parquet", rows, label=LABELS)
        leaf_file(tmp_path / f"b/{name}.json", rows)
        for i in rows:
            put(tmp_path / f"c/{name}/{LABELS[i]}/{i}.png", picture(i))
    listing(tmp_path / "d/a.csv", cell="holdout/{}.png", file="holdout/{}.png", label=LABELS)
    put(listing(tmp_path / "e/a.csv", label=LABELS).with_name("holdout.txt"), b"8.png")
    for folder in "abcde":
        store = helpers.store_at(tmp_path / folder)
        assert examples(store) == ALL and "holdout" in warnings(store)


def test_a_flag_that_holds_out_most_rows(table):
    assert "'is_valid' puts most rows in the val" in warnings(table(is_valid=marked(1, 0)))


def test_no_row_of_a_test_file_trains(tmp_path):
    for split, rows in TESTED.items():
        embedded(tmp_path / f"d/{split}.parquet", rows, label=LABELS, origin=["train"] * 12)
    assert examples(helpers.store_at(tmp_path / "d")) == TESTED


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("{}/metadata.csv", {"column": "file_name"}),
        ("{}/metadata.jsonl", {"column": "file_name"}),
        ("data/{}/metadata.parquet", {"column": "file_name"}),
        ("{}_labels.csv", {"cell": "images/{}.png", "file": "images/{}.png"}),
        ("lists/{}.csv", {"cell": "pictures/{}.png", "file": "../pictures/{}.png"}),
        ("{}.csv", {"column": "image_id", "cell": "{}", "file": "jpeg/all/{}.PNG"}),
    ],
)
def test_a_manifest_for_each_split(tmp_path, name, options):
    for split, rows in TESTED.items():
        listing(tmp_path / "d" / name.format(split), rows, label=LABELS, user=USERS, **options)
    put(tmp_path / "d/scores.csv", b"id,score\n1,2,3\n")
    store = helpers.store_at(tmp_path / "d")
    assert (examples(store), labels(store), owners(store)) == (TESTED, LABELS[:8], [0, 1, 2, 3] * 2)
    assert "scores.csv" in warnings(store)


def test_two_manifests_for_one_split_are_refused(tmp_path):
    for name in ("train.csv", "train_small.csv", "test.csv"):
        listing(tmp_path / "d" / name, label=LABELS)
    with pytest.raises(InputError, match=r"train_small\.csv.*Name the one"):
        helpers.store_at(tmp_path / "d")


def test_the_split_in_the_folders_of_listed_images_or_below_the_classes(tmp_path):
    root = in_folders(tmp_path / "a", "{split}/{i}.png")
    paths = [f"{split}/{i}.png" for i, split in enumerate(marked("train", "test"))]
    for cells in (paths, [*map(str, ROWS)]):
        path = write_table(root / "all.csv", {"file": cells, "label": LABELS})
        assert examples(helpers.store_at(path)) == TESTED
    root = in_folders(tmp_path / "b", "{bird}/{split}/{i}.png")
    with pytest.raises(InputError, match=r"layout='{label}/{split}'"):
        helpers.store_at(root)
    store = helpers.store_at(root, layout="{label}/{split}")
    assert (examples(store), labels(store)) == (TESTED, LABELS[:8])


@pytest.mark.parametrize("blank", [-1, None, np.nan])
def test_a_split_without_labels_is_left_out(table, blank):
    store = table(label=[0, 1] * 4 + [blank] * 4, split=marked("train", "test"))
    assert (examples(store), store.labels.names) == ({"train": TESTED["train"]}, ["0", "1"])
    assert "no labels: the test split" in warnings(store)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"label": LABELS[:8] + ["unknown"] * 4}, LABELS[:8]),
        ({"label": [BIRDS] * 8 + [[]] * 4}, [BIRDS] * 8),
        (
            {"label": None} | {b: [int(b == x) for x in LABELS[:8]] + [0] * 4 for b in BIRDS},
            LABELS[:8],
        ),
    ],
)
def test_other_stand_ins_for_a_split_s_labels(table, columns, expected):
    store = table(**columns, split=marked("train", "test"))
    assert (list(store.splits), labels(store), store.labels.names) == (["train"], expected, BIRDS)
    assert "no labels: the test split" in warnings(store)


def test_other_splits_without_labels(tmp_path):
    embedded(tmp_path / "a/train.parquet", range(8), label=LABELS)
    embedded(tmp_path / "a/test.parquet", range(8, 12))
    embedded(tmp_path / "a/unlabeled.parquet", range(8, 12))
    listing(tmp_path / "b/train.csv", range(8), label=LABELS, user=USERS)
    listing(tmp_path / "b/test.csv", range(8, 12), user=USERS)
    for i in range(8):
        put(tmp_path / f"c/train/{LABELS[i]}/{i}.png", picture(i))
    for name in ("test/8.png", "val/unknown/9.png", "unlabelled/10.png"):
        put(tmp_path / "c" / name, picture(8))
    x = np.stack([np.full((4, 4), 10 * i + 5, np.uint8) for i in ROWS])
    arrays = {
        "train_x": x[:8],
        "train_y": LABELS[:8],
        "test_x": x[8:],
        "val_x": x,
        "val_y": [-1] * 12,
    }
    for name in ("a", "b", "c", helpers.save_npz(tmp_path / "d.npz", arrays)):
        store = helpers.store_at(tmp_path / name)
        assert (examples(store), labels(store)) == ({"train": TESTED["train"]}, LABELS[:8])
        assert "no label" in warnings(store)


def test_a_split_with_some_labels_is_not_left_out(tmp_path):
    y = [0, 1] * 4 + [-1, -1, 0, 1]
    path = embedded(tmp_path / "a.parquet", label=y, split=marked("train", "test"))
    with pytest.raises(InputError, match=r"row 8: .*negative"):
        helpers.store_at(path)
    signs = listing(tmp_path / "a.csv", label=[1, -1] * 4 + [-1] * 4, split=marked("train", "test"))
    assert examples(helpers.store_at(signs)) == TESTED


@pytest.mark.parametrize("ids", [[None, 1, 1, 2], [1, np.nan, 1, 2], ["1", " ", "1", "2"]])
def test_held_out_rows_need_no_user(table, ids):
    kind = type(ids[2])
    store = table(user=[kind(i % 4) for i in range(8)] + ids, split=marked("train", "test"))
    assert (examples(store), store.splits["test"].client) == (TESTED, None)


# One value is spelled in two ways.


def test_whole_numbers_with_a_point(table):
    def spelled(count):
        return [format(i % count, ["d", ".1f", ".18e"][i // 4]) for i in ROWS]

    store = table(label=spelled(3), user=spelled(4))
    assert (labels(store), owners(store)) == (list("012") * 4, [0, 1, 2, 3] * 3)
    assert not warnings(store)
    for known in (["2", "1", "0"], ["2.0", "1.0", "0.0"]):
        assert for_scoring(store, "", known, False).splits["train"].y.tolist() == [2, 1, 0] * 4


@pytest.mark.parametrize("twin", ["OWL", "owl.", "ｏｗｌ", "öwl", "'owl'", "o\u00adwl"])  # noqa: RUF001
@pytest.mark.parametrize("role", ["label", "user"])
def test_near_twins_stay_apart_with_a_warning(tmp_path, role, twin):
    path = listing(tmp_path / "a.csv", **{"label": LABELS, role: [*LABELS[:11], twin]})
    store = helpers.store_at(path)
    assert len(set(labels(store) if role == "label" else owners(store))) == 4
    assert "'owl'" in warnings(store) and repr(twin) in warnings(store)


@pytest.mark.parametrize(
    "ids",
    [
        ("user_7", "user007"),
        ("p7", "p7.0"),
        ("7", "7,0"),
        ("1007", "1,007"),
        ("ann", "b'ann'"),
        ("7", "tensor(7)"),
        ("007", '="007"'),
        ("12345678-1234-1234-1234-123456789abc", "12345678123412341234123456789ABC"),
    ],
)
def test_one_id_as_two_programs_write_it(table, ids):
    assert f"different users: {ids[0]!r} and {ids[1]!r}" in warnings(table(user=marked(*ids)))


@pytest.mark.parametrize("rounded", ["1.23457E+12", "1,23457E+12", "1.2345678901234568e+16"])
def test_ids_that_were_rounded(table, rounded):
    store = table(user=marked("12345678901234568", rounded))
    assert owners(store) == marked(0, 1) and f"{rounded!r} look like long" in warnings(store)


def test_data_without_users_says_how_it_was_read(table):
    with pytest.raises(InputError, match=r"data\.client_column.*Left out: the column 'patient'"):
        federate(table(patient=USERS), DataConfig(partition="natural"))


def test_names_that_only_look_alike_get_no_warning(table):
    names = ["A+", "A-", "1", "-1", "C", "C++", "sea lion", "lion", "hot dog", "dog", "11", "1-1"]
    assert not warnings(table(label=names, user=[name.replace("-1", "x") for name in names]))


@pytest.mark.parametrize("word", ["NaN", "NULL", "<NA>", "unknown", "-1"])
def test_a_word_for_no_user(table, word):
    store = table(user=USERS[:8] + [word] * 4)
    assert f"{word!r} looks like a missing value. Its 4 training rows count as one" in warnings(
        store
    )


# Several labels in a cell or a row.

LISTS = [BIRDS[i % 3 :][: i % 4] for i in ROWS]


@pytest.mark.parametrize(
    "printed",
    [
        lambda names: str(np.array(names)),
        lambda names: repr(np.array(names, object)),
        lambda names: str(list(np.array(names))),
        lambda names: str(tuple(names)),
        lambda names: np.array2string(np.array(names), max_line_width=8),
        json.dumps,
        lambda names: str([name.encode() for name in names]),
        lambda names: str(set(names)),
        lambda names: "{" + ",".join(names) + "}",
    ],
)
def test_printed_lists(table, printed):
    assert labels(table(label=[*map(printed, LISTS)])) == LISTS


def test_printed_lists_of_numbers_and_of_odd_names(table):
    numbers = [np.array([5 * BIRDS.index(name) for name in names], float) for names in LISTS]
    assert labels(table(label=[*map(str, numbers)])) == [[f"{n:g}" for n in ns] for ns in numbers]
    for dtype in (float, bool):
        vectors = [str(np.isin(BIRDS, names).astype(dtype)) for names in LISTS]
        assert labels(table(label=vectors)) == [[str(BIRDS.index(n)) for n in ns] for ns in LISTS]
    odd = ["Cetti's warbler", "tit, blue"]
    assert labels(table(label=[str(odd), str(odd[:1])] * 6)) == [odd, odd[:1]] * 6
    assert labels(table(label=[json.dumps(["é", "🦉"])] * 12)) == [["é", "🦉"]] * 12
    assert labels(table(label=["(none)", "owl"] * 6)) == ["(none)", "owl"] * 6


@pytest.mark.parametrize("separator", [" ", "+"])
def test_tags_with_another_separator(table, separator):
    lists = [names or ["owl"] for names in LISTS]
    cells = [*map(separator.join, lists)]
    assert f"data.label_separators to {separator!r}" in warnings(table(label=cells))
    assert labels(table({"separators": separator}, label=cells)) == lists


def test_few_combinations_get_a_warning_too(table, tmp_path):
    cells = ["[kite owl]", "[wren]"] * 6
    assert "data.label_separators to ' '" in warnings(table(label=cells))
    assert labels(table({"separators": " "}, label=cells)) == [BIRDS[:2], BIRDS[2:]] * 6
    path = embedded(tmp_path / "a.parquet", label=["kite|owl", "wren"] * 6)
    assert "data.label_separators to '|'" in warnings(helpers.store_at(path))


def test_a_column_for_each_class(table):
    one_hot = {bird: [float(label == bird) for label in LABELS] for bird in BIRDS[::-1]}
    store = table(label=None, **one_hot, is_test=marked(0, 1), age=[*ROWS])
    assert (examples(store), labels(store), store.labels.names) == (TESTED, LABELS[:8], BIRDS[::-1])
    flags = {bird: [bird in names for names in LISTS] for bird in BIRDS}
    assert labels(table({"label": "kite, owl,wren"}, label=None, **flags, male=[1, 0] * 6)) == LISTS
    assert "'grade' is not a class" in warnings(table(label=None, **flags, grade=[0, 1, 2] * 4))
    with pytest.raises(InputError, match="column 'wren' holds '-1'"):
        table(label=None, **flags | {"wren": marked(1, -1)})


def test_an_id_that_fits_two_files_or_none(tmp_path):
    path = listing(tmp_path / "a.csv", cell="{}", label=LABELS)
    put(tmp_path / "3.bmp", picture(3))
    with pytest.raises(InputError, match=r"line 5: '3' could be .*3\.bmp"):
        helpers.store_at(path)
    (tmp_path / "2.png").rename(put(tmp_path / "old/2.png", b""))
    with pytest.raises(InputError, match="line 4: there is no file '2'"):
        helpers.store_at(path)


# A folder holds more than the data.


@pytest.mark.parametrize("name", ["{}/train.parquet", "{}/train/0.parquet", "{}/data.parquet"])
def test_versions_of_a_data_set_are_not_merged(tmp_path, name):
    for size in ("large", "small"):
        embedded(tmp_path / "d" / name.format(size), label=LABELS)
    with pytest.raises(InputError, match="sub-folders 'large', 'small'"):
        helpers.store_at(tmp_path / "d")
    assert examples(helpers.store_at(tmp_path / "d/small")) == ALL


@pytest.mark.parametrize("name", ["train/part{}/0.parquet", "day={}/0.parquet"])
def test_parts_of_a_data_set_are_merged(tmp_path, name):
    for part, rows in enumerate(TESTED.values()):
        embedded(tmp_path / "d" / name.format(part), rows, label=LABELS)
    assert examples(helpers.store_at(tmp_path / "d")) == ALL


@pytest.mark.parametrize(
    ("names", "doubtful"),
    [
        (("160px-train", "320px-train"), True),
        (("train/160px/0", "train/320px/0"), True),
        (("train_small", "train_full"), True),
        (("train-00000-of-00001-ab12", "train-00000-of-00001-cd34"), True),
        (("train-00000-of-00002-5f0e6a77c1d2b3a4", "train-00001-of-00002-0b9c8d7e6f5a4b3c"), False),
        (("train/site=a/9", "train/site=b/10"), False),
    ],
)
def test_files_of_one_split_that_may_be_versions(tmp_path, names, doubtful):
    for name, rows in zip(names, TESTED.values(), strict=True):
        embedded(tmp_path / f"d/{name}.parquet", rows, label=LABELS)
    store = helpers.store_at(tmp_path / "d")
    assert (examples(store), "versions of one" in warnings(store)) == (ALL, doubtful)


def test_versions_of_image_folders_and_a_lone_shard(tmp_path):
    in_folders(tmp_path / "d", "big/{split}/{bird}/{i}.png", "small/{split}/{bird}/{i}.png")
    with pytest.raises(InputError, match="sub-folders 'big', 'small'"):
        helpers.store_at(tmp_path / "d")
    path = embedded(tmp_path / "train-00001-of-00004.parquet", label=LABELS)
    assert "one shard of 4" in warnings(helpers.store_at(path))


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["{bird}/images/{i}.png"], ALL),
        (["{bird}/images/{i}.png", "{bird}/Lung masks/m{i}.png"], ALL),
        (["{split}/{bird}/img/{i}.png", "{split}/{bird}/depth/{i}.png"], TESTED),
        (["Images/{bird}/{i}.png", "Annotations/{bird}/{i}.png"], ALL),
        (["{bird}/{i}.png", "{bird}/{i}_mask.png", "{bird}/masks/{i}.png"], ALL),
        (["{bird}/scans/{i}.png", "{bird}/masks/{i}.png"], ALL),
        (["{bird}/{i}.png", "{bird}/mask_{i}.png"], ALL),
        (["{bird}/{i}_img.png", "{bird}/{i}_mask.png"], ALL),
    ],
)
def test_masks_and_wrapping_folders(tmp_path, patterns, expected):
    store = helpers.store_at(in_folders(tmp_path / "d", *patterns))
    assert (examples(store), labels(store)) == (expected, LABELS[: len(expected["train"])])
    assert store.splits["train"].client is None
    assert ("masks" in warnings(store)) == (len(patterns) > 1)


@pytest.mark.parametrize("names", [("mask", "no_mask"), ("image", "text"), ("masks", "scans")])
def test_classes_that_are_named_like_masks(tmp_path, names):
    for i in ROWS:
        put(tmp_path / f"d/{names[i % 2]}/{i}.png", picture(i))
    store = helpers.store_at(tmp_path / "d")
    assert labels(store) == [*names] * 6
    assert bool(warnings(store)) == ("masks" in names)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["{bird}/rgb/{i}.png", "{bird}/depth/{i}.png"], "'depth', 'rgb' count as classes"),
        (["{user}/bare/{i}.png", "{user}/mask/{i}.png"], "'bare', 'mask' count as classes"),
        (["{bird}/{i}.png", "{bird} GT/{i}.png"], "'kite GT' counts as a class"),
        (["64x64/{bird}/{i}.png", "160px/{bird}/{i}.png"], "'160px', '64x64' count as users"),
    ],
)
def test_folders_that_may_hold_copies(tmp_path, patterns, message):
    assert message in warnings(helpers.store_at(in_folders(tmp_path / "d", *patterns)))


def test_an_archive_that_unpacked_into_a_folder_of_its_name(tmp_path):
    root = in_folders(tmp_path / "d", "{split}/{split}/{bird}/{i}.png")
    with pytest.raises(InputError, match=r"layout='{split}/\*/{label}'"):
        helpers.store_at(root)
    assert examples(helpers.store_at(root, layout="{split}/*/{label}")) == TESTED


def test_images_and_masks_are_never_the_classes(tmp_path):
    patterns = ("{bird}/images/{i}.png", "{bird}/masks/{i}.png", "{bird}/drawn/on_{i}.png")
    with pytest.raises(InputError, match="'drawn', 'images' would be the classes"):
        helpers.store_at(in_folders(tmp_path / "d", *patterns))


def test_users_who_each_count_their_files_from_1(tmp_path):
    root = in_folders(tmp_path / "d", "{user}/mask/1.png", "{user}/bare/1.png")
    store = helpers.store_at(root)
    assert (store.labels.names, warnings(store)) == (["bare", "mask"], "")


def test_stray_files_in_the_formats_of_data(tmp_path):
    root = in_folders(tmp_path / "d", "{split}/{user}/{bird}/{i}.png")
    with h5py.File(root / "best.h5", "w") as file:
        file["layers/dense"] = [1.0]
    np.savez(root / "stats.npz", mean=[0.5], val_labels=[1])
    sqlite3.connect(root / "runs.sqlite").execute("CREATE TABLE runs (id)").connection.close()
    write_table(root / "history.parquet", {"epoch": [1], "loss": [0.5]})
    layouts.tar(root / "backup.tar.bz2", {"a.png": picture(0)}, "w:bz2")
    put(root / "model.hdf5", POINTER)
    put(root / "users.json", b'{"users": ["u0"]}')
    put(root / "log.jsonl", b"{torn")
    store = helpers.store_at(root)
    assert examples(store) == TESTED and "and 3 more" in warnings(store)
    with pytest.raises(InputError, match="layout of TFF or FLAIR"):
        helpers.store_at(root / "best.h5")


# Pixels use part of their range.


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "encoded", "PIL", "array"])
def test_twelve_bits(tmp_path, monkeypatch, kind):
    scans = [np.full((4, 4), round((10 * i + 5) * 4095 / 255), np.uint16) for i in ROWS]
    if kind == "encoded":
        monkeypatch.setattr(writing, "_FREE_BYTES", 0)
        scans = [np.tile(scan, (20, 20)) for scan in scans]

    def read(bit_depth):
        if kind in ("PIL", "array"):
            cells = [*map(Image.fromarray, scans)] if kind == "PIL" else scans
            return helpers.store_of({"image": cells, "label": LABELS}, bit_depth=bit_depth)
        for i, scan in enumerate(scans):
            content = helpers.encoded(scan, "TIFF" if kind == "TIFF" else "PNG")
            put(tmp_path / f"d/{i:02}/a.png", content)
        return helpers.store_at(tmp_path / "d", bit_depth=bit_depth)

    with pytest.raises(InputError, match=r"data\.bit_depth"):
        read(0)
    store = read(12)
    assert store.splits["train"].x[np.arange(12)][:, 0, 0, 0].tolist() == [10 * i + 5 for i in ROWS]
    assert not warnings(store)
    with pytest.raises(InputError, match=r"outside 0 to 1,023 \(see data\.bit_depth"):
        read(10)


def deep_colour_pixel(*rgb):
    """A PNG of 16 bits for each channel, which Pillow cannot write."""
    parts = [
        b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(struct.pack(">BHHH", 0, *rgb)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(p) - 4) + p + struct.pack(">I", zlib.crc32(p)) for p in parts)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_twelve_bits_in_colour_and_to_predict_on():
    png = deep_colour_pixel(4095, 2048, 0)
    assert "upper 8 bits" in images.picture(png).loss
    for narrow in (images.window_of("", 12), images.window_of("0,5000")):
        with pytest.raises(InputError, match=r"upper 8 bits.*Save it in 8 bits"):
            images.decode(png, window=narrow)
    wide = images.decode(deep_colour_pixel(16383, 8192, 0), window=images.window_of("", 14))
    np.testing.assert_allclose(wide[0, 0], [255, 128, 0], atol=4)
    assert (
        read_inputs(np.full((1, 8, 8), 4095, np.uint16), images.window_of("", 12))[1].min() == 255
    )


def test_a_model_keeps_its_bit_depth(tmp_path):
    for bits, dtype in ((8, np.uint8), (12, np.uint16)):
        for i in ROWS:
            scan = np.full((8, 8), round((10 * i + 5) * (2**bits - 1) / 255), dtype)
            put(tmp_path / f"{bits}/{USERS[i]}/{LABELS[i]}/{i}.png", helpers.encoded(scan))
    data = {"path": tmp_path / "12", "bit_depth": 12}
    fedjax_dp.train(tiny_backbone.CONFIG | {"data": data, "rounds": 1}, run := tmp_path / "run")
    found = [
        (
            [
                row["probabilities"]
                for row in fedjax_dp.predict(run, folder, backbone=tiny_backbone.SPEC)
            ],
            fedjax_dp.evaluate(run, folder, backbone=tiny_backbone.SPEC),
        )
        for folder in (tmp_path / "8", tmp_path / "12")
    ]
    assert found[0] == found[1]


# Standard layouts.


@pytest.mark.parametrize(
    "names", [("{}_images", "{}_labels"), ("Features_{}", "targets_{}"), ("{}Data", "{}Targets")]
)
def test_other_names_for_arrays(tmp_path, names):
    arrays = helpers.image_arrays()
    renamed = {"train_user_ids": arrays["train_client"]}
    for split in ("train", "test"):
        renamed[names[0].format(split)] = arrays[f"{split}_x"]
        renamed[names[1].format(split)] = arrays[f"{split}_y"][:, None]
    both = arrays | {"train_labels": np.zeros(3)}
    found = [
        helpers.store_at(helpers.save_npz(tmp_path / f"{i}.npz", each))
        for i, each in enumerate((arrays, renamed, both))
    ]
    assert helpers.content(found[0]) == helpers.content(found[1]) == helpers.content(found[2])
    assert "'train_labels'" in warnings(found[2])


def leaf_file(path, rows, width=784):
    data = {user: {"x": [], "y": []} for user in ("idle", *USERS)}
    for i in rows:
        data[USERS[i]]["x"].append([(10 * i + 5) / 255] * width)
        data[USERS[i]]["y"].append(i % 3)
    return put(path, json.dumps({"users": list(data), "user_data": data}).encode())


def test_leaf(tmp_path):
    leaf_file(tmp_path / "d/all_data/all_data_0.json", ROWS)
    leaf_file(tmp_path / "d/train/all_data_0_niid.json", range(4))
    shard = leaf_file(tmp_path / "d/train/all_data_1_niid.json", range(4, 8))
    leaf_file(tmp_path / "d/test/all_data_0_niid.json", range(8, 12))
    store = helpers.store_at(tmp_path / "d")
    assert (examples(store), labels(store)) == (TESTED, list("01201201"))
    assert (store.splits["train"].x.shape, owners(store)) == ((8, 28, 28, 1), [0, 1, 2, 3] * 2)
    assert "all_data/" in warnings(store) and "'u0' is in several train files" in warnings(store)
    features = helpers.store_at(leaf_file(tmp_path / "synthetic.json", ROWS, 60))
    assert features.splits["train"].x.shape == (12, 60)
    shard.write_bytes(shard.read_bytes()[:30])
    with pytest.raises(InputError, match=r"all_data_1_niid\.json is not a complete"):
        helpers.store_at(tmp_path / "d")


def test_only_one_of_leaf_s_files_is_in_memory_at_a_time(tmp_path):
    def peak_bytes(count):
        for i in range(count):
            data = {f"u{i}": {"x": [[0] * 2000] * 20, "y": [0, 1] * 10}}
            put(tmp_path / f"{count}/train/{i}.json", json.dumps({"user_data": data}).encode())
        tracemalloc.start()
        try:
            helpers.store_at(tmp_path / str(count))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(20) < 2 * peak_bytes(2)


def test_an_archive_with_a_file_too_many(tmp_path):
    content = next(layouts.tff_hdf5(tmp_path / "h5").glob("*train.h5")).read_bytes()
    members = dict.fromkeys(("train.h5", "val.h5", "test.h5", "train_2.h5"), content)
    with pytest.raises(InputError, match=r"train_2\.h5"):
        helpers.store_at(layouts.tar(tmp_path / "a.tar.bz2", members, "w:bz2"))


# The file is not there yet.


@pytest.mark.parametrize(
    "name",
    ["train.parquet", "a.npz", "a.h5", "a.csv", "a.json", "a.zip", "a.sqlite.lzma", "owl/a.jpg"],
)
def test_a_git_lfs_pointer(tmp_path, name):
    path = put(tmp_path / "d" / name, POINTER)
    for given in [tmp_path / "d"] if "/" in name else [tmp_path / "d", path]:
        with pytest.raises(InputError, match=f"{name}.* is a Git LFS pointer.*git lfs pull"):
            helpers.store_at(given)


def test_a_pointer_in_place_of_weights_and_a_web_page_in_place_of_data(tmp_path):
    config = {"data.path": helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays())}
    config |= {"cohort_size": 2, "model.weights": put(tmp_path / "model.safetensors", POINTER)}
    with pytest.raises(InputError, match="Git LFS pointer"):
        fedjax_dp.train(config, tmp_path / "run")
    with pytest.raises(InputError, match="is a web page"):
        helpers.store_at(put(tmp_path / "b.npz", b"\n<!DOCTYPE html><title>Sign in"))


# The account.


def test_the_account_is_the_same_from_the_cache(tmp_path, capsys):
    users = [*USERS[:7], "U0", *USERS[8:]]
    path = embedded(
        tmp_path / "a.parquet",
        target=LABELS,
        writer=users,
        fold=marked("train", "test"),
        note=USERS,
    )
    for _ in range(2):
        main(["data", "--config=custom", f"--config.data.path={path}"])
        out, err = capsys.readouterr()
        assert out.splitlines()[2:6] == [
            "  Label: the column 'target'.",
            "  User: the column 'writer'.",
            "  Split: the column 'fold'.",
            "  Left out: the column 'note'.",
        ]
        assert err.count("'u0' and 'U0'") == 1
    account = fedjax_dp.describe_data(
        {"data": {"path": path, "partition": "iid", "num_clients": 2}}
    )["reading"]
    assert (account["format"], account["user"]) == ("Parquet", "simulated, by the iid partition")
    assert len(account["warnings"]) == 1


def test_training_says_how_the_data_was_read(tmp_path, head_config, capsys):
    fedjax_dp.train(head_config, tmp_path / "run")
    (line,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("Read "))
    assert "Label: train_y, test_y. User: train_client." in line
