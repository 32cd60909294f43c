"""Uses an exported model: labels for new inputs, and scores on other data."""

from collections.abc import Sequence

import numpy as np
from PIL.Image import Image
from scipy import special

from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.config.rules import integer
from fedjax_dp.config.schema import checked
from fedjax_dp.data.columns import Column
from fedjax_dp.data.images import window_of
from fedjax_dp.data.loose_images import ImageFiles
from fedjax_dp.engine import hardware
from fedjax_dp.engine.forward import Forward
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.errors import InputError, explained
from fedjax_dp.ingest.loading import READING_SETTINGS, InMemory
from fedjax_dp.ingest.unlabelled import read_inputs
from fedjax_dp.models import tuning
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.progress import progress_bar
from fedjax_dp.run import evaluation
from fedjax_dp.run.model import workloads
from fedjax_dp.run.model.saved_model import SavedModel, check_shapes, load_saved
from fedjax_dp.tools import scored_data


def predict(
    model: PathLike,
    inputs: PathLike | Image | Sequence[PathLike | Image] | np.ndarray,
    *,
    weights: PathLike = "",
    backbone: str | Backbone | None = None,
    top: int | None = None,
    window: str | None = None,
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
        window: "LOW,HIGH", the values that are black and white in images of more than 8 bits, if
            they are not those that the model was trained with.

    Returns:
        For each input: "input" (its path or index), "probabilities" by class name, and "label" or,
        for a multi-label model, "labels" (those with a probability above 0.5).
    """
    if top is not None:
        top = integer(1).check(top, "top")
    machine = hardware.find()
    saved = load_saved(model, weights, backbone, machine).in_float32()
    scale = saved.window if window is None else window_of(str(checked("data.window", window)))
    names, x = read_inputs(inputs, scale, strict=not window)
    _check_kind(saved, holds_images=isinstance(x, list) or x.ndim > 2)
    if saved.network and isinstance(x, list):
        x = ImageFiles(x, saved.network.preprocessing.fit(), scale)
    count, answers = x.shape[0], []
    with progress_bar("Predicting", count, "input") as bar:
        for logits in _forward(saved, x, machine, count)(saved.params, x, np.arange(count)):
            rows = special.expit(logits) if saved.multi_label else special.softmax(logits, axis=1)
            answers += [_answer(saved, probabilities, top) for probabilities in rows]
            bar.update(len(logits))
    if isinstance(x, ImageFiles) and not window:  # Who gives a window has looked at these images.
        with explained("Pass --window=LOW,HIGH for these images", InputError):
            x.check_losses(strict=True)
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
    input_column: str | None = None,
    label_column: str | None = None,
    client_column: str | None = None,
    label_separators: str | None = None,
    weights: PathLike = "",
    backbone: str | Backbone | None = None,
    split_column: str | None = None,
    split_values: str | None = None,
    label_values: str | None = None,
    layout: str | None = None,
    silo_column: str | None = None,
    encoding: str | None = None,
    window: str | None = None,
) -> Json:
    """Scores a model on labelled data. Labels are matched to the model's classes by name.

    The data is read as the model's was, as far as it has the same columns and folders. Given a run
    folder and that run's own data, the run's held-out users are the test or validation split.

    Args:
        model: a run folder, or its model.safetensors.
        data: anything that `data.path` or `train(data=)` takes.
        split: the split to score. By default it is the test split, or the only one.
        input_column, label_column, client_column, label_separators, split_column, split_values,
            label_values, layout, silo_column, encoding, window: each takes the place of the
            model's `data` setting of that name.
        weights, backbone: as for `predict`.

    Returns:
        The scores as in a summary, their "breakdown", and in "scored" which examples they are of.
    """
    arguments = locals()  # Those that take a setting's place have its name.
    given = {key: arguments[key] for key in READING_SETTINGS if arguments.get(key) is not None}
    machine = hardware.find()
    saved = load_saved(model, weights, backbone, machine)
    scored, dataset = scored_data.read(saved, data, split, given)
    _check_kind(saved, dataset.holds_images)
    on_features = not saved.network or saved.network.runs_once
    if saved.network and on_features:
        splits = workloads.FeatureCache(saved.network, machine).of_splits(dataset.splits)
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
