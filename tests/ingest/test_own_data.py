"""Image folders, CSV manifests and TFDS, as people really save them."""

import unicodedata

import numpy as np
import pytest
from PIL import Image

import helpers
import layouts
from fedjax_dp import InputError
from layouts import csv_text, put


@pytest.fixture
def clean(tmp_path):
    return helpers.content(helpers.store_at(layouts.parquet(tmp_path / "clean")))


def test_folders_with_stray_files_and_other_formats(tmp_path, clean, capsys):
    root = layouts.folders(tmp_path / "data")
    for stray in (".DS_Store", "train/000/Thumbs.db", "__MACOSX/train/a.png", "test/._1.png"):
        put(root / stray, b"junk")
    put(root / "notes.csv", b"a,b\n1,2")
    for path, suffix in zip(sorted(root.glob("train/*/*/*.png")), (".BMP", ".tiff"), strict=False):
        Image.open(path).convert("RGBA").save(path.with_suffix(suffix))
        path.unlink()
    (root / "test").rename(root / "Testing")
    (root / "train").rename(root / "training_set")
    assert helpers.content(helpers.store_at(root)) == clean
    warning = capsys.readouterr().err
    assert "notes.csv" in warning
    assert "Thumbs" not in warning


def test_folders_without_users_or_splits(tmp_path):
    for e in layouts.examples():
        put(
            tmp_path / "data" / ("007", "7", "train")[e.label] / f"{e.name}.png",
            helpers.encoded(e.pixels),
        )
    store = helpers.store_at(tmp_path / "data")
    assert (list(store.splits), store.labels.names) == (["train"], ["007", "7", "train"])
    assert store.splits["train"].client is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train/000/red/bad.jpg", b"not an image", "bad.jpg: it is not an image"),
        ("train/000/red/phone.heic", b"....ftypheic", "phone.heic: it is HEIC.*Convert"),
        ("train/red/lost.png", None, "lost.png is out of place"),
        ("extra/000/red/a.png", None, "the split 'extra'"),
        ("test/000/purple/new.png", None, "label 'purple' .*new.png"),
    ],
)
def test_bad_folders_name_the_file(tmp_path, name, content, message):
    root = layouts.folders(tmp_path / "data")
    put(root / name, content or helpers.encoded(np.zeros((8, 8, 3), np.uint8)))
    with pytest.raises(InputError, match=message):
        helpers.dataset_at(root)


def test_a_data_file_among_images_is_not_taken_silently(tmp_path, capsys):
    root = layouts.folders(tmp_path / "data")
    with pytest.raises(InputError, match="there is no 'coarse_label' column"):
        helpers.store_at(root, label="coarse_label")
    helpers.save_npz(root / "old.npz", helpers.image_arrays())
    helpers.store_at(root)
    assert "old.npz, so these are not used" in capsys.readouterr().err


def test_a_link_that_loops_is_refused(tmp_path):
    root = layouts.folders(tmp_path / "data")
    (root / "train/again").symlink_to(root)
    with pytest.raises(InputError, match="links back"):
        helpers.store_at(root)


MANIFESTS = {
    "clean": lambda rows: csv_text(rows).encode(),
    "excel": lambda rows: csv_text(rows, delimiter=";", lineterminator="\r\n").encode("utf-8-sig"),
    "cp1252": lambda rows: csv_text(rows, lineterminator="\r").encode("cp1252"),
    "utf-16": lambda rows: csv_text(rows, delimiter="\t").encode("utf-16"),
    "utf-32": lambda rows: ("\ufeff" + csv_text(rows)).encode("utf-32-be"),
    "header": lambda rows: csv_text([[" PATH", "Label ", "User ID", "Split"], *rows[1:]]).encode(),
    "title": lambda rows: ('Our "photos, 2026\n\n' + csv_text(rows)).encode(),
    "blanks": lambda rows: csv_text([*rows[:3], [], [""] * 4, *rows[3:], []]).encode(),
    "columns": lambda rows: csv_text([["", *row[::-1], "a, b"] for row in rows]).encode(),
    "spaces": lambda rows: csv_text(rows, quoting=1).replace('","', '", "').encode(),
    "windows": lambda rows: csv_text(rows).replace("/", "\\").encode(),
    "macos": lambda rows: unicodedata.normalize("NFD", csv_text(rows)).encode(),
    "joined": lambda rows: (csv_text(rows[:5]) + csv_text([rows[0], *rows[5:]])).encode(),
}


@pytest.mark.parametrize("variant", MANIFESTS)
def test_manifests_as_people_save_them(tmp_path, clean, variant):
    root = tmp_path / "data"
    path = put(root / "index.csv", MANIFESTS[variant](layouts.manifest_rows(root)))
    encoding = variant if variant in ("cp1252", "utf-16", "utf-32") else "utf-8"
    assert helpers.content(helpers.store_at(path, encoding=encoding)) == clean


def test_text_in_no_known_encoding_is_not_guessed_at(tmp_path):
    with pytest.raises(InputError, match="line 2 is not utf-8 text"):
        helpers.store_at(put(tmp_path / "a.csv", "path,label\na.png,猫、犬".encode("shift-jis")))
    with pytest.raises(InputError, match="needs a header row"):
        helpers.store_at(put(tmp_path / "a.csv", b""))


