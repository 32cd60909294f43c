"""Data sets of tensorflow-datasets, read as ArrayRecord or Parquet and so without TensorFlow."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core import DatasetBuilder

from fedjax_dp.data.images import array_inputs
from fedjax_dp.data.spelling import split_named
from fedjax_dp.errors import InputError, explained, some
from fedjax_dp.ingest.examples import Source, from_tables
from fedjax_dp.ingest.reading import Reading
from fedjax_dp.ingest.table import Column, Kind, Table, rows_of

_BATCH = 256


def prepare(name: str | Path) -> DatasetBuilder:
    """Gives the builder for a prepared folder, or for a name, which is prepared if need be."""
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
    """Reads a table for each split, with a column for each feature."""
    if not isinstance(builder.info.features, tfds.features.FeaturesDict):
        raise InputError(f"tfds:{builder.name} has no named features.")
    if unused := [key for key in builder.info.splits if not split_named(key)]:
        reading.leave_out(f"the splits {some(unused)}", "they are not train, val or test")
    if not (tables := [_table(builder, key) for key in builder.info.splits if key not in unused]):
        raise InputError(f"tfds:{builder.name} has no train, val or test split.")
    return from_tables(f"tfds:{builder.name}", tables, reading)


def _table(builder: DatasetBuilder, split: str) -> Table:
    name, features = f"tfds:{builder.name}, split {split}", builder.info.features
    kinds = {key: _kind(features[key]) for key in features}
    undecoded = {key: tfds.decode.SkipDecoding() for key in kinds if kinds[key] == "images"}
    rows, where = builder.info.splits[split].num_examples, rows_of(name)

    def records() -> Iterator[dict[str, Any]]:
        with _explained(builder.name):
            source = builder.as_data_source(split, decoders=undecoded)
            for start in range(0, rows, _BATCH):
                yield from source.__getitems__(list(range(start, min(start + _BATCH, rows))))

    @functools.cache
    def values() -> list[dict[str, Any]]:  # In one pass, since each reads all of every record.
        keys = [key for key in kinds if kinds[key] == "values"]
        return [{key: record[key] for key in keys} for record in records()]

    def column(key: str) -> Column:
        source = values if kinds[key] == "values" else records
        result = Column(lambda: (np.asarray(row[key]).tolist() for row in source()), kinds[key])
        result.inputs = lambda: (_input(row[key], where(i)) for i, row in enumerate(records()))
        result.classes = getattr(features[key], "names", None) or ()
        return result

    columns = {key: column(key) for key in kinds}
    columns["{split}"] = Column(lambda: [split] * rows, origin="place")
    return Table(name, rows, columns, where, split_named(split), roles={"split": "{split}"})


def _kind(feature: tfds.features.FeatureConnector) -> Kind:
    if isinstance(feature, tfds.features.Image):
        return "images"
    if isinstance(feature.shape, dict) or len(feature.shape) > 1:
        return "nested cells"
    return "vectors" if feature.shape else "values"


def _input(x: np.ndarray | bytes, where: str) -> np.ndarray | bytes:
    if getattr(x, "ndim", 0) > 1 and np.asarray(x).dtype != np.uint8:
        raise InputError(f"{where}: an image tensor must be uint8.")
    return x if isinstance(x, bytes) else next(array_inputs(np.asarray(x)[None], where, None))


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
