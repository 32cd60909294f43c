"""The data sets of `data.name`, whose schemas are fixed, so that they need no table.

They are FLAIR (Song et al. 2022), raw or as HDF5; federated CIFAR-100 and EMNIST as TensorFlow
Federated (TFF) ships them, in SQLite or older HDF5; and scikit-learn's digits.
"""

import contextlib
import itertools
import json
import sqlite3
import string
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import h5py
import numpy as np

from fedjax_dp import placeholders
from fedjax_dp.aliases import Json
from fedjax_dp.data import images, rgb
from fedjax_dp.data.rgb import Window
from fedjax_dp.data.spelling import split_named
from fedjax_dp.errors import InputError, explained, some
from fedjax_dp.ingest import archives
from fedjax_dp.ingest.examples import Example, Source
from fedjax_dp.ingest.image_files import stem
from fedjax_dp.ingest.names import require_split, split_in
from fedjax_dp.ingest.reading import COLUMN_SETTINGS, Reading
from fedjax_dp.ingest.table import rows_of

FLAIR_LIST = "labels_and_metadata.json"
_TFF = "https://storage.googleapis.com/tff-datasets-public"
_FLAIR = "https://docs-assets.developer.apple.com/ml-research/datasets/flair"
_CIFAR100_SHA256 = "23d3916c9caa33395737ee560cc7cb77bbd05fc7b73647ee7be3a7e764172939"
# URL -> SHA-256, where one is published.
DOWNLOADS = {
    "cifar100": {f"{_TFF}/cifar100.sqlite.lzma": _CIFAR100_SHA256},
    "emnist": {f"{_TFF}/emnist_all.sqlite.lzma": ""},
    "flair": {f"{_FLAIR}/labels/{FLAIR_LIST}": ""}
    | {f"{_FLAIR}/images/small/small_images-{i:02}.tar.gz": "" for i in range(43)},
}
_CIFAR100 = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
    butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch
    crab crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo
    keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain
    mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain
    plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk
    skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone
    television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""
_EMNIST = string.digits + string.ascii_uppercase + string.ascii_lowercase
_KEYS = ("image", "pixels", "label", "coarse_label")
_WANTED = "FROM examples WHERE split_name NOT LIKE 'digits_only%'"  # Those are duplicates.
_FLAIR_LABELS = ("labels", "fine_grained_labels")
_Names = dict[int, str]  # The classes by their indices.


def digits(reading: Reading) -> Source:
    """Reads scikit-learn's 1,797 digits (Alpaydin and Kaynak 1998). Every fifth is for testing."""
    from sklearn.datasets import load_digits  # Slow to import, and needed only once.

    reading.refuse_table_settings("digits", *COLUMN_SETTINGS)
    reading.note(format="scikit-learn's images", label="the digit", split="every fifth for testing")
    loaded = load_digits()
    x, y = rgb.to_uint8(loaded.images[..., None], Window(0, 16)), loaded.target.tolist()
    splits = ("train" if row % 5 else "test" for row in range(len(y)))
    return Source("digits", map(Example, splits, x, y, map(rows_of("digits"), range(len(y)))))


