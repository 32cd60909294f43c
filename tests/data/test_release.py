"""What a run for release asks of its data: no user decides for the others, and nobody is two."""

import re
import shlex

import numpy as np
import pytest

import fedjax_dp
import helpers
import layouts
from fedjax_dp import InputError
from fedjax_dp.config.loading import resolve
from fedjax_dp.data.dataset import federate, require_releasable
from fedjax_dp.ingest.loading import load_store
from numbered_images import write_table

ROWS = range(24)
USERS = [f"u{i // 2}" for i in ROWS]
LABELS = ["cat", "dog"] * 12
PIXELS = np.random.default_rng(0).integers(256, size=(25, 6, 6, 3), dtype=np.uint8)
SIMULATED = {"partition": "iid", "num_clients": 12}


def released(data, **settings):
    """Takes a path or data in memory."""
    in_memory = isinstance(data, dict)
    how = resolve({"data": settings | {"path": "" if in_memory else data}}).data
    dataset = federate(load_store(how, data if in_memory else None), how)
    require_releasable(dataset, how)
    return dataset


def offers(data, match, **settings):
    """The settings on each line that the refusal offers."""
    with pytest.raises(InputError, match=match) as refusal:
        released(data, **settings)
    truth, offered = {"true": True, "false": False}, []
    for line in re.findall(r"(?m)^  --config\.data\..*", str(refusal.value)):
        pairs = (flag.removeprefix("--config.data.").split("=", 1) for flag in shlex.split(line))
        offered.append(settings | {key: truth.get(value, value) for key, value in pairs})
    return offered


def manifest(root, last=None, **columns):
    """Twelve users with two images each. `last` is the row of one user more."""
    columns = {"image": PIXELS[:24], "label": LABELS, "user": USERS} | columns
    columns = {key: list(cells) for key, cells in columns.items() if cells is not None}
    if last is not None:
        last = {"image": PIXELS[24], "user": "zoe"} | last
        columns = {key: [*cells, last.get(key, cells[0])] for key, cells in columns.items()}
    for i, image in enumerate(columns["image"]):
        columns["image"][i] = layouts.put(root / f"{i}.png", helpers.encoded(image)).name
    return write_table(root / "a.csv", columns)


def reading_of(dataset):
    """All that the first 24 rows and the model's shape take from the data."""
    train, rows = dataset.splits["train"], np.arange(24)
    inputs, labels = train.x[rows].tobytes(), train.y[rows].tolist()
    return dataset.class_names, dataset.multi_label, list(dataset.splits), inputs, labels


ONE_HOT = {"label": None, "cat": [1, 0] * 12, "dog": [0, 1] * 12}


@pytest.mark.parametrize(
    ("columns", "last", "message"),
    [
        ({}, {"label": "rare_disease"}, "hold the class 'rare_disease'"),
        ({}, {"label": "Cat"}, "count as different classes"),
        ({}, {"label": "null"}, "looks like a missing value"),
        ({"label": [2, 10] * 12}, {"label": "x"}, "hold the class 'x'"),  # It would sort as text.
        ({}, {"label": "cat|dog"}, "makes everyone's data multi-label"),
        (ONE_HOT, {"dog": 1}, "makes everyone's data multi-label"),
        ({}, {"image": np.zeros((7, 6, 3), np.uint8)}, r"not 6 x 6 \(.*24\.png"),
        ({}, {"image": np.zeros((300, 300, 3), np.uint8)}, "how everyone's are resized"),
        (ONE_HOT | {"owl": [1, 0] * 12}, {"owl": 2}, "'owl' is not a class"),
        (ONE_HOT | {"owl": [""] * 24}, {"owl": 1, "cat": 0}, "make the column 'owl' a class"),
    ],
)
def test_one_user_decides_nothing_for_the_others(tmp_path, columns, last, message):
    without, with_one = (
        manifest(tmp_path / "a", **columns),
        manifest(tmp_path / "b", last, **columns),
    )
    released(without)
    settings = offers(with_one, message)[0]
    assert reading_of(released(with_one, **settings)) == reading_of(released(without, **settings))


def test_one_user_does_not_change_how_the_others_lists_are_parsed(tmp_path):
    cells = ["[cat, dog]", "[dog]"] * 12
    datasets = [
        released(manifest(tmp_path / name, last, label=cells))
        for name, last in (("a", None), ("b", {"label": "cat"}))
    ]
    assert reading_of(datasets[0]) == reading_of(datasets[1])
    assert datasets[0].class_names == ["cat", "dog"]


