"""Uses an exported model: labels for new inputs, and scores on other data."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL.Image import Image
from scipy import special

from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.config.loading import resolve
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data.columns import Column
from fedjax_dp.data.dataset import Dataset, federate, for_scoring
from fedjax_dp.data.spelling import split_named
from fedjax_dp.data.store import Store
from fedjax_dp.engine import hardware
from fedjax_dp.engine.forward import Forward
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.errors import InputError
from fedjax_dp.ingest.loading import InMemory, load_store
from fedjax_dp.ingest.unlabelled import ImageFiles, read_inputs
from fedjax_dp.models import tuning
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.progress import progress_bar
from fedjax_dp.run import evaluation
from fedjax_dp.run.model import workloads
from fedjax_dp.run.model.saved_model import SavedModel, check_shapes, load_saved
from fedjax_dp.storage.export import run_record


def predict(
    model: PathLike,
    inputs: PathLike | Image | Sequence[PathLike | Image] | np.ndarray,
    *,
    weights: PathLike = "",
    backbone: str | Backbone | None = None,
) -> list[Json]:
    """Labels images, or feature vectors if the model was trained on those.

    Args:
        model: a run folder, or its model.safetensors.
        inputs: image files, folders of them, PIL images or one .npy file; or an array.
        weights: where the pretrained weights are, if not where training found them.
        backbone: for a model trained on a backbone of your own: that Backbone, or
            "FILE.py:FUNCTION". A model file never names code to run.

    Returns:
        For each input: "input" (its path or index), "probabilities" by class name, and "label" or,
        for a multi-label model, "labels" (those with a probability above 0.5).
    """
    machine = hardware.find()
    saved = load_saved(model, weights, backbone, machine).in_float32()
    names, x = read_inputs(inputs, saved.bit_depth)
    _check_kind(saved, holds_images=isinstance(x, list) or x.ndim > 2)
    if saved.network and isinstance(x, list):
        x = ImageFiles(x, saved.network.preprocessing.fit(), saved.bit_depth)
    logits = _logits(saved, x, machine)
    probabilities = special.expit(logits) if saved.multi_label else special.softmax(logits, axis=1)
    results = []
    for name, row in zip(names, probabilities.tolist(), strict=True):
        scores = dict(zip(saved.class_names, row, strict=True))
        if saved.multi_label:
            answer: Json = {"labels": [label for label, p in scores.items() if p > 0.5]}
        else:
            answer = {"label": max(scores, key=scores.__getitem__)}
        results.append({"input": name, **answer, "probabilities": scores})
    return results


def evaluate(
    model: PathLike,
    data: PathLike | InMemory,
    *,
    split: str = "",
    input_column: str = "",
    label_column: str = "",
    client_column: str = "",
    label_separators: str = DataConfig.label_separators,
    weights: PathLike = "",
    backbone: str | Backbone | None = None,
    split_column: str = "",
    split_values: str = "",
    label_values: str = "",
    layout: str = "",
) -> Json:
    """Scores a model on labelled data. Labels are matched to the model's classes by name.

    Given a run folder and that run's own data, the splits are the run's: its held-out users are
    the test or validation split.

    Args:
        model: a run folder, or its model.safetensors.
        data: anything that `data.path` or `train(data=)` takes.
        split: the split to score. By default it is the test split, or the only one.
        input_column, label_column, client_column, label_separators: as in the config's `data`.
        weights, backbone: as for `predict`.
        split_column, split_values, label_values, layout: as in the config's `data`.

    Returns:
        The scores as in a summary, their "breakdown", and in "scored" which examples they are of.
    """
    machine = hardware.find()
    saved = load_saved(model, weights, backbone, machine)
    how = DataConfig(
        input_column=input_column,
        label_column=label_column,
        label_separators=label_separators,
        client_column=client_column,
        split_column=split_column,
        split_values=split_values,
        label_values=label_values,
        layout=layout,
        bit_depth=saved.bit_depth,
    )
    if isinstance(data, str | os.PathLike):
        store = load_store(dataclasses.replace(how, path=os.fspath(data)))
    else:
        store = load_store(how, data)
    scored, dataset = _users_of_the_run(saved.file.parent, store, split) or _whole_split(
        store, split, saved
    )
    _check_kind(saved, dataset.holds_images)
    on_features = not saved.network or saved.network.runs_once
    if on_features:
        splits = workloads.extracted(dataset.splits, saved.network, machine)
    else:
        splits = workloads.decoded(dataset.splits, saved.network)
    ((name, examples),) = splits.items()
    model_of_inputs = saved._replace(network=None) if on_features else saved
    forward = _forward(model_of_inputs, examples.x, machine, len(examples.rows))
    scores = evaluation.evaluate(forward, saved.params, examples)
    return {
        "split": name,
        "scored": scored,
        "examples": len(examples.rows),
        **scores.metrics,
        "breakdown": evaluation.breakdown(scores, examples, saved.class_names),
    }


def _users_of_the_run(folder: Path, store: Store, split: str) -> tuple[str, Dataset] | None:
    """If the run in `folder` held out users of this very data, the split as that run had it."""
    record = run_record(folder / "model.safetensors")
    trained_on = record.get("contents", {}).get("the train data")
    if "train" not in store.splits or store.splits["train"].digest != trained_on:
        return None
    settings = {key: value for key, value in record["settings"].items() if key.startswith("data.")}
    how = resolve(settings).data
    if not how.val_clients and not how.test_clients:
        return None
    dataset = federate(store, how)
    name = split_named(split) if split else "test" if "test" in dataset.splits else "val"
    held_out = {"train": True, "val": how.val_clients, "test": how.test_clients}
    if name is None or not held_out[name] or dataset.digests.items() - record["contents"].items():
        return None
    users = dataset.splits[name]
    kind = "trained on" if name == "train" else "held out"
    scored = f"the {users.num_clients:,} users that the run {kind}"
    return scored, dataset._replace(splits={name: users})


def _whole_split(store: Store, split: str, saved: SavedModel) -> tuple[str, Dataset]:
    dataset = for_scoring(store, split, saved.class_names, saved.multi_label)
    (name,) = dataset.splits
    caveat = ", with any that the model was trained on" if name == "train" else ""
    return f"all examples of the data's {name} split{caveat}", dataset


def _check_kind(saved: SavedModel, holds_images: bool) -> None:
    if holds_images != (saved.network is not None):
        wanted = "feature vectors, not images" if holds_images else "images, not feature vectors"
        raise InputError(f"{saved.file} takes {wanted}.")


def _forward(saved: SavedModel, x: Column, machine: Hardware, count: int) -> Forward:
    """Prepares to score `count` rows of x."""
    network, classes = saved.network, len(saved.class_names)
    if network:
        model = tuning.classifier(network.body(), network.row[0], classes, saved.whitens)
        model = workloads.preprocessing_first(model, network)
    else:
        model = tuning.linear_head(x.shape[1], classes, saved.whitens)
    check_shapes(saved, model)
    return workloads.forward(model, network.row if network else x.shape[1:], machine, count)


def _logits(saved: SavedModel, x: Column, machine: Hardware) -> np.ndarray:
    count = x.shape[0]
    forward = _forward(saved, x, machine, count)
    batches = []
    with progress_bar("Predicting", count, "input") as bar:
        for batch in forward(saved.params, x, np.arange(count)):
            batches.append(batch)
            bar.update(len(batch))
    return np.concatenate(batches)