def test_a_folder_finds_its_manifest_and_notices_a_changed_image(tmp_path, clean):
    root = layouts.manifest(tmp_path / "data").parent
    assert helpers.content(helpers.store_at(root)) == clean
    put(root / "my photos/café 1000.png", helpers.encoded(np.zeros((8, 8, 3), np.uint8)))
    assert helpers.content(helpers.store_at(root)) != clean


def with_cells(root, column, cells):
    rows = layouts.manifest_rows(root)
    for row, cell in zip(rows[1:], cells, strict=False):
        row[column] = cell
    return put(root / "index.csv", csv_text(rows).encode())


@pytest.mark.parametrize("cell", ["red|blue", "blue; red", "red,blue", "['red', 'blue']"])
def test_several_labels_in_a_cell(tmp_path, cell):
    store = helpers.store_at(with_cells(tmp_path / "data", 1, [cell, "", "green"]))
    assert store.labels.names == list(layouts.COLOURS)
    assert store.splits["train"].y[np.arange(3)].tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


def test_multi_hot_cells_blank_test_ids_and_a_user_column_named_partition(tmp_path):
    rows = layouts.manifest_rows(tmp_path / "data")
    rows[0][2] = "partition"
    for row in rows[1:]:
        row[1:3] = f"[1, 0, {int(row[1] == 'red')}]", row[2] if row[3] == "train" else ""
    store = helpers.store_at(
        put(tmp_path / "data/a.csv", csv_text(rows).encode()), client="partition"
    )
    assert store.splits["train"].y[np.array([0, 3])].tolist() == [[1, 0, 0], [1, 0, 1]]
    assert (store.splits["train"].client.max(), store.splits["test"].client) == (5, None)


def test_an_unclosed_quote_in_an_unused_column_cannot_swallow_rows(tmp_path):
    text = csv_text([[*row, "note"] for row in layouts.manifest_rows(tmp_path / "data")])
    path = put(tmp_path / "data/a.csv", text.replace("train,note", 'train,"blurry', 1).encode())
    with pytest.raises(InputError, match="line 2: a cell takes in later rows"):
        helpers.store_at(path)


def test_ids_and_labels_stay_text(tmp_path):
    texts = ["7", "007", "7.5", "NA", "null", "1e3", "tench, Tinca tinca"]
    labels = helpers.store_at(with_cells(tmp_path / "a", 1, texts), separators="|").labels
    assert (set(labels.names), labels.multi_label) == ({*texts, *layouts.COLOURS}, False)
    users = helpers.store_at(with_cells(tmp_path / "b", 2, texts)).splits["train"].client
    assert users[:7].tolist() == list(range(7))


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (0, "gone.png", "line 2: there is no file 'gone.png'"),
        (0, "index.csv", "line 2 .*not an image"),
        (1, "", "line 2 .*label is missing"),
        (2, "", "line 2 .*user id is missing"),
        (2, "\x1b[32m000", "line 2 .*control character"),
        (3, "holdout", "line 2: the split 'holdout'"),
    ],
)
def test_bad_rows_are_named(tmp_path, column, cell, message):
    with pytest.raises(InputError, match=message):
        helpers.store_at(with_cells(tmp_path / "data", column, [cell]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",blue,", ",blue,red,", "line 2 has 5 cells"),
        (",blue,", ',"blue,', "unclosed quote"),
        ("client,", "label,", "'label' cannot be the label, since it holds two columns"),
        ("label,", "kind,", "data.label_column"),
    ],
)
def test_broken_manifests(tmp_path, old, new, message):
    path = layouts.manifest(tmp_path / "data")
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        helpers.store_at(path)


def assert_holds_the_examples(store):
    """In any order, since TFDS shuffles."""
    assert store.labels.names == list(layouts.COLOURS)
    train = store.splits["train"]
    own = {e.pixels.tobytes(): e for e in layouts.examples() if e.split == "train"}
    found = [own.pop(pixels.tobytes()) for pixels in train.x]
    assert not own
    assert train.y.tolist() == [e.label for e in found]
    assert len({(user, e.user) for user, e in zip(train.client, found, strict=True)}) == 6


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_prepared_tfds_data(tmp_path, file_format):
    assert_holds_the_examples(
        helpers.store_at(layouts.tfds_prepared(tmp_path / "tfds", file_format))
    )


def test_multi_hot_tensors_in_tfds(tmp_path):
    store = helpers.store_at(layouts.tfds_prepared(tmp_path / "tfds"), label="dark")
    assert (store.labels.names, store.labels.multi_label) == (["0", "1", "2"], True)
    train = store.splits["train"]
    np.testing.assert_array_equal(train.y[np.arange(12)], train.x[:, 0, 0] < 100)


def test_tfds_builders_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    layouts.tfds_builder()
    assert_holds_the_examples(helpers.store_at("tfds:colours"))
    layouts.tfds_builder(as_arrays=True)
    with pytest.raises(InputError, match="needs TensorFlow"):
        helpers.store_at("tfds:array_colours")