def read_flair(paths: list[Path], reading: Reading) -> Source:
    """Reads the JPEGs beside the list, or those in its small_images-NN.tar.gz archives.

    The classes are the sorted names in all splits.
    """
    (metadata,) = paths
    field = _label_field(metadata, reading)

    def without_pixels(item: Json) -> Example:  # Saves memory, since there are 429,078 items.
        split = require_split(item["partition"], f"{metadata}, image {item['image_id']}")
        names, user = [*map(sys.intern, item[field])], sys.intern(item["user_id"])
        return Example(split, b"", names, f"{item['image_id']}.jpg", user)

    damage = (InputError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
    with explained(f"{metadata} is not FLAIR's list of images", *damage, cause=repr):
        listed = json.loads(metadata.read_bytes(), object_hook=without_pixels)
        photos = {photo.where: photo for photo in listed}
    if len(photos) < len(listed):
        raise InputError(f"{metadata} lists {len(listed) - len(photos)} images twice.")
    reading.classes_from_rows = True
    names = sorted({name for photo in listed for name in photo.y})
    return Source(str(metadata), _with_jpegs(metadata, photos, reading), names, len(listed))


def _with_jpegs(metadata: Path, photos: dict[str, Example], reading: Reading) -> Iterator[Example]:
    loose = {f"{stem(path)}.jpg": path for path in reading.index.images}
    packed = [Path(path) for path in reading.index.files or () if path.endswith(".tar.gz")]
    unlisted = [name for name in loose if name not in photos]
    if packed or photos.keys() <= loose.keys():  # Otherwise some are missing: read none.
        for name in [name for name in photos if name in loose]:
            content = images.read_file(Path(loose[name]))
            yield photos.pop(name)._replace(x=content, where=loose[name])
    for archive in itertools.takewhile(lambda _: photos, packed):
        placeholders.refuse(archive)
        for name, stream in archives.tar_files(archive):
            if name in photos:
                content = archives.read_member(stream, archive, images.MAX_FILE_BYTES)
                yield photos.pop(name)._replace(x=content, where=f"{archive}, {name}")
            elif name not in loose:
                unlisted.append(name)
    if missing := [name for name in photos if name not in loose]:
        raise InputError(f"{metadata} lists {some(missing)}, which are in no folder or archive.")
    if unlisted:
        reading.leave_out(some(unlisted), f"{metadata} does not list them")


def is_flair_hdf5(path: Path) -> bool:
    with archives.open_hdf5(path) as file:
        return "metadata" in file and any(map(split_named, file))


def read_flair_hdf5(paths: list[Path], reading: Reading) -> Source:
    (path,) = paths
    field = _label_field(path, reading)
    with archives.open_hdf5(path) as file:
        kind = field.removesuffix("s")
        key = f"{kind}_counter" if f"{kind}_counter" in file["metadata"] else f"{kind}_mapping"
        table = dict(json.loads(archives.bounded(file["metadata"][key])[()]))
        # The values are counts, except in pfl's grouped layout, where they are the class indices.
        by_index = {index: name for name, index in table.items()}
    return Source(str(path), _flair_hdf5_examples(path, field, by_index), sorted(table))


def _flair_hdf5_examples(path: Path, field: str, by_index: _Names) -> Iterator[Example]:
    with archives.open_hdf5(path) as file:
        for partition in (name for name in file if name != "metadata"):
            split = require_split(partition, str(path))
            for name in file[partition]:
                group, where = file[partition][name], f"{path}, {partition}/{name}"
                group = {key: archives.bounded(array) for key, array in group.items()}
                if "images" not in group:  # Not grouped by user: one image.
                    labels = _names(group[field][()], by_index)
                    jpeg = _jpeg(group["image"][()], where)
                    yield Example(split, jpeg, labels, where, group["user_id"][()])
                    continue
                for i, labels in enumerate(_user_labels(group, field, by_index)):
                    jpeg = _jpeg(group["images"][i], where)
                    yield Example(split, jpeg, labels, f"{where}/{i}", name)


def _user_labels(group: dict[str, h5py.Dataset], field: str, by_index: _Names) -> list[list[str]]:
    count = len(group["images"])
    if field in group:
        cells = zip(range(count), group[field][()], strict=True)  # Fails unless one per image.
        return [_names(cell, by_index) for _, cell in cells]
    labels: list[list[str]] = [[] for _ in range(count)]
    for row, index in zip(group[f"{field}_row"][()], group[f"{field}_col"][()], strict=True):
        labels[row].append(by_index[index])
    return labels


def _names(cell: np.ndarray | bytes | str, by_index: _Names) -> list[str]:
    """From names joined by "|", or from an array of names or of indices."""
    parts = (p.decode() if isinstance(p, bytes) else p for p in np.ravel(cell).tolist())
    texts = [part if isinstance(part, str) else by_index[part] for part in parts]
    return [name for text in texts for name in text.split("|") if name]


def _jpeg(pixels: np.ndarray, where: str) -> bytes:
    """The HDF5 files hold 80 GB of decoded JPEGs. Encoding them again keeps the store small."""
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise InputError(f"{where}: the image is {pixels.dtype} {pixels.shape}, not uint8 RGB.")
    return images.encoded(pixels, "JPEG", quality=90)


def _label_field(path: Path, reading: Reading) -> str:
    reading.refuse_table_settings(path, *COLUMN_SETTINGS)
    label = reading.config.label_column or _FLAIR_LABELS[0]
    if label not in _FLAIR_LABELS:
        choices = " or ".join(_FLAIR_LABELS)
        raise InputError(f"For FLAIR, data.label_column is {choices}, not {label!r}.")
    reading.note(input="the photos", label=label, user="user_id", split="partition")
    return label


def is_tff(path: Path) -> bool:
    if path.suffix == ".bz2":  # It goes by the first file, since the others need unpacking.
        return next(archives.tar_files(path), ("",))[0].endswith(archives.HDF5_SUFFIXES)
    if path.suffix == ".sqlite":
        with _connected(path, path) as connection:
            return ("examples",) in connection.execute("SELECT name FROM sqlite_master")
    with archives.open_hdf5(path) as file:
        return "examples" in file


def read_tff(paths: list[Path], reading: Reading) -> Source:
    """Reads an SQLite file or an HDF5 file for each split, or the archive of either."""
    path, count = paths[0], None
    reading.refuse_table_settings(path)
    if path.suffix == ".lzma":
        paths = [archives.unpack_lzma(path, reading.scratch / "unpacked.sqlite")]
    elif path.suffix == ".bz2":
        paths = _unpacked_hdf5(path, reading.scratch)
    if path.suffix in (".sqlite", ".lzma"):
        with _connected(paths[0], path) as connection:
            (count,) = connection.execute(f"SELECT COUNT(*) {_WANTED}").fetchone()
        reading.note(user="client_id", split="split_name")
        rows = _sqlite_examples(paths[0], path)
    else:
        reading.note(user="the groups in examples", split="the names of the files")
        rows = _tff_hdf5_examples(paths)
    if (first := next(rows, None)) is None:
        raise InputError(f"{path} holds no examples.")
    reading.note(input="pixels" if first.coarse is None else "image", label="label")
    names = list(_EMNIST) if first.coarse is None else _CIFAR100.split()
    return Source(str(path), itertools.chain([first], rows), names, count)


def _unpacked_hdf5(archive: Path, folder: Path) -> list[Path]:
    """EMNIST's archive may hold a 10-class copy too, which is left out."""
    members, suffixes = archives.tar_files(archive), archives.HDF5_SUFFIXES
    wanted = ((n, s) for n, s in members if n.endswith(suffixes) and "digitsonly" not in n)
    paths = [archives.copy(s, folder / name, archive) for name, s in itertools.islice(wanted, 3)]
    if extra := next(wanted, None):
        raise InputError(f"{archive} holds {extra[0]} beside a file for each split. Unpack those.")
    return sorted(paths)


@contextlib.contextmanager
def _connected(database: Path, name: Path) -> Iterator[sqlite3.Connection]:
    with explained(f"{name} is not a complete TFF SQLite file", sqlite3.Error):
        uri = f"{database.as_uri()}?mode=ro&immutable=1"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            yield connection


def _sqlite_examples(database: Path, name: Path) -> Iterator[Example]:
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2  # Slow to import; needs no TensorFlow.

    columns = "rowid, split_name, client_id, serialized_example_proto"
    query = f"SELECT {columns} {_WANTED} ORDER BY rowid"
    with _connected(database, name) as connection:
        for number, split, client, content in connection.execute(query):
            where = f"{name}, row {number}"
            with explained(f"{where} is not a tf.Example", DecodeError, TypeError):
                proto = tf_example_pb2.Example.FromString(content)
            features = proto.features.feature.items()
            values = {k: np.array(f.int64_list.value or f.float_list.value) for k, f in features}
            split = require_split(str(split).removeprefix("all_"), where)
            yield _tff_example(split, values, where, client or "")


def _tff_hdf5_examples(paths: list[Path]) -> Iterator[Example]:
    seen: set[str] = set()
    for path in paths:
        with archives.open_hdf5(path) as file:
            users, split = file["examples"], split_in([path.stem])
            if not split or split in seen:
                raise InputError(f"{path}: each file needs its own split in its name, as in train.")
            seen.add(split)
            for client, group in users.items():
                arrays = {key: archives.bounded(group[key])[()] for key in _KEYS if key in group}
                for i, values in enumerate(zip(*arrays.values(), strict=True)):
                    where = f"{path}, user {client}, row {i}"
                    yield _tff_example(split, dict(zip(arrays, values, strict=True)), where, client)


def _tff_example(split: str, values: Mapping[str, np.ndarray], where: str, client: str) -> Example:
    problem = f"{where} is not a CIFAR-100 or EMNIST example"
    with explained(problem, KeyError, ValueError, cause=repr):
        label = values["label"].item()
        if "pixels" in values:
            pixels = rgb.to_uint8(values["pixels"].reshape(28, 28, 1), Window(0, 1))
            return Example(split, pixels, label, where, client)
        pixels = rgb.to_uint8(values["image"].reshape(32, 32, 3), Window(0, 255))
        return Example(split, pixels, label, where, client, values["coarse_label"].item())
