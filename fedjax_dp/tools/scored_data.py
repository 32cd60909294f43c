"""The examples that `evaluate` scores, read as the model's own data was."""

import dataclasses
import os
import shlex
from pathlib import Path

from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.config.loading import resolve
from fedjax_dp.data import dataset as datasets
from fedjax_dp.data.dataset import Dataset
from fedjax_dp.data.reading import sentences
from fedjax_dp.data.spelling import canonical, split_named
from fedjax_dp.data.store import Store
from fedjax_dp.errors import InputError, log
from fedjax_dp.ingest.image_files import ImageIndex
from fedjax_dp.ingest.loading import READING_SETTINGS, InMemory, load_store
from fedjax_dp.ingest.reading import Reading, UnsuitedSetting
from fedjax_dp.run.model import inputs
from fedjax_dp.run.model.saved_model import SavedModel
from fedjax_dp.storage.runs import SavedRun

# Each setting, with the one that means nothing without it.
_DEPENDENT = {"label_column": "label_values", "split_column": "split_values"}


def read(
    saved: SavedModel, data: PathLike | InMemory, split: str, given: Json
) -> tuple[str, Dataset]:
    """Reads one split in the model's class indices, and says in words which examples those are.

    Args:
        saved, data, split: as for `evaluate`.
        given: reading settings, which take the place of the model's.
    """
    run, how = SavedRun(saved.file), saved.inputs
    if run.record:  # Its folder also has the settings that are too private for the model file.
        how = inputs.settings_of({key: run.config[f"data.{key}"] for key in READING_SETTINGS})
    inherited = inputs.changed(how)
    for key, value in given.items():
        if inherited.get(key, value) != value:
            inherited = _without(inherited, key)
    if "window" in given:
        inherited = _without(inherited, "bit_depth")
    store = _load(data, inherited, given)
    log.info("%s", " ".join(sentences(store.account or {})))
    is_own = _was_trained_on(run, store)
    if is_own and (held_out := _users_of_the_run(run, store, split)):
        return held_out
    if not is_own and "label_values" in inherited.keys() - given.keys():
        _check_renaming(saved, data, inherited, given)
    dataset = datasets.for_scoring(store, split, saved.class_names, saved.multi_label)
    (name,) = dataset.splits
    if how.classes and not is_own and 0 in datasets.describe(dataset)[name]["class_counts"]:
        # What the declared classes left out may be the missing class, in another spelling.
        store = _load(data, _without(inherited, "classes"), given)
        dataset = datasets.for_scoring(store, split, saved.class_names, saved.multi_label)
    caveat = ", with any that the model was trained on" if name == "train" else ""
    return f"all examples of the data's {name} split{caveat}", dataset


def _check_renaming(
    saved: SavedModel, data: PathLike | InMemory, inherited: Json, given: Json
) -> None:
    """Asks before the model's data.label_values renames labels that are all its classes already."""
    mapping = inherited["label_values"]
    meanings = Reading(inputs.settings_of(inherited), ImageIndex(Path())).meanings("label_values")
    renamed = {old for old in saved.class_names if canonical(meanings.get(old, old)) != old}
    if not renamed:
        return
    try:
        plain = _without(_without(inherited, "label_values"), "classes")
        labels = set(_load(data, plain, given).labels.names)
    except InputError:  # It cannot be read without the renaming.
        return
    if labels & renamed and labels <= set(saved.class_names):
        raise InputError(
            f"The model's data was read with data.label_values={mapping}, and these labels are its "
            "classes already. To score them as they are, pass --label_values=''. To rename them "
            f"too, pass {shlex.quote(f'--label_values={mapping}')}."
        )


def _load(data: PathLike | InMemory, inherited: Json, given: Json) -> Store:
    """Reads the data, without the `inherited` settings that speak of something which it lacks."""
    how = inputs.settings_of(inherited | given)
    try:
        if isinstance(data, str | os.PathLike):
            return load_store(dataclasses.replace(how, path=os.fspath(data)))
        return load_store(how, data)
    except InputError as error:
        used = {key: value for key, value in inherited.items() if key not in given}
        if isinstance(error, UnsuitedSetting) and error.setting in used:
            fewer = _without(inherited, error.setting)
            if error.setting == "layout" and how.layout.startswith("{split}/"):
                fewer["layout"] = how.layout.removeprefix("{split}/")  # For one split's folder.
            return _load(data, fewer, given)
        if not used:
            raise
        listed = ", ".join(f"data.{key}={value}" for key, value in used.items())
        raise InputError(f"{error}\nIt was read as the model's data was, with {listed}.") from error


def _without(settings: Json, key: str) -> Json:
    return {k: value for k, value in settings.items() if k not in (key, _DEPENDENT.get(key))}


def _was_trained_on(run: SavedRun, store: Store) -> bool:
    digest = run.record.get("contents", {}).get("the train data")
    return "train" in store.splits and store.splits["train"].digest == digest


def _users_of_the_run(run: SavedRun, store: Store, split: str) -> tuple[str, Dataset] | None:
    """Gives the split as the run had it, if that is one of the users which it held out."""
    record = run.record
    settings = {key: value for key, value in record["settings"].items() if key.startswith("data.")}
    how = resolve(settings).data
    if not how.val_clients and not how.test_clients:
        return None
    dataset = datasets.federate(store, how)
    name = split_named(split) if split else "test" if "test" in dataset.splits else "val"
    held_out = {"train": True, "val": how.val_clients, "test": how.test_clients}
    if name is None or not held_out[name] or dataset.digests.items() - record["contents"].items():
        return None
    users = dataset.splits[name]
    kind = "trained on" if name == "train" else "held out"
    scored = f"the {users.num_clients:,} users that the run {kind}"
    return scored, dataset._replace(splits={name: users})
