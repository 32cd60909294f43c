"""Federated CIFAR-100 and EMNIST as TensorFlow Federated ships them: SQLite, or older HDF5."""

import contextlib
import itertools
import sqlite3
import string
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from fedjax_dp.data import images
from fedjax_dp.errors import InputError, explained
from fedjax_dp.ingest import archives
from fedjax_dp.ingest.examples import Example, Source
from fedjax_dp.ingest.names import require_split, splits_mentioned
from fedjax_dp.ingest.reading import Reading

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


def is_database(path: Path) -> bool:
    with _connected(path, path) as connection:
        query = "SELECT 1 FROM sqlite_master WHERE name = 'examples'"
        return bool(connection.execute(query).fetchone())


def is_archive(path: Path) -> bool:
    """Goes by the first file, since the others are found only by unpacking."""
    return next(archives.tar_files(path), ("",))[0].endswith(archives.HDF5_SUFFIXES)


def read_sqlite(path: Path, scratch: Path, reading: Reading) -> Source:
    database = archives.unpack_lzma(path, scratch / "sqlite") if path.suffix == ".lzma" else path
    with _connected(database, path) as connection:
        (count,) = connection.execute(f"SELECT COUNT(*) {_WANTED}").fetchone()
    reading.note(user="client_id", split="split_name")
    return _source(path, _sqlite_examples(database, path), reading)._replace(rows=count)


def read_archive(path: Path, scratch: Path, reading: Reading) -> Source:
    """Reads a .tar.bz2 of HDF5 files. EMNIST's may hold a 10-class copy too, which is left out."""
    members = archives.tar_files(path)
    suffixes = archives.HDF5_SUFFIXES
    wanted = ((n, s) for n, s in members if n.endswith(suffixes) and "digitsonly" not in n)
    paths = [archives.copy(s, scratch / name, path) for name, s in itertools.islice(wanted, 3)]
    if extra := next(wanted, None):
        raise InputError(f"{path} holds {extra[0]} beside a file for each split. Unpack those.")
    return _source(path, _hdf5_examples(sorted(paths), reading), reading)


def read_hdf5(paths: list[Path], reading: Reading) -> Source:
    return _source(paths[0], _hdf5_examples(paths, reading), reading)


def _source(path: Path, rows: Iterator[Example], reading: Reading) -> Source:
    if (first := next(rows, None)) is None:
        raise InputError(f"{path} holds no examples.")
    reading.note(input="pixels" if first.coarse is None else "image", label="label")
    names = list(_EMNIST) if first.coarse is None else _CIFAR100.split()
    return Source(str(path), itertools.chain([first], rows), names)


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
            yield _example(split, values, where, client or "")


def _hdf5_examples(paths: list[Path], reading: Reading) -> Iterator[Example]:
    reading.note(user="the groups in examples", split="the names of the files")
    seen: set[str] = set()
    for path in paths:
        splits = splits_mentioned(path.stem)
        if len(splits) != 1 or splits <= seen:
            raise InputError(f"{path}: each file needs its own of train, val, test in its name.")
        seen.add(split := splits.pop())
        with archives.open_hdf5(path) as file:
            for client, group in file["examples"].items():
                arrays = {key: archives.bounded(group[key])[()] for key in _KEYS if key in group}
                for i, values in enumerate(zip(*arrays.values(), strict=True)):
                    where = f"{path}, user {client}, row {i}"
                    yield _example(split, dict(zip(arrays, values, strict=True)), where, client)


def _example(split: str, values: Mapping[str, np.ndarray], where: str, client: str) -> Example:
    problem = f"{where} is not a CIFAR-100 or EMNIST example"
    with explained(problem, KeyError, ValueError, cause=repr):
        label = values["label"].item()
        if "pixels" in values:
            pixels = images.to_uint8(values["pixels"].reshape(28, 28, 1), 255)
            return Example(split, pixels, label, where, client)
        pixels = images.to_uint8(values["image"].reshape(32, 32, 3), 1)
        return Example(split, pixels, label, where, client, values["coarse_label"].item())
