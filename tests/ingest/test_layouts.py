"""Layouts in which a role is easily mistaken. Each is read rightly, or refused with a way out."""

import json
import re
import shlex

import pytest

import helpers
from fedjax_dp import InputError
from fedjax_dp.cli import main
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
    picture,
    warnings,
    write_table,
)

SPLITS = marked("train", "test")
KEEPERS = [f"k{i // 6}{i % 3}" for i in ROWS]  # Each keeps one kind of bird.


def groups(store):
    """The examples of each training user."""
    train, found = store.splits["train"], {}
    for x, user in zip(train.x, train.client, strict=True):
        found.setdefault(user, set()).add(int(x.mean()) // 10)
    return sorted(map(sorted, found.values()))


def grouped_by(ids):
    return sorted([i for i, own in enumerate(ids) if own == each] for each in set(ids))


def files(root, pattern, **columns):
    """Writes the examples, and returns their paths from `root`."""
    columns = {"i": ROWS, "bird": LABELS, "user": USERS, "split": SPLITS} | columns
    paths = [pattern.format(**{key: cells[i] for key, cells in columns.items()}) for i in ROWS]
    for i, path in enumerate(paths):
        put(root / path, picture(i))
    return paths


def lines(path, texts):
    return put(path, "".join(f"{text}\r\n" for text in texts).encode())


def offers(path, match, **settings):
    """The settings that the refusal offers, as a shell would pass them on."""
    with pytest.raises(InputError, match=match) as refusal:
        helpers.store_at(path, **settings)
    flags = re.findall(r"(?m)^  (--config\.data\..*)", str(refusal.value))
    pairs = (shlex.split(flag)[0].removeprefix("--config.data.").split("=", 1) for flag in flags)
    return [dict([pair]) for pair in pairs]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


# Folders.


@pytest.mark.parametrize(
    "ids",
    [
        KEEPERS,
        [*map(str, ROWS)],  # One image each.
        [*map(str, range(11)), "0"],  # One of them under two classes.
        [f"Subject {i // 6}" for i in ROWS],  # All under every class, but named like people.
    ],
)
def test_classes_above_users_are_asked_about(root, ids):
    files(root, "{bird}/{who}/{i}.png", who=ids)
    first = offers(root, "'kite'.* would be the users")[0]
    assert first == {"layout": "{label}/{user}"}
    store = helpers.store_at(root, **first)
    assert (labels(store), groups(store)) == (LABELS, grouped_by(ids))


@pytest.mark.parametrize(
    ("pattern", "layout"),
    [
        ("{split}/{bird}/{user}/{i}.png", "{split}/{label}/{user}"),
        ("{user}/{split}/{bird}/{i}.png", "{user}/{split}/{label}"),
        ("v2/{bird}/seg_{split}/{user}/day {i}/0.png", "*/{label}/{split}/{user}/*/"),
    ],
)
def test_any_layout_can_be_named(root, pattern, layout):
    files(root, pattern)
    store = helpers.store_at(root, layout=layout)
    assert (examples(store), labels(store)) == (TESTED, LABELS[:8])
    assert groups(store) == grouped_by(USERS[:8])


def test_the_layout_that_is_offered_for_users_above_splits(root):
    files(root, "{user}/{split}/{bird}/{i}.png")
    assert {"layout": "{user}/{split}/{label}"} in offers(root, "splits inside")


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("{label}", "2 folders deep"),
        ("*/*/{label}", "has 3 levels"),
        ("{label}/{label}", "Each level"),
        ("{patient}/{label}", "Each level"),
        ("{user}/*", "no label column"),
    ],
)
def test_a_layout_that_does_not_fit(root, layout, message):
    with pytest.raises(InputError, match=message):
        helpers.store_at(in_folders(root, "{user}/{bird}/{i}.png"), layout=layout)


def test_users_who_share_no_class_in_any_format(root):
    arrays = helpers.image_arrays()
    stores = [
        helpers.store_of(arrays | {"train_client": arrays["train_y"]}),
        helpers.store_at(embedded(root / "a.parquet", label=KEEPERS, user=LABELS)),
    ]
    assert all("share almost no class" in warnings(store) for store in stores)


def test_a_manifest_s_coarse_labels_are_kept(root):
    path = listing(root / "a.csv", label=LABELS, coarse_label=["prey", "prey", "song"] * 4)
    assert helpers.store_at(path).splits["train"].coarse.tolist() == [0, 0, 1] * 4


