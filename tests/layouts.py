"""Writes small synthetic data sets in the real layouts. Each function returns a `data.path`."""

import contextlib
import csv
import io
import json
import lzma
import sqlite3
import struct
import tarfile
import zlib
from typing import NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from helpers import encoded

COLOURS = ("blue", "green", "red")


class Example(NamedTuple):
    split: str
    user: str
    name: str
    pixels: np.ndarray
    label: int


def examples(side=8, users=6, splits=("train", "test"), grey=False):
    """Two per user, sorted by split, user and label. The label shows in the colour."""
    rng, found = np.random.default_rng(0), []
    for split in splits:
        for user in range(users if split == "train" else 2):
            for label in sorted([user % 3, (user + 1) % 3]):
                if grey:
                    pixels = 100 * label + rng.integers(0, 20, (side, side))
                else:
                    pixels = 200 * np.eye(3)[2 - label] + rng.integers(0, 20, (side, side, 3))
                name = str(1000 + len(found))
                found.append(Example(split, f"{user:03}", name, pixels.astype(np.uint8), label))
    return found


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def tar(path, members, mode="w:gz"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def tiff(values, tags=(), deflated=False):
    """A TIFF in the type and byte order of `values`, most of which Pillow cannot write."""
    order = ">" if values.dtype.byteorder == ">" else "<"
    data = zlib.compress(values.tobytes()) if deflated else values.tobytes()
    height, width, bands = np.atleast_3d(values).shape
    entries = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflated else 1, 262: 1}
    entries |= {273: 8, 277: bands, 279: len(data), 339: "uif".index(values.dtype.kind) + 1}
    rows = [
        struct.pack(order + ("HHII" if tag == 279 else "HHIH2x"), tag, 3 + (tag == 279), 1, value)
        for tag, value in sorted((entries | dict(tags)).items())
    ]
    head = (b"MM" if order == ">" else b"II") + struct.pack(order + "HI", 42, 8 + len(data))
    return head + data + struct.pack(order + "H", len(rows)) + b"".join(rows) + bytes(4)


def folders(root):
    for e in examples():
        put(root / e.split / e.user / COLOURS[e.label] / f"{e.name}.png", encoded(e.pixels))
    return root


def manifest_rows(root):
    rows = [["path", "label", "client", "split"]]
    for e in examples():
        put(root / "my photos" / f"café {e.name}.png", encoded(e.pixels))
        rows.append([f"my photos/café {e.name}.png", COLOURS[e.label], e.user, e.split])
    return rows


def csv_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def manifest(root):
    return put(root / "index.csv", csv_text(manifest_rows(root)).encode())


def parquet(root):
    columns = {
        "image": [{"bytes": encoded(e.pixels), "path": None} for e in examples()],
        "character": [COLOURS[e.label] for e in examples()],
        "writer_id": [e.user for e in examples()],
        "split": [e.split for e in examples()],
    }
    pq.write_table(pa.table(columns), put(root / "all.parquet", b""))
    return root


# TensorFlow Federated


def tff_examples(name):
    return examples(32) if name == "cifar100" else examples(28, grey=True)


