"""The record of how a model's inputs were read, which its file keeps as "inputs".

It holds the `data` settings that shape tensors and labels. Resizing and normalisation follow from
the file's "model" settings, and its "weights_digest" holds them fixed.
"""

import dataclasses
from collections.abc import Sequence

from fedjax_dp.aliases import Json
from fedjax_dp.config.loading import resolve
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data.spelling import canonical
from fedjax_dp.ingest.loading import READING_SETTINGS

# A model file is released, and these may name files, sites or people. Only the run folder has them.
_PRIVATE = ("split_column", "split_values")


def record(how: DataConfig, class_names: Sequence[str]) -> Json:
    """Picks the public settings that differ from their defaults."""
    # A label that is skipped or renamed may be a rare one, which would give its users away.
    pairs = how.label_values.split(",")
    public = [pair for pair in pairs if canonical(pair.rpartition("=")[0].strip()) in class_names]
    how = dataclasses.replace(how, label_values=",".join(public))
    return {key: value for key, value in changed(how).items() if key not in _PRIVATE}


def changed(how: DataConfig) -> Json:
    """Gives the reading settings that differ from their defaults, by name."""
    values = {key: getattr(how, key) for key in READING_SETTINGS}
    return {key: value for key, value in values.items() if value != getattr(DataConfig, key)}


def settings_of(stored: Json) -> DataConfig:
    """Checks the reading settings in a record. It cannot say where data is, or who is held out."""
    return resolve({"data": {key: stored[key] for key in stored.keys() & READING_SETTINGS}}).data