def test_folders_and_a_table_each_give_a_role(root):
    paths = files(root, "scans/patient{who}/{i}.png", who=[i % 4 for i in ROWS])
    write_table(root / "all.csv", {"Path": paths, "label": LABELS})
    assert "client_column=folder_2" in warnings(helpers.store_at(root))
    for settings in ({"layout": "*/{user}"}, {"client": "folder_2"}):
        store = helpers.store_at(root, **settings)
        assert (labels(store), groups(store), warnings(store)) == (LABELS, grouped_by(USERS), "")


@pytest.mark.parametrize(
    "pattern",
    [
        "is_test={flag}/label={bird}/user_id={user}",
        "user={user}/Split={split}/class={bird}",
        "is_train={other}/writer={user}/day=1/y={bird}",
    ],
)
@pytest.mark.parametrize("kind", ["images", "parquet"])
def test_key_value_folders_are_columns(root, pattern, kind):
    cells = {"flag": marked("false", "true"), "other": marked(1, 0)}
    for i, path in enumerate(files(root, pattern + "/{i}.png", **cells)):
        if kind == "parquet":
            (root / path).unlink()
            embedded((root / path).with_suffix(".parquet"), [i])
    store = helpers.store_at(root)
    assert (examples(store), labels(store)) == (TESTED, LABELS[:8])
    assert groups(store) == grouped_by(USERS[:8])


@pytest.mark.parametrize("write", [listing, embedded])
def test_a_file_for_each_user(root, write):
    suffix = ".csv" if write is listing else ".parquet"
    for user in set(USERS):
        write(root / f"{user}{suffix}", [i for i in ROWS if USERS[i] == user], label=LABELS)
    assert groups(helpers.store_at(root, client="source_file")) == grouped_by(USERS)


# Labels.


@pytest.mark.parametrize(
    ("columns", "why"),
    [
        ({"X": ROWS, "Y": [0, 64] * 6}, "a coordinate"),
        ({"ringed": [0, 1] * 6, "adult": marked("True", "False")}, "the categories in 'kind'"),
        ({}, "no label column"),
    ],
)
def test_a_doubtful_label_is_asked_about(root, columns, why):
    path = listing(root / "a.csv", age=ROWS, kind=LABELS, **{k: [*v] for k, v in columns.items()})
    first = offers(path, f"{why}(.|\n)*'kind': 'kite', 'owl', 'wren'")
    assert {"label_column": "kind"} in first
    assert labels(helpers.store_at(path, label="kind")) == LABELS


def test_flags_that_repeat_a_column_of_categories_are_not_in_doubt(root):
    one_hot = {bird: [int(label == bird) for label in LABELS] for bird in BIRDS}
    assert labels(helpers.store_at(listing(root / "a.csv", **one_hot, kind=LABELS))) == LABELS


@pytest.mark.parametrize("unsure", [1, 7])
def test_uncertain_labels(root, unsure):
    wet = ["-1.0"] * unsure + ["1.0"] * (11 - unsure) + [""]
    path = listing(root / "a.csv", **{"is wet": wet, "big": [1, 0] * 6, "old": [0] * 12})
    settings = offers(path, "also holds -1")[-1] if unsure > 6 else {}
    as_no, as_yes, skipped = offers(path, "'is wet' holds '-1'", **settings)
    for answer, first in ((as_no, ["big"]), (as_yes, ["is wet", "big"])):
        assert labels(helpers.store_at(path, **answer))[0] == first
    assert examples(helpers.store_at(path, **skipped)) == {"train": [*ROWS[unsure:]]}


def test_single_labels_can_be_renamed_or_skipped(root):
    path = embedded(root / "a.parquet", label=[-1, 0, 1, 2] * 3)
    store = helpers.store_at(path, label_values="-1=skip, 2=1")
    assert labels(store) == ["0", "1", "1"] * 3


@pytest.mark.parametrize("name", ["Patient ID", "subjectID", "photo_owner", "participant"])
def test_an_unused_column_of_people(root, name):
    path = listing(root / "a.csv", label=LABELS, patient_age=[*ROWS], **{name: USERS})
    assert f"{name!r} looks like people" in warnings(helpers.store_at(path))
    assert not warnings(helpers.store_at(path, client=name))
    assert "looks like people" in warnings(helpers.store_at(path, client="patient_age"))
    arrays = helpers.image_arrays()
    assert "looks like people" in warnings(helpers.store_of(arrays | {name: arrays["train_y"]}))