@pytest.mark.parametrize("printed", [str, list])
def test_one_user_does_not_turn_vectors_into_lists_of_classes(printed):
    cells = [*map(printed, [[1, 0, 0], [0, 1, 1]] * 12), printed([1])]
    with pytest.raises(InputError, match="row 24: the label is not 3 values"):
        released({"x": PIXELS, "label": cells, "user": [*USERS, "zoe"]})


def test_one_user_s_type_of_array_does_not_scale_the_others():
    masks = [*(PIXELS[:24] > 128).astype(np.uint8)]
    columns = {"x": [*masks, PIXELS[24] / 255], "label": [*LABELS, "cat"], "user": [*USERS, "zoe"]}
    np.testing.assert_array_equal(released(columns).splits["train"].x[np.arange(24)], masks)


@pytest.mark.parametrize("cell", ["maybe", "x" * 200])
def test_one_user_does_not_put_the_test_rows_into_training(tmp_path, cell):
    for name, cells in (("is_test", [0] * 20 + [1] * 4), ("part", ["train"] * 20 + ["test"] * 4)):
        assert "test" in released(manifest(tmp_path / name, **{name: cells})).splits
        with pytest.raises(InputError, match=f"the column '{name}'"):
            released(manifest(tmp_path / name, {name: cell}, **{name: cells}))


@pytest.mark.parametrize(
    ("column", "odd"),
    [("label", "owl"), ("label", "cat|dog"), ("image", np.zeros((7, 6, 3), np.uint8))],
)
def test_five_users_are_enough_and_the_rows_of_four_are_not(tmp_path, column, odd):
    cells = list({"label": LABELS, "image": PIXELS[:24]}[column])
    cells[:8] = [odd] * 8
    assert offers(manifest(tmp_path / "a", **{column: cells}), "Fewer than 5")
    cells[8] = odd
    assert released(manifest(tmp_path / "b", **{column: cells})).splits["train"].num_clients == 12


def test_a_class_that_only_held_out_data_has(tmp_path):
    path = manifest(tmp_path, {"label": "owl", "split": "test"}, split=["train"] * 24)
    assert offers(path, "No training example has the label 'owl'") == [{"classes": "cat,dog"}]


def test_declared_classes_may_be_rare(tmp_path):
    path = manifest(tmp_path, {"label": "owl"})
    assert released(path, classes="cat,dog,owl").classes_declared
    assert not released(manifest(tmp_path)).classes_declared
    matrix = np.eye(3)[[0, 1] * 12 + [2]]
    arrays = {"train_x": PIXELS, "train_y": matrix, "train_client": [*USERS, "zoe"]}
    assert released(arrays).class_names == ["0", "1", "2"]


def test_classes_that_were_made_of_the_rows_are_not_declared(tmp_path):
    dummies = manifest(tmp_path / "a", {"owl": 1, "cat": 0}, **ONE_HOT, owl=[0] * 24)
    assert offers(dummies, "hold the class 'owl'") == [{"classes": "cat,dog"}]
    assert released(dummies, label_column="cat,dog,owl").classes_declared
    lists = [[name] for name in (*LABELS, "rare_disease")]
    table = {"x": np.eye(25), "labels": lists, "fine_grained_labels": lists}
    assert offers(table | {"user": [*USERS, "zoe"]}, "rare_disease") == [{"classes": "cat,dog"}]
    with pytest.raises(InputError, match="Fewer than 5 training users hold"):
        released(layouts.flair_raw(tmp_path / "flair"))


def test_a_person_s_other_id_may_not_validate(tmp_path):
    path = manifest(tmp_path, {"user": "U0", "split": "val"}, split=["train"] * 24)
    merged, _ = offers(path, "'u0' and 'U0'")
    splits = released(path, **merged).splits
    assert np.isin(splits["val"].ids, splits["train"].ids).all()


def test_a_person_s_two_ids_are_merged_or_kept(tmp_path):
    path = manifest(tmp_path, user=["Ana7", "ana7", *USERS[2:]])
    answers = offers(path, "'Ana7' and 'ana7'")
    assert [released(path, **answer).splits["train"].num_clients for answer in answers] == [12, 13]


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"user": None, "patient_id": USERS}, SIMULATED),
        ({"user": [f"visit {i}" for i in ROWS], "patient_id": USERS}, {}),
        ({}, SIMULATED),
        ({"user": None, "mrn": USERS}, SIMULATED),
        ({"user": None, "device_id": USERS}, SIMULATED),
    ],
)
def test_a_person_who_is_spread_over_users(tmp_path, columns, settings):
    path = manifest(tmp_path, **columns)
    by_person, as_given = offers(path, "spread", **settings)
    rows = released(path, **by_person).splits["train"].rows
    assert sorted(map(sorted, rows.reshape(12, 2).tolist())) == [[i, i + 1] for i in ROWS[::2]]
    assert released(path, **as_given).splits["train"].num_clients == (12 if settings else 24)


