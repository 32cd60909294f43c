"""Tables in other encodings, with punctuation in their classes, or about something else."""

import json

import numpy as np
import pytest

import helpers
from fedjax_dp import InputError
from fedjax_dp.data.reading import csv_row
from layouts import put
from numbered_images import LABELS, ROWS, USERS, in_folders, labels, listing, warnings, write_table


@pytest.mark.parametrize("name", ["a.csv", "meta/a.tsv", "a.jsonl", "meta/index.txt"])
@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1251", "кошка"), ("cp1250", "żółw"), ("shift_jis", "ねこ"), ("gbk", "麻雀")],
)
def test_an_encoding_is_named_and_not_guessed(tmp_path, name, encoding, word):
    names = ["owl", "owl", word] * 4
    path = listing(tmp_path / "d" / name, label=names)
    text = path.read_text().replace(json.dumps(word), f'"{word}"')
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    line = 3 if name == "a.jsonl" else 4
    with pytest.raises(InputError, match=rf"{name}, line {line} .*--config\.data\.encoding"):
        helpers.store_at(tmp_path / "d")
    assert labels(helpers.store_at(tmp_path / "d", encoding=encoding)) == names


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_list_in_utf_16_is_not_passed_over(tmp_path, encoding):
    root = in_folders(tmp_path / "d", "{bird}/{i}.png")
    put(root / "test.txt", "wren/8.png\nkite/9.png\n".encode(encoding))
    with pytest.raises(InputError, match=r"test\.txt, line 1 is not utf-8"):
        helpers.store_at(root)
    assert helpers.store_at(root, encoding=encoding).splits["test"].x.shape[0] == 2


def test_prose_needs_no_encoding_and_an_encoding_must_exist(tmp_path):
    path = listing(tmp_path / "d/a.csv", label=LABELS)
    put(tmp_path / "d/README.txt", "© José".encode("cp1252"))
    assert labels(helpers.store_at(tmp_path / "d")) == LABELS
    with pytest.raises(InputError, match="no encoding 'ansi'"):
        helpers.store_at(path, encoding="ansi")


@pytest.mark.parametrize(
    "classes",
    [
        ["Pepper,_bell___healthy", "Pepper,_bell___spot", "Corn___rust"],
        ["tench, Tinca tinca", "kite", "owl"],
        ["Carcinoma", "Carcinoma, squamous", "Nevus"],
        ["Apple, scab", "Apple, sound", "Pear, scab", "Pear, sound"],
        ["Nevus; benign", "Melanoma; in situ"],
        ["Melanoma", "Melanoma, in situ", "Carcinoma", "Carcinoma, in situ"],
        ["Melanoma", "Melanoma; in situ", "Carcinoma", "Carcinoma; in situ"],
        ["0", "0,5", "1", "1,5", "2", "5"],
    ],
)
def test_punctuation_in_a_class_is_asked_about(tmp_path, classes):
    names = (classes * 6)[:12]
    path = listing(tmp_path / "a.csv", label=names)
    with pytest.raises(InputError, match=r"label_separators='\|'\n.*multi_label=true"):
        helpers.store_at(path)
    for answer in ({"separators": "|"}, {"classes": csv_row(classes)}):
        assert labels(helpers.store_at(path, **answer)) == names
    assert helpers.store_at(path, multi_label=True).labels.multi_label


@pytest.mark.parametrize("cells", [["a,b", "a", "b"], ["a;b", "b;c", "a;c"], ["a|b", "c", "c"]])
def test_labels_that_mix_freely_are_split(tmp_path, cells):
    found = labels(helpers.store_at(listing(tmp_path / "a.csv", label=cells * 4)))
    assert found == [list(cell[::2]) for cell in cells] * 4


def test_a_name_with_a_comma_in_label_values(tmp_path):
    path = listing(tmp_path / "a.csv", label=["tit, blue", "owl"] * 6)
    assert labels(helpers.store_at(path, label_values='"tit, blue=tit"')) == ["tit", "owl"] * 6


@pytest.mark.parametrize(
    "box",
    [
        {"Bbox [x": [*ROWS], "y": [3, 4] * 6},
        {"x_min": [*ROWS], "y": [3, 4] * 6},
        {"y": [3.5, 4.25] * 6},
    ],
)
def test_a_box_s_y_is_no_label(tmp_path, box):
    with pytest.raises(InputError, match="looks like a coordinate"):
        helpers.store_at(listing(tmp_path / "a.csv", **box))


@pytest.mark.parametrize("name", ["y", "label"])
def test_a_list_of_boxes_does_not_displace_the_table_of_findings(tmp_path, name):
    listing(tmp_path / "d/entries.csv", column="Image Index", **{"Finding Labels": LABELS})
    listing(tmp_path / "d/boxes.csv", range(6), "image_id", **{name: [3, 4] * 6})
    with pytest.raises(InputError, match=r"boxes\.csv, .*entries\.csv\. Name the one"):
        helpers.store_at(tmp_path / "d")
    assert labels(helpers.store_at(tmp_path / "d", label="Finding Labels")) == LABELS


@pytest.mark.parametrize(
    ("name", "column", "settings"),
    [("metadata", "tumor", {}), ("info", "diagnosis", {}), ("info", "tumor", {"label": "tumor"})],
)
def test_a_table_without_file_names(tmp_path, name, column, settings):
    root = in_folders(tmp_path / "d", "{user}/patch_{i}.png")
    write_table(root / f"{name}.csv", {"who": USERS, column: [0, 1] * 6})
    with pytest.raises(InputError, match=rf"{name}\.csv has no column of file names"):
        helpers.store_at(root, **settings)
    assert labels(helpers.store_at(root, layout="{label}")) == USERS


def test_a_table_of_the_classes_leaves_the_folders_to_be_read(tmp_path):
    root = in_folders(tmp_path / "d", "{bird}/{i}.png")
    write_table(root / "classes.csv", {"class": LABELS[:3], "grams": [900, 400, 9]})
    store = helpers.store_at(root)
    assert labels(store) == LABELS and "classes.csv" in warnings(store)


def test_file_names_in_place_of_arrays(tmp_path):
    names = ["1.jpg", "2.jpg"]
    leaf = json.dumps({"user_data": {"ann": {"x": names, "y": [0, 1]}}})
    arrays = {"train_x": np.array(names), "train_y": np.arange(2)}
    paths = put(tmp_path / "a.json", leaf.encode()), helpers.save_npz(tmp_path / "a.npz", arrays)
    for path in paths:
        with pytest.raises(InputError, match=r"holds text, such as '1\.jpg'.*manifest"):
            helpers.store_at(path)