# Splits.


def test_splits_in_codes(root):
    path = listing(root / "a.csv", y=LABELS, split=[0] * 8 + [1, 1, 2, 2], fold=marked(4.0, 5.0))
    (answer,) = offers(path, "the split '0'")
    expected = {"train": TESTED["train"], "val": [8, 9], "test": [10, 11]}
    assert examples(helpers.store_at(path, **answer)) == expected
    assert examples(helpers.store_at(path, split="fold", split_values="4=train,5=test")) == TESTED


def test_splits_of_other_names_are_joined_or_skipped(root):
    path = embedded(root / "a.parquet", y=LABELS, split=["train"] * 8 + ["val", "id_val"] * 2)
    assert examples(helpers.store_at(path, **offers(path, "'id_val'")[0])) == VALIDATED
    assert examples(helpers.store_at(path, split_values="id_val=skip"))["val"] == [8, 10]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split_values": "0=train"}, "needs a column"),
        ({"split": "age", "split_values": "train"}, "VALUE=MEANING"),
        ({"split": "age", "split_values": "0=trian"}, "'trian' is not train"),
        ({"split": "fold"}, "no 'fold' column"),
        ({"split": "age,size"}, "not all of"),
    ],
)
def test_split_settings_that_do_not_fit(root, settings, message):
    path = listing(root / "a.csv", label=LABELS, age=[*ROWS], size=[*ROWS])
    with pytest.raises(InputError, match=message):
        helpers.store_at(path, **settings)
    with pytest.raises(InputError, match="no columns to choose"):
        helpers.store_of(helpers.image_arrays(), **settings)


@pytest.mark.parametrize(
    ("lists", "line"),
    [
        (("meta/train.txt", "meta/test.txt"), "{bird}/img {i}.png"),
        (("trainval.txt", "test.txt"), "{bird}\\img {i}.png {number}"),
        ((None, "testing_list.txt"), "./{bird}/img {i}.png"),
        (("splits/train.csv", "splits/test.csv"), "img {i}.png"),
    ],
)
@pytest.mark.parametrize("with_table", [False, True])
def test_lists_of_names_give_the_split(root, lists, line, with_table):
    paths = files(root, "{bird}/img {i}.png")
    if with_table:
        write_table(root / "all.csv", {"Scan": paths, "label": LABELS})
    for name, rows in zip(lists, TESTED.values(), strict=True):
        if name:
            lines(root / name, (line.format(i=i, bird=LABELS[i], number=i % 3) for i in rows))
    store = helpers.store_at(root)
    assert (examples(store), labels(store), warnings(store)) == (TESTED, LABELS[:8], "")


def test_lists_that_hold_the_only_labels(root):
    paths = files(root, "images/{i}.png")
    for split, rows in TESTED.items():
        lines(root / f"{split}.txt", (f"{paths[i]}\t{LABELS[i]}" for i in rows))
    store = helpers.store_at(root)
    assert (examples(store), labels(store)) == (TESTED, LABELS[:8])


def test_lists_of_several_folds_and_images_in_none(root):
    paths = files(root, "{bird}/{i}.png")
    for fold, order in enumerate((paths[:11], paths[::-1])):
        lines(root / f"train{fold}.txt", order[:8])
        lines(root / f"test{fold}.txt", order[8:])
    assert examples(helpers.store_at(root, **offers(root, "exactly one of")[0]))["test"] == [
        0,
        1,
        2,
        3,
    ]
    store = helpers.store_at(root, split="train0.txt,test0.txt")
    assert examples(store) == {"train": TESTED["train"], "test": [8, 9, 10]}
    assert "in no split: 1 rows" in warnings(store)


# Tables and their images.


@pytest.mark.parametrize(
    ("pattern", "cell"),
    [
        ("a/b/c/d/{user}/IM_{i}.png", "IM_{i}"),
        ("part {user}/images/IM_{i}.png", "IM_{i}.png"),
        ("images/{user}/{bird}/0.png", "{user}/{bird}/0.png"),
        ("{user}/{i}.png", "birds-v2/{user}/{i}.png"),
        ("{user}/{i}.png", "C:\\Users\\me\\{user}\\{i}.png"),
        ("converted/IM_{i}.png", "IM_{i}.dcm"),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "meta/a.parquet", "a.jsonl"])
