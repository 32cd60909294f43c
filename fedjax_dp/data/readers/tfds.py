"""Data sets of tensorflow-datasets, read as ArrayRecord or Parquet and so without TensorFlow."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core import DatasetBuilder

from fedjax_dp.data import images
from fedjax_dp.data.readers.table import find_column
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import Example, Source, chunked, split_named
from fedjax_dp.errors import InputError, explained, some

_BATCH = 256


def prepare(name: str | Path) -> DatasetBuilder:
    """The builder for a name, downloaded and prepared if need be, or for a prepared folder."""
    # Otherwise each builder looks itself up in Google's bucket, and waits long without a network.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    with _explained(name):
        if isinstance(name, Path):
            return tfds.builder_from_directory(name)
        builder = tfds.builder(name)
        if not builder.is_prepared():
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(file_format="array_record", download_config=config)
        return builder


def read(builder: DatasetBuilder, reading: Reading) -> Source:
    columns = reading.columns
    name, features = f"tfds:{builder.name}", builder.info.features
    if not isinstance(features, tfds.features.FeaturesDict):
        raise InputError(f"{name} has no named features.")
    keys = list(features)
    pictures = [key for key in keys if isinstance(features[key], tfds.features.Image)]
    classes = {key: names for key in keys if (names := getattr(features[key], "names", None))}
    roles = [
        find_column("input", keys, name, columns.input, pictures),
        find_column("label", keys, name, columns.label, list(classes)),
        find_column("client", keys, name, columns.client),
        find_column("coarse", keys, name),
    ]
    splits = {key: split for key in builder.info.splits if (split := split_named(key))}
    if unused := [key for key in builder.info.splits if key not in splits]:
        reading.leave_out(f"the splits {some(unused)}", "they are not train, val or test")
    used = zip(("input", "label", "user"), roles, strict=False)
    reading.note(split="its own", **{role: f"the feature {key!r}" for role, key in used if key})
    if spare := [key for key in keys if key not in roles]:
        reading.leave_out(f"the features {some(map(repr, spare), 8)}")
    rows = sum(builder.info.splits[key].num_examples for key in splits)
    examples, names = _examples(builder, splits, roles, pictures), classes.get(roles[1])
    if names is None and len(shape := features[roles[1]].shape) == 1 and shape[0]:  # Multi-hot.
        examples = (example._replace(y=np.array(example.y)) for example in examples)
        names = [str(i) for i in range(shape[0])]
    return Source(name, chunked(examples), names, rows)


def _examples(
    builder: DatasetBuilder, splits: dict[str, str], roles: list[str | None], pictures: list[str]
) -> Iterator[Example]:
    """`roles` names the input, label, client and coarse features. Images stay encoded."""
    undecoded = {key: tfds.decode.SkipDecoding() for key in pictures}
    with _explained(builder.name):
        for key, split in splits.items():
            source = builder.as_data_source(key, decoders=undecoded)
            for start in range(0, len(source), _BATCH):
                rows = list(range(start, min(start + _BATCH, len(source))))
                for row, record in enumerate(source.__getitems__(rows), start):
                    where = f"tfds:{builder.name}, split {key}, row {row}"
                    others = (None if role is None else record[role] for role in roles[1:])
                    y, client, coarse = (np.asarray(value).tolist() for value in others)
                    yield Example(split, _input(record[roles[0]], where), y, where, client, coarse)


def _input(x: np.ndarray | bytes, where: str) -> np.ndarray | bytes:
    if isinstance(x, bytes) or x.ndim == 1:
        return x
    if x.dtype != np.uint8:
        raise InputError(f"{where}: an image tensor must be uint8, not {x.dtype}.")
    return images.channels_last(x[None], where)[0]


def _explained(name: object) -> contextlib.AbstractContextManager[None]:
    def describe(error: Exception) -> str:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, ImportError | NotImplementedError):
            cause += (
                "\nThis builder needs TensorFlow or another package, or its data was prepared as "
                f"TFRecord. Where TensorFlow is installed, run `tfds build {name} "
                "--file_format=array_record --data_dir=DIR`, and then set TFDS_DATA_DIR=DIR here."
            )
        return cause

    # Builders are other people's code, and raise anything.
    return explained(f"tfds:{name} cannot be read", Exception, cause=describe)