def test_an_array_of_people():
    arrays = {"train_x": PIXELS[:24], "train_y": LABELS, "train_patient_id": USERS}
    by_person, _ = offers(arrays, "'train_patient_id' looks like people", **SIMULATED)
    assert released(arrays, **by_person).splits["train"].sizes.tolist() == [2] * 12


def test_people_who_each_lie_within_one_user_are_protected(tmp_path):
    assert not released(manifest(tmp_path, patient_id=[f"p{i}" for i in ROWS])).objections


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"user": ["unknown"] * 2 + USERS[2:]}, "looks like a missing value"),
        ({"user": ["1.23457E+12"] * 2 + USERS[2:]}, "were rounded"),
        ({"label": ["cat", "dog", "cat+dog"] * 8}, "each combination counts as a class"),
        ({"is_valid": [0] * 11 + [1] * 13}, "puts most rows in the val split"),
    ],
)
def test_other_doubts_are_settled_by_the_flag_that_is_offered(tmp_path, columns, message):
    path = manifest(tmp_path, **columns)
    assert not released(path, **offers(path, message)[0]).objections


@pytest.mark.parametrize(("split", "message"), [("train", "several users"), ("test", "and scored")])
def test_an_image_that_is_listed_twice(tmp_path, split, message):
    path = manifest(tmp_path, split=["train"] * 24)
    path.write_text(f"{path.read_text()}0.png,cat,zoe,{split}\n")
    with pytest.raises(InputError, match=message):
        released(path)


def test_folders_that_may_be_held_out_or_masks(tmp_path):
    for i in ROWS:
        user = "holdout" if i > 21 else USERS[i]
        layouts.put(tmp_path / f"d/{user}/{LABELS[i]}/{i}.png", helpers.encoded(PIXELS[i]))
    assert {"layout": "{user}/{label}"} in offers(tmp_path / "d", "named like held-out data")
    assert released(tmp_path / "d", layout="{user}/{label}").class_names == ["cat", "dog"]


@pytest.mark.parametrize("main", ["images", "scans"])
@pytest.mark.parametrize(
    ("user", "settings"),
    [
        ("{}", {"layout": "{user}/{label}/*"}),
        ("{}", {"client_column": "folder_1", "label_column": "folder_2"}),
        ("who={}", {"layout": "*/{label}/*", "client_column": "who"}),
        ("user={}", {"layout": "*/{label}/*"}),
    ],
)
def test_one_user_does_not_put_the_others_masks_into_training(tmp_path, main, user, settings):
    def put(name, label, folder, i, pixels):
        path = tmp_path / "d" / user.format(name) / label / folder / f"{i}.png"
        layouts.put(path, helpers.encoded(pixels))

    for i in ROWS:
        name = USERS[i] if i else "has_one_class"
        put(name, LABELS[i], main, i, PIXELS[i])
        put(name, LABELS[i], "masks", i, 255 - PIXELS[i])
    put("zoe", "cat", main, 24, PIXELS[24])
    put("zoe", "cat", "drawn", 25, PIXELS[24])
    train = released(tmp_path / "d", **settings).splits["train"]
    trained = sorted(pixels.tobytes() for pixels in train.x[train.rows])
    assert trained == sorted(pixels.tobytes() for pixels in (*PIXELS, PIXELS[24]))


def test_a_level_with_a_role_holds_no_copies(tmp_path):
    for i in ROWS:
        path = tmp_path / "d" / USERS[i] / ("image", "text")[i % 2] / "1.png"
        layouts.put(path, helpers.encoded(PIXELS[i]))
    assert released(tmp_path / "d", layout="{user}/{label}").class_names == ["image", "text"]


def test_the_quickstart_and_the_tutorial_need_no_flag(tmp_path):
    how = resolve(fedjax_dp.load_config("quickstart")).data
    digits = federate(load_store(how), how)
    require_releasable(digits, how)
    assert digits.classes_declared
    for i in ROWS:
        place = f"{'test' if i > 19 else 'train'}/{USERS[i]}/{LABELS[i]}/{i}.jpg"
        photo = np.full((300 + i, 400, 3), 100, np.uint8)
        layouts.put(tmp_path / "photos" / place, helpers.encoded(photo, "JPEG"))
    assert released(tmp_path / "photos").splits["train"].num_clients == 10