def tff_features(name, e):
    if name == "cifar100":
        return {"image": e.pixels, "label": e.label, "coarse_label": e.label // 2}
    return {"pixels": np.float32(e.pixels / 255), "label": e.label}


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def tf_example(features):
    """The protocol buffer's wire format, written by hand."""
    entries = b""
    for key, array in features.items():
        values = np.ravel(array).tolist()
        if isinstance(values[0], float):
            feature = field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
        else:
            feature = field(3, field(1, b"".join(map(varint, values))))
        entries += field(1, field(1, key.encode()) + field(2, feature))
    return field(1, entries)


def tff_sqlite(root, name="cifar100"):
    path = put(root / f"{name}.sqlite", b"")
    prefixes = [""] if name == "cifar100" else ["digits_only_", "all_"]
    rows = [
        (prefix + e.split, e.user, tf_example(tff_features(name, e)))
        for prefix in prefixes
        for e in tff_examples(name)
    ]
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(
            "CREATE TABLE examples (split_name TEXT, client_id TEXT, serialized_example_proto BLOB)"
        )
        connection.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
    return path


def tff_lzma(root, name="cifar100"):
    return put(root / f"{name}.sqlite.lzma", lzma.compress(tff_sqlite(root, name).read_bytes()))


def tff_hdf5(root, name="cifar100"):
    for split in ("train", "test"):
        with h5py.File(put(root / f"fed_{name}_{split}.h5", b""), "w") as file:
            own = [e for e in tff_examples(name) if e.split == split]
            for user in {e.user for e in own}:
                rows = [tff_features(name, e) for e in own if e.user == user]
                for key in rows[0]:
                    file[f"examples/{user}/{key}"] = np.array([row[key] for row in rows])
    return root


def tff_archive(root, name="cifar100"):
    members = {f"../../{p.name}": p.read_bytes() for p in tff_hdf5(root / "h5", name).iterdir()}
    return tar(root / f"fed_{name}.tar.bz2", members, "w:bz2")


# FLAIR


def flair_items():
    """(example, entry of labels_and_metadata.json). One fine label is in the test split only."""
    return [
        (
            e,
            {
                "user_id": f"{e.split}{e.user}@N00",
                "image_id": e.name,
                "partition": e.split,
                "labels": ["plant", COLOURS[e.label]][e.label == 2 :],
                "fine_grained_labels": [f"kind {e.label}"] + ["axe"] * (e.split == "test"),
            },
        )
        for e in examples(16, splits=("train", "val", "test"))
    ]


def flair_metadata(root):
    return put(
        root / "labels_and_metadata.json", json.dumps([i for _, i in flair_items()]).encode()
    )


def flair_jpegs():
    return {f"small_images/{e.name}.jpg": encoded(e.pixels, "JPEG") for e, _ in flair_items()}


def flair_raw(root):
    for name, content in flair_jpegs().items():
        put(root / name, content)
    return flair_metadata(root).parent


def flair_archives(root):
    jpegs = list(flair_jpegs().items())
    tar(root / "small_images-00.tar.gz", dict(jpegs[:9]))
    tar(root / "small_images-01.tar.gz", dict(jpegs[9:]))
    return flair_metadata(root).parent


def flair_parquet(root):
    for split in ("train", "val", "test"):
        rows = [
            item | {"image_id": int(e.name), "image": {"bytes": encoded(e.pixels, "JPEG")}}
            for e, item in flair_items()
            if e.split == split
        ]
        path = put(root / f"data/{split}-00000-of-00001.parquet", b"")
        pq.write_table(pa.Table.from_pylist(rows), path)
    return root


def flair_hdf5(root, pfl=False, grouped=True):
    items, path = flair_items(), put(root / "flair.hdf5", b"")
    with h5py.File(path, "w") as file:
        for kind in ("labels", "fine_grained_labels"):
            every = [name for _, item in items for name in item[kind]]
            index = {name: i for i, name in enumerate(sorted(set(every)))}
            table = index if pfl and grouped else {name: every.count(name) for name in every}
            file[f"metadata/{kind[:-1]}_{'mapping' if pfl else 'counter'}"] = json.dumps(table)
            for key in dict.fromkeys(
                item["user_id" if grouped else "image_id"] for _, item in items
            ):
                own = [(e, item) for e, item in items if key in (item["user_id"], item["image_id"])]
                group = file.require_group(f"{own[0][0].split}/{key}")
                joined = np.array(["|".join(item[kind]) for _, item in own], "S")
                if pfl and grouped:
                    pairs = [(r, index[name]) for r, (_, i) in enumerate(own) for name in i[kind]]
                    group[f"{kind}_row"], group[f"{kind}_col"] = np.uint16(pairs).T
                else:
                    group[kind] = joined if grouped else joined[0]
                if kind == "labels" and grouped:
                    group["images"] = np.array([e.pixels for e, _ in own])
                elif kind == "labels":
                    group["image"], group["user_id"] = own[0][0].pixels, own[0][1]["user_id"]
    return path


def flair_pfl(root):
    return flair_hdf5(root, pfl=True)


def flair_ungrouped(root):
    return flair_hdf5(root, pfl=True, grouped=False)


# tensorflow-datasets


def tfds_builder(as_arrays=False):
    """A real builder, which registers itself under its class's name."""
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True

    def info(self):
        features = {
            "photo": tfds.features.Image(),
            "colour": tfds.features.ClassLabel(names=COLOURS),
            "dark": tfds.features.Tensor(shape=(3,), dtype=np.int64),
            "user_id": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def generate(self, split):
        for e in examples():
            if e.split == split:
                photo = e.pixels if as_arrays else io.BytesIO(encoded(e.pixels))
                yield (
                    e.name,
                    {
                        "photo": photo,
                        "colour": e.label,
                        "dark": np.int64(e.pixels[0, 0] < 100),
                        "user_id": e.user,
                    },
                )

    members = {
        "__module__": __name__,
        "VERSION": tfds.core.Version("1.0.0"),
        "_info": info,
        "_generate_examples": generate,
        "_split_generators": lambda self, _: {s: generate(self, s) for s in ("train", "test")},
    }
    name = "ArrayColours" if as_arrays else "Colours"
    return type(name, (tfds.core.GeneratorBasedBuilder,), members)


def tfds_prepared(root, file_format="array_record"):
    import tensorflow_datasets as tfds

    with tfds.core.registered.skip_registration():
        builder = tfds_builder()(data_dir=root, file_format=file_format)
    builder.download_and_prepare()
    return builder.data_dir
