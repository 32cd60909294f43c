"""Uses an exported model: labels for new inputs, and scores on other data."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence

import numpy as np
from PIL.Image import Image
from scipy import special

from fedjax_dp import files
from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.config.loading import resolve
from fedjax_dp.config.rules import integer
from fedjax_dp.config.schema import DataConfig, keys_of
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
from fedjax_dp.storage.runs import SavedRun


def predict(
    model: PathLike,
    inputs: PathLike | Image | Sequence[PathLike | Image] | np.ndarray,
    *,
    weights: PathLike = "",
    backbone: str | Backbone | None = None,
    top: int | None = None,
) -> list[Json]:
    """Labels images, or feature vectors if the model was trained on those.

    Args:
        model: a run folder, or its model.safetensors.
        inputs: image files, folders of them, PIL images or one .npy file; or an array.
        weights: where the pretrained weights are, if not where training found them.
        backbone: for a model trained on a backbone of your own: that Backbone, or
            "FILE.py:FUNCTION". A model file never names code to run.
        top: keep the probabilities of only this many classes, the likeliest first, and of all the
            "labels". By default every class has one, which takes about 80 bytes each for an input.

    Returns:
        For each input: "input" (its path or index), "probabilities" by class name, and "label" or,
        for a multi-label model, "labels" (those with a probability above 0.5).
    """
    if top is not None:
        top = integer(1).check(top, "top")
    machine = hardware.find()
    saved = load_saved(model, weights, backbone, machine).in_float32()
    names, x = read_inputs(inputs, saved.bit_depth)
    _check_kind(saved, holds_images=isinstance(x, list) or x.ndim > 2)
    if saved.network and isinstance(x, list):
        x = ImageFiles(x, saved.network.preprocessing.fit(), saved.bit_depth)
    count, answers = x.shape[0], []
    with progress_bar("Predicting", count, "input") as bar:
        for logits in _forward(saved, x, machine, count)(saved.params, x, np.arange(count)):
            rows = special.expit(logits) if saved.multi_label else special.softmax(logits, axis=1)
            answers += [_answer(saved, probabilities, top) for probabilities in rows]
            bar.update(len(logits))
    return [{"input": name} | answer for name, answer in zip(names, answers, strict=True)]


def _answer(saved: SavedModel, probabilities: np.ndarray, top: int | None) -> Json:
    """Names the label or the labels of one input, from its probabilities [K]."""
    names = saved.class_names
    answer: Json = {"label": names[probabilities.argmax()]}
    if saved.multi_label:
        answer = {"labels": [names[label] for label in np.flatnonzero(probabilities > 0.5)]}
    if top:
        kept = np.argsort(-probabilities, kind="stable")[: max(top, len(answer.get("labels", ())))]
        names, probabilities = [names[label] for label in kept], probabilities[kept]
    return answer | {"probabilities": dict(zip(names, probabilities.tolist(), strict=True))}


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

    Given a run folder and that run's own data, it is read with the run's `data` settings, and the
    run's held-out users are the test or validation split.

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
    in_memory = None
    if isinstance(data, str | os.PathLike):
        how = dataclasses.replace(how, path=os.fspath(data))
    else:
        in_memory = data
    run = SavedRun(saved.file)
    own_store = _as_the_run_read_it(run, how, in_memory) if run.record else None
    store = own_store or load_store(how, in_memory)
    scored, dataset = _users_of_the_run(run, store, split) or _whole_split(store, split, saved)
    _check_kind(saved, dataset.holds_images)
    on_features = not saved.network or saved.network.runs_once
    if on_features:
        splits = dataset.splits
        if saved.network:
            splits = workloads.FeatureCache(saved.network, machine).of_splits(splits)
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


def _as_the_run_read_it(run: SavedRun, how: DataConfig, in_memory: InMemory | None) -> Store | None:
    """Reads the data with the run's settings beneath those in `how`, if it is the run's own."""
    given = {key: value for key, value in vars(how).items() if value != getattr(DataConfig, key)}
    with contextlib.suppress(InputError):  # Other data need not suit those settings.
        settings = resolve({key: run.config[key] for key in keys_of("data.")}).data
        names = {files.user_path(path).resolve().name for path in (how.path, settings.path)}
        if not how.path or len(names) == 1:  # Any other file would be converted in vain.
            store = load_store(dataclasses.replace(settings, **given), in_memory)
            return store if _was_trained_on(run, store) else None
    return None


def _was_trained_on(run: SavedRun, store: Store) -> bool:
    digest = run.record.get("contents", {}).get("the train data")
    return "train" in store.splits and store.splits["train"].digest == digest


def _users_of_the_run(run: SavedRun, store: Store, split: str) -> tuple[str, Dataset] | None:
    """If the run held out users of this very data, the split as that run had it."""
    if not _was_trained_on(run, store):
        return None
    record = run.record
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
