"""Seeded damage to every format. It is refused, or it changes no more than the rows it hit."""

import collections
import io
import json
import lzma
import shutil
import tarfile
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import helpers
import layouts
from fedjax_dp import InputError, files
from fedjax_dp.data import images
from fedjax_dp.ingest import archives


def npz(root):
    return helpers.save_npz(layouts.put(root / "a.npz", b""), helpers.image_arrays())


def json_lines(root):
    header, *rows = layouts.manifest_rows(root)
    lines = (json.dumps(dict(zip(header, row, strict=True))) for row in rows)
    return layouts.put(root / "metadata.jsonl", "\n".join(lines).encode())


def leaf(root):
    data = {user: {"x": [[0.5, 1], [2, 3]], "y": [0, 1]} for user in "ab"}
    return layouts.put(root / "a.json", json.dumps({"users": [*data], "user_data": data}).encode())


def read(path, cache):
    """Each example as (split, input, labels, user), or None if the data is refused."""
    shutil.rmtree(cache, ignore_errors=True)
    try:
        store = helpers.store_at(path)
    except InputError:
        assert not list(cache.glob("data/*/"))
        return None
    names, examples = np.array(store.labels.names), collections.Counter()
    for name, split in store.splits.items():
        rows = np.arange(split.x.shape[0])
        users = [None] * len(rows) if split.client is None else split.user_ids[split.client]
        for x, y, user in zip(split.x[rows], split.y[rows], users, strict=True):
            labels = tuple(names[y > 0]) if y.ndim else (names[y],)
            examples[name, x.tobytes(), labels, user] += 1
    return examples


def parquet_with_checksums(write):
    def written(root):
        for path in write(root).rglob("*.parquet"):
            pq.write_table(pq.read_table(path), path, write_page_checksum=True)
        return root

    return written


# `reach` is the number of examples that 40 bytes can touch. It is 0 in a format with checksums.
@pytest.mark.parametrize(
    ("write", "pattern", "reach"),
    [
        (npz, "*.npz", 0),
        (parquet_with_checksums(layouts.parquet), "*.parquet", 0),
        (parquet_with_checksums(layouts.flair_parquet), "*/train*", 0),
        (layouts.manifest, "*.csv", 2),
        (json_lines, "*.jsonl", 2),
        (leaf, "*.json", 2),
        (layouts.folders, "*/*/*/1003.png", 0),
        (layouts.tff_sqlite, "*.sqlite", 2),
        (layouts.tff_lzma, "*.lzma", 0),
        (layouts.tff_hdf5, "*_train.h5", 2),
        (layouts.tff_archive, "*.bz2", 0),
        (layouts.flair_raw, "*.json", 2),
        (layouts.flair_raw, "*/1003.jpg", 1),
        (layouts.flair_archives, "*-01.tar.gz", 0),
        (layouts.flair_hdf5, "*.hdf5", 2),
        (layouts.flair_pfl, "*.hdf5", 2),
    ],
)
def test_damaged_bytes(tmp_path, cache, write, pattern, reach):
    path = write(tmp_path / "data")
    (victim,) = (tmp_path / "data").glob(pattern)
    whole, expected = victim.read_bytes(), read(path, cache)
    for case, content in enumerate(helpers.damaged(whole)):
        victim.write_bytes(content)
        if (examples := read(path, cache)) is None:
            continue
        lost = 0  # A table in text that was cut is a shorter table.
        if victim.suffix in (".csv", ".jsonl") and whole.startswith(content):
            lost = whole.count(b"\n", len(content))
        assert (examples - expected).total() <= reach, case
        assert (expected - examples).total() <= reach + lost, case


@pytest.mark.parametrize("write", [layouts.flair_raw, leaf])
def test_wrong_values_in_json(tmp_path, cache, write):
    write(tmp_path / "data")
    (path,) = (tmp_path / "data").glob("*.json")
    expected = read(path, cache)
    for value in helpers.with_wrong_values(json.loads(path.read_bytes())):
        path.write_text(json.dumps(value))
        examples = read(path, cache)
        assert (
            examples is None or (examples - expected).total() == (expected - examples).total() < 2
        )
    path.write_text("[" * 100_000)
    assert read(path, cache) is None


def test_archives_that_expand_too_far_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED", 2**20)
    bomb = layouts.put(tmp_path / "a.sqlite.lzma", lzma.compress(bytes(2**22), preset=0))
    many = layouts.tar(tmp_path / "a.tar.bz2", {f"{i}": bytes(2**18) for i in range(9)}, "w:bz2")
    named = layouts.tar(tmp_path / "c.tar.bz2", {"x" * 2**22: b""}, "w:bz2")  # In a header.
    for path in (bomb, many, named):
        with pytest.raises(InputError, match="over 500 times its size"):
            helpers.store_at(path)

    header = tarfile.TarInfo("train.h5")
    header.size = files.MAX_UNPACKED_BYTES + 1
    with pytest.raises(InputError, match="unpacks to over 16 GiB"):
        helpers.store_at(layouts.put(tmp_path / "b.tar.bz2", header.tobuf(tarfile.GNU_FORMAT)))


def test_small_files_that_declare_huge_arrays_are_refused(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "train.h5", "w") as file:
        file.create_dataset("examples/a/pixels", (10**9, 28, 28), "f4", chunks=(1, 28, 28))
    with pytest.raises(InputError, match="The most is 2 GiB"):
        helpers.store_at(tmp_path / "train.h5")

    header = io.BytesIO()
    shape = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**6)}
    np.lib.format.write_array_header_1_0(header, shape)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("train_x.npy", header.getvalue())
    with pytest.raises(InputError, match=r"a\.npz is not a complete"):
        helpers.store_at(tmp_path / "a.npz")

    monkeypatch.setattr(images, "MAX_FILE_BYTES", 2**20)
    pq.write_table(pa.table({"x": [np.zeros(2**19)], "y": [0]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="rows of over 1 MiB"):
        helpers.store_at(tmp_path / "a.parquet")


def test_no_path_in_an_archive_leaves_its_folder(tmp_path, cache):
    good = layouts.tff_hdf5(tmp_path / "h5")
    train, test = (next(good.glob(f"*{s}.h5")).read_bytes() for s in ("train", "test"))
    with tarfile.open(layouts.put(tmp_path / "in/a.tar.bz2", b""), "w:bz2") as archive:
        link = tarfile.TarInfo("train.h5")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "linked.h5")
        archive.addfile(link)
        for name, content in (("../../../../train.h5", train), (f"{tmp_path}/test.h5", test)):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    assert read(tmp_path / "in/a.tar.bz2", cache)
    assert {path.parent for path in tmp_path.rglob("*.h5")} == {good}


def test_a_store_with_wrong_values_is_converted_again(tmp_path, cache):
    path = layouts.flair_raw(tmp_path / "data")
    expected = helpers.content(helpers.store_at(path))
    (meta,) = cache.glob("data/*/meta.json")
    whole = meta.read_bytes()
    for value in helpers.with_wrong_values(json.loads(whole)):
        meta.write_text(json.dumps(value))
        assert helpers.content(helpers.store_at(path)) == expected
        assert meta.read_bytes() == whole