def test_a_column_of_paths_is_known_by_its_values(root, pattern, cell, name):
    files(root, pattern)
    cells = [cell.format(i=i, user=USERS[i], bird=LABELS[i]) for i in ROWS]
    write_table(root / name, {"row": [*ROWS], "filepaths": cells, "labels": LABELS})
    store = helpers.store_at(root)
    assert (examples(store), labels(store)) == (ALL, LABELS)


def test_paths_in_memory_in_json_and_without_a_header(root, monkeypatch):
    paths = files(root, "all/{i}.png")
    monkeypatch.chdir(root)
    assert labels(helpers.store_of({"where": paths, "label": LABELS})) == LABELS
    rows = [{"where": path, "label": label} for path, label in zip(paths, LABELS, strict=True)]
    assert labels(helpers.store_at(put(root / "a.json", json.dumps(rows).encode()))) == LABELS
    path = lines(root / "a.csv", map(";".join, zip(paths, LABELS, strict=True)))
    assert labels(helpers.store_at(path, **offers(path, "no label column")[0])) == LABELS


def test_two_columns_of_paths_and_two_files_of_one_name(root):
    columns = {"left": files(root, "l/{i}.png"), "right": files(root, "r/{i}.png"), "label": LABELS}
    path = write_table(root / "a.csv", columns)
    assert offers(path, "could each be the input") == [
        {"input_column": n} for n in ("left", "right")
    ]
    with pytest.raises(InputError, match=r"line 2: '0' could be .*l/0\.png, .*r/0\.png"):
        helpers.store_at(write_table(path, {"image_id": [*ROWS], "label": LABELS}))


def test_a_table_beside_class_folders_is_not_passed_over(root):
    files(root, "{user}/IM_{i}.png")
    write_table(root / "docs/notes.csv", {"ref": [f"IM_{i}" for i in ROWS], "dx": LABELS})
    by_table, by_folders = offers(root, "no label column")
    assert labels(helpers.store_at(root, **by_table)) == LABELS
    assert labels(helpers.store_at(root, **by_folders)) == USERS


def test_a_competition_s_sample_answers_are_no_labels(root):
    files(root, "{split}/{i}.png")
    write_table(root / "answers.csv", {"id": ROWS[:8], "kind": LABELS[:8]})
    write_table(root / "sample_submission.csv", {"id": ROWS[8:], "label": [0] * 4})
    store = helpers.store_at(root, **offers(root, "no label column")[0])
    assert (examples(store), labels(store)) == ({"train": TESTED["train"]}, LABELS[:8])


def test_a_log_of_numbers_is_no_table_of_images(root):
    write_table(in_folders(root, "{bird}/{i}.png") / "log.csv", {"epoch": ROWS, "loss": ROWS})
    assert labels(helpers.store_at(root)) == LABELS


COCO = json.dumps({"images": [{"file_name": "0.png"}], "annotations": [], "categories": []})


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"annotations/a.json": COCO.encode(), "train/0.png": picture(0)}, "COCO JSON.*CSV"),
        ({"shard-000.tar": bytes(1024)}, "WebDataset.*tar -xf"),
        ({"a/IM1": bytes(128) + b"DICM", "a.csv": b"id,label\nIM1,1"}, "DICOM.*Convert"),
        ({"1.dcm": bytes(128) + b"DICM", "a.csv": b"path,label\n1.dcm,1"}, "DICOM.*Convert"),
        ({"owl/1.HEIC": b"\0\0\0\x18ftypheic"}, "HEIC.*Convert"),
    ],
)
def test_formats_that_are_refused_by_name(root, contents, message):
    for name, content in contents.items():
        put(root / name, content)
    with pytest.raises(InputError, match=message):
        helpers.store_at(root)


def test_the_settings_as_flags(root, capsys):
    files(root, "{bird}/{part}/{user}/{i}.png", part=marked("A", "B"))
    flags = [
        "--config.data.layout={label}/{split}/{user}",
        "--config.data.split_values=A=train,B=val",
    ]
    assert main(["data", "--config=custom", f"--config.data.path={root}", *flags]) == 0
    assert "train: 8 examples, 4 users" in capsys.readouterr().out
